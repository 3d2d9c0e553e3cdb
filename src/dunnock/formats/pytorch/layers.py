"""The functions behind PyTorch's layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dunnock.formats.importing.calls import Pairwise
from dunnock.formats.importing.values import Value, joined, part, reshaped
from dunnock.formats.operators import resize
from dunnock.formats.operators.arithmetic import dropped
from dunnock.formats.operators.attention import scaled_dot_product
from dunnock.formats.operators.normalization import move_towards
from dunnock.formats.operators.pairwise import pointwise
from dunnock.formats.operators.recurrent import Direction, recur
from dunnock.formats.pytorch.aten import AtenOp, Converter, PairEmbedding, each_axis
from dunnock.formats.pytorch.state import torch
from dunnock.graph.types import require
from dunnock.ops import activations, arithmetic, images, indexing, leaves, normalization, shapes
from dunnock.ops.reductions import Max
from dunnock.ops.sparse import SparseTake
from dunnock.ops.tensor import Tensor

_MOST_BUCKETS = 64  # Rows in a table of relative positions.
_TIME_FIRST = (
    "It runs along the batch. If the input is (time, batch, ...), as it is without batch_first, "
    "pass time_axis=0."
)
# ONNX's operator, each of its gates' position in PyTorch's weights, and the activations.
_CELLS: dict[str, tuple[str, tuple[int, ...], tuple[Any, ...]]] = {
    "gru": ("GRU", (1, 0, 2), (arithmetic.sigmoid, arithmetic.tanh)),
    "lstm": ("LSTM", (0, 3, 1, 2), (arithmetic.sigmoid, arithmetic.tanh, arithmetic.tanh)),
    "rnn_relu": ("RNN", (0,), (activations.relu,)),
    "rnn_tanh": ("RNN", (0,), (arithmetic.tanh,)),
}


def _linear(t: AtenOp, x: Any, weight: Any, bias: Any = None) -> Value:
    y = t("MatMul", x, t.context.value(weight, (1, 0)).transposed((1, 0)))
    return y if bias is None else t("Add", y, bias)


def _convolve(
    t: AtenOp,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    count = t.value(x).ndim - 2
    margins: dict[str, Any] = {"auto_pad": "SAME_UPPER" if padding == "same" else "VALID"}
    if not isinstance(padding, str):
        margins = {"pads": 2 * each_axis(padding, count)}
    strides, dilations = each_axis(stride, count), each_axis(dilation, count)
    return t("Conv", x, weight, bias, strides=strides, dilations=dilations, group=groups, **margins)


def _convolve_transposed(
    t: AtenOp,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    given = {"strides": stride, "output_padding": output_padding, "dilations": dilation}
    count = t.value(x).ndim - 2
    lists = {name: each_axis(value, count) for name, value in given.items()}
    pads = 2 * each_axis(padding, count)
    return t("ConvTranspose", x, weight, bias, pads=pads, group=groups, **lists)


def _window(count: int, size: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    return {
        "kernel_shape": each_axis(size, count),
        "strides": each_axis(stride or size, count),
        "pads": 2 * each_axis(padding, count),
        "ceil_mode": int(ceil_mode),
    }


def _max_pool(
    count: int,
    t: AtenOp,
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    window = _window(count, size, stride, padding, ceil_mode)
    return t("MaxPool", x, dilations=each_axis(dilation, count), **window)


def _average_pool(
    count: int,
    t: AtenOp,
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    window = _window(count, size, stride, padding, ceil_mode)
    return t("AveragePool", x, count_include_pad=int(count_include_pad), **window)


def _adaptive_average(count: int, t: AtenOp, x: Value, size: Any) -> Value:
    sizes = dict(enumerate(each_axis(size, count), x.ndim - count))
    x = t("ReduceMean", x, [axis for axis in sizes if sizes[axis] == 1], noop_with_empty_axes=1)
    for axis, wanted in sizes.items():
        if x.shape[axis] != wanted:
            x = x.with_tensor(images.adaptive_mean(x.tensor, x.position(axis), wanted))
    return x


def _adaptive_max(count: int, t: AtenOp, x: Value, size: Any) -> list[Value]:
    for axis, wanted in reversed(list(enumerate(each_axis(size, count), x.ndim - count))):
        if axis == x.time and wanted == 1:
            x = t("ReduceMax", x, [axis])
            continue
        extent, peak = x.extent(axis), Max((x.position(axis),), first=True)
        edges = [(n * extent // wanted, -(-(n + 1) * extent // wanted)) for n in range(wanted)]
        x = joined([x.with_tensor(peak(part(x, axis, *pair).tensor)) for pair in edges], axis)
    return [x]


def _upsample(mode: str, t: AtenOp, x: Value, size: Any, *options: Any) -> Value:
    """The arguments after the size are `align_corners`, unless it is nearest, and the scales."""
    corners, scales = (options[0] if len(options) > 1 else False), options[-1]
    shape = [1, 1, *(n if isinstance(n, int) else 1 for n in x.shape[2:])]
    for number, axis in enumerate(range(2, x.ndim)):
        if axis == x.time:
            require(scales and "nearest" in mode, "Along time it needs nearest and a scale_factor.")
            x = resize.repeated_steps(x, scales[number])
            continue
        old, new = x.extent(axis), t.result.shape[axis]
        require(isinstance(new, int), "It resizes a fixed axis to the batch size or length.")
        if "nearest" in mode:
            places = _nearest_places(mode, shape, axis, size, scales)
            x = x if np.array_equal(places, range(old)) else resize.nearest(x, axis, places)
            continue
        if old == new:
            continue
        step = np.float32(1 / scales[number] if scales else old / new)
        places = np.arange(new, dtype="float32")
        places = np.linspace(0, old - 1, new) if corners else (places + 0.5) * float(step) - 0.5
        kernel = images.cubic if "cubic" in mode else images.linear
        x = x.with_tensor(images.resample(x.tensor, x.position(axis), places, kernel))
    return x


def _nearest_places(mode: str, shape: Sequence[int], axis: int, size: Any, scales: Any) -> Any:
    """Where each result along `axis` comes from. Ask PyTorch, whose kernels vary in rounding."""
    places = torch.from_numpy(np.indices(shape, "float32")[axis])
    taken = getattr(torch.ops.aten, mode).vec(places, size, scales).numpy()
    return np.moveaxis(taken, axis, -1).reshape(-1, taken.shape[axis])[0]


def _or_constant(t: AtenOp, x: Value | None, value: float, shape: Sequence[int]) -> Value:
    return Value.constant(np.full(shape, value), t.dtype) if x is None else x


def _batch_norm(
    t: AtenOp,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Value:
    x, given = x.axes_last(1), ((weight, 1), (bias, 0), (mean, 0), (variance, 1))
    w, b, m, v = (_or_constant(t, each, value, x.shape[1:2]).tensor for each, value in given)
    if not training:
        return x.with_tensor(normalization.by_running_statistics(x.tensor, w, b, m, v, eps))
    y, *moments = normalization.by_batch_statistics(x.tensor, w, b, m, v, eps)
    for running, moment in zip((mean, variance), moments, strict=True):
        if running is not None:
            move_towards(t.context.parameter(running), moment, momentum)
    return x.with_tensor(y)


def _instance_norm(
    t: AtenOp,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    own_statistics: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Value:
    if not own_statistics:
        return _batch_norm(t, x, weight, bias, mean, variance, False, momentum, eps)
    require(mean is None, "track_running_stats is not supported.")
    return _group_norm(t, x, x.extent(1), weight, bias, eps)


def _group_norm(
    t: AtenOp,
    x: Value,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Value:
    weight, bias = _or_constant(t, weight, 1, x.shape[1:2]), _or_constant(t, bias, 0, x.shape[1:2])
    return t("GroupNormalization", x, weight, bias, num_groups=groups, epsilon=eps)


def _layer_norm(
    t: AtenOp,
    x: Value,
    shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Value:
    weight = _or_constant(t, weight, 1, ())
    return t("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=eps)


def _rms_norm(t: AtenOp, x: Value, shape: Any, weight: Any = None, eps: Any = None) -> Value:
    weight = _or_constant(t, weight, 1, ())
    eps = float(np.finfo(t.dtype).eps) if eps is None else eps
    return t("RMSNormalization", x, weight, axis=-len(shape), epsilon=eps)


def _embedding(
    t: AtenOp,
    table: Value,
    ids: Value | Pairwise,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value | PairEmbedding:
    require(not scale_grad_by_freq, "scale_grad_by_freq is not supported.")
    if isinstance(ids, Pairwise):
        require(padding_idx < 0, "padding_idx is not supported for pairs of steps.")
        return _pair_embedding(t, table, ids)
    rows = indexing.as_ids(ids.tensor, table.extent(0), "id")
    y = (SparseTake if sparse else indexing.Take)(0)(table.in_order().tensor, rows)
    if padding_idx >= 0:
        y = arithmetic.where((rows == padding_idx)[..., None], arithmetic.stop_gradient(y), y)
    return replace(ids, tensor=y, fixed=(*ids.fixed, ids.ndim))


def _pair_embedding(t: AtenOp, table: Value, ids: Pairwise) -> PairEmbedding:
    """Attention's kernel has no gather, so each pair selects its row."""
    count, heads = table.shape
    require(
        count <= _MOST_BUCKETS, f"A table of relative positions has at most {_MOST_BUCKETS} rows."
    )

    def chosen(ids: Tensor, *rows: Tensor) -> Tensor:
        y = leaves.constant(math.nan, table.dtype)
        for number, row in enumerate(rows):
            y = arithmetic.where(ids == number, row, y)
        return y

    rows = (reshaped(part(table, 0, n, n + 1), (heads, *[1] * ids.ndim)) for n in range(count))
    return PairEmbedding(pointwise(chosen, ids, *rows))


