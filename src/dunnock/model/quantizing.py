"""Calibrating a model's int8 form on data, and measuring what that form loses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.data.fields import count_samples
from dunnock.graph import tree
from dunnock.graph.node import Graph
from dunnock.graph.types import FLOATS, Array
from dunnock.model.inference import Inference
from dunnock.network.apply import apply_network
from dunnock.network.blueprint import Blueprint, Record
from dunnock.network.quantizing import Quantizer
from dunnock.ops import arithmetic
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variant import Signature, Traced


class QuantizationReport(Mapping[str, float]):
    """Each layer's error: the norm of its output's change, over the norm of its float output.

    `output` is the same for the model's own outputs. A layer that was folded into the next, as a
    convolution is into its batch norm, has no output of its own and is listed in `folded`.
    """

    def __init__(self, errors: Mapping[str, float | None], output: float) -> None:
        self._rows, self.output = dict(errors), output
        self._errors = {name: error for name, error in errors.items() if error is not None}
        self.folded = [name for name in errors if name not in self._errors]

    def __getitem__(self, name: str) -> float:
        return self._errors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._errors)

    def __len__(self) -> int:
        return len(self._errors)

    def __repr__(self) -> str:
        errors = [*self._rows.items(), ("(output)", self.output)]
        rows = [
            ("Layer", "Error"),
            *((n, "folded" if e is None else f"{e:.2%}") for n, e in errors),
        ]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {error:>7}" for name, error in rows)


def quantize(inference: Inference, record: Record, x: Any, keep: Iterable[str]) -> Record:
    if record.blueprint.is_quantized:
        raise ValueError("This model is already quantised. Quantise the float one instead.")
    plan = Quantizer(record, keep)
    blueprint = record.blueprint
    floats = [node for node in plan.graph.inputs[: len(inference.fields)] if node.dtype[0] == "f"]
    watched = (*floats, *plan.points) or plan.graph.outputs[:1]
    probe = Blueprint(
        Graph(plan.graph.inputs, watched),
        blueprint.dtype,
        blueprint.inputs,
        tuple(range(len(watched))),
        blueprint.weights,
    )

    def extremes(inputs: Sequence[Tensor]) -> list[Tensor]:
        values = apply_network(probe, inputs, inference.weights.tensors, training=False).output
        return [each for y in values for each in ((-y).max(), y.max())]

    found = np.max(_in_parts(inference, x, extremes), 0).reshape(-1, 2) * [-1, 1]
    for node, (low, high) in zip(watched, found, strict=True):
        if low > high:
            raise ValueError("The calibration data is empty, or its sequences are too short.")
        if not np.isfinite([low, high]).all():
            where = "holds" if node in floats else f"makes {node.origin!r} give"
            raise ValueError(f"The calibration data {where} NaN or infinity.")
    return plan.quantized(found[len(found) - len(plan.points) :].tolist())


def report(original: Inference, quantized: Inference, x: Any) -> QuantizationReport:
    if original.fields != quantized.fields or [y.type for y in original.blueprint.output_nodes] != [
        y.type for y in quantized.blueprint.output_nodes
    ]:
        raise ValueError("The two models don't have the same inputs and outputs.")
    ours, theirs = original.blueprint.layer_nodes, quantized.blueprint.layer_nodes
    names = [name for name in ours if name in theirs and ours[name].type == theirs[name].type]

    def squares(inputs: Sequence[Tensor]) -> list[Tensor]:
        sides = []
        for model in (original, quantized):
            applied = model.apply(inputs)
            sides.append([*(applied.layers[name] for name in names), *tree.leaves(applied.output)])
        pairs = (arithmetic.promote(a, b, accepts=FLOATS) for a, b in zip(*sides, strict=True))
        return [(each * each).sum() for a, b in pairs for each in (b - a, a)]

    totals = np.sum(_in_parts(original, x, squares), 0).reshape(-1, 2)
    rows = np.vstack([totals[: len(names)], totals[len(names) :].sum(0)])
    *errors, output = np.sqrt(rows[:, 0] / np.maximum(rows[:, 1], 1e-300)).tolist()
    return QuantizationReport(dict.fromkeys(ours) | dict(zip(names, errors, strict=True)), output)


def _in_parts(
    inference: Inference, x: Any, statistics: Callable[[Sequence[Tensor]], list[Tensor]]
) -> Array:
    """The statistics of each chunk of the data, in an array of shape (chunks, statistics)."""
    signature = Signature(inference.fields)
    data = signature.read(inference.in_order(x))
    if not count_samples(inference.fields, data):
        raise ValueError("The calibration data is empty. Give some samples like those it will see.")
    function = inference.function(
        lambda: (signature, data),
        lambda _, *inputs: Traced(statistics(inputs), key=inference.draws.key(0)),
    )
    return np.array(list(function.in_parts()), "float64")
