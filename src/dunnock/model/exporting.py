"""The graphs that a model gives to C programs."""

from __future__ import annotations

from dunnock.formats import c_object
from dunnock.graph.node import Graph
from dunnock.graph.types import Type
from dunnock.network.streaming import stepwise
from dunnock.ops import leaves
from dunnock.system.files import PathLike


def export(graph: Graph, path: PathLike, name: str, target: str | None) -> None:
    c_object.write(path, name, target, graph, _step(graph))


def _step(graph: Graph) -> Graph | None:
    """One step, with its state as inputs that it updates; `None` if the model can't be streamed."""
    try:
        step = stepwise(graph)
    except ValueError:
        return None
    inputs = [leaves.placeholder(x.type.with_shape((1, *x.type.row_shape))) for x in graph.inputs]
    started, states = (
        leaves.placeholder(Type("bool", ())),
        list(map(leaves.placeholder, step.states)),
    )
    outputs, nexts = step(inputs, states, started)
    updates = [(started, leaves.as_tensor(True)), *zip(states, nexts, strict=True)]
    return Graph(
        tuple(x.node for x in [*inputs, started, *states]),
        tuple(y.node for y in outputs),
        tuple((old.node, new.node) for old, new in updates),
    )
