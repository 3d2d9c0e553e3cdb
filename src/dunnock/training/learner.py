"""What every way of training shares: evaluation, and whole runs."""

from __future__ import annotations

import abc
import copy
import math
import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.formats.archive import read_archive, write_archive
from dunnock.graph.types import Array
from dunnock.nn.layer import positive
from dunnock.nn.model import Model
from dunnock.runtime.files import PathLike
from dunnock.training.batches import FromArrays, sources
from dunnock.training.evaluation import Evaluator
from dunnock.training.fitting import Fitting, OnEpoch, Tallied
from dunnock.training.history import History
from dunnock.training.metrics import Metrics, resolve
from dunnock.training.problem import Problem
from dunnock.training.run import Run


class Learner(abc.ABC):
    """A subclass says how one update is made, and how its state is saved."""

    _default_batch_size: int
    _checkpoint_kind: str

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._evaluators: dict[tuple[Metrics, bool], Evaluator] = {}
        self._run: Run | None = None

    @abc.abstractmethod
    def _capture(self) -> tuple[dict[str, Any], dict[str, Array]]: ...

    @abc.abstractmethod
    def _restore(self, description: Mapping[str, Any], arrays: Mapping[str, Array]) -> None: ...

    @abc.abstractmethod
    def _tallied(self, metrics: Metrics) -> Tallied: ...

    def _adjusted(self, batches: FromArrays) -> FromArrays:
        return batches

    @property
    def model(self) -> Model:
        """The model that is trained."""
        return self._problem.model

    @property
    def history(self) -> History:
        """The history of the latest run, even one that was interrupted."""
        return copy.deepcopy(self._run.history) if self._run else History()

    def checkpoint(self, path: PathLike) -> None:
        """Save the weights, the state of training and the progress of `fit`, atomically.

        Under MPI, rank 0 writes it and the others do nothing.
        """
        if self._problem.team.rank == 0:
            write_archive(path, self._checkpoint_kind, *self._capture())

    def restore(self, path: PathLike) -> None:
        """Load a checkpoint of the same network and kind of training, and take its seed.

        Under MPI, every rank calls this, and rank 0 reads the file.
        """

        def read() -> Any:
            with read_archive(path, self._checkpoint_kind) as saved:
                self._restore(*saved)
            return saved

        saved = self._problem.team.from_first(read)
        if self._problem.team.rank:
            self._restore(*saved)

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
        with self._problem.team.together():
            batch_size = None if batch_size is None else positive(batch_size, "The batch size")
            return self._evaluator(resolve(metrics))(x, y, sample_weight, batch_size)

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int | None = 1,
        batch_size: int | None = None,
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
        batch_size: by default, 32 for a `Trainer` and all the data for `HessianFree`.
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
        team = self._problem.team
        with team.sharing_interrupts(), team.together():
            limit = math.inf if epochs is None else 0 if epochs == 0 else positive(epochs, "epochs")
            if patience:
                positive(patience, "The patience")
            if tag is not None and not isinstance(tag, str):
                raise ValueError(f"A tag is text, not {tag!r}.")
            callbacks = [on_epoch] if callable(on_epoch) else on_epoch or []
            chosen = resolve(metrics)
            fraction = validation if isinstance(validation, numbers.Real) else validation is None
            options = epochs, batch_size, shuffle, similar_lengths, fraction, patience
            team.require_same("the options of fit", (*options, checkpoint is None))
            resumed = self._resume(checkpoint)  # First: its seed splits off the validation data.
            size = self._default_batch_size if batch_size is None else batch_size
            batches, held_out = sources(
                self._problem, (x, y, sample_weight), validation, size, shuffle, similar_lengths
            )
            fitting = Fitting(
                self.model,
                self._tallied(chosen),
                self._adjusted(batches) if isinstance(batches, FromArrays) else batches,
                (lambda: self._evaluator(chosen)(*held_out, None)) if held_out else dict,
                keep_best=patience is not None,
                progress=progress and team.rank == 0,
            )
            self._run = run = fitting.begin(resumed, tag)

            def save() -> None:
                if checkpoint is not None:
                    team.from_first(lambda: self.checkpoint(checkpoint))

            try:
                while run.history.epochs < limit and not run.out_of_patience(patience):
                    figures = fitting.epoch(run, epochs)
                    save()
                    stops = [callback(run.history.epochs, figures) for callback in callbacks]
                    if team.any(run.history.epochs in run.history.inspections):
                        save()
                    if team.any(any(stop is True or stop is np.True_ for stop in stops)):
                        break
            except KeyboardInterrupt:
                save()
                if epochs is not None:
                    raise
        if patience is not None:
            self.model.set_weights(run.best_weights)
        return self.history

    def _resume(self, checkpoint: PathLike | None) -> Run | None:
        if checkpoint is None or not self._problem.team.from_first(lambda: _exists(checkpoint)):
            return None
        self.restore(checkpoint)
        return self._run

    def _evaluator(self, metrics: Metrics, *, divides: bool = True) -> Evaluator:
        if (metrics, divides) not in self._evaluators:
            self._evaluators[metrics, divides] = Evaluator(self._problem, metrics, divides=divides)
        return self._evaluators[metrics, divides]


def _exists(checkpoint: PathLike) -> bool:
    if not Path(checkpoint).parent.is_dir():
        raise FileNotFoundError(f"There is no folder for the checkpoint {checkpoint}.")
    return Path(checkpoint).exists()
