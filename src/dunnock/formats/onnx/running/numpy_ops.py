"""ONNX's cheap ops in NumPy, for the shapes that no program can take.

A function's parameters are the op's inputs, and then its attributes by their own names. No function
writes to an operand, so any may give a view of one.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dunnock.formats.importing.values import MAXIMUM_TENSOR
from dunnock.formats.onnx import files
from dunnock.formats.onnx.imports.parsing import OnnxNode
from dunnock.formats.onnx.running import selection
from dunnock.graph.types import Array, require

Function = Callable[..., Any]


def function_for(node: OnnxNode, opset: int) -> Function | None:
    """The node as a function of its inputs, if all its attributes are known here."""
    if (function := _FUNCTIONS.get(node.label)) is None:
        return None
    signature, keywords = _signature(function), dict(node.attributes)
    if "opset" in signature.parameters:
        keywords["opset"] = opset
    if "node" in signature.parameters:
        keywords["node"] = node
    try:
        signature.bind(*node.operator.input, **keywords)
    except TypeError:
        return None
    return functools.partial(function, **keywords) if keywords else function


_signature = functools.cache(inspect.signature)


def _numbers(x: Any) -> list[Any]:
    """An input, or the attribute that it was in an older opset."""
    return x.ravel().tolist() if isinstance(x, np.ndarray) else list(x)


def _bounded(shape: Sequence[int]) -> Sequence[int]:
    if math.prod(shape) > MAXIMUM_TENSOR:
        raise ValueError(f"A result of shape {tuple(shape)} is too large.")
    return shape


def _constant(*, node: OnnxNode, **attributes: Any) -> Array:
    [(name, value)] = attributes.items()
    if name == "value":
        return np.asarray(value, files.numpy_type(node.element_type(0, ()) or 1))
    return np.array(value, "int64" if name.startswith("value_int") else "float32")


def _filled(shape: Array, *, node: OnnxNode, value: Array | None = None) -> Array:
    dtype = files.numpy_type(node.element_type(0, ()) or 1)
    return np.full(_bounded(shape.tolist()), 0 if value is None else value.item(), dtype)


def _range(start: Array, limit: Array, delta: Array) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    [count] = _bounded([max(-int((first - last) // step), 0)])
    if start.dtype.kind == "f":
        count = max(math.ceil((last - first) / step), 0)
    return (first + np.arange(count) * step).astype(start.dtype)


def _reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    extents = shape.tolist()
    if not allowzero and 0 in extents:
        extents = [extent or x.shape[axis] for axis, extent in enumerate(extents)]
    return x.reshape(extents)


def _unsqueeze(x: Array, axes: Any) -> Array:
    shape, axes = list(x.shape), _numbers(axes)
    rank = len(shape) + len(axes)
    for axis in sorted(range(rank)[axis] for axis in axes):
        shape.insert(axis, 1)
    return x.reshape(shape)


def _expand(x: Array, shape: Array) -> Array:
    if (target := tuple(shape.tolist())) == x.shape:
        return x
    return np.broadcast_to(x, _bounded(np.broadcast_shapes(x.shape, target)))


def _tile(x: Array, repeats: Array) -> Array:
    _bounded([extent * count for extent, count in zip(x.shape, repeats.tolist(), strict=True)])
    return np.tile(x, repeats)


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    index, starts = [slice(None)] * x.ndim, _numbers(starts)
    axes = range(len(starts)) if axes is None else _numbers(axes)
    steps = [1] * len(starts) if steps is None else _numbers(steps)
    for axis, start, end, step in zip(axes, starts, _numbers(ends), steps, strict=True):
        # Going backwards, Python would start before the axis.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _split(
    x: Array, split: Any = None, *, node: OnnxNode, axis: int = 0, num_outputs: int = 0
) -> tuple[Array, ...]:
    count, extent = len(node.operator.output), x.shape[axis]
    if split is None:
        return tuple(np.split(x, np.arange(1, count) * -(-extent // count), axis))
    sizes = _numbers(split)
    require(len(sizes) == count and sum(sizes) == extent, f"{sizes} don't add up to {extent}.")
    return tuple(np.split(x, np.cumsum(sizes[:-1], dtype=int), axis))


def _pad(x: Array, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Array:
    pads, margins = _numbers(pads), [(0, 0)] * x.ndim
    axes = range(x.ndim) if axes is None else _numbers(axes)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if min(before, after) < 0:  # A cut that passes the far end takes from the padding there.
            size = before + x.shape[axis] + after
            require(size >= 0, f"The pads {pads} leave less than nothing.")
            x = _slice(x, [max(-before, 0)], [max(x.shape[axis] + min(after, 0), 0)], [axis])
            before, after = min(before, size), min(after, size)
        margins[axis] = max(before, 0), max(after, 0)
    shape = _bounded([a + n + b for n, (a, b) in zip(x.shape, margins, strict=True)])
    if mode != "constant":
        return np.pad(x, margins, mode)  # type: ignore[call-overload,no-any-return]
    y = np.full(shape, 0 if value is None else np.asarray(value).item(), x.dtype)
    y[tuple(slice(a, a + n) for n, (a, _) in zip(x.shape, margins, strict=True))] = x
    return y


def _gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[(slice(None),) * range(x.ndim)[axis] + (indices,)]


def _gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    index = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return x[tuple(index)]


def _columns(indices: Array) -> tuple[Array, ...]:
    return tuple(indices[..., column] for column in range(indices.shape[-1]))


def _gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    shared = np.indices(indices.shape[:-1], sparse=True)[:batch_dims] if batch_dims else ()
    return x[(*shared, *_columns(indices))]


def _scatter_nd(x: Array, indices: Array, updates: Array) -> Array:
    y = x.copy()
    y[_columns(indices)] = updates
    return y


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _power(a: Array, b: Array) -> Any:
    exact = a.dtype.kind in "iu" and b.dtype.kind in "iu" and (b >= 0).all()
    return np.power(a, b if exact or b.dtype.kind not in "iu" else b.astype(float)).astype(a.dtype)


def _clip(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def _reduction(function: Function, initial: Callable[[Array], Any] | None = None) -> Function:
    def reduce(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        axes = () if axes is None else tuple(_numbers(axes))
        if not axes and noop_with_empty_axes:
            return x
        start = {"initial": initial(x)} if initial and not x.size else {}
        return function(x, axis=axes or None, keepdims=bool(keepdims), **start).astype(x.dtype)

    return reduce


def _extreme(x: Array, sign: int) -> Any:
    """The greatest or least value of an array's type."""
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).max if sign > 0 else np.iinfo(x.dtype).min
    return sign > 0 if x.dtype.kind == "b" else sign * math.inf


