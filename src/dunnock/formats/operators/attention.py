"""Attention over a dynamic length, where a value has the time axis twice.

No tensor can have that shape, so a `Pairwise` records how the scores are scaled, masked and put
through a softmax. Their product with the values then becomes one fused `attention`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dunnock.formats.importing import folding
from dunnock.formats.importing.calls import (
    ONLY_ATTENTION,
    Context,
    Converter,
    Entry,
    OpCall,
    Pairwise,
)
from dunnock.formats.importing.extents import inferred
from dunnock.formats.importing.values import (
    Value,
    common_factors,
    elementwise,
    expanded,
    joined,
    reshaped,
    vector,
)
from dunnock.formats.rows import broadcast_rows
from dunnock.graph.types import Array, Shape, Steps, require
from dunnock.ops import arithmetic, control, indexing, shapes
from dunnock.ops.attention import attention
from dunnock.ops.tensor import Tensor

_MASKED = -1e4  # A score this far below the others has no weight in float32.
_LOWEST = -1e30  # It stands for -inf in a product, where 0 * -inf would be NaN.
_COMPARISONS = {
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
_ELEMENTWISE = {
    *("Abs", "Add", "And", "Cast", "CastLike", "Div", "Equal", "Identity", "Max", "Min", "Mul"),
    *("Neg", "Not", "Or", "Sub", "Where", "Xor", *_COMPARISONS),
}
_UNMASKED = "A mask over a dynamic length must hide later steps, but adds {} to their scores"


def attend(
    q: Value,
    k: Value,
    v: Value,
    *,
    causal: bool,
    dropout: float,
    key_bias: Value | None = None,
    window: int | None = None,
) -> Value:
    """`softmax(q @ k.T + key_bias) @ v`, for operands (..., time, size)."""
    if key_bias is not None:  # Append it to the keys, and a 1 to the queries.
        bias = key_bias.with_rank(k.ndim)
        bias = bias.with_tensor(arithmetic.maximum(bias.tensor.astype(k.dtype), _LOWEST))
        lead = _broadcast(k.shape[:-2], bias.shape[:-2])
        pieces = k, _swapped(bias)
        k = joined([expanded(x, (*lead, k.shape[-2], x.shape[-1])) for x in pieces], -1)
        q = joined([q, expanded(Value.constant(1, q.dtype), (*q.shape[:-1], 1))], -1)
    lead, factors = _broadcast(*(x.shape[:-2] for x in (q, k, v))), common_factors([q, k, v])
    held = []
    for x in (expanded(x, (*lead, *x.shape[-2:])) for x in (q, k, v)):
        require(x.time in (None, x.ndim - 2), "Its time axis must be the last but one.")
        heads = sorted(axis for axis in x.fixed if axis < x.ndim - 2)
        positions = [x.ndim - 2] if x.time is None else []
        x = x.axes_last(*positions, *heads, x.ndim - 1)
        held.append(x.with_tensor(broadcast_rows(x.tensor)))
    tensors = [
        x.tensor.reshape(*x.tensor.shape[: 1 + (x.time is None)], -1, x.shape[-1]) for x in held
    ]
    y = attention(*tensors, causal=causal, window=window, scale=1.0, dropout=dropout)
    return replace(held[0], tensor=y.reshape(*held[0].tensor.shape[:-1], -1), factors=factors)


def _swapped(x: Value) -> Value:
    return x.transposed([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _broadcast(*given: Shape) -> Shape:
    rank = max(map(len, given))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in given), strict=True)
    return tuple(next((n for n in column if n != 1), 1) for column in columns)


def triangle(shape: Shape, past: Any, future: Any, dtype: Any) -> Pairwise:
    return Pairwise(shape, Value.constant(past, dtype), Value.constant(future, dtype))


def from_table(rows: Value, layout: Steps) -> Pairwise:
    """`table[..., :time, :time]`, given `table[..., :time, :]`, for a stored causal mask."""
    node = rows.tensor.node
    table = None
    if isinstance(node.op, indexing.Take) and rows.tensor.type.row_size == rows.shape[-1]:
        table = folding.constant_value(Tensor(node.inputs[0]))
    if table is None or rows.time != rows.ndim - 2 or min(len(table), rows.shape[-1]) < 2:
        raise ValueError(ONLY_ATTENTION)
    table = table.reshape(len(table), -1)
    require(is_causal_mask(table), ONLY_ATTENTION)
    return triangle((*rows.shape[:-1], layout), table[0, 0], table[0, 1], table.dtype)


def is_causal_mask(table: Array) -> bool:
    """Whether a matrix has one value above its diagonal, and one everywhere else."""
    return bool((table == np.where(np.tri(*table.shape), table[0, 0], table[0, 1])).all())


def convert_pairwise(call: OpCall) -> Entry | Sequence[Entry] | None:
    """The result of an op that makes or takes a `Pairwise`, and `None` for any other."""
    op_type = call.node.op_type
    if any(isinstance(x, Pairwise) for x in call.operands):
        require(op_type in _RULES, ONLY_ATTENTION)
        return _RULES[op_type](call)
    return _MAKERS[op_type](call) if op_type in _MAKERS and call.context.layouts else None


def _time_from_the_end(x: Entry | None) -> int | None:
    return x.time - x.ndim if isinstance(x, Value) and x.time is not None else None


def _scores(q: Value, k: Value) -> Pairwise:
    shape = (*_broadcast(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2])
    zero = Value.constant(0, q.dtype)
    return Pairwise(shape, zero, zero, (q, k))


def _dots(call: OpCall) -> Pairwise | None:
    paired = [*map(_time_from_the_end, call.operands)] == [-2, -1]
    return _scores(call.x, _swapped(call.value(1))) if paired else None


def _as_matmul(call: OpCall) -> Entry | None:
    """An Einsum of two operands that each have a time axis of their own."""
    given, _, result = call.get("equation").replace(" ", "").partition("->")
    operands = [x for x in call.operands if isinstance(x, Value | Pairwise)]
    if len(operands) != 2 or "." in given or not result:
        return None
    (a, b), (left, right) = operands, given.split(",")
    if not isinstance(b, Value) or b.time is None or (isinstance(a, Value) and a.time is None):
        return None
    if isinstance(a, Value) and left[a.time or 0] == right[b.time]:
        return None
    summed, own = set(left) - set(result), (set(left) - set(right), set(right) - set(left))
    require(len(summed) == len(own[0]) == len(own[1]) == 1, ONLY_ATTENTION)
    [inner], [row], [column] = summed, *own
    lead = "".join(
        c
        for c in (left if isinstance(a, Pairwise) else result)
        if c in right and c in left and c != inner
    )

    def ordered(x: Any, term: str, wanted: str) -> Any:
        order = [term.index(c) for c in wanted]
        return x if term == wanted else call.context.apply("Transpose", x, perm=order)

    pair = ordered(a, left, lead + row + inner), ordered(b, right, lead + inner + column)
    return ordered(call.context.apply("MatMul", *pair), lead + row + column, result)


def _filled(call: OpCall) -> Pairwise | None:
    """An Expand or ConstantOfShape to a shape that ends with two time axes."""
    expands = call.node.op_type == "Expand"
    shape = _broadcast(tuple(call.extents(1)), call.x.shape) if expands else tuple(call.extents(0))
    if len(shape) < 2 or not all(isinstance(extent, Steps) for extent in shape[-2:]):
        return None
    x = call.x if expands else Value.constant(call.get("value", np.float32(0)).reshape(()))
    require(_time_from_the_end(x) in (None, -1), ONLY_ATTENTION)
    return Pairwise(shape, x, x)


def _compared(call: OpCall) -> Pairwise | None:
    """A comparison of the queries' positions with the keys'."""
    places = [*map(_time_from_the_end, call.operands)]
    if places not in ([-2, -1], [-1, -2]):
        return None
    # Each operand is its position plus an offset, so the result depends only on key - query.
    gaps, sides = np.array([0, 1]), []
    for x, place in zip(call.values, places, strict=True):
        steps = folding.along_steps(x.tensor) if x.tensor.type.row_size == 1 else None
        if steps is None or (np.diff(steps.ravel()) != 1).any():
            raise ValueError(ONLY_ATTENTION)
        sides.append(steps.ravel()[0] + gaps * (place == -1))
    past, future = _COMPARISONS[call.node.op_type](*sides)
    require(past != future, ONLY_ATTENTION)
    return triangle(_broadcast(*(x.shape for x in call.values)), past, future, "bool")


def _pairwise(call: OpCall) -> Pairwise:
    entry = call.entry(0)
    if not isinstance(entry, Pairwise):
        raise ValueError(ONLY_ATTENTION)
    return entry


def _as_pairwise(call: OpCall, index: int) -> Pairwise:
    entry = call.entry(index)
    if isinstance(entry, Pairwise):
        return entry
    x = call.value(index)
    same_for_queries = _time_from_the_end(x) in (None, -1) and x.shape[-2:-1] in ((), (1,))
    require(same_for_queries, ONLY_ATTENTION)
    return Pairwise(x.shape, x, x)


def _everywhere(x: Pairwise) -> Any:
    """The one value of a constant, or `None`."""
    halves = [folding.constant_value(half.tensor) for half in (x.past, x.future)]
    if x.dots or halves[0] is None or halves[1] is None:
        return None
    values = {*halves[0].ravel().tolist(), *halves[1].ravel().tolist()}
    return values.pop() if len(values) == 1 else None


def _elementwise(call: OpCall) -> Pairwise:
    op_type, context = call.node.op_type, call.context
    operands = [_as_pairwise(call, index) for index in range(len(call.operands))]
    attributes = {name: call.get(name) for name in list(call.unread)}
    shape = _broadcast(*(x.shape for x in operands))
    if op_type == "Where" and (chosen := _everywhere(operands[0])) is not None:
        return replace(operands[1 if chosen else 2], shape=shape)
    past = context.apply(op_type, *(x.past for x in operands), **attributes)
    future = past
    if any(x.future is not x.past for x in operands):
        future = context.apply(op_type, *(x.future for x in operands), **attributes)
    window, *different = {x.window for x in operands if x.future is not x.past} or {None}
    require(not different, ONLY_ATTENTION)
    scores = [x for x in operands if x.dots]
    if not scores:
        return Pairwise(shape, past, future, window=window)

    [first, *_], others = scores, [x for x in operands if not x.dots]
    if op_type in ("Identity", "Cast", "CastLike") and past.tensor.is_float:
        return first
    if len(scores) > 1 or first.is_softmax or first.dots is None:
        raise ValueError(ONLY_ATTENTION)
    q, k = first.dots
    if op_type == "Mul" or (op_type == "Div" and operands[0] is first):
        [factor] = others
        require(factor.past is factor.future and factor.shape[-1:] in ((), (1,)), ONLY_ATTENTION)
        q = context.apply(op_type, q, factor.past)
    elif op_type == "Where":  # masked_fill with a very low score acts as an additive mask.
        fill = _everywhere(others[-1])
        require(fill is not None and fill <= _MASKED, ONLY_ATTENTION)
    else:
        require(op_type == "Add" or (op_type == "Sub" and operands[0] is first), ONLY_ATTENTION)
    return Pairwise(shape, past, future, (q, k), window=window)


def _triangular(call: OpCall) -> Pairwise:
    x, upper, [diagonal] = _pairwise(call), call.get("upper", 1), call.numbers(1, default=0)
    require(not x.dots and x.window is None, ONLY_ATTENTION)
    if upper and diagonal <= 0:  # Sliding-window attention.
        future = folding.constant_value(x.future.tensor)
        require(future is not None and not future.any(), ONLY_ATTENTION)
        return replace(x, window=1 - diagonal)
    require(diagonal == upper, ONLY_ATTENTION)
    zero = Value.constant(0, x.dtype)
    return replace(x, past=zero) if upper else replace(x, future=zero)


def _with_lead(x: Pairwise, lead: Shape) -> Pairwise:
    """`x` reshaped before its last two axes."""

    def moved(part: Value) -> Value:
        if not part.ndim:
            return part
        part = expanded(part, (*x.shape[:-2], 1, 1))
        return reshaped(part, (*lead, *part.shape[-2:]))

    past = moved(x.past)
    future = past if x.future is x.past else moved(x.future)
    dots = x.dots and (moved(x.dots[0]), moved(x.dots[1]))
    return replace(x, shape=(*lead, *x.shape[-2:]), past=past, future=future, dots=dots)


def _reshape(call: OpCall) -> Pairwise:
    x, target = _pairwise(call), call.extents(1)
    if not call.get("allowzero", 0):
        target = [x.shape[axis] if n == 0 else n for axis, n in enumerate(target)]
    ends = zip(target[-2:], x.shape[-2:], strict=True)
    require(all(new in (old, -1) for new, old in ends), ONLY_ATTENTION)
    return _with_lead(x, inferred(tuple(target[:-2]), x.shape[:-2]))


def _unsqueeze(call: OpCall) -> Pairwise:
    x, axes = _pairwise(call), call.numbers(1, "axes")
    shape = list(x.shape)
    for axis in sorted(shapes.as_axes(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    require(tuple(shape[-2:]) == x.shape[-2:], ONLY_ATTENTION)
    return _with_lead(x, tuple(shape[:-2]))


def _expand(call: OpCall) -> Pairwise:
    x = _pairwise(call)
    return replace(x, shape=_broadcast(x.shape, tuple(call.extents(1))))


def _whole_slice(call: OpCall) -> Pairwise:
    x, starts, ends = _pairwise(call), call.numbers(1), call.extents(2)
    axes, steps = call.numbers(3, default=range(len(starts))), call.numbers(4, default=1)
    whole = all(
        end == x.shape[axis] or (isinstance(end, int) and end >= 2**31 - 1)
        for axis, end in zip(axes, ends, strict=True)
    )
    require(whole and not any(starts) and set(steps) == {1}, ONLY_ATTENTION)
    return x


def _softmax(call: OpCall) -> Pairwise:
    x, axis = _pairwise(call), call.get("axis", -1 if call.context.opset >= 13 else 1)
    require(x.dots and not x.is_softmax and axis in (-1, x.ndim - 1), ONLY_ATTENTION)
    return replace(x, is_softmax=True)


def _dropout(call: OpCall) -> Pairwise:
    x, [rate] = _pairwise(call), call.numbers(1, "ratio", 0.5)
    call.get("seed", None)
    require(x.is_softmax, ONLY_ATTENTION)
    return replace(x, dropout=1 - (1 - x.dropout) * (1 - rate))


def _is_nan(call: OpCall) -> Pairwise:
    """Exporters test for the NaN of a fully masked query. Our softmax never gives one."""
    x = _pairwise(call)
    require(x.is_softmax, ONLY_ATTENTION)
    return triangle(x.shape, False, False, "bool")


def _weighted_sums(call: OpCall) -> Value:
    x, v = _pairwise(call), call.value(1)
    if x.dots is None or not x.is_softmax:
        raise ValueError(ONLY_ATTENTION)
    causal, (q, k) = x.future is not x.past, x.dots
    bias = x.past if x.past.time is not None else None  # Softmax ignores a constant bias.
    if causal:
        known = folding.constant_value(x.future.tensor)
        if known is None:  # It also depends on a padding mask.
            checked = control.check(x.future.tensor, x.future.tensor <= _MASKED, _UNMASKED)
            bias = elementwise(
                lambda p, f: p + 0 * arithmetic.sign(f), x.past, x.future.with_tensor(checked)
            )
        require(known is None or (known <= _MASKED).all(), ONLY_ATTENTION)
    return attend(q, k, v, causal=causal, dropout=x.dropout, key_bias=bias, window=x.window)


def _einsum(call: OpCall) -> Entry:
    y = _as_matmul(call)
    if y is None:
        raise ValueError(ONLY_ATTENTION)
    return y


def scaled_dot_product(
    context: Context, q: Value, k: Value, v: Value, mask: Any, causal: bool, dropout: float
) -> Value:
    """Attention for scaled queries, under an additive mask. A query with no keys gives zeros."""
    if mask is None and (q.tensor.rows or k.tensor.rows):
        return attend(q, k, v, causal=causal, dropout=dropout)
    scores = context.apply("MatMul", q, _swapped(k))
    if causal:
        barrier = context.apply("Expand", Value.constant(-math.inf, q.dtype), scores.shape[-2:])
        scores = context.apply("Add", scores, context.apply("Trilu", barrier, 1))
    if isinstance(mask, Value):
        seen = context.apply("ReduceMax", mask, [-1])
        mask = mask.with_tensor(arithmetic.maximum(mask.tensor, _LOWEST))
    if mask is not None:
        scores = context.apply("Add", scores, mask)
    weights = context.apply("Dropout", context.apply("Softmax", scores, axis=-1), dropout)
    y = context.apply("MatMul", weights, v)
    if not isinstance(mask, Value):
        return y
    return elementwise(lambda y, seen: arithmetic.where(seen > -math.inf, y, 0), y, seen)


_MAKERS: dict[str, Callable[[OpCall], Entry | None]] = {
    **dict.fromkeys(_COMPARISONS, _compared),
    "ConstantOfShape": _filled,
    "Einsum": _as_matmul,
    "Expand": _filled,
    "MatMul": _dots,
}
_RULES: dict[str, Converter] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    "Dropout": _dropout,
    "Einsum": _einsum,
    "Expand": _expand,
    "IsNaN": _is_nan,
    "MatMul": _weighted_sums,
    "Reshape": _reshape,
    "Shape": lambda call: vector(
        _pairwise(call).shape[call.get("start", 0) : call.get("end", None)]
    ),
    "Slice": _whole_slice,
    "Softmax": _softmax,
    "Trilu": _triangular,
    "Unsqueeze": _unsqueeze,
}
