"""The ops that count rows, or move values along time."""

from __future__ import annotations

import numpy as np

from dunnock.formats.onnx.exports.builder import Builder
from dunnock.formats.onnx.exports.tensors import bounded, kept_where, scatter
from dunnock.graph.node import Node
from dunnock.graph.types import Rows, Steps
from dunnock.ops import leaves, sequences, shapes


def emit(b: Builder, node: Node) -> str | None:
    """The name of the node's value, if its op is of this family."""
    x = [b.names[operand] for operand in node.inputs]
    match op := node.op:
        case leaves.Count(Steps() as layout):
            return b.op("ReduceSum", b.lengths(layout), keepdims=0)
        case leaves.Count(rows):
            return (
                b.op("Squeeze", b.extent(rows), [0]) if isinstance(rows, Rows) else b.constant(rows)
            )
        case leaves.Iota(Steps() as layout):
            starts = b.unsqueeze(b.op("CumSum", b.lengths(layout), 0, exclusive=1), [1])
            return b.cast(b.op("Add", starts, b.counting(layout)), "int32")
        case leaves.Iota(rows):
            return b.cast(
                b.counting(rows) if isinstance(rows, Rows) else b.constant(range(rows)), "int32"
            )
        case leaves.Lengths(layout):
            return b.cast(b.lengths(layout), "int32")
        case leaves.Times(layout):
            return b.op("Expand", b.cast(b.counting(layout), "int32"), b.shape((layout,)))
        case sequences.Spread():
            return b.op("Expand", b.unsqueeze(x[0], [1]), b.shape(node.shape))
        case sequences.SumSteps():
            return b.op("ReduceSum", b.masked(x[0], node.inputs[0].type), [1], keepdims=0)
        case sequences.MaxSteps():
            return b.op("ReduceMax", b.masked(x[0], node.inputs[0].type, -np.inf), [1], keepdims=0)
        case sequences.TakeSteps(layout) | sequences.ScatterSteps(layout):
            source, times = node.inputs
            if _is_every_step(times, layout):
                return x[0]
            rank = b.axis(times, len(times.shape))
            valid, safe = bounded(b, x[1], "int32", b.unsqueeze(b.lengths(layout), range(1, rank)))
            if isinstance(op, sequences.TakeSteps):
                y = b.op("GatherND", x[0], b.unsqueeze(safe, [rank]), batch_dims=1)
                return kept_where(b, y, valid, rank, source.shape[1:], node.dtype)
            item = node.shape[1:]
            values = kept_where(b, b.masked(x[0], source.type), valid, rank, item, node.dtype)
            return scatter(b, node, values, safe, 1, item)
        case sequences.StepWindows():
            padded = b.masked(x[0], node.inputs[0].type)
            padded = b.pad_time(padded, node.inputs[0], [op.before], [op.after])
            return b.op("Gather", padded, _window_times(b, op), axis=1)
        case sequences.FoldSteps(layout):
            places = b.op("Sub", _window_times(b, op), op.before)
            valid, safe = bounded(b, places, "int64", b.unsqueeze(b.lengths(layout), [1, 2]))
            item = node.shape[1:]
            values = kept_where(b, b.masked(x[0], node.inputs[0].type), valid, 3, item, node.dtype)
            return scatter(b, node, values, safe, 1, item)
    return None


def _is_every_step(times: Node, layout: Steps) -> bool:
    """Whether these times pair a fixed axis with sequences of its length, which moves nothing."""
    if layout.resizes or times.shape != (layout.samples, layout.source):
        return False
    width: int = times.type.row_size
    origin = times.inputs[0].op if isinstance(times.op, shapes.Broadcast) else None
    return isinstance(origin, leaves.Constant) and origin.array.tolist() == [*range(width)]


def _window_times(b: Builder, op: sequences.SlidingSteps) -> str:
    starts = b.unsqueeze(b.op("Mul", b.counting(op.places), op.stride), [1])
    return b.op("Add", starts, [tap * op.dilation for tap in range(op.size)])
