"""Learning-rate schedules: functions of the number of updates so far. Any such function will do.

These are tensor code too, for `Optimizer.update`, where the number is a tensor.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any

from dunnock.graph.printing import call_text
from dunnock.graph.types import positive
from dunnock.ops import arithmetic
from dunnock.ops.tensor import Operand, Tensor

RateSchedule = Callable[[Any], Any]


def _clip(x: Operand, low: float, high: float) -> Operand:
    return arithmetic.clip(x, low, high) if isinstance(x, Tensor) else min(max(x, low), high)


def _cos(x: Operand) -> Operand:
    return arithmetic.cos(x) if isinstance(x, Tensor) else math.cos(x)


class _Printed:
    def __repr__(self: Any) -> str:
        """As the call of the function that makes it."""
        name = re.sub("(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower().lstrip("_")
        return call_text(name, [], {each.name: getattr(self, each.name) for each in fields(self)})


@dataclass(frozen=True, repr=False)
class _StepDecay(_Printed):
    rate: float
    at: int | tuple[int, ...]
    factor: float

    def __call__(self, updates: Operand) -> Operand:
        at = self.at
        drops = updates // at if isinstance(at, int) else sum(updates >= each for each in at)
        return self.rate * self.factor**drops


@dataclass(frozen=True, repr=False)
class _ExponentialDecay(_Printed):
    rate: float
    factor: float
    every: int

    def __call__(self, updates: Operand) -> Operand:
        return self.rate * self.factor ** (updates / self.every)


@dataclass(frozen=True, repr=False)
class _CosineDecay(_Printed):
    rate: float
    updates: int
    final: float

    def __call__(self, updates: Operand) -> Operand:
        left = (1 + _cos(math.pi * _clip(updates / self.updates, 0, 1))) / 2
        return self.final + (self.rate - self.final) * left


@dataclass(frozen=True, repr=False)
class _WarmUp(_Printed):
    then: float | RateSchedule
    updates: int

    def __call__(self, updates: Operand) -> Operand:
        since = _clip(updates - self.updates, 0, math.inf)
        rate = self.then(since) if callable(self.then) else self.then
        return rate * _clip((updates + 1) / self.updates, 0, 1)


@dataclass
class Plateau:
    """How the epochs' losses have gone, for the schedules with one patience."""

    best: float = math.inf
    waited: int = 0
    drops: int = 0

    def observe(self, loss: float, patience: int) -> None:
        self.waited = 0 if loss < self.best else self.waited + 1
        self.best = min(self.best, loss)
        if self.waited >= patience:
            self.waited, self.drops = 0, self.drops + 1


# By patience, for the trainer that is asking for a rate. They can't be in the schedule, which
# trainers may share, or be an argument, since any function of the updates may wrap it.
plateaus: ContextVar[dict[int, Plateau] | None] = ContextVar("plateaus", default=None)


@dataclass(frozen=True, repr=False)
class _OnPlateau(_Printed):
    rate: float | RateSchedule
    factor: float
    patience: int

    def __call__(self, updates: Operand) -> Operand:
        if isinstance(updates, Tensor):
            raise ValueError("on_plateau follows the epochs of fit, so only a Trainer can use it.")
        known = plateaus.get()
        drops = 0 if known is None else known.setdefault(self.patience, Plateau()).drops
        return (self.rate(updates) if callable(self.rate) else self.rate) * self.factor**drops


def on_plateau(
    rate: float | RateSchedule, *, factor: float = 0.5, patience: int = 2
) -> RateSchedule:
    """A rate that is multiplied by `factor` after each `patience` epochs with no better loss.

    It follows `fit`'s validation loss, or its training loss if there is no validation.
    """
    if not 0 < factor < 1:
        raise ValueError(f"The factor must be between 0 and 1, not {factor}.")
    if not callable(rate) and not 0 <= rate < math.inf:
        raise ValueError(f"The rate must be at least 0 and finite, not {rate}.")
    return _OnPlateau(rate, factor, positive(patience, "The patience") if patience else 1)


def step_decay(rate: float, at: int | Sequence[int], *, factor: float = 0.1) -> RateSchedule:
    """`rate`, multiplied by `factor` every `at` updates, or at each of a list of them."""
    when = tuple(at) if isinstance(at, Sequence) else positive(at, "The interval")
    return _StepDecay(rate, when, factor)


def exponential_decay(rate: float, factor: float, *, every: int = 1) -> RateSchedule:
    """`rate * factor ** (updates / every)`."""
    return _ExponentialDecay(rate, factor, positive(every, "The interval"))


def cosine_decay(rate: float, updates: int, *, final: float = 0.0) -> RateSchedule:
    """Half a cosine from `rate` down to `final` over `updates`, and `final` from then on."""
    return _CosineDecay(rate, positive(updates, "The number of updates"), final)


def warm_up(then: float | RateSchedule, updates: int) -> RateSchedule:
    """A straight line up to a rate over `updates`. A schedule `then` starts where the line ends."""
    return _WarmUp(then, positive(updates, "The number of updates"))
