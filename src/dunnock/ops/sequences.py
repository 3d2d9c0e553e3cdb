"""Moving values between samples and steps, and along time.

A sequence tensor has a row for each step of each sequence, end to end in the caller's order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.types import (
    FLOATS,
    MAXIMUM_LENGTH,
    NUMBERS,
    Array,
    Rows,
    Samples,
    ShapeError,
    Steps,
    Type,
    require,
    samples_of,
)
from dunnock.ops import arithmetic, control, elementwise, leaves, scope, shapes
from dunnock.ops.indexing import MaximumByIds
from dunnock.ops.primitive import Derivative, Linear, Primitive
from dunnock.ops.tensor import Operand, Tensor


@dataclass(frozen=True)
class Spread(Linear):
    """Each sample's row, repeated for all its steps."""

    name = "spread"
    layout: Steps

    def infer(self, x: Type) -> Type:
        require(x.rows == self.layout.samples, f"Expected a row for each sample, got {x.shape}.")
        return x.with_shape((self.layout, *x.row_shape))

    def evaluate(self, batch: Batch, x: Array) -> Array:
        return x.repeat(batch.lengths(self.layout), axis=0)

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return SumSteps(self.layout)(cotangent)


@dataclass(frozen=True)
class ReduceSteps(Primitive):
    mixes_rows = True
    layout: Steps

    def infer(self, x: Type) -> Type:
        require(
            x.rows == self.layout and x.dtype in NUMBERS, f"Expected steps of numbers, got {x}."
        )
        return x.with_shape((self.layout.samples, *x.row_shape))

    def combine(self, ufunc: np.ufunc, start: float, batch: Batch, x: Array) -> Array:
        result = np.full(
            (batch.samples, *x.shape[1:]), start, float if x.dtype.kind == "f" else x.dtype
        )
        ufunc.at(result, batch.owners(self.layout), x)
        return result


@dataclass(frozen=True)
class SumSteps(ReduceSteps, Linear):
    name = "sum_steps"

    def evaluate(self, batch: Batch, x: Array) -> Array:
        return self.combine(np.add, 0, batch, x)

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return Spread(self.layout)(cotangent)


@dataclass(frozen=True)
class MaxSteps(ReduceSteps):
    name = "max_steps"

    def evaluate(self, batch: Batch, x: Array) -> Array:
        return self.combine(np.maximum, leaves.lowest(x.dtype.name), batch, x)

    def tangent(
        self, result: Tensor, operands: Sequence[Tensor], tangents: Sequence[Derivative]
    ) -> Derivative:
        return sum_steps(self._shares(operands[0], result) * tangents[0])

    def cotangent(
        self, result: Tensor, operands: Sequence[Tensor], cotangent: Tensor, position: int
    ) -> Derivative:
        return self._shares(operands[0], result) * Spread(self.layout)(cotangent)

    def _shares(self, x: Tensor, peak: Tensor) -> Tensor:
        chosen = (x == spread(peak, x)).astype(x.dtype)
        return chosen / spread(sum_steps(chosen), x)


@dataclass(frozen=True)
class Timed(Primitive):
    """Pairs each of the `rows` with chosen steps of its own sample's sequence in `layout`."""

    mixes_rows = True
    layout: Steps
    rows: Rows

    def taken(self, x: Type, times: Type) -> Type:
        require(
            (x.rows, times.rows, times.dtype) == (self.layout, self.rows, "int32")
            and samples_of(self.rows) == self.layout.samples,
            f"A {x} can't be read at the times in a {times}.",
        )
        return x.with_shape(times.shape + x.row_shape)

    def places(self, batch: Batch, times: Array) -> tuple[Array, Array]:
        owners = batch.owners(self.rows).reshape(-1, *(1,) * (times.ndim - 1))
        valid = (times >= 0) & (times < batch.lengths(self.layout)[owners])
        return valid, (batch.starts(self.layout)[owners] + times)[valid]


@dataclass(frozen=True)
class TakeSteps(Timed, Linear):
    """Steps (layout, *item) at times (rows, *any) -> (rows, *any, *item); zeros past the ends."""

    name = "take_steps"

    def infer(self, x: Type, times: Type) -> Type:
        return self.taken(x, times)

    def evaluate(self, batch: Batch, x: Array, times: Array) -> Array:
        result = np.zeros(times.shape + x.shape[1:], x.dtype)
        valid, places = self.places(batch, times)
        result[valid] = x[places]
        return result

    def transpose(self, cotangent: Tensor, position: int, x: Tensor, times: Tensor) -> Tensor:
        return ScatterSteps(self.layout, self.rows)(cotangent, times)


