"""Totals and counts of the loss and the metrics, which add up over batches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dunnock.graph.types import Array
from dunnock.ops import leaves, shapes
from dunnock.ops.tensor import Operand, Tensor
from dunnock.runtime.variables import Allocate, Variables
from dunnock.training.examples import Examples
from dunnock.training.losses.terms import Term, as_term
from dunnock.training.metrics.naming import Metrics
from dunnock.training.metrics.wrappers import is_traced, unweighted
from dunnock.training.problem import Outcome

Value = TypeVar("Value", Tensor, Array)

# Cells of a tally's rows. The second row is "skipped", whose count is the number of batches.
LOSS_COUNT, SKIPPED, BATCHES = (0, 1), (1, 0), (1, 1)


class Tally(NamedTuple, Generic[Value]):
    """A (total, count) in float64 for each of `traced_names`, and for each named term of the loss.

    Terms may be over different counts, so if there are any, the loss's row has only the penalty.
    """

    rows: Value
    terms: dict[str, Value]


def traced_names(metrics: Metrics) -> list[str]:
    return ["loss", "skipped", *(name for name, each in metrics if is_traced(each))]


def metric_terms(outcome: Outcome, examples: Examples, metrics: Metrics) -> dict[str, Term]:
    return {
        name: as_term(unweighted(each)(outcome.network.output, examples.target), f"metric {name!r}")
        for name, each in metrics
        if is_traced(each)
    }


def tally(
    outcome: Outcome, examples: Examples, metrics: Metrics, terms: Mapping[str, Term] | None = None
) -> Tally[Tensor]:
    """`terms` are the `metric_terms`, if the caller has them already."""
    named = {name: mean for name, mean in outcome.means.items() if name is not None}
    if shared := [name for name, _ in metrics if name in named]:
        raise ValueError(f"The loss's terms and the metrics both have the names {shared}.")
    rows: list[tuple[Operand, Operand]] = [
        (outcome.penalty if named else outcome.loss, outcome.count),
        (outcome.skipped, 1),
    ]
    terms = metric_terms(outcome, examples, metrics) if terms is None else terms
    for name, metric in metrics:
        if name in terms:
            weights = None if unweighted(metric) is metric else examples.sample_weight
            rows.append(_mean_and_count(terms[name], weights))
    return Tally(
        _as_totals(rows),
        {name: _as_totals([(mean, outcome.terms[name].size)])[0] for name, mean in named.items()},
    )


def _mean_and_count(term: Term, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    if weights is None:
        return term.mean(None), term.size
    weight = Term(leaves.ones_like(term.values, float), term.kept).mean(weights)
    return term.mean(weights) / (weight + (weight == 0)), weight.astype("float64") * term.size


def _as_totals(rows: Sequence[tuple[Operand, Operand]]) -> Tensor:
    columns = ([leaves.asarray(x, "float64") for x in each] for each in zip(*rows, strict=True))
    means, counts = map(shapes.stack, columns)
    return shapes.stack([means * counts, counts], axis=1)


class Totals:
    """A tally that compiled code adds to. The loss's terms join it when they are first traced."""

    def __init__(self, names: list[str], lock: Any, allocate: Allocate = np.asarray) -> None:
        self.names = names
        self._rows, self._terms = Variables(lock, allocate), Variables(lock, allocate)
        self._rows.add("rows", np.zeros((len(names), 2)), "float64")

    def get(self) -> Tally[Array]:
        return Tally(self._rows.get()["rows"], self._terms.get())

    @property
    def tensors(self) -> Tally[Tensor]:
        return Tally(self._rows.tensors["rows"], self._terms.tensors)

    def adding(self, tally: Tally[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """The updates that add a batch's tally."""
        pairs = [(self.tensors.rows, tally.rows)]
        pairs += [(self._term(name), each) for name, each in tally.terms.items()]
        return [(total, total + added) for total, added in pairs]

    def add(self, tally: Tally[Array]) -> None:
        for name in tally.terms:
            self._term(name)
        rows, terms = self.get()
        self._rows.write({"rows": rows + tally.rows})
        self._terms.write({name: terms[name] + each for name, each in tally.terms.items()})

    def clear(self) -> None:
        for variables in (self._rows, self._terms):
            variables.write(dict.fromkeys(variables.arrays, np.zeros(())))

    @property
    def batches(self) -> int:
        return int(self.get().rows[BATCHES])

    def count_batches(self, count: int) -> None:
        """Count some that had nothing else to add."""
        if count:
            rows = np.zeros((len(self.names), 2))
            rows[BATCHES] = count
            self.add(Tally(rows, {}))

    @property
    def is_empty(self) -> bool:
        """Whether the loss has met no samples or steps, not even ones that it skipped."""
        rows = self.get().rows
        return not rows[LOSS_COUNT] and not rows[SKIPPED]

    def means(self) -> dict[str, float]:
        """The mean for each name. "skipped" is a number of samples, given only if there are any."""
        rows, terms = self.get()
        pairs = dict(zip(self.names, rows, strict=True))
        found = {}
        for name, (total, count) in ({"loss": pairs["loss"]} | terms | pairs).items():
            if name != "skipped":
                found[name] = float(total / count) if count else math.nan
            elif total:
                found[name] = int(total)
        found["loss"] += sum(found[name] for name, (_, count) in terms.items() if count)
        return found

    def _term(self, name: str) -> Tensor:
        return self._terms.add(name, np.zeros(2), "float64")
