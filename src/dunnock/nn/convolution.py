"""Convolution, pooling and resizing. Images are (height, width, channels).

A 1-d layer slides along time on sequences, and along axis 1 of (length, channels) otherwise.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from dunnock.graph.types import FLOATS, Steps, require
from dunnock.nn import init as initialisers
from dunnock.nn.layer import Layer, positive
from dunnock.ops import arithmetic, leaves, sequences, shapes
from dunnock.ops.products import einsum
from dunnock.ops.reductions import Max
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Windows

Margins = tuple[tuple[int, int], ...]


def _each_axis(value: Any, axes: int, what: str) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * axes
    if len(values) != axes:
        raise ValueError(f"{what} is one number or {axes} of them, not {value!r}.")
    return tuple(positive(each, what) for each in values)


def _margins(padding: Any, axes: int, names: Iterable[str] = ()) -> Margins:
    """(before, after) for each axis, from a number, one for each axis, or such pairs."""
    listed = isinstance(padding, tuple | list)
    each = padding if listed and len(padding) == axes else [padding] * (1 if listed else axes)
    pairs = tuple(tuple(pair) if isinstance(pair, tuple | list) else (pair, pair) for pair in each)
    numeric = all(isinstance(n, numbers.Integral) and int(n) >= 0 for pair in pairs for n in pair)
    if not numeric or [len(pair) for pair in pairs] != [2] * axes:
        raise ValueError(
            f"Padding is {''.join(f'{name!r}, ' for name in names)}a number, or a number or "
            f"(before, after) for each of {axes} axes; not {padding!r}."
        )
    return tuple((int(before), int(after)) for before, after in pairs)


@dataclass(frozen=True)
class _Window:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    margins: Margins

    @classmethod
    def of(cls, axes: int, size: Any, stride: Any, dilation: Any, padding: Any) -> _Window:
        sizes = _each_axis(size, axes, "A window's size")
        dilations = _each_axis(dilation, axes, "The dilation")
        reaches = [(n - 1) * gap for n, gap in zip(sizes, dilations, strict=True)]
        named = {
            "valid": 0,
            "same": [(reach // 2, reach - reach // 2) for reach in reaches],
            "causal": [(reach, 0) for reach in reaches],
        }
        padding = named.get(padding, padding) if isinstance(padding, str) else padding
        strides = _each_axis(stride, axes, "The stride")
        return cls(sizes, strides, dilations, _margins(padding, axes, named))

    def over(self, x: Tensor, fill: float = 0.0) -> Tensor:
        """(rows, *extents, ...) -> (rows, *places, *sizes, ...); along time, (steps, size, ...)."""
        if not _along_time(x, len(self.sizes)):
            padded = _padded(x, self.margins, fill)
            return Windows(1, self.sizes, self.strides, self.dilations)(padded)
        geometry = *self.sizes, *self.strides, *self.dilations, *self.margins[0]
        slide = sequences.StepWindows(sequences.layout_of(x), *geometry)
        if not fill or self.margins == ((0, 0),):
            return slide(x)
        real = slide(leaves.ones((x.shape[0], *(1,) * (x.ndim - 1)), x.dtype)) > 0
        return arithmetic.where(real, slide(x), fill)


def _along_time(x: Tensor, axes: int) -> bool:
    return axes == 1 and isinstance(x.rows, Steps)


def _padded(x: Tensor, margins: Margins, fill: float = 0.0) -> Tensor:
    return shapes.pad(x, [(0, 0), *margins, *[(0, 0)] * (x.ndim - 1 - len(margins))], value=fill)


class _Spatial(Layer):
    _axes: ClassVar[int]

    def _checked(self, x: Tensor) -> Tensor:
        names = ["(height, width, channels)", "(length, channels), or steps of (channels,)"]
        require(
            x.ndim == (2 if _along_time(x, self._axes) else self._axes + 2),
            f"{type(self).__name__} takes samples of shape {names[self._axes == 1]}, "
            f"but got {x.shape}.",
        )
        return arithmetic.promote(x, accepts=FLOATS)[0]


class _Convolution(_Spatial):
    def __init__(
        self,
        filters: int,
        kernel: Any,
        *,
        stride: Any = 1,
        padding: Any = "valid",
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        init: Any = initialisers.glorot,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.filters = positive(filters, "The number of filters")
        self.groups = positive(groups, "The number of groups")
        self.bias, self.init = bias, init
        self._window = _Window.of(self._axes, kernel, stride, dilation, padding)

    def forward(self, x: Tensor) -> Tensor:
        x, sizes, groups = self._checked(x), self._window.sizes, self.groups
        require(
            x.shape[-1] % groups == self.filters % groups == 0,
            f"{x.shape[-1]} channels and {self.filters} filters don't divide into {groups} groups.",
        )
        inputs = x.shape[-1] // groups
        weight = self.weight("weight", (*sizes, inputs, self.filters), self.init)
        places, taps, group = "yx"[: x.ndim - 2], "ij"[: self._axes], "g" * (groups > 1)
        if group:
            x, weight = (
                x.reshape(*x.shape[:-1], groups, -1),
                weight.reshape(*sizes, inputs, groups, -1),
            )
        equation = f"n{places}{taps}{group}c,{taps}c{group}f->n{places}{group}f"
        y = einsum(equation, self._window.over(x), weight)
        y = y.reshape(*y.shape[: 1 + len(places)], self.filters)
        return y + self.weight("bias", self.filters) if self.bias else y


class Conv1d(_Convolution):
    """A convolution whose weight is (kernel, inputs / groups, filters).

    `padding` is "valid", "same", "causal", a number, or (before, after). On sequences it never
    reaches from one into another, and their lengths change as an axis would. One that is causal
    with stride 1 can be streamed.
    """

    _axes = 1


class Conv2d(_Convolution):
    """A convolution whose weight is (height, width, inputs / groups, filters).

    `padding` is "valid", "same", a number, (vertical, horizontal) or pairs of (before, after).
    "same" adds the kernel's reach, with any odd one at the end, whatever the stride.
    """

    _axes = 2


class _Pool(_Spatial):
    def __init__(
        self, size: Any, *, stride: Any = None, padding: Any = "valid", name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._window = _Window.of(self._axes, size, size if stride is None else stride, 1, padding)
        if any(
            max(pair) >= n for pair, n in zip(self._window.margins, self._window.sizes, strict=True)
        ):
            raise ValueError(f"Padding of {padding} would fill whole windows of size {size}.")

    def _taps(self, windows: Tensor) -> tuple[int, ...]:
        return tuple(range(windows.ndim - 1 - self._axes, windows.ndim - 1))


class _MaxPool(_Pool):
    def forward(self, x: Tensor) -> Tensor:
        windows = self._window.over(self._checked(x), fill=-float("inf"))
        return Max(self._taps(windows), first=True)(windows).squeeze(self._taps(windows))


class _AveragePool(_Pool):
    def forward(self, x: Tensor) -> Tensor:
        windows = self._window.over(self._checked(x))
        return windows.mean(self._taps(windows))


class MaxPool1d(_MaxPool):
    """The maximum of each window. The stride is the size, unless it is given."""

    _axes = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window. Of equal maxima, the first gets the gradient, as in PyTorch."""

    _axes = 2


