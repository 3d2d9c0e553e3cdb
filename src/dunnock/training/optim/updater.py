"""An optimizer bound to a model: its state, and the tensor code of one update."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.graph.node import made_for
from dunnock.graph.types import ShapeError, require
from dunnock.model.state import ModelState
from dunnock.ops import arithmetic, control, leaves, scope
from dunnock.ops.tensor import Operand, Tensor
from dunnock.runtime.variables import Variables
from dunnock.training.globs import matching
from dunnock.training.optim.optimizers import Optimizer
from dunnock.training.optim.rules import Step

Optimizers = Optimizer | Mapping[str, Optimizer | None]
Updates = list[tuple[Tensor, Tensor]]


class Updater:
    def __init__(self, model: ModelState, optimizers: Optimizers, clip_norm: float | None) -> None:
        if clip_norm is not None and not 0 < clip_norm < math.inf:
            raise ValueError(f"clip_norm must be a positive number, not {clip_norm}.")
        self.model = model
        self.assigned = _assign(optimizers, model.trainable)
        self.state = Variables(model.weights.lock, model.weights.xp)
        self.count = self.state.add("updates", 0, "int64")

        self._rates = Variables(self.state.lock)
        self._clip_norm = (
            None if clip_norm is None else self._rates.add("clip_norm", clip_norm, "float64")
        )
        self._numbers = {
            each: str(n) for n, each in enumerate(dict.fromkeys(self.assigned.values()))
        }
        self.schedules = []
        for optimizer, number in self._numbers.items():
            self._rates.add(number, 0 if callable(optimizer.rate) else optimizer.rate, model.dtype)
            if callable(optimizer.rate):
                self.schedules.append((optimizer.rate, self._rates.arrays[number]))

        # Tracing once makes the state, so a checkpoint can be restored before any step.
        self._initial: dict[str, float] = {"updates": 0}
        with scope.entered(scope.Scope(model.dtype)):
            self.updates({name: model.weights.tensors[name] for name in self.assigned})

    @property
    def updates_so_far(self) -> int:
        return int(self.state.arrays["updates"])

    def set_rates(self) -> None:
        for schedule, cell in self.schedules:
            rate = float(schedule(self.updates_so_far))
            if not math.isfinite(rate):
                raise FloatingPointError(f"The schedule gave the rate {rate}. Nothing was changed.")
            cell[...] = rate

    def reset(self) -> None:
        arrays = self.state.arrays
        self.state.set({n: np.broadcast_to(x, arrays[n].shape) for n, x in self._initial.items()})

    @made_for("update")
    def updates(self, gradients: Mapping[str, Tensor]) -> Updates:
        """The new weights and state. They carry a check that the gradient is finite."""
        gradients = {name: gradients[name] for name in self.assigned}
        if self._clip_norm is None:
            size = nan_unless_finite(gradients)
        else:  # In float64, the squares of a huge but finite gradient don't overflow.
            size = arithmetic.sqrt(
                sum((g.astype("float64") ** 2).sum() for g in gradients.values())
            )
            factor = arithmetic.minimum(self._clip_norm / (size + 1e-6), 1).astype(self.model.dtype)
            gradients = {name: gradient * factor for name, gradient in gradients.items()}
        updates = [(self.count, require_finite(self.count + 1, size, "gradient"))]
        for name, gradient in gradients.items():
            updates += self._update(name, gradient)
        return updates

    def _update(self, name: str, direction: Tensor) -> Updates:
        optimizer, weight = self.assigned[name], self.model.weights.tensors[name]
        make_state = functools.partial(self._state_for, name)
        rate = self._rates.tensors[self._numbers[optimizer]]
        for factors in optimizer.factors:
            rate = rate * self._factor(factors, name)
        states: dict[str, Tensor] = {}
        step = Step(name, weight, rate, (self.count + 1).astype("float64"), make_state, states)
        for rule in optimizer.rules:
            direction = rule(direction, step)
        new = {make_state(state, 0): value for state, value in states.items()}
        new[weight] = weight - rate * direction
        for value in new.values():
            require(value.shape == weight.shape, f"A rule for {name!r} gave shape {value.shape}.")
        return [(old, value.astype(old.dtype)) for old, value in new.items()]

    def _state_for(self, weight: str, state: str, initial: float) -> Tensor:
        name, like = f"{weight}/{state}", self.model.weights.arrays[weight]
        self._initial.setdefault(name, initial)
        return self.state.add(name, np.broadcast_to(initial, like.shape), self.model.dtype)

    def _factor(self, factors: Any, name: str) -> Tensor:
        weights, names = self.model.weights, self.model.trainable
        if isinstance(factors, Mapping):
            if unknown := [key for key in factors if key not in names]:
                raise ValueError(f"There are rates for {unknown}, but the weights are {names}.")
            factors = factors.get(name, 1.0)
        elif np.shape(factors) == (weights.size(names),):
            factors = weights.split(np.asarray(factors), names)[name]
        array, shape = as_numbers(factors, "the rates"), weights.arrays[name].shape
        pairs = zip(array.shape[::-1], shape[::-1], strict=False)
        if array.ndim > len(shape) or any(given not in (1, extent) for given, extent in pairs):
            raise ShapeError(f"Rates of shape {array.shape} don't fit {name!r}, which is {shape}.")
        return leaves.constant(array, self.model.dtype)


def _assign(optimizers: Optimizers, names: list[str]) -> dict[str, Optimizer]:
    """Each weight's optimizer: that of the first glob it matches. `None` leaves it out."""
    by_glob = optimizers if isinstance(optimizers, Mapping) else {"*": optimizers}
    if not names:
        raise ValueError("The model has no trainable weights.")
    chosen: dict[str, Optimizer | None] = {}
    for pattern, optimizer in by_glob.items():
        if not isinstance(optimizer, Optimizer | None) or optimizers is None:
            raise TypeError(
                f"Expected an optimizer, such as dn.optim.adam(1e-3), not {optimizer!r}."
            )
        chosen = dict.fromkeys(matching(pattern, names), optimizer) | chosen
    if unmatched := [name for name in names if name not in chosen]:
        raise ValueError(
            f"No glob matches {unmatched}. End with '*': an optimizer, or None to freeze."
        )
    return {name: optimizer for name in names if (optimizer := chosen[name]) is not None}


def nan_unless_finite(gradients: Mapping[str, Tensor]) -> Tensor:
    """Zero if every element is finite, and NaN otherwise."""
    return leaves.as_tensor(sum((gradient * 0).sum() for gradient in gradients.values()))


def require_finite(value: Tensor, tested: Operand, what: str) -> Tensor:
    message = (
        f"The {what} is not finite, so nothing was changed. Look for NaN or huge values in the "
        "data, or try a lower rate or clip_norm."
    )
    return control.check(value, arithmetic.isfinite(tested), message, numeric=True)
