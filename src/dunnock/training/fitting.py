"""The loop over epochs."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.ops.control import SampleError
from dunnock.training.batches import Arguments, FromArrays, FromFunction
from dunnock.training.evaluation import Evaluator, figures, traced_names
from dunnock.training.history import History
from dunnock.training.metrics import Metrics
from dunnock.training.run import Run
from dunnock.training.stepper import Stepper

OnEpoch = Callable[[int, dict[str, float]], Any]


@dataclass
class Fitting:
    stepper: Stepper
    batches: FromArrays | FromFunction
    validation: Arguments | None
    metrics: Metrics
    evaluator: Evaluator
    patience: int | None
    progress: bool
    run: Run | None = None

    def begin(self, resumed: Run | None, tag: str | None) -> Run:
        totals = self.stepper.tallying(self.metrics)[1]
        settings: dict[str, Any] = {"metrics": traced_names(self.metrics)}
        if isinstance(self.batches, FromArrays):
            settings["training samples"] = len(self.batches.indices)
            settings |= {k: v for k, v in vars(self.batches).items() if isinstance(v, int)}
        run = resumed or Run(settings, History(), self.stepper.updater.updates_so_far, totals * 0)
        changed = [
            key for key in settings | run.settings if settings.get(key) != run.settings.get(key)
        ]
        if changed and run.epoch_start != self.stepper.updater.updates_so_far:
            raise ValueError(
                f"The checkpoint is from the middle of an epoch whose {changed[0]} was "
                f"{run.settings.get(changed[0])}, not {settings.get(changed[0])}. Finish that "
                "epoch as it began, or give another path to start afresh."
            )
        totals[...] = 0 if changed or not resumed else run.totals
        run.history.tag = run.history.tag if tag is None else tag
        self.run = dataclasses.replace(run, settings=settings, totals=totals)
        return self.run

    def epoch(self, epochs: int | None) -> dict[str, float]:
        """Finish the present epoch, and record it."""
        run, stepper = self.run, self.stepper
        assert run
        step = stepper.tallying(self.metrics)[0]
        done = stepper.updater.updates_so_far - run.epoch_start
        rng = np.random.default_rng([stepper.model.seed, 2, run.epoch_start])
        title = f"Epoch {run.history.epochs + 1}" + (f"/{epochs}" if epochs else "")
        with _bar(title, done, self.batches.count, self.progress) as bar:
            for arguments, samples in self.batches.epoch(rng, done):
                try:
                    stepper.run(step, *arguments)
                except SampleError as error:
                    if samples is None or error.sample is None:
                        raise
                    raise SampleError(error.cause, int(samples[error.sample]), error.step) from None
                if bar is not None and bar.update():
                    bar.set_postfix(figures(traced_names(self.metrics), run.totals), refresh=False)
            if stepper.updater.updates_so_far == run.epoch_start:
                raise ValueError(
                    "The function gave no batches. It must make them anew at each call."
                )
            found = self._record(run)
            if bar is not None:
                bar.set_postfix(found)
        return found

    def _record(self, run: Run) -> dict[str, float]:
        found = figures(traced_names(self.metrics), run.totals)
        if self.validation:
            held_out = self.evaluator(*self.validation, None)
            found |= {f"validation_{name}": value for name, value in held_out.items()}
        loss = found.get("validation_loss", found["loss"])
        best = (
            self.stepper.model.get_weights()
            if self.patience is not None and loss < run.best_loss
            else None
        )
        with _uninterrupted():
            run.history._append(found)
            if loss < run.best_loss:
                run.history.best_epoch, run.best_loss = run.history.epochs, loss
                run.best_weights = best or {}
            run.epoch_start, run.totals[...] = self.stepper.updater.updates_so_far, 0
        return found


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the end of a few lines that must happen together."""
    if threading.current_thread() is not threading.main_thread() or not signal.getsignal(
        signal.SIGINT
    ):
        yield
        return
    received: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def _bar(title: str, done: int, count: int | None, shown: bool) -> Any:
    if not shown:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm  # It is slow to import, and predicting never needs it.

    return tqdm(desc=title, initial=done, total=count, unit="batch")
