"""An optimizer bound to a model: its state, and the tensor code of one update."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Mapping

import numpy as np

from dunnock.graph.node import made_for
from dunnock.graph.rewrite import substitute
from dunnock.model.state import ModelState
from dunnock.network.names import matching
from dunnock.ops import arithmetic, control, leaves, scope
from dunnock.ops.sparse import SparseRows
from dunnock.ops.tensor import Operand, Tensor
from dunnock.runtime.variables import Variables
from dunnock.training.optim.bound import TracedRules, UpdateBound, Updates
from dunnock.training.optim.changes import change_for, factor_for
from dunnock.training.optim.optimizers import Optimizer
from dunnock.training.optim.rates import Rates
from dunnock.training.optim.rules import Step
from dunnock.training.optim.sparse import Gradient, RowRules, sparse_weights, written

Optimizers = Optimizer | Mapping[str, Optimizer | None]

_FIRST_RANDOM_SITE = 2**20  # Random draws in rules are numbered after the loss's.


class Updater:
    def __init__(self, model: ModelState, optimizers: Optimizers, clip_norm: float | None) -> None:
        if clip_norm is not None and not 0 < clip_norm < math.inf:
            raise ValueError(f"clip_norm must be a positive number, not {clip_norm}.")
        self.model = model
        self.assigned = _assign(optimizers, model.trainable)
        self.state = Variables(model.weights.lock, model.weights.allocate)
        self.count = self.state.add("updates", 0, "int64")

        self.rates = Rates(self.assigned.values(), self.state.lock, model.dtype)
        # What `count` will be once the queued steps have run, where that is known without waiting.
        self.queued_count: int | None = None
        scalars = Variables(self.state.lock)
        self._clip_norm = None if clip_norm is None else scalars.add("clip", clip_norm, "float64")

        # The rules are traced now and only now, so a checkpoint can be restored before any step,
        # and what they capture has one value.
        self.sparse = {
            name: RowRules() for name in sparse_weights(model.blueprint) if name in self.assigned
        }
        self._initial: dict[str, float] = {"updates": 0}
        # A sparse update holds every new value before it writes one, so testing them is cheap.
        proves = model.runner.proves_updates and not self.sparse
        with scope.entered(scope.Scope(model.dtype, random_sites=_FIRST_RANDOM_SITE)):
            with made_for("update"):
                self._rules = {name: self._traced(name) for name in self.assigned}
            with made_for("checks"):
                self.bound = UpdateBound(self._rules if proves else {}, scalars, model.dtype)
        if not proves:
            self.bound.give_up()

    @property
    def updates_so_far(self) -> int:
        return int(np.asarray(self.state.arrays["updates"]))

    def reset(self) -> None:
        arrays = self.state.arrays
        self.bound.forget()
        self.queued_count = None
        self.state.set({n: np.broadcast_to(x, arrays[n].shape) for n, x in self._initial.items()})
        self.rates.reset()

    @made_for("update")
    def updates(self, found: Mapping[str, Gradient], *, exact: bool) -> Updates:
        """The new weights and state, with a check that they are finite.

        Unless it is `exact`, the check is `bound`'s, which is cheap but may fail a sound update.
        """
        gradients, ids = {}, {}
        for name in self.assigned:
            gradient = found[name]
            if isinstance(gradient, Tensor) and name in self.sparse:
                gradient = SparseRows.of_table(gradient)
            if isinstance(gradient, SparseRows):
                ids[name], gradient = gradient
            gradients[name] = gradient
        if self._clip_norm is None:
            size = nan_unless_finite(gradients.values()) if exact else _total_size(gradients)
            largest = size
        else:  # In float64, the squares of a huge but finite gradient don't overflow.
            size = arithmetic.sqrt(
                sum((g.astype("float64") ** 2).sum() for g in gradients.values())
            )
            factor = arithmetic.minimum(self._clip_norm / (size + 1e-6), 1).astype(self.model.dtype)
            gradients = {name: gradient * factor for name, gradient in gradients.items()}
            largest = 2 * size * factor  # Doubled, to allow for rounding.
        by_weight = [self._update(name, g, ids.get(name)) for name, g in gradients.items()]
        updates = [each for group in by_weight for each in group]
        count = self.count + 1
        carried: Updates = []
        if exact:
            count = require_finite(count, size, "gradient")
            tested = nan_unless_finite(map(_zero_if_finite, by_weight))
        else:
            tested, carried = self.bound.proof(largest.astype(self.model.dtype))
        return [(self.count, require_finite(count, tested, "update")), *updates, *carried]

    def _update(self, name: str, gradient: Tensor, ids: Tensor | None) -> Updates:
        rules = self._rules[name]
        changed = [(old, new) for old, new in rules.states if new is not old]
        changed.append((rules.weight, (rules.weight - rules.change).astype(self.model.dtype)))
        if ids is not None:
            return self.sparse[name].updates(rules.gradient, changed, SparseRows(ids, gradient))
        values = substitute((new.node for _, new in changed), {rules.gradient.node: gradient.node})
        return [(old, Tensor(new)) for (old, _), new in zip(changed, values, strict=True)]

    def _traced(self, name: str) -> TracedRules:
        optimizer, whole = self.assigned[name], self.model.weights.tensors[name]
        part = self.sparse[name].rows_of if name in self.sparse else lambda x: x
        weight = part(whole)
        rate = self.rates.tensor(optimizer)
        for factors in optimizer.factors:
            trainable = {each: self.model.weights.tensors[each] for each in self.model.trainable}
            factor = factor_for(factors, name, trainable)
            by_row = factor.ndim == whole.ndim and factor.shape[:1] == whole.shape[:1]
            rate = rate * (part(factor) if by_row else factor)
        old: dict[str, Tensor] = {}
        new: dict[str, Tensor] = {}

        def state(key: str, initial: float) -> Tensor:
            return old.setdefault(key, part(self._state_for(name, key, initial)))

        step = Step(
            name, weight, rate, (self.count + 1).astype("float64"), state, new, name in self.sparse
        )
        gradient = leaves.placeholder(weight.type)
        change = change_for(optimizer.rules, gradient, step)
        new = {key: value.astype(state(key, 0).dtype) for key, value in new.items()}
        return TracedRules(gradient, weight, change, [(x, new.get(k, x)) for k, x in old.items()])

    def _state_for(self, weight: str, state: str, initial: float) -> Tensor:
        name, like = f"{weight}/{state}", self.model.weights.arrays[weight]
        self._initial.setdefault(name, initial)
        return self.state.add(name, np.broadcast_to(initial, like.shape), self.model.dtype)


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


def _zero_if_finite(updates: Updates) -> Tensor:
    """One tensor for a weight and its state, so that a single sum tests them all."""
    return functools.reduce(operator.add, (_changed(old, written(new)) * 0 for old, new in updates))


def _changed(old: Tensor, new: Tensor) -> Tensor:
    """The new values, but for an infinity that was there already, such as a masked class's bias."""
    return arithmetic.where(new == old, 0, new) if new.shape == old.shape else new


def _total_size(gradients: Mapping[str, Tensor]) -> Tensor:
    """An upper bound on every element's magnitude. It is NaN if any element is."""
    return leaves.asarray(sum(abs(gradient).sum() for gradient in gradients.values()), float)


def nan_unless_finite(tensors: Iterable[Tensor]) -> Tensor:
    """Zero if every element is finite, and NaN otherwise."""
    return leaves.asarray(sum((x * 0).sum() for x in tensors), float)


def require_finite(value: Tensor, tested: Operand, what: str) -> Tensor:
    message = f"The {what} is not finite, so nothing was changed."
    return control.check(value, arithmetic.isfinite(tested), message, numeric=True)
