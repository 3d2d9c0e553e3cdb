"""Dynamic quantisation in float arithmetic, for when each row has a range of its own."""

from __future__ import annotations

from dunnock.formats.importing.values import Value, elementwise
from dunnock.formats.operators.reductions import REDUCTIONS
from dunnock.graph.types import require
from dunnock.ops import arithmetic as ops
from dunnock.ops.quantization import HIGHEST_LEVEL
from dunnock.ops.tensor import Tensor


def scale_and_zero(least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """DynamicQuantizeLinear's scale and zero point, as floats, for values in this range."""
    low, high = ops.minimum(least, 0), ops.maximum(most, 0)
    scale = ops.where(high > low, (high - low) / HIGHEST_LEVEL, 1)
    return scale, ops.rint(-low / scale)


def quantized_by_range(x: Value) -> tuple[Value, Value, Value]:
    """The bytes, the scale and the zero point, for a range over all the axes that the file has."""
    axes = range(x.ndim)
    least, most = (REDUCTIONS[op](x, axes).squeezed(*axes) for op in ("ReduceMin", "ReduceMax"))
    scale, zero = map(least.with_tensor, scale_and_zero(least.tensor, most.tensor))

    def level(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return ops.clip(ops.rint(x / scale) + zero, 0, HIGHEST_LEVEL).astype("uint8")

    return elementwise(level, x, scale, zero), scale, zero.with_tensor(zero.tensor.astype("uint8"))


def dequantized_by_row(levels: Value, scale: Value, zero: Value) -> Value:
    require({*scale.shape, *zero.shape} <= {1}, "Its scale must be fixed floats, or one number.")
    dtype = scale.dtype
    grid = (each.squeezed(*range(each.ndim)) for each in (scale, zero))
    return elementwise(lambda q, s, z: (q.astype(dtype) - z.astype(dtype)) * s, levels, *grid)
