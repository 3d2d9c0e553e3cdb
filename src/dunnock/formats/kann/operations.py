"""KANN's operations as tensor code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.formats import assembly, channels
from dunnock.formats.channels import channels_first, pointwise
from dunnock.formats.kann.file import POOLING, SHARED_DRAW, Code, Entry
from dunnock.formats.rows import broadcast_rows, common_rows
from dunnock.graph.types import Rows, Steps, require
from dunnock.ops import activations, arithmetic, control, random, sequences, shapes
from dunnock.ops.products import einsum
from dunnock.ops.tensor import Tensor

_MIXES = "It combines different samples of a batch, which can't be imported."


@dataclass(frozen=True)
class Value:
    """A tensor, and the shape that KANN gives it for one sample and one step.

    If the tensor has rows, they stand for the batch, which KANN keeps on the axis `batch`. If it is
    `stacked` they stand for time as well, which KANN keeps on axis 0.
    """

    tensor: Tensor
    shape: tuple[int, ...]
    batch: int = 0
    stacked: bool = False

    @classmethod
    def of(cls, x: Tensor, shape: Sequence[int], batch: int = 0, stacked: bool = False) -> Value:
        """`x` in `shape`, less the axes for which its rows stand."""
        if not x.rows:
            return cls(x.reshape(tuple(shape)), tuple(shape))
        assembly.require_size(shape)
        implied = {batch, 0} if stacked else {batch}
        kept = [n for axis, n in enumerate(shape) if n != 1 or axis not in implied]
        return cls(x.reshape(x.rows, *kept), tuple(shape), batch, stacked)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def holding(self, x: Tensor, shape: Sequence[int] | None = None) -> Value:
        return Value.of(x, self.shape if shape is None else shape, self.batch, self.stacked)

    def viewed(self, *shape: int) -> Tensor:
        return self.tensor.reshape((self.tensor.rows, *shape) if self.tensor.rows else shape)

    def axis(self, axis: int) -> int:
        """Where one of KANN's axes is in the tensor."""
        axis = shapes.as_axis(axis, len(self.shape))
        if not self.tensor.rows:
            return axis
        require(axis != self.batch, _MIXES)
        require(axis or not self.stacked, "It can't work along the time axis of a stack.")
        implied = {self.batch, 0} if self.stacked else {self.batch}
        return 1 + axis - sum(each < axis and self.shape[each] == 1 for each in implied)

    def with_rows(self, rows: Rows | None) -> Value:
        """The same for every sample, or for every step of each sample."""
        return self.holding(broadcast_rows(self.tensor, rows)) if rows else self


def standardised(x: Tensor) -> Tensor:
    """KANN's stdnorm. The first shift makes a constant row exactly zero, whatever the rounding."""
    x = x - arithmetic.stop_gradient(x[..., :1])
    x = x - x.mean(-1, keepdims=True)
    variance = (x * x).mean(-1, keepdims=True)
    return x / arithmetic.sqrt(arithmetic.where(variance == 0, 1, variance))


_POINTWISE: dict[Code | None, Callable[..., Tensor]] = {
    Code.SQUARE: arithmetic.square,
    Code.ONE_MINUS: lambda x: 1 - x,
    Code.SIGMOID: arithmetic.sigmoid,
    Code.TANH: arithmetic.tanh,
    Code.RELU: activations.relu,
    Code.LOG: arithmetic.log,
    Code.EXP: arithmetic.exp,
    Code.SIN: arithmetic.sin,
    Code.ADD: arithmetic.add,
    Code.SUB: arithmetic.subtract,
    Code.MUL: arithmetic.multiply,
}


