"""What convolution, pooling and resizing share. Images are (height, width, channels).

A 1-d layer slides along time on sequences, and along axis 1 of (length, channels) otherwise.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from dunnock.graph.types import FLOATS, Steps, positive, require
from dunnock.nn.layer import Layer
from dunnock.ops import arithmetic, leaves, sequences, shapes
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Windows

Margins = tuple[tuple[int, int], ...]


def each_axis(value: Any, axes: int, what: str) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * axes
    if len(values) != axes:
        raise ValueError(f"{what} is one number or {axes} of them, not {value!r}.")
    return tuple(positive(each, what) for each in values)


def margins_of(padding: Any, axes: int, names: Iterable[str] = ()) -> Margins:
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
        sizes = each_axis(size, axes, "A window's size")
        dilations = each_axis(dilation, axes, "The dilation")
        reaches = [(n - 1) * gap for n, gap in zip(sizes, dilations, strict=True)]
        named = {
            "valid": 0,
            "same": [(reach // 2, reach - reach // 2) for reach in reaches],
            "causal": [(reach, 0) for reach in reaches],
        }
        padding = named.get(padding, padding) if isinstance(padding, str) else padding
        strides = each_axis(stride, axes, "The stride")
        return cls(sizes, strides, dilations, margins_of(padding, axes, named))

    def over(self, x: Tensor, fill: float = 0.0) -> Tensor:
        """(rows, *extents, ...) -> (rows, *places, *sizes, ...); along time, (steps, size, ...)."""
        if not along_time(x, len(self.sizes)):
            padded = with_margins(x, self.margins, fill)
            return Windows(1, self.sizes, self.strides, self.dilations)(padded)
        geometry = *self.sizes, *self.strides, *self.dilations, *self.margins[0]
        slide = sequences.StepWindows(sequences.layout_of(x), *geometry)
        if not fill or self.margins == ((0, 0),):
            return slide(x)
        real = slide(leaves.ones((x.shape[0], *(1,) * (x.ndim - 1)), x.dtype)) > 0
        return arithmetic.where(real, slide(x), fill)


def along_time(x: Tensor, axes: int) -> bool:
    return axes == 1 and isinstance(x.rows, Steps)


def with_margins(x: Tensor, margins: Margins, fill: float = 0.0) -> Tensor:
    return shapes.pad(x, [(0, 0), *margins, *[(0, 0)] * (x.ndim - 1 - len(margins))], value=fill)


class Spatial(Layer):
    _axes: ClassVar[int]

    def _checked(self, x: Tensor) -> Tensor:
        names = ["(height, width, channels)", "(length, channels), or steps of (channels,)"]
        require(
            x.ndim == (2 if along_time(x, self._axes) else self._axes + 2),
            f"{type(self).__name__} takes samples of shape {names[self._axes == 1]}, "
            f"but got {x.shape}.",
        )
        return arithmetic.promote(x, accepts=FLOATS)[0]
