"""The loss and the metrics over a whole data set."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dunnock.data.ragged import Ragged
from dunnock.graph import tree
from dunnock.graph.node import Graph
from dunnock.network.blueprint import mixes_samples
from dunnock.ops import random
from dunnock.runtime.variables import Variables
from dunnock.runtime.variant import Traced
from dunnock.system.locks import new_lock
from dunnock.training.examples import Examples
from dunnock.training.metrics.naming import Metrics
from dunnock.training.metrics.tallies import Tally, Totals, metric_terms, tally, traced_names
from dunnock.training.metrics.wrappers import OnArrays, OnDataSet, is_traced, unweighted
from dunnock.training.problem import Problem


class Evaluator:
    """If it `divides`, each rank passes the whole data set, and otherwise its own samples."""

    def __init__(self, problem: Problem, metrics: Metrics, *, divides: bool) -> None:
        self._problem, self._metrics = problem, metrics
        self._in_python = {name: each for name, each in metrics if not is_traced(each)}
        self._function = problem.function(self._body, divides=divides)
        self._mixes_samples, self._part = False, Variables(new_lock())
        self._part.add("numbers", [0, 0], "int32")  # Of the call, and of its batch.

    def __call__(
        self, batches: Iterable[Sequence[Any]], batch_size: int | None, call: int
    ) -> dict[str, float]:
        """The means over all the samples of some `(x, y, sample_weight)`.

        The number `call` decides any random draws.
        """
        with self._part.lock:
            return self._means(self._numbered(batches, call), batch_size)

    def _numbered(self, batches: Iterable[Sequence[Any]], call: int) -> Iterator[Sequence[Any]]:
        for number, arguments in enumerate(batches):
            self._part.set({"numbers": np.array([call, number]).astype("int32")})
            yield arguments

    def _means(self, batches: Iterable[Sequence[Any]], batch_size: int | None) -> dict[str, float]:
        group, totals = self._problem.group, Totals(traced_names(self._metrics), new_lock())
        kinds = {name: unweighted(each) for name, each in self._in_python.items()}
        counted = {name: np.zeros(2) for name, each in kinds.items() if isinstance(each, OnArrays)}
        kept = []
        for arguments in batches:
            for traced, arrays in self._parts(arguments, batch_size):
                totals.add(Tally(*traced))
                for name, pair in counted.items():
                    pair += kinds[name].count(*self._given_to(name, arrays))
                if len(counted) < len(kinds):
                    kept += group.all_gather_objects(arrays)
        if totals.is_empty:
            raise ValueError("There are no samples or steps to evaluate.")
        found, whole = totals.means(), tree.map(_joined, *kept) if kept else None
        for name, metric in kinds.items():
            if isinstance(metric, OnDataSet):
                found[name] = float(metric.score(*self._given_to(name, whole)))
            else:
                group.all_reduce([counted[name]], "add")
                total, count = counted[name]
                found[name] = float(total / count) if count else np.nan
        return found

    def _given_to(self, name: str, arrays: Any) -> Sequence[Any]:
        """The outputs and the targets, with the sample weights for a weighted metric."""
        metric = self._in_python[name]
        return arrays[:2] if unweighted(metric) is metric or arrays[2] is None else arrays

    def _parts(self, arguments: Sequence[Any], batch_size: int | None) -> Iterator[Any]:
        def needs_whole() -> bool:
            self._problem.graph(self._function, *arguments)
            return self._mixes_samples

        if batch_size is None:
            return self._problem.parts(self._function, *arguments, needs_whole=needs_whole)
        return self._function.in_parts(*arguments, samples=batch_size)

    def _body(self, examples: Examples) -> Traced:
        outcome = self._problem.outcome(examples, {}, training=False)
        terms = metric_terms(outcome, examples, self._metrics)
        self._mixes_samples |= mixes_samples(Graph((), tuple(x.node for x in tree.leaves(terms))))
        arrays = outcome.network.output, examples.target, examples.sample_weight
        # A shared array would reach a metric in Python once for each part.
        shared = any(x.ndim and not x.rows for x in tree.leaves(arrays))
        self._mixes_samples |= shared and bool(self._in_python)
        numbers = self._part.tensors["numbers"]
        return Traced(
            [
                tuple(tally(outcome, examples, self._metrics, terms)),
                arrays if self._in_python else (),
            ],
            key=random.mix(self._problem.model.internals.draws.key(numbers[0]), numbers[1]),
        )


def _joined(*parts: Any) -> Any:
    if isinstance(parts[0], Ragged):
        values, lengths = zip(*((part.values, part.lengths) for part in parts), strict=True)
        return Ragged.from_values(np.concatenate(values), np.concatenate(lengths))
    return np.concatenate(parts) if parts[0].ndim else parts[0]
