"""Rewrites col2im (`Fold`, the gradient of overlapping windows) from a scatter to a gather.

A parallel scatter-add needs atomics, whose order varies from run to run. Instead, each output
position reads and sums the elements that would have been added to it.
"""

from __future__ import annotations

import dataclasses
import math
import string

import numpy as np

from dunnock.compiler.passes.addressing import rows_at
from dunnock.compiler.passes.convolutions import crops_of, image_gradient
from dunnock.compiler.passes.lowered import TakeRows, TakeTaps
from dunnock.compiler.passes.simplify import adds_matmuls
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import rebuild
from dunnock.ops import leaves, shapes
from dunnock.ops.arithmetic import where
from dunnock.ops.indexing import take_known
from dunnock.ops.match import Convolution
from dunnock.ops.products import Contract
from dunnock.ops.sequences import FoldSteps
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Fold, Windows


def gather_folds(graph: Graph) -> Graph:
    """Replace each fold whose windows overlap.

    Before: fold(contract(dy, w))                   fold(x)
    After:  contract(windows(pad(dy)), flip(w))     sum(take(x, the elements for each place))
    """

    def gathered(old: Node, windows: Node) -> Tensor:
        if not isinstance(windows.op, Contract) and adds_matmuls(windows):
            first, second = (gathered(old, each) for each in windows.inputs)
            return first + second
        if isinstance(op := old.op, FoldSteps):
            found = _sequence_gradient(op, windows)
            return _gather_steps(op, windows) if found is None else found
        assert isinstance(op, Fold)
        found = _subpixel_convolution(op, windows, crops_of(graph, old, op))
        return _gather_by_table(op, Tensor(windows)) if found is None else found

    def build(old: Node, operands: list[Node]) -> Node:
        op = old.op
        overlaps = isinstance(op, Fold) and any((n - 1) * gap >= step for n, step, gap in op.axes)
        if overlaps or isinstance(op, FoldSteps):
            return gathered(old, operands[0]).node
        return old.with_inputs(operands)

    return rebuild(graph, build)


def _gather_by_table(fold: Fold, windows: Tensor) -> Tensor:
    """The general case: gather through a constant table of the sources of each position."""
    axis, count = fold.axis, len(fold.sizes)
    extents = fold.shape[axis : axis + count]
    numbered = np.arange(math.prod(extents)).reshape(extents)
    sources = Windows(0, fold.sizes, fold.strides, fold.dilations).evaluate(Batch(0), numbered)
    order = sources.argsort(axis=None, kind="stable")
    places = sources.ravel()[order]
    ranks = np.arange(len(order)) - places.searchsorted(places)
    ids = np.full((numbered.size, ranks.max() + 1), -1, "int32")
    ids[places, ranks] = order
    flat = windows.reshape(*windows.shape[:axis], len(order), *windows.shape[axis + 2 * count :])
    return take_known(flat, ids.reshape(*extents, -1), axis).sum(axis + count)


