"""Push a loss's mask back to every operand, so that masked NaNs can't reach the gradient.

Zeroing the loss alone isn't enough: its gradient there is `0 * NaN`, and a check still fails on a
placeholder label. So the mask is carried back through the graph, and applied to every operand.
"""

from __future__ import annotations

import itertools

from dunnock.autodiff.modes import reverse
from dunnock.graph.node import Node, ancestors
from dunnock.graph.rewrite import nested_nodes
from dunnock.graph.types import Samples, Steps, Type
from dunnock.network.logits import Probabilities
from dunnock.ops import leaves, reductions, sequences, shapes
from dunnock.ops.arithmetic import where
from dunnock.ops.arranging import diagonal_numbers
from dunnock.ops.control import ByMode, Check
from dunnock.ops.elementwise import Mark, Pointwise
from dunnock.ops.indexing import Take
from dunnock.ops.loop import Iterate
from dunnock.ops.matrices import MatrixOp
from dunnock.ops.primitive import View
from dunnock.ops.products import Contract
from dunnock.ops.scan import Result, Scan
from dunnock.ops.tensor import Tensor

# The elements of a node that a kept value may depend on. It has the node's axes, though perhaps
# with extent 1, and for a scan it has one value for each sample. `None` is all of them.
Needed = Tensor | None


def propagate_mask(values: Tensor, kept: Tensor) -> Tensor:
    """`values` where they are `kept`, computed from zeros and with no checks elsewhere.

    Before: (output - target) ** 2
    After:  where(kept, where(kept, output, 0) - where(kept, target, 0), 0) ** 2
    """
    ends = {n for n in ancestors([values.node]) if _is_end(n)}
    nodes = [node for node in ancestors([values.node], stop=ends) if node not in ends]
    needed: dict[Node, Needed] = {values.node: kept}
    by_operand: dict[Node, list[Needed]] = {}
    for node in reversed(nodes):
        own = needed[node]
        by_operand[node] = [
            None if own is None else _needed_of(node, position, own)
            for position in range(len(node.inputs))
        ]
        for operand, new in zip(node.inputs, by_operand[node], strict=True):
            needed[operand] = _either(needed.get(operand, new), new)

    cut: dict[Node, Node] = {}
    for node in nodes:
        given = zip(node.inputs, by_operand[node], strict=True)
        operands = [_zeroed(Tensor(cut.get(x, x)), mask) for x, mask in given]
        if isinstance(node.op, MatrixOp) and (own := by_operand[node][0]) is not None:
            identity = diagonal_numbers(operands[0]) == 0  # Zeros would have no factors.
            operands[0] = where(own, operands[0], identity)
        if isinstance(node.op, Check) and (own := needed[node]) is not None:
            operands[1] = operands[1] | ~own
        cut[node] = node.with_inputs(x.node for x in operands)
    return Tensor(cut.get(values.node, values.node))


def _is_end(node: Node) -> bool:
    """Other code refers to a marked node, such as a layer's output, so it must not be rebuilt."""
    return isinstance(node.op, Mark | Probabilities) or not node.inputs


def _either(a: Needed, b: Needed) -> Needed:
    if a is None or b is None:
        return None
    return a if a is b else a | b


def _zeroed(x: Tensor, needed: Needed) -> Tensor:
    constant = isinstance(shapes.unbroadcast(x.node).op, leaves.Constant)
    return x if needed is None or constant or not x.is_float else where(needed, x, 0)


def _needed_of(node: Node, position: int, needed: Tensor) -> Needed:
    """What is needed of one operand, given what is `needed` of the node."""
    op, operand = node.op, node.inputs[position]
    if isinstance(op, Pointwise | Check | ByMode | reductions.Reduce):
        return needed
    loop = operand.op if isinstance(op, Result) else op
    if isinstance(loop, Iterate):
        follows = needed.rows and (operand.rows or operand.type.parts) and _is_rowwise(loop)
        return _leading(needed, 1, max(len(operand.shape), 1)) if follows else None
    if isinstance(op, Result | Scan) or (
        Steps in {type(node.rows), type(operand.rows)}
        and (node.rows != operand.rows or getattr(op, "mixes_rows", True))
    ):
        return _by_sample(node, operand, needed)
    if node.rows != operand.rows or getattr(op, "mixes_rows", True):
        return None
    if isinstance(op, shapes.Broadcast):
        added = len(node.shape) - len(operand.shape)
        repeated = [a for a, n in enumerate((1,) * added + operand.shape) if n == 1]
        spread = _any(needed, repeated)
        return spread.reshape(spread.shape[added:])
    by_row = node.rows and needed.type.row_size == 1
    if isinstance(op, View) and not by_row:
        x = leaves.placeholder(Type("float32", operand.shape))
        ones = shapes.broadcast_to(needed, node.shape).astype("float32")
        [uses] = reverse([op(x)], [x], [ones])
        return None if uses is None else uses > 0
    if isinstance(op, shapes.Concatenate) and not by_row:
        cut = shapes.Slice(op.axis, *op.bounds(node.inputs)[position])
        return cut(shapes.broadcast_to(needed, node.shape))
    shared = int(bool(node.rows))
    if isinstance(op, Take):
        shared = len(operand.shape) if position else op.axis
    elif isinstance(op, MatrixOp):
        shared = len(operand.shape) - 2
    elif isinstance(op, Contract):
        alike = map(str.__eq__, op.result, op.right if position else op.left)
        shared = sum(itertools.takewhile(bool, alike))
    return _leading(needed, shared, len(operand.shape)) if shared else None


def _is_rowwise(loop: Iterate) -> bool:
    """Whether each row runs alone. A while_loop doesn't count: from zeros, it might never end."""
    nodes = [*nested_nodes(loop.body.nodes)]
    mixes = any(x.is_partial or getattr(x.op, "mixes_rows", False) for x in nodes)
    return not loop.stops and not mixes and len({x.rows for x in nodes if x.rows}) == 1


def _by_sample(node: Node, operand: Node, needed: Tensor) -> Needed:
    """An op along time needs the whole sequence of each sample that has a needed element."""
    rows = needed.rows
    if not isinstance(rows, Samples | Steps) or not (operand.rows or operand.type.parts):
        return None
    samples = _leading(needed, 1, 1)
    if isinstance(rows, Steps):
        samples = sequences.sum_steps(samples) > 0
    if isinstance(operand.rows, Steps):
        samples = sequences.spread(samples, Tensor(operand))
    elif not isinstance(operand.rows, Samples | None):
        return None
    return _leading(samples, 1, max(len(operand.shape), 1))


def _leading(needed: Tensor, axes: int, ndim: int) -> Tensor:
    """For a tensor with `ndim` axes, of which only the first `axes` match those of `needed`."""
    merged = _any(needed, list(range(axes, needed.ndim)))
    return merged.reshape(*merged.shape[:axes], *(1,) * (ndim - axes))


def _any(needed: Tensor, axes: list[int]) -> Tensor:
    axes = [axis for axis in axes if needed.shape[axis] != 1]
    return reductions.any(needed, axes, keepdims=True) if axes else needed
