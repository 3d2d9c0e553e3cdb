"""Quantised operators, each as float work between `Dequantize` and `Quantize`.

The compiler turns that into integer products. An int8 tensor is held as int32, and a zero point of
that type stands for int8 wherever ONNX allows only bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.element_types import name_of
from dunnock.formats.importing.values import Value, elementwise
from dunnock.formats.operators.dynamic_quantization import (
    dequantized_by_row,
    quantized_by_range,
    scale_and_zero,
)
from dunnock.graph.node import Node
from dunnock.graph.types import require
from dunnock.ops import arithmetic, leaves, shapes
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.primitive import View
from dunnock.ops.quantization import SIGNED_ZERO, Dequantize, Quantize
from dunnock.ops.tensor import Tensor

_WINDOW = ("auto_pad", "kernel_shape", "pads", "strides")


def _folded(x: Tensor, function: Callable[[Any], Any], dtype: str) -> Tensor:
    """`function(x)` in another type. A constant stays one, so that QDQ pairs can be matched."""
    if isinstance(x.node.op, leaves.Constant):
        return leaves.constant(function(x.node.op.array), dtype)
    return function(x).astype(dtype)


def _shaped_parameters(
    x: Value, scale: Value, zero: Value | None, axis: int, signed: bool
) -> tuple[Tensor, Tensor]:
    """The scale and the zero point of unsigned levels, shaped for `x`'s tensor."""
    require(scale.tensor.is_float and not scale.tensor.rows, "Its scale must be fixed floats.")
    dtype = scale.dtype
    point = zero.tensor if zero else leaves.constant(0, "int32")
    parts = [scale.tensor, _folded(point, lambda z: z + SIGNED_ZERO if signed else z, dtype)]
    sizes = {part.type.row_size for part in parts} - {1}
    require(not sizes or max(part.ndim for part in parts) == 1, "Blocks are not supported.")
    shape: tuple[int, ...] = ()
    if sizes:
        require(sizes == {x.extent(axis)}, f"Its scale doesn't fit axis {axis} of {x.shape}.")
        shape = shapes.replaced((1,) * x.tensor.ndim, x.position(axis), x.extent(axis))

    def shaped(part: Tensor) -> Tensor:
        if isinstance(op := part.node.op, leaves.Constant):
            return leaves.constant(np.resize(op.array, shape), dtype)
        return shapes.broadcast_to(part.reshape(shape if part.type.row_size > 1 else ()), shape)

    return shaped(parts[0]), shaped(parts[1])


def _signed(levels: Tensor) -> Tensor:
    return levels.astype("int32") - SIGNED_ZERO


def _levels(x: Tensor) -> Tensor | None:
    """An integer tensor as uint8 levels, if it is known to fit in 8 bits."""
    node = x.node
    if x.dtype == "uint8":
        return x
    if isinstance(node.op, leaves.Constant):
        fits = ((node.op.array >= -SIGNED_ZERO) & (node.op.array < SIGNED_ZERO)).all()
        return leaves.constant(node.op.array + SIGNED_ZERO, "uint8") if fits else None
    if isinstance(node.op, View) and (inner := _levels(Tensor(node.inputs[0]))) is not None:
        return Tensor(Node(node.op, inner.node))
    if node.op == Elementwise("subtract"):  # As `_signed` made it.
        widened, offset = node.inputs[0], shapes.unbroadcast(node.inputs[1])
        from_bytes = [each.dtype for each in widened.inputs] == ["uint8"]
        if from_bytes and offset.op == leaves.constant(SIGNED_ZERO, "int32").node.op:
            return Tensor(widened.inputs[0])
    return None


def _dequantized(
    x: Value, scale: Value, zero: Value | None, axis: int, *, only_bytes: bool = True
) -> Value:
    require(not x.tensor.is_float, "Only integers can be dequantised.")
    if scale.tensor.rows or (zero and zero.tensor.rows):
        return dequantized_by_row(x, scale, zero or Value.constant(0, x.dtype))
    levels = _levels(x.tensor) if x.dtype in ("uint8", "int32") else None
    if levels is None and only_bytes and x.dtype == "int32":
        levels = (x.tensor + SIGNED_ZERO).astype("uint8")
    signed = levels is not None and x.dtype != "uint8"
    step, point = _shaped_parameters(x, scale, zero, axis, signed)
    if levels is None:  # Wider integers, such as a bias.
        return x.with_tensor((x.tensor.astype(step.dtype) - point) * step)
    return x.with_tensor(Dequantize()(levels, step, point))


def _quantized(x: Value, scale: Value, zero: Value | None, axis: int = 1) -> Value:
    require(not zero or zero.dtype in ("uint8", "int32"), "Only 8-bit integers are supported.")
    signed = zero is not None and zero.dtype != "uint8"
    step, point = _shaped_parameters(x, scale, zero, axis, signed)
    levels = Quantize()(x.tensor.astype(step.dtype), step, point)
    return x.with_tensor(_signed(levels) if signed else levels)


def _optional(call: OpCall, index: int) -> Value | None:
    return call.setting(index) if call.has(index) else None


def _operand(call: OpCall, index: int, axis: int = 1) -> Value:
    """The operand at `index`, dequantised by the two that follow it."""
    return _dequantized(
        call.value(index), call.setting(index + 1), _optional(call, index + 2), axis
    )


def _result(call: OpCall, y: Value, index: int) -> Value:
    """Without a zero point, the result has the type of the first operand that is quantised."""
    first = call.value(2 if index == 0 else 0)
    zero = _optional(call, index + 1) or Value.constant(0, first.dtype)
    return _quantized(y, call.setting(index), zero)