@dataclass(frozen=True)
class ScatterSteps(Timed, Linear):
    """Adds values into sequences of zeros, where `TakeSteps` would read them."""

    name = "scatter_steps"

    def infer(self, values: Type, times: Type) -> Type:
        result = values.with_shape((self.layout, *values.shape[len(times.shape) :]))
        require(
            values.dtype in NUMBERS and self.taken(result, times) == values,
            f"A {values} can't be added at the times in a {times}.",
        )
        return result

    def evaluate(self, batch: Batch, values: Array, times: Array) -> Array:
        result = np.zeros((batch.size(self.layout), *values.shape[times.ndim :]), values.dtype)
        valid, places = self.places(batch, times)
        np.add.at(result, places, values[valid])
        return result

    def transpose(self, cotangent: Tensor, position: int, values: Tensor, times: Tensor) -> Tensor:
        return take_steps(cotangent, times)


@dataclass(frozen=True)
class ScatterMaxSteps(MaximumByIds, Timed):
    name = "scatter_max_steps"

    @property
    def adding(self) -> Linear:
        return ScatterSteps(self.layout, self.rows)

    def infer(self, values: Type, times: Type) -> Type:
        return self.adding.infer(values, times)

    def evaluate(self, batch: Batch, values: Array, times: Array) -> Array:
        shape = (batch.size(self.layout), *values.shape[times.ndim :])
        result = np.full(shape, leaves.lowest(values.dtype.name), values.dtype)
        valid, places = self.places(batch, times)
        np.maximum.at(result, places, values[valid])
        return result


@dataclass(frozen=True)
class SlidingSteps(Linear):
    """A window along time, over sequences with `before` and `after` steps of zeros added."""

    mixes_rows = True
    layout: Steps
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def places(self) -> Steps:
        """The layout with a step for each place of the window."""
        return self.layout.resized(
            1, self.before + self.after - self.span + self.stride, self.stride
        )

    def windowed(self, x: Type) -> Type:
        sizes, margins = (self.size, self.stride, self.dilation), (self.before, self.after)
        require(
            min(sizes) > 0 and min(margins) >= 0 and max(self.span, *margins) < 2**24,
            "A window's size, stride and dilation must be positive, and its padding not negative.",
        )
        valid = x.rows == self.layout and x.dtype in (*FLOATS, "uint8")
        require(valid, f"Expected steps of floats or bytes, got {x}.")
        return x.with_shape((self.places, self.size, *x.row_shape))

    def times(self, starts: Any) -> Any:
        """The time of each element of the windows at the places `starts`."""
        return starts[:, None] * self.stride + (np.arange(self.size) * self.dilation - self.before)


@dataclass(frozen=True)
class StepWindows(SlidingSteps):
    """Steps (layout, *item) -> (places, size, *item)."""

    name = "step_windows"

    def infer(self, x: Type) -> Type:
        return self.windowed(x)

    def evaluate(self, batch: Batch, x: Array) -> Array:
        times = self.times(batch.times(self.places))
        return TakeSteps(self.layout, self.places).evaluate(batch, x, times)

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return FoldSteps(**vars(self))(cotangent)


@dataclass(frozen=True)
class FoldSteps(SlidingSteps):
    """Adds each window's elements back to the steps that they came from."""

    name = "fold_steps"

    def infer(self, windows: Type) -> Type:
        result = windows.with_shape((self.layout, *windows.shape[2:]))
        require(self.windowed(result) == windows, f"{windows} aren't the windows of a {result}.")
        return result

    def evaluate(self, batch: Batch, windows: Array) -> Array:
        times = self.times(batch.times(self.places))
        return ScatterSteps(self.layout, self.places).evaluate(batch, windows, times)

    def transpose(self, cotangent: Tensor, position: int, windows: Tensor) -> Tensor:
        return StepWindows(**vars(self))(cotangent)


def layout_of(x: Tensor, user: str = "This") -> Steps:
    if not isinstance(x, Tensor) or not isinstance(x.rows, Steps):
        raise ShapeError(
            f"{user} needs sequences, but got {x!r}. Declare the input with "
            "dn.Input(..., sequence=True), or pass a dn.Ragged."
        )
    return x.rows


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value per row, shaped to broadcast against `like`."""
    return values.reshape(values.shape[0], *(1,) * (like.ndim - 1))


def lengths(x: Tensor) -> Tensor:
    """The number of steps in each sequence."""
    return leaves.Lengths(layout_of(x))()


def times(x: Tensor) -> Tensor:
    """The position of each step in its sequence."""
    return leaves.Times(layout_of(x))()


def spread(x: Operand, like: Tensor) -> Tensor:
    """`x`, which has a row per sample, with a row for each step of the sequences `like`."""
    layout = layout_of(like, "spread")
    return Spread(layout)(shapes.with_leading(leaves.as_tensor(x), layout.samples))


def sum_steps(x: Tensor) -> Tensor:
    """The sum over time of each sequence."""
    return SumSteps(layout_of(x, "A sum over time"))(elementwise.widened(x))


def mean_steps(x: Tensor) -> Tensor:
    """The mean over time of each sequence; zeros for an empty one."""
    layout_of(x, "A mean over time")
    [x] = arithmetic.promote(x, accepts=FLOATS)
    return sum_steps(x) / per_row(arithmetic.maximum(lengths(x), 1), x)


def max_steps(x: Tensor) -> Tensor:
    """The maximum over time of each sequence; zeros for an empty one."""
    peak = MaxSteps(layout_of(x, "A maximum over time"))(*arithmetic.promote(x, accepts=NUMBERS))
    return arithmetic.where(per_row(lengths(x) > 0, x), peak, 0)


def _times_in(layout: Steps, given: Operand) -> tuple[Tensor, Rows]:
    """A caller's positions in sequences, and their rows."""
    times = shapes.with_leading(elementwise.unwidened(leaves.as_tensor(given)), layout.samples)
    if times.rows is None:
        raise ShapeError(f"The times need a row for each sample or step, not shape {times.shape}.")
    return times, times.rows


