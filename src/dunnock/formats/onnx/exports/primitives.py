"""Each primitive op as ONNX nodes."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np

from dunnock.formats.importing.element_types import code_of
from dunnock.formats.onnx.exports.builder import OnnxBuilder
from dunnock.graph.batch import Batch
from dunnock.graph.node import Node
from dunnock.graph.types import Array, Rows, Steps, Type
from dunnock.ops import (
    control,
    indexing,
    leaves,
    products,
    reductions,
    sequences,
    shapes,
    tails,
    windows,
)
from dunnock.ops.elementwise import Cast, Elementwise, Where
from dunnock.ops.match import is_mark, operands_of
from dunnock.ops.sequences import Spread

_RENAMED = {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "negative": "Neg",
    "rint": "Round",
    "less_equal": "LessOrEqual",
}


def emit(b: OnnxBuilder, node: Node) -> str | None:
    """The name of the node's value, or `None` if its op has no ONNX form."""
    x = [b.names[operand] for operand in node.inputs]
    lead = b.lead(node.shape)
    if is_mark(node):
        return x[0]
    match node.op:
        case leaves.Constant():
            return b.constant(node.op.array)
        case leaves.Variable(storage):  # Another model's live weight is saved as it is now.
            with storage.lock:
                return b.constant(np.asarray(storage.array))
        case control.Check():  # Checks are dropped, since ONNX can't raise an error.
            return x[0]
        case Elementwise(function):
            return _elementwise(b, function, node.dtype, *_unexpanded(b, node))
        case Where():
            condition, first, second = _unexpanded(b, node)
            return b.where(condition, first, second, node.dtype)
        case Cast(dtype):
            return b.cast(x[0], dtype)
        case shapes.Reshape():
            return b.reshape(x[0], lead, node.type.row_shape)
        case shapes.Transpose(axes):
            return b.transpose(x[0], b.axes(node, axes))
        case shapes.Broadcast(shape):
            return b.op("Expand", x[0], b.shape(shape))
        case shapes.Slice(axis, start, stop):
            return b.op("Slice", x[0], [start], [stop], [b.axis(node, axis)])
        case shapes.Flip(axis):
            return b.op("Slice", x[0], [-1], [-(2**63)], [b.axis(node, axis)], [-1])
        case shapes.Concatenate(axis):
            return b.op("Concat", *x, axis=b.axis(node, axis))
        case reductions.Sum(axes) | reductions.Max(axes):
            source, adds = node.inputs[0], isinstance(node.op, reductions.Sum)
            fill = 0 if adds else leaves.lowest(node.dtype)
            whole = b.masked(x[0], source.type, fill) if 0 in axes else x[0]
            y = b.op("ReduceSum" if adds else "ReduceMax", whole, b.axes(source, axes))
            return b.op("Squeeze", y, [1]) if b.lead(source.shape) == 2 > lead else y
        case products.Contract():
            return _contract(b, node, node.op)
        case indexing.Take(axis):
            return _take(b, node, axis)
        case indexing.Scatter(axis):
            ids = node.inputs[1]
            valid, safe = _bounded(b, x[1], ids.dtype, node.shape[axis])
            return _scatter_valid(b, node, valid, safe, b.axis(ids, len(ids.shape)), axis)
        case windows.Windows(axis, sizes):
            shape = node.inputs[0].shape
            extents, item = shape[axis : axis + len(sizes)], shape[axis + len(sizes) :]
            flat = b.reshape(x[0], b.axis(node, axis), (math.prod(extents), *item))
            return b.op("Gather", flat, _positions(node.op, extents), axis=b.axis(node, axis))
        case windows.Fold(axis, sizes):
            extents, item = node.shape[axis : axis + len(sizes)], node.shape[axis + len(sizes) :]
            shared = b.axis(node, axis)
            flat = b.op("Concat", b.op("Shape", x[0], end=shared), [1], axis=0)
            places = b.op("Expand", _positions(node.op, extents).ravel(), flat)
            return _scatter(b, node, x[0], places, shared, item)
    return _along_time(b, node)


def _unexpanded(b: OnnxBuilder, node: Node) -> list[str]:
    """The operands, leaving their broadcasts to ONNX if one of them has the result's shape."""
    broadcasts = [isinstance(x.op, shapes.Broadcast | Spread) for x in node.inputs]
    if all(broadcasts):
        broadcasts[0] = False

    def source(x: Node) -> str:
        name = b.names[x.inputs[0]]
        return b.unsqueeze(name, [1]) if isinstance(x.op, Spread) else name

    pairs = zip(node.inputs, broadcasts, strict=True)
    return [source(x) if broadcast else b.names[x] for x, broadcast in pairs]


