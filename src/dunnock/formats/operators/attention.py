"""Attention over a dynamic length: the ops that make and take a `Pairwise`.

It records how the scores are scaled, masked and put through a softmax. Their product with the
values then becomes one fused attention.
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
    Dots,
    Entry,
    OpCall,
    Pairwise,
)
from dunnock.formats.importing.element_types import dtype_of
from dunnock.formats.importing.extents import inferred
from dunnock.formats.importing.values import (
    Value,
    common_factors,
    elementwise,
    expanded,
    reshaped,
    vector,
)
from dunnock.formats.operators.arithmetic import CONVERTERS as ARITHMETIC
from dunnock.formats.operators.pairwise import (
    KEY,
    QUERY,
    Gaps,
    are_paired,
    as_pairwise,
    broadcast,
    of_term,
    pointwise,
    positions,
    side_of,
    with_terms,
)
from dunnock.formats.rows import broadcast_rows
from dunnock.graph.node import Node, ancestors
from dunnock.graph.types import FLOATS, Array, Shape, Steps, require
from dunnock.ops import arithmetic, attention, control, indexing, leaves, shapes
from dunnock.ops.tensor import Tensor

_LOWEST = -1e30  # It stands for -inf in a product, where 0 * -inf would be NaN.
_ELEMENTWISE = ARITHMETIC.keys() - {"Dropout"}
_MOST_BANDS = 8


def attend(
    q: Value, k: Value, v: Value, *, causal: bool, dropout: float, window: int | None = None
) -> Value:
    """`softmax(q @ k.T) @ v`, for operands (..., time, size)."""
    return _attend(replace(_scores(q, k), dropout=dropout), v, causal, window)


def _attend(scores: Pairwise, v: Value, causal: bool, window: int | None) -> Value:
    needed = set(ancestors([scores.formula.node]))
    terms = {node: term for node, term in scores.terms.items() if node in needed}
    products = {node: term for node, term in terms.items() if isinstance(term, Dots)}
    require(products, ONLY_ATTENTION)
    first, dots = next(iter(products.items()))
    lead = broadcast(scores.shape[:-2], v.shape[:-2])

    def held(x: Value) -> Value:
        x = expanded(x, (*lead, *x.shape[-2:]))
        require(x.time in (None, x.ndim - 2), "Its time axis must be the last but one.")
        heads = sorted(axis for axis in x.fixed if axis < x.ndim - 2)
        x = x.reordered(*([x.ndim - 2] if x.time is None else []), *heads, x.ndim - 1)
        return x.with_tensor(broadcast_rows(x.tensor))

    def by_heads(x: Value) -> Tensor:
        x = held(x)
        return x.tensor.reshape(*x.tensor.shape[: 1 + (x.time is None)], -1, x.shape[-1])

    def along(x: Value, side: int) -> Tensor:
        x = _swapped(x.with_rank(2)) if side == KEY else x
        return by_heads(expanded(x, (scores.shape[side], 1)))[..., 0]

    q, k, values = map(by_heads, (dots.q, dots.k, v))
    pairs, (q, k, values) = attention.paired(q, k, values, causal, window)
    if scores.formula.node is first:
        one = leaves.as_tensor(1.0, q.dtype)
        y = attention.softmax_sums(pairs, q, k, values, one, scores.dropout)
    else:
        grid = attention.PairGrid(pairs, q.shape[-2], q.dtype)
        k, values = attention.without_future_nans(pairs, k, values)
        given = {first: attention.PairDots(pairs)(q, k)}
        for node, term in terms.items():
            if isinstance(term, Value):
                of_keys = side_of(term) == KEY
                x = along(term, KEY if of_keys else QUERY)
                given[node] = grid.of_keys(x) if of_keys else grid.of_queries(x)
            elif node is not first:
                given[node] = attention.PairDots(pairs)(by_heads(term.q), by_heads(term.k))
        logits = grid.replay(scores.formula, given).astype(q.dtype)
        y = attention.masked_sums(pairs, logits, values, scores.dropout)
    like, factors = held(dots.q), common_factors([dots.q, dots.k, v])
    return replace(like, tensor=y.reshape(*like.tensor.shape[:-1], -1), factors=factors)


def _with_dropout_mode(
    context: Context, y: Value, dropout: float, operands: Sequence[Any]
) -> Value:
    """Attention's result, with its dropout on in both modes if the context asks for that."""
    if not dropout or not context.always_drops:
        return y
    values = [each for x in operands for each in ((x.q, x.k) if isinstance(x, Dots) else (x,))]
    before = set(ancestors(x.tensor.node for x in values))
    new: dict[Node, Node] = {}
    for node in ancestors([y.tensor.node], stop=before):
        inputs = [new.get(x, x) for x in node.inputs]
        if node not in before:
            new[node] = inputs[0] if node.op == control.ByMode() else node.with_inputs(inputs)
    return y.with_tensor(Tensor(new[y.tensor.node]))