def compute(entry: Entry, operands: Sequence[Value]) -> Value:
    a, code = operands[0], entry.code
    if entry.is_pivot:
        return _pivot(entry, a)
    match code:
        case Code.ADD | Code.SUB | Code.MUL:
            a = a.with_rows(common_rows([operand.tensor for operand in operands]))
            return a.holding(pointwise(_POINTWISE[code], a.tensor, _repeated(operands[1], a)))
        case _ if code in _POINTWISE:
            return a.holding(pointwise(_POINTWISE[code], a.tensor))
        case Code.CMUL | Code.MATMUL:
            return _product(code, *operands)
        case Code.SOFTMAX | Code.STDNORM:
            a.axis(-1)
            function = activations.softmax if code == Code.SOFTMAX else standardised
            return a.holding(function(a.tensor))
        case Code.SUM | Code.MEAN:
            return _reduce(code, a, *entry.aux)
        case Code.SLICE:
            axis, start, stop = entry.aux
            require(start < stop, f"Its slice from {start} to {stop} is empty.")
            part = shapes.Slice(a.axis(axis), start, stop)(a.tensor)
            return a.holding(part, shapes.replaced(a.shape, axis % len(a.shape), stop - start))
        case Code.REVERSE if a.stacked and a.batch and entry.aux[0] in (0, -len(a.shape)):
            return a.holding(sequences.reverse_steps(a.tensor))
        case Code.REVERSE:
            return a.holding(shapes.flip(a.tensor, a.axis(*entry.aux)))
        case Code.RESHAPE:
            return _reshape(a, entry.aux) if entry.aux else a
        case Code.CONCAT:
            return _concatenate(_alike(operands), *entry.aux)
        case Code.AVG | Code.MAX | Code.STACK | Code.SELECT:
            return _across(entry, _alike(operands))
        case Code.DROPOUT | Code.SAMPLE_NORMAL:
            return _random(entry, *operands)
        case Code.CONV1D | Code.CONV2D:
            return _convolve(a, operands[1], _windows(entry))
        case Code.MAX1D | Code.MAX2D | Code.AVG1D:
            return _pool(code, a, _windows(entry))
    raise ValueError("A cost can't be part of an output. Give the trainer a loss in its place.")


def _alike(values: Sequence[Value]) -> list[Value]:
    rows = common_rows([value.tensor for value in values])
    alike = [value.with_rows(rows) for value in values]
    require(len({(value.batch, value.stacked) for value in alike}) == 1, _MIXES)
    return alike


