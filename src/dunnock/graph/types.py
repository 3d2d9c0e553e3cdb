"""Tensor types. Only the leading axis is dynamic: it counts samples, or steps of sequences."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[Any, ...]  # Integers, but the first may be `Rows`, and any a `BatchSize`.

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64")
NUMBERS = INTEGERS + FLOATS
DTYPES = ("bool", "uint8", "int16", *NUMBERS)
# Where no type is declared, integer arrays of any other type are read as int64.
INFERRED_DTYPES = ("bool", "uint8", *NUMBERS)
ITEM_BYTES = {"bool": 1, "uint8": 1, "int16": 2, "int32": 4, "int64": 8, "float32": 4, "float64": 8}

# Far beyond any memory, and small enough that no address computation can wrap.
MAXIMUM_ELEMENTS = 2**40
MAXIMUM_RANK = 16
MAXIMUM_LENGTH = 2**31 - 1

_UNKNOWN_SIZE = (
    "This needs the batch's size as a number, which a loss or dn.jit knows and a network doesn't."
)


class ShapeError(ValueError):
    """Tensors or arrays whose shapes or element types don't fit together."""


class Rows:
    """A leading extent that is known only when the code runs."""


@dataclass(frozen=True)
class Samples(Rows):
    """One row per sample. `count` is set where the code is traced for one batch size."""

    count: int | None = None

    def __repr__(self) -> str:
        return "samples"


@dataclass(frozen=True)
class Steps(Rows):
    """A layout: one row per step of every sequence, concatenated with no padding.

    The lengths are those of the input named `source` (or all equal `source`, if it is a number),
    passed through `length -> (length * factor + offset) // stride` for each triple in `resizes`.
    An empty sequence stays empty.
    """

    source: str | int
    samples: Samples = Samples()
    resizes: tuple[tuple[int, int, int], ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.source, int) and not 0 <= self.source <= MAXIMUM_LENGTH:
            raise ShapeError(f"A sequence can't have {self.source} steps.")
        for factor, offset, stride in self.resizes:
            if min(factor, stride) < 1 or max(factor, abs(offset), stride) > MAXIMUM_LENGTH:
                raise ShapeError(f"Sequences can't be resized by {factor, offset, stride}.")

    def __hash__(self) -> int:
        # Layouts are looked up at every call, so this must be quick.
        return hash((self.source, self.resizes) if self.resizes else self.source)

    def resized(self, factor: int, offset: int, stride: int) -> Steps:
        match self.resizes:
            case (*earlier, (1, padding, 1)) if factor == 1 and padding > 0:
                unpadded = Steps(self.source, self.samples, tuple(earlier))
                return unpadded.resized(1, padding + offset, stride)
        if (factor, offset, stride) == (1, 0, 1):
            return self
        return Steps(self.source, self.samples, (*self.resizes, (factor, offset, stride)))

    def length(self, steps: Any, clamp: Callable[[Any], Any] = lambda n: max(n, 0)) -> Any:
        """The length of a sequence that has `steps` in the source.

        `steps` may be an array, a tensor or an LLVM value, given a `clamp` that zeroes negatives.
        """
        for factor, offset, stride in self.resizes:
            steps = clamp((steps * factor + offset) // stride) * (steps > 0)
        return steps

    def shortest_source(self, length: int = 1) -> int:
        """The fewest steps in the source that give a sequence at least this `length`."""
        for factor, offset, stride in reversed(self.resizes):
            length = max(-((offset - length * stride) // factor), 1)
        return length

    def __repr__(self) -> str:
        resizes = "".join(" *{}{:+}/{}".format(*resize) for resize in self.resizes)
        return f"steps({self.source}{resizes})"


@functools.total_ordering
@dataclass(frozen=True)
class BatchSize:
    """`factor * samples ** power`, for a network that mixes the samples of its batch.

    Unlike `Rows`, it may be on any axis, and becomes a number before anything is compiled.
    """

    factor: int = 1
    power: int = 1

    def __post_init__(self) -> None:
        require(
            0 < self.factor <= MAXIMUM_ELEMENTS and 0 < self.power <= MAXIMUM_RANK,
            "An extent is out of range.",
        )

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, BatchSize):
            return BatchSize(self.factor * other.factor, self.power + other.power)
        if isinstance(other, int):
            return other and BatchSize(self.factor * other, self.power)
        return NotImplemented

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, int | BatchSize):
            return NotImplemented
        return BatchSize(self.factor + self._factor_of(other), self.power)

    __rmul__, __radd__ = __mul__, __add__

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, int | BatchSize):
            return NotImplemented
        factor = self.factor - self._factor_of(other)
        return factor and BatchSize(factor, self.power)

    def __floordiv__(self, divisor: int | BatchSize) -> Any:
        factor, power = (
            (divisor, 0) if isinstance(divisor, int) else (divisor.factor, divisor.power)
        )
        require(self.factor % factor == 0, _UNKNOWN_SIZE)
        factor, power = self.factor // factor, self.power - power
        return BatchSize(factor, power) if power else factor

    def __mod__(self, divisor: int) -> int:
        require(self.factor % divisor == 0, _UNKNOWN_SIZE)
        return 0

    def __lt__(self, other: Any) -> Any:
        if not isinstance(other, int | BatchSize):
            return NotImplemented
        return self.factor < self._factor_of(other)

    def __index__(self) -> int:
        raise ShapeError(_UNKNOWN_SIZE)

    def _factor_of(self, other: int | BatchSize) -> int:
        require(other == 0 or getattr(other, "power", 0) == self.power, _UNKNOWN_SIZE)
        return other if isinstance(other, int) else other.factor

    def __repr__(self) -> str:
        powers = " * ".join(["batch"] * self.power)
        return f"{self.factor} * {powers}" if self.factor > 1 else powers