def _elementwise(b: OnnxBuilder, function: str, dtype: str, *x: str) -> str:
    one = np.ones((), dtype)
    match function:
        case "stop_gradient":
            return x[0]
        case "floor_divide":  # Padding may hold a zero divisor, which must not raise.
            zero = b.op("Equal", x[1], 0 * one)
            divisor = b.op("Where", zero, one, x[1])
            exact = b.op("Sub", x[0], b.op("Mod", x[0], divisor))
            return b.op("Where", zero, 0 * one, b.op("Div", exact, divisor))
        case "fmod":
            return b.op("Mod", *x, fmod=1)
        case "round_to_float16" | "round_to_bfloat16":
            narrow = code_of(function.removeprefix("round_to_"))
            return b.cast(b.op("Cast", x[0], to=narrow), dtype)
        case "erfc":
            return _erfc(b, x[0], one)
        case "expm1":  # Near zero, it is 2 t / (1 - t) with t = tanh(x / 2).
            t = b.op("Tanh", b.op("Mul", x[0], one / 2))
            near = b.op("Div", b.op("Add", t, t), b.op("Sub", one, t))
            return b.op("Where", b.op("Less", x[0], one), near, b.op("Sub", b.op("Exp", x[0]), one))
        case "log1p":  # What 1 + x rounds away is added back, times the derivative.
            u = b.op("Add", x[0], one)
            lost = b.op("Div", b.op("Sub", x[0], b.op("Sub", u, one)), u)
            small = b.op("Less", b.op("Abs", x[0]), one)
            return b.op("Add", b.op("Log", u), b.op("Where", small, lost, 0 * one))
        case "softplus" if dtype == "float64":  # ONNX Runtime has Softplus only in float32.
            power = b.op("Exp", b.op("Neg", b.op("Abs", x[0])))
            return b.op("Add", b.op("Relu", x[0]), _elementwise(b, "log1p", dtype, power))
    return b.op(_RENAMED.get(function, function.capitalize()), *x)


def _erfc(b: OnnxBuilder, x: str, one: Array) -> str:
    size = b.op("Min", b.op("Abs", x), one * tails.REACH[one.dtype.name])
    divisor = b.op("Add", size, one * tails.CENTRE)
    u = b.op("Div", b.op("Sub", size, one * tails.CENTRE), divisor)
    *others, series = (b.constant(one * each) for each in tails.coefficients(one.dtype.name))
    for coefficient in reversed(others):
        series = b.op("Add", b.op("Mul", series, u), coefficient)
    tail = b.op("Mul", b.op("Div", series, divisor), b.op("Exp", b.op("Mul", b.op("Neg", x), x)))
    return b.op("Where", b.op("Less", x, 0 * one), b.op("Sub", 2 * one, tail), tail)


def _contract(b: OnnxBuilder, node: Node, op: products.Contract) -> str:
    left, right = node.inputs
    x = [b.names[o] if node.rows else b.masked(b.names[o], o.type) for o in node.inputs]
    if (
        len(op.right) == 2
        and not right.rows
        and (op.left[-1:], op.left[:-1] + op.right[1]) == (op.right[0], op.result)
    ):
        return b.op("MatMul", *x)
    letters = sorted(set(op.left + op.right))
    renamed = dict(zip(letters, string.ascii_lowercase, strict=False))
    for term, operand in ((op.left, left), (op.right, right)):
        if b.lead(operand.shape) == 2:
            renamed[term[0]] = renamed[term[0]][0] + "z"
    terms = ["".join(renamed[c] for c in term) for term in (op.left, op.right, op.result)]
    return b.op("Einsum", *x, equation="{},{}->{}".format(*terms))


def _bounded(b: OnnxBuilder, ids: str, dtype: str, count: Any) -> tuple[str, str]:
    """Which ids are in range, and all of them as int64 with zero for the others."""
    ids = ids if dtype == "int64" else b.cast(ids, "int64")
    valid = b.op("And", b.op("GreaterOrEqual", ids, 0), b.op("Less", ids, count))
    return valid, b.op("Where", valid, ids, 0)


def _kept_where(
    b: OnnxBuilder, x: str, valid: str, rank: int, item: Any, dtype: str, fill: Any = 0
) -> str:
    """`x` with `fill` for each item that isn't `valid`, which has `rank` axes."""
    return b.where(
        b.unsqueeze(valid, range(rank, rank + len(item))), x, b.constant(fill, dtype), dtype
    )


def _take(b: OnnxBuilder, node: Node, axis: int) -> str:
    table, ids = node.inputs
    rank, item = b.axis(ids, len(ids.shape)), table.shape[axis + 1 :]
    valid, safe = _bounded(b, b.names[ids], ids.dtype, table.shape[axis])
    origin = ids.inputs[0] if isinstance(ids.op, Cast) else ids
    checked = isinstance(origin.op, control.Check) and not b.in_scan
    if checked:  # Gather then refuses an id that is too large, as we do.
        safe = b.masked(b.cast(b.names[ids], "int64"), Type("int64", ids.shape))
    if axis:
        shared = b.axis(table, axis)
        y = b.op("GatherND", b.names[table], b.unsqueeze(safe, [rank]), batch_dims=shared)
    else:
        y = b.op("Gather", b.names[table], safe)
    return y if checked else _kept_where(b, y, valid, rank, item, node.dtype)


def _blank(scatter: Node) -> Any:
    return 0 if scatter.op.merged_by == "add" else leaves.lowest(scatter.dtype)


