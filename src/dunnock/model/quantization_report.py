"""What a model's int8 form loses, layer by layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.graph import tree
from dunnock.graph.types import FLOATS
from dunnock.model.inference import Inference
from dunnock.network.blueprint import Blueprint
from dunnock.ops import arithmetic
from dunnock.ops.indexing import Take
from dunnock.ops.primitive import View
from dunnock.ops.products import Contract
from dunnock.ops.scan_bodies import open_scans
from dunnock.ops.tensor import Tensor


class QuantizationReport(Mapping[str, float]):
    """Each layer's error: the norm of its output's change, over the norm of its float output.

    `output` is the same for the model's own outputs. A layer that was folded into the next, as a
    convolution is into its batch norm, has no output of its own and is listed in `folded`.
    `in_float` names the weights whose products and lookups were left in float.
    """

    def __init__(
        self, errors: Mapping[str, float | None], output: float, in_float: Sequence[str] = ()
    ) -> None:
        self._rows, self.output, self.in_float = dict(errors), output, list(in_float)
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
        table = "\n".join(f"{name:<{width}}  {error:>7}" for name, error in rows)
        return f"{table}\nIn float: {', '.join(self.in_float)}" if self.in_float else table


def compare_layers(original: Inference, quantized: Inference, x: Any) -> QuantizationReport:
    before, after = ([y.type for y in m.blueprint.output_nodes] for m in (original, quantized))
    if original.fields != quantized.fields or before != after:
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

    parts = original.in_parts(squares)(original.calibration_data(x))
    totals = np.sum([*parts], 0, "float64").reshape(-1, 2)
    rows = np.vstack([totals[: len(names)], totals[len(names) :].sum(0)])
    *errors, output = np.sqrt(rows[:, 0] / np.maximum(rows[:, 1], 1e-300)).tolist()
    by_layer = dict.fromkeys(ours) | dict(zip(names, errors, strict=True))
    return QuantizationReport(by_layer, output, _float_weights(quantized.blueprint))


def _float_weights(blueprint: Blueprint) -> list[str]:
    """The float weights that a product or a lookup reads."""
    read = set()
    for node in open_scans(blueprint.graph).nodes:
        for operand in node.inputs if isinstance(node.op, Contract | Take) else ():
            while isinstance(operand.op, View):
                operand = operand.inputs[0]
            read.add(operand)
    return [name for name, x in blueprint.weight_nodes.items() if x in read and x.dtype in FLOATS]
