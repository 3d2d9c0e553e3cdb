"""Whether a call of `fit` may take up a checkpoint's run, and use all that it was given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dunnock.training.fit.run import Run

AFRESH = "Give another path to start afresh, or first call restore() to start from its weights."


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
