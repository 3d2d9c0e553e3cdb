"""The loss and the metrics over a whole data set."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dunnock.graph.types import Array
from dunnock.ops import shapes
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variant import Traced
from dunnock.training.losses.masking import mean_and_count
from dunnock.training.metrics.naming import Metrics
from dunnock.training.metrics.standard import OnArrays
from dunnock.training.problem import Examples, Outcome, Problem


def traced_names(metrics: Metrics) -> list[str]:
    return ["loss", "skipped", *(name for name, each in metrics if not isinstance(each, OnArrays))]


def tally(outcome: Outcome, examples: Examples, metrics: Metrics) -> Tensor:
    """A row of (total, count) for each of `traced_names`, in float64. Tallies add up."""
    rows = [(outcome.loss, outcome.count), (outcome.skipped, 1)]
    for name, metric in metrics:
        if not isinstance(metric, OnArrays):
            values = metric(outcome.network.output, examples.target)
            rows.append(mean_and_count(values, None, f"metric {name!r}")[:2])
    means, counts = (shapes.stack(column).astype("float64") for column in zip(*rows, strict=True))
    return shapes.stack([means * counts, counts], axis=1)


def mean_metrics(names: Sequence[str], tallies: Iterable[Array]) -> dict[str, float]:
    """The mean for each name. "skipped" is a number of samples, given only if there are any."""
    found = {}
    for name, (total, count) in zip(names, tallies, strict=True):
        if name != "skipped":
            found[name] = float(total / count) if count else math.nan
        elif total:
            found[name] = int(total)
    return found


class Evaluator:
    """If it `divides`, each rank passes the whole data set, and otherwise its own samples."""

    def __init__(self, problem: Problem, metrics: Metrics, *, divides: bool) -> None:
        self._problem, self._metrics = problem, metrics
        self._on_arrays = {name: each for name, each in metrics if isinstance(each, OnArrays)}
        self._function = problem.function(self._body, divides=divides)

    def __call__(
        self, x: Any, y: Any, sample_weight: Any, batch_size: int | None
    ) -> dict[str, float]:
        names = [*traced_names(self._metrics), *self._on_arrays]
        tallies = np.zeros((len(names), 2))
        if batch_size is None:
            parts = self._problem.parts(self._function, x, y, sample_weight)
        else:
            parts = self._function.in_parts(x, y, sample_weight, samples=batch_size)
        for traced, *arrays in parts:
            tallies += [*traced, *(each.count(*arrays) for each in self._on_arrays.values())]
        self._problem.group.all_reduce([tallies[len(traced) :]], "add")
        if not tallies[0, 1] and not tallies[1, 0]:
            raise ValueError("There are no samples or steps to evaluate.")
        return mean_metrics(names, tallies)

    def _body(self, examples: Examples) -> Traced:
        outcome = self._problem.outcome(examples, {}, training=False)
        arrays = [outcome.network.output, examples.target] if self._on_arrays else []
        return Traced(
            [tally(outcome, examples, self._metrics), *arrays],
            key=self._problem.model.internals.key,
        )
