"""Tensors held as bytes. A byte is a level on a grid: `(level - zero) * scale`.

A quantised network is a float one with `Quantize` and `Dequantize` round its products, as in ONNX.
Before it runs, `compiler/low_precision/integers.py` turns those into the other ops here.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.rewrite import nested_nodes
from dunnock.graph.types import FLOATS, Array, Type, require
from dunnock.ops import leaves
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.primitive import Primitive
from dunnock.ops.reductions import Max
from dunnock.ops.tensor import Tensor

HIGHEST_LEVEL = 255
SIGNED_ZERO = 128  # A signed byte is held as the level that is this much higher.
# The most terms whose sum fits 32 bits, whatever they are.
LONGEST_SUM = (2**31 - 1) // (HIGHEST_LEVEL * SIGNED_ZERO)
# With weights no larger, two products fit 16 bits, so x86's `pmaddubsw` can't saturate.
SMALL_WEIGHT = 64


def _require_grid(x: Type, scale: Type, zero: Type) -> None:
    pairs = zip(scale.shape, x.shape, strict=False)
    require(
        scale == zero
        and scale.dtype in FLOATS
        and not scale.rows
        and len(scale.shape) in (0, len(x.shape))
        and all(ours in (1, theirs) for ours, theirs in pairs),
        f"A scale {scale} and a zero point {zero} don't fit a {x}.",
    )


@dataclass(frozen=True)
class Quantize(Primitive):
    """(x, scale, zero) -> the nearest levels. The last two are scalars, or broadcast by axis."""

    name = "quantize"

    def infer(self, x: Type, scale: Type, zero: Type) -> Type:
        _require_grid(x, scale, zero)
        require(x.dtype == scale.dtype, f"A {x} can't be quantised by a {scale}.")
        return Type("uint8", x.shape)

    def evaluate(self, batch: Batch, x: Array, scale: Array, zero: Array) -> Any:
        return RoundToByte().evaluate(batch, np.rint(x / scale) + zero)


@dataclass(frozen=True)
class Dequantize(Primitive):
    """(levels, scale, zero) -> their values."""

    name = "dequantize"

    def infer(self, levels: Type, scale: Type, zero: Type) -> Type:
        _require_grid(levels, scale, zero)
        require(levels.dtype == "uint8", f"Levels are bytes, not a {levels}.")
        return Type(scale.dtype, levels.shape)

    def evaluate(self, batch: Batch, levels: Array, scale: Array, zero: Array) -> Any:
        return (levels.astype(scale.dtype) - zero) * scale


@dataclass(frozen=True)
class RoundToByte(Pointwise):
    """The nearest byte, with ties to even. NaN gives 0."""

    name = "round_to_byte"

    def infer(self, x: Type) -> Type:
        require(x.dtype in FLOATS, f"Only floats are rounded, not a {x}.")
        return Type("uint8", x.shape)

    def evaluate(self, batch: Batch, x: Array) -> Any:
        return np.rint(np.where(x > 0, np.minimum(x, HIGHEST_LEVEL), 0)).astype("uint8")


@dataclass(frozen=True)
class FlipBits(Pointwise):
    """The exclusive or of two bytes."""

    name = "flip_bits"

    def infer(self, x: Type, mask: Type) -> Type:
        require(x == mask and x.dtype == "uint8", f"Expected bytes, got a {x} and a {mask}.")
        return x

    def evaluate(self, batch: Batch, x: Array, mask: Array) -> Any:
        return x ^ mask


@dataclass(frozen=True)
class LargestByte(Max):
    name = "largest_byte"

    def infer(self, x: Type) -> Type:
        return Type("uint8", super().infer(Type("int32", x.shape)).shape)


@dataclass(frozen=True)
class IntegerContract(Primitive):
    """`einsum("left,right->result", x, weights - 128)` of two tensors of bytes, in int32.

    `small` promises that no weight is further than `SMALL_WEIGHT` from 128.
    """

    name = "integer_contract"
    left: str
    right: str
    result: str
    small: bool = False

    def infer(self, x: Type, weights: Type) -> Type:
        extents = dict(zip(self.left + self.right, x.shape + weights.shape, strict=True))
        return Type("int32", tuple(extents[c] for c in self.result))

    def evaluate(self, batch: Batch, x: Array, weights: Array) -> Any:
        # Doubles hold these sums exactly, and have a fast matrix product.
        operands = x.astype("float64"), weights.astype("float64") - SIGNED_ZERO
        equation = f"{self.left},{self.right}->{self.result}"
        return np.einsum(equation, *operands, optimize=True)


def flip_bits(x: Tensor, mask: Tensor | int) -> Tensor:
    return FlipBits()(x, leaves.full(x.shape, mask, "uint8"))


def grid_for(low: float, high: float) -> tuple[float, int]:
    """The scale and the zero point whose levels span a range. Zero is always exactly a level."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = (high - low) / HIGHEST_LEVEL
    if scale > np.finfo("float32").tiny:
        return scale, round(-low / scale)
    return 1 / HIGHEST_LEVEL, 0  # Generated code flushes a denormal scale to zero.


def are_small(levels: Array) -> bool:
    """Whether the signed bytes that these levels hold are all within `SMALL_WEIGHT` of 0."""
    low, high = SIGNED_ZERO - SMALL_WEIGHT, SIGNED_ZERO + SMALL_WEIGHT
    return bool(low <= levels.min(initial=low) and levels.max(initial=high) <= high)


def is_quantized(graph: Graph) -> bool:
    return any(isinstance(node.op, Quantize | Dequantize) for node in nested_nodes(graph.nodes))
