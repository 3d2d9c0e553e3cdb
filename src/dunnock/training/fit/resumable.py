"""Checkpointing, restoring and pickling, which `Trainer` and `HessianFree` share."""

from __future__ import annotations

import abc
import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dunnock.formats.archive import read_archive, write_archive
from dunnock.graph.printing import stable_repr
from dunnock.graph.types import Array
from dunnock.model.model import Model
from dunnock.system.files import PathLike
from dunnock.training.checkpoints import contents
from dunnock.training.checkpoints.contents import Saved
from dunnock.training.checkpoints.identity import constants_of
from dunnock.training.checkpoints.upgrading import upgraded
from dunnock.training.fit.data_identity import SAMPLES, DataIdentity
from dunnock.training.fit.epochs import Fitting
from dunnock.training.fit.history import History
from dunnock.training.fit.run import AFRESH, Run, require_repeated, require_same_epoch
from dunnock.training.problem import Problem


class Resumable(abc.ABC):
    """A subclass says how its own state is saved."""

    _checkpoint_kind: str

    def __init__(self, problem: Problem, settings: dict[str, Any], step_lock: Any) -> None:
        """`settings` are the subclass's arguments. Each step holds `step_lock`."""
        self._problem, self._settings, self._step_lock = problem, settings, step_lock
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
        with self._step_lock, model.weights.lock:
            description, arrays = self._own_state()
            own = Saved({**description, "recipe": self._recipe()}, arrays)
            yield contents.capture(model, self._run, own, probed=probed)

    def _read(self, path: PathLike) -> Saved:
        """A checkpoint that is known to fit."""

        def read() -> Any:
            with read_archive(path, self._checkpoint_kind) as stored:
                saved = upgraded(Saved(*stored), self.model.internals, self._own_state)
                self._checked(saved)
            return tuple(saved)

        return Saved(*self._problem.group.broadcast(read))

    def _checked(self, saved: Saved, *, repeats_call: bool = False) -> contents.Restorer:
        own = self._restorer(saved, repeats_call=repeats_call)
        return contents.restorer(self.model.internals, saved, own)

    def _restore(self, description: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        self._put_in_place(self._checked(Saved(description, arrays)))

    def _put_in_place(self, restorer: contents.Restorer) -> None:
        with self._step_lock, self.model.internals.weights.lock:
            restorer.restore()
            self._run = restorer.run

    def _recipe(self) -> dict[str, str]:
        """The settings that aren't arguments of `fit`, as text."""
        settings = {k: v for k, v in self._settings.items() if k not in ("model", "comm")}
        texts = {name: stable_repr(x) for name, x in settings.items()}
        return texts | constants_of(self.model.internals.blueprint)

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


def _exists(checkpoint: PathLike) -> bool:
    if not Path(checkpoint).parent.is_dir():
        raise FileNotFoundError(f"There is no folder for the checkpoint {checkpoint}.")
    return Path(checkpoint).exists()
