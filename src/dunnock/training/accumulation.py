"""Gradient accumulation: one update from several batches.

Until the update, everything that they would change waits in variables of its own. So an error or
Ctrl-C among them changes nothing, and a checkpoint never holds a part of an update.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from dunnock.autodiff.modes import gradients
from dunnock.graph.node import made_for
from dunnock.ops import leaves
from dunnock.ops.arithmetic import maximum, where
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variables import Variables
from dunnock.runtime.variant import Signature, Traced
from dunnock.training.examples import Examples
from dunnock.training.losses.terms import by_count
from dunnock.training.metrics.naming import Metrics
from dunnock.training.metrics.tallies import SKIPPED, Totals, tally
from dunnock.training.optim.bound import Updates
from dunnock.training.optim.updater import nan_unless_finite, require_finite
from dunnock.training.stepper import QueuedStep, Stepper, Update


class Accumulator:
    """`add` takes batches, and `update` makes the step that their union would.

    Each term's mean is over its count in all the batches, so each count has its own gradient.
    """

    def __init__(self, stepper: Stepper, metrics: Metrics, totals: Totals) -> None:
        self._stepper, self._metrics, self._totals = stepper, metrics, totals
        self._model = model = stepper.model
        lock, allocate = stepper.lock, model.weights.allocate
        self._waiting = Totals(totals.names, lock, allocate)
        self._sums, self._running = Variables(lock, allocate), Variables(lock, allocate)
        self._counts, self._progress = Variables(lock, allocate), Variables(lock, allocate)
        self._taken = self._progress.add("taken", 0, "int32")
        self._add = stepper.problem.function(self._added)
        function = functools.partial(model.inference.function, lambda: (Signature(()), []))
        self._update = Update.of(function, self._applied)

    def begin(self) -> None:
        """Forget any batches that were added."""
        self._progress.set({"taken": 0})
        self._waiting.clear()

    def add(self, x: Any, y: Any, sample_weight: Any) -> None:
        self._stepper.call(self._add, x, y, sample_weight)

    def start(self, behind: QueuedStep | None, *arguments: Any) -> QueuedStep | None:
        """As `add`, but it only queues the batch."""
        return self._stepper.queue(self._add, behind, *arguments)

    def update(self, empty: int) -> float:
        """The loss before the update. So many of its batches were `empty`."""
        self._waiting.count_batches(empty)
        self._stepper.run(self._update)
        return self._waiting.means()["loss"]

    def _added(self, examples: Examples) -> Traced:
        stepper, tensors, begun = self._stepper, self._model.weights.tensors, self._taken > 0
        written = {leaf for leaf, _ in self._model.blueprint.graph.updates}
        running = {
            name: self._like(self._running, name, name)
            for name, node in self._model.blueprint.weight_nodes.items()
            if node in written
        }
        latest = {name: where(begun, x, tensors[name]) for name, x in running.items()}
        weights = stepper.trained()
        outcome = stepper.problem.outcome(examples, weights | latest, training=True)

        sums: Updates = []
        for group, names in enumerate(by_count(outcome.terms)):
            count = outcome.terms[names[0]].size
            with made_for("loss"):
                loss = leaves.as_tensor(sum(outcome.means[name] for name in names)) * count
            found = zip(weights, gradients(loss, list(weights.values())), strict=True)
            sums += [(self._like(self._sums, f"{group}/{n}", n), each) for n, each in found]
            sums.append((self._counts.add(str(group), 0, "int64"), count))
        tested = nan_unless_finite(new for _, new in sums if new.is_float)
        loss = require_finite(stepper.checked_loss(outcome), tested, "gradient")

        updates = [(old, where(begun, old, 0) + new) for old, new in sums]
        updates += [(running[name], new) for name, new in outcome.network.updates.items()]
        updates += self._waiting.adding(tally(outcome, examples, self._metrics))
        updates.append((self._taken, self._taken + 1))
        return Traced(loss, updates, stepper.key(self._taken), training=True)

    def _like(self, store: Variables, name: str, weight: str) -> Tensor:
        shape = self._model.weights.arrays[weight].shape
        return store.add(name, np.broadcast_to(0, shape), self._model.dtype)

    def _applied(self, _: None, *, exact: bool) -> Traced:
        stepper, weights = self._stepper, self._stepper.trained()
        with made_for("loss"):
            found = self._penalty_gradient(weights)
        for group, count in self._counts.tensors.items():
            share = 1 / maximum(count, 1).astype(self._model.dtype)
            found = {n: x + self._sums.tensors[f"{group}/{n}"] * share for n, x in found.items()}
        waiting = self._waiting.tensors
        skipped = waiting.rows[SKIPPED].astype("int64")
        updates = stepper.updates(found, self._running.tensors, skipped, exact)
        return Traced((), updates + self._totals.adding(waiting), stepper.key(), training=True)

    def _penalty_gradient(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        penalty = self._stepper.problem.penalty({**self._model.weights.tensors, **weights})
        found = gradients(leaves.asarray(penalty, float), list(weights.values()))
        return dict(zip(weights, found, strict=True))
