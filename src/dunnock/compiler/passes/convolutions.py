"""The gradient of a convolution's input, computed as another convolution."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from dunnock.graph.node import Graph, Node
from dunnock.ops import shapes
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.match import Convolution
from dunnock.ops.products import Contract
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Fold

# Computes a convolution of an image with a kernel, or gives `None` to decline.
Convolve = Callable[[Convolution, Tensor, Tensor], Tensor | None]


def crops_of(graph: Graph, node: Node, fold: Fold) -> dict[int, shapes.Slice]:
    """The chain of slices that is a fold's only user, by axis. They are padding's gradient."""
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
