"""The compiled functions of a training step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.autodiff.modes import gradients, independent
from dunnock.data.fields import Field
from dunnock.graph.types import Array, Type
from dunnock.model.gradients import flattened
from dunnock.ops import control, leaves, random
from dunnock.ops.arithmetic import where
from dunnock.ops.control import SampleError
from dunnock.ops.tensor import Tensor
from dunnock.runtime.function import Function
from dunnock.runtime.variables import Variables
from dunnock.runtime.variant import Signature, Traced
from dunnock.system.interrupts import uninterrupted
from dunnock.system.locks import new_lock
from dunnock.system.recent import Recent
from dunnock.training.checkpoints.contents import Saved, grouped, require_same_arrays, saved_count
from dunnock.training.diagnostics.inspection import Inspection, chosen_layers, inspection_of
from dunnock.training.metrics.evaluation import tally, traced_names
from dunnock.training.metrics.naming import Metrics
from dunnock.training.optim.updater import Updater, Updates, nan_unless_finite, require_finite
from dunnock.training.problem import Examples, Outcome, Problem


class EmptyBatchError(SampleError):
    """A batch with nothing to learn from, which `fit` passes over."""


class _RequireRows(control.Check):
    raises = EmptyBatchError


class Stepper:
    def __init__(self, problem: Problem, updater: Updater) -> None:
        self.problem, self.updater, self.model = problem, updater, problem.model.internals
        self.lock = self.model.weights.lock
        # Serialises this trainer's steps. The models' locks are taken together inside the compiled
        # call, since two trainers whose losses read each other's model could otherwise deadlock.
        self.turn = new_lock()
        self.counters = Variables(self.lock)
        self._skipped = self.counters.add("skipped", 0, "int64")
        # Running statistics from `gradient`, which wait for `apply_gradient`.
        self._pending: dict[str, Array] = {}
        # Gradients taken since the last update. Each needs random draws of its own.
        self._taken, self._counts = 0, Variables(self.lock)
        self._counts.add("taken", 0, "int32")
        self._tallying: Recent[Metrics, tuple[Function, Array]] = Recent(8)

        self.step, _ = self._new_tallying(
            ()
        )  # Nothing reads its totals, but it shares `fit`'s code.
        self.step_with_output = problem.function(self._step_with_output)
        self._inside = problem.function(self._gradients_and_outputs)
        self._gradient = problem.function(self._flat_gradient)
        flat = Signature((Field("the gradient", Type(self.model.dtype, (self.model.size,))),))
        self._apply = self.model.inference.function(lambda vector: (flat, [vector]), self._applied)

    def run(self, function: Function, *arguments: Any) -> Any:
        """Make one update through `function`, at the rates that the schedules give for it."""
        with self.turn:
            self.updater.set_rates()
            result = function.call(*arguments)
            self.forget_gradients()
        return result

    def plain_step(self, x: Any, y: Any) -> float:
        """`run(step, x, y, None)`, inlined, since a microsecond matters on a small network."""
        with self.turn:
            if self.updater.schedules:
                self.updater.set_rates()
            loss = self.step.call(x, y, None)
            if self._taken:
                self.forget_gradients()
        return loss.item()

    def forget_gradients(self) -> None:
        self._pending, self._taken = {}, 0

    def gradient(self, *arguments: Any) -> tuple[float, Array]:
        with self.turn:
            self._counts.arrays["taken"][...] = self._taken % 2**31
            loss, flat, self._pending = self._gradient(*arguments)
            self._taken += 1
        return float(loss), flat

    def apply_gradient(self, flat: Any) -> None:
        with self.turn, self.lock:
            pending = self._pending
            if not pending:
                self.run(self._apply, flat)
                return
            _ = self._apply.variant(self._apply.describe(flat)[0]).executable  # Compile first.
            with uninterrupted():
                self.run(self._apply, flat)
                self.model.weights.set(pending)

    def saved(self) -> Saved:
        state = grouped(
            optimizer=self.updater.state.arrays,
            counters=self.counters.arrays,
            pending=self._pending,
        )
        return Saved({"gradients taken": self._taken}, state)

    def restorer(self, saved: Saved) -> Callable[[], None]:
        """Check a saved state, and give the function that puts it in place."""
        groups = {"optimizer": self.updater.state, "counters": self.counters}
        for name, variables in groups.items():
            require_same_arrays(name, variables.arrays, saved.group(name))
        saved_count(saved.arrays["optimizer/updates"].item())
        pending = self.model.weights.checked(saved.group("pending"))
        taken = int(saved.description.get("gradients taken", 0))

        def restore() -> None:
            for name, variables in groups.items():
                variables.set(saved.group(name))
            self._pending, self._taken = pending, taken

        return restore

    def inspect(self, layers: str | Sequence[str] | None, x: Any, y: Any) -> Inspection:
        chosen = chosen_layers(list(self.model.blueprint.layer_nodes), layers)
        with self.problem.lock(x, y, None):
            gradients, outputs = self._inside(x, y, None)
            weights = self.model.split(self.problem.model.get_flat())
            return inspection_of({name: outputs[name] for name in chosen}, weights, gradients)

    def tallying(self, metrics: Metrics) -> tuple[Function, Array]:
        """A step that also adds its loss and metrics to running totals, in the same native call."""
        if metrics not in self._tallying:
            self._tallying[metrics] = self._new_tallying(metrics)
        return self._tallying[metrics]

    def _new_tallying(self, metrics: Metrics) -> tuple[Function, Array]:
        store = Variables(self.lock)
        totals = store.add("totals", np.zeros((len(traced_names(metrics)), 2)), "float64")
        body = functools.partial(self._step_with_tally, totals, metrics)
        return self.problem.function(body), store.arrays["totals"]

    def _differentiate(self, examples: Examples) -> tuple[Outcome, Tensor, dict[str, Tensor]]:
        """The outcome, its checked loss, and the gradient for each weight that isn't frozen."""
        weights = {
            name: independent(self.model.weights.tensors[name]) for name in self.updater.assigned
        }
        outcome = self.problem.outcome(examples, weights, training=True)
        found = gradients(outcome.loss, list(weights.values()))
        any_rows = outcome.count + outcome.skipped > 0
        loss = _RequireRows("The batch has no samples or steps to learn from", None)(
            outcome.loss, any_rows
        )
        return outcome, require_finite(loss, loss, "loss"), dict(zip(weights, found, strict=True))

    def _key(self) -> Tensor:
        return random.mix(self.model.key, (self.updater.count + 1).astype("int32"))

    def _traced(self, results: Any, updates: Updates) -> Traced:
        return Traced(results, updates, self._key(), training=True)

    def _step(self, examples: Examples) -> tuple[Traced, Outcome]:
        outcome, loss, found = self._differentiate(examples)
        running = outcome.network.updates
        loss = (
            require_finite(loss, nan_unless_finite(running), "update of the running statistics")
            if running
            else loss
        )
        updates = self.updater.updates(found)
        updates += [(self.model.weights.tensors[name], value) for name, value in running.items()]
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
        weights: Mapping[str, Tensor] = self.model.weights.tensors
        every = [found.get(name, leaves.zeros_like(weights[name])) for name in self.model.trainable]
        loss = require_finite(loss, nan_unless_finite(found | outcome.network.updates), "gradient")
        results = loss, flattened(every, self.model.dtype), outcome.network.updates
        # The first draws what a step would, so that the two halves make the same update.
        taken, key = self._counts.tensors["taken"], self._key()
        return Traced(results, key=where(taken > 0, random.mix(key, taken), key), training=True)

    def _gradients_and_outputs(self, examples: Examples) -> Traced:
        outcome, _, found = self._differentiate(examples)
        return self._traced((found, outcome.network.layers), [])

    def _applied(self, _: None, flat: Tensor) -> Traced:
        return self._traced((), self.updater.updates(self.model.split(flat)))
