"""A model's loss as a function of one flat vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dunnock.autodiff.modes import gradients, independent
from dunnock.graph.types import Array
from dunnock.nn.model import Model
from dunnock.ops.tensor import Tensor
from dunnock.runtime.function import Function, Traced
from dunnock.training.losses import Penalty
from dunnock.training.problem import Examples, Outcome, Problem, flattened
from dunnock.training.scoring import Score


class Objective:
    """The mean of `loss` in evaluation mode, plus any `penalty`, on flat vectors.

    Each method works at the model's weights, or at the vector `at`, and changes nothing. A data
    set of any size is worked through in parts.
    """

    def __init__(
        self, model: Model, loss: Score, *, penalty: Penalty | Sequence[Penalty] | None = None
    ) -> None:
        self._problem = Problem(model, loss, penalty)
        self.model, self.loss = model, loss
        self._value = self._function(lambda examples, weights, outcome: [outcome.loss])
        self._gradient = self._function(self._value_and_gradient)

    def value(self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None) -> float:
        return float(self._mean(self._value, x, y, sample_weight, at)[0])

    def gradient(
        self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None
    ) -> tuple[float, Array]:
        """`(value, gradient)`."""
        value, gradient = self._mean(self._gradient, x, y, sample_weight, at)
        return float(value), gradient

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.model, self.loss, self._problem.penalties)

    def _value_and_gradient(
        self, _: Examples, weights: list[Tensor], outcome: Outcome
    ) -> list[Tensor]:
        return [outcome.loss, flattened(gradients(outcome.loss, weights), self.model.dtype)]

    def _function(
        self, results: Callable[[Examples, list[Tensor], Outcome], list[Tensor]], *vectors: str
    ) -> Function:
        """`results`, which are means over the batch, preceded by the count that they are over."""
        store, names = self.model._weights, self.model._trainable

        def body(examples: Examples) -> Traced:
            at = examples.vectors.get("at")
            given = store.tensors if at is None else store.split(at, names)
            weights = {name: independent(given[name]) for name in names}
            outcome = self._problem.outcome(examples, weights, training=False)
            found = results(examples, list(weights.values()), outcome)
            return Traced([outcome.count, *found], key=self.model._key)

        return self._problem.function(body, "at", *vectors)

    def _mean(self, function: Function, *arguments: Any) -> list[Array]:
        """The mean over a data set, from the means over its parts."""
        whole = self.model._inference.mixes_samples
        with self.model._weights.lock:  # Every part must see the same weights.
            parts = iter([function(*arguments)]) if whole else function.in_parts(*arguments)
            total, *means = next(parts)
            for count, *others in parts:
                total = total + count
                share = float(count) / max(float(total), 1)
                pairs = zip(means, others, strict=True)
                means = [np.float64(1 - share) * a + np.float64(share) * b for a, b in pairs]
        if not total:
            raise ValueError("There are no samples or steps to take the mean of the loss over.")
        return [np.asarray(mean, self.model.dtype) for mean in means]


def _unpickle(model: Model, loss: Score, penalties: Sequence[Penalty]) -> Objective:
    return Objective(model, loss, penalty=penalties)
