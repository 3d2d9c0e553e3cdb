"""What a tensor holds at import: constants, and arithmetic on shapes.

Shape arithmetic is ordinary tensor code on the numbers of rows. To learn what it means, it is run
for a few batch sizes and lengths: each entry is then the same every time, or follows one extent.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dunnock.formats.importing.extents import product
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, Placeholder, ancestors
from dunnock.graph.types import FLOATS, Array, Samples, Steps, require
from dunnock.ops.control import Key
from dunnock.ops.leaves import Constant, Count, Lengths
from dunnock.ops.primitive import View
from dunnock.ops.tensor import Tensor

FOLDED_SIZE = 256  # An op on constants of up to this many elements is done at import.
_MAXIMUM_WORK = 2**22  # Elements, in all the steps that lead to one value.
_WORK_OF_A_NODE = 2**10


class UnknownExtentError(ValueError):
    """A size that may be the length of some sequence that has not been made yet."""


def _foldable(tensor: Tensor, *, of_shapes: bool) -> bool:
    """Whether a little work on constants, and on the sizes of the batch if allowed, gives it."""
    seen, waiting, work = {tensor.node}, [tensor.node], 0
    while waiting:
        node = waiting.pop()
        work += node.type.row_size * (not _is_stored(node)) + _WORK_OF_A_NODE
        varies = node.rows or isinstance(node.op, Count)
        if work > _MAXIMUM_WORK or isinstance(node.op, Placeholder | Key):
            return False
        steps = isinstance(getattr(node.op, "rows", node.rows), Steps)
        if steps or (varies and not of_shapes):
            return False
        waiting += set(node.inputs) - seen
        seen.update(node.inputs)
    return True


def _is_stored(node: Node) -> bool:
    """Whether it is a constant, or a view of one that is no larger."""
    while isinstance(node.op, View) and node.type.row_size <= node.inputs[0].type.row_size:
        node = node.inputs[0]
    return isinstance(node.op, Constant)


def constant_value(tensor: Tensor) -> Array | None:
    """The contents of a tensor that is made of constants, unless they take much work."""
    if isinstance(tensor.node.op, Constant):
        return tensor.node.op.array
    if not _foldable(tensor, of_shapes=False):
        return None
    return evaluate(Graph((), (tensor.node,)), Batch(0), ())[0]


def for_samples(tensor: Tensor, count: int) -> Array | None:
    """The contents of a tensor that follows from the number of samples alone."""
    if not _foldable(tensor, of_shapes=True) or _reads_lengths(tensor):
        return None
    return evaluate(Graph((), (tensor.node,)), Batch(count), ())[0]


def along_steps(tensor: Tensor) -> Array | None:
    """The steps of one long sequence, for a tensor that follows from positions and lengths."""
    nodes = ancestors([tensor.node])
    if any(
        isinstance(node.op, Placeholder | Key) or node.type.row_size > FOLDED_SIZE for node in nodes
    ):
        return None
    layouts = [getattr(node.op, "layout", None) for node in nodes]
    lengths = {str(each.source): np.array([2**14]) for each in layouts if each}
    return evaluate(Graph((), (tensor.node,)), Batch(1, lengths), ())[0]


def _reads_lengths(tensor: Tensor) -> bool:
    return any(isinstance(node.op, Lengths) for node in ancestors([tensor.node]))


def is_known(tensor: Tensor) -> bool:
    """Whether it follows from constants and the sizes of the batch."""
    return _foldable(tensor, of_shapes=True)


def sources(tensor: Tensor) -> set[Node]:
    """The inputs and weights that it is computed from."""
    return {node for node in ancestors([tensor.node]) if isinstance(node.op, Placeholder)}


def depends_on_floats(tensor: Tensor) -> bool:
    return any(node.dtype in FLOATS for node in sources(tensor))


def extents(tensor: Tensor, layouts: Iterable[Steps], shortest: int) -> list[Any]:
    """The entries of a shape: each a number, the samples, a layout's length, or a product."""
    if (array := constant_value(tensor)) is not None:
        return array.ravel().tolist()
    require(is_known(tensor), "It must be known at import, but is computed at run time.")
    layouts = list(layouts)
    probes = [
        Batch(samples, {str(layout.source): np.full(samples, length) for layout in layouts})
        for samples, length in ((1, shortest), (2, shortest + 1008), (7, shortest + 1_000_002))
    ]
    for probe in probes[1:]:  # Inputs that aren't tied together must be told apart.
        for number, lengths in enumerate(probe.sources.values()):
            lengths += 97 * number
    results = [evaluate(Graph((), (tensor.node,)), probe, ())[0] for probe in probes]
    columns = zip(*((r[0] if tensor.rows else r).ravel().tolist() for r in results), strict=True)
    return [_recognised(column, probes, layouts) for column in columns]


def _recognised(column: Sequence[Any], probes: Sequence[Batch], layouts: Sequence[Steps]) -> Any:
    if len(set(column)) == 1:
        return column[0]
    for layout in (None, *layouts):
        sizes = [p.samples * (int(p.lengths(layout)[0]) if layout else 1) for p in probes]
        count = int(column[-1]) // max(sizes[-1], 1)
        if count > 0 and list(column) == [count * size for size in sizes]:
            return product((count, Samples(), layout or 1))
    multiples = [
        layout.resized(factor, 0, 1)
        for layout in layouts
        if 1 < (factor := int(column[-1]) // max(int(probes[-1].lengths(layout)[0]), 1)) < 2**10
    ]
    for layout in (*layouts, *multiples):
        lengths = [probe.lengths(layout)[0] for probe in probes]
        # A sequence that is too short for a window is empty for us, and an error in ONNX.
        if lengths[-1] and all(n in (0, entry) for n, entry in zip(lengths, column, strict=True)):
            return layout
    raise UnknownExtentError("It varies with the batch or time extent, but is not one of them.")
