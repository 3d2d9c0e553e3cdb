"""Optimizers, each a short chain of rules, and each taking PyTorch's steps.

A rule is tensor code: `rule(direction, step) -> direction`. The first is given the gradient, and
the weight then moves by `-rate` times what the last returns.
"""

from dunnock.system.pickling import publish
from dunnock.training.optim.optimizers import Optimizer, adagrad, adam, adamw, rmsprop, sgd
from dunnock.training.optim.rules import (
    EarlyEpsilonAdam,
    Step,
    _by_moments,
    _decay,
    _velocity,
    by_mean_square,
    by_sum_of_squares,
)
from dunnock.training.optim.schedules import (
    _CosineDecay,
    _ExponentialDecay,
    _OnPlateau,
    _StepDecay,
    _WarmUp,
    cosine_decay,
    exponential_decay,
    on_plateau,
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
    "on_plateau",
    "rmsprop",
    "sgd",
    "step_decay",
    "warm_up",
]


# Pickles name these, so they keep their names, underscores included.
_RULES = _decay, _velocity, _by_moments, by_mean_square, by_sum_of_squares, EarlyEpsilonAdam
_SCHEDULES = _CosineDecay, _ExponentialDecay, _OnPlateau, _StepDecay, _WarmUp
publish("dunnock.optim", globals(), *_RULES, *_SCHEDULES)
