"""The compiled functions of a training step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from dunnock.autodiff.modes import independent
from dunnock.data.fields import Field
from dunnock.graph.types import Array, Type
from dunnock.model.gradients import flattened
from dunnock.ops import control, leaves, random
from dunnock.ops.arithmetic import where
from dunnock.ops.control import SampleError
from dunnock.ops.tensor import Operand, Tensor
from dunnock.runtime.executable import QueuedCall
from dunnock.runtime.function import Fed, Function
from dunnock.runtime.staged import StagedExecutable
from dunnock.runtime.variables import Variables
from dunnock.runtime.variant import Signature, Traced
from dunnock.system.bounded_cache import BoundedCache
from dunnock.system.interrupts import uninterrupted
from dunnock.system.locks import new_lock
from dunnock.training.checkpoints.contents import Saved, grouped, require_same_arrays, saved_count
from dunnock.training.diagnostics.inspection import Inspection, chosen_layers, inspection_of
from dunnock.training.diagnostics.not_finite import explained
from dunnock.training.examples import Examples
from dunnock.training.metrics.naming import Metrics
from dunnock.training.metrics.tallies import Totals, tally, traced_names
from dunnock.training.optim.bound import Updates
from dunnock.training.optim.sparse import Gradient, weight_gradients
from dunnock.training.optim.updater import Updater, nan_unless_finite, require_finite
from dunnock.training.problem import Outcome, Problem


class EmptyBatchError(SampleError):
    """A batch with nothing to learn from, which `fit` passes over."""


class _RequireRows(control.Check):
    raises = EmptyBatchError


class QueuedStep(NamedTuple):
    """`check` waits for the `call`, and raises what it would have, had it not been queued."""

    call: QueuedCall
    check: Callable[[], None]


class Update(NamedTuple):
    """A function that updates the weights, with each of the two checks that `Updater` offers."""

    quick: Function
    exact: Function

    @classmethod
    def of(cls, function: Callable[..., Function], body: Callable[..., Traced]) -> Update:
        return cls(*(function(functools.partial(body, exact=each)) for each in (False, True)))


class Stepper:
    def __init__(self, problem: Problem, updater: Updater) -> None:
        self.problem, self.updater, self.model = problem, updater, problem.model.internals
        self.lock = self.model.weights.lock
        # Serialises this trainer's steps. The models' locks are taken together inside the compiled
        # call, since two trainers whose losses read each other's model could otherwise deadlock.
        self.step_lock = new_lock()
        self.counters = Variables(self.lock, self.model.weights.allocate)
        self._skipped = self.counters.add("skipped", 0, "int64")
        # Running statistics from `gradient`, which wait for `apply_gradient`.
        self._pending: dict[str, Array] = {}
        # Gradients taken since the last update. Each needs random draws of its own.
        self._taken, self._taken_cell = 0, Variables(self.lock)
        self._taken_cell.add("taken", 0, "int32")
        self._tallying: BoundedCache[Metrics, tuple[Update, Totals]] = BoundedCache(8)
        self._rates, self._bound = updater.rates, updater.bound

        # Keep unused metric totals, so that `step` and `fit` compile the same graph.
        self.step, _ = self._new_tallying(())
        self.step_with_output = Update.of(problem.function, self._step_with_output)
        self._inspection = problem.function(self._gradients_and_outputs)
        self._gradient = problem.function(self._flat_gradient)
        flat = Signature((Field("the gradient", Type(self.model.dtype, (self.model.size,))),))
        of_vector = functools.partial(self.model.inference.function, lambda v: (flat, [v]))
        self._apply = Update.of(of_vector, self._applied)

    def run(self, update: Update, *arguments: Any) -> Any:
        """Make one update, at the rates that the schedules give for it."""
        with self.step_lock:
            self.updater.queued_count = None
            if self._rates.schedules:
                self._rates.set_for(self.updater.updates_so_far)
            if self._bound.prepare():
                try:
                    result = update.quick.call(*arguments)
                except FloatingPointError:
                    result = self._run_exactly(update, arguments)
            else:
                result = self.call(update.exact, *arguments)
            self.forget_gradients()
        return result

    def plain_step(self, x: Any, y: Any) -> float:
        """`run(step, x, y, None)`, inlined, since a microsecond matters on a small network."""
        with self.step_lock:
            if not self._bound.is_ready:
                return float(self.run(self.step, x, y, None))
            if self._rates.schedules:
                self._rates.set_for(self.updater.updates_so_far)
            try:
                loss = self.step.quick.call(x, y, None)
            except FloatingPointError:
                loss = self._run_exactly(self.step, (x, y, None))
            if self._taken:
                self.forget_gradients()
        return loss.item()

    def _run_exactly(self, update: Update, arguments: Sequence[Any]) -> Any:
        """Retry with the exact check, since the quick one can fail an update that is finite."""
        self._bound.forget()
        result = self.call(update.exact, *arguments)
        self._bound.postpone()
        return result

    def call(self, function: Function, *arguments: Any) -> Any:
        """Call a function with checks, and if something isn't finite, say where that began."""
        try:
            return function.call(*arguments)
        except FloatingPointError as error:
            raise self._explained(error, function, function.fed(*arguments)) from None

    def _explained(self, error: FloatingPointError, function: Function, fed: Fed) -> Exception:
        stores = {"the weight": self.model.weights, "the optimizer's state": self.updater.state}
        return explained(error, function, fed, stores, self.problem)

    @property
    def can_queue(self) -> bool:
        return self.model.runner.queues_calls and self.problem.group.size == 1

    def start(
        self, update: Update, behind: QueuedStep | None, *arguments: Any
    ) -> QueuedStep | None:
        """As `run`, but it only queues the update, as `queue` does."""
        with self.step_lock:
            count, self.updater.queued_count = self.updater.queued_count if behind else None, None
            if self._rates.schedules:
                count = self.updater.updates_so_far if count is None else count
                self._rates.set_for(count)
            if step := self.queue(update.exact, behind, *arguments):
                self.updater.queued_count = None if count is None else count + 1
                self.forget_gradients()
            return step

    def queue(
        self, function: Function, behind: QueuedStep | None, *arguments: Any
    ) -> QueuedStep | None:
        """As `call`, but it only queues the call.

        A batch that may be empty isn't queued, since its failure mustn't halt the steps behind it.
        """
        signature, batch, arrays = function.fed(*arguments)
        variant = function.variant(signature, batch)
        if not all(map(batch.size, variant.row_types)) or isinstance(
            variant.executable, StagedExecutable
        ):
            return None
        call = variant.start(batch, arrays, behind.call if behind else None)

        def check() -> None:
            if failure := call.failure():
                try:
                    call.executable.explain_failure(failure, call.batch, call.arguments)
                except FloatingPointError as error:
                    fed = Fed(signature, call.batch, call.arguments)
                    raise self._explained(error, function, fed) from None

        return QueuedStep(call, check)

    def usual(self, update: Update) -> Function:
        """The form of an update that the next step would call."""
        with self.step_lock:
            return update.quick if self._bound.prepare() else update.exact

    def forget_gradients(self) -> None:
        self._pending, self._taken = {}, 0

    def gradient(self, *arguments: Any) -> tuple[float, Array]:
        with self.step_lock:
            self._taken_cell.arrays["taken"][...] = self._taken % 2**31
            loss, flat, self._pending = self.call(self._gradient, *arguments)
            self._taken += 1
        return float(loss), flat

    def apply_gradient(self, flat: Any) -> None:
        with self.step_lock, self.lock:
            pending = self._pending
            if not pending:
                self.run(self._apply, flat)
                return
            function = self.usual(self._apply)
            _ = function.variant(function.describe(flat)[0]).executable  # Compile first.
            with uninterrupted():
                self.run(self._apply, flat)
                self.model.weights.set(pending)

    def saved(self) -> Saved:
        state = grouped(
            optimizer=self.updater.state.arrays,
            counters=self.counters.arrays,
            pending=self._pending,
        )
        return Saved({"gradients taken": self._taken} | self._rates.saved(), state)

    def restorer(self, saved: Saved, *, repeats_call: bool) -> Callable[[], None]:
        """Check a saved state, and give the function that puts it in place."""
        groups = {"optimizer": self.updater.state, "counters": self.counters}
        for name, variables in groups.items():
            require_same_arrays(name, variables.arrays, saved.group(name))
        saved_count(saved.arrays["optimizer/updates"].item())
        pending = self.model.weights.checked(saved.group("pending"))
        taken = int(saved.description.get("gradients taken", 0))
        restore_rates = self._rates.restorer(saved.description, repeats_call=repeats_call)

        def restore() -> None:
            self._bound.forget()
            self.updater.queued_count = None
            restore_rates()
            for name, variables in groups.items():
                variables.set(saved.group(name))
            self._pending, self._taken = pending, taken

        return restore

    def inspect(self, layers: str | Sequence[str] | None, x: Any, y: Any) -> Inspection:
        chosen = chosen_layers(list(self.model.blueprint.layer_nodes), layers)
        with self.problem.lock(x, y, None):
            gradients, outputs = self._inspection(x, y, None)
            weights = self.model.split(self.problem.model.get_flat())
            return inspection_of({name: outputs[name] for name in chosen}, weights, gradients)

    def tallying(self, metrics: Metrics) -> tuple[Update, Totals]:
        """A step that also adds its loss and metrics to running totals, in the same native call."""
        if metrics not in self._tallying:
            self._tallying[metrics] = self._new_tallying(metrics)
        return self._tallying[metrics]

    def _new_tallying(self, metrics: Metrics) -> tuple[Update, Totals]:
        totals = Totals(traced_names(metrics), self.lock, self.model.weights.allocate)
        body = functools.partial(self._step_with_tally, totals, metrics)
        return Update.of(self.problem.function, body), totals

    def trained(self) -> dict[str, Tensor]:
        """The weights that aren't frozen, as tensors to differentiate by."""
        tensors = self.model.weights.tensors
        return {name: independent(tensors[name]) for name in self.updater.assigned}

    def checked_loss(self, outcome: Outcome) -> Tensor:
        """The loss, with checks that it is over some rows, and finite, as are the statistics."""
        message = "The batch has no samples or steps to learn from"
        loss = _RequireRows(message, None)(outcome.loss, outcome.count + outcome.skipped > 0)
        loss = require_finite(loss, loss, "loss")
        if running := outcome.network.updates:
            return require_finite(
                loss, nan_unless_finite(running.values()), "update of the running statistics"
            )
        return loss

    def _differentiate(
        self, examples: Examples, sparse: Container[str] = ()
    ) -> tuple[Outcome, Tensor, dict[str, Any]]:
        """The outcome, its checked loss, and the gradient for each weight that isn't frozen."""
        weights = self.trained()
        outcome = self.problem.outcome(examples, weights, training=True)
        return outcome, self.checked_loss(outcome), weight_gradients(outcome.loss, weights, sparse)

    def key(self, taken: Tensor | None = None) -> Tensor:
        """The random key of the next update, or of its gradient after `taken` others.

        The first draws what a step would, so that its two halves make the same update.
        """
        key = random.mix(self.model.key, (self.updater.count + 1).astype("int32"))
        return key if taken is None else where(taken > 0, random.mix(key, taken), key)

    def _traced(self, results: Any, updates: Updates) -> Traced:
        return Traced(results, updates, self.key(), training=True)

    def updates(
        self,
        found: Mapping[str, Gradient],
        running: Mapping[str, Tensor],
        skipped: Operand,
        exact: bool,
    ) -> Updates:
        """All that a step writes, from its gradients and its new running statistics."""
        updates = self.updater.updates(found, exact=exact)
        updates += [(self.model.weights.tensors[name], value) for name, value in running.items()]
        return [*updates, (self._skipped, self._skipped + skipped)]

    def _step_with_output(self, examples: Examples, *, exact: bool) -> Traced:
        outcome, loss, found = self._differentiate(examples, self.updater.sparse)
        updates = self.updates(found, outcome.network.updates, outcome.skipped, exact)
        return self._traced((loss, outcome.network.output), updates)

    def _step_with_tally(
        self, totals: Totals, metrics: Metrics, examples: Examples, *, exact: bool
    ) -> Traced:
        outcome, loss, found = self._differentiate(examples, self.updater.sparse)
        updates = self.updates(found, outcome.network.updates, outcome.skipped, exact)
        return self._traced(loss, updates + totals.adding(tally(outcome, examples, metrics)))

    def _flat_gradient(self, examples: Examples) -> Traced:
        outcome, loss, found = self._differentiate(examples)
        weights: Mapping[str, Tensor] = self.model.weights.tensors
        every = [found.get(name, leaves.zeros_like(weights[name])) for name in self.model.trainable]
        loss = require_finite(loss, nan_unless_finite(found.values()), "gradient")
        results = loss, flattened(every, self.model.dtype), outcome.network.updates
        return Traced(results, key=self.key(self._taken_cell.tensors["taken"]), training=True)

    def _gradients_and_outputs(self, examples: Examples) -> Traced:
        outcome, _, found = self._differentiate(examples)
        return self._traced((found, outcome.network.layers), [])

    def _applied(self, _: None, flat: Tensor, *, exact: bool) -> Traced:
        return self._traced((), self.updater.updates(self.model.split(flat), exact=exact))
