"""Ops that make constants, tell shapes, or rearrange elements."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from dunnock.formats.importing.calls import Call, Converter, Initializer
from dunnock.formats.importing.values import (
    Value,
    aligned,
    expanded,
    fixed_size,
    reshaped,
)
from dunnock.formats.rows import common_rows, with_rows
from dunnock.graph.types import Rows, Samples, Shape, Steps, require
from dunnock.ops import arithmetic, leaves, shapes
from dunnock.ops.tensor import Tensor


def _constant(call: Call) -> Value:
    for kind, dtype in (("float", "float32"), ("int", "int64")):
        for name in (f"value_{kind}", f"value_{kind}s"):
            if name in call.unread:
                return Value.constant(call.get(name), dtype)
    require(call.unread <= {"value"}, f"These attributes are not supported: {call.unread}.")
    return Value.constant(call.context.arrays.read(call.get("value")))


def _constant_of_shape(call: Call) -> Value:
    given = call.get("value", None)
    fill = np.float32(0) if given is None else call.context.arrays.read(given).reshape(())
    return expanded(Value.constant(fill), tuple(call.extents(0)))


def _range(call: Call) -> Value:
    call.get("stash_type", None)  # It concerns only half precision.
    [start], [stop], [step] = call.numbers(0), call.extents(1), call.numbers(2)
    dtype = call.setting(0).dtype
    if not isinstance(stop, Rows):
        call.context.spend(count := math.ceil((stop - start) / step))
        return Value.constant(start + np.arange(count) * step, dtype)
    require((start, step) == (0, 1), "A range over the batch or time must count from 0 by 1.")
    if isinstance(stop, Steps):
        return Value(leaves.Times(stop)().astype(dtype), (), time=0)
    return Value(leaves.arange(stop, dtype=dtype), (), batch=0)


def _as_number(extent: Any) -> Tensor:
    """A sequence's extent is its own length, as if it were run alone."""
    if isinstance(extent, Steps):
        return leaves.Lengths(extent)().astype("int64")
    return leaves.asarray(extent, "int64")


def _shape_of(call: Call) -> Shape:
    entry = call.entry(0)
    if isinstance(entry, Initializer):
        return entry.array.shape
    require(not call.context.is_merged(call.x), "Its batch and time axes are merged.")
    return call.x.shape


def _shape(call: Call) -> Value:
    extents = _shape_of(call)[call.get("start", 0) : call.get("end", None)]
    if not any(isinstance(extent, Rows) for extent in extents):
        return Value.constant(extents, "int64")
    return _joined([Value.of(_as_number(extent)).unsqueezed(0) for extent in extents], 0)


def _size(call: Call) -> Value:
    factors = map(_as_number, _shape_of(call))
    return Value.of(functools.reduce(arithmetic.multiply, factors, _as_number(1)))


def _reshape(call: Call) -> Value:
    x, target = call.x, call.extents(1)
    merged = call.context.is_merged(x)
    if not call.get("allowzero", 0):
        old = [-1 if merged and isinstance(extent, Rows) else extent for extent in x.shape]
        target = [old[axis] if extent == 0 else extent for axis, extent in enumerate(target)]
    if merged and x.batch is not None:
        x = replace(x.making_room(x.batch + 1), time=x.batch + 1).settled()
    if _merges_steps(x, target) and not call.context.looping:
        return _inferred(call.context.along_time(x, 1).without(1), target)
    size = call.context.batch_size
    if x.batch is not None and size and Samples() not in target:
        # The file spells out its batch size, at a place with as much before it as there was.
        before = fixed_size(x.shape[: x.batch])
        for axis in sorted(range(len(target)), key=lambda axis: axis != x.batch):
            literal = [
                fixed_size(x.shape) * size // -fixed_size(target) if n == -1 else n for n in target
            ]
            if literal[axis] == size and fixed_size(tuple(literal[:axis])) == before:
                target[axis] = Samples()
                break
    return _inferred(x, target)


def _merges_steps(x: Value, target: list[Any]) -> bool:
    """Whether this is (batch, time, ...) -> (-1, ...), as before a layer that sees each step."""
    return (
        (x.batch, target[:1]) == (0, [-1])
        and x.ndim > 1
        and x.shape[1] != 1
        and not any(isinstance(extent, Rows) for extent in (*target, *x.shape[2:]))
        and fixed_size(tuple(target[1:])) == fixed_size(x.shape[2:])
    )


