"""What every way of training shares: evaluation, and whole runs."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.formats.archive import read_archive, write_archive
from dunnock.graph.printing import call_text, stable_repr
from dunnock.graph.types import Array, positive
from dunnock.model.model import Model
from dunnock.system.bounded_cache import BoundedCache
from dunnock.system.files import PathLike
from dunnock.training.checkpoints import contents
from dunnock.training.checkpoints.contents import Saved
from dunnock.training.checkpoints.identity import constants_of
from dunnock.training.fit.batches import FromArrays, FromLoader, HeldOut, from_arrays, held_out
from dunnock.training.fit.data_identity import SAMPLES, DataIdentity
from dunnock.training.fit.epochs import Fitting, OnEpoch, OnStep, Tallied
from dunnock.training.fit.history import History
from dunnock.training.fit.loaders import Arguments, Loader, loader_for_inputs
from dunnock.training.fit.progress import progress_for
from dunnock.training.fit.resuming import AFRESH, require_repeated, require_same_epoch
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
        self._evaluators: BoundedCache[tuple[Metrics, bool], Evaluator] = BoundedCache(8)
        self._run: Run | None = None

    @property
    @abc.abstractmethod
    def updates(self) -> int: ...

    @abc.abstractmethod
    def _own_state(self) -> Saved: ...

    @abc.abstractmethod
    def _restorer(self, saved: Saved, *, repeats_call: bool) -> Callable[[], None]:
        """Check a saved state, and give the function that puts it in place.

        With `repeats_call`, the call of `fit` that was saved is being made again.
        """

    @abc.abstractmethod
    def _tallied(self, metrics: Metrics, *, accumulating: bool) -> Tallied: ...

    @abc.abstractmethod
    def _progress(self) -> dict[str, Any]:
        """What to print after the settings."""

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
        self._restore(*self._read(path))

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
            description, arrays = self._own_state()
            own = Saved({**description, "recipe": self._recipe()}, arrays)
            yield contents.capture(model, self._run, own, probed=probed)

    def _read(self, path: PathLike) -> Saved:
        """A checkpoint that is known to fit."""

        def read() -> Any:
            with read_archive(path, self._checkpoint_kind) as saved:
                self._checked(Saved(*saved))
            return saved

        return Saved(*self._problem.group.broadcast(read))

    def _checked(self, saved: Saved, *, repeats_call: bool = False) -> contents.Restorer:
        own = self._restorer(saved, repeats_call=repeats_call)
        return contents.restorer(self.model.internals, saved, own)

    def _restore(self, description: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        self._put_in_place(self._checked(Saved(description, arrays)))

    def _put_in_place(self, restorer: contents.Restorer) -> None:
        with self._turn, self.model.internals.weights.lock:
            restorer.restore()
            self._run = restorer.run

    def _recipe(self) -> dict[str, str]:
        """The settings that aren't arguments of `fit`, as text."""
        settings = {k: v for k, v in self._settings.items() if k not in ("model", "comm")}
        texts = {name: stable_repr(x) for name, x in settings.items()}
        return texts | constants_of(self.model.internals.blueprint)

    def _validated(self, held: HeldOut, evaluate: Evaluator) -> dict[str, float]:
        """Any draws follow from the count of updates, so a resumed run has the same ones."""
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

    def _read_any(self, checkpoint: PathLike | None) -> Saved | None:
        if checkpoint is None or not self._problem.group.broadcast(lambda: _exists(checkpoint)):
            return None
        return self._read(checkpoint)

    def _resume(
        self,
        saved: Saved,
        fitting: Fitting,
        data: DataIdentity,
        call: dict[str, Any],
        patience: int | None,
    ) -> Run | None:
        """Restore a checkpoint, unless that would ignore the data or a setting."""
        run, seed, _ = self._checked(saved)
        if self.model.internals.seed_was_given and seed != self.model.seed:
            raise ValueError(
                f"The checkpoint has the seed {seed}, so {self.model.seed} would be ignored. "
                + AFRESH
            )
        if run:
            samples = run.settings.get("training samples")  # All that 0.2.0 knew of its data.
            data.require_same(run.data or ({SAMPLES: samples} if samples else {}))
            require_same_epoch(run, fitting.settings)
            if run.is_over(call["epochs"], patience):
                require_repeated(run, call, saved.description.get("recipe", {}))
        self._put_in_place(
            self._checked(saved, repeats_call=bool(run and run.calls[-1:] == [call]))
        )
        return self._run

    def _evaluator(self, metrics: Metrics, *, divides: bool = True) -> Evaluator:
        if (metrics, divides) not in self._evaluators:
            self._evaluators[metrics, divides] = Evaluator(self._problem, metrics, divides=divides)
        return self._evaluators[metrics, divides]


def _listed(callbacks: Any) -> Sequence[Callable[..., Any]]:
    return [callbacks] if callable(callbacks) else list(callbacks or ())


def _exists(checkpoint: PathLike) -> bool:
    if not Path(checkpoint).parent.is_dir():
        raise FileNotFoundError(f"There is no folder for the checkpoint {checkpoint}.")
    return Path(checkpoint).exists()
