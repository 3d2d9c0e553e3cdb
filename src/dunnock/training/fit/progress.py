"""What a run shows on standard error: one bar for a person, or a line now and then for a log."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

Figures = Callable[[], Mapping[str, float]]

# The least time between a log's lines: at the end of an epoch, and within one.
_EPOCH_SECONDS, _BATCH_SECONDS = 10, 60


class Progress:
    """This one shows nothing. `epochs` and each epoch's `batches` are `None` if unknown."""

    def __init__(self, epochs: int | None, batches: int | None) -> None:
        self._epochs, self._batches = epochs, batches
        self._epoch = self._done = 0

    @property
    def _title(self) -> str:
        return f"Epoch {self._epoch}" + (f"/{self._epochs}" if self._epochs else "")

    def begin_epoch(self, number: int, done: int) -> None:
        """An epoch, counting from 1, begins or resumes after `done` batches."""
        self._epoch, self._done = number, done

    def advance(self, batches: int, figures: Figures) -> None:
        pass

    def end_epoch(self, figures: Mapping[str, float]) -> None:
        pass

    def close(self) -> None:
        pass


class _Bar(Progress):
    def __init__(self, epochs: int | None, batches: int | None) -> None:
        super().__init__(epochs, batches)
        with warnings.catch_warnings(action="ignore"):  # A notebook without widgets gets text.
            from tqdm.auto import tqdm  # It is slow to import, and predicting never needs it.

        self._make = tqdm
        self._bar: Any = None
        self._validation: dict[str, float] = {}

    def begin_epoch(self, number: int, done: int) -> None:
        super().begin_epoch(number, done)
        if self._bar is None:
            total = self._epochs and self._batches and self._epochs * self._batches
            done += (number - 1) * (self._batches or 0)
            self._bar = self._make(desc=self._title, initial=done, total=total, unit="batch")
        self._bar.set_description(self._title, refresh=False)

    def advance(self, batches: int, figures: Figures) -> None:
        if self._bar is not None and self._bar.update(batches):
            self._bar.set_postfix_str(_text({**figures(), **self._validation}), refresh=False)

    def end_epoch(self, figures: Mapping[str, float]) -> None:
        self._validation = {n: x for n, x in figures.items() if n.startswith("validation_")}
        if self._bar is not None:
            self._bar.set_postfix_str(_text(figures), refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.refresh()  # A widget isn't redrawn as it closes.
            self._bar.close()


class _Log(Progress):
    """Whole lines, with no carriage returns: the first epoch's, the last's, and some between."""

    def __init__(self, epochs: int | None, batches: int | None) -> None:
        super().__init__(epochs, batches)
        self._start = self._written = time.monotonic()
        self._unwritten, self._is_first = "", True

    def advance(self, batches: int, figures: Figures) -> None:
        self._done += batches
        if time.monotonic() - self._written >= _BATCH_SECONDS:
            of = f"/{self._batches}" if self._batches else ""
            self._write(self._line(f", batch {self._done}{of}", figures()))

    def end_epoch(self, figures: Mapping[str, float]) -> None:
        self._unwritten = self._line("", figures)
        if self._is_first or time.monotonic() - self._written >= _EPOCH_SECONDS:
            self._write(self._unwritten)
        self._is_first = False

    def close(self) -> None:
        if self._unwritten:
            self._write(self._unwritten)

    def _line(self, place: str, figures: Mapping[str, float]) -> str:
        return f"{self._title}{place} [{time.monotonic() - self._start:.1f} s]: {_text(figures)}"

    def _write(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)
        self._unwritten, self._written = "", time.monotonic()


def progress_for(shown: bool, epochs: int | None, batches: int | None) -> Progress:
    if not shown or sys.stderr is None:
        return Progress(epochs, batches)
    # A notebook's stream isn't a terminal, but it redraws a line as one does.
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    is_terminal = getattr(sys.stderr, "isatty", bool)()
    return (_Bar if in_notebook or is_terminal else _Log)(epochs, batches)


def _text(figures: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name}={x}" if isinstance(x, int) else f"{name}={x:.4g}" for name, x in figures.items()
    )
