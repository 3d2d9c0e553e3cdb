"""If, Loop and Scan in Python, for when the data decides what runs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dunnock.formats.onnx import files
from dunnock.formats.onnx.imports.parsing import OnnxGraph, OnnxNode
from dunnock.formats.onnx.running.patterns import Values
from dunnock.graph.types import Array, require


class Body(NamedTuple):
    graph: OnnxGraph
    run: Callable[[Values], list[Any]]

    def __call__(self, around: Values, *inputs: Any) -> list[Any]:
        names = self.graph.inputs
        require(len(inputs) == len(names), f"Its graph must have {len(inputs)} inputs.")
        return self.run(around | dict(zip(names, inputs, strict=True)))

    def stacked(self, trips: Sequence[Sequence[Array]], first: int) -> list[Array]:
        """The trips' outputs from `first` on. With no trips, the file gives their types."""
        if trips:
            return [np.stack(each) for each in zip(*trips, strict=True)]
        return [
            np.empty(
                (0, *(n if isinstance(n, int) else 0 for n in y.extents or ())),
                files.numpy_type(y.element_type or 1),
            )
            for y in self.graph.output_ports[first:]
        ]


def _if(around: Values, condition: Array, *, then_branch: Body, else_branch: Body) -> list[Any]:
    require(condition.size == 1, f"Its condition must be one value, not {condition.shape}.")
    return (then_branch if condition.item() else else_branch)(around)


def _loop(
    around: Values, count: Array | None, going: Array | None, *carried: Any, body: Body
) -> list[Any]:
    may_stop, states, trips = going is not None, list(carried), []
    require(may_stop or count is not None, "It has no count and no condition, so it never ends.")
    going = np.array(True) if going is None else going
    for trip in itertools.count() if count is None else range(count.item()):
        if not going.item():
            break
        again, *results = body(around, np.array(trip, "int64"), going, *states)
        going, states = again if may_stop else going, results[: len(states)]
        trips += [results[len(states) :]] if len(results) > len(states) else []
    return [*states, *body.stacked(trips, 1 + len(states))]


def _scan(
    around: Values,
    *operands: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Iterable[int] = (),
    scan_input_directions: Iterable[int] = (),
    scan_output_axes: Iterable[int] = (),
    scan_output_directions: Iterable[int] = (),
) -> list[Any]:
    states, trips = list(operands[:-num_scan_inputs]), []
    inputs: Any = itertools.zip_longest(
        operands[len(states) :], scan_input_axes, scan_input_directions, fillvalue=0
    )
    scanned = [np.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, axis, back in inputs]
    require(len({len(x) for x in scanned}) == 1, "Its inputs differ in length.")
    for step in range(len(scanned[0])):
        results = body(around, *states, *(x[step, ...] for x in scanned))
        states = results[: len(states)]
        trips.append(results[len(states) :])
    outputs: Any = itertools.zip_longest(
        body.stacked(trips, len(states)), scan_output_axes, scan_output_directions, fillvalue=0
    )
    return [*states, *(np.moveaxis(y[:: -1 if back else 1], 0, axis) for y, axis, back in outputs)]


OPS: dict[str, Callable[..., list[Any]]] = {"If": _if, "Loop": _loop, "Scan": _scan}


def function_for(
    node: OnnxNode, bodies: Mapping[str, Body], captured: Sequence[str]
) -> Callable[..., tuple[Any, ...]]:
    """The node as a function of the values that its bodies capture, and then of its inputs."""

    def call(*operands: Any) -> tuple[Any, ...]:
        around, inputs = dict(zip(captured, operands, strict=False)), operands[len(captured) :]
        return tuple(OPS[node.label](around, *inputs, **node.attributes, **bodies))

    return call
