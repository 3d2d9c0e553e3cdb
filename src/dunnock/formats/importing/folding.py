"""Constant folding: what a tensor is known to hold at import, including shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from dunnock.formats.importing import symbolic
from dunnock.formats.importing.extents import product
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, Placeholder, ancestors
from dunnock.graph.types import FLOATS, Array, Samples, ShapeError, Steps
from dunnock.ops.control import Key
from dunnock.ops.leaves import Constant, Count
from dunnock.ops.primitive import View
from dunnock.ops.tensor import Tensor

FOLDED_SIZE = 256  # Ops on constants of up to this many elements are folded.
_MAXIMUM_WORK = 2**22  # Elements computed, over all the nodes that one folded value needs.
_WORK_OF_A_NODE = 2**10
# A cache of evaluated shape arithmetic, for each minimum sequence length that was assumed.
Formulas = defaultdict[int, dict[Node, Array]]


class UnknownExtentError(ValueError):
    """A size that matches no layout so far. A later node may make the layout that it matches."""


class DataDependentError(ShapeError):
    """A shape, an axis or a branch that is known only once some values have been computed."""


def _foldable(tensor: Tensor, *, of_shapes: bool, known: Collection[Node] = ()) -> bool:
    """Whether it is cheap to compute from constants, and if `of_shapes` from dynamic sizes."""
    seen, waiting, work = {tensor.node}, [tensor.node], 0
    while waiting:
        node = waiting.pop()
        work += _WORK_OF_A_NODE + (0 if _is_stored(node) else node.type.row_size)
        varies = node.rows or isinstance(node.op, Count)
        if work > _MAXIMUM_WORK or isinstance(node.op, Placeholder | Key):
            return False
        steps = isinstance(getattr(node.op, "rows", node.rows), Steps)
        if steps or (varies and not of_shapes):
            return False
        waiting += [x for x in set(node.inputs) - seen if x not in known]
        seen.update(node.inputs)
    return True


def _is_stored(node: Node) -> bool:
    """Whether it is a constant, or a view of one that is no larger."""
    while isinstance(node.op, View) and node.type.row_size <= node.inputs[0].type.row_size:
        node = node.inputs[0]
    return isinstance(node.op, Constant)


def constant_value(tensor: Tensor) -> Array | None:
    """The contents of a tensor that is made of constants, unless they are too costly to compute."""
    if isinstance(tensor.node.op, Constant):
        return tensor.node.op.array
    if not _foldable(tensor, of_shapes=False):
        return None
    return evaluate(Graph((), (tensor.node,)), Batch(0), ())[0]


def along_steps(tensor: Tensor) -> Array | None:
    """A tensor's values along one long sequence, if it depends only on positions and lengths."""
    nodes = ancestors([tensor.node])
    if any(
        isinstance(node.op, Placeholder | Key) or node.type.row_size > FOLDED_SIZE for node in nodes
    ):
        return None
    layouts = [getattr(node.op, "layout", None) for node in nodes]
    lengths = {str(each.source): np.array([2**14]) for each in layouts if each}
    return evaluate(Graph((), (tensor.node,)), Batch(1, lengths), ())[0]


def is_known(tensor: Tensor) -> bool:
    """Whether it depends only on constants, the batch size and the lengths."""
    return _foldable(tensor, of_shapes=True)


def depends_on_floats(tensor: Tensor) -> bool:
    """Whether it is computed from a float input or weight. One is usually only a few nodes back."""
    level, seen = {tensor.node}, set[Node]()
    while level:
        if any(isinstance(node.op, Placeholder) and node.dtype in FLOATS for node in level):
            return True
        seen |= level
        level = {x for node in level for x in node.inputs} - seen
    return False


def extents(
    tensor: Tensor, layouts: Collection[Steps], shortest: int, formulas: Formulas
) -> list[Any]:
    """The entries of a shape: each a number, the samples, a layout's length, or a product."""
    if isinstance(tensor.node.op, Constant):
        return tensor.node.op.array.ravel().tolist()
    if not _foldable(tensor, of_shapes=True, known=formulas[shortest]):
        raise DataDependentError("It must be known at import, but is computed at run time.")
    array = symbolic.evaluate(tensor.node, shortest, formulas[shortest])
    entries: list[Any] = array.ravel().tolist()
    if array.dtype != object:
        return entries
    found = [_as_extent(symbolic.number(n), layouts, tensor.is_float) for n in entries]
    for layout in layouts:
        # A formula for a layout's length needn't hold where the input is shorter than a window.
        if None in found and (fits := layout.shortest_source()) > shortest:
            entries = symbolic.evaluate(tensor.node, fits, formulas[fits]).ravel().tolist()
            length = symbolic.length(layout, fits)
            pairs = zip(found, entries, strict=True)
            found = [layout if old is None and n == length else old for old, n in pairs]
    if None in found:
        raise UnknownExtentError("It varies with the batch or time extent, but is not one of them.")
    return found


def _as_extent(size: symbolic.Polynomial, layouts: Collection[Steps], is_float: bool) -> Any:
    if size.low == size.high:
        return float(size.low) if is_float else int(size.low)
    lengths = {layout: symbolic.length(layout, 1) for layout in layouts}
    for layout, length in [(1, symbolic.number(1)), *lengths.items()]:
        if count := _multiple(size, symbolic.BATCH_SIZE * length):
            return product((count, Samples(), layout))
    counts = {layout: n for layout, length in lengths.items() if (n := _multiple(size, length))}
    if not counts:
        return None
    layout = min(counts, key=lambda each: counts[each] > 1)
    return layout.resized(counts[layout], 0, 1) if counts[layout] < 2**10 else None


def _multiple(size: symbolic.Polynomial, unit: symbolic.Polynomial) -> int | None:
    ratio = size.ratio(unit)
    return int(ratio) if ratio and ratio > 0 and ratio.denominator == 1 else None
