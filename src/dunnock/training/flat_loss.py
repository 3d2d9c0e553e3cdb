"""A loss's compiled functions of one flat vector of weights, and their means over a data set."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dunnock.autodiff.batching import for_each_sample
from dunnock.autodiff.modes import gradients, independent
from dunnock.graph.types import Array
from dunnock.model.gradients import flattened
from dunnock.ops.arithmetic import sqrt
from dunnock.ops.tensor import Tensor
from dunnock.runtime.function import Function
from dunnock.runtime.variant import Traced
from dunnock.training import curvature
from dunnock.training.examples import Examples
from dunnock.training.problem import Outcome, Problem


class FlatLoss:
    """Each function takes `(x, y, sample_weight, at)`, and a product then takes `v`."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._model = problem, problem.model.internals
        self.value = self._function(lambda examples, weights, outcome: [outcome.loss])
        self.gradient = self._function(self._value_and_gradient)
        self.own_gradients = self._for_each_sample(partial(flattened, dtype=self._model.dtype))
        self.own_norms = self._for_each_sample(lambda each: sqrt(sum((x * x).sum() for x in each)))
        self.hvp, self.hvp_alone = self._products(curvature.hessian)
        self.gauss_newton, self.gauss_newton_alone = self._products(curvature.gauss_newton)

    def _value_and_gradient(
        self, _: Examples, weights: list[Tensor], outcome: Outcome
    ) -> list[Tensor]:
        return [outcome.loss, flattened(gradients(outcome.loss, weights), self._model.dtype)]

    def _for_each_sample(self, of_gradient: Callable[[list[Tensor]], Tensor]) -> Function:
        """A row for each sample or, where they can't be mapped, the result for a batch of one."""

        def body(examples: Examples) -> Traced:
            weights, outcome = self._outcome(examples)
            found = [of_gradient(gradients(outcome.loss, weights)), outcome.loss]
            return Traced(for_each_sample(found) or found, key=self._model.key)

        return self._problem.function(body, "at", alone=True)

    def _outcome(self, examples: Examples) -> tuple[list[Tensor], Outcome]:
        store, names, at = self._model.weights, self._model.trainable, examples.vectors.get("at")
        given = store.tensors if at is None else store.split(at, names)
        weights = {name: independent(given[name]) for name in names}
        return list(weights.values()), self._problem.outcome(examples, weights, training=False)

    def _products(self, product: curvature.Product) -> tuple[Function, Function]:
        """A function for `(gradient, product)`, and a cheaper one for the product alone."""

        def both(examples: Examples, weights: list[Tensor], outcome: Outcome) -> list[Tensor]:
            direction = self._model.split(examples.vectors["v"])
            found = product(outcome, weights, list(direction.values()))
            return [flattened(each, self._model.dtype) for each in found]

        return self._function(both, "v"), self._function(lambda *given: both(*given)[1:], "v")

    def _function(
        self, results: Callable[[Examples, list[Tensor], Outcome], list[Tensor]], *vectors: str
    ) -> Function:
        """`results`, which are means over the batch, preceded by the count that they are over."""

        def body(examples: Examples) -> Traced:
            weights, outcome = self._outcome(examples)
            return Traced(
                [outcome.count, *results(examples, weights, outcome)], key=self._model.key
            )

        return self._problem.function(body, "at", *vectors)

    def mean(self, function: Function, *arguments: Any) -> list[Array]:
        """The mean over a data set, from the means over its parts."""
        # Every part must see the same weights.
        with self._problem.group.sharing_errors(), self._problem.lock(*arguments[:3]):
            # Chunks' means are pooled by one count, so a loss with several must run unchunked.
            whole = self._problem.has_several_counts
            total, *means = _pooled(self._problem.parts(function, *arguments, needs_whole=whole))
        if not total:
            raise ValueError("There are no samples or steps to take the mean of the loss over.")
        return [np.asarray(mean, self._model.dtype) for mean in means]


def _pooled(parts: Iterator[list[Array]]) -> list[Array]:
    """`[count, *means]` over all the parts, each of which gives its own."""
    total, *means = next(parts)
    sums: list[Array] = []
    for count, *others in parts:
        sums = sums or [np.asarray(mean * np.float64(total)) for mean in means]
        for running, mean in zip(sums, others, strict=True):
            running += mean * mean.dtype.type(count)
        total = total + count
    for running in sums:
        running /= max(total, 1)
    return [total, *(sums or means)]
