"""Chooses how to compute each convolution, and each of its gradients.

A convolution is a contraction of windows with a kernel, whatever layer or file it came from.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from dunnock.compiler.passes.prologue import steady_nodes
from dunnock.compiler.passes.winograd import Winograd
from dunnock.compiler.target import Target
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import rebuild
from dunnock.graph.types import ITEM_BYTES
from dunnock.ops import shapes
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.products import Contract
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Fold, Sliding, Windows

# What a vector of the kernel costs for each sample, in multiply-adds: from main memory, and nearer.
_FAR_COST, _NEAR_COST = 14, 2


def plan_convolutions(graph: Graph, target: Target) -> Graph:
    """Use Winograd's transform where it pays, and gather a depthwise gradient.

    A forward pass that will be differentiated stays direct. The transform leaves rounding errors
    where a result is exactly zero or two are equal, and those would steer a ReLU or a maximum.
    It saves more than bfloat16 does, and would magnify that rounding, so its products are float32.
    """
    if not any(isinstance(node.op, Windows) for node in graph.nodes):
        return graph
    steady = steady_nodes(graph)

    def build(old: Node, operands: list[Node]) -> Node:
        node, better = old.with_inputs(operands), None
        if isinstance(old.op, Fold):
            better = _image_gradient(old.op, operands[0], _crops(graph, old, old.op), target)
        elif isinstance(op := old.op, Contract) and isinstance(window := operands[0].op, Windows):
            image, other = Tensor(operands[0].inputs[0]), Tensor(operands[1])
            extents = op.extents(*operands)
            forward = _Convolution(window, op.left, op.right, op.result, extents)
            if not forward.is_valid:
                backward = _Convolution(window, op.left, op.result, op.right, extents)
                better = _kernel_gradient(backward, image, other, target)
            elif old.inputs[1] in steady and all(len(graph.users[x]) == 1 for x in old.inputs):
                better = _inference(forward, image, other, target)  # No gradient reads either.
        return node if better is None else better.node

    return rebuild(graph, build)


@dataclass(frozen=True)
class _Convolution:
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

    def winograd(self, target: Target, dtype: str, *, for_one_sample: bool) -> Winograd | None:
        dense = len(self.channels) == len(self.filters) == 1 and self.channels != self.filters
        if not self.is_valid or not dense or len(self.taps) > 3 or self.window.axis > 8:
            return None
        channels, filters = self.extents[self.channels], self.extents[self.filters]
        size = channels * filters * 4 ** len(self.taps) * ITEM_BYTES[dtype]
        cost = _FAR_COST if for_one_sample and size > target.cache_bytes else _NEAR_COST
        places = [self.extents[c] for c in self.pixels[self.window.axis :]]
        return Winograd.quickest(self.window, places, channels, filters, target.lanes(dtype), cost)


def _ordered(x: Tensor, letters: str, wanted: str) -> Tensor:
    return shapes.transpose(x, [letters.index(c) for c in wanted])


def _inference(found: _Convolution, image: Tensor, kernel: Tensor, target: Target) -> Tensor | None:
    if not (winograd := found.winograd(target, image.dtype, for_one_sample=True)):
        return None
    return winograd.convolve(image, _ordered(kernel, found.kernel, found.plain_kernel))


def _kernel_gradient(found: _Convolution, x: Tensor, dy: Tensor, target: Target) -> Tensor | None:
    if not (winograd := found.winograd(target, x.dtype, for_one_sample=False)):
        return None
    return _ordered(winograd.kernel_gradient(x, dy), found.plain_kernel, found.kernel)


def _crops(graph: Graph, node: Node, fold: Fold) -> dict[int, shapes.Slice]:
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


def _image_gradient(
    fold: Fold, product: Node, crops: dict[int, shapes.Slice], target: Target
) -> Tensor | None:
    """fold(contract(dy, w)) -> contract(windows(pad(dy)), flip(w)), for a stride of 1"""
    op = product.op
    if op == Elementwise("add"):  # Second derivatives fold a sum of two.
        first, second = (_image_gradient(fold, each, crops, target) for each in product.inputs)
        return None if first is None or second is None else first + second
    if not isinstance(op, Contract) or set(fold.strides) != {1}:
        return None
    found = _Convolution(fold, op.result, op.right, op.left, op.extents(*product.inputs))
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
    if winograd := back.winograd(target, dy.dtype, for_one_sample=False):
        dx = winograd.convolve(dy, _ordered(kernel, back.kernel, back.plain_kernel))
    elif back.is_depthwise:
        slide = Windows(fold.axis, fold.sizes, fold.strides, fold.dilations)
        dx = Contract(windows, back.kernel, result)(slide(dy), kernel)
    else:
        return None
    for axis, crop in reversed(crops.items()):  # The slices will cancel these.
        dx = shapes.pad_axis(dx, axis, crop.start, fold.shape[axis] - crop.stop)
    return dx
