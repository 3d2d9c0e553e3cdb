"""Composite ops that are exported as one ONNX operator, for which runtimes have fast kernels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dunnock.formats.onnx.exports.builder import OnnxBuilder
from dunnock.formats.onnx.exports.quantization import as_weights, loses_bias
from dunnock.graph.node import Node
from dunnock.ops import activations, products, reductions, sequences, shapes, windows
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.match import (
    as_convolution,
    operands_of,
    padded_operand,
    softmax_of,
    without_group_split,
)
from dunnock.ops.quantization import Dequantize
from dunnock.ops.shapes import unbroadcast


def emit(b: OnnxBuilder, node: Node) -> str | None:
    """The name of the node's value, if it is the last node of a pattern."""
    if node.dtype != "float32":  # ONNX Runtime has no convolution or pooling in float64.
        return _softmax(b, node)
    if isinstance(node.op, products.Contract):
        return _convolution(b, node)
    if node.op == Elementwise("add"):
        return _quantized_bias(b, node)
    if node.op == Elementwise("multiply"):
        return _gelu(b, node)
    if isinstance(node.op, reductions.Reduce):
        return _pooling(b, node, node.op)
    return _softmax(b, node)


def _softmax(b: OnnxBuilder, node: Node) -> str | None:
    if not (found := softmax_of(node)):
        return None
    logits, axis = found
    return b.op("Softmax", b.names[logits], axis=b.axis(logits, axis))


def _gelu(b: OnnxBuilder, node: Node) -> str | None:
    """In the form with Erf, which runtimes know how to fuse."""
    if not (found := operands_of(node, activations.gelu, node.type)):
        return None
    x, (root, one, half) = b.names[found[0]], np.array([math.sqrt(2), 1, 0.5], "float32")
    return b.op("Mul", b.op("Mul", x, b.op("Add", b.op("Erf", b.op("Div", x, root)), one)), half)


def _without_padding(x: Node, count: int, fill: float) -> tuple[Node, list[int]]:
    """What was padded with `fill` along the `count` axes after the rows, and ONNX's `pads`."""
    pads = [0] * 2 * count
    while isinstance(x.op, shapes.Concatenate) and 1 <= (axis := x.op.axis) <= count:
        if (position := padded_operand(x, fill)) is None:
            break
        start, stop = x.op.bounds(x.inputs)[position]
        pads[axis - 1] += start
        pads[count + axis - 1] += x.shape[axis] - stop
        x = x.inputs[position]
    return x, pads


def _onnx_window(b: OnnxBuilder, node: Node, fill: float) -> tuple[str, dict[str, Any]] | None:
    """If `node` is windows: their source as (batch, *extents, ...), and ONNX's attributes."""
    match op := node.op:
        case windows.Windows(1, sizes, strides, dilations) if b.lead(node.shape) < 2:
            x, pads = _without_padding(node.inputs[0], len(sizes), fill)
            source = b.names[x]
        case sequences.StepWindows() if fill == 0 or not op.before + op.after:
            source = b.masked(b.names[node.inputs[0]], node.inputs[0].type)
            sizes, strides, dilations = (op.size,), (op.stride,), (op.dilation,)
            pads = [op.before, op.after]
        case _:
            return None
    return source, {"kernel_shape": sizes, "strides": strides, "dilations": dilations, "pads": pads}


def _between_transposes(b: OnnxBuilder, kind: str, x: str, *others: str, **attributes: Any) -> str:
    count = len(attributes["kernel_shape"])
    y = b.op(kind, b.transpose(x, [0, count + 1, *range(1, count + 1)]), *others, **attributes)
    return b.transpose(y, [0, *range(2, count + 2), 1])


def _quantized_bias(b: OnnxBuilder, node: Node) -> str | None:
    """A Conv with its bias as an input, which runtimes need to fuse it into QLinearConv."""
    y, bias = node.inputs[0], unbroadcast(node.inputs[1])
    product = y.inputs[0] if isinstance(y.op, shapes.Reshape) else y
    if not isinstance(product.op, products.Contract) or bias.shape != node.shape[-1:]:
        return None
    if loses_bias(b, product, bias):  # Runtimes leave a subtraction in float.
        return b.op("Sub", b.names[y], b.op("Neg", b.names[bias]))
    same_places = node.shape[:-1] == product.shape[: len(node.shape) - 1]
    quantized = isinstance(product.inputs[1].op, Dequantize)
    return _convolution(b, product, bias) if same_places and quantized else None


def _convolution(b: OnnxBuilder, node: Node, bias: Node | None = None) -> str | None:
    """With a `bias`, the groups of filters come out as one axis."""
    patches, weight = node.inputs
    found, unsplit = as_convolution(node), without_group_split(patches)
    if not found or weight.rows or not (window := _onnx_window(b, unsplit, 0)):
        return None
    x, attributes = window
    count, split = len(found.taps), unsplit is not patches
    group, channel, filter = found.channels[:-1], found.channels[-1:], found.kernel[-1:]
    if (found.kernel, found.filters) != (found.taps + channel + group + filter, group + filter):
        return None
    if not channel or len(group) > 1 or count > 3 or (split and not group):
        return None
    kernel, groups, whole = b.names[weight], patches.shape[-2] if group else 1, weight.shape
    if bias and bias.shape != (groups * weight.shape[-1],):
        return None
    if group:
        x = x if split else b.reshape(x, count + 1, [math.prod(patches.shape[-2:])])
        whole = (*weight.shape[:-2], groups * weight.shape[-1])
        stored = weight.inputs[0] if isinstance(weight.op, shapes.Reshape) else weight
        kernel = b.names[stored] if stored.shape == whole else b.reshape(kernel, 0, whole)
    order = [count + 1, count, *range(count)]
    depthwise = found.is_depthwise and groups > 1
    kernel = as_weights(b, weight, whole, order, depthwise=depthwise) or b.transpose(kernel, order)
    operands = [kernel, b.names[bias]] if bias else [kernel]
    y = _between_transposes(b, "Conv", x, *operands, group=groups, **attributes)
    return b.reshape(y, count + 1, node.shape[-2:]) if group and not bias else y


def _pooling(b: OnnxBuilder, node: Node, op: reductions.Reduce) -> str | None:
    patches, adds = node.inputs[0], isinstance(op, reductions.Sum)
    window = _onnx_window(b, patches, 0 if adds else -math.inf)
    if window is None:
        return None
    x, attributes = window
    sizes, pads = attributes["kernel_shape"], attributes["pads"]
    rank = len(patches.shape)
    if (
        rank != (3 if isinstance(patches.op, sequences.StepWindows) else 2 * len(sizes) + 2)
        or op.axes != tuple(range(rank - 1 - len(sizes), rank - 1))
        or len(sizes) > 3
        or max(attributes.pop("dilations")) > 1
        or any(pad >= size for pad, size in zip(pads, 2 * sizes, strict=True))
    ):
        return None
    if adds:
        means = _between_transposes(b, "AveragePool", x, count_include_pad=1, **attributes)
        y = b.op("Mul", means, np.float32(math.prod(sizes)))
    else:
        y = _between_transposes(b, "MaxPool", x, **attributes)
    return b.unsqueeze(y, b.axes(node, op.axes))
