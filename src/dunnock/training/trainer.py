"""The trainer: first-order steps, their checkpoints, and a look inside."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from dunnock.graph.types import Array
from dunnock.nn.model import Model
from dunnock.nn.summary import Text
from dunnock.runtime.arrays import as_numbers
from dunnock.runtime.profile import Profile
from dunnock.training import checkpoints
from dunnock.training.evaluation import traced_names
from dunnock.training.fitting import OnEpoch, Tallied
from dunnock.training.inspection import Inspection, chosen_layers
from dunnock.training.learner import Learner
from dunnock.training.losses import Penalty
from dunnock.training.metrics import Metrics
from dunnock.training.problem import Problem
from dunnock.training.scoring import Score
from dunnock.training.stepper import Stepper
from dunnock.training.updater import Optimizers, Updater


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
        self._settings = {"model": model, "loss": loss, "optimizer": optimizer}
        self._settings |= {"clip_norm": clip_norm, "penalty": penalty, "comm": comm}
        super().__init__(Problem(model, loss, penalty, comm))
        self._stepper = Stepper(self._problem, Updater(model, optimizer, clip_norm))
        with self._problem.team.together():
            rates = {n: o.rate for n, o in self._stepper.updater.assigned.items()}
            fixed = {name: rate for name, rate in rates.items() if not callable(rate)}
            self._problem.team.require_same("its learning rate", fixed)

    @property
    def updates(self) -> int:
        """The number of updates so far."""
        return self._stepper.updater.updates_so_far

    @property
    def skipped(self) -> int:
        """The number of samples that the loss has left out of training steps so far."""
        return int(self._stepper.counters.arrays["skipped"])

    def step(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, return_output: bool = False
    ) -> Any:
        """Make one update, and return the loss before it, or `(loss, output)`.

        A loss or gradient that is not finite raises `FloatingPointError`, and nothing changes.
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
        team = self._problem.team
        with team.together():
            if team.size > 1:
                total = as_numbers(flat, "the gradient").sum(dtype=float)
                team.require_same("the gradient that it applies", str(total))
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
        chosen_layers(list(self.model._blueprint.layer_nodes), layers)

        def record(epoch: int, figures: dict[str, float]) -> None:
            if self._run:
                self._run.history.inspections[epoch] = self.inspect(x, y, layers=layers)

        return record

    def reset(self) -> None:
        """Return the optimizer and its schedule to their start. The weights stay."""
        self._stepper.updater.reset()
        self._run = None

    def explain(self, x: Any, y: Any = None, *, form: str = "schedule") -> str:
        """What `step(x, y)` runs, in one of the forms of `Model.explain`."""
        return Text(self._stepper.step.explain(x, y, None, form=form))

    def profile(self, x: Any, y: Any = None, *, seconds: float = 1.0) -> Profile:
        """Time each of the CPU's kernels in `step(x, y)`, for about `seconds`. Nothing changes."""
        return self._stepper.step.profile(x, y, None, seconds=seconds)

    def _capture(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return checkpoints.capture(self._stepper, self._run)

    def _restore(self, description: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        self._run = checkpoints.restore(self._stepper, description, arrays)

    def _tallied(self, metrics: Metrics) -> Tallied:
        function, totals = self._stepper.tallying(metrics)
        step = functools.partial(self._stepper.run, function)
        return Tallied(traced_names(metrics), totals, step, lambda: self.updates)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._settings, checkpoints.capture(self._stepper, self._run, probed=False)

    def __setstate__(self, state: tuple[Mapping[str, Any], Any]) -> None:
        settings, saved = state
        Trainer.__init__(self, **settings)
        self._restore(*saved)
