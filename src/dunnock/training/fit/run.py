"""How far a call of `fit` has come: all that a checkpoint needs to resume it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from dunnock.graph.types import Array
from dunnock.training.fit.history import History
from dunnock.training.metrics.tallies import Totals


@dataclass
class Run:
    settings: dict[str, Any]  # What must be the same for the batches to come in the same order.
    history: History
    epoch_start: int  # The count of updates when this epoch began, which seeds its order.
    totals: Totals  # Of this epoch so far.
    best_loss: float = math.inf
    best_weights: dict[str, Array] = field(default_factory=dict)

    def out_of_patience(self, patience: int | None) -> bool:
        waited = self.history.epochs - (self.history.best_epoch or 0)
        return patience is not None and waited >= max(patience, 1)
