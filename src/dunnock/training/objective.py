"""A model's loss as a function of one flat vector."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dunnock.autodiff.modes import gradients, independent
from dunnock.graph.types import Array
from dunnock.nn.model import Model
from dunnock.nn.network import flattened
from dunnock.ops.arithmetic import sqrt
from dunnock.ops.tensor import Tensor
from dunnock.runtime.feed import count_samples
from dunnock.runtime.function import Function
from dunnock.runtime.profile import Profile
from dunnock.runtime.variant import Traced
from dunnock.training import curvature
from dunnock.training.batches import Arguments, Dataset
from dunnock.training.losses import Penalty
from dunnock.training.problem import Examples, Outcome, Problem
from dunnock.training.scipy_bridge import ScipyObjective, symmetric_operator
from dunnock.training.scoring import Score


class Objective:
    """The mean of `loss` in evaluation mode, plus any `penalty`, on flat vectors.

    Each method works at the model's weights, or at the vector `at`, and changes nothing. A data
    set of any size is worked through in parts. `model` and `loss` are kept as attributes.

    With an MPI communicator `comm`, each rank passes its own samples and the same vectors, and
    gets the result for them all.
    """

    def __init__(
        self,
        model: Model,
        loss: Score,
        *,
        penalty: Penalty | Sequence[Penalty] | None = None,
        comm: Any = None,
    ) -> None:
        self._problem = Problem(model, loss, penalty, comm)
        self.model, self.loss = model, loss
        self._value = self._function(lambda examples, weights, outcome: [outcome.loss])
        self._gradient = self._function(self._value_and_gradient)
        self._own_gradient = self._function(self._value_and_gradient, alone=True)
        self._own_norm = self._function(self._gradient_norm, alone=True)
        self._hvp, self._hvp_alone = self._products(curvature.hessian)
        self._gauss_newton, self._gauss_newton_alone = self._products(curvature.gauss_newton)

    def value(self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None) -> float:
        """The mean of the loss, plus any penalty."""
        return float(self._mean(self._value, x, y, sample_weight, at)[0])

    def gradient(
        self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None
    ) -> tuple[float, Array]:
        """`(value, gradient)`."""
        value, gradient = self._mean(self._gradient, x, y, sample_weight, at)
        return float(value), gradient

    def hvp(
        self, x: Any, y: Any, v: Any, *, at: Any = None, sample_weight: Any = None
    ) -> tuple[Array, Array]:
        """`(gradient, the Hessian's product with v)`, in one pass."""
        gradient, product = self._mean(self._hvp, x, y, sample_weight, at, _given(v))
        return gradient, product

    def gauss_newton(
        self, x: Any, y: Any, v: Any, *, at: Any = None, sample_weight: Any = None
    ) -> tuple[Array, Array]:
        """`(gradient, the Gauss-Newton matrix's product with v)`, in one pass.

        The matrix is the Hessian with the network taken as linear in its weights. It has no
        negative eigenvalue if the loss is convex in the outputs.
        """
        gradient, product = self._mean(self._gauss_newton, x, y, sample_weight, at, _given(v))
        return gradient, product

    def per_sample_gradients(
        self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None
    ) -> Array:
        """A row for each sample: the gradient of the objective on that sample alone."""
        row = np.dtype((self.model.dtype, (self._size,)))
        return self._per_sample(self._own_gradient, row, (x, y, sample_weight), at)

    def per_sample_gradient_norms(
        self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None
    ) -> Array:
        """The Euclidean norm of each of `per_sample_gradients`, which are not kept."""
        row = np.dtype(self.model.dtype)
        return self._per_sample(self._own_norm, row, (x, y, sample_weight), at)

    def hessian_operator(
        self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None
    ) -> Any:
        """The Hessian as a float64 SciPy `LinearOperator`. It stays at the present weights."""
        return self._operator(self._hvp_alone, (x, y, sample_weight), at)

    def gauss_newton_operator(
        self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None
    ) -> Any:
        """The Gauss-Newton matrix, as `hessian_operator` gives the Hessian."""
        return self._operator(self._gauss_newton_alone, (x, y, sample_weight), at)

    def for_scipy(self, x: Any, y: Any = None, *, sample_weight: Any = None) -> ScipyObjective:
        """The objective on this data, for `minimize(f, f.x0, jac=True, hessp=f.hessp)`."""
        data = self._read((x, y, sample_weight))
        functions = self._gradient, self._hvp_alone, self._gauss_newton_alone
        bound = (functools.partial(self._mean, function, *data) for function in functions)
        return ScipyObjective(self.model.get_flat(), *bound)

    def profile(self, x: Any, y: Any = None, v: Any = None, *, seconds: float = 1.0) -> Profile:
        """Time each of the CPU's kernels in `gradient` or, given `v`, in `hvp`."""
        if v is None:
            return self._gradient.profile(x, y, None, None, seconds=seconds)
        return self._hvp.profile(x, y, None, None, v, seconds=seconds)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.model, self.loss, self._problem.penalties, self._problem.comm)

    @property
    def _size(self) -> int:
        return self.model._weights.size(self.model._trainable)

    def _value_and_gradient(
        self, _: Examples, weights: list[Tensor], outcome: Outcome
    ) -> list[Tensor]:
        return [outcome.loss, flattened(gradients(outcome.loss, weights), self.model.dtype)]

    def _gradient_norm(self, _: Examples, weights: list[Tensor], outcome: Outcome) -> list[Tensor]:
        return [sqrt(sum((each * each).sum() for each in gradients(outcome.loss, weights)))]

    def _products(self, product: curvature.Product) -> tuple[Function, Function]:
        """A function for `(gradient, product)`, and a cheaper one for the product alone."""

        def both(examples: Examples, weights: list[Tensor], outcome: Outcome) -> list[Tensor]:
            direction = self.model._weights.split(examples.vectors["v"], self.model._trainable)
            found = product(outcome, weights, list(direction.values()))
            return [flattened(each, self.model.dtype) for each in found]

        return self._function(both, "v"), self._function(lambda *given: both(*given)[1:], "v")

    def _function(
        self,
        results: Callable[[Examples, list[Tensor], Outcome], list[Tensor]],
        *vectors: str,
        alone: bool = False,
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

        return self._problem.function(body, "at", *vectors, alone=alone)

    def _mean(self, function: Function, *arguments: Any) -> list[Array]:
        """The mean over a data set, from the means over its parts."""
        # Every part must see the same weights.
        with self._problem.team.together(), self._problem.lock(*arguments[:3]):
            total, *means = _pooled(self._problem.parts(function, *arguments))
        if not total:
            raise ValueError("There are no samples or steps to take the mean of the loss over.")
        return [np.asarray(mean, self.model.dtype) for mean in means]

    def _per_sample(self, function: Function, row: np.dtype, data: Arguments, at: Any) -> Array:
        size = Dataset(self._problem, *data).size
        if self._problem.mixes_samples(*data):
            raise ValueError(
                "A sample has no gradient of its own here: the network or the loss combines the "
                "samples of a batch. The loss must return a value for each sample, not their mean."
            )
        with self._problem.lock(*data):
            parts = function.in_parts(*data, at, samples=1)
            return np.fromiter((part[-1] for part in parts), row, size)

    def _read(self, data: Arguments) -> Arguments:
        """The data, checked now, in a form that many calls can take without converting it."""
        signature, values = self._problem.describe(*data, {})
        read = signature.read(values)
        count_samples(signature.fields, read)
        return self._problem.arguments(signature, read)

    def _operator(self, function: Function, data: Arguments, at: Any) -> Any:
        at = self.model.get_flat() if at is None else np.array(at, self.model.dtype)
        self.model._weights.split(at, self.model._trainable)  # Refuses a wrong size now.
        product = functools.partial(self._mean, function, *self._read(data), at)
        return symmetric_operator(self._size, product)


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


def _given(v: Any) -> Any:
    if v is None:
        raise ValueError("v is a vector with a value for each trainable weight, not None.")
    return v


def _unpickle(model: Model, loss: Score, penalties: Sequence[Penalty], comm: Any) -> Objective:
    return Objective(model, loss, penalty=penalties, comm=comm)
