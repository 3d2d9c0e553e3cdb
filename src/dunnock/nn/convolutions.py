"""Convolution layers."""

from __future__ import annotations

from typing import Any

from dunnock.graph.types import positive, require
from dunnock.nn import init as initialisers
from dunnock.nn.spatial import Spatial, _Window, each_axis, margins_of
from dunnock.ops.images import transposed_convolution
from dunnock.ops.products import einsum
from dunnock.ops.tensor import Tensor


class _Convolution(Spatial):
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
        inputs = _inputs_per_group(x, self.filters, groups)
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


class _ConvTranspose(Spatial):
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
        super().__init__(name=name)
        self.filters = positive(filters, "The number of filters")
        self.groups = positive(groups, "The number of groups")
        self.bias, self.init = bias, init
        self.kernel = each_axis(kernel, self._axes, "The kernel's size")
        self.stride = each_axis(stride, self._axes, "The stride")
        extras = [extra for extra, _ in margins_of(output_padding, self._axes)]
        if any(extra >= step for extra, step in zip(extras, self.stride, strict=True)):
            raise ValueError(f"output_padding must be below the stride, not {output_padding}.")
        pairs = zip(margins_of(padding, self._axes), extras, strict=True)
        self._margins = [(before, after - extra) for (before, after), extra in pairs]

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        shape = (*self.kernel, _inputs_per_group(x, self.filters, self.groups), self.filters)
        weight = self.weight("weight", shape, self.init)
        y = transposed_convolution(x, weight, self.stride, self._margins, groups=self.groups)
        return y + self.weight("bias", self.filters) if self.bias else y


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


def _inputs_per_group(x: Tensor, filters: int, groups: int) -> int:
    require(
        x.shape[-1] % groups == filters % groups == 0,
        f"{x.shape[-1]} channels and {filters} filters don't divide into {groups} groups.",
    )
    return x.shape[-1] // groups
