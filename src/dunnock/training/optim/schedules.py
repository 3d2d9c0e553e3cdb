"""Learning-rate schedules: functions of the number of updates so far. Any such function will do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dunnock.graph.types import positive

RateSchedule = Callable[[int], float]


@dataclass(frozen=True)
class _StepDecay:
    rate: float
    at: int | tuple[int, ...]
    factor: float

    def __call__(self, updates: int) -> float:
        at = self.at
        drops = updates // at if isinstance(at, int) else sum(updates >= each for each in at)
        return self.rate * self.factor**drops


@dataclass(frozen=True)
class _ExponentialDecay:
    rate: float
    factor: float
    every: int

    def __call__(self, updates: int) -> float:
        return self.rate * math.pow(self.factor, updates / self.every)


@dataclass(frozen=True)
class _CosineDecay:
    rate: float
    updates: int
    final: float

    def __call__(self, updates: int) -> float:
        left = (1 + math.cos(math.pi * min(updates / self.updates, 1))) / 2
        return self.final + (self.rate - self.final) * left


@dataclass(frozen=True)
class _WarmUp:
    then: float | RateSchedule
    updates: int

    def __call__(self, updates: int) -> float:
        rate = self.then(max(updates - self.updates, 0)) if callable(self.then) else self.then
        return rate * min((updates + 1) / self.updates, 1)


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
