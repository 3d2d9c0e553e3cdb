"""What a tensor holds at import: constants, and arithmetic on shapes.

Shape arithmetic is ordinary tensor code on the numbers of rows. To learn what it means, it is run
for a few batch sizes and lengths: each entry is then the same every time, or follows one extent.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Placeholder
from dunnock.graph.types import Array, Samples, Steps, require
from dunnock.ops.control import Key
from dunnock.ops.leaves import Count
from dunnock.ops.tensor import Tensor

_MAXIMUM_WORK = 2**22  # Elements, in all the steps that lead to one value.
_WORK_OF_A_NODE = 2**10


def _foldable(tensor: Tensor, *, of_shapes: bool) -> bool:
    """Whether a little work on constants, and on the sizes of the batch if allowed, gives it."""
    seen, waiting, work = {tensor.node}, [tensor.node], 0
    while waiting:
        node = waiting.pop()
        work += node.type.row_size + _WORK_OF_A_NODE
        varies = node.rows or isinstance(node.op, Count)
        if work > _MAXIMUM_WORK or isinstance(node.op, Placeholder | Key):
            return False
        steps = isinstance(getattr(node.op, "rows", node.rows), Steps)
        if steps or (varies and not of_shapes):
            return False
        waiting += set(node.inputs) - seen
        seen.update(node.inputs)
    return True


def constant_value(tensor: Tensor) -> Array | None:
    """The contents of a tensor that is made of constants, unless they take much work."""
    if not _foldable(tensor, of_shapes=False):
        return None
    return evaluate(Graph((), (tensor.node,)), Batch(0), ())[0]


def extents(tensor: Tensor, layouts: Iterable[Steps], shortest: int) -> list[Any]:
    """The entries of a shape: each a number, the samples, or a layout for its length."""
    require(
        _foldable(tensor, of_shapes=True),
        "It must be known at import, but is computed at run time.",
    )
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
    if list(column) == [probe.samples for probe in probes]:
        return Samples()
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
    raise ValueError("It varies with the batch or time extent, but is not one of them.")
