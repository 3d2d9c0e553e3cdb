"""One step of Hessian-free optimization (Martens, 2010), as a function of plain vectors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dunnock.graph.types import Array
from dunnock.training.hessian_free.conjugate_gradients import Iterate, dot, minimise_quadratic

_WARM_START = 0.95
_DAMPING_FACTOR = 1.5
# A run that has converged would otherwise raise the damping until it overflowed.
_DAMPING_RANGE = 1e-12, 1e12
_SUFFICIENT_SHARE = 0.01  # Armijo's condition: of the decrease that the gradient predicts.
_HALVINGS = 20


@dataclass(frozen=True)
class NewtonStep:
    move: Array
    damping: float  # For the next step.
    solution: Array  # Where the next step's conjugate gradients start from.
    iterations: int


def newton_step(
    loss: float,
    gradient: Array,
    curvature: Callable[[Array], Array],
    loss_after: Callable[[Array], float],
    damping: float,
    solution: Array,
    limit: int,
) -> NewtonStep:
    """A move that lowers the loss or, if none is found, no move and more damping."""

    def trial(move: Array) -> float:
        found = loss_after(move)
        return found if math.isfinite(found) else math.inf

    iterates = minimise_quadratic(
        lambda v: curvature(v) + damping * v, gradient, _WARM_START * solution, limit
    )
    chosen, reached = _backtrack(iterates, trial)

    # Levenberg-Marquardt: adapt the damping to the ratio of actual to predicted reduction.
    predicted = chosen.value - 0.5 * damping * dot(chosen.point, chosen.point)
    ratio = (reached - loss) / predicted if predicted < 0 else 0
    damping *= _DAMPING_FACTOR if ratio < 0.25 else 1 / _DAMPING_FACTOR if ratio > 0.75 else 1
    damping = float(np.clip(damping, *_DAMPING_RANGE))

    move, last = chosen.point, iterates[-1]
    for _ in range(_HALVINGS):
        if (derivative := dot(gradient, move)) >= 0:
            break
        if reached <= loss + _SUFFICIENT_SHARE * derivative:
            return NewtonStep(move, damping, last.point, last.number)
        move = move / 2
        reached = trial(move)
    return NewtonStep(np.zeros_like(move), damping, np.zeros_like(move), last.number)


def _backtrack(iterates: list[Iterate], trial: Callable[[Array], float]) -> tuple[Iterate, float]:
    """CG backtracking: late iterates overfit the sample, so go back while the loss improves."""
    best, lowest = iterates[-1], trial(iterates[-1].point)
    for earlier in reversed(iterates[:-1]):
        loss = trial(earlier.point)
        if loss > lowest:
            break
        best, lowest = earlier, loss
    return best, lowest
