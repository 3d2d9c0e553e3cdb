"""Convolution layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dunnock.graph.types import positive
from dunnock.nn import init as initialisers
from dunnock.nn.spatial import Spatial, _Window, each_axis, margins_of
from dunnock.ops.convolution import convolve, convolve_transposed, inputs_per_group
from dunnock.ops.tensor import Tensor


class _Filters(Spatial):
    """The weight and bias of a convolution, transposed or not."""

    def __init__(self, filters: int, groups: int, bias: bool, init: Any, name: str | None) -> None:
        super().__init__(name=name)
        self.filters = positive(filters, "The number of filters")
        self.groups = positive(groups, "The number of groups")
        self.bias, self.init = bias, init

    def _apply(self, operation: Callable[..., Tensor], x: Tensor, window: _Window) -> Tensor:
        x = self._checked(x)
        inputs = inputs_per_group(x.shape[-1], self.filters, self.groups)
        weight = self.weight("weight", (*window.sizes, inputs, self.filters), self.init)
        y = operation(x, weight, window.on(x), self.groups)
        return y + self.weight("bias", self.filters) if self.bias else y


class _Convolution(_Filters):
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
        super().__init__(filters, groups, bias, init, name)
        self._window = _Window.of(self._axes, kernel, stride, dilation, padding)

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(convolve, x, self._window)


class Conv1d(_Convolution):
    """A convolution whose weight is (kernel, inputs / groups, filters).

    `padding` is "valid", "same", "causal", a number, or (before, after). On sequences it never
    reaches from one into another, and their lengths change as an axis would. One with no
    padding at the end can be streamed.
    """

    _axes = 1


class Conv2d(_Convolution):
    """A convolution whose weight is (height, width, inputs / groups, filters).

    `padding` is "valid", "same", a number, (vertical, horizontal) or pairs of (before, after).
    "same" adds the kernel's reach, with any odd one at the end, whatever the stride.
    """

    _axes = 2


class _ConvTranspose(_Filters):
    def __init__(
        self,
        filters: int,
        kernel: Any,
        *,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        init: Any = initialisers.glorot,
        name: str | None = None,
    ) -> None:
        super().__init__(filters, groups, bias, init, name)
        self.kernel = each_axis(kernel, self._axes, "The kernel's size")
        self.stride = each_axis(stride, self._axes, "The stride")
        extras, others = zip(*margins_of(output_padding, self._axes), strict=True)
        if extras != others:
            raise ValueError(f"output_padding is one number for each axis, not {output_padding}.")
        if any(extra >= step for extra, step in zip(extras, self.stride, strict=True)):
            raise ValueError(f"output_padding must be below the stride, not {output_padding}.")
        pairs = zip(margins_of(padding, self._axes), extras, strict=True)
        self._margins = [(before, after - extra) for (before, after), extra in pairs]

    def forward(self, x: Tensor) -> Tensor:
        window = _Window(self.kernel, self.stride, (1,) * self._axes, self._margins)
        return self._apply(convolve_transposed, x, window)


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution whose weight is (kernel, inputs / groups, filters).

    A length `n` becomes `(n - 1) * stride + kernel - 2 * padding + output_padding`, as in PyTorch.
    """

    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution whose weight is (height, width, inputs / groups, filters).

    Its sizes are those of `ConvTranspose1d`, along each axis.
    """

    _axes = 2