def _given_attributes(call: OpCall, *names: str) -> dict[str, Any]:
    given = {name: call.get(name, None) for name in names}
    return {name: value for name, value in given.items() if value is not None}


def _quantize_linear(call: OpCall) -> Value:
    call.choice("block_size", 0)
    _given_attributes(call, "saturate", "precision")
    kind, zero = name_of(call.get("output_dtype", 0)), _optional(call, 2)
    require(kind in ("undefined", "uint8", "int8"), "Only 8-bit integers are supported.")
    zero = zero or (Value.constant(0, "int32") if kind == "int8" else None)
    return _quantized(call.x, call.setting(1), zero, call.get("axis", 1))


def _dequantize_linear(call: OpCall) -> Value:
    call.choice("block_size", 0)
    call.get("output_dtype", 0)
    grid = call.setting(1), _optional(call, 2), call.get("axis", 1)
    return _dequantized(call.x, *grid, only_bytes=False)


def _dynamic_quantize(call: OpCall) -> Sequence[Value]:
    """The range is that of the whole batch, as ONNX defines it."""
    x, context = call.x.tensor, call.context
    # A model's samples and a loop's steps are separate runs, so each has a range of its own.
    if x.rows and call.x.batch is None and (context.looping or not context.hold):
        return quantized_by_range(call.x)
    scale, zero = scale_and_zero(x.min(), x.max())
    zero = zero.astype("uint8")
    levels = Quantize()(x, scale, zero.astype(x.dtype))
    return call.x.with_tensor(levels), Value.of(scale), Value.of(zero)


def _convolution(call: OpCall, x: Value, weights: Value) -> Value:
    attributes = _given_attributes(call, *_WINDOW, "dilations", "group")
    y: Value = call.context.apply("Conv", x, weights, **attributes)
    return y


def _with_bias(call: OpCall, y: Value, index: int, factor: float = 1.0) -> Value:
    """A bias is in units of the product of the two scales, which are operands 1 and 4."""
    if not call.has(index):
        return y
    bias = elementwise(
        lambda b, x, w: b.astype(x.dtype) * (x * w * factor), *map(call.setting, (index, 1, 4))
    )
    for axis in range(1, y.ndim - 1):
        bias = bias.unsqueezed(axis)
    return elementwise(arithmetic.add, y, bias)


def _linear_convolution(call: OpCall) -> Value:
    y = _convolution(call, _operand(call, 0), _operand(call, 3, axis=0))
    return _result(call, _with_bias(call, y, 8), 6)


def _linear_matmul(call: OpCall) -> Value:
    y = call.context.apply("MatMul", _operand(call, 0, axis=-2), _operand(call, 3, axis=-1))
    return _result(call, y, 6)


def _linear_gemm(call: OpCall) -> Value:
    attributes = _given_attributes(call, "transA", "transB", "alpha")
    weights = _operand(call, 3, axis=0 if attributes.get("transB") else 1)
    y = call.context.apply("Gemm", _operand(call, 0), weights, **attributes)
    y = _with_bias(call, y, 6, attributes.get("alpha", 1.0))
    return _result(call, y, 7) if call.has(7) else y


def _centred(call: OpCall, index: int, axis: int) -> Value:
    """An operand of an integer product, less its zero point. Doubles hold its sums exactly."""
    return _dequantized(call.value(index), Value.constant(1.0), _optional(call, index + 2), axis)


def _integer_convolution(call: OpCall) -> Value:
    y = _convolution(call, _centred(call, 0, 1), _centred(call, 1, 0))
    return y.with_tensor(y.tensor.astype("int32"))


def _integer_matmul(call: OpCall) -> Value:
    y: Value = call.context.apply("MatMul", _centred(call, 0, -2), _centred(call, 1, -1))
    return y.with_tensor(y.tensor.astype("int32"))


def _qlinear(op_type: str, operands: int, *attributes: str) -> Converter:
    """ONNX Runtime's quantised form of a float operator."""

    def convert(call: OpCall) -> Value:
        call.choice("channels_last", 0)
        values = [_operand(call, 3 * number) for number in range(operands)]
        y = call.context.apply(op_type, *values, **_given_attributes(call, *attributes))
        return _result(call, y, 3 * operands)

    return convert


def _linear_softmax(call: OpCall) -> Value:
    x, axis = _operand(call, 0), call.get("axis", -1)
    require(call.get("opset") >= 13 or x.axis(axis) == x.ndim - 1, "Its opset is too old.")
    return _result(call, call.context.apply("Softmax", x, axis=x.axis(axis)), 3)


def _linear_concatenation(call: OpCall) -> Value:
    pieces = [_operand(call, index) for index in range(2, len(call.operands), 3)]
    return _result(call, call.context.apply("Concat", *pieces, axis=call.get("axis")), 0)


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": _integer_convolution,
    "DequantizeLinear": _dequantize_linear,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _integer_matmul,
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": _linear_matmul,
    "QuantizeLinear": _quantize_linear,
    # The rest are ONNX Runtime's own, which its quantiser writes in the domain com.microsoft.
    "QGemm": _linear_gemm,
    "QLinearAdd": _qlinear("Add", 2),
    "QLinearAveragePool": _qlinear("AveragePool", 1, *_WINDOW, "ceil_mode", "count_include_pad"),
    "QLinearConcat": _linear_concatenation,
    "QLinearGlobalAveragePool": _qlinear("GlobalAveragePool", 1),
    "QLinearLeakyRelu": _qlinear("LeakyRelu", 1, "alpha"),
    "QLinearMul": _qlinear("Mul", 2),
    "QLinearSigmoid": _qlinear("Sigmoid", 1),
    "QLinearSoftmax": _linear_softmax,
}
