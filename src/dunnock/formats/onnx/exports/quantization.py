"""Quantised tensors as QuantizeLinear and DequantizeLinear: uint8 activations and int8 weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dunnock.formats.onnx.exports.builder import OnnxBuilder
from dunnock.graph.node import Node
from dunnock.graph.types import Array
from dunnock.ops import leaves
from dunnock.ops.match import padded_operand, scalar_value
from dunnock.ops.products import Contract
from dunnock.ops.quantization import HIGHEST_LEVEL, SIGNED_ZERO, Dequantize, Quantize, are_small
from dunnock.ops.shapes import Reshape, Transpose


def emit(b: OnnxBuilder, node: Node) -> str | None:
    if weights := as_weights(b, node, node.shape):
        return weights
    if not isinstance(node.op, Quantize | Dequantize):
        return None
    x, scale, zero = (b.names[operand] for operand in node.inputs)
    axes = [axis for axis, extent in enumerate(node.inputs[1].shape) if extent != 1]
    if node.inputs[1].dtype != "float32" or len(axes) > 1:  # Beyond ONNX's QDQ operators.
        dtype = node.inputs[1].dtype
        if isinstance(node.op, Dequantize):
            return b.op("Mul", b.op("Sub", b.cast(x, dtype), zero), scale)
        levels = b.op("Add", b.op("Round", b.op("Div", x, scale)), zero)
        return b.cast(b.op("Clip", levels, *np.array([0, HIGHEST_LEVEL], dtype)), "uint8")
    shape = [node.shape[axis] for axis in axes]
    if isinstance(known := node.inputs[2].op, leaves.Constant):
        zero = b.constant(known.array.reshape(shape), "uint8")
    else:
        zero = b.cast(b.reshape(zero, 0, shape) if node.inputs[2].shape else zero, "uint8")
    scale = b.reshape(scale, 0, shape) if node.inputs[1].shape else scale
    along = {"axis": b.axis(node, axes[0])} if axes else {}
    return b.op(f"{type(node.op).__name__}Linear", x, scale, zero, **along)


def as_weights(
    b: OnnxBuilder,
    node: Node,
    shape: Sequence[int],
    order: Sequence[int] | None = None,
    *,
    depthwise: bool = False,
) -> str | None:
    """Stored weights, reshaped and transposed while they are still bytes, and then dequantised.

    Runtimes find their integer kernels only where DequantizeLinear feeds the product directly.
    """
    found = _arrays(b, node)
    if found is None or node.dtype != "float32":
        return None
    levels, scale, zero = (x.reshape(shape).transpose(order or range(len(shape))) for x in found)
    varying = [a for a in range(levels.ndim) if any(np.ptp(x, a).any() for x in (scale, zero))]
    if len(varying) > 1:
        return None
    along = tuple(slice(None) if axis in varying else 0 for axis in range(levels.ndim))
    # Without VNNI, ONNX Runtime's sums of signed weights saturate unless they are small. It has a
    # slower kernel for unsigned ones, which is exact, as its depthwise one is.
    offset, dtype = (SIGNED_ZERO, "int8") if depthwise or are_small(levels) else (0, "uint8")
    levels, zero = ((x.astype("int16") - offset).astype(dtype) for x in (levels, zero[along]))
    attributes = {"axis": varying[0]} if varying else {}
    parts = {"int8": levels, "scale": scale[along], "zero_point": zero}
    stored = {b.fresh(f"{_name(b, node)}.{part}"): np.asarray(x) for part, x in parts.items()}
    b.stored |= stored
    return b.op("DequantizeLinear", *stored, **attributes)


def loses_bias(b: OnnxBuilder, product: Node, bias: Node) -> bool:
    """Whether a bias would be lost as int32 at the product's scale, which is how runtimes fuse it.

    Our quantiser prevents that, but a saved or imported model may have a channel of tiny weights.
    """
    x, weights = product.inputs
    while x.inputs and not isinstance(x.op, Dequantize):
        x = x.inputs[padded_operand(x, 0, -np.inf) or 0]
    found, values = _arrays(b, weights), _stored(b, bias)
    if not x.inputs or not found or values is None or not (step := scalar_value(x.inputs[1])):
        return False
    op = product.op
    assert isinstance(op, Contract)
    scales = found[1].min(tuple(axis for axis, c in enumerate(op.right) if c not in op.result))
    if scales.size != values.size:
        return False
    scales, values = scales.ravel().astype("float64"), abs(values.ravel())
    is_empty = scales == 1  # The scale of a channel of zeros, far too coarse for its bias.
    return bool((values > np.where(is_empty, 0, 0.99 * 2**31 * step * scales)).any())


def _stored(b: OnnxBuilder, node: Node) -> Array | None:
    return node.op.array if isinstance(node.op, leaves.Constant) else b.stored.get(b.names[node])


def _name(b: OnnxBuilder, node: Node) -> str:
    return _name(b, node.inputs[0]) if node.inputs else str(b.names[node])


def _arrays(b: OnnxBuilder, node: Node) -> list[Array] | None:
    """The levels, the scale and the zero point of each element, if they are all stored."""
    if isinstance(op := node.op, Reshape | Transpose):
        inner = _arrays(b, node.inputs[0])
        return inner and [
            x.reshape(op.shape) if isinstance(op, Reshape) else x.transpose(op.axes) for x in inner
        ]
    if not isinstance(op, Dequantize) or node.rows or not node.type.row_size:
        return None
    known = [_stored(b, x) for x in node.inputs]
    arrays = [np.broadcast_to(x, node.shape) for x in known if x is not None]
    return arrays if len(arrays) == len(known) else None
