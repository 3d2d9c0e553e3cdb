"""The progress of `fit`, as a checkpoint holds it, and whether a call may resume it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dunnock.graph.types import Array
from dunnock.training.fit.history import History
from dunnock.training.metrics.tallies import Totals

AFRESH = "Give another path to start afresh, or first call restore() to start from its weights."


@dataclass
class Run:
    settings: dict[str, Any]  # What must be the same for the batches to come in the same order.
    history: History
    epoch_start: int  # The count of updates when this epoch began, which seeds its order.
    totals: Totals  # Of this epoch so far.
    best_loss: float = math.inf
    best_weights: dict[str, Array] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)  # See `data_identity.py`.
    calls: list[dict[str, Any]] = field(default_factory=list)  # Of `fit`: each one's settings.

    def is_over(self, epochs: int | None, patience: int | None) -> bool:
        waited = self.history.epochs - (self.history.best_epoch or 0)
        out_of_patience = patience is not None and waited >= max(patience, 1)
        return out_of_patience or (epochs is not None and self.history.epochs >= epochs)


def require_same_epoch(run: Run, settings: Mapping[str, Any]) -> None:
    """Raise if the run is in the middle of an epoch that had other batches."""
    changed = [
        key for key in {**settings, **run.settings} if settings.get(key) != run.settings.get(key)
    ]
    if changed and run.totals.batches:
        raise ValueError(
            f"The checkpoint is from the middle of an epoch whose {changed[0]} was "
            f"{run.settings.get(changed[0])}, not {settings.get(changed[0])}. Finish that "
            "epoch as it began, or give another path to start afresh."
        )


def require_repeated(run: Run, call: Mapping[str, Any], latest: Mapping[str, Any]) -> None:
    """For a call that has nothing left to train: raise unless it repeats one that made the run.

    A program that trains in stages repeats its earlier calls when it is started again. `latest`
    has the settings as they were when the run was saved, since a callback may have set a rate.
    """
    held, epochs = run.history.epochs, call["epochs"]
    calls = run.calls or [run.settings]
    differences = [_differences(call, each, held) for each in [*calls, {**calls[-1], **latest}]]
    if all(differences) and epochs != 0:
        name, theirs = min(reversed(differences), key=len)[0]
        raise ValueError(
            f"The checkpoint already holds {held} epochs, which had the {name} {theirs}, so "
            f"{call[name]} would be ignored. Ask for more epochs, or give another path."
        )


def _differences(
    call: Mapping[str, Any], earlier: Mapping[str, Any], held: int
) -> list[tuple[str, Any]]:
    reaches_the_end = call["epochs"] is None or call["epochs"] >= held
    return [
        (name, theirs)
        for name, theirs in earlier.items()
        if call.get(name, theirs) != theirs and not (name == "epochs" and reaches_the_end)
    ]
