"""KANN's operations as tensor code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dunnock.formats import channels
from dunnock.formats.blueprint_builder import require_size
from dunnock.formats.channels import channels_first, pointwise
from dunnock.formats.kann.file import POOLING, SHARED_DRAW, Code, Entry
from dunnock.formats.rows import broadcast_rows, common_rows
from dunnock.graph.types import Rows, Shape, Steps, require
from dunnock.ops import activations, arithmetic, control, convolution, random, sequences, shapes
from dunnock.ops.convolution import Window
from dunnock.ops.products import einsum
from dunnock.ops.tensor import Tensor

_MIXES_SAMPLES = "It combines different samples of a batch, which can't be imported."


@dataclass(frozen=True)
class KannTensor:
    """A tensor, and the shape that KANN gives it for one sample and one step.

    If the tensor has rows, they stand for the batch, which KANN keeps on the axis `batch`. If it is
    `stacked` they stand for time as well, which KANN keeps on axis 0.
    """

    tensor: Tensor
    shape: tuple[int, ...]
    batch: int = 0
    stacked: bool = False

    @classmethod
    def of(cls, x: Tensor, shape: Sequence[int], batch: int = 0, stacked: bool = False) -> Self:
        """`x` reshaped to `shape`, without the batch and time axes, which its rows replace."""
        if not x.rows:
            return cls(x.reshape(tuple(shape)), tuple(shape))
        require_size(shape)
        implied = {batch, 0} if stacked else {batch}
        kept = [n for axis, n in enumerate(shape) if n != 1 or axis not in implied]
        return cls(x.reshape(x.rows, *kept), tuple(shape), batch, stacked)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_tensor(self, x: Tensor, shape: Sequence[int] | None = None) -> KannTensor:
        return KannTensor.of(x, self.shape if shape is None else shape, self.batch, self.stacked)

    def viewed(self, *shape: int) -> Tensor:
        return self.tensor.reshape((self.tensor.rows, *shape) if self.tensor.rows else shape)

    def axis(self, axis: int) -> int:
        """Where one of KANN's axes is in the tensor."""
        axis = shapes.as_axis(axis, len(self.shape))
        if not self.tensor.rows:
            return axis
        require(axis != self.batch, _MIXES_SAMPLES)
        require(axis or not self.stacked, "It can't work along the time axis of a stack.")
        implied = {self.batch, 0} if self.stacked else {self.batch}
        return 1 + axis - sum(each < axis and self.shape[each] == 1 for each in implied)

    def broadcast_rows(self, rows: Rows | None) -> KannTensor:
        """This value repeated for every sample, or for every step of each sample."""
        return self.with_tensor(broadcast_rows(self.tensor, rows)) if rows else self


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


def compute(entry: Entry, operands: Sequence[KannTensor]) -> KannTensor:
    a, code = operands[0], entry.code
    if entry.is_pivot:
        return _pivot(entry, a)
    match code:
        case Code.ADD | Code.SUB | Code.MUL:
            a = a.broadcast_rows(common_rows([operand.tensor for operand in operands]))
            return a.with_tensor(pointwise(_POINTWISE[code], a.tensor, _tiled(operands[1], a)))
        case _ if code in _POINTWISE:
            return a.with_tensor(pointwise(_POINTWISE[code], a.tensor))
        case Code.CMUL | Code.MATMUL:
            return _product(code, *operands)
        case Code.SOFTMAX | Code.STDNORM:
            a.axis(-1)  # This raises if the last axis is the batch or time.
            function = activations.softmax if code == Code.SOFTMAX else standardised
            return a.with_tensor(function(a.tensor))
        case Code.SUM | Code.MEAN:
            return _reduce(code, a, *entry.aux)
        case Code.SLICE:
            axis, start, stop = entry.aux
            require(start < stop, f"Its slice from {start} to {stop} is empty.")
            part = shapes.Slice(a.axis(axis), start, stop)(a.tensor)
            return a.with_tensor(part, shapes.replaced(a.shape, axis % len(a.shape), stop - start))
        case Code.REVERSE if a.stacked and a.batch and entry.aux[0] in (0, -len(a.shape)):
            return a.with_tensor(sequences.reverse_steps(a.tensor))
        case Code.REVERSE:
            return a.with_tensor(shapes.flip(a.tensor, a.axis(*entry.aux)))
        case Code.RESHAPE:
            return _reshape(a, entry.aux) if entry.aux else a
        case Code.CONCAT:
            return _concatenate(_with_common_rows(operands), *entry.aux)
        case Code.AVG | Code.MAX | Code.STACK | Code.SELECT:
            return _combine(entry, _with_common_rows(operands))
        case Code.DROPOUT | Code.SAMPLE_NORMAL:
            return _random(entry, *operands)
        case Code.CONV1D | Code.CONV2D:
            return _convolve(entry, *operands)
        case Code.MAX1D | Code.MAX2D | Code.AVG1D:
            return _pool(entry, a)
    raise ValueError("A cost can't be part of an output. Give the trainer a loss in its place.")


