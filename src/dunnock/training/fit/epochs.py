"""One epoch: its batches, its progress bar and its record."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.types import Array
from dunnock.model.model import Model
from dunnock.ops.control import SampleError
from dunnock.system.interrupts import uninterrupted
from dunnock.training.fit.batches import FromArrays, FromFunction
from dunnock.training.fit.history import History, append_epoch
from dunnock.training.fit.run import Run
from dunnock.training.metrics.evaluation import mean_metrics
from dunnock.training.stepper import EmptyBatchError

_BATCHES_DONE = 1, 1

OnEpoch = Callable[[int, dict[str, float]], Any]


@dataclass(frozen=True)
class Tallied:
    """A `step(x, y, sample_weight)` that adds a (total, count) for each of `names` to `totals`.

    The second count rises by one with each step. Since it moves with the weights, it says how far
    an epoch has come wherever an interrupt falls.
    """

    names: list[str]
    totals: Array
    step: Callable[[Any, Any, Any], object]
    updates: Callable[[], int]


@dataclass(frozen=True)
class Fitting:
    model: Model
    tallied: Tallied
    batches: FromArrays | FromFunction
    validate: Callable[[], dict[str, float]]
    keep_best: bool
    progress: bool

    def begin(self, resumed: Run | None, tag: str | None) -> Run:
        totals, updates = self.tallied.totals, self.tallied.updates()
        settings: dict[str, Any] = {"metrics": self.tallied.names}
        if isinstance(self.batches, FromArrays):
            settings["training samples"] = len(self.batches.indices)
            settings |= {k: v for k, v in vars(self.batches).items() if isinstance(v, int)}
        run = resumed or Run(settings, History(), updates, np.zeros_like(totals))
        before = run.settings
        changed = [key for key in settings | before if settings.get(key) != before.get(key)]
        if changed and run.totals[_BATCHES_DONE]:
            raise ValueError(
                f"The checkpoint is from the middle of an epoch whose {changed[0]} was "
                f"{before.get(changed[0])}, not {settings.get(changed[0])}. Finish that "
                "epoch as it began, or give another path to start afresh."
            )
        totals[...] = 0 if changed else run.totals
        if self.keep_best and run.history.epochs and not run.best_weights:
            run.best_weights = self.model.get_weights()  # The earlier best weights weren't kept.
            losses = run.history.get("validation_loss", run.history["loss"])
            run.history.best_epoch, run.best_loss = run.history.epochs, losses[-1]
        run.history.tag = run.history.tag if tag is None else tag
        return dataclasses.replace(run, settings=settings, totals=totals)

    def epoch(self, run: Run, epochs: int | None) -> dict[str, float]:
        """Finish the present epoch, and record it."""
        done = int(run.totals[_BATCHES_DONE])
        if not done:
            run.epoch_start = self.tallied.updates()
        rng = np.random.default_rng([self.model.seed, 2, run.epoch_start])
        title = f"Epoch {run.history.epochs + 1}" + (f"/{epochs}" if epochs else "")
        with _bar(title, done, self.batches.count, self.progress) as bar:
            for arguments, samples in self.batches.epoch(rng, done):
                try:
                    self.tallied.step(*arguments)
                except EmptyBatchError:  # Its sequences are all empty.
                    run.totals[_BATCHES_DONE] += 1
                except SampleError as error:
                    if samples is None or error.sample is None:
                        raise
                    raise SampleError(error.cause, int(samples[error.sample]), error.step) from None
                if bar is not None and bar.update():
                    bar.set_postfix(mean_metrics(self.tallied.names, run.totals), refresh=False)
            if not run.totals[0, 1] and not run.totals[1, 0]:
                run.totals[...] = 0
                raise ValueError(
                    "The epoch had no batches with samples or steps to learn from. If x is a "
                    "function, it must make its batches anew at each call."
                )
            found = self._record(run)
            if bar is not None:
                bar.set_postfix(found)
        return found

    def _record(self, run: Run) -> dict[str, float]:
        found = mean_metrics(self.tallied.names, run.totals)
        found |= {f"validation_{name}": value for name, value in self.validate().items()}
        loss = found.get("validation_loss", found["loss"])
        with uninterrupted():
            append_epoch(run.history, found)
            if loss < run.best_loss:
                run.history.best_epoch, run.best_loss = run.history.epochs, loss
                run.best_weights = self.model.get_weights() if self.keep_best else {}
            run.totals[...] = 0
        return found


def _bar(title: str, done: int, count: int | None, shown: bool) -> Any:
    if not shown:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm  # It is slow to import, and predicting never needs it.

    return tqdm(desc=title, initial=done, total=count, unit="batch")
