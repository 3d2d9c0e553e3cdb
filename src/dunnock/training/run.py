"""How far a call of `fit` has come: all that a checkpoint needs to resume it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dunnock.graph.types import Array
from dunnock.nn.store import Store
from dunnock.training.history import History


@dataclass
class Run:
    settings: dict[str, Any]  # What must be the same for the batches to come in the same order.
    history: History
    epoch_start: int  # The count of updates when this epoch began, which seeds its order.
    totals: Array
    best_loss: float = math.inf
    best_weights: dict[str, Array] = field(default_factory=dict)

    def out_of_patience(self, patience: int | None) -> bool:
        waited = self.history.epochs - (self.history.best_epoch or 0)
        return patience is not None and waited >= max(patience, 1)

    def saved(self) -> tuple[dict[str, Any], dict[str, Array]]:
        description = {
            "settings": self.settings,
            "history": self.history._as_json(),
            "epoch_start": self.epoch_start,
            "best_loss": self.best_loss,
        }
        best = {f"best/{name}": value for name, value in self.best_weights.items()}
        return description, {"totals": self.totals.copy(), **best}

    @classmethod
    def from_saved(
        cls, description: Mapping[str, Any], arrays: Mapping[str, Array], weights: Store
    ) -> Run:
        run = cls(
            dict(description["settings"]),
            History._from_json(description["history"]),
            saved_count(description["epoch_start"]),
            arrays["totals"].copy(),
            float(description["best_loss"]),
            weights.checked(under("best/", arrays)),
        )
        if (
            run.totals.shape != (len(run.settings["metrics"]), 2)
            or run.totals.dtype != "float64"
            or not all(0 <= count < 2**63 for count in (*run.totals[1], *run.totals[:, 1]))
            or (run.best_weights and run.best_weights.keys() != weights.arrays.keys())
        ):
            raise ValueError("Its record of the run is damaged.")
        return run


def saved_count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"It has {value!r} where a count belongs.")
    return value


def under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name[len(prefix) :]: x for name, x in arrays.items() if name.startswith(prefix)}