class AveragePool1d(_AveragePool):
    """The mean of each window, counting any padding as zeros, as in PyTorch."""

    _axes = 1


class AveragePool2d(_AveragePool):
    """The mean of each window, counting any padding as zeros, as in PyTorch."""

    _axes = 2


class _GlobalMaxPool(_Spatial):
    def forward(self, x: Tensor) -> Tensor:
        x, axes = self._checked(x), tuple(range(1, 1 + self._axes))
        return (
            sequences.max_steps(x)
            if _along_time(x, self._axes)
            else Max(axes, True)(x).squeeze(axes)
        )


class _GlobalAveragePool(_Spatial):
    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        return (
            sequences.mean_steps(x)
            if _along_time(x, self._axes)
            else x.mean(range(1, 1 + self._axes))
        )


class GlobalMaxPool1d(_GlobalMaxPool):
    """Each channel's maximum over the length, or over time."""

    _axes = 1


class GlobalMaxPool2d(_GlobalMaxPool):
    """Each channel's maximum over the image."""

    _axes = 2


class GlobalAveragePool1d(_GlobalAveragePool):
    """Each channel's mean over the length, or over time."""

    _axes = 1


class GlobalAveragePool2d(_GlobalAveragePool):
    """Each channel's mean over the image."""

    _axes = 2


class _ZeroPad(_Spatial):
    def __init__(self, padding: Any, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._margins = _margins(padding, self._axes)

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        if _along_time(x, self._axes):
            return _Window((1,), (1,), (1,), self._margins).over(x)[:, 0]
        return _padded(x, self._margins)


class ZeroPad1d(_ZeroPad):
    """Zeros at both ends: a number of them, or (before, after). An empty sequence stays empty."""

    _axes = 1


class ZeroPad2d(_ZeroPad):
    """A border of zeros: a number, (vertical, horizontal) or pairs of (before, after)."""

    _axes = 2


class _Upsample(_Spatial):
    def __init__(self, factor: Any, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._factors = _each_axis(factor, self._axes, "The factor")

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        if _along_time(x, self._axes):
            longer = sequences.layout_of(x).resized(self._factors[0], 0, 1)
            return sequences.take_steps(x, leaves.Times(longer)() // self._factors[0])
        rows, *extents, channels = x.shape
        spaced = x.reshape(rows, *(n for extent in extents for n in (extent, 1)), channels)
        pairs = list(zip(extents, self._factors, strict=True))
        copies = shapes.broadcast_to(spaced, (rows, *(n for pair in pairs for n in pair), channels))
        return copies.reshape(rows, *(extent * factor for extent, factor in pairs), channels)


class Upsample1d(_Upsample):
    """Each position, or each step, `factor` times over."""

    _axes = 1


class Upsample2d(_Upsample):
    """Each pixel as a block of `factor` pixels each way."""

    _axes = 2