def _subpixel_convolution(
    fold: Fold, product: Node, crops: dict[int, shapes.Slice]
) -> Tensor | None:
    """A transposed convolution as a sub-pixel convolution, or `None` if `product` isn't one.

    With a stride of s, every s-th pixel meets the same taps. So each of those phases is a
    convolution with a stride of 1. They run as extra channels of one, and are then interleaved.
    """
    op = product.op
    if not isinstance(op, Contract) or any(step > 1 < gap for _, step, gap in fold.axes):
        return None
    found = Convolution(fold, op.result, op.right, op.left, op.extents(*product.inputs))
    if not found.is_valid:
        return None
    if set(fold.strides) == {1}:
        return image_gradient(fold, product, crops, lambda back, *xs: back.directly(*xs, type(op)))

    dy, kernel = map(Tensor, product.inputs)
    letters, count = found.kernel, len(fold.sizes)
    phases = "".join(c for c in string.ascii_letters if c not in op.result + op.left)[:count]
    sizes = tuple(-(-size // stride) for size, stride, _ in fold.axes)
    for tap, phase, size, stride in zip(found.taps, phases, sizes, fold.strides, strict=True):
        axis = letters.index(tap)
        kernel = shapes.pad_axis(kernel, axis, 0, size * stride - kernel.shape[axis])
        kernel = kernel.reshape(shapes.replaced(kernel.shape, axis, size, stride))
        letters = letters.replace(tap, tap + phase)
    windows = type(op)(op.left, letters, found.pixels + found.taps + phases + found.channels)(
        dy, kernel
    )
    leading, rest = fold.shape[: fold.axis], fold.shape[fold.axis + count :]
    places = windows.shape[fold.axis : fold.axis + count]
    extents = [
        n + (size - 1) * gap for n, size, gap in zip(places, sizes, fold.dilations, strict=True)
    ]
    shape = (*leading, *extents, *fold.strides, *rest)
    unstrided = Fold(fold.axis, sizes, (1,) * count, fold.dilations, shape)

    def interleaved(back: Convolution, image: Tensor, weights: Tensor) -> Tensor:
        pixels = "".join(a + b for a, b in zip(found.pixels[fold.axis :], phases, strict=True))
        result = found.pixels[: fold.axis] + pixels + found.channels
        return dataclasses.replace(back, result=result).directly(image, weights, type(op))

    dx = image_gradient(unstrided, windows.node, {}, interleaved)
    assert dx is not None
    dx = dx.reshape(*leading, *(a * b for a, b in zip(extents, fold.strides, strict=True)), *rest)
    for axis in range(fold.axis, fold.axis + count):
        dx = shapes.pad_axis(dx, axis, 0, max(fold.shape[axis] - dx.shape[axis], 0))
        dx = shapes.Slice(axis, 0, fold.shape[axis])(dx)
    return dx


def _window_rows(fold: FoldSteps, taps: Tensor) -> Tensor:
    """For each step and tap: the row of the window that reads that step at that tap, or -1."""
    distances = leaves.Times(fold.layout)()[:, None] + fold.before - taps * fold.dilation
    exists = (distances % fold.stride == 0) & (taps < fold.size)
    return Tensor(
        rows_at(fold.places, where(exists, distances // fold.stride, -1).astype("int32").node)
    )


def _gather_steps(fold: FoldSteps, windows: Node) -> Tensor:
    taps = leaves.iota(fold.size)
    if fold.dilation == 1:  # Only every `stride`-th tap can meet a given step.
        first = (leaves.Times(fold.layout)()[:, None] + fold.before) % fold.stride
        taps = first + leaves.iota(0, fold.size, fold.stride)
    rows = _window_rows(fold, taps)
    ids = where(rows < 0, -1, rows * fold.size + taps).astype("int32")
    return Tensor(Node(TakeTaps(sparse=True), windows, ids.node)).sum(1)


def _sequence_gradient(fold: FoldSteps, product: Node) -> Tensor | None:
    """fold_steps(contract(dy, w)) -> contract(the rows of dy that each tap pairs a step with, w)"""
    op = product.op
    if not isinstance(op, Contract) or not product.inputs[0].rows or product.inputs[1].rows:
        return None
    row, tap, (dy, kernel) = op.result[0], op.result[1], map(Tensor, product.inputs)
    if tap in op.left:
        return None
    # Declared as windows of one row, the gather fuses into the matmul's loads and isn't stored.
    rows = _window_rows(fold, leaves.iota(fold.size))
    taken = Tensor(Node(TakeRows(sparse=True, window=(1, 1)), dy.node, rows.node))
    one = next(c for c in string.ascii_letters if c not in op.result + op.left)
    gathering = type(op)(row + tap + one + op.left[1:], one + op.right, row + op.result[2:])
    return gathering(taken, kernel[None])