# An op's field that may be a `BatchSize`. Only tracing meets one, so other code takes it as an int.
if TYPE_CHECKING:
    Extent = int
else:
    Extent = int | BatchSize


class LayoutError(ShapeError):
    """Two layouts were combined. The tracer may then require their lengths to agree."""

    def __init__(self, first: Steps, second: Steps) -> None:
        super().__init__(
            f"{first} and {second} are sequences of different lengths, so they can't be "
            "combined step by step."
        )
        self.layouts = first, second


@dataclass(frozen=True)
class Type:
    """The element type and shape of a value. A node with several results lists them in `parts`."""

    dtype: str
    shape: Shape
    parts: tuple[Type, ...] = ()

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ShapeError(f"Tensors hold one of {', '.join(DTYPES)}, not {self.dtype}.")
        size = 1
        for given in self.shape[bool(self.rows) :]:
            extent = given.factor if type(given) is BatchSize else given
            if type(extent) is not int or extent < 0 or len(self.shape) > MAXIMUM_RANK:
                raise ShapeError(self._shape_error)
            size *= extent or 1
        if size > MAXIMUM_ELEMENTS:
            raise ShapeError(f"A tensor of shape {self.shape} is too large to hold.")

    @staticmethod
    def tuple_of(parts: Iterable[Type]) -> Type:
        """The type of a node with several results. Its own dtype and shape mean nothing."""
        return Type("bool", (), tuple(parts))

    @property
    def _shape_error(self) -> str:
        if any(isinstance(extent, Rows) for extent in self.row_shape):
            return (
                f"Only the first axis may vary with the batch, but the result would be "
                f"{self.shape}. Keep the rows first; dn.einsum can sum over them."
            )
        return f"{self.shape} is not a shape of up to {MAXIMUM_RANK} whole numbers."

    @property
    def rows(self) -> Rows | None:
        return self.shape[0] if self.shape and isinstance(self.shape[0], Rows) else None

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row, or the whole shape if it is fixed."""
        return self.shape[1:] if self.rows else self.shape

    @property
    def row_size(self) -> int:
        return math.prod(self.row_shape)

    def with_shape(self, shape: Shape) -> Type:
        return Type(self.dtype, tuple(shape))

    def __repr__(self) -> str:
        if self.parts:
            return repr(self.parts)
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def samples_of(rows: Rows) -> Samples:
    """The samples to which `rows` belong."""
    samples = rows.samples if isinstance(rows, Steps) else rows
    assert isinstance(samples, Samples)
    return samples


def require(condition: object, message: str) -> None:
    if not condition:
        raise ShapeError(message)


def positive(value: Any, what: str) -> int:
    """`value`, which must be a count of at least one."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{what} must be a whole number of at least 1, not {value!r}.")
    return int(value)