def _position(function: Function) -> Function:
    def find(x: Array, *, axis: int = 0, keepdims: int = 1) -> Any:
        return function(x, axis, keepdims=bool(keepdims)).astype("int64")

    return find


def _cumsum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    y = np.moveaxis(x, axis.item(), 0)[:: -1 if reverse else 1].cumsum(0, x.dtype)
    if exclusive:
        y = np.concatenate([np.zeros_like(y[:1]), y[:-1]])
    return np.moveaxis(y[:: -1 if reverse else 1], 0, axis.item())


def _softmax(x: Array, *, opset: int, axis: int | None = None) -> Array:
    first = range(x.ndim)[(-1 if opset >= 13 else 1) if axis is None else axis]
    axes = (first,) if opset >= 13 else tuple(range(first, x.ndim))
    powers = np.exp(x - x.max(axes, keepdims=True, initial=-math.inf))
    return powers / powers.sum(axes, keepdims=True)


def _top_k(
    x: Array, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    count = np.asarray(k).item()
    require(0 <= count <= x.shape[axis], f"It can't take {count} of {x.shape[axis]} values.")
    keys = (~x if x.dtype.kind in "iu" else -x) if largest else x
    places = keys.argsort(axis, "stable").take(np.arange(count), axis)
    return np.take_along_axis(x, places, axis), places.astype("int64")


def _insert(items: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    place = len(items) if position is None else position.item()
    require(abs(place) <= len(items), f"A sequence of {len(items)} has no position {place}.")
    return [*items[:place], x, *items[place:]]


def _erase(items: list[Array], position: Array | None = None) -> list[Array]:
    place = range(len(items))[-1 if position is None else position.item()]
    return items[:place] + items[place + 1 :]


def _to_sequence(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    if split is not None and split.ndim:
        require(split.sum() == x.shape[axis], f"{split} don't add up to {x.shape[axis]}.")
        return np.split(x, split.cumsum()[:-1], axis)
    size = 1 if split is None else split.item()
    pieces = [_slice(x, [at], [at + size], [axis]) for at in range(0, x.shape[axis], size)]
    return pieces if keepdims or split is not None else [each.squeeze(axis) for each in pieces]


def _unary(function: Function) -> Function:
    return lambda x: function(x)  # noqa: PLW0108  A ufunc has no signature to check.


def _variadic(function: Function) -> Function:
    return lambda *operands: functools.reduce(function, operands)


_UNARY: dict[str, Function] = {
    "Abs": np.abs, "Ceil": np.ceil, "Cos": np.cos, "Exp": np.exp, "Floor": np.floor,
    "IsNaN": np.isnan, "Log": np.log, "Neg": np.negative, "Not": np.logical_not,
    "Reciprocal": np.reciprocal, "Round": np.rint, "Sign": np.sign, "Sin": np.sin, "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}  # fmt: skip
_BINARY: dict[str, Function] = {
    "Add": np.add, "And": np.logical_and, "Div": _divide, "Equal": np.equal, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal, "Less": np.less, "LessOrEqual": np.less_equal,
    "Max": np.maximum, "Min": np.minimum, "Mul": np.multiply, "Or": np.logical_or, "Pow": _power,
    "Sub": np.subtract, "Sum": np.add, "Xor": np.logical_xor,
}  # fmt: skip
_FUNCTIONS: dict[str, Function] = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _variadic(function) for name, function in _BINARY.items()},
    "ArgMax": _position(np.argmax),
    "ArgMin": _position(np.argmin),
    "Cast": lambda x, *, to, saturate=1: x.astype(files.numpy_type(to), copy=False),
    "CastLike": lambda x, like, *, saturate=1: x.astype(like.dtype, copy=False),
    "Clip": _clip,
    "Compress": selection.compress,
    "Concat": lambda *operands, axis: np.concatenate(operands, axis),
    "ConcatFromSequence": lambda items, *, axis, new_axis=0: (np.stack if new_axis else np.concatenate)(items, axis),
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "CumSum": _cumsum,
    "Expand": _expand,
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda x: x,
    "MatMul": lambda a, b: np.matmul(a, b).astype(a.dtype, copy=False),
    "Mod": lambda a, b, *, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "NonMaxSuppression": selection.non_max_suppression,
    "NonZero": selection.non_zero,
    "Pad": _pad,
    "Range": _range,
    "ReduceMax": _reduction(np.maximum.reduce, lambda x: _extreme(x, -1)),
    "ReduceMean": _reduction(np.mean),
    "ReduceMin": _reduction(np.minimum.reduce, lambda x: _extreme(x, 1)),
    "ReduceProd": _reduction(np.multiply.reduce),
    "ReduceSum": _reduction(np.add.reduce),
    "Relu": lambda x: np.maximum(x, np.zeros((), x.dtype)),
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda items, position: items[position.item()],
    "SequenceConstruct": lambda *items: list(items),
    "SequenceEmpty": lambda *, dtype=1: [],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda items: np.array(len(items), "int64"),
    "Shape": lambda x, *, start=0, end=None: np.array(x.shape[start:end], "int64"),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Size": lambda x: np.array(x.size, "int64"),
    "Slice": _slice,
    "Softmax": _softmax,
    "Softplus": lambda x: np.logaddexp(x, np.zeros((), x.dtype)),
    "Split": _split,
    "SplitToSequence": _to_sequence,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(_numbers(axes))),
    "Tile": _tile,
    "TopK": _top_k,
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Trilu": lambda x, k=None, *, upper=1: (np.triu if upper else np.tril)(x, 0 if k is None else k.item()),
    "Unique": selection.unique,
    "Unsqueeze": _unsqueeze,
    "Where": lambda condition, a, b: np.where(condition, a, b),  # noqa: PLW0108
}