def _swapped(x: Value) -> Value:
    return x.transposed([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _by_gap(x: Pairwise, function: Callable[[Tensor, Tensor], Tensor]) -> Pairwise:
    """`function(x, key's position - query's position)`."""
    require(all(isinstance(n, Steps) for n in x.shape[-2:]), ONLY_ATTENTION)
    places = (positions(x.shape[side], side) for side in (QUERY, KEY))
    y: Pairwise = pointwise(lambda x, i, j: function(x, j - i), x, *places)
    return y


def from_table(rows: Value, layout: Steps) -> Pairwise:
    """`table[..., :time, :time]`, given `table[..., :time, :]`, for a stored mask or bias."""
    require(side_of(rows) == QUERY, ONLY_ATTENTION)
    node, shape, width = rows.tensor.node, (*rows.shape[:-1], layout), rows.extent(-1)
    table = None
    if isinstance(node.op, indexing.Take) and rows.tensor.type.row_size == width:
        table = folding.constant_value(Tensor(node.inputs[0]))
    if table is not None and (bands := _bands(table.reshape(len(table), -1))):

        def banded(y: Tensor, gap: Tensor) -> Tensor:
            for start, value in bands[1:]:
                y = arithmetic.where(gap >= start, leaves.constant(value, y.dtype), y)
            return y

        return _by_gap(Pairwise(shape, leaves.constant(bands[0][1], rows.dtype), {}), banded)
    # Any other table: each key picks its column, as a one-hot vector.
    dtype = rows.dtype if rows.tensor.is_float else "float32"
    times = indexing.as_ids(leaves.Times(layout)(), width, "position")
    columns = Value(indexing.one_hot(times, width, dtype), (1,), time=0)
    finite = rows.with_tensor(arithmetic.maximum(rows.tensor.astype(dtype), _LOWEST))
    picked = of_term(Dots(finite, columns), shape, dtype)
    entry = arithmetic.where(picked.formula <= _LOWEST, -math.inf, picked.formula)
    return replace(picked, formula=entry.astype(rows.dtype))


def _bands(table: Array) -> list[tuple[int, Any]]:
    """The first diagonal and the value of each band, if a matrix is a few constant bands."""
    if (table[1:, 1:] != table[:-1, :-1]).any():
        return []
    diagonals = np.concatenate([table[:0:-1, 0], table[0]])
    starts = [0, *np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1]
    bands = [(int(n) + 1 - len(table), diagonals[n]) for n in starts]
    return bands if len(bands) <= _MOST_BANDS else []


def is_causal_mask(table: Array) -> bool:
    """Whether a matrix has one value above its diagonal, and one everywhere else."""
    return bool((table == np.where(np.tri(*table.shape), table[0, 0], table[0, 1])).all())


def convert_pairwise(call: OpCall) -> Entry | Sequence[Entry] | None:
    """The result of an op that makes or takes a `Pairwise`, and `None` for any other."""
    op_type = call.node.op_type
    if op_type in _ELEMENTWISE and are_paired(call.operands):
        return _elementwise(call)
    if any(isinstance(x, Pairwise) for x in call.operands):
        require(op_type in _CONSUMERS, ONLY_ATTENTION)
        return _CONSUMERS[op_type](call)
    return _PRODUCERS[op_type](call) if op_type in _PRODUCERS and call.context.layouts else None


def _scores(q: Value, k: Value) -> Pairwise:
    shape = (*broadcast(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2])
    return of_term(Dots(q, k), shape, q.dtype)


def _dots(call: OpCall) -> Pairwise | None:
    paired = [*map(side_of, call.operands)] == [QUERY, KEY]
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
    shape = broadcast(tuple(call.extents(1)), call.x.shape) if expands else tuple(call.extents(0))
    if len(shape) < 2 or not all(isinstance(extent, Steps) for extent in shape[-2:]):
        return None
    x = call.x if expands else Value.constant(call.get("value", np.float32(0)).reshape(()))
    return replace(as_pairwise(x), shape=shape)


def _pairwise(call: OpCall) -> Pairwise:
    entry = call.entry(0)
    if not isinstance(entry, Pairwise):
        raise ValueError(ONLY_ATTENTION)
    return entry


def _elementwise(call: OpCall) -> Pairwise:
    """The op's usual converter, on the formulas of its operands."""
    op_type, context = call.node.op_type, call.context
    attributes = {name: call.get(name) for name in list(call.unread)}
    present = [index for index in range(len(call.operands)) if call.has(index)]
    read = call.setting if op_type in ("Clip", "Pow") else call.value
    x: list[Any] = [
        call.entry(n) if isinstance(call.entry(n), Pairwise) else read(n) for n in present
    ]
    if isinstance(x[-1], Pairwise) and x[-1].is_softmax and op_type == "Where":
        require(folding.constant_value(as_pairwise(x[0]).formula) == 0, ONLY_ATTENTION)
        return x[-1]
    if isinstance(x[0], Pairwise) and x[0].is_softmax:
        if op_type == "IsNaN":  # Exporters test for a fully masked query, to which we give zeros.
            return Pairwise(x[0].shape, leaves.as_tensor(False), {})
        dtype = dtype_of(attributes["to"]) if op_type == "Cast" else x[-1].dtype
        require(op_type in ("Identity", "Cast", "CastLike") and dtype in FLOATS, ONLY_ATTENTION)
        return x[0]
    if op_type in ("Mul", "Div") and (scaled := _scaled(context, op_type, *x)):
        return scaled

    def formula(*entries: Tensor) -> Tensor:
        given = dict(zip(present, map(Value.of, entries), strict=True))
        y: Value = context.apply(op_type, *map(given.get, range(len(call.operands))), **attributes)
        return y.tensor

    y: Pairwise = pointwise(formula, *x)
    return y


def _scaled(context: Context, op_type: str, a: Any, b: Any) -> Pairwise | None:
    """Scale plain dot products by scaling the queries, which are fewer than the scores."""
    a, b = (b, a) if op_type == "Mul" and isinstance(a, Value) else (a, b)
    dots = a.terms.get(a.formula.node) if isinstance(a, Pairwise) and not a.is_softmax else None
    if not isinstance(dots, Dots) or not isinstance(b, Value) or b.shape[-1:] not in ((), (1,)):
        return None
    scores = _scores(context.apply(op_type, dots.q, b), dots.k)
    return replace(scores, shape=broadcast(a.shape, scores.shape))


def _triangular(call: OpCall) -> Pairwise:
    x, upper, [diagonal] = _pairwise(call), call.get("upper", 1), call.numbers(1, default=0)
    zero = leaves.zeros((), x.dtype)
    return _by_gap(
        x, lambda x, gap: arithmetic.where(gap >= diagonal if upper else gap <= diagonal, x, zero)
    )


def _moved(x: Pairwise, lead: Shape, move: Callable[[Value], Value]) -> Pairwise:
    """`x` with the axes before its last two rearranged, into the shape `lead`."""

    def changed(term: Any) -> Any:
        if isinstance(term, Dots):
            return Dots(changed(term.q), changed(term.k))
        return move(expanded(term, (*x.shape[:-2], 1, 1)))

    return with_terms(x, (*lead, *x.shape[-2:]), changed)


def _with_lead(x: Pairwise, lead: Shape) -> Pairwise:
    return _moved(x, lead, lambda term: reshaped(term, (*lead, *term.shape[-2:])))


def _transpose(call: OpCall) -> Pairwise:
    x = _pairwise(call)
    *order, before, last = call.get("perm", range(x.ndim)[::-1])
    require(min(before, last) == x.ndim - 2 and (before < last or not x.is_softmax), ONLY_ATTENTION)
    lead = tuple(x.shape[axis] for axis in order)
    x = _moved(x, lead, lambda term: term.transposed([*order, x.ndim - 2, x.ndim - 1]))
    if before < last:
        return x
    shape = (*lead, x.shape[KEY], x.shape[QUERY])
    return with_terms(x, shape, lambda t: Dots(t.k, t.q) if isinstance(t, Dots) else _swapped(t))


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
    return replace(x, shape=broadcast(x.shape, tuple(call.extents(1))))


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
    require(not x.is_softmax and axis in (-1, x.ndim - 1), ONLY_ATTENTION)
    return replace(x, is_softmax=True)


def _dropout(call: OpCall) -> Pairwise:
    x, [rate] = _pairwise(call), call.numbers(1, "ratio", 0.5)
    call.get("seed", None)
    require(x.is_softmax, ONLY_ATTENTION)
    return replace(x, dropout=1 - (1 - x.dropout) * (1 - rate))


def _weighted_sums(call: OpCall) -> Value:
    x, v = _pairwise(call), call.value(1)
    require(x.is_softmax, ONLY_ATTENTION)
    causal, window = (gaps := Gaps(x)).visible()
    y = _attend(replace(x, formula=gaps.simplified(causal, window)), v, causal, window)
    return _with_dropout_mode(call.context, y, x.dropout, [*x.terms.values(), v])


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
        y = attend(q, k, v, causal=causal, dropout=dropout)
        return _with_dropout_mode(context, y, dropout, [q, k, v])
    scores = context.apply("MatMul", q, _swapped(k))
    if causal:
        barrier = context.apply("Expand", Value.constant(-math.inf, q.dtype), scores.shape[-2:])
        scores = context.apply("Add", scores, context.apply("Trilu", barrier, 1))
    if mask is not None:
        scores = context.apply("Add", scores, mask)
    is_stored = mask is not None and isinstance(scores, Value)
    if is_stored:
        seen = context.apply("ReduceMax", scores, [-1])
        scores = scores.with_tensor(arithmetic.maximum(scores.tensor, _LOWEST))
    weights = context.apply("Dropout", context.apply("Softmax", scores, axis=-1), dropout)
    y = context.apply("MatMul", weights, v)
    if not is_stored:
        return y
    return elementwise(lambda y, seen: arithmetic.where(seen == -math.inf, 0, y), y, seen)


_PRODUCERS: dict[str, Callable[[OpCall], Entry | None]] = {
    "ConstantOfShape": _filled,
    "Einsum": _as_matmul,
    "Expand": _filled,
    "MatMul": _dots,
}
_CONSUMERS: dict[str, Converter] = {
    "Dropout": _dropout,
    "Einsum": _einsum,
    "Expand": _expand,
    "MatMul": _weighted_sums,
    "Reshape": _reshape,
    "Shape": lambda call: vector(
        _pairwise(call).shape[call.get("start", 0) : call.get("end", None)]
    ),
    "Slice": _whole_slice,
    "Softmax": _softmax,
    "Transpose": _transpose,
    "Trilu": _triangular,
    "Unsqueeze": _unsqueeze,
}
