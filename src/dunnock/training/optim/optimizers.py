"""`Optimizer`, and the built-in chains of rules."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, Protocol

import numpy as np

from dunnock.graph.printing import call_text, short
from dunnock.training.optim.rules import (
    Rule,
    _by_moments,
    _decay,
    _velocity,
    by_mean_square,
    by_sum_of_squares,
)
from dunnock.training.optim.schedules import RateSchedule

Rate = Any  # A number, a schedule, or what `Optimizer.scaled` takes.
Options = ParamSpec("Options")


class RateUser(Protocol):
    def follow(self, optimizer: Optimizer) -> None:
        """Take the optimizer's new rate."""


# Kept outside the optimizers, so that a copy or a pickle of one has none.
users: weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[RateUser]] = weakref.WeakKeyDictionary()
_FIXED = (
    *("lr", "learning_rate", "momentum", "dampening", "nesterov", "weight_decay", "initial"),
    *("alpha", "centered", "betas", "epsilon", "eps"),
)


class Optimizer:
    """A rate, or a schedule `f(updates so far)`, and the rules that find the direction.

    Assigning a number or a schedule to `rate` takes effect at the next step.
    """

    _made_by: tuple[str, dict[str, Any]] | None = None

    def __init__(self, rate: Rate, *rules: Rule) -> None:
        per_element = isinstance(rate, dict) or (not callable(rate) and np.ndim(rate) > 0)
        self.rate: float | RateSchedule = 1.0 if per_element else rate
        self.factors: tuple[Any, ...] = (rate,) if per_element else ()
        self.rules = rules

    def __setattr__(self, name: str, value: Any) -> None:
        if (name in _FIXED and type(self) is Optimizer) or (
            name in ("rules", "factors") and users.get(self)
        ):
            raise AttributeError(
                f"Setting an optimizer's {name} would have no effect. Only its .rate can change."
            )
        if name == "rate" and not callable(value):
            if isinstance(value, dict | str | None) or np.ndim(value):
                raise ValueError(f"A rate is a number or a schedule, not {short(value)}.")
            _require_between(0, math.inf, rate=value)
        super().__setattr__(name, value)
        for user in list(users.get(self, ())) if name == "rate" else ():
            user.follow(self)

    def __repr__(self) -> str:
        name, options = self._made_by or (type(self).__name__, {})
        text = call_text(name, [self.rate, *(() if self._made_by else self.rules)], options)
        return text + "".join(f".scaled({short(each)})" for each in self.factors)

    def scaled(self, factors: Any) -> Optimizer:
        """This optimizer with its rate multiplied element by element.

        `factors` is a number or an array that broadcasts to each weight, a dict of those by weight
        name, or one vector in the order of `get_flat`.
        """
        scaled = copy.copy(self)
        scaled.factors = (*self.factors, factors)
        return scaled


def _printed(make: Callable[Options, Optimizer]) -> Callable[Options, Optimizer]:
    """Have an optimizer print as the call that made it, with its present rate."""

    @wraps(make)
    def call(*given: Options.args, **options: Options.kwargs) -> Optimizer:
        optimizer = make(*given, **options)
        settings = {name: value for name, value in options.items() if name != "rate"}
        vars(optimizer)["_made_by"] = make.__name__, settings
        return optimizer

    return call


def _require_between(low: float, high: float, **settings: float) -> None:
    for name, value in settings.items():
        if not low <= value < high:
            raise ValueError(f"The {name} must be at least {low} and below {high}, not {value}.")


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


@_printed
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


@_printed
def adagrad(
    rate: Rate = 1e-2, *, initial: float = 0.0, epsilon: float = 1e-10, weight_decay: float = 0.0
) -> Optimizer:
    """Duchi et al. (2011). The sum of squared gradients starts at `initial`."""
    scale = partial(by_sum_of_squares, initial=initial, epsilon=epsilon)
    return Optimizer(rate, _weight_decay(weight_decay), scale)


@_printed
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


@_printed
def adam(
    rate: Rate = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Kingma and Ba (2015). The weight decay is added to the gradient."""
    return Optimizer(rate, _weight_decay(weight_decay), _moments(betas, epsilon))


@_printed
def adamw(
    rate: Rate = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 1e-2,
) -> Optimizer:
    """Loshchilov and Hutter (2019). The weight decay bypasses the moments."""
    return Optimizer(rate, _moments(betas, epsilon), _weight_decay(weight_decay))
