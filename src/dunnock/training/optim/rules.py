"""Update rules: tensor code from a gradient, or the last rule's result, to a direction."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from dunnock.graph.types import require
from dunnock.ops.arithmetic import expm1, log, maximum, sqrt, where
from dunnock.ops.tensor import Operand, Tensor


@dataclass(frozen=True)
class Step:
    """What a rule knows about the update of one weight.

    It has the weight's `name`, and three tensors: the `weight`, the `rate`, and the `count` of this
    update, from 1, in float64. If the weight is `sparse`, they and the states are the rows read.
    """

    name: str
    weight: Tensor
    rate: Tensor
    count: Tensor
    _make_state: Callable[[str, float], Tensor]
    _updates: dict[str, Tensor]
    sparse: bool = False

    def state(self, name: str, *, initial: float = 0.0) -> Tensor:
        """An array like the weight that is kept between updates, and saved in checkpoints."""
        return self._make_state(name, initial)

    def update(self, name: str, value: Tensor) -> Tensor:
        """Set a state for the next update, and give the value back."""
        shape = value.shape
        require(shape == self.weight.shape, f"A rule for {self.name!r} gave shape {shape}.")
        self._updates[name] = value
        return value


Rule = Callable[[Tensor, Step], Tensor]


def may_be_nonzero(setting: Operand) -> bool:
    return isinstance(setting, Tensor) or bool(setting)


def _decay(direction: Tensor, step: Step, strength: Operand) -> Tensor:
    return direction + strength * step.weight if may_be_nonzero(strength) else direction


def _velocity(
    direction: Tensor, step: Step, momentum: Operand, dampening: Operand, nesterov: bool
) -> Tensor:
    if not may_be_nonzero(momentum):
        return direction
    share: Operand = 1
    if may_be_nonzero(dampening):
        undamped = (step.count == 1) | (momentum == 0)
        share = where(undamped, 1, 1 - dampening).astype(direction.dtype)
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
    if centered:  # With a steady gradient, rounding can take the difference below zero.
        spread = maximum(spread - average(step, "mean", direction, alpha) ** 2, 0)
    return direction / (sqrt(spread) + epsilon)


def _unbiased(step: Step, beta: Operand) -> Tensor:
    """Adam's bias correction, `1 - beta ** count`."""
    if isinstance(beta, Tensor):
        return -expm1(step.count * log(maximum(beta.astype("float64"), 1e-300)))
    return -expm1(step.count * math.log(max(beta, 1e-300)))


def _by_moments(
    direction: Tensor, step: Step, betas: tuple[float, float], epsilon: float
) -> Tensor:
    if step.sparse:
        return EarlyEpsilonAdam(betas, epsilon)(direction, step)

    def correction(beta: float) -> Tensor:
        return (1 / _unbiased(step, beta)).astype(direction.dtype)

    mean = average(step, "mean", direction, betas[0])
    mean_square = average(step, "mean_square", direction**2, betas[1])
    return mean * correction(betas[0]) / (sqrt(mean_square) * sqrt(correction(betas[1])) + epsilon)


@dataclass(frozen=True)
class EarlyEpsilonAdam:
    """Adam as Caffe, scikit-learn and PyTorch's `SparseAdam` have it: they add `epsilon` before
    they correct for the averages' start at zero."""

    betas: tuple[float, float]
    epsilon: float

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        first, second = self.betas
        mean = average(step, "mean", direction, first)
        mean_square = average(step, "mean_square", direction**2, second)
        correction = sqrt(_unbiased(step, second)) / _unbiased(step, first)
        return mean * correction.astype(direction.dtype) / (sqrt(mean_square) + self.epsilon)
