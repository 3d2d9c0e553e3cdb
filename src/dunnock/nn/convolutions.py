"""Convolution layers."""

from __future__ import annotations

from typing import Any

from dunnock.graph.types import positive, require
from dunnock.nn import init as initialisers
from dunnock.nn.spatial import Spatial, _Window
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
