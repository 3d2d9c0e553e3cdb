"""Convolution and pooling. ONNX has channels first; these hold their results with them last."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.values import Value, elementwise
from dunnock.formats.operators.padding import without_padding
from dunnock.graph.types import Shape, require
from dunnock.ops import arithmetic, images, leaves, products, sequences, shapes
from dunnock.ops.reductions import Max
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Fold, Windows


@dataclass(frozen=True)
class _Slide:
    """A window along one axis."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int
    overhang: int = 0  # What `ceil_mode` adds at the end, which no average counts.

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def _slides(call: OpCall, sizes: Shape) -> list[_Slide]:
    count = call.x.ndim - 2
    require(1 <= count == len(sizes) <= 3, f"A window {sizes} doesn't fit shape {call.x.shape}.")
    pads = call.get("pads", [0] * 2 * count)
    strides, dilations = (call.get(name, [1] * count) for name in ("strides", "dilations"))
    require(
        len(strides) == len(dilations) == len(pads) / 2 == count
        and min(*sizes, *strides, *dilations) > 0 <= min(pads),
        "Its kernel_shape, strides, dilations or pads don't fit its input.",
    )
    return list(map(_Slide, sizes, strides, dilations, pads[:count], pads[count:]))


def _auto_pad(call: OpCall) -> str:
    return call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _sharing(slide: _Slide, padding: int, mode: str) -> _Slide:
    before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
    return replace(slide, before=before, after=padding - before)


def _fitted(call: OpCall, sizes: Shape) -> list[_Slide]:
    """The windows, with the padding that `auto_pad` and `ceil_mode` ask for."""
    x, mode, ceil, slides = call.x, _auto_pad(call), call.get("ceil_mode", 0), []
    for axis, slide in enumerate(_slides(call, sizes), 2):
        if mode.startswith("SAME"):
            last = (x.extent(axis) - 1) % slide.stride if slide.stride > 1 else 0
            slide = _sharing(slide, max(slide.span - 1 - last, 0), mode)
        elif ceil and slide.stride > 1 and mode == "NOTSET":
            reach = slide.before + x.extent(axis)
            overhang = (slide.span - reach - slide.after) % slide.stride
            starts_inside = reach + slide.after + overhang - slide.span < reach
            slide = replace(slide, overhang=overhang * starts_inside)
        slides.append(slide)
    return slides


def _channels_last(x: Value) -> Value:
    return x.axes_last(*(axis for axis in range(2, x.ndim) if axis != x.time), 1)


def _windows(x: Value, slides: list[_Slide], fill: float = 0.0, groups: int = 1) -> Tensor:
    """(..., *extents, channels) -> (..., *places, *sizes, channels), with time in the rows.

    The channels are split into groups first, since the compiler looks for a product of windows.
    """
    tensor, before, after = x.tensor, 0, 0
    if x.time is not None and x.time >= 2 and not fill:
        tensor, before, after = without_padding(tensor)
    fixed = [slide for axis, slide in enumerate(slides, 2) if axis != x.time]
    first, tensor = tensor.ndim - 1 - len(fixed), _grouped(tensor, -1, groups)
    for position, slide in reversed(list(enumerate(fixed, first))):
        tensor = shapes.pad_axis(tensor, position, slide.before, slide.after + slide.overhang, fill)
    if fixed:
        tensor = Windows(first, *_geometry(fixed))(tensor)
    if x.time is None or x.time < 2:
        return tensor
    slide = slides[x.time - 2]
    along = sequences.StepWindows(
        sequences.layout_of(tensor),
        slide.size,
        slide.stride,
        slide.dilation,
        slide.before + before,
        slide.after + after,
    )
    windows = along(tensor)
    if fill and (slide.before or slide.after):
        real = along(leaves.ones((tensor.shape[0], *(1,) * (tensor.ndim - 1)), x.dtype)) > 0
        windows = arithmetic.where(real, windows, fill)
    return shapes.moveaxis(windows, 1, x.time - x.ndim - 1 - (groups > 1))


def _geometry(slides: list[_Slide]) -> tuple[Shape, Shape, Shape]:
    sizes, strides, dilations = zip(*((s.size, s.stride, s.dilation) for s in slides), strict=True)
    return sizes, strides, dilations


def _kernel(call: OpCall, *order: int) -> Tensor:
    weight = call.value(1, order)
    require(weight.ndim == call.x.ndim, f"A weight {weight.shape} can't take {call.x.shape}.")
    call.choice("kernel_shape", list(weight.shape[2:]))
    return weight.axes_last(*order).tensor


def _product(x: Tensor, left: str, weight: Tensor, right: str, result: str) -> Tensor:
    """An einsum over the last axes of each. A weight with rows pairs them with those of `x`."""
    lead = "nNxyz"[: x.ndim - len(left)]
    require(weight.rows in (None, x.rows), "Its weight must be the same at every step.")
    return products.einsum(
        f"{lead}{left},{'n' * bool(weight.rows)}{right}->{lead}{result}", x, weight
    )


