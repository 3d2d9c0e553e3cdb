"""Caffe's layers as tensor code, in Caffe's order of axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.formats import channels
from dunnock.formats.caffe.schema import Message, enum_name
from dunnock.formats.channels import channels_first, pointwise
from dunnock.graph.types import require
from dunnock.ops import activations, arithmetic, arranging, control, convolution, shapes
from dunnock.ops.convolution import Window
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class CaffeLayer:
    """One layer of a net. `parameter(index, shape)` gives its weight (0) or its bias (1)."""

    settings: Message
    tops: int
    parameter: Callable[[int, Sequence[int]], Tensor]


def _axis(x: Tensor, axis: int) -> int:
    axis = shapes.as_axis(axis, x.ndim)
    require(axis, "It works along the batch axis, which can't be imported.")
    return axis


def _inner_product(layer: CaffeLayer, x: Tensor) -> Tensor:
    units = layer.settings.num_output
    require(units, "It needs a num_output.")
    x = x.reshape(*x.shape[: _axis(x, layer.settings.axis)], -1)
    y = x @ layer.parameter(0, (x.shape[-1], units))
    return y + layer.parameter(1, (units,)) if layer.settings.bias_term else y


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


def _convolution(layer: CaffeLayer, x: Tensor) -> Tensor:
    settings, axes = layer.settings, x.ndim - 2
    require(1 <= axes <= 3, f"It takes channels and 1 to 3 more axes, not a shape of {x.shape}.")
    filters, groups = settings.num_output, settings.group
    inputs = convolution.inputs_per_group(x.shape[1], filters, groups)
    sizes, strides, pads = _geometry(settings, axes)
    dilations = _each_axis(settings, "dilation", axes, 1)
    window = Window(sizes, strides, dilations, [(pad, pad) for pad in pads])
    x, weight = channels.window_input(x, window), layer.parameter(0, (*sizes, inputs, filters))
    y = convolution.convolve(x, weight, window, groups)
    return channels_first(y + layer.parameter(1, (filters,)) if settings.bias_term else y)


def _pooling(layer: CaffeLayer, x: Tensor) -> Tensor:
    """Caffe rounds the number of windows up. A mean counts `pad`, but nothing beyond it."""
    settings, extents = layer.settings, x.shape[2:]
    require(x.ndim == 4, f"It takes (batch, channels, height, width), not {x.shape}.")
    if settings.global_pooling:
        given = [_each_axis(settings, *each) for each in (("kernel_size", 2, 0), ("pad", 2, 0))]
        require(not np.any(given), "Global pooling has no kernel size and no padding.")
    whole = list(extents), [1, 1], [0, 0]
    sizes, strides, pads = whole if settings.global_pooling else _geometry(settings, 2)
    rounded = math.ceil if enum_name(settings, "round_mode") == "CEIL" else math.floor
    margins = []
    for extent, size, stride, pad in zip(extents, sizes, strides, pads, strict=True):
        require(pad < size, "Its padding must be smaller than its kernel.")
        last = rounded((extent + 2 * pad - size) / stride) * stride
        if any(pads) and last >= extent + pad:  # The last window would be all padding.
            last -= stride
        require(0 <= last < extent + pad, f"A window of {size} lies outside an axis of {extent}.")
        margins.append((pad, last + size - pad - extent))
    window = Window(sizes, strides, (1, 1), margins)
    x = channels.window_input(x, window)
    if enum_name(settings, "pool") == "MAX":
        return channels_first(convolution.max_pool(x, window))
    divisor = convolution.pool_divisor(x, window, [(pad, pad) for pad in pads])
    return channels_first(convolution.sum_pool(x, window) / divisor)


def _relu(layer: CaffeLayer, x: Tensor) -> Tensor:
    slope = layer.settings.negative_slope
    leaky = functools.partial(activations.leaky_relu, slope=slope)
    return pointwise(leaky if slope else activations.relu, x)


def _softmax(layer: CaffeLayer, x: Tensor) -> Tensor:
    axis = _axis(x, layer.settings.axis)
    if axis == 1 and channels.is_channels_last(x):
        return pointwise(activations.softmax, x)
    return activations.softmax(x, axis)


def _dropout(layer: CaffeLayer, x: Tensor) -> Tensor:
    rate = layer.settings.dropout_ratio
    require(0 <= rate < 1, f"Its dropout_ratio is at least 0 and below 1, not {rate}.")
    return pointwise(lambda x: control.by_mode(channels.dropout(x, rate), x), x)


def _concat(layer: CaffeLayer, *pieces: Tensor) -> Tensor:
    settings = layer.settings
    axis = settings.concat_dim if settings.HasField("concat_dim") else settings.axis
    require(len({piece.ndim for piece in pieces}) == 1, "Its bottoms have different ranks.")
    return channels.concatenate(pieces, _axis(pieces[0], axis))


def _slice(layer: CaffeLayer, x: Tensor) -> list[Tensor]:
    settings, points = layer.settings, list(layer.settings.slice_point)
    axis = _axis(x, settings.slice_dim if settings.HasField("slice_dim") else settings.axis)
    require(
        all(a < b for a, b in itertools.pairwise([0, *points, x.shape[axis]])),
        f"Its slice points {points} don't rise within an axis of {x.shape[axis]}.",
    )
    return shapes.split(x, points or layer.tops, axis)


def _flatten(layer: CaffeLayer, x: Tensor) -> Tensor:
    first, last = _axis(x, layer.settings.axis), _axis(x, layer.settings.end_axis)
    require(first <= last, "Its end_axis comes before its axis.")
    return x.reshape(*x.shape[:first], -1, *x.shape[last + 1 :])


def _reshape(layer: CaffeLayer, x: Tensor) -> Tensor:
    settings = layer.settings
    first = settings.axis if settings.axis >= 0 else settings.axis + x.ndim + 1
    stop = x.ndim if settings.num_axes == -1 else first + settings.num_axes
    require(0 <= first <= stop <= x.ndim, f"It reshapes axes that {x.shape} doesn't have.")
    new = [
        extent or x.shape[shapes.as_axis(axis, x.ndim)]
        for axis, extent in enumerate(settings.shape.dim, first)
    ]
    shape = (*x.shape[:first], *new, *x.shape[stop:])
    # A net may hard-code its batch size. Accept any batch, provided that each sample stays whole.
    whole = all(isinstance(n, int) for n in shape) and math.prod(shape[1:]) == x.type.row_size
    return x.reshape((x.rows, *shape[1:]) if shape and whole else shape)


def _tile(layer: CaffeLayer, x: Tensor) -> Tensor:
    axis, tiles = _axis(x, layer.settings.axis), layer.settings.tiles
    require(tiles > 0, "It needs a number of tiles.")
    return arranging.tile(x, shapes.replaced((1,) * x.ndim, axis, tiles))


def _eltwise(layer: CaffeLayer, *terms: Tensor) -> Tensor:
    operation, factors = enum_name(layer.settings, "operation"), list(layer.settings.coeff)
    require(len({term.shape for term in terms}) == 1 < len(terms), "It needs equal shapes.")
    require(
        not factors or (operation == "SUM" and len(factors) == len(terms)),
        "Only a SUM takes coeff, and then one for each bottom.",
    )

    def combined(*terms: Tensor) -> Tensor:
        if operation == "MAX":
            return convolution.first_max(shapes.stack(terms, 1), (1,))
        scaled = [x * factor for x, factor in zip(terms, factors, strict=False)] or terms
        return functools.reduce(
            arithmetic.add if operation == "SUM" else arithmetic.multiply, scaled
        )

    return pointwise(combined, *terms)


@dataclass(frozen=True)
class LayerType:
    settings: str | None  # The field of the layer's message that holds its settings.
    function: Callable[..., Tensor | list[Tensor]]
    many_bottoms: bool = False


LAYER_TYPES = {
    "InnerProduct": LayerType("inner_product_param", _inner_product),
    "Convolution": LayerType("convolution_param", _convolution),
    "Pooling": LayerType("pooling_param", _pooling),
    "ReLU": LayerType("relu_param", _relu),
    "TanH": LayerType("tanh_param", lambda layer, x: pointwise(arithmetic.tanh, x)),
    "Sigmoid": LayerType("sigmoid_param", lambda layer, x: pointwise(arithmetic.sigmoid, x)),
    "Softmax": LayerType("softmax_param", _softmax),
    "Dropout": LayerType("dropout_param", _dropout),
    "Concat": LayerType("concat_param", _concat, many_bottoms=True),
    "Slice": LayerType("slice_param", _slice),
    "Split": LayerType(None, lambda layer, x: [x] * layer.tops),
    "Flatten": LayerType("flatten_param", _flatten),
    "Reshape": LayerType("reshape_param", _reshape),
    "Tile": LayerType("tile_param", _tile),
    "Eltwise": LayerType("eltwise_param", _eltwise, many_bottoms=True),
}
