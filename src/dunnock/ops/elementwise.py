"""The elementwise primitives. Their operands all have the result's shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.types import DTYPES, FLOATS, INTEGERS, NUMBERS, Array, ShapeError, Type, require
from dunnock.ops import arithmetic as math_
from dunnock.ops import leaves, widening
from dunnock.ops.primitive import Derivative, Linear, Primitive, total
from dunnock.ops.tensor import Operand, Tensor

# (d, result, *operands) -> d times the derivative. A diagonal map is its own transpose, so one rule
# serves both modes. Most use the result, so that the operand needn't be kept.
DerivativeRule = Callable[..., Tensor]


@dataclass(frozen=True)
class Definition:
    reference: Callable[..., Any]
    derivatives: tuple[DerivativeRule | None, ...]
    accepts: tuple[str, ...] = FLOATS
    returns: str | None = None


def _mix(a: Array, b: Array) -> Array:
    bits = np.atleast_1d(a).view(np.uint32) ^ (np.atleast_1d(b).view(np.uint32) * MIX_SPREAD)
    for shift, factor in MIX_ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor
    return (bits ^ (bits >> 16)).view(np.int32).reshape(a.shape)


# The golden ratio spreads counters; the rounds are the finaliser of MurmurHash3.
MIX_SPREAD = 0x9E3779B9
MIX_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))


def _larger(d: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return math_.where(a > b, d, math_.where(a == b, 0.5 * d, 0))


def _rounding(bits: int, lowest: int, highest: int) -> Definition:
    def rounded(x: Array) -> Array:
        unit = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, lowest) - bits)
        nearest = np.rint(x / unit) * unit
        return np.where(abs(nearest) < 2.0 ** (highest + 1), nearest, x * np.inf)

    return Definition(rounded, (lambda d, y, x: d,))


# For each float type that no tensor has: the bits of its fraction, and the range of its exponent.
NARROW_FLOATS = {"float16": (10, -14, 15), "bfloat16": (7, -126, 127)}


def _comparison(reference: np.ufunc) -> Definition:
    return Definition(reference, (None, None), NUMBERS, "bool")


DEFINITIONS = {
    "stop_gradient": Definition(lambda x: x, (None,), DTYPES),
    "add": Definition(np.add, (lambda d, y, a, b: d, lambda d, y, a, b: d), NUMBERS),
    "subtract": Definition(np.subtract, (lambda d, y, a, b: d, lambda d, y, a, b: -d), NUMBERS),
    "multiply": Definition(
        np.multiply, (lambda d, y, a, b: d * b, lambda d, y, a, b: d * a), NUMBERS
    ),
    "divide": Definition(np.divide, (lambda d, y, a, b: d / b, lambda d, y, a, b: -(d / b) * y)),
    "floor_divide": Definition(np.floor_divide, (None, None), INTEGERS),
    "fmod": Definition(
        np.fmod, (lambda d, y, a, b: d, lambda d, y, a, b: d * math_.rint((y - a) / b))
    ),
    "maximum": Definition(
        np.maximum,
        (lambda d, y, a, b: _larger(d, a, b), lambda d, y, a, b: _larger(d, b, a)),
        NUMBERS,
    ),
    "minimum": Definition(
        np.minimum,
        (lambda d, y, a, b: _larger(d, b, a), lambda d, y, a, b: _larger(d, a, b)),
        NUMBERS,
    ),
    "negative": Definition(np.negative, (lambda d, y, x: -d,), NUMBERS),
    "abs": Definition(np.abs, (lambda d, y, x: d * math_.sign(x),), NUMBERS),
    "floor": Definition(np.floor, (None,)),
    "rint": Definition(np.rint, (None,)),
    **{f"round_to_{name}": _rounding(*format_) for name, format_ in NARROW_FLOATS.items()},
    "sqrt": Definition(np.sqrt, (lambda d, y, x: 0.5 * d / y,)),
    "exp": Definition(np.exp, (lambda d, y, x: d * y,)),
    "expm1": Definition(np.expm1, (lambda d, y, x: d * math_.exp(x),)),
    "log": Definition(np.log, (lambda d, y, x: d / x,)),
    "log1p": Definition(np.log1p, (lambda d, y, x: d / (1 + x),)),
    "sin": Definition(np.sin, (lambda d, y, x: d * math_.cos(x),)),
    "cos": Definition(np.cos, (lambda d, y, x: -d * math_.sin(x),)),
    "tanh": Definition(np.tanh, (lambda d, y, x: d * (1 - y * y),)),
    "erf": Definition(
        np.vectorize(math.erf, otypes=[float]),
        (lambda d, y, x: d * (2 / math.sqrt(math.pi)) * math_.exp(-x * x),),
    ),
    "erfc": Definition(
        np.vectorize(math.erfc, otypes=[float]),
        (lambda d, y, x: d * (-2 / math.sqrt(math.pi)) * math_.exp(-x * x),),
    ),
    "sigmoid": Definition(lambda x: 1 / (1 + np.exp(-x)), (lambda d, y, x: d * y * (1 - y),)),
    "softplus": Definition(lambda x: np.logaddexp(x, 0), (lambda d, y, x: d * math_.sigmoid(x),)),
    "relu": Definition(lambda x: np.maximum(x, 0), (lambda d, y, x: math_.where(y > 0, d, 0),)),
    "equal": _comparison(np.equal),
    "less": _comparison(np.less),
    "less_equal": _comparison(np.less_equal),
    "and": Definition(np.logical_and, (None, None), ("bool",)),
    "or": Definition(np.logical_or, (None, None), ("bool",)),
    "not": Definition(np.logical_not, (None,), ("bool",)),
    "mix": Definition(_mix, (None, None), ("int32",)),
}


class Pointwise(Primitive):
    """An op whose every element depends on the same element of its operands."""


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """One of `DEFINITIONS`, on operands of one type."""

    name = "elementwise"
    function: str

    def __setstate__(self, state: dict[str, str]) -> None:
        if state["function"] == "copy":  # How a pickle from before version 3 holds a mark.
            object.__setattr__(self, "__class__", Mark)
        else:
            vars(self).update(state)

    def infer(self, *operands: Type) -> Type:
        require(self.function in DEFINITIONS, f"There is no function {self.function!r}.")
        definition = DEFINITIONS[self.function]
        if (
            len(operands) != len(definition.derivatives)
            or operands[0] != operands[-1]
            or operands[0].dtype not in definition.accepts
        ):
            raise ShapeError(f"{self.function} can't take {operands}.")
        return Type(definition.returns, operands[0].shape) if definition.returns else operands[0]

    def evaluate(self, batch: Batch, *operands: Array) -> Any:
        return DEFINITIONS[self.function].reference(*operands)

    def tangent(
        self, result: Tensor, operands: Sequence[Tensor], tangents: Sequence[Derivative]
    ) -> Derivative:
        return total(
            self.cotangent(result, operands, tangent, position)
            for position, tangent in enumerate(tangents)
            if tangent is not None
        )

    def cotangent(
        self, result: Tensor, operands: Sequence[Tensor], cotangent: Tensor, position: int
    ) -> Derivative:
        derivative = DEFINITIONS[self.function].derivatives[position]
        return derivative(cotangent, result, *operands) if derivative else None


@dataclass(frozen=True)
class Mark(Linear, Pointwise):
    """The identity, which gives a value a node of its own that a later pass can find.

    It marks a layer's output, the variable of a derivative, or the keys of attention. No code is
    generated for it.
    """

    name = "mark"

    def infer(self, x: Type) -> Type:
        return x

    def evaluate(self, batch: Batch, x: Array) -> Array:
        return x

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return cotangent


def mark(x: Tensor) -> Tensor:
    return Mark()(x)


@dataclass(frozen=True)
class Where(Pointwise):
    name = "where"

    def infer(self, condition: Type, a: Type, b: Type) -> Type:
        require(a == b and condition == Type("bool", a.shape), "where's operands must match.")
        return a

    def evaluate(self, batch: Batch, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def tangent(
        self, result: Tensor, operands: Sequence[Tensor], tangents: Sequence[Derivative]
    ) -> Derivative:
        return math_.where(operands[0], *(0 if d is None else d for d in tangents[1:]))

    def cotangent(
        self, result: Tensor, operands: Sequence[Tensor], cotangent: Tensor, position: int
    ) -> Derivative:
        branches = (cotangent, 0) if position == 1 else (0, cotangent)
        return math_.where(operands[0], *branches)


@dataclass(frozen=True)
class Cast(Linear, Pointwise):
    name = "cast"
    dtype: str

    def infer(self, x: Type) -> Type:
        return Type(self.dtype, x.shape)

    def evaluate(self, batch: Batch, x: Array) -> Array:
        if x.dtype.kind != "f" or self.dtype in (*FLOATS, "bool"):
            return x.astype(self.dtype)
        # Saturate, with NaN as zero: NumPy leaves these cases to the processor.
        limits = np.iinfo(self.dtype)
        inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(self.dtype)
        return np.where(x >= limits.max, limits.max, np.where(x <= limits.min, limits.min, inside))

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return cast(cotangent, x.dtype)


@dataclass(frozen=True)
class Widen(Cast):
    """An implicit cast to int64, which `widening.py` may undo. It is saved as a plain cast."""

    dtype: str = "int64"


def widened(x: Tensor) -> Tensor:
    """Narrow integers or booleans in int64, and anything else as it is."""
    return x if x.is_float or x.dtype == "int64" else Widen()(x)


def unwidened(x: Tensor) -> Tensor:
    """The same values, in the type that they had before `widened`."""
    return Tensor(x.node.inputs[0]) if isinstance(x.node.op, Widen) else x


def cast(x: Operand, dtype: Any) -> Tensor:
    x, dtype = unwidened(leaves.as_tensor(x)), leaves.dtype_name(dtype)
    x = widening.in_int32_if_small(x) if dtype in FLOATS else x
    return x if x.dtype == dtype else Cast(dtype)(x)
