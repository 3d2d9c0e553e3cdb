"""The record of a run."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dunnock.runtime.files import PathLike, write_atomically
from dunnock.training import plots
from dunnock.training.inspection import Inspection


class History(dict[str, list[float]]):
    """One list per figure, with an entry for each epoch.

    The keys are "loss" and the metrics, averaged over the epoch's steps; the same with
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

    def plot(self, path: PathLike | None = None) -> Any:
        """A matplotlib figure of the loss and the metrics, which is saved if there is a path."""
        return plots.history(self, path)

    def save(self, path: PathLike) -> None:
        """Write the history as JSON."""
        write_atomically(path, json.dumps(self._as_json(), indent=1).encode())

    @classmethod
    def load(cls, path: PathLike) -> History:
        """The history that `save` wrote."""
        try:
            return cls._from_json(json.loads(Path(path).read_bytes()))
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} is not a saved history: {error!r}.") from None

    def _append(self, figures: Mapping[str, float]) -> None:
        epochs = self.epochs
        for name in {**self, **figures}:
            absent = 0 if name.endswith("skipped") else float("nan")
            self.setdefault(name, [absent] * epochs).append(figures.get(name, absent))

    def _as_json(self) -> dict[str, Any]:
        return {
            "tag": self.tag,
            "best_epoch": self.best_epoch,
            "figures": dict(self),
            "inspections": list(self.inspections.items()),
        }

    @classmethod
    def _from_json(cls, saved: Mapping[str, Any]) -> History:
        history = cls(tag=saved["tag"])
        history.best_epoch = saved["best_epoch"]
        history.update({name: list(values) for name, values in dict(saved["figures"]).items()})
        if not (
            isinstance(history.tag, str | None)
            and history.best_epoch in (None, *range(1, history.epochs + 1))
            and all(len(values) == history.epochs for values in history.values())
            and all(type(x) in (int, float) for values in history.values() for x in values)
        ):
            raise ValueError("Its history is damaged.")
        history.inspections = {n: Inspection._from_json(each) for n, each in saved["inspections"]}
        return history
