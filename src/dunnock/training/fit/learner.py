"""What every way of training shares: evaluation, and whole runs."""

from __future__ import annotations

import abc
import contextlib
import copy
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.formats.archive import read_archive, write_archive
from dunnock.graph.types import Array, positive
from dunnock.model.model import Model
from dunnock.system.files import PathLike
from dunnock.system.recent import Recent
from dunnock.training.checkpoints import contents
from dunnock.training.checkpoints.contents import Saved
from dunnock.training.fit.batches import FromArrays, sources
from dunnock.training.fit.epochs import Fitting, OnEpoch, Tallied
from dunnock.training.fit.history import History
from dunnock.training.fit.run import Run
from dunnock.training.metrics.evaluation import Evaluator
from dunnock.training.metrics.naming import Metrics, resolve
from dunnock.training.problem import Problem


class Learner(abc.ABC):
    """A subclass says how one update is made, and how its state is saved."""

    _default_batch_size: int
    _checkpoint_kind: str

    def __init__(self, problem: Problem, settings: dict[str, Any], turn: Any) -> None:
        """`settings` are the subclass's arguments, and a step holds the lock `turn`."""
        self._problem, self._settings, self._turn = problem, settings, turn
        self._evaluators: Recent[tuple[Metrics, bool], Evaluator] = Recent(8)
        self._run: Run | None = None

    @abc.abstractmethod
    def _own_state(self) -> Saved: ...

    @abc.abstractmethod
    def _restorer(self, saved: Saved) -> Callable[[], None]:
        """Check a saved state, and give the function that puts it in place."""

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
        if self._problem.group.rank == 0:
            with self._captured(probed=True) as saved:
                write_archive(path, self._checkpoint_kind, *saved)

    def restore(self, path: PathLike) -> None:
        """Load a checkpoint of the same network and kind of training, and take its seed.

        Under MPI, every rank calls this, and rank 0 reads the file.
        """

        def read() -> Any:
            with read_archive(path, self._checkpoint_kind) as saved:
                self._restore(*saved)
            return saved

        saved = self._problem.group.broadcast(read)
        if self._problem.group.rank:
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
        with self._problem.group.sharing_errors():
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
        on_epoch: a function, or several, of `(epoch, metrics)`, counting from 1. Returning `True`
            stops the run.
        checkpoint: a file that is written after each epoch and on Ctrl-C. If it exists, the run
            resumes from it bit for bit, and `epochs` counts the epochs that it holds.
        tag: a label that is kept in the history and the checkpoint.
        """
        group = self._problem.group
        with group.sharing_interrupts(), group.sharing_errors():
            if epochs not in (None, 0):
                positive(epochs, "epochs")
            if patience:
                positive(patience, "The patience")
            if tag is not None and not isinstance(tag, str):
                raise ValueError(f"A tag is text, not {tag!r}.")
            callbacks = [on_epoch] if callable(on_epoch) else on_epoch or []
            chosen = resolve(metrics)
            fraction = validation if isinstance(validation, numbers.Real) else validation is None
            options = epochs, batch_size, shuffle, similar_lengths, fraction, patience
            group.require_same("the options of fit", (*options, checkpoint is None))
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
                progress=progress and group.rank == 0,
            )
            self._run = run = fitting.begin(resumed, tag)
            self._run_epochs(fitting, run, epochs, patience, callbacks, checkpoint)
        if patience is not None:
            self.model.set_weights(run.best_weights)
        return self.history

    def __getstate__(self) -> tuple[Any, ...]:
        added = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        with self._captured(probed=False) as saved:
            return self._settings, copy.deepcopy(tuple(saved)), added

    def _unpickle(self, saved: Any, added: Mapping[str, Any] | None = None) -> None:
        self._restore(*saved)
        vars(self).update(added or {})

    @contextlib.contextmanager
    def _captured(self, *, probed: bool) -> Iterator[Saved]:
        """The state's own arrays, which no step changes until the block ends."""
        model = self.model.internals
        with self._turn, model.weights.lock:
            yield contents.capture(model, self._run, self._own_state(), probed=probed)

    def _restore(self, description: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        model, saved = self.model.internals, Saved(description, arrays)
        with self._turn, model.weights.lock:
            self._run = contents.restore(model, saved, self._restorer(saved))

    def _run_epochs(
        self,
        fitting: Fitting,
        run: Run,
        epochs: int | None,
        patience: int | None,
        callbacks: Sequence[OnEpoch],
        checkpoint: PathLike | None,
    ) -> None:
        group, limit = self._problem.group, math.inf if epochs is None else epochs

        def save() -> None:
            if checkpoint is not None:
                group.broadcast(lambda: self.checkpoint(checkpoint))

        try:
            while run.history.epochs < limit and not run.out_of_patience(patience):
                metrics = fitting.epoch(run, epochs)
                save()
                stops = [callback(run.history.epochs, metrics) for callback in callbacks]
                if group.any(run.history.epochs in run.history.inspections):
                    save()
                if group.any(any(stop is True or stop is np.True_ for stop in stops)):
                    break
        except KeyboardInterrupt:
            save()
            if epochs is not None:
                raise

    def _resume(self, checkpoint: PathLike | None) -> Run | None:
        if checkpoint is None or not self._problem.group.broadcast(lambda: _exists(checkpoint)):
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
