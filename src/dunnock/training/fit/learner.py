"""`fit` and `evaluate`, which `Trainer` and `HessianFree` share."""

from __future__ import annotations

import abc
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dunnock.graph.printing import call_text
from dunnock.graph.types import positive
from dunnock.system.bounded_cache import BoundedCache
from dunnock.system.files import PathLike
from dunnock.training.fit.batches import FromArrays, FromLoader, HeldOut, from_arrays, held_out
from dunnock.training.fit.data_identity import DataIdentity
from dunnock.training.fit.epochs import Fitting, OnEpoch, OnStep, Tallied
from dunnock.training.fit.history import History
from dunnock.training.fit.loaders import Arguments, Loader, loader_for_inputs
from dunnock.training.fit.progress import progress_for
from dunnock.training.fit.resumable import Resumable
from dunnock.training.fit.run import Run
from dunnock.training.metrics.evaluation import Evaluator
from dunnock.training.metrics.naming import Metrics, resolve
from dunnock.training.problem import Problem


class Learner(Resumable):
    """A subclass says how one update is made."""

    _default_batch_size: int

    def __init__(self, problem: Problem, settings: dict[str, Any], step_lock: Any) -> None:
        super().__init__(problem, settings, step_lock)
        self._evaluators: BoundedCache[tuple[Metrics, bool], Evaluator] = BoundedCache(8)

    @abc.abstractmethod
    def _tallied(self, metrics: Metrics, *, accumulating: bool) -> Tallied: ...

    @abc.abstractmethod
    def _progress(self) -> dict[str, Any]:
        """What to print after the settings."""

    def _adjusted(self, batches: FromArrays) -> FromArrays:
        return batches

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

        `x` may be a loader, as for `fit`. A metric is a name such as "accuracy" or "top5", or
        tensor code like a loss.
        """
        with self._problem.group.sharing_errors():
            batch_size = None if batch_size is None else positive(batch_size, "The batch size")
            evaluate = self._evaluator(resolve(metrics, self._problem.loss))
            data = loader_for_inputs(self._problem, x, y, sample_weight) or (x, y, sample_weight)
            call, held = self.model.internals.draws.take(), HeldOut(data, self.model.seed)
            return held.evaluated(lambda each: evaluate(each, batch_size, call))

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
        accumulate: int = 1,
        validation: Any = None,
        patience: int | None = None,
        metrics: Any = (),
        on_epoch: OnEpoch | Sequence[OnEpoch] | None = None,
        on_step: OnStep | Sequence[OnStep] | None = None,
        checkpoint: PathLike | None = None,
        tag: str | None = None,
        progress: bool = True,
    ) -> History:
        """Train for `epochs` or, if that is `None`, until something stops the run.

        x: the inputs, or a loader: anything that can be iterated again for `(x, y)` batches, or a
            function of a NumPy generator that yields an epoch's.
        batch_size: by default, 32 for a `Trainer` and all the data for `HessianFree`.
        similar_lengths: put sequences of about the same length in one batch.
        accumulate: make one update for so many batches, as if they were one.
        validation: a fraction of the samples, split off by the model's seed, `(x, y)` or a loader.
        patience: stop after this many epochs with no better validation loss (or training loss, if
            there is no validation). However the run ends, the best weights are then restored.
        on_epoch: a function, or several, of `(epoch, metrics)`, counting from 1. Returning `True`
            stops the run.
        on_step: the same, of `(updates so far, loss)`, after each update.
        checkpoint: a file that is written after each epoch and on Ctrl-C. If it exists, the run
            resumes from it bit for bit, and `epochs` counts the epochs that it holds. It is
            refused if it is from other data, or if a setting would have no effect.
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
            accumulate = positive(accumulate, "accumulate")
            chosen, on_step = resolve(metrics, self._problem.loss), _listed(on_step)
            fraction = validation if isinstance(validation, numbers.Real) else validation is None
            options = epochs, batch_size, shuffle, similar_lengths, accumulate, fraction, patience
            group.require_same("the options of fit", (*options, checkpoint is None))
            saved = self._read_any(checkpoint)
            seed = saved.description["seed"] if saved else self.model.seed
            batches, held = self._sources(
                (x, y, sample_weight),
                validation,
                epochs,
                batch_size,
                shuffle,
                similar_lengths,
                seed,
            )
            data = DataIdentity(self._problem, batches, held, whole=checkpoint is not None)
            group.require_same("its data", data.found)
            fitting = Fitting(
                self.model,
                self._tallied(chosen, accumulating=accumulate > 1),
                data.batches,
                accumulate,
                functools.partial(self._validated, held, self._evaluator(chosen)) if held else dict,
                functools.partial(self._stops, on_step) if group.any(bool(on_step)) else None,
                keep_best=patience is not None,
                progress=progress_for(progress and group.rank == 0, epochs, batches.count),
            )
            call = {
                "epochs": epochs,
                "accumulate": accumulate,
                **fitting.settings,
                **self._recipe(),
            }
            resumed = saved and self._resume(saved, fitting, data, call, patience)
            self._run = run = fitting.begin(resumed, tag)
            run.data = data.found = run.data | data.found
            if not run.is_over(epochs, patience) and run.calls[-1:] != [call]:
                run.calls.append(call)
            try:
                self._run_epochs(fitting, run, epochs, patience, _listed(on_epoch), checkpoint)
            finally:
                if patience is not None:
                    self.model.set_weights(run.best_weights)
                fitting.progress.close()
        return self.history

    def __setattr__(self, name: str, value: Any) -> None:
        ours = type(self).__module__ == "dunnock"  # A subclass may have its own use for a name.
        changed = vars(self).get("_settings", {}).get(name, value) is not value
        if ours and (changed or name in ("rate", "lr", "learning_rate")):
            raise AttributeError(
                f"Setting a trainer's {name} would have no effect. Set optimizer.rate to change "
                "the rate, and make a new trainer for anything else."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        given = {name: value for name, value in self._settings.items() if value is not None}
        return call_text(type(self).__name__, [], given | self._progress())

    def _validated(self, held: HeldOut, evaluate: Evaluator) -> dict[str, float]:
        """Random draws are seeded by the count of updates, so a resumed run has the same ones."""
        return held.evaluated(lambda each: evaluate(each, None, ~self.updates))

    def _sources(
        self,
        given: Arguments,
        validation: Any,
        epochs: int | None,
        batch_size: int | None,
        shuffle: bool,
        similar_lengths: bool,
        seed: int,
    ) -> tuple[FromArrays | FromLoader, HeldOut | None]:
        """The training batches, and the validation data."""
        problem, held = self._problem, held_out(self._problem, validation, seed)
        fraction, loader = None if held else validation, loader_for_inputs(problem, *given)
        if epochs != 1 and held and isinstance(held.data, Loader):
            held.data.require_repeatable("The validation data")
        if loader is None:
            size = self._default_batch_size if batch_size is None else batch_size
            batches, part = from_arrays(
                problem, given, fraction, size, shuffle, similar_lengths, seed
            )
            return self._adjusted(batches), held or part
        if epochs != 1:
            loader.require_repeatable("x")
        if fraction:
            raise ValueError("When x is a loader or a function, validation is a pair or a loader.")
        if batch_size is not None or similar_lengths:
            raise ValueError(
                "x makes its own batches, so batch_size and similar_lengths have no effect."
            )
        return FromLoader(problem, loader), held

    def _stops(self, callbacks: Sequence[Callable[..., Any]], *arguments: Any) -> bool:
        answers = [callback(*arguments) for callback in callbacks]
        return self._problem.group.any(any(each is True or each is np.True_ for each in answers))

    def _run_epochs(
        self,
        fitting: Fitting,
        run: Run,
        epochs: int | None,
        patience: int | None,
        callbacks: Sequence[OnEpoch],
        checkpoint: PathLike | None,
    ) -> None:
        group = self._problem.group

        def save() -> None:
            if checkpoint is not None:
                group.broadcast(lambda: self.checkpoint(checkpoint))

        def changeable() -> Any:
            """What a callback may change, of all that a checkpoint holds."""
            if checkpoint is None:
                return None
            model, inspections = self.model.internals, len(run.history.inspections)
            return self._recipe(), model.weights.version, model.draws.calls, inspections

        try:
            while not run.is_over(epochs, patience):
                metrics, stopped = fitting.epoch(run)
                save()
                if metrics is None:
                    break
                before = changeable()
                stopped |= self._stops(callbacks, run.history.epochs, metrics)
                if group.any(changeable() != before):
                    save()
                if stopped:
                    break
        except KeyboardInterrupt:
            save()
            if epochs is not None:
                raise

    def _evaluator(self, metrics: Metrics, *, divides: bool = True) -> Evaluator:
        if (metrics, divides) not in self._evaluators:
            self._evaluators[metrics, divides] = Evaluator(self._problem, metrics, divides=divides)
        return self._evaluators[metrics, divides]


def _listed(callbacks: Any) -> Sequence[Callable[..., Any]]:
    return [callbacks] if callable(callbacks) else list(callbacks or ())
