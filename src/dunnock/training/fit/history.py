"""The record of a run."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dunnock.graph.printing import table
from dunnock.system.files import PathLike, write_atomically
from dunnock.training.diagnostics import plots
from dunnock.training.diagnostics.inspection import Inspection, inspection_from_json

_SHOWN_AT_EACH_END = 5


class History(dict[str, list[float]]):
    """One list per metric, with an entry for each epoch.

    The keys are "loss", its terms and the metrics, averaged over the epoch's steps; the same with
    "validation_" before them; and "skipped", if the loss skipped any samples. `best_epoch` counts
    from 1. `tag` is the one that `fit` was given, and `inspections` has what
    `Trainer.inspector` recorded, by epoch.
    """

    def __init__(self, *, tag: str | None = None) -> None:
        super().__init__()
        self.tag = tag
        self.best_epoch: int | None = None
        self.inspections: dict[int, Inspection] = {}

    @property
    def epochs(self) -> int:
        """The number of epochs recorded."""
        return len(self.get("loss", ()))

    def __repr__(self) -> str:
        """A table of the first epochs, the last and the best, which has a star."""
        if not self.epochs or any(len(values) != self.epochs for values in self.values()):
            return f"History({super().__repr__()})"
        rows, gap = [["epoch", *self]], ["..."] + [""] * len(self)
        for n in range(1, self.epochs + 1):
            if min(n, self.epochs + 1 - n) <= _SHOWN_AT_EACH_END or n == self.best_epoch:
                figures = [f"{values[n - 1]:.5g}" for values in self.values()]
                rows.append([f"{n}*" if n == self.best_epoch else str(n), *figures])
            elif rows[-1] is not gap:
                rows.append(gap)
        return table(rows, left=1)

    def plot(self, path: PathLike | None = None) -> Any:
        """A matplotlib figure of the loss and the metrics, which is saved if there is a path."""
        return plots.history(self, path)

    def save(self, path: PathLike) -> None:
        """Write the history as JSON."""
        write_atomically(path, json.dumps(history_as_json(self), indent=1).encode())

    @classmethod
    def load(cls, path: PathLike) -> History:
        """The history that `save` wrote."""
        try:
            return history_from_json(json.loads(Path(path).read_bytes()))
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} is not a saved history: {error!r}.") from None


def append_epoch(history: History, metrics: Mapping[str, float]) -> None:
    epochs = history.epochs
    for name in {**history, **metrics}:
        absent = 0 if name.endswith("skipped") else float("nan")
        history.setdefault(name, [absent] * epochs).append(metrics.get(name, absent))


def history_as_json(history: History) -> dict[str, Any]:
    return {
        "tag": history.tag,
        "best_epoch": history.best_epoch,
        "figures": dict(history),
        "inspections": list(history.inspections.items()),
    }


def history_from_json(saved: Mapping[str, Any]) -> History:
    history = History(tag=saved["tag"])
    history.best_epoch = saved["best_epoch"]
    history.update({name: list(values) for name, values in dict(saved["figures"]).items()})
    if not (
        isinstance(history.tag, str | None)
        and history.best_epoch in (None, *range(1, history.epochs + 1))
        and all(len(values) == history.epochs for values in history.values())
        and all(type(x) in (int, float) for values in history.values() for x in values)
    ):
        raise ValueError("Its history is damaged.")
    history.inspections = {n: inspection_from_json(each) for n, each in saved["inspections"]}
    return history