def _grouped(x: Tensor, axis: int, groups: int) -> Tensor:
    axis %= x.ndim
    require(groups > 0 and x.shape[axis] % groups == 0, f"It can't have {groups} groups.")
    if groups == 1:
        return x
    return x.reshape(shapes.replaced(x.shape, axis, groups, x.shape[axis] // groups))


def _biased(call: OpCall, y: Value) -> Value:
    if not call.has(2):
        return y
    bias = call.value(2)
    require(bias.shape == y.shape[1:2], f"A bias {bias.shape} doesn't fit a result {y.shape}.")
    for axis in range(1, y.ndim - 1):
        bias = bias.unsqueezed(axis)
    return elementwise(arithmetic.add, y, bias)


def _convolve(call: OpCall) -> Value:
    x, groups = _channels_last(call.x), call.get("group", 1)
    weight = _kernel(call, *range(2, x.ndim), 1, 0)
    slides = _fitted(call, weight.shape[-x.ndim : -2])
    taps, g = "ijk"[: len(slides)], "g" * (groups > 1)
    windows = _windows(x, slides, groups=groups)
    y = _product(windows, f"{taps}{g}c", _grouped(weight, -1, groups), f"{taps}c{g}f", f"{g}f")
    return _biased(call, x.with_tensor(y.reshape(*y.shape[: -1 - len(g)], weight.shape[-1])))


def _transposed_along_time(call: OpCall, x: Tensor, weight: Tensor, slide: _Slide) -> Tensor:
    groups, [extra] = call.get("group", 1), call.get("output_padding", [0])
    _, size, filters = weight.shape
    kernel = weight.reshape(groups, -1, size, filters).transpose(2, 1, 0, 3)
    return images.transposed_convolution(
        x,
        kernel.reshape(size, -1, groups * filters),
        [slide.stride],
        [(slide.before, slide.after - extra)],
        dilations=[slide.dilation],
        groups=groups,
    )


def _convolve_transposed(call: OpCall) -> Value:
    x, groups, spatial = call.x, call.get("group", 1), range(2, call.x.ndim)
    x, weight = _channels_last(x), _kernel(call, 0, *spatial, 1)
    slides, mode = _slides(call, weight.shape[1 - x.ndim : -1]), _auto_pad(call)
    if x.time == 2 and x.ndim == 3 and x.tensor.ndim == 2 and mode == "NOTSET":
        return _biased(
            call, x.with_tensor(_transposed_along_time(call, x.tensor, weight, slides[0]))
        )
    taps, g = "ijk"[: len(slides)], "g" * (groups > 1)
    kernels = _grouped(weight, -x.ndim, groups)
    y = _product(_grouped(x.tensor, -1, groups), f"{g}c", kernels, f"{g}c{taps}f", f"{taps}{g}f")
    y = y.reshape(*y.shape[: -1 - len(g)], groups * weight.shape[-1])

    first = x.position(2)
    whole = [(x.extent(a) - 1) * s.stride + s.span for a, s in zip(spatial, slides, strict=True)]
    y = Fold(first, *_geometry(slides), (*y.shape[:first], *whole, y.shape[-1]))(y)
    extras, wanted = call.get("output_padding", [0] * len(slides)), call.get("output_shape", None)
    for index, (slide, extent, extra) in enumerate(zip(slides, whole, extras, strict=True)):
        if wanted or mode.startswith("SAME"):
            size = wanted[index - len(slides)] if wanted else x.extent(2 + index) * slide.stride
            extra = max(extra, size - extent)
            slide = _sharing(slide, extent + extra - size, mode)
        y = shapes.pad_axis(y, first + index, 0, extra)
        y = shapes.Slice(first + index, slide.before, extent + extra - slide.after)(y)
    return _biased(call, x.with_tensor(y))


def _pooled(call: OpCall) -> tuple[Value, list[_Slide], tuple[int, ...]]:
    x, slides = _channels_last(call.x), _fitted(call, call.get("kernel_shape"))
    return x, slides, tuple(range(x.tensor.ndim - 1, x.tensor.ndim - 1 + len(slides)))


def _max_pool(call: OpCall) -> Value:
    call.get("storage_order", 0)  # It concerns only the indices, which are refused if used.
    x, slides, taps = _pooled(call)
    floats = x if x.tensor.is_float else x.with_tensor(x.tensor.astype(call.context.dtype))
    peaks = Max(taps, first=True)(_windows(floats, slides, -math.inf))
    return x.with_tensor(peaks.squeeze(taps).astype(x.dtype))


def _average_pool(call: OpCall) -> Value:
    x, slides, taps = _pooled(call)
    sums, counted = _windows(x, slides).sum(taps), slides
    if call.get("count_include_pad", 0):
        require(
            not any(slide.overhang and slide.dilation > 1 for slide in slides),
            "count_include_pad with both ceil_mode and dilations is not supported.",
        )
        counted = [replace(slide, before=0, after=0) for slide in slides]
    if not any(slide.before or slide.after or slide.overhang for slide in counted):
        return x.with_tensor(sums / math.prod(slide.size for slide in slides))
    # The same windows over ones count the elements in each.
    shape = [1] * x.tensor.ndim
    for axis, (slide, kept) in enumerate(zip(slides, counted, strict=True), 2):
        if axis == x.time:
            shape[0] = x.tensor.shape[0]
        else:
            margins = slide.before + slide.after - kept.before - kept.after
            shape[x.position(axis)] = x.extent(axis) + margins
    ones = x.with_tensor(leaves.ones(tuple(shape), x.dtype))
    return x.with_tensor(sums / _windows(ones, counted).sum(taps))


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "Conv": _convolve,
    "ConvTranspose": _convolve_transposed,
    "MaxPool": _max_pool,
}
