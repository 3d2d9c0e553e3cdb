"""The copies that a graph needs once its values live in memory."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from itertools import accumulate

from dunnock.compiler.buffers import StridedView
from dunnock.compiler.passes.lowered import PutRows, Repeat, TakeRows, TakeTaps, copy
from dunnock.compiler.policy import Policy
from dunnock.graph.node import Graph, Node, ancestors
from dunnock.graph.rewrite import rebuild
from dunnock.ops.elementwise import Pointwise
from dunnock.ops.indexing import Take
from dunnock.ops.primitive import View
from dunnock.ops.shapes import Concatenate, Reshape
from dunnock.ops.updates import SetRows


def add_copies(graph: Graph, inputs: Mapping[Node, StridedView], policy: Policy) -> Graph:
    """Make every node addressable, and give every destination a node to write it.

    An output, or a piece of a concatenation, is computed straight into its place where it can be.
    A reshape that strides can't express reads a copy. An update is a copy onto its variable.
    """
    placed: set[Node] = set()
    views = dict(inputs)
    overwritten = _read_while_overwritten(graph)

    def placeable(node: Node) -> Node:
        if node in placed or not node.inputs or isinstance(node.op, View) or node.is_partial:
            node = copy(node)
        placed.add(node)
        return node

    def view(node: Node) -> StridedView:
        return views.get(node) or StridedView.whole(policy.scratch(node.type))

    def build(node: Node, operands: list[Node]) -> Node:
        if node in overwritten or isinstance(node.op, TakeTaps):  # It needs a contiguous table.
            operands[0] = copy(operands[0])
        if isinstance(node.op, Concatenate):
            operands = [
                placeable(copy(new) if _is_reshaped(graph, old) or _is_repeated(old) else new)
                for old, new in zip(node.inputs, operands, strict=True)
            ]
        if not isinstance(node.op, View):
            return node.with_inputs(operands)
        [base] = operands
        if not view(base).viewed(node.op, base.shape):
            base = copy(base)
        viewed = node.with_inputs([base])
        views[viewed] = view(base).viewed(node.op, base.shape) or view(viewed)
        return viewed

    new = rebuild(graph, build)
    updates = tuple((leaf, _commit(value)) for leaf, value in new.updates)
    return Graph(new.inputs, tuple(map(placeable, new.outputs)), updates)


def _commit(value: Node) -> Node:
    """The node that writes an update. Rows and ids are copied, as they may alias variables."""
    if not isinstance(value.op, SetRows):
        return copy(value)
    rows, ids, table = value.inputs
    return value.with_inputs([copy(rows), copy(ids), table])


def _is_reshaped(graph: Graph, node: Node) -> bool:
    """Whether a reshape relies on the node's elements lying side by side."""
    users = (user for user in graph.users[node] if isinstance(user.op, View))
    return any(_joins_axes(user) or _is_reshaped(graph, user) for user in users)


def _is_repeated(node: Node) -> bool:
    """Whether a loop's body writes it. That body may reshape it too."""
    return any(isinstance(operand.op, Repeat) for operand in node.inputs)


def _joins_axes(view: Node) -> bool:
    """Whether it is a reshape that merges axes, as opposed to only splitting them."""
    new, old = ({1, *accumulate(x.type.row_shape, operator.mul)} for x in (view, view.inputs[0]))
    return isinstance(view.op, Reshape) and not old <= new


def _read_while_overwritten(graph: Graph) -> set[Node]:
    """The views and lookups through which the last kernels could see a variable half updated."""
    variables = {leaf for leaf, _ in graph.updates}
    last = [value for _, value in graph.updates]
    last += [node.inputs[0] for node in graph.outputs if isinstance(node.op, PutRows)]
    stored = {n for n in graph.nodes if not isinstance(n.op, Pointwise | View | Take | TakeRows)}
    return {
        node
        for node in ancestors(last, stop=stored)
        if isinstance(node.op, View | Take | TakeRows) and node.inputs[0] in variables
    }
