"""The compiled functions of a training step."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.autodiff.modes import gradients, independent
from dunnock.graph.types import Array, Type
from dunnock.nn.network import flattened
from dunnock.nn.store import Store
from dunnock.ops import control, leaves, random
from dunnock.ops.arithmetic import where
from dunnock.ops.tensor import Tensor
from dunnock.runtime.feed import Field
from dunnock.runtime.function import Function
from dunnock.runtime.interrupts import uninterrupted
from dunnock.runtime.locks import new_lock
from dunnock.runtime.variant import Signature, Traced
from dunnock.training.evaluation import tally, traced_names
from dunnock.training.inspection import Inspection, chosen_layers
from dunnock.training.metrics import Metrics
from dunnock.training.problem import Examples, Outcome, Problem
from dunnock.training.scoring import EMPTY_BATCH
from dunnock.training.updater import Updater, Updates, probe, require_finite


class Stepper:
    def __init__(self, problem: Problem, updater: Updater) -> None:
        self.problem, self.updater, self.model = problem, updater, problem.model
        self.lock = self.model._weights.lock
        # A loss may read another model, whose trainer may read this one. So a step waits for the
        # models' locks all at once, in its compiled call, and meanwhile holds only this one.
        self._turn = new_lock()
        self.counters = Store(self.lock)
        self._skipped = self.counters.add("skipped", 0, "int64")
        # Running statistics from `gradient`, which wait for `apply_gradient`.
        self._pending: dict[str, Array] = {}
        # Gradients taken since the last update. Each needs random draws of its own.
        self._taken, self._counts = 0, Store(self.lock)
        self._counts.add("taken", 0, "int32")
        self._tallying: dict[Metrics, tuple[Function, Array]] = {}

        self.step = problem.function(lambda examples: self._step(examples)[0])
        self.step_with_output = problem.function(self._step_with_output)
        self._inside = problem.function(self._gradients_and_outputs)
        self._gradient = problem.function(self._flat_gradient)
        size = self.model._weights.size(self.model._trainable)
        flat = Signature((Field("the gradient", Type(self.model.dtype, (size,))),))
        self._apply = self.model._inference.function(lambda vector: (flat, [vector]), self._applied)

    def run(self, function: Function, *arguments: Any) -> Any:
        """Make one update through `function`, at the rates that the schedules give for it."""
        with self._turn:
            self.updater.set_rates()
            result = function.quickly(*arguments)
            self.forget_gradients()
        return result

    def plain_step(self, x: Any, y: Any) -> float:
        """`run(step, x, y, None)`, written out, since on a small network a microsecond shows."""
        with self._turn:
            if self.updater.schedules:
                self.updater.set_rates()
            loss = self.step.quickly(x, y, None)
            if self._taken:
                self.forget_gradients()
        return loss.item()

    def forget_gradients(self) -> None:
        self._pending, self._taken = {}, 0

    def gradient(self, *arguments: Any) -> tuple[float, Array]:
        with self._turn:
            self._counts.arrays["taken"][...] = self._taken % 2**31
            loss, flat, self._pending = self._gradient(*arguments)
            self._taken += 1
        return float(loss), flat

    def apply_gradient(self, flat: Any) -> None:
        with self._turn, self.lock:
            pending = self._pending
            if not pending:
                self.run(self._apply, flat)
                return
            _ = self._apply.variant(self._apply.describe(flat)[0]).executable  # Compile first.
            with uninterrupted():
                self.run(self._apply, flat)
                self.model._weights.set(pending)

    def inspect(self, layers: str | Sequence[str] | None, x: Any, y: Any) -> Inspection:
        chosen = chosen_layers(list(self.model._blueprint.layer_nodes), layers)
        with self.problem.lock(x, y, None):
            gradients, outputs = self._inside(x, y, None)
            weights = self.model._weights.split(self.model.get_flat(), self.model._trainable)
            return Inspection._of({name: outputs[name] for name in chosen}, weights, gradients)

    def tallying(self, metrics: Metrics) -> tuple[Function, Array]:
        """A step that also adds its figures to an array, so no interrupt can come between."""
        if metrics not in self._tallying:
            store = Store(self.lock)
            totals = store.add("totals", np.zeros((len(traced_names(metrics)), 2)), "float64")
            body = functools.partial(self._step_with_tally, totals, metrics)
            self._tallying[metrics] = self.problem.function(body), store.arrays["totals"]
        return self._tallying[metrics]

    def _differentiate(self, examples: Examples) -> tuple[Outcome, Tensor, dict[str, Tensor]]:
        """The outcome, its checked loss, and the gradient for each weight that isn't frozen."""
        weights = {
            name: independent(self.model._weights.tensors[name]) for name in self.updater.assigned
        }
        outcome = self.problem.outcome(examples, weights, training=True)
        found = gradients(outcome.loss, list(weights.values()))
        any_rows = outcome.count + outcome.skipped > 0
        loss = control.check(outcome.loss, any_rows, EMPTY_BATCH)
        return outcome, require_finite(loss, loss, "loss"), dict(zip(weights, found, strict=True))

    def _key(self) -> Tensor:
        return random.mix(self.model._key, (self.updater.count + 1).astype("int32"))

    def _traced(self, results: Any, updates: Updates) -> Traced:
        return Traced(results, updates, self._key(), training=True)

    def _step(self, examples: Examples) -> tuple[Traced, Outcome]:
        outcome, loss, found = self._differentiate(examples)
        running = outcome.network.updates
        loss = (
            require_finite(loss, probe(running), "update of the running statistics")
            if running
            else loss
        )
        updates = self.updater.updates(found)
        updates += [(self.model._weights.tensors[name], value) for name, value in running.items()]
        updates.append((self._skipped, self._skipped + outcome.skipped))
        return self._traced(loss, updates), outcome

    def _step_with_output(self, examples: Examples) -> Traced:
        step, outcome = self._step(examples)
        return self._traced((step.results, outcome.network.output), list(step.updates))

    def _step_with_tally(self, totals: Tensor, metrics: Metrics, examples: Examples) -> Traced:
        step, outcome = self._step(examples)
        added = totals, totals + tally(outcome, examples, metrics)
        return self._traced(step.results, [*step.updates, added])

    def _flat_gradient(self, examples: Examples) -> Traced:
        outcome, loss, found = self._differentiate(examples)
        weights: Mapping[str, Tensor] = self.model._weights.tensors
        every = [
            found.get(name, leaves.zeros_like(weights[name])) for name in self.model._trainable
        ]
        loss = require_finite(loss, probe(found | outcome.network.updates), "gradient")
        results = loss, flattened(every, self.model.dtype), outcome.network.updates
        # The first draws what a step would, so that the two halves make the same update.
        taken, key = self._counts.tensors["taken"], self._key()
        return Traced(results, key=where(taken > 0, random.mix(key, taken), key), training=True)

    def _gradients_and_outputs(self, examples: Examples) -> Traced:
        outcome, _, found = self._differentiate(examples)
        return self._traced((found, outcome.network.layers), [])

    def _applied(self, _: None, flat: Tensor) -> Traced:
        return self._traced(
            (), self.updater.updates(self.model._weights.split(flat, self.model._trainable))
        )
