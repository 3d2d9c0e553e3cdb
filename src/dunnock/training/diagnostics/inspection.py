"""A look inside a model: how its weights, gradients and outputs are spread."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dunnock.data.ragged import values_of
from dunnock.graph.printing import table
from dunnock.graph.types import Array
from dunnock.network.names import matching

QUANTITIES = ("weights", "gradients", "outputs")


class Statistics(NamedTuple):
    """A named tuple of `p5`, `mean`, `p95` and `variance`; the two `p` are percentiles."""

    p5: float
    mean: float
    p95: float
    variance: float


class Inspection(dict[str, dict[str, Statistics]]):
    """For each layer, the `Statistics` of its "weights", their "gradients", and its "outputs".

    A layer's weights are all the trainable ones whose names it begins. It prints as a table.
    """

    def __repr__(self) -> str:
        rows = [("Layer", "", "5%", "Mean", "95%", "Variance")]
        rows += [
            (layer, name, *(f"{value:.3g}" for value in statistics))  # type: ignore[misc]
            for layer, quantities in self.items()
            for name, statistics in quantities.items()
        ]
        return table(rows, left=2)


def chosen_layers(names: Sequence[str], globs: str | Sequence[str] | None) -> list[str]:
    if not names:
        raise ValueError("The network has no layers inside it. Put a lone layer in nn.Sequential.")
    patterns = ["*"] if globs is None else [globs] if isinstance(globs, str) else globs
    found: dict[str, None] = {}
    for pattern in patterns:
        found |= dict.fromkeys(matching(pattern, names, "layer"))
    return list(found)


def _statistics(arrays: Sequence[Array]) -> Statistics:
    values = np.concatenate([array.ravel() for array in arrays], dtype=float)
    if not values.size:
        return Statistics(*[math.nan] * 4)
    with np.errstate(all="ignore"):  # NaN is no error here: users inspect to find it.
        low, high = np.percentile(values, [5, 95])
        return Statistics(float(low), float(values.mean()), float(high), float(values.var()))


def inspection_of(
    outputs: Mapping[str, Any],
    weights: Mapping[str, Array],
    gradients: Mapping[str, Array],
) -> Inspection:
    inspection = Inspection()
    for layer, output in outputs.items():
        own = [name for name in weights if name.startswith(layer + ".")]
        groups = (
            [weights[n] for n in own],
            [gradients[n] for n in own if n in gradients],
            [values_of(output)],
        )
        pairs = zip(QUANTITIES, groups, strict=True)
        inspection[layer] = {name: _statistics(arrays) for name, arrays in pairs if arrays}
    return inspection


def inspection_from_json(saved: Mapping[str, Mapping[str, Sequence[float]]]) -> Inspection:
    return Inspection(
        (layer, {name: Statistics(*values) for name, values in quantities.items()})
        for layer, quantities in saved.items()
    )
