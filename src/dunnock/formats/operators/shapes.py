"""Ops that make constants, tell shapes, or rearrange elements."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from dunnock.formats.importing.calls import Converter, Initializer, OpCall
from dunnock.formats.importing.element_types import dtype_of
from dunnock.formats.importing.extents import fixed_size, product, rows_in, varies
from dunnock.formats.importing.values import (
    Value,
    as_number,
    expanded,
    joined,
    part,
    reshaped,
    vector,
)
from dunnock.graph.types import Rows, Samples, Shape, Steps, require
from dunnock.ops import arranging, leaves, shapes


def _constant(call: OpCall) -> Value:
    for kind, dtype in (("float", "float32"), ("int", "int64")):
        for name in (f"value_{kind}", f"value_{kind}s"):
            if name in call.unread:
                return Value.constant(call.get(name), dtype)
    require(call.unread <= {"value"}, f"These attributes are not supported: {call.unread}.")
    return Value.constant(call.get("value"))


def _constant_of_shape(call: OpCall) -> Value:
    given = call.get("value", None)
    fill = np.float32(0) if given is None else given.reshape(())
    return expanded(Value.constant(fill), tuple(call.extents(0)))


def _range(call: OpCall) -> Value:
    call.get("stash_type", None)  # It concerns only half precision.
    [start], [stop], [step] = call.numbers(0), call.extents(1), call.numbers(2)
    dtype = call.setting(0).dtype
    if not varies(stop):
        call.context.spend(count := math.ceil((stop - start) / step))
        return Value.constant(start + np.arange(count) * step, dtype)
    require(
        (start, step) == (0, 1) and isinstance(stop, Rows),
        "A range over the batch or time must count from 0 by 1.",
    )
    if isinstance(stop, Steps):
        return Value(leaves.Times(stop)().astype(dtype), (), time=0)
    return Value(leaves.arange(stop, dtype=dtype), (), batch=0)


def _shape_of(call: OpCall) -> Shape:
    entry = call.entry(0)
    return entry.array.shape if isinstance(entry, Initializer) else call.x.shape


def _shape(call: OpCall) -> Value:
    return vector(_shape_of(call)[call.get("start", 0) : call.get("end", None)])


def _reshape(call: OpCall) -> Value:
    x, target = call.x, call.extents(1)
    if not call.get("allowzero", 0):
        target = [x.shape[axis] if extent == 0 else extent for axis, extent in enumerate(target)]
    size, source = call.context.batch_size, x.unmerged_shape
    if x.batch is not None and size and Samples() not in rows_in(target):
        # The target has the fixed batch size: find it by the count of elements before it.
        before = fixed_size(source[: source.index(Samples())])
        whole = fixed_size(source) * size
        literal = [whole // -fixed_size(target) if n == -1 else n for n in target]
        for axis in sorted(range(len(target)), key=lambda axis: axis != x.batch):
            if literal[axis] == size and fixed_size(literal[:axis]) == before:
                target[axis] = Samples()
                break
    return reshaped(x, tuple(target))


def _flatten(call: OpCall) -> Value:
    x, axis = call.x, call.get("axis", 1)
    require(abs(axis) <= x.ndim, f"There is no axis {axis} in a tensor of shape {x.shape}.")
    return reshaped(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def _squeeze(call: OpCall) -> Value:
    x, axes = call.x, call.numbers(1, "axes", None)
    if axes is None:
        require(x.batch is None or call.context.batch_size != 1, "It removes the batch axis.")
        axes = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    return x.squeezed(*axes)


def _unsqueeze(call: OpCall) -> Value:
    x, axes = call.x, call.numbers(1, "axes")
    return functools.reduce(Value.unsqueezed, sorted(shapes.as_axes(axes, x.ndim + len(axes))), x)


def _expand(call: OpCall) -> Value:
    x, target = call.x, call.extents(1)
    place = None if x.batch is None else x.batch + len(target) - x.ndim
    spelled = [axis == place and n == call.context.batch_size for axis, n in enumerate(target)]
    return expanded(x, tuple(1 if same else n for same, n in zip(spelled, target, strict=True)))


def _split(call: OpCall) -> list[Value]:
    x, axis, count = call.x, call.get("axis", 0), len(call.node.output)
    call.choice("num_outputs", count)
    extent, sizes = x.extent(axis), call.numbers(1, "split", None)
    if sizes is None:
        sizes = [-(-extent // count)] * (count - 1)
        sizes.append(extent - sum(sizes))
    require(len(sizes) == count and sum(sizes) == extent, f"{sizes} don't add up to {extent}.")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [part(x, axis, start, stop) for start, stop in edges]


def _tile(call: OpCall) -> Value:
    x, repeats = call.x, call.extents(1)
    require(len(repeats) == x.ndim, f"{repeats} doesn't fit a tensor of shape {x.shape}.")
    for axis, count in enumerate(repeats):
        if varies(count):
            require(x.shape[axis] == 1, "Only an axis of 1 can be repeated for the batch or time.")
            x = expanded(x, shapes.replaced((1,) * x.ndim, axis, count))
        elif count != 1:
            counts = shapes.replaced((1,) * x.tensor.ndim, x.position(axis), count)
            x = x.with_tensor(arranging.tile(x.tensor, counts))
    return x


def _eye_like(call: OpCall) -> Value:
    x, code = call.x, call.get("dtype", None)
    require(x.ndim == 2, f"It takes a matrix, not shape {x.shape}.")
    call.context.spend(x.extent(0) * x.extent(1))
    dtype = x.dtype if code is None else dtype_of(code)
    return Value.constant(np.eye(x.extent(0), x.extent(1), call.get("k", 0)), dtype)


def _depth_to_space(call: OpCall) -> Value:
    size, (n, c, h, w) = call.get("blocksize"), call.x.shape
    depth = c // size**2
    if call.choice("mode", "DCR", "CRD") == "DCR":
        blocks = reshaped(call.x, (n, size, size, depth, h, w)).transposed((0, 3, 4, 1, 5, 2))
    else:
        blocks = reshaped(call.x, (n, depth, size, size, h, w)).transposed((0, 1, 4, 2, 5, 3))
    return reshaped(blocks, (n, depth, h * size, w * size))


def _space_to_depth(call: OpCall) -> Value:
    size, (n, c, h, w) = call.get("blocksize"), call.x.shape
    order = (0, 3, 5, 1, 2, 4) if call.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = reshaped(call.x, (n, c, h // size, size, w // size, size)).transposed(order)
    return reshaped(blocks, (n, c * size**2, h // size, w // size))


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda call: joined(call.values, call.get("axis")),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda call: as_number(product(_shape_of(call))),
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda call: call.x.transposed(call.get("perm", range(call.x.ndim)[::-1])),
    "Unsqueeze": _unsqueeze,
}
