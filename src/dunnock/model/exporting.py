"""The graphs that a model gives to C and JavaScript programs."""

from __future__ import annotations

from dunnock.formats import objects
from dunnock.formats.objects.report import ExportReport
from dunnock.graph.node import Graph
from dunnock.graph.types import Type
from dunnock.model.inference import Inference
from dunnock.network.streaming import Stepwise, stepwise
from dunnock.ops import leaves
from dunnock.system.files import PathLike


def export(
    inference: Inference, path: PathLike, name: str, target: str | None, system: str | None
) -> ExportReport:
    graph, blueprint = inference.graph, inference.blueprint
    library = objects.begin(path, name, target, system, blueprint)
    library.add_predict(graph)
    try:
        step = stepwise(graph)
    except ValueError as reason:
        library.omit_streaming(str(reason))
    else:
        library.add_step(_step(graph, step))
    return objects.write(path, library)


def _step(graph: Graph, step: Stepwise) -> Graph:
    """One step, with its state as inputs that it updates."""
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
