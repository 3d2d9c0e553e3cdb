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
    data: dict[str, Any] = field(default_factory=dict)  # See `data_identity.py`.
    calls: list[dict[str, Any]] = field(default_factory=list)  # The settings of each that trained.

    def is_over(self, epochs: int | None, patience: int | None) -> bool:
        waited = self.history.epochs - (self.history.best_epoch or 0)
        out_of_patience = patience is not None and waited >= max(patience, 1)
        return out_of_patience or (epochs is not None and self.history.epochs >= epochs)
