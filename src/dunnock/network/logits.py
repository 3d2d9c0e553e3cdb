"""What goes into a network's final softmax or sigmoid, for the losses that take logits."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from dunnock.graph import tree
from dunnock.graph.node import Graph, Node, ancestors
from dunnock.graph.rewrite import rewrite, substitute
from dunnock.graph.types import Type
from dunnock.network.blueprint import Blueprint
from dunnock.ops import leaves
from dunnock.ops.elementwise import Elementwise, Mark
from dunnock.ops.match import softmax_of
from dunnock.ops.primitive import JointlyLinear
from dunnock.ops.shapes import Reshape, Transpose
from dunnock.ops.tensor import Tensor


class Squashing(NamedTuple):
    """The softmax or sigmoid that gives `result` from `logits`."""

    result: Node
    logits: Node
    is_softmax: bool


def squashing_of(y: Node) -> Squashing | None:
    """The softmax or sigmoid that `y` ends in, apart from changes of shape."""
    while isinstance(y.op, Reshape | Transpose | Mark):
        y = y.inputs[0]
    if y.op == Elementwise("sigmoid"):
        return Squashing(y, y.inputs[0], False)
    found = softmax_of(y)
    return found and Squashing(y, found[0], True)


def unsquashed(y: Node) -> Node:
    """`y` without any final softmax or sigmoid."""
    found = squashing_of(y)
    return substitute([y], {found.result: found.logits})[0] if found else y


@dataclass(frozen=True)
class Probabilities(JointlyLinear):
    """Stands for a squashed output while a loss is traced, so that the loss can find its logits.

    Its operands are the output and the logits, in one shape. No compiled graph has one.
    """

    name = "probabilities"
    is_softmax: bool

    def infer(self, output: Type, logits: Type) -> Type:
        return output

    def transpose(self, cotangent: Tensor, position: int, *operands: Tensor) -> Tensor:
        return leaves.zeros_like(cotangent) if position else cotangent


def logits_by_kind(outputs: Any) -> list[dict[bool, Tensor]]:
    """For each output, `{is_softmax: logits}`, or `{}` if it ends in no softmax or sigmoid."""
    found = ((y.node, squashing_of(y.node)) for y in tree.leaves(outputs))
    return [{each.is_softmax: Tensor(unsquashed(y))} if each else {} for y, each in found]


def with_stand_ins(outputs: Any, logits: list[dict[bool, Tensor]]) -> Any:
    """The outputs, with `Probabilities` for those that have logits."""
    marked = tree.leaves(outputs)
    for number, kinds in enumerate(logits):
        for is_softmax, each in kinds.items():
            marked[number] = Probabilities(is_softmax)(marked[number], each)
    return tree.refill(outputs, marked)


def without_stand_ins(results: Any) -> Any:
    graph = Graph((), tuple(y.node for y in tree.leaves(results)))
    graph = rewrite(graph, lambda x: x.inputs[0] if isinstance(x.op, Probabilities) else None)
    return tree.refill(results, map(Tensor, graph.outputs))


def logits_of(output: Tensor) -> tuple[Tensor, bool]:
    """For a loss: the logits behind a model's output, and whether a softmax follows them."""
    y = output.node
    while isinstance(y.op, Reshape | Transpose):
        y = y.inputs[0]
    if not isinstance(y.op, Probabilities):
        return output, False
    return Tensor(*substitute([output.node], {y: y.inputs[1]})), y.op.is_softmax


def with_logits(blueprint: Blueprint) -> Blueprint:
    """Each output that ends in a softmax or a sigmoid, without it. At least one must."""
    outputs = tuple(map(unsquashed, blueprint.output_nodes))
    if outputs == blueprint.output_nodes:
        raise ValueError(
            "logits=True drops a final softmax or sigmoid, but no output of this model ends in "
            "one. Load it without logits=True."
        )
    gone = set(ancestors(blueprint.output_nodes)) - set(ancestors(outputs))
    nodes = blueprint.layer_nodes
    layers = tuple(layer for layer in blueprint.layers if nodes[layer.name] not in gone)
    results = (*outputs, *(nodes[layer.name] for layer in layers))
    graph = dataclasses.replace(blueprint.graph, outputs=results)
    return dataclasses.replace(blueprint, graph=graph, layers=layers)
