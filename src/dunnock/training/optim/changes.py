"""What an optimizer's rules make of one weight's gradient, for trainers and tensor code alike."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.graph.types import ShapeError, require
from dunnock.ops import leaves
from dunnock.ops.tensor import Tensor
from dunnock.training.optim.rules import Rule, Step


def change_for(rules: Sequence[Rule], gradient: Tensor, step: Step) -> Tensor:
    """What to subtract from the weight. The rules leave their new states with `step`."""
    direction = gradient
    for rule in rules:
        direction = rule(direction, step)
    change = step.rate * direction
    shape = (step.weight - change).shape
    require(shape == step.weight.shape, f"A rule for {step.name!r} gave shape {shape}.")
    return change


def factor_for(factors: Any, name: str, weights: Mapping[str, Tensor]) -> Tensor:
    """The part of some rates per element that is for `name`, which is one of the `weights`."""
    weight, names = weights[name], list(weights)
    if by_name := isinstance(factors, Mapping):
        if unknown := [key for key in factors if key not in weights]:
            raise ValueError(f"There are rates for {unknown}, but the weights are {names}.")
        factors = factors.get(name, 1.0)
    factor = factors if isinstance(factors, Tensor) else as_numbers(factors, "the rates")
    sizes = [math.prod(each.shape) for each in weights.values()]
    if not by_name and factor.shape == (sum(sizes),):
        start = sum(sizes[: names.index(name)])
        factor = factor[start : start + math.prod(weight.shape)].reshape(weight.shape)
    pairs = zip(factor.shape[::-1], weight.shape[::-1], strict=False)
    if factor.ndim > weight.ndim or any(given not in (1, extent) for given, extent in pairs):
        raise ShapeError(
            f"Rates of shape {factor.shape} don't fit {name!r}, which is {weight.shape}."
        )
    return leaves.asarray(factor, weight.dtype)


def axes_of(rate: Any) -> int:
    return rate.ndim if isinstance(rate, Tensor) else np.ndim(rate)