def _scatter_valid(b: OnnxBuilder, node: Node, valid: str, ids: str, rank: int, axis: int) -> str:
    """Scatters the first operand along `axis`, without its padding and the ids not `valid`."""
    source, item = node.inputs[0], node.shape[axis + 1 :]
    values = b.masked(b.names[source], source.type, _blank(node))
    values = _kept_where(b, values, valid, rank, item, node.dtype, _blank(node))
    return _scatter(b, node, values, ids, b.axis(node, axis), item)


def _scatter(b: OnnxBuilder, node: Node, values: str, ids: str, shared: int, item: Any) -> str:
    """The sums or maxima of the items of `values` by their `ids`, after the `shared` axes."""
    shape, flat = b.shape(node.shape), (-1, math.prod(item))
    values = b.reshape(values, shared, flat)
    ids = b.op("Expand", b.reshape(ids, shared, (-1, 1)), b.op("Shape", values))
    if b.in_scan:
        shape = b.op("Concat", b.op("Shape", values, end=1), list(node.shape[1:]), axis=0)
    blank = b.reshape(b.op("Expand", b.constant(_blank(node), node.dtype), shape), shared, flat)
    reduction = "add" if node.op.merged_by == "add" else "max"
    y = b.op("ScatterElements", blank, ids, values, axis=shared, reduction=reduction)
    return b.op("Reshape", y, shape)


def _positions(op: windows.Sliding, extents: Any) -> Any:
    """(*places, *sizes): where each element of each window is, among the flattened extents."""
    numbers = np.arange(math.prod(extents), dtype="int64").reshape(extents)
    return windows.Windows(0, op.sizes, op.strides, op.dilations).evaluate(Batch(0), numbers)


def _along_time(b: OnnxBuilder, node: Node) -> str | None:
    """The name of the node's value, if its op counts rows or moves values along time."""
    x = [b.names[operand] for operand in node.inputs]
    match op := node.op:
        case leaves.Count(Steps() as layout):
            return b.op("ReduceSum", b.lengths(layout), keepdims=0)
        case leaves.Count(Rows() as rows):
            return b.op("Squeeze", b.extent(rows), [0])
        case leaves.Count(rows):
            return b.constant(rows)
        case leaves.Iota(Steps() as layout):
            starts = b.unsqueeze(b.op("CumSum", b.lengths(layout), 0, exclusive=1), [1])
            return b.cast(b.op("Add", starts, b.arange(layout)), "int32")
        case leaves.Iota(rows):
            return b.cast(b.arange(rows), "int32")
        case leaves.Lengths(layout):
            return b.cast(b.lengths(layout), "int32")
        case leaves.Times(layout):
            return b.op("Expand", b.cast(b.arange(layout), "int32"), b.shape((layout,)))
        case sequences.Spread():
            return b.op("Expand", b.unsqueeze(x[0], [1]), b.shape(node.shape))
        case sequences.SumSteps():
            return b.op("ReduceSum", b.masked(x[0], node.inputs[0].type), [1], keepdims=0)
        case sequences.MaxSteps():
            padded = b.masked(x[0], node.inputs[0].type, leaves.lowest(node.dtype))
            return b.op("ReduceMax", padded, [1], keepdims=0)
        case sequences.Timed(layout):
            source, times = node.inputs
            if _is_every_step(times, layout):
                return x[0]
            rank = b.axis(times, len(times.shape))
            valid, safe = _bounded(b, x[1], "int32", b.unsqueeze(b.lengths(layout), range(1, rank)))
            if isinstance(op, sequences.TakeSteps):
                y = b.op("GatherND", x[0], b.unsqueeze(safe, [rank]), batch_dims=1)
                return _kept_where(b, y, valid, rank, source.shape[1:], node.dtype)
            return _scatter_valid(b, node, valid, safe, rank, 0)
        case sequences.StepWindows():
            padded = b.masked(x[0], node.inputs[0].type)
            padded = b.pad_time(padded, node.inputs[0], [op.before], [op.after])
            return b.op("Gather", padded, _window_times(b, op), axis=1)
        case sequences.FoldSteps(layout):
            places = b.op("Sub", _window_times(b, op), op.before)
            valid, safe = _bounded(b, places, "int64", b.unsqueeze(b.lengths(layout), [1, 2]))
            return _scatter_valid(b, node, valid, safe, 3, 0)
    return None


def _is_every_step(times: Node, layout: Steps) -> bool:
    """Whether these times pair a fixed axis with sequences of its length, which moves nothing."""
    if layout.resizes or times.shape != (layout.samples, layout.source):
        return False
    numbers = shapes.broadcast_to(leaves.iota(layout.source), times.shape)
    return operands_of(times, lambda: numbers) is not None


def _window_times(b: OnnxBuilder, op: sequences.SlidingSteps) -> str:
    starts = b.unsqueeze(b.op("Mul", b.arange(op.places), op.stride), [1])
    return b.op("Add", starts, [tap * op.dilation for tap in range(op.size)])
