"""Recognises convolutions, and computes the gradient of one's input as another.

A convolution is a contraction of windows with a kernel, whatever layer or file it came from.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dunnock.graph.node import Graph, Node
from dunnock.ops import shapes
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.products import Contract
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Fold, Sliding, Windows


@dataclass(frozen=True)
class Convolution:
    """The letters of `windows, kernel -> result`, and their extents."""

    window: Sliding
    windows: str
    kernel: str
    result: str
    extents: dict[str, Any]

    @property
    def pixels(self) -> str:
        """The leading axes, and then the window's places."""
        return self.windows[: self.window.axis + len(self.window.sizes)]

    @property
    def taps(self) -> str:
        return self.windows[len(self.pixels) :][: len(self.window.sizes)]

    @property
    def channels(self) -> str:
        return self.windows.removeprefix(self.pixels + self.taps)

    @property
    def filters(self) -> str:
        return self.result.removeprefix(self.pixels)

    @property
    def is_valid(self) -> bool:
        expected = {*self.taps, *self.channels, *self.filters}
        slides = self.result.startswith(self.pixels) and set(self.taps).isdisjoint(self.result)
        return slides and set(self.kernel) == expected and 0 not in self.extents.values()

    @property
    def is_depthwise(self) -> bool:
        return all(self.extents[c] == 1 for c in set(self.channels) ^ set(self.filters))

    @property
    def plain_kernel(self) -> str:
        return self.taps + self.channels + self.filters

    def directly(self, image: Tensor, kernel: Tensor, kind: type[Contract] = Contract) -> Tensor:
        window = self.window
        windows = Windows(window.axis, window.sizes, window.strides, window.dilations)(image)
        return kind(self.windows, self.kernel, self.result)(windows, kernel)


# Computes a convolution of an image with a kernel, or gives `None` to decline.
Convolve = Callable[[Convolution, Tensor, Tensor], Tensor | None]


def crops_of(graph: Graph, node: Node, fold: Fold) -> dict[int, shapes.Slice]:
    """The slices that are all that is read of a fold, in order: the gradient of its padding."""
    crops: dict[int, shapes.Slice] = {}
    while len(graph.users[node]) == 1 and node not in graph.roots:
        [node] = graph.users[node]
        op = node.op
        if not isinstance(op, shapes.Slice) or op.axis in crops or op.start == op.stop:
            break
        if not 0 <= op.axis - fold.axis < len(fold.sizes):
            break
        crops[op.axis] = op
    return crops


def image_gradient(
    fold: Fold, product: Node, crops: dict[int, shapes.Slice], convolve: Convolve
) -> Tensor | None:
    """fold(contract(dy, w)) -> contract(windows(pad(dy)), flip(w)), for a stride of 1"""
    op = product.op
    if op == Elementwise("add"):  # Second derivatives fold a sum of two.
        first, second = (image_gradient(fold, each, crops, convolve) for each in product.inputs)
        return None if first is None or second is None else first + second
    if not isinstance(op, Contract) or set(fold.strides) != {1}:
        return None
    found = Convolution(fold, op.result, op.right, op.left, op.extents(*product.inputs))
    if not found.is_valid:
        return None

    dy, kernel = map(Tensor, product.inputs)
    kernel = shapes.flip(kernel, [found.kernel.index(tap) for tap in found.taps])
    extents = dict(found.extents)
    for axis, (size, _, dilation) in reversed(list(enumerate(fold.axes, fold.axis))):
        crop, reach = (
            crops.get(axis, shapes.Slice(axis, 0, fold.shape[axis])),
            (size - 1) * dilation,
        )
        before, after = max(reach - crop.start, 0), max(crop.stop - dy.shape[axis], 0)
        wanted = shapes.Slice(axis, crop.start - reach + before, crop.stop + before)
        dy = shapes.pad_axis(dy, axis, before, after)
        dy = dy if wanted.stop - wanted.start == dy.shape[axis] else wanted(dy)
        extents[found.windows[axis]] = crop.stop - crop.start

    windows, result = found.pixels + found.taps + found.filters, found.pixels + found.channels
    back = dataclasses.replace(found, windows=windows, result=result, extents=extents)
    if (dx := convolve(back, dy, kernel)) is None:
        return None
    for axis, crop in reversed(crops.items()):  # The slices will cancel these.
        dx = shapes.pad_axis(dx, axis, crop.start, fold.shape[axis] - crop.stop)
    return dx
