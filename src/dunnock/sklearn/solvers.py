"""The loops that fit an estimator. They stop, and draw random numbers, as scikit-learn's do."""

from __future__ import annotations

import functools
import itertools
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize, sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split

from dunnock.graph.types import Array
from dunnock.model.inputs import Input
from dunnock.model.model import Model
from dunnock.sklearn import perceptron
from dunnock.training.losses.penalties import l2
from dunnock.training.objective import Objective
from dunnock.training.optim.optimizers import Optimizer
from dunnock.training.optim.rules import EarlyEpsilonAdam, Rule
from dunnock.training.optim.updater import Updater
from dunnock.training.problem import Problem
from dunnock.training.stepper import Stepper

_AUTOMATIC_BATCH = 200
_LOWEST_ADAPTIVE_RATE = 1e-6
_ELEMENTS_AT_ONCE = 2**18  # Shuffled and made dense together.


def _copy_out(model: Model, estimator: Any) -> None:
    weights, layers = model.get_weights(), range(estimator.n_layers_ - 1)
    estimator.coefs_ = [weights[f"{number}.weight"] for number in layers]
    estimator.intercepts_ = [weights[f"{number}.bias"] for number in layers]


def _rows(x: Any, indices: Array) -> Array:
    return x[indices].toarray() if sparse.issparse(x) else x.take(indices, 0)


def lbfgs(estimator: Any, x: Any, target: Array) -> None:
    net = perceptron.Perceptron(estimator.coefs_, estimator.intercepts_, estimator.activation)
    model, weights = Model(net, Input(x.shape[1]), dtype=target.dtype), target[:, -1]
    loss = partial(perceptron.row_losses, estimator.out_activation_)
    objective = Objective(model, loss, penalty=l2(estimator.alpha / 2 / float(weights.sum())))
    x = x.toarray() if sparse.issparse(x) else x
    y, weights = target[:, :-1].copy(), weights / weights.mean()

    def evaluate(flat: Array) -> tuple[float, Array]:
        value, gradient = objective.gradient(x, y, at=flat, sample_weight=weights)
        return value, gradient.astype(float)

    limits = {"maxfun": estimator.max_fun, "maxiter": estimator.max_iter, "gtol": estimator.tol}
    start = model.get_flat().astype(float)
    found = optimize.minimize(evaluate, start, method="L-BFGS-B", jac=True, options=limits)
    if not np.isfinite(found.fun):
        raise FloatingPointError
    if not found.success:
        warnings.warn(
            f"lbfgs failed to converge: {found.message}", ConvergenceWarning, stacklevel=4
        )
    model.set_flat(found.x)
    _copy_out(model, estimator)
    estimator.n_iter_, estimator.loss_ = min(found.nit, estimator.max_iter), found.fun


@functools.lru_cache(maxsize=8)
def _shared_stepper(
    thread: int, sizes: tuple[int, ...], dtype: Any, activation: str, link: str, rule: Rule
) -> tuple[Stepper, perceptron.Rate]:
    """Tracing takes longer than a small fit, so a thread's estimators of one shape share a step."""
    weights = [np.zeros(shape) for shape in itertools.pairwise(sizes)]
    net = perceptron.Penalised(weights, [each[0] for each in weights], activation)
    model, rate = Model(net, Input(sizes[0]), seed=0, dtype=dtype), perceptron.Rate(0)
    problem = Problem(model, partial(perceptron.batch_loss, link), None, None)
    return Stepper(problem, Updater(model.internals, Optimizer(rate, rule), None)), rate


