"""One epoch: its steps and its record."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.model.model import Model
from dunnock.system.interrupts import uninterrupted
from dunnock.training.accumulation import Accumulator
from dunnock.training.fit.batches import Epoch, FromArrays, FromLoader
from dunnock.training.fit.history import History, append_epoch
from dunnock.training.fit.progress import Progress
from dunnock.training.fit.run import Run
from dunnock.training.fit.steps import Start, StepResults, one_by_one, queued
from dunnock.training.metrics.tallies import Totals

OnEpoch = Callable[[int, dict[str, float]], Any]
OnStep = Callable[[int, float], Any]


@dataclass(frozen=True)
class Tallied:
    """A `step(x, y, sample_weight)` that gives its loss, and adds it and the metrics to `totals`.

    Their `BATCHES` cell rises by one with each batch. Since it is written with the weights, it says
    how far an epoch has come wherever an interrupt falls. `observe` is told each epoch's loss.
    Where the back end can queue a step, `start` does.
    """

    totals: Totals
    step: Callable[[Any, Any, Any], Any]
    updates: Callable[[], int]
    accumulator: Accumulator | None = None
    observe: Callable[[float], None] = lambda loss: None
    start: Start | None = None


@dataclass(frozen=True)
class Fitting:
    model: Model
    tallied: Tallied
    batches: FromArrays | FromLoader
    accumulate: int
    validate: Callable[[], dict[str, float]]
    stops_at: Callable[[int, float], bool] | None
    keep_best: bool
    progress: Progress

    @property
    def settings(self) -> dict[str, Any]:
        """What must stay the same within an epoch."""
        settings: dict[str, Any] = {"metrics": self.tallied.totals.names}
        if isinstance(self.batches, FromArrays):
            settings["training samples"] = len(self.batches.indices)
            settings |= {k: v for k, v in vars(self.batches).items() if isinstance(v, int)}
        if self.accumulate > 1:
            settings["accumulate"] = self.accumulate
        return settings

    def begin(self, resumed: Run | None, tag: str | None) -> Run:
        totals, settings = self.tallied.totals, self.settings
        totals.clear()
        run = resumed or Run(settings, History(), self.tallied.updates(), totals)
        if run.totals.batches:
            totals.add(run.totals.get())
        if self.keep_best and run.history.epochs and not run.best_weights:
            run.best_weights = self.model.get_weights()  # The earlier best weights weren't kept.
            losses = run.history.get("validation_loss", run.history["loss"])
            run.history.best_epoch, run.best_loss = run.history.epochs, losses[-1]
        run.history.tag = run.history.tag if tag is None else tag
        return dataclasses.replace(run, settings=settings, totals=totals)

    def epoch(self, run: Run) -> tuple[dict[str, float] | None, bool]:
        """The present epoch's figures if it is finished, and whether a callback stopped the run."""
        done, totals = run.totals.batches, self.tallied.totals
        if not done:
            run.epoch_start = self.tallied.updates()
        rng = np.random.default_rng([self.model.seed, 2, run.epoch_start])
        self.progress.begin_epoch(run.history.epochs + 1, done)
        steps = self._accumulated if self.accumulate > 1 else self._steps
        stopped = False
        # A user's generator should clean up now, not when an error's traceback is dropped.
        with (
            contextlib.closing(self.batches.epoch(rng, done)) as batches,
            contextlib.closing(steps(batches)) as updates,
        ):
            for count, loss in updates:
                self.progress.advance(count, totals.means)
                if loss is not None and self.stops_at:
                    stopped = self.stops_at(self.tallied.updates(), float(loss))
                if stopped and totals.batches != self.batches.count:
                    return None, True
        if totals.is_empty:
            totals.clear()
            raise ValueError(
                "The epoch had no batches with samples or steps to learn from. If x is a "
                "function, it must make its batches anew at each call."
            )
        found = self._record(run)
        self.progress.end_epoch(found)
        return found, stopped

    def _steps(self, batches: Epoch) -> StepResults:
        """Make each update, and give its number of batches, and its loss if that is known."""
        tallied = self.tallied
        if tallied.start and not self.stops_at:
            return queued(tallied.start, tallied.step, batches, tallied.totals.count_batches)
        return one_by_one(tallied.step, batches, tallied.totals.count_batches)

    def _accumulated(self, batches: Epoch) -> StepResults:
        accumulator = self.tallied.accumulator
        assert accumulator
        while True:
            accumulator.begin()
            group = itertools.islice(batches, self.accumulate)
            empty: list[int] = []
            if self.tallied.start:
                added = queued(accumulator.start, accumulator.add, group, empty.append)
            else:
                added = one_by_one(accumulator.add, group, empty.append)
            with contextlib.closing(added):
                count = sum(1 for _ in added)
            if not count:
                return
            if count == len(empty):
                self.tallied.totals.count_batches(count)
            yield count, None if count == len(empty) else accumulator.update(len(empty))

    def _record(self, run: Run) -> dict[str, float]:
        found = self.tallied.totals.means()
        found |= {f"validation_{name}": value for name, value in self.validate().items()}
        loss = found.get("validation_loss", found["loss"])
        with uninterrupted():
            append_epoch(run.history, found)
            self.tallied.observe(loss)
            if loss < run.best_loss:
                run.history.best_epoch, run.best_loss = run.history.epochs, loss
                run.best_weights = self.model.get_weights() if self.keep_best else {}
            self.tallied.totals.clear()
        return found
