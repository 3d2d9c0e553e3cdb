"""A model's loss as a function of one flat vector."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock.graph.printing import call_text
from dunnock.graph.types import Array
from dunnock.model.model import Model
from dunnock.runtime.function import Function
from dunnock.runtime.profile import Profile
from dunnock.training.fit.batches import Dataset
from dunnock.training.fit.loaders import Arguments
from dunnock.training.flat_loss import FlatLoss
from dunnock.training.losses.penalties import Penalty
from dunnock.training.losses.scores import Score
from dunnock.training.problem import Problem
from dunnock.training.scipy_bridge import ScipyObjective, symmetric_operator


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
        self._flat = FlatLoss(self._problem)

    def value(self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None) -> float:
        """The mean of the loss, plus any penalty."""
        return float(self._flat.mean(self._flat.value, x, y, sample_weight, at)[0])

    def gradient(
        self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None
    ) -> tuple[float, Array]:
        """`(value, gradient)`."""
        value, gradient = self._flat.mean(self._flat.gradient, x, y, sample_weight, at)
        return float(value), gradient

    def hvp(
        self, x: Any, y: Any, v: Any, *, at: Any = None, sample_weight: Any = None
    ) -> tuple[Array, Array]:
        """`(gradient, the Hessian's product with v)`, in one pass."""
        gradient, product = self._flat.mean(self._flat.hvp, x, y, sample_weight, at, _given(v))
        return gradient, product

    def gauss_newton(
        self, x: Any, y: Any, v: Any, *, at: Any = None, sample_weight: Any = None
    ) -> tuple[Array, Array]:
        """`(gradient, the Gauss-Newton matrix's product with v)`, in one pass.

        The matrix is the Hessian with the network taken as linear in its weights. It has no
        negative eigenvalue if the loss is convex in the outputs.
        """
        gradient, product = self._flat.mean(
            self._flat.gauss_newton, x, y, sample_weight, at, _given(v)
        )
        return gradient, product

    def per_sample_gradients(
        self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None
    ) -> Array:
        """A row for each sample: the gradient of the objective on that sample alone."""
        row = np.dtype((self.model.dtype, (self.model.internals.size,)))
        return self._per_sample(self._flat.own_gradients, row, (x, y, sample_weight), at)

    def per_sample_gradient_norms(
        self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None
    ) -> Array:
        """The Euclidean norm of each of `per_sample_gradients`, which are not kept."""
        row = np.dtype(self.model.dtype)
        return self._per_sample(self._flat.own_norms, row, (x, y, sample_weight), at)

    def hessian_operator(
        self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None
    ) -> Any:
        """The Hessian as a float64 SciPy `LinearOperator`. It stays at the present weights."""
        return self._operator(self._flat.hvp_alone, (x, y, sample_weight), at)

    def gauss_newton_operator(
        self, x: Any, y: Any = None, *, at: Any = None, sample_weight: Any = None
    ) -> Any:
        """The Gauss-Newton matrix, as `hessian_operator` gives the Hessian."""
        return self._operator(self._flat.gauss_newton_alone, (x, y, sample_weight), at)

    def for_scipy(self, x: Any, y: Any = None, *, sample_weight: Any = None) -> ScipyObjective:
        """The objective on this data, for `minimize(f, f.x0, jac=True, hessp=f.hessp)`."""
        data = self._problem.reader.checked((x, y, sample_weight))
        functions = self._flat.gradient, self._flat.hvp_alone, self._flat.gauss_newton_alone
        bound = (functools.partial(self._flat.mean, function, *data) for function in functions)
        return ScipyObjective(self.model.get_flat(), *bound)

    def profile(self, x: Any, y: Any = None, v: Any = None, *, seconds: float = 1.0) -> Profile:
        """Time each kernel in `gradient` or, given `v`, in `hvp`."""
        if v is None:
            return self._flat.gradient.profile(x, y, None, None, seconds=seconds)
        return self._flat.hvp.profile(x, y, None, None, v, seconds=seconds)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("model", "loss") and vars(self).get(name, value) is not value:
            raise AttributeError(f"An objective's {name} is compiled in. Make a new one.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        options = {"penalty": self._problem.penalties} if self._problem.penalties else {}
        return call_text(type(self).__name__, [self.model, self.loss], options)

    def __reduce__(self) -> tuple[Any, ...]:
        options = {"penalty": self._problem.penalties, "comm": self._problem.comm}
        return functools.partial(Objective, **options), (self.model, self.loss)

    def _per_sample(self, function: Function, row: np.dtype, data: Arguments, at: Any) -> Array:
        size = Dataset(self._problem, *data).size
        if self._problem.mixes_samples(*data):
            raise ValueError(
                "A sample has no gradient of its own here: the network or the loss combines the "
                "samples of a batch. The loss must return a value for each sample, not their mean."
            )
        with self._problem.lock(*data):
            graph = self._problem.graph(function, *data, at)
            if graph and graph.outputs[0].rows:
                return np.asarray(function.whole(*data, at)[0])
            parts = function.in_parts(*data, at, samples=1)
            return np.fromiter((part[0] for part in parts), row, size)

    def _operator(self, function: Function, data: Arguments, at: Any) -> Any:
        at = self.model.get_flat() if at is None else np.array(at, self.model.dtype)
        self.model.internals.split(at)  # Refuses a wrong size now.
        product = functools.partial(
            self._flat.mean, function, *self._problem.reader.checked(data), at
        )
        return symmetric_operator(self.model.internals.size, product)


def _given(v: Any) -> Any:
    if v is None:
        raise ValueError("v is a vector with a value for each trainable weight, not None.")
    return v


def _unpickle(model: Model, loss: Score, penalties: Sequence[Penalty], comm: Any) -> Objective:
    """The pickles of 0.1.0 call this."""
    return Objective(model, loss, penalty=penalties, comm=comm)