class Stochastic:
    """Adam or SGD, with the state that `partial_fit` carries from one call to the next."""

    stalled = 0  # Epochs since the score last improved by `tol`.

    def __init__(self, estimator: Any) -> None:
        betas = float(estimator.beta_1), float(estimator.beta_2)
        self.rule: Rule = (
            EarlyEpsilonAdam(betas, float(estimator.epsilon))
            if estimator.solver == "adam"
            else perceptron.Momentum(float(estimator.momentum), estimator.nesterovs_momentum)
        )
        self.rate = estimator.learning_rate_init
        self.state: dict[str, Array] = {}

    def run(
        self,
        estimator: Any,
        x: Any,
        y: Array,
        target: Array,
        random: Any,
        score: Callable[..., float],
        *,
        once: bool,
    ) -> None:
        """`score(x, y, weights)` is the estimator's, for early stopping."""
        sizes = x.shape[1], *map(len, estimator.intercepts_)
        kind = target.dtype, estimator.activation, estimator.out_activation_, self.rule
        stepper, rate = _shared_stepper(threading.get_ident(), sizes, *kind)
        model, state = stepper.problem.model, stepper.updater.state
        stepper.updater.reset()
        state.set(self.state)
        model.set_weights(
            {f"{number}.weight": each for number, each in enumerate(estimator.coefs_)}
            | {f"{number}.bias": each for number, each in enumerate(estimator.intercepts_)}
            | {"alpha": estimator.alpha}
        )
        order, held_out = np.arange(len(target)), None
        if estimator.early_stopping:
            order, held = _split(estimator, y, random)
            held_out = x[held], y[held], target[held, -1]
        if estimator.batch_size != "auto" and estimator.batch_size > len(order):
            warnings.warn(
                "`batch_size` is over the number of samples, so it is clipped.", stacklevel=4
            )
        best = model.get_weights()
        estimator.n_iter_ = 0
        try:
            for _ in range(1 if once else estimator.max_iter):
                order = order[random.permutation(len(order))] if estimator.shuffle else order
                rate.value = self.rate
                estimator.loss_ = _epoch(stepper, x, target, order, estimator.batch_size)
                estimator.loss_curve_.append(estimator.loss_)
                estimator.n_iter_ += 1
                estimator.t_ += len(order)
                if estimator.verbose:
                    print(f"Iteration {estimator.n_iter_}, loss = {estimator.loss_:.8f}")
                if self._is_best(estimator, model, held_out, score) and held_out:
                    best = model.get_weights()
                if self._should_stop(estimator) or once:
                    break
            else:
                message = f"The loss had not converged after max_iter={estimator.max_iter} epochs."
                warnings.warn(message, ConvergenceWarning, stacklevel=4)
        except KeyboardInterrupt:
            warnings.warn("Training was interrupted, and keeps what it had learned.", stacklevel=4)
        if held_out:
            model.set_weights(best)
        self.state = state.get()
        _copy_out(model, estimator)

    def _is_best(
        self,
        estimator: Any,
        model: Model,
        held_out: tuple[Any, Array, Array] | None,
        scorer: Callable[..., float],
    ) -> bool:
        """Record the epoch's score, and count the epochs since it last gained `tol`."""
        if held_out:
            _copy_out(model, estimator)
            score = scorer(*held_out)
            estimator.validation_scores_.append(score)
            gain = score - estimator.best_validation_score_
            estimator.best_validation_score_ = max(score, estimator.best_validation_score_)
            if estimator.verbose:
                print(f"Validation score: {score:f}")
        else:
            gain = estimator.best_loss_ - estimator.loss_
            estimator.best_loss_ = min(estimator.loss_, estimator.best_loss_)
        self.stalled = self.stalled + 1 if gain < estimator.tol else 0
        return gain > 0

    def _should_stop(self, estimator: Any) -> bool:
        """Move the rate on, and say whether a stall has ended the run."""
        schedule = estimator.learning_rate if estimator.solver == "sgd" else "constant"
        if schedule == "invscaling":
            self.rate = estimator.learning_rate_init / (estimator.t_ + 1) ** estimator.power_t
        if self.stalled <= estimator.n_iter_no_change:
            return False
        if schedule != "adaptive" or self.rate <= _LOWEST_ADAPTIVE_RATE:
            return True
        self.rate /= 5
        self.stalled = 0
        return False


def _epoch(stepper: Stepper, x: Any, target: Array, order: Array, batch_size: Any) -> float:
    size = _AUTOMATIC_BATCH if batch_size == "auto" else batch_size
    block = size * max(_ELEMENTS_AT_ONCE // (size * x.shape[1]), 1)
    step, total = stepper.plain_step, 0.0
    for first in range(0, len(order), block):
        inputs, targets = (_rows(each, order[first : first + block]) for each in (x, target))
        for start in range(0, len(inputs), size):
            batch = inputs[start : start + size]
            total += step(batch, targets[start : start + size]) * len(batch)
    return total / len(order)


def _split(estimator: Any, y: Array, random: Any) -> tuple[Array, Array]:
    binary = estimator.out_activation_ == "logistic" and estimator.n_outputs_ == 1
    kept, held = train_test_split(
        np.arange(len(y)),
        test_size=estimator.validation_fraction,
        random_state=random,
        stratify=y if binary else None,
    )
    if len(held) < 2:
        raise ValueError("The validation set is too small. Raise validation_fraction.")
    return kept, held
