"""What convolution, pooling and resizing share. Images are (height, width, channels).

A 1-d layer slides along time on sequences, and along axis 1 of (length, channels) otherwise.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from dunnock.graph.types import FLOATS, Steps, positive, require
from dunnock.nn.layer import Layer
from dunnock.ops import arithmetic
from dunnock.ops.convolution import Margins, Window
from dunnock.ops.tensor import Tensor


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


class _Window(Window):
    """A window from a layer's arguments. Pickles name this class."""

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

    def on(self, x: Tensor) -> Window:
        """This window, sliding along time if `x` is sequences."""
        return replace(self, time=0) if along_time(x, len(self.sizes)) else self


def along_time(x: Tensor, axes: int) -> bool:
    return axes == 1 and isinstance(x.rows, Steps)


class Spatial(Layer):
    _axes: ClassVar[int]

    def _checked(self, x: Tensor) -> Tensor:
        shape = "(height, width, channels)"
        if self._axes == 1:
            shape = "(length, channels), or steps of (channels,)"
        require(
            x.ndim == (2 if along_time(x, self._axes) else self._axes + 2),
            f"{type(self).__name__} takes samples of shape {shape}, but got {x.shape}.",
        )
        return arithmetic.promote(x, accepts=FLOATS)[0]