def _repeated(b: Value, a: Value) -> Tensor:
    """`b` as it lies when it is flattened and repeated along `a`, ready to broadcast."""
    require(a.size % b.size == 0, f"A shape of {b.shape} can't be repeated along {a.shape}.")
    shape, inner = a.tensor.type.row_shape, math.prod(a.shape[a.batch :])
    if b.tensor.rows:
        require(inner == math.prod(b.shape[b.batch :]), _MIXES)
        b = b.with_rows(a.tensor.rows)
    else:
        require(inner % b.size == 0, _MIXES)
    for axis in reversed(range(len(shape) + 1)):
        if math.prod(shape[axis:]) == b.size:
            return b.viewed(*(1,) * axis * bool(b.tensor.rows), *shape[axis:])
    leading = b.tensor.shape[: bool(b.tensor.rows)]
    copies = shapes.broadcast_to(b.viewed(1, b.size), (*leading, a.size // b.size, b.size))
    return copies.reshape((*leading, *shape))


def _product(code: Code, a: Value, b: Value) -> Value:
    require(not b.tensor.rows and (not a.batch or (a.stacked and code == Code.CMUL)), _MIXES)
    require(a.shape and b.shape, "It can't multiply scalars.")
    if code == Code.CMUL:
        shared = max(a.shape[-1], b.shape[-1])
        fits = a.size % shared == b.size % shared == 0
        term, matrix = "uk", (b.size // shared, shared)
    else:
        shared = math.prod(a.shape[len(a.shape) > 1 :])
        fits = shared == (b.shape[0] if len(b.shape) > 1 else 1)
        term, matrix = "ku", (shared, b.size // shared)
    require(fits, f"Shapes {a.shape} and {b.shape} can't be multiplied.")
    count = a.size // shared
    left = a.viewed(shared) if count == 1 else a.viewed(count, shared)
    rows = "nm"[: left.ndim - 1]
    product = einsum(f"{rows}k,{term}->{rows}u", left, b.viewed(*matrix))
    return Value.of(product, (count, b.size // shared), 0, a.stacked)


def _reduce(code: Code, a: Value, axis: int) -> Value:
    axis = shapes.as_axis(axis, len(a.shape))
    shape = shapes.replaced(a.shape, axis)
    if a.stacked and a.batch and not axis:
        over_time = sequences.sum_steps if code == Code.SUM else sequences.mean_steps
        return Value.of(over_time(a.tensor), shape, a.batch - 1)
    result = (a.tensor.sum if code == Code.SUM else a.tensor.mean)(a.axis(axis))
    return Value.of(result, shape, a.batch - (axis < a.batch), a.stacked)


def _reshape(a: Value, wanted: Sequence[int]) -> Value:
    shape, unknown = list(wanted), [axis for axis, n in enumerate(wanted) if n <= 0]
    for axis in unknown[:-1]:
        shape[axis] = a.shape[shapes.as_axis(axis, len(a.shape))]
    if unknown:
        shape[unknown[-1]] = 1
        shape[unknown[-1]] = a.size // math.prod(shape)
    require(math.prod(shape) == a.size, f"A shape of {a.shape} can't become {tuple(wanted)}.")
    if a.batch:  # A stack must keep its own axes, and the batch's.
        require(tuple(shape[: a.batch + 1]) == a.shape[: a.batch + 1], _MIXES)
    elif a.tensor.rows:
        require(wanted[0] <= 0 or not unknown, _MIXES)
    return a.holding(a.tensor, shape)


def _concatenate(pieces: Sequence[Value], axis: int) -> Value:
    first, axis = pieces[0], shapes.as_axis(axis, len(pieces[0].shape))
    require(
        len({(len(piece.shape), shapes.replaced(piece.shape, axis)) for piece in pieces}) == 1,
        f"Shapes {[piece.shape for piece in pieces[:8]]} can't be joined along axis {axis}.",
    )
    result = channels.joined([piece.tensor for piece in pieces], first.axis(axis))
    extent = sum(piece.shape[axis] for piece in pieces)
    return first.holding(result, shapes.replaced(first.shape, axis, extent))


def _across(entry: Entry, values: Sequence[Value]) -> Value:
    first, count = values[0], len(values)
    require(len({value.size for value in values}) == 1, "Its operands have different sizes.")
    tensors = [value.tensor.reshape(first.tensor.shape) for value in values]
    axis = int(bool(first.tensor.rows))
    match entry.code:
        case Code.SELECT if count == 2 and not entry.flags & POOLING:
            return first.holding(pointwise(control.by_mode, tensors[1], tensors[0]))
        case Code.SELECT:
            require(-count <= entry.aux[0] < count, f"It has no operand {entry.aux[0]}.")
            return values[entry.aux[0]]
        case Code.AVG:
            return first.holding(functools.reduce(arithmetic.add, tensors) / count)
        case Code.MAX:
            return first.holding(channels.largest(shapes.stack(tensors, axis), (axis,)))
    require(not first.stacked, "It can't stack what is already stacked over time.")
    return Value.of(shapes.stack(tensors, axis), (count, *first.shape), first.batch + 1)


def _pivot(entry: Entry, a: Value) -> Value:
    x = a.tensor
    require(
        isinstance(x.rows, Steps) and not a.stacked,
        "It ends a time loop, but no input gives that loop a length.",
    )
    if entry.code == Code.STACK:
        return Value.of(x, (1, *a.shape), a.batch + 1, stacked=True)
    if entry.code != Code.SELECT:
        return a.holding(
            (sequences.mean_steps if entry.code == Code.AVG else sequences.max_steps)(x)
        )
    [index], lengths = entry.aux, sequences.lengths(x)
    # A subtraction, since that is the form which `idioms.py` recognises on export.
    times = lengths - -index if index < 0 else shapes.broadcast_to(index, lengths.shape)
    return a.holding(sequences.take_steps(x, times))


def _random(entry: Entry, a: Value, rate: Value | None = None) -> Value:
    def draws(distribution: Callable[..., Tensor], x: Tensor) -> Tensor:
        if entry.flags & SHARED_DRAW and isinstance(x.rows, Steps):
            return sequences.spread(distribution((x.rows.samples, *x.shape[1:])), x)
        return distribution(x.shape)

    if rate is None:
        return a.holding(a.tensor * draws(random.normal, a.tensor))
    require(rate.size == 1 and not rate.tensor.rows, "A dropout rate is one stored number.")
    chance = arithmetic.stop_gradient(rate.viewed())
    return a.holding(
        pointwise(lambda x: channels.dropped(x, chance, draws(random.uniform, x)), a.tensor)
    )


@dataclass(frozen=True)
class _Window:
    size: int
    stride: int
    before: int
    after: int

    def places(self, extent: int) -> int:
        count = (extent + self.before + self.after - self.size) // self.stride + 1
        require(count > 0, f"A window of {self.size} doesn't fit an axis of {extent}.")
        return count


def _windows(entry: Entry) -> list[_Window]:
    windows = [_Window(*entry.aux[start : start + 4]) for start in range(0, len(entry.aux), 4)]
    for each in windows:
        require(min(each.size, each.stride) > 0 <= each.before, f"It has the window {entry.aux}.")
    return windows


def _slide(a: Value, windows: Sequence[_Window], counts: Sequence[int], fill: float) -> Tensor:
    """`counts` places of each window: (rows, *places, *sizes, channels).

    If a reshape has put several images of each sample on axis 0, their channels lie end to end.
    """
    require(a.tensor.rows and not a.batch, "It needs a batch of samples on axis 0.")
    margins = [
        (each.before, (count - 1) * each.stride + each.size - each.before - extent)
        for each, count, extent in zip(windows, counts, a.shape[2:], strict=True)
    ]
    sizes, strides = [each.size for each in windows], [each.stride for each in windows]
    return channels.windows(a.viewed(-1, *a.shape[2:]), sizes, strides, margins, fill=fill)


def _counts(a: Value, windows: Sequence[_Window]) -> list[int]:
    require(len(a.shape) == len(windows) + 2, f"It can't slide over a shape of {a.shape}.")
    return [each.places(extent) for each, extent in zip(windows, a.shape[2:], strict=True)]


def _convolve(a: Value, b: Value, windows: Sequence[_Window]) -> Value:
    counts, sizes = _counts(a, windows), [each.size for each in windows]
    require(
        not b.tensor.rows and b.shape[1:] == (a.shape[1], *sizes),
        f"A kernel of shape {b.shape} doesn't fit windows of {sizes} over {a.shape}.",
    )
    kernel = shapes.flip(b.tensor, range(2, len(b.shape)))
    if len(windows) == 2 and windows[0].before:  # KANN's defect: it never reads these rows.
        kernel = arithmetic.where(np.arange(sizes[0])[:, None] < windows[0].before, 0, kernel)
    places, taps = "yx"[: len(windows)], "ij"[: len(windows)]
    kernel = kernel.transpose(*range(2, kernel.ndim), 1, 0)
    x, images = _slide(a, windows, counts, 0), "m" * (a.shape[0] > 1)
    x = x.reshape(*x.shape[:-1], *a.shape[:2]) if images else x
    y = einsum(f"n{places}{taps}{images}c,{taps}cf->n{places}{images}f", x, kernel)
    y = channels_first(y.reshape(y.rows, *counts, -1))
    return a.holding(y, (a.shape[0], b.shape[0], *counts))


def _pool(code: Code, a: Value, windows: Sequence[_Window]) -> Value:
    counts, last = _counts(a, windows), windows[-1]
    # KANN's defect: the taps on the left padding read the window's first element instead.
    repeats = min(last.before, last.size - 1)
    windows = [*windows[:-1], _Window(last.size - repeats, last.stride, 0, 0)]
    for each, count, extent in zip(windows, counts, a.shape[2:], strict=True):
        filled = each.before < each.size and (count - 1) * each.stride - each.before < extent
        require(filled, "One of its windows is all padding, for which KANN gives garbage.")
    if code == Code.AVG1D:
        taps = _slide(a, windows, counts, 0)
        extent, size = a.shape[2], windows[0].size
        overhang = (counts[0] - 1) * last.stride + size - extent
        read = channels.taps_within(extent, size, last.stride, overhang)
        total = taps.sum(2) + repeats * taps[:, :, 0] if repeats else taps.sum(2)
        y = total / (read + repeats)
    else:
        axes = tuple(range(1 + len(windows), 1 + 2 * len(windows)))
        y = channels.largest(_slide(a, windows, counts, -math.inf), axes)
    return a.holding(channels_first(y), (*a.shape[:2], *counts))
