"""The trainer: first-order steps, their checkpoints, and a look inside."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dunnock.data.arrays import as_numbers
from dunnock.graph.types import Array
from dunnock.model.model import Model
from dunnock.model.summary import Text
from dunnock.runtime.profile import Profile
from dunnock.system.bounded_cache import BoundedCache
from dunnock.training.accumulation import Accumulator
from dunnock.training.checkpoints.contents import Saved
from dunnock.training.diagnostics.inspection import Inspection, chosen_layers
from dunnock.training.fit.epochs import OnEpoch, Tallied
from dunnock.training.fit.learner import Learner
from dunnock.training.losses.penalties import Penalty
from dunnock.training.losses.scores import Score
from dunnock.training.metrics.naming import Metrics
from dunnock.training.metrics.tallies import Totals
from dunnock.training.optim.updater import Optimizers, Updater
from dunnock.training.problem import Problem
from dunnock.training.stepper import Stepper


class Trainer(Learner):
    """Trains `model` in place to lower the mean of `loss(output, target)`.

    `optimizer` may be `{glob: optimizer or None}`: each weight takes the first glob that matches
    its name, and `None` freezes it. `clip_norm` bounds the norm of the whole gradient. `penalty`
    is a function of the trainable weights by name, or a list of them, to add to the objective.

    Wherever there is a `sample_weight`, it multiplies each sample's (or step's) loss.

    `comm` is an MPI communicator, whose ranks then train as one process would on their joined
    batch. Each passes its own samples to `step`, and all the data to `fit` and `evaluate`.
    """

    _default_batch_size = 32
    _checkpoint_kind = "checkpoint"

    def __init__(
        self,
        model: Model,
        loss: Score,
        optimizer: Optimizers,
        *,
        clip_norm: float | None = None,
        penalty: Penalty | Sequence[Penalty] | None = None,
        comm: Any = None,
    ) -> None:
        settings = {"model": model, "loss": loss, "optimizer": optimizer}
        settings |= {"clip_norm": clip_norm, "penalty": penalty, "comm": comm}
        problem = Problem(model, loss, penalty, comm)
        self._stepper = Stepper(problem, Updater(model.internals, optimizer, clip_norm))
        self._accumulators: BoundedCache[Totals, Accumulator] = BoundedCache(1)
        super().__init__(problem, settings, self._stepper.step_lock)
        with self._problem.group.sharing_errors():
            if self._problem.group.size > 1:
                first = self._stepper.updater.rates.at(0)
                rates = {name: first[each] for name, each in self._stepper.updater.assigned.items()}
                self._problem.group.require_same("its learning rate", rates)

    @functools.cached_property
    def optimizer(self) -> Any:
        """The optimizer, or the dict of them, whose `rate` can be set."""
        return self._settings["optimizer"]

    @property
    def updates(self) -> int:
        """The number of updates so far."""
        return self._stepper.updater.updates_so_far

    @property
    def skipped(self) -> int:
        """The number of samples that the loss has left out of training steps so far."""
        return int(self._stepper.counters.get()["skipped"])

    def step(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, return_output: bool = False
    ) -> Any:
        """Make one update, and return the loss before it, or `(loss, output)`.

        A loss, gradient or update that is not finite raises `FloatingPointError`, which says where
        that began, and nothing changes.
        """
        stepper = self._stepper
        if not return_output:
            if sample_weight is None:
                return stepper.plain_step(x, y)
            return float(stepper.run(stepper.step, x, y, sample_weight))
        loss, output = stepper.run(stepper.step_with_output, x, y, sample_weight)
        return float(loss), output

    def gradient(self, x: Any, y: Any = None, *, sample_weight: Any = None) -> tuple[float, Array]:
        """The first half of a step: `(loss, flat gradient)`, unclipped, and zero where frozen."""
        return self._stepper.gradient(x, y, sample_weight)

    def apply_gradient(self, flat: Any) -> None:
        """The second half: clip, update, and keep the last `gradient`'s running statistics."""
        group = self._problem.group
        with group.sharing_errors():
            if group.size > 1:
                total = as_numbers(flat, "the gradient").sum(dtype=float)
                group.require_same("the gradient that it applies", str(total))
            self._stepper.apply_gradient(flat)

    def inspect(
        self, x: Any, y: Any = None, *, layers: str | Sequence[str] | None = None
    ) -> Inspection:
        """How the weights, gradients and outputs of each layer are spread, were this batch a step.

        `layers` are names or globs; by default, all. Nothing changes.
        """
        return self._stepper.inspect(layers, x, y)

    def inspector(
        self, x: Any, y: Any = None, *, layers: str | Sequence[str] | None = None
    ) -> OnEpoch:
        """A callback for `fit` that records `inspect(x, y)` in the history after each epoch."""
        chosen_layers(list(self.model.internals.blueprint.layer_nodes), layers)

        def record(epoch: int, metrics: dict[str, float]) -> None:
            if self._run:
                self._run.history.inspections[epoch] = self.inspect(x, y, layers=layers)

        return record

    def reset(self) -> None:
        """Return the optimizer and its schedule to their start, and forget any `gradient`."""
        with self._step_lock:
            self._stepper.updater.reset()
            self._stepper.forget_gradients()
            self._run = None

    def explain(self, x: Any, y: Any = None, *, form: str = "schedule") -> str:
        """What `step(x, y)` runs, in one of the forms of `Model.explain`."""
        return Text(self._stepper.usual(self._stepper.step).explain(x, y, None, form=form))

    def profile(self, x: Any, y: Any = None, *, seconds: float = 1.0) -> Profile:
        """Time each kernel in `step(x, y)`, for about `seconds`. Nothing changes."""
        return self._stepper.usual(self._stepper.step).profile(x, y, None, seconds=seconds)

    def _tallied(self, metrics: Metrics, *, accumulating: bool) -> Tallied:
        stepper = self._stepper
        update, totals = stepper.tallying(metrics)
        if accumulating and totals not in self._accumulators:
            self._accumulators[totals] = Accumulator(stepper, metrics, totals)
        step, observe = functools.partial(stepper.run, update), stepper.updater.rates.observe
        start = functools.partial(stepper.start, update) if stepper.can_queue else None
        accumulator = self._accumulators.get(totals)
        return Tallied(totals, step, lambda: self.updates, accumulator, observe, start)

    def _progress(self) -> dict[str, Any]:
        rates = self._stepper.updater.rates.at(self.updates)
        scheduled = [float(f"{rate:.4g}") for each, rate in rates.items() if callable(each.rate)]
        now = {"rate": scheduled[0] if len(scheduled) == 1 else scheduled} if scheduled else {}
        return {"updates": self.updates, **now}

    def _own_state(self) -> Saved:
        return self._stepper.saved()

    def _restorer(self, saved: Saved, *, repeats_call: bool) -> Callable[[], None]:
        return self._stepper.restorer(saved, repeats_call=repeats_call)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Trainer.__init__(self, **state[0])
        self._unpickle(*state[1:])