def take_steps(x: Tensor, times: Tensor) -> Tensor:
    """For each row of `times`, those steps of the same sample's sequence; zeros past its ends."""
    layout = layout_of(x, "take_steps")
    times, rows = _times_in(layout, times)
    if times.dtype == "int64":  # Don't let a distant time wrap into range.
        times = arithmetic.clip(times, -1, MAXIMUM_LENGTH)
    return TakeSteps(layout, rows)(x, times.astype("int32"))


def put_steps(values: Operand, times: Tensor, like: Tensor, *, combine: str = "add") -> Tensor:
    """Sequences as long as `like`, with each row of `values` added at its time in its own sample.

    `combine` may also be "mean" or "max". A step that gets nothing is 0, and a time that isn't in
    the sequence raises.
    """
    require(combine in ("add", "mean", "max"), f"combine is add, mean or max; not {combine!r}.")
    layout = layout_of(like, "put_steps")
    [values] = arithmetic.promote(values, accepts=FLOATS if combine == "mean" else NUMBERS)
    times, rows = _times_in(layout, times)
    if values.ndim:
        values = shapes.with_leading(values, shapes.common_extent([values.shape[0], rows]))
    else:
        values = shapes.broadcast_to(values, times.shape)
    require(
        values.shape[: times.ndim] == times.shape,
        f"Times of shape {times.shape} aren't for the leading axes of values of {values.shape}.",
    )
    ends = spread(lengths(like), times) if isinstance(rows, Steps) else lengths(like)
    valid = (times >= 0) & (times < per_row(ends, times))
    if times.is_float:
        valid &= times == arithmetic.floor(times)
    message = "put_steps: the time {} is not a step of the sequence"
    times, add = control.check(times, valid, message).astype("int32"), ScatterSteps(layout, rows)
    if combine == "add":
        return add(values, times)
    counts = add(leaves.ones_like(times), times)
    if combine == "mean":
        total = add(values, times)
        return total / per_row(arithmetic.maximum(counts, 1), total)
    peak = ScatterMaxSteps(layout, rows)(values, times)
    return arithmetic.where(per_row(counts > 0, peak), peak, 0)


def first_step(x: Tensor) -> Tensor:
    """Each sequence's first step; zeros for an empty one."""
    return take_steps(x, leaves.zeros_like(lengths(x)))


def last_step(x: Tensor) -> Tensor:
    """Each sequence's last step; zeros for an empty one."""
    return take_steps(x, lengths(x) - 1)


def reverse_steps(x: Tensor) -> Tensor:
    """Each sequence, backwards."""
    return take_steps(x, spread(lengths(x) - 1, x) - times(x))


def padded(x: Tensor, width: int | None = None) -> Tensor:
    """Sequences as (samples, width, ...), cut or filled with zeros. By default they all fit."""
    layout = layout_of(x, "Padding")
    width = scope.current().capacity(layout) if width is None else width
    return take_steps(x, shapes.broadcast_to(leaves.iota(width), (layout.samples, width)))


def as_sequences(x: Tensor) -> Tensor:
    """A tensor of shape (samples, time, ...) as sequences of equal length."""
    if x.ndim < 2 or isinstance(x.rows, Steps):
        raise ShapeError(f"Expected sequences or a shape of (batch, time, ...), got {x.shape}.")
    layout = Steps(x.shape[1], x.rows if isinstance(x.rows, Samples) else Samples(x.shape[0]))
    x = shapes.with_leading(x, layout.samples)
    positions = shapes.broadcast_to(leaves.iota(x.shape[1]), x.shape[:2])
    [values] = arithmetic.promote(x, accepts=NUMBERS)
    return ScatterSteps(layout, layout.samples)(values, positions).astype(x.dtype)
