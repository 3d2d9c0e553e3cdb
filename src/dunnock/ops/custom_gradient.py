"""A hand-written gradient, as part of the graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.rewrite import inline, nested_nodes, rewrite
from dunnock.graph.types import Array, Type, require
from dunnock.ops.primitive import Derivative, Primitive
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class CustomGradient(Primitive):
    """(y, *arguments, *residuals) -> y.

    `backward` maps (y's cotangent, *residuals) to the arguments' cotangents. The cotangent also
    goes on to `y`, for whatever else that was computed from.
    """

    name = "custom_gradient"
    sums_rows = False
    backward: Graph

    def infer(self, y: Type, *others: Type) -> Type:
        cotangent, *residuals = (node.type for node in self.backward.inputs)
        require(
            [y, *others] == [cotangent, *(node.type for node in self.backward.outputs), *residuals]
            and not self.backward.updates,
            "A hand-written gradient doesn't match its function.",
        )
        return y

    def evaluate(self, batch: Batch, y: Array, *others: Array) -> Array:
        return y

    def pulled_back(self, operands: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
        """The cotangents of the arguments."""
        residuals = operands[1 + len(self.backward.outputs) :]
        return [*map(Tensor, inline(self.backward, [x.node for x in (cotangent, *residuals)]))]

    def cotangents(
        self, result: Tensor, operands: Sequence[Tensor], cotangent: Tensor, positions: list[int]
    ) -> list[Derivative]:
        shares = dict(enumerate([cotangent, *self.pulled_back(operands, cotangent)]))
        return [shares.get(position) for position in positions]


def without_custom_gradients(graph: Graph) -> Graph:
    """The same values, for a graph that won't be differentiated again."""
    if not any(isinstance(node.op, CustomGradient) for node in nested_nodes(graph.nodes)):
        return graph
    return rewrite(graph, lambda x: x.inputs[0] if isinstance(x.op, CustomGradient) else None)
