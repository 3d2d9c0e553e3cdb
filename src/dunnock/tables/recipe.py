"""The settings of a run, which by default follow the size of the table."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from dunnock.training.optim.schedules import cosine_decay

_ROWS_IN_A_RUN = 30_000_000


@dataclass(frozen=True)
class Recipe:
    layers: list[int]
    epochs: int
    rate: float
    batch_size: int
    patience: int
    dropout: float
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        if not 0 < self.rate < math.inf:
            raise ValueError(f"The rate must be a positive number, not {self.rate}.")

    @classmethod
    def for_rows(cls, rows: int, **chosen: Any) -> Recipe:
        """The defaults, but for the settings in `chosen` that aren't `None`."""
        epochs = min(max(_ROWS_IN_A_RUN // rows, 10), 300)
        defaults = cls(
            layers=[64, 64] if rows < 1000 else [128, 128] if rows < 10_000 else [128, 128, 128],
            epochs=epochs,
            rate=3e-3,
            batch_size=min(max(2 ** round(math.log2(rows) / 2), 16), 512),
            patience=max(epochs // 10, 6),
            dropout=0.1 if rows < 100_000 else 0.0,
        )
        return dataclasses.replace(defaults, **{k: v for k, v in chosen.items() if v is not None})


class Plateaus:
    """A cosine schedule that is also halved whenever the validation loss stalls.

    It depends only on the losses so far, so a resumed run finds the same rate again.
    """

    def __init__(self, recipe: Recipe, updates_per_epoch: int) -> None:
        self._cosine = cosine_decay(recipe.rate, recipe.epochs * updates_per_epoch)
        self._wait = recipe.patience // 3
        self._factor, self._best, self._stalled = 1.0, math.inf, 0

    def record(self, loss: float) -> None:
        self._stalled = 0 if loss < self._best else self._stalled + 1
        self._best = min(self._best, loss)
        if self._stalled and self._stalled % self._wait == 0:
            self._factor /= 2

    def __call__(self, updates: int) -> float:
        return self._factor * self._cosine(updates)
