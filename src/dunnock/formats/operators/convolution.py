"""Convolution and pooling. ONNX has channels first; these hold their results with them last."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.values import Value, elementwise
from dunnock.formats.operators.padding import without_padding
from dunnock.formats.operators.reductions import total
from dunnock.graph.types import Shape, require
from dunnock.ops import arithmetic, convolution, sequences
from dunnock.ops.convolution import Window
from dunnock.ops.tensor import Tensor


def _window(call: OpCall, sizes: Shape) -> Window:
    """The window as its attributes give it, before `auto_pad` and `ceil_mode`."""
    x, count = call.x, call.x.ndim - 2
    require(1 <= count == len(sizes) <= 3, f"A window {sizes} doesn't fit shape {x.shape}.")
    pads = call.get("pads", [0] * 2 * count)
    strides, dilations = (call.get(name, [1] * count) for name in ("strides", "dilations"))
    require(
        len(strides) == len(dilations) == len(pads) / 2 == count
        and min(*sizes, *strides, *dilations) > 0 <= min(pads),
        "Its kernel_shape, strides, dilations or pads don't fit its input.",
    )
    margins = list(zip(pads[:count], pads[count:], strict=True))
    time = x.time - 2 if x.time is not None and x.time >= 2 else None
    return Window(sizes, strides, dilations, margins, time)


def _auto_pad(call: OpCall) -> str:
    return call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _split_padding(padding: Any, mode: str) -> tuple[Any, Any]:
    before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
    return before, padding - before


def _auto_padded(call: OpCall, sizes: Shape) -> Window:
    window, mode, margins = _window(call, sizes), _auto_pad(call), []
    if not mode.startswith("SAME"):
        return window
    for axis, (stride, span) in enumerate(zip(window.strides, window.spans, strict=True), 2):
        if axis == call.x.time and stride > 1 and span > 1:  # Each length has its own padding.
            last = (sequences.lengths(call.x.tensor) - 1) % stride
            delay, _ = _split_padding(arithmetic.maximum(span - 1 - last, 0), mode)
            window = replace(window, delay=delay)
            margins.append((0, span - 1))
            continue
        last = (call.x.extent(axis) - 1) % stride if min(stride, span) > 1 else 0
        margins.append(_split_padding(max(span - 1 - last, 0), mode))
    return replace(window, margins=margins)


def _with_ceil_mode(call: OpCall, window: Window) -> Window:
    """Pad the ends for one more, partial window, unless it would start outside the input."""
    if not call.get("ceil_mode", 0) or _auto_pad(call) != "NOTSET":
        return window
    margins = list(window.margins)
    for index, (before, after) in enumerate(window.margins):
        stride, span = window.strides[index], window.spans[index]
        if index == window.time:  # The most padding that fits no window outside, at any length.
            margins[index] = before, max(min(after + stride, span) - 1, after)
            continue
        overhang = (span - before - call.x.extent(2 + index) - after) % stride if stride > 1 else 0
        if after + overhang < span:
            margins[index] = before, after + overhang
    return replace(window, margins=margins)


def _pool_window(call: OpCall) -> Window:
    """ONNX Runtime gives one window to an input that falls short of it by less than a stride."""
    window = _auto_padded(call, call.get("kernel_shape"))
    if call.get("ceil_mode", 0):
        return window
    margins = list(window.margins)
    for index, (before, after) in enumerate(window.margins):
        if isinstance(extent := call.x.shape[2 + index], int):
            lacking = window.spans[index] - before - extent - after
            if 0 < lacking < window.strides[index]:
                margins[index] = before, after + lacking
    return replace(window, margins=margins)


def _absorb_padding(x: Tensor, window: Window) -> tuple[Tensor, Window]:
    """Move an earlier Pad along time into the window, so that the result can be streamed."""
    if window.time is None or window.delay is not None:
        return x, window
    x, before, after = without_padding(x)
    margins = list(window.margins)
    margins[window.time] = margins[window.time][0] + before, margins[window.time][1] + after
    return x, replace(window, margins=margins)


def _channels_last(x: Value) -> Value:
    return x.axes_last(*(axis for axis in range(2, x.ndim) if axis != x.time), 1)


def _kernel(call: OpCall, *order: int) -> Tensor:
    weight = call.value(1, order)
    require(weight.ndim == call.x.ndim, f"A weight {weight.shape} can't take {call.x.shape}.")
    call.choice("kernel_shape", list(weight.shape[2:]))
    return weight.axes_last(*order).tensor


def _add_bias(call: OpCall, y: Value) -> Value:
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
    image, window = _absorb_padding(x.tensor, _auto_padded(call, weight.shape[-x.ndim : -2]))
    return _add_bias(call, x.with_tensor(convolution.convolve(image, weight, window, groups)))


def _convolve_transposed(call: OpCall) -> Value:
    x, groups = _channels_last(call.x), call.get("group", 1)
    weight = _kernel(call, 0, *range(2, x.ndim), 1)
    window, mode = _window(call, weight.shape[1 - x.ndim : -1]), _auto_pad(call)
    extras = call.get("output_padding", [0] * len(window.sizes))
    require(min(extras, default=0) >= 0, "Its output_padding is negative.")
    pairs = zip(window.margins, extras, strict=True)
    margins = [(before, after - extra) for (before, after), extra in pairs]

    wanted = call.get("output_shape", None)
    along_time = x.time == 2 and x.ndim == 3 and x.tensor.ndim == 2 and not wanted
    for index, extra in enumerate(extras):
        # SAME's padding is the same at any length. Other uses of the time axis are refused here.
        extent, stride = 1 if along_time else x.extent(2 + index), window.strides[index]
        if wanted or mode.startswith("SAME"):
            size = wanted[index - len(extras)] if wanted else extent * stride
            excess = (extent - 1) * stride + window.spans[index] - size
            before, _ = _split_padding(max(excess + extra, 0), mode)
            margins[index] = before, excess - before
    window = replace(window, margins=margins)
    y = convolution.convolve_transposed(x.tensor, weight, window, groups, inputs_first=True)
    return _add_bias(call, x.with_tensor(y))


def _max_pool(call: OpCall) -> Value:
    call.get("storage_order", 0)  # It concerns only the indices, which are refused if used.
    x = _channels_last(call.x)
    window = _with_ceil_mode(call, _pool_window(call))
    floats = x.tensor if x.tensor.is_float else x.tensor.astype(call.context.dtype)
    return x.with_tensor(convolution.max_pool(floats, window).astype(x.dtype))


def _average_pool(call: OpCall) -> Value:
    x, padded = _channels_last(call.x), _pool_window(call)
    window, counted = _with_ceil_mode(call, padded), [(0, 0)] * len(padded.sizes)
    if call.get("count_include_pad", 0):
        counted = list(padded.margins)  # What `ceil_mode` adds is never counted.
        axes = zip(window.margins, counted, window.dilations, strict=True)
        require(
            all(margin == pads or dilation == 1 for margin, pads, dilation in axes),
            "count_include_pad with both ceil_mode and dilations is not supported.",
        )
    sums = convolution.sum_pool(*_absorb_padding(x.tensor, window))
    return x.with_tensor(sums / convolution.pool_divisor(x.tensor, window, counted))


def _norm_pool(call: OpCall) -> Value:
    x, p = _channels_last(call.x), call.get("p", 2)
    require(p > 0, f"It can't take a norm of order {p}.")
    powers = x.with_tensor(abs(x.tensor) ** p)
    if call.node.op_type == "GlobalLpPool":
        sums = total(powers, range(2, x.ndim))
    else:
        window = _with_ceil_mode(call, _pool_window(call))
        sums = x.with_tensor(convolution.sum_pool(powers.tensor, window))
    return sums.with_tensor(sums.tensor ** (1 / p))


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "Conv": _convolve,
    "ConvTranspose": _convolve_transposed,
    "GlobalLpPool": _norm_pool,
    "LpPool": _norm_pool,
    "MaxPool": _max_pool,
}
