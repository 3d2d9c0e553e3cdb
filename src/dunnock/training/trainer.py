"""The trainer: single steps, whole runs, evaluation and checkpoints."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dunnock.formats.archive import read_archive, write_archive
from dunnock.graph.types import Array
from dunnock.nn.layer import positive
from dunnock.nn.model import Model
from dunnock.nn.summary import Text
from dunnock.runtime.executable import explain
from dunnock.runtime.feed import feed
from dunnock.runtime.files import PathLike
from dunnock.training import checkpoints
from dunnock.training.batches import sources
from dunnock.training.evaluation import Evaluator
from dunnock.training.fitting import Fitting, OnEpoch
from dunnock.training.history import History
from dunnock.training.inspection import Inspection, chosen_layers
from dunnock.training.losses import Penalty
from dunnock.training.metrics import Metrics, resolve
from dunnock.training.problem import Problem
from dunnock.training.run import Run
from dunnock.training.scoring import Score
from dunnock.training.stepper import Stepper
from dunnock.training.updater import Optimizers, Updater


class Trainer:
    """Trains `model` in place to lower the mean of `loss(output, target)`.

    `optimizer` may be `{glob: optimizer or None}`: each weight takes the first glob that matches
    its name, and `None` freezes it. `clip_norm` bounds the norm of the whole gradient. `penalty`
    is a function of the trainable weights by name, or a list of them, to add to the objective.

    Wherever there is a `sample_weight`, it multiplies each sample's (or step's) loss.
    """

    def __init__(
        self,
        model: Model,
        loss: Score,
        optimizer: Optimizers,
        *,
        clip_norm: float | None = None,
        penalty: Penalty | Sequence[Penalty] | None = None,
    ) -> None:
        self._settings = {"model": model, "loss": loss, "optimizer": optimizer}
        self._settings |= {"clip_norm": clip_norm, "penalty": penalty}
        self._problem = Problem(model, loss, penalty)
        self._stepper = Stepper(self._problem, Updater(model, optimizer, clip_norm))
        self._evaluators: dict[Metrics, Evaluator] = {}
        self._run: Run | None = None

    @property
    def model(self) -> Model:
        return self._problem.model

    @property
    def updates(self) -> int:
        """The number of updates so far."""
        return self._stepper.updater.updates_so_far

    @property
    def skipped(self) -> int:
        """The number of samples that the loss has left out of training steps so far."""
        return int(self._stepper.counters.arrays["skipped"])

    @property
    def history(self) -> History:
        """The history of the latest run, even one that was interrupted."""
        return copy.deepcopy(self._run.history) if self._run else History()

    def step(
        self, x: Any, y: Any = None, *, sample_weight: Any = None, return_output: bool = False
    ) -> Any:
        """Make one update, and return the loss before it, or `(loss, output)`.

        A loss or gradient that is not finite raises `FloatingPointError`, and nothing changes.
        """
        stepper = self._stepper
        if not return_output:
            return float(stepper.run(stepper.step, x, y, sample_weight))
        loss, output = stepper.run(stepper.step_with_output, x, y, sample_weight)
        return float(loss), output

    def gradient(self, x: Any, y: Any = None, *, sample_weight: Any = None) -> tuple[float, Array]:
        """The first half of a step: `(loss, flat gradient)`, unclipped, and zero where frozen."""
        return self._stepper.gradient(x, y, sample_weight)

    def apply_gradient(self, flat: Any) -> None:
        """The second half: clip, update, and keep the last `gradient`'s running statistics."""
        self._stepper.apply_gradient(flat)

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        metrics: Any = (),
        sample_weight: Any = None,
        batch_size: int | None = None,
    ) -> dict[str, float]:
        """The loss and the metrics over a whole data set, in evaluation mode.

        A metric is a name such as "accuracy" or "top5", or tensor code like a loss.
        """
        batch_size = None if batch_size is None else positive(batch_size, "The batch size")
        return self._evaluator(resolve(metrics))(x, y, sample_weight, batch_size)

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int | None = 1,
        batch_size: int = 32,
        sample_weight: Any = None,
        shuffle: bool = True,
        similar_lengths: bool = False,
        validation: Any = None,
        patience: int | None = None,
        metrics: Any = (),
        on_epoch: OnEpoch | Sequence[OnEpoch] | None = None,
        checkpoint: PathLike | None = None,
        tag: str | None = None,
        progress: bool = True,
    ) -> History:
        """Train for `epochs` or, if that is `None`, until something stops the run.

        x: the inputs, or a function of a NumPy generator that yields an epoch's `(x, y)` batches.
        similar_lengths: put sequences of about the same length in one batch.
        validation: a fraction of the samples, split off by the model's seed, or `(x, y)`.
        patience: stop after this many epochs with no better validation loss (or training loss, if
            there is no validation). However the run ends, the best weights are then restored.
        on_epoch: a function, or several, of `(epoch, figures)`, counting from 1. Returning `True`
            stops the run.
        checkpoint: a file that is written after each epoch and on Ctrl-C. If it exists, the run
            resumes from it bit for bit, and `epochs` counts the epochs that it holds.
        tag: a label that is kept in the history and the checkpoint.
        """
        limit = math.inf if epochs is None else 0 if epochs == 0 else positive(epochs, "epochs")
        if patience:
            positive(patience, "The patience")
        if tag is not None and not isinstance(tag, str):
            raise ValueError(f"A tag is text, not {tag!r}.")
        callbacks = [on_epoch] if callable(on_epoch) else on_epoch or []
        resumed = None
        if checkpoint is not None and Path(checkpoint).exists():
            self.restore(checkpoint)
            resumed = self._run
        chosen = resolve(metrics)
        data = sources(
            self._problem, (x, y, sample_weight), validation, batch_size, shuffle, similar_lengths
        )
        fitting = Fitting(self._stepper, *data, chosen, self._evaluator(chosen), patience, progress)
        self._run = run = fitting.begin(resumed, tag)

        def save() -> None:
            if checkpoint is not None:
                self.checkpoint(checkpoint)

        if resumed is None and checkpoint is not None and not Path(checkpoint).parent.is_dir():
            raise FileNotFoundError(f"There is no folder for the checkpoint {checkpoint}.")
        try:
            while run.history.epochs < limit and not run.out_of_patience(patience):
                figures = fitting.epoch(epochs)
                save()
                stops = [callback(run.history.epochs, figures) for callback in callbacks]
                if run.history.epochs in run.history.inspections:
                    save()
                if any(stops):
                    break
        except KeyboardInterrupt:
            save()
            if epochs is not None:
                raise
        if patience is not None:
            self.model.set_weights(run.best_weights)
        return self.history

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

    def checkpoint(self, path: PathLike) -> None:
        """Save the weights, the optimizer's state and the progress of `fit`, atomically."""
        write_archive(path, "checkpoint", *checkpoints.capture(self._stepper, self._run))

    def restore(self, path: PathLike) -> None:
        """Load a checkpoint of the same network and optimizer, and take its seed."""
        with read_archive(path, "checkpoint") as (description, arrays):
            self._run = checkpoints.restore(self._stepper, description, arrays)

    def reset(self) -> None:
        """Return the optimizer and its schedule to their start. The weights stay."""
        self._stepper.updater.reset()
        self._run = None

    def explain(self, x: Any, y: Any = None, *, form: str = "schedule") -> str:
        """What `step(x, y)` runs, in one of the forms of `Model.explain`."""
        signature, values = self._stepper.step.describe(x, y, None)
        variant = self._stepper.step.variant(signature, feed(signature.fields, values)[0])
        return Text(explain(variant.graph, form))

    def _evaluator(self, metrics: Metrics) -> Evaluator:
        if metrics not in self._evaluators:
            self._evaluators[metrics] = Evaluator(self._problem, metrics)
        return self._evaluators[metrics]

    def __getstate__(self) -> tuple[Any, ...]:
        return self._settings, checkpoints.capture(self._stepper, self._run)

    def __setstate__(self, state: tuple[Mapping[str, Any], Any]) -> None:
        settings, saved = state
        Trainer.__init__(self, **settings)
        self._run = checkpoints.restore(self._stepper, *saved)
