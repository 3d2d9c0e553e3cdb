"""Caffe's layers as tensor code, in Caffe's order of axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.formats import channels
from dunnock.formats.caffe.schema import Message, word
from dunnock.formats.channels import channels_first, pointwise
from dunnock.graph.types import require
from dunnock.ops import activations, arithmetic, arranging, control, leaves, shapes
from dunnock.ops.products import einsum
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class Call:
    """One layer: its settings, its number of tops, and its weight (0) or bias (1) in a shape."""

    settings: Message
    tops: int
    parameter: Callable[[int, Sequence[int]], Tensor]


def _axis(x: Tensor, axis: int) -> int:
    axis = shapes.as_axis(axis, x.ndim)
    require(axis, "It works along the batch axis, which can't be imported.")
    return axis


def _inner_product(call: Call, x: Tensor) -> Tensor:
    units = call.settings.num_output
    require(units, "It needs a num_output.")
    x = x.reshape(*x.shape[: _axis(x, call.settings.axis)], -1)
    y = x @ call.parameter(0, (x.shape[-1], units))
    return y + call.parameter(1, (units,)) if call.settings.bias_term else y


def _each_axis(settings: Message, field: str, axes: int, default: int) -> list[int]:
    """A setting that is one number, one for each axis, or given as its `_h` and `_w`."""
    stem = field.removesuffix("_size")
    pair = [] if field == "dilation" else [f"{stem}_h", f"{stem}_w"]
    values = list(getattr(settings, field))
    if any(map(settings.HasField, pair)):
        require(not values and axes == 2, f"It can't have {' and '.join(pair)} here.")
        return [getattr(settings, name) for name in pair]
    require(len(values) in (0, 1, axes), f"It has {len(values)} of {field} for {axes} axes.")
    return values if len(values) == axes else (values or [default]) * axes


def _geometry(settings: Message, axes: int) -> tuple[list[int], list[int], list[int]]:
    sizes = _each_axis(settings, "kernel_size", axes, 0)
    strides = _each_axis(settings, "stride", axes, 1)
    require(min(*sizes, *strides) > 0, "It needs a kernel size and a stride above 0.")
    return sizes, strides, _each_axis(settings, "pad", axes, 0)


def _convolution(call: Call, x: Tensor) -> Tensor:
    settings, axes = call.settings, x.ndim - 2
    require(1 <= axes <= 3, f"It takes channels and 1 to 3 more axes, not a shape of {x.shape}.")
    filters, groups = settings.num_output, settings.group
    require(
        filters and groups and x.shape[1] % groups == filters % groups == 0,
        f"{x.shape[1]} channels and {filters} filters don't divide into {groups} groups.",
    )
    sizes, strides, pads = _geometry(settings, axes)
    dilations = _each_axis(settings, "dilation", axes, 1)
    taps = channels.windows(x, sizes, strides, [(p, p) for p in pads], dilations=dilations)
    weight = call.parameter(0, (*sizes, x.shape[1] // groups, filters))
    places, offsets, group = "zyx"[:axes], "ijk"[:axes], "g" * (groups > 1)
    if group:
        taps = taps.reshape(*taps.shape[:-1], groups, -1)
        weight = weight.reshape(*weight.shape[:-1], groups, -1)
    y = einsum(f"n{places}{offsets}{group}c,{offsets}c{group}f->n{places}{group}f", taps, weight)
    y = y.reshape(*y.shape[: 1 + axes], filters)
    return channels_first(y + call.parameter(1, (filters,)) if settings.bias_term else y)


def _pooling(call: Call, x: Tensor) -> Tensor:
    """Caffe rounds the number of windows up. A mean counts the padding, but no overhang."""
    settings, extents = call.settings, x.shape[2:]
    require(x.ndim == 4, f"It takes (batch, channels, height, width), not {x.shape}.")
    if settings.global_pooling:
        given = [_each_axis(settings, *each) for each in (("kernel_size", 2, 0), ("pad", 2, 0))]
        require(not np.any(given), "Global pooling has no kernel size and no padding.")
    whole = list(extents), [1, 1], [0, 0]
    sizes, strides, pads = whole if settings.global_pooling else _geometry(settings, 2)
    rounded = math.ceil if word(settings, "round_mode") == "CEIL" else math.floor
    margins, spans = [], []
    for extent, size, stride, pad in zip(extents, sizes, strides, pads, strict=True):
        require(pad < size, "Its padding must be smaller than its kernel.")
        last = rounded((extent + 2 * pad - size) / stride) * stride
        last -= stride * (any(pads) and last >= extent + pad)
        require(0 <= last < extent + pad, f"A window of {size} lies outside an axis of {extent}.")
        margins.append((pad, last + size - pad - extent))
        spans.append((extent + 2 * pad, size, stride, last + size - 2 * pad - extent))
    if word(settings, "pool") == "MAX":
        taps = channels.windows(x, sizes, strides, margins, fill=-math.inf)
        return channels_first(channels.largest(taps, (3, 4)))
    total = channels.windows(x, sizes, strides, margins).sum((3, 4))
    height, width = (leaves.as_tensor(channels.taps_within(*span), x.dtype) for span in spans)
    return channels_first(total / (height[..., None] * width))


def _relu(call: Call, x: Tensor) -> Tensor:
    slope = call.settings.negative_slope
    leaky = functools.partial(activations.leaky_relu, slope=slope)
    return pointwise(leaky if slope else activations.relu, x)


def _softmax(call: Call, x: Tensor) -> Tensor:
    axis = _axis(x, call.settings.axis)
    if axis == 1 and channels.is_carried(x):
        return pointwise(activations.softmax, x)
    return activations.softmax(x, axis)


def _dropout(call: Call, x: Tensor) -> Tensor:
    rate = call.settings.dropout_ratio
    require(0 <= rate < 1, f"Its dropout_ratio is at least 0 and below 1, not {rate}.")
    return pointwise(lambda x: control.by_mode(channels.dropped(x, rate), x), x)


def _concat(call: Call, *pieces: Tensor) -> Tensor:
    axis = call.settings.concat_dim if call.settings.HasField("concat_dim") else call.settings.axis
    require(len({piece.ndim for piece in pieces}) == 1, "Its bottoms have different ranks.")
    return channels.joined(pieces, _axis(pieces[0], axis))


def _slice(call: Call, x: Tensor) -> list[Tensor]:
    settings, points = call.settings, list(call.settings.slice_point)
    axis = _axis(x, settings.slice_dim if settings.HasField("slice_dim") else settings.axis)
    require(
        all(a < b for a, b in itertools.pairwise([0, *points, x.shape[axis]])),
        f"Its slice points {points} don't rise within an axis of {x.shape[axis]}.",
    )
    return shapes.split(x, points or call.tops, axis)


def _flatten(call: Call, x: Tensor) -> Tensor:
    first, last = _axis(x, call.settings.axis), _axis(x, call.settings.end_axis)
    require(first <= last, "Its end_axis comes before its axis.")
    return x.reshape(*x.shape[:first], -1, *x.shape[last + 1 :])


def _reshape(call: Call, x: Tensor) -> Tensor:
    settings = call.settings
    first = settings.axis + (x.ndim + 1) * (settings.axis < 0)
    stop = x.ndim if settings.num_axes == -1 else first + settings.num_axes
    require(0 <= first <= stop <= x.ndim, f"It reshapes axes that {x.shape} doesn't have.")
    new = [
        extent or x.shape[shapes.as_axis(axis, x.ndim)]
        for axis, extent in enumerate(settings.shape.dim, first)
    ]
    shape = (*x.shape[:first], *new, *x.shape[stop:])
    # A net may spell out its batch size. If each sample stays whole, any other will do as well.
    whole = all(isinstance(n, int) for n in shape) and math.prod(shape[1:]) == x.type.row_size
    return x.reshape((x.rows, *shape[1:]) if shape and whole else shape)


def _tile(call: Call, x: Tensor) -> Tensor:
    axis, tiles = _axis(x, call.settings.axis), call.settings.tiles
    require(tiles > 0, "It needs a number of tiles.")
    return arranging.tile(x, shapes.replaced((1,) * x.ndim, axis, tiles))


def _eltwise(call: Call, *terms: Tensor) -> Tensor:
    operation, factors = word(call.settings, "operation"), list(call.settings.coeff)
    require(len({term.shape for term in terms}) == 1 < len(terms), "It needs equal shapes.")
    require(
        not factors or (operation == "SUM" and len(factors) == len(terms)),
        "Only a SUM takes coeff, and then one for each bottom.",
    )

    def combined(*terms: Tensor) -> Tensor:
        if operation == "MAX":
            return channels.largest(shapes.stack(terms, 1), (1,))
        scaled = [x * factor for x, factor in zip(terms, factors, strict=False)] or terms
        return functools.reduce(
            arithmetic.add if operation == "SUM" else arithmetic.multiply, scaled
        )

    return pointwise(combined, *terms)


@dataclass(frozen=True)
class Kind:
    settings: str | None  # The field of a layer that holds them.
    function: Callable[..., Tensor | list[Tensor]]
    many_bottoms: bool = False


KINDS = {
    "InnerProduct": Kind("inner_product_param", _inner_product),
    "Convolution": Kind("convolution_param", _convolution),
    "Pooling": Kind("pooling_param", _pooling),
    "ReLU": Kind("relu_param", _relu),
    "TanH": Kind("tanh_param", lambda call, x: pointwise(arithmetic.tanh, x)),
    "Sigmoid": Kind("sigmoid_param", lambda call, x: pointwise(arithmetic.sigmoid, x)),
    "Softmax": Kind("softmax_param", _softmax),
    "Dropout": Kind("dropout_param", _dropout),
    "Concat": Kind("concat_param", _concat, many_bottoms=True),
    "Slice": Kind("slice_param", _slice),
    "Split": Kind(None, lambda call, x: [x] * call.tops),
    "Flatten": Kind("flatten_param", _flatten),
    "Reshape": Kind("reshape_param", _reshape),
    "Tile": Kind("tile_param", _tile),
    "Eltwise": Kind("eltwise_param", _eltwise, many_bottoms=True),
}