def _attention(
    t: AtenOp,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    require(q.batch != q.ndim - 2, _TIME_FIRST)
    if enable_gqa:
        k, v = (
            x.with_tensor(shapes.repeat(x.tensor, q.extent(-3) // x.extent(-3), x.position(-3)))
            for x in (k, v)
        )
    if attn_mask is not None and attn_mask.dtype == "bool":
        attn_mask = t("Where", attn_mask, *t.like_result(0, -math.inf))
    q = q.with_tensor(q.tensor * (q.extent(-1) ** -0.5 if scale is None else scale))
    return scaled_dot_product(t.context, q, k, v, attn_mask, is_causal, dropout_p)


def _direction(
    t: AtenOp, kind: str, weights: Sequence[Any], biased: bool, reverse: bool
) -> Direction:
    """From `weight_ih`, `weight_hh`, their biases if there are any, and any `weight_hr`."""
    matrices = [*weights[:2], *weights[2 + 2 * biased :]]
    held = [t.context.value(each, (1, 0)).axes_last(1, 0).tensor for each in matrices]
    zeros = leaves.zeros(held[0].shape[1], t.dtype)
    biases = [t.value(each).tensor for each in weights[2:4]] if biased else [zeros, zeros]
    _, order, functions = _CELLS[kind]
    return Direction(
        *(held[0], biases[0], held[1], biases[1]),
        *(functions, reverse, order),
        variant=kind == "gru",
        projection=held[2] if len(held) > 2 else None,
    )


def _recurrence(
    t: AtenOp,
    kind: str,
    x: Any,
    states: Sequence[Any],
    weights: Sequence[Any],
    biased: bool,
    layers: int,
    dropout: float,
    both_ways: bool,
    batch_first: bool,
) -> list[Value]:
    count, finals = 1 + both_ways, []
    size = len(weights) // (layers * count)
    x = t.value(x).transposed((1, 0, 2) if batch_first else (0, 1, 2))
    require(x.batch != 0, _TIME_FIRST)
    for layer in range(layers):
        numbers = range(layer * count, (layer + 1) * count)
        directions = [
            _direction(t, kind, weights[n * size : (n + 1) * size], biased, n > numbers[0])
            for n in numbers
        ]
        initials = [[t("Gather", state, n) for n in numbers] for state in states]
        x = x.with_tensor(dropped(x.tensor, dropout)) if layer and dropout else x
        y, *last = recur(t.context, _CELLS[kind][0], x, directions, initials)
        x = reshaped(y, (*y.shape[:2], -1)).transposed((1, 0, 2))
        finals.append([state.transposed((1, 0, 2)) for state in last])
    y = x.transposed((1, 0, 2) if batch_first else (0, 1, 2))
    return [y, *(joined(parts, 0) for parts in zip(*finals, strict=True))]


def _cell(kind: str, t: AtenOp, x: Any, state: Any, *weights: Any) -> Any:
    weights = tuple(each for each in weights if each is not None)
    direction = _direction(t, kind, weights, len(weights) > 2, False)
    initials = [[t.value(each)] for each in (state if kind == "lstm" else [state])]
    _, *last = recur(t.context, _CELLS[kind][0], t.value(x).unsqueezed(0), [direction], initials)
    states = [each.squeezed(1) for each in last]
    return states if kind == "lstm" else states[0]


def _each_rank(name: str, converter: Converter) -> dict[str, Converter]:
    return {f"{name}{count}d": functools.partial(converter, count) for count in (1, 2, 3)}


_UPSAMPLINGS = (
    *(f"upsample_nearest{count}d" for count in (1, 2, 3)),
    *(f"_upsample_nearest_exact{count}d" for count in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
# These take their weights as `Initializer`s, so that they can choose each one's memory layout.
WITH_WEIGHTS: dict[str, Converter] = {
    **{f"conv{count}d": _convolve for count in (1, 2, 3)},
    **{f"conv_transpose{count}d": _convolve_transposed for count in (1, 2, 3)},
    **{f"{kind}_cell": functools.partial(_cell, kind) for kind in _CELLS},
    "linear": _linear,
    "recurrence": _recurrence,
}
CONVERTERS: dict[str, Converter] = {
    **WITH_WEIGHTS,
    **_each_rank("adaptive_avg_pool", _adaptive_average),
    **_each_rank("adaptive_max_pool", _adaptive_max),
    **_each_rank("avg_pool", _average_pool),
    **_each_rank("max_pool", _max_pool),
    **{name: functools.partial(_upsample, name) for name in _UPSAMPLINGS},
    "batch_norm": _batch_norm,
    "embedding": _embedding,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
}