def _with_common_rows(values: Sequence[KannTensor]) -> list[KannTensor]:
    rows = common_rows([value.tensor for value in values])
    alike = [value.broadcast_rows(rows) for value in values]
    require(len({(value.batch, value.stacked) for value in alike}) == 1, _MIXES_SAMPLES)
    return alike


def _tiled(b: KannTensor, a: KannTensor) -> Tensor:
    """KANN broadcasts by tiling the flattened `b` along `a`. This gives `b` in that form."""
    require(a.size % b.size == 0, f"A shape of {b.shape} can't be repeated along {a.shape}.")
    shape, inner = a.tensor.type.row_shape, math.prod(a.shape[a.batch :])
    if b.tensor.rows:
        require(inner == math.prod(b.shape[b.batch :]), _MIXES_SAMPLES)
        b = b.broadcast_rows(a.tensor.rows)
    else:
        require(inner % b.size == 0, _MIXES_SAMPLES)
    for axis in reversed(range(len(shape) + 1)):
        if math.prod(shape[axis:]) == b.size:
            ones = (1,) * axis if b.tensor.rows else ()
            return b.viewed(*ones, *shape[axis:])
    leading = b.tensor.shape[: bool(b.tensor.rows)]
    copies = shapes.broadcast_to(b.viewed(1, b.size), (*leading, a.size // b.size, b.size))
    return copies.reshape((*leading, *shape))


def _product(code: Code, a: KannTensor, b: KannTensor) -> KannTensor:
    by_rows = not a.batch or (a.stacked and code == Code.CMUL)
    require(by_rows and not b.tensor.rows, _MIXES_SAMPLES)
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
    return KannTensor.of(product, (count, b.size // shared), 0, a.stacked)


def _reduce(code: Code, a: KannTensor, axis: int) -> KannTensor:
    axis = shapes.as_axis(axis, len(a.shape))
    shape = shapes.replaced(a.shape, axis)
    if a.stacked and a.batch and not axis:
        over_time = sequences.sum_steps if code == Code.SUM else sequences.mean_steps
        return KannTensor.of(over_time(a.tensor), shape, a.batch - 1)
    result = (a.tensor.sum if code == Code.SUM else a.tensor.mean)(a.axis(axis))
    return KannTensor.of(result, shape, a.batch - (axis < a.batch), a.stacked)


def _reshape(a: KannTensor, wanted: Sequence[int]) -> KannTensor:
    shape, unknown = list(wanted), [axis for axis, n in enumerate(wanted) if n <= 0]
    for axis in unknown[:-1]:
        shape[axis] = a.shape[shapes.as_axis(axis, len(a.shape))]
    if unknown:
        shape[unknown[-1]] = 1
        shape[unknown[-1]] = a.size // math.prod(shape)
    require(math.prod(shape) == a.size, f"A shape of {a.shape} can't become {tuple(wanted)}.")
    if a.batch:  # A stack must keep its own axes, and the batch's.
        require(tuple(shape[: a.batch + 1]) == a.shape[: a.batch + 1], _MIXES_SAMPLES)
    elif a.tensor.rows:
        require(wanted[0] <= 0 or not unknown, _MIXES_SAMPLES)
    return a.with_tensor(a.tensor, shape)


def _concatenate(pieces: Sequence[KannTensor], axis: int) -> KannTensor:
    first, axis = pieces[0], shapes.as_axis(axis, len(pieces[0].shape))
    require(
        len({(len(piece.shape), shapes.replaced(piece.shape, axis)) for piece in pieces}) == 1,
        f"Shapes {[piece.shape for piece in pieces[:8]]} can't be joined along axis {axis}.",
    )
    result = channels.concatenate([piece.tensor for piece in pieces], first.axis(axis))
    extent = sum(piece.shape[axis] for piece in pieces)
    return first.with_tensor(result, shapes.replaced(first.shape, axis, extent))


def _combine(entry: Entry, values: Sequence[KannTensor]) -> KannTensor:
    first, count = values[0], len(values)
    require(len({value.size for value in values}) == 1, "Its operands have different sizes.")
    tensors = [value.tensor.reshape(first.tensor.shape) for value in values]
    axis = int(bool(first.tensor.rows))
    match entry.code:
        case Code.SELECT if count == 2 and not entry.flags & POOLING:
            return first.with_tensor(pointwise(control.by_mode, tensors[1], tensors[0]))
        case Code.SELECT:
            require(-count <= entry.aux[0] < count, f"It has no operand {entry.aux[0]}.")
            return values[entry.aux[0]]
        case Code.AVG:
            return first.with_tensor(functools.reduce(arithmetic.add, tensors) / count)
        case Code.MAX:
            return first.with_tensor(convolution.first_max(shapes.stack(tensors, axis), (axis,)))
    require(not first.stacked, "It can't stack what is already stacked over time.")
    return KannTensor.of(shapes.stack(tensors, axis), (count, *first.shape), first.batch + 1)


def _pivot(entry: Entry, a: KannTensor) -> KannTensor:
    """A pivot is KANN's pooling over time, which ends an unrolled loop."""
    x = a.tensor
    require(
        isinstance(x.rows, Steps) and not a.stacked,
        "It ends a time loop, but no input gives that loop a length.",
    )
    if entry.code == Code.STACK:
        return KannTensor.of(x, (1, *a.shape), a.batch + 1, stacked=True)
    if entry.code != Code.SELECT:
        over_time = sequences.mean_steps if entry.code == Code.AVG else sequences.max_steps
        return a.with_tensor(over_time(x))
    [index], lengths = entry.aux, sequences.lengths(x)
    # A subtraction, since that is the form which `idioms.py` recognises on export.
    times = lengths - -index if index < 0 else shapes.broadcast_to(index, lengths.shape)
    return a.with_tensor(sequences.take_steps(x, times))


def _random(entry: Entry, a: KannTensor, rate: KannTensor | None = None) -> KannTensor:
    def draws(distribution: Callable[..., Tensor], x: Tensor) -> Tensor:
        if entry.flags & SHARED_DRAW and isinstance(x.rows, Steps):
            return sequences.spread(distribution((x.rows.samples, *x.shape[1:])), x)
        return distribution(x.shape)

    if rate is None:
        return a.with_tensor(a.tensor * draws(random.normal, a.tensor))
    require(rate.size == 1 and not rate.tensor.rows, "A dropout rate is one stored number.")
    chance = arithmetic.stop_gradient(rate.viewed())
    return a.with_tensor(
        pointwise(lambda x: channels.dropout(x, chance, draws(random.uniform, x)), a.tensor)
    )


def _window(entry: Entry, a: KannTensor) -> tuple[Window, list[int]]:
    """The window, as (size, stride, before, after) for each axis in `aux`, and its place counts."""
    sizes, strides, befores, afters = (entry.aux[start::4] for start in range(4))
    require(min(*sizes, *strides) > 0 <= min(befores), f"It has the window {entry.aux}.")
    require(len(a.shape) == len(sizes) + 2, f"It can't slide over a shape of {a.shape}.")
    require(a.tensor.rows and not a.batch, "It needs a batch of samples on axis 0.")
    counts, axes = [], zip(a.shape[2:], sizes, strides, befores, afters, strict=True)
    for extent, size, stride, before, after in axes:
        counts.append((extent + before + after - size) // stride + 1)
        require(counts[-1] > 0, f"A window of {size} doesn't fit an axis of {extent}.")
    return _fitted(a, sizes, strides, befores, counts), counts


def _fitted(
    a: KannTensor, sizes: Shape, strides: Shape, befores: Shape, counts: Sequence[int]
) -> Window:
    """A window whose end margins pad or crop `a` to exactly `counts` places."""
    axes = zip(a.shape[2:], sizes, strides, befores, counts, strict=True)
    margins = [
        (before, (count - 1) * stride + size - before - extent)
        for extent, size, stride, before, count in axes
    ]
    return Window(sizes, strides, (1,) * len(sizes), margins)


def _convolve(entry: Entry, a: KannTensor, b: KannTensor) -> KannTensor:
    window, counts = _window(entry, a)
    sizes, top = window.sizes, window.margins[0][0]
    require(
        not b.tensor.rows and b.shape[1:] == (a.shape[1], *sizes),
        f"A kernel of shape {b.shape} doesn't fit windows of {list(sizes)} over {a.shape}.",
    )
    kernel = shapes.flip(b.tensor, range(2, len(b.shape)))
    if len(sizes) == 2 and top:  # KANN's defect: it never reads the kernel's first `top` rows.
        kernel = arithmetic.where(np.arange(sizes[0])[:, None] < top, 0, kernel)
    kernel = kernel.transpose(*range(2, kernel.ndim), 1, 0)
    y = convolution.convolve(channels.window_input(a.tensor, window), kernel, window)
    return a.with_tensor(shapes.moveaxis(y, -1, -1 - len(sizes)), (a.shape[0], b.shape[0], *counts))


def _pool(entry: Entry, a: KannTensor) -> KannTensor:
    given, counts = _window(entry, a)
    *sizes, width = given.sizes
    *befores, left = (before for before, _ in given.margins)
    # KANN's defect: the taps on the left padding read the window's first element instead.
    repeats = min(left, width - 1)
    window = _fitted(a, (*sizes, width - repeats), tuple(given.strides), (*befores, 0), counts)
    filled = all(max(pair) < size for pair, size in zip(window.margins, window.sizes, strict=True))
    require(filled, "One of its windows is all padding, for which KANN gives garbage.")
    # If a reshape has put several images of each sample on axis 0, pool them as more channels.
    x = channels.window_input(a.viewed(-1, *a.shape[2:]), window)
    if entry.code == Code.AVG1D:
        taps = window.over(x)
        total = taps.sum(2) + repeats * taps[:, :, 0] if repeats else taps.sum(2)
        y = total / (convolution.pool_divisor(x, window, [(0, 0)]) + repeats)
    else:
        y = convolution.max_pool(x, window)
    return a.with_tensor(channels_first(y), (*a.shape[:2], *counts))
