"""Optimizers, each a short chain of rules, and each taking PyTorch's steps.

A rule is tensor code: `rule(direction, step) -> direction`. The first is given the gradient, and
the weight then moves by `-rate` times what the last returns.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dunnock.ops.arithmetic import expm1, sqrt, where
from dunnock.ops.tensor import Tensor
from dunnock.training.schedules import (
    Schedule,
    cosine_decay,
    exponential_decay,
    step_decay,
    warm_up,
)

__all__ = [
    "Optimizer",
    "Step",
    "adagrad",
    "adam",
    "adamw",
    "cosine_decay",
    "exponential_decay",
    "rmsprop",
    "sgd",
    "step_decay",
    "warm_up",
]

Rate = Any  # A number, a schedule, or what `Optimizer.scaled` takes.


@dataclass(frozen=True)
class Step:
    """What a rule knows about the update of one weight.

    It has the weight's `name`, and three tensors: the `weight`, the `rate`, and the `count` of this
    update, from 1, in float64.
    """

    name: str
    weight: Tensor
    rate: Tensor
    count: Tensor
    _make_state: Callable[[str, float], Tensor]
    _updates: dict[str, Tensor] = field(default_factory=dict)

    def state(self, name: str, *, initial: float = 0.0) -> Tensor:
        """An array like the weight that is kept between updates, and saved in checkpoints."""
        return self._make_state(name, initial)

    def update(self, name: str, value: Tensor) -> Tensor:
        """Set a state for the next update, and give the value back."""
        self._updates[name] = value
        return value


Rule = Callable[[Tensor, Step], Tensor]


class Optimizer:
    """A rate, or a schedule `f(updates so far)`, and the rules that find the direction."""

    def __init__(self, rate: Rate, *rules: Rule) -> None:
        per_element = isinstance(rate, dict) or (not callable(rate) and np.ndim(rate) > 0)
        self.rate: float | Schedule = 1.0 if per_element else rate
        self.factors: tuple[Any, ...] = (rate,) if per_element else ()
        self.rules = rules
        if not callable(self.rate):
            _require_between(0, math.inf, rate=self.rate)

    def scaled(self, factors: Any) -> Optimizer:
        """This optimizer with its rate multiplied element by element.

        `factors` is a number or an array that broadcasts to each weight, a dict of those by weight
        name, or one vector in the order of `get_flat`.
        """
        scaled = copy.copy(self)
        scaled.factors = (*self.factors, factors)
        return scaled


def _require_between(low: float, high: float, **settings: float) -> None:
    for name, value in settings.items():
        if not low <= value < high:
            raise ValueError(f"The {name} must be at least {low} and below {high}, not {value}.")


def _decay(direction: Tensor, step: Step, strength: float) -> Tensor:
    return direction + strength * step.weight if strength else direction


def _velocity(
    direction: Tensor, step: Step, momentum: float, dampening: float, nesterov: bool
) -> Tensor:
    if not momentum:
        return direction
    share = where(step.count == 1, 1, 1 - dampening).astype(direction.dtype) if dampening else 1
    velocity = step.update("velocity", momentum * step.state("velocity") + share * direction)
    return direction + momentum * velocity if nesterov else velocity


def average(step: Step, name: str, value: Tensor, keep: float) -> Tensor:
    return step.update(name, keep * step.state(name) + (1 - keep) * value)


def by_sum_of_squares(direction: Tensor, step: Step, initial: float, epsilon: float) -> Tensor:
    squares = step.update("squares", step.state("squares", initial=initial) + direction**2)
    return direction / (sqrt(squares) + epsilon)


def by_mean_square(
    direction: Tensor, step: Step, alpha: float, epsilon: float, centered: bool
) -> Tensor:
    spread = average(step, "mean_square", direction**2, alpha)
    if centered:
        spread = spread - average(step, "mean", direction, alpha) ** 2
    return direction / (sqrt(spread) + epsilon)


def _by_moments(
    direction: Tensor, step: Step, betas: tuple[float, float], epsilon: float
) -> Tensor:
    def correction(beta: float) -> Tensor:
        """1 / (1 - beta ** count), which undoes the averages' start at zero."""
        return (-1 / expm1(step.count * math.log(max(beta, 1e-300)))).astype(direction.dtype)

    mean = average(step, "mean", direction, betas[0])
    mean_square = average(step, "mean_square", direction**2, betas[1])
    return mean * correction(betas[0]) / (sqrt(mean_square) * sqrt(correction(betas[1])) + epsilon)


@dataclass(frozen=True)
class EarlyEpsilonAdam:
    """Adam as Caffe and scikit-learn have it. Unlike PyTorch, they add `epsilon` before they
    correct for the averages' start at zero."""

    betas: tuple[float, float]
    epsilon: float

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        first, second = self.betas
        mean = average(step, "mean", direction, first)
        mean_square = average(step, "mean_square", direction**2, second)
        correction = sqrt(1 - second**step.count) / (1 - first**step.count)
        return mean * correction.astype(direction.dtype) / (sqrt(mean_square) + self.epsilon)


def _weight_decay(strength: float) -> Rule:
    _require_between(0, math.inf, weight_decay=strength)
    return partial(_decay, strength=strength)


def with_momentum(momentum: float, dampening: float = 0.0, nesterov: bool = False) -> Rule:
    _require_between(0, 1, momentum=momentum, dampening=dampening)
    if nesterov and (not momentum or dampening):
        raise ValueError("Nesterov's method needs a momentum, and no dampening.")
    return partial(_velocity, momentum=momentum, dampening=dampening, nesterov=nesterov)


def _moments(betas: tuple[float, float], epsilon: float) -> Rule:
    _require_between(0, 1, first_beta=betas[0], second_beta=betas[1])
    return partial(_by_moments, betas=betas, epsilon=epsilon)


def sgd(
    rate: Rate,
    *,
    momentum: float = 0.0,
    dampening: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Gradient descent. A momentum makes it follow `momentum * velocity + gradient`."""
    velocity = with_momentum(momentum, dampening, nesterov)
    return Optimizer(rate, _weight_decay(weight_decay), velocity)


def adagrad(
    rate: Rate = 1e-2, *, initial: float = 0.0, epsilon: float = 1e-10, weight_decay: float = 0.0
) -> Optimizer:
    """Duchi et al. (2011). The sum of squared gradients starts at `initial`."""
    scale = partial(by_sum_of_squares, initial=initial, epsilon=epsilon)
    return Optimizer(rate, _weight_decay(weight_decay), scale)


def rmsprop(
    rate: Rate = 1e-2,
    *,
    alpha: float = 0.99,
    epsilon: float = 1e-8,
    momentum: float = 0.0,
    centered: bool = False,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Divides by the root of the gradient's mean square, which keeps `alpha` of its old value."""
    _require_between(0, 1, alpha=alpha)
    scale = partial(by_mean_square, alpha=alpha, epsilon=epsilon, centered=centered)
    return Optimizer(rate, _weight_decay(weight_decay), scale, with_momentum(momentum))


def adam(
    rate: Rate = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Kingma and Ba (2015). The weight decay is added to the gradient."""
    return Optimizer(rate, _weight_decay(weight_decay), _moments(betas, epsilon))


def adamw(
    rate: Rate = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 1e-2,
) -> Optimizer:
    """Loshchilov and Hutter (2019). The weight decay bypasses the moments."""
    return Optimizer(rate, _moments(betas, epsilon), _weight_decay(weight_decay))