def _inferred(x: Value, target: list[Any]) -> Value:
    """`x` reshaped, where -1 stands for whatever is left."""
    if target.count(-1) == 1:
        missing = [n for n in x.shape if isinstance(n, Rows) and n not in target]
        rest = missing[0] if missing else fixed_size(x.shape) // -fixed_size(tuple(target))
        target[target.index(-1)] = rest
    return reshaped(x, tuple(target))


def _flatten(call: Call) -> Value:
    x, axis = call.x, call.get("axis", 1)
    require(abs(axis) <= x.ndim, f"There is no axis {axis} in a tensor of shape {x.shape}.")
    halves = x.shape[:axis], x.shape[axis:]
    varying = [[extent for extent in half if isinstance(extent, Rows)] for half in halves]
    return reshaped(x, tuple([*v, fixed_size(h)][0] for v, h in zip(varying, halves, strict=True)))


def _squeeze(call: Call) -> Value:
    x, axes = call.x, call.numbers(1, "axes", None)
    if axes is None:
        require(x.batch is None or call.context.batch_size != 1, "It removes the batch axis.")
        axes = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    return x.squeezed(*axes)


def _unsqueeze(call: Call) -> Value:
    x, axes = call.x, call.numbers(1, "axes")
    return functools.reduce(Value.unsqueezed, sorted(shapes.as_axes(axes, x.ndim + len(axes))), x)


def _expand(call: Call) -> Value:
    x, target = call.x, call.extents(1)
    place = None if x.batch is None else x.batch + len(target) - x.ndim
    spelled = [axis == place and n == call.context.batch_size for axis, n in enumerate(target)]
    return expanded(x, tuple(1 if same else n for same, n in zip(spelled, target, strict=True)))


def _joined(values: list[Value], axis: int) -> Value:
    require(len({(v.ndim, v.dtype) for v in values}) == 1, "Its inputs differ in rank or type.")
    rows = common_rows([value.tensor for value in values])
    pieces = aligned(*values)
    tensors = [with_rows(piece.tensor, rows) if rows else piece.tensor for piece in pieces]
    position = pieces[0].holding(tensors[0]).position(axis)
    return pieces[0].holding(shapes.Concatenate(position)(*tensors))


def _split(call: Call) -> list[Value]:
    x, axis, count = call.x, call.get("axis", 0), len(call.node.output)
    call.choice("num_outputs", count)
    extent, sizes = x.extent(axis), call.numbers(1, "split", None)
    if sizes is None:
        sizes = [-(-extent // count)] * (count - 1)
        sizes.append(extent - sum(sizes))
    require(len(sizes) == count and sum(sizes) == extent, f"{sizes} don't add up to {extent}.")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x.holding(shapes.Slice(x.position(axis), a, b)(x.tensor)) for a, b in edges]


def _tile(call: Call) -> Value:
    x, repeats = call.x, call.extents(1)
    require(len(repeats) == x.ndim, f"{repeats} doesn't fit a tensor of shape {x.shape}.")
    for axis, count in enumerate(repeats):
        if isinstance(count, Rows):
            require(x.shape[axis] == 1, "Only an axis of 1 can be repeated for the batch or time.")
            x = expanded(x, shapes.replaced((1,) * x.ndim, axis, count))
        elif count != 1:
            position, shape = x.position(axis), x.tensor.shape
            wide = shapes.replaced(shape, position, count, shape[position])
            copies = shapes.broadcast_to(shapes.expand_dims(x.tensor, position), wide)
            x = x.holding(copies.reshape(shapes.replaced(shape, position, count * shape[position])))
    return x


def _depth_to_space(call: Call) -> Value:
    size, (n, c, h, w) = call.get("blocksize"), call.x.shape
    depth = c // size**2
    if call.choice("mode", "DCR", "CRD") == "DCR":
        blocks = reshaped(call.x, (n, size, size, depth, h, w)).transposed((0, 3, 4, 1, 5, 2))
    else:
        blocks = reshaped(call.x, (n, depth, size, size, h, w)).transposed((0, 1, 4, 2, 5, 3))
    return reshaped(blocks, (n, depth, h * size, w * size))


def _space_to_depth(call: Call) -> Value:
    size, (n, c, h, w) = call.get("blocksize"), call.x.shape
    order = (0, 3, 5, 1, 2, 4) if call.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = reshaped(call.x, (n, c, h // size, size, w // size, size)).transposed(order)
    return reshaped(blocks, (n, c * size**2, h // size, w // size))


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda call: _joined(call.values, call.get("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": _size,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda call: call.x.transposed(call.get("perm", range(call.x.ndim)[::-1])),
    "Unsqueeze": _unsqueeze,
}
