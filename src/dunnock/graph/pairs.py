"""The row type of attention's scores: one row for each (query, key) that isn't masked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.types import MAXIMUM_LENGTH, Extent, Rows, Shape, Steps, require

LONGEST_WINDOW = 2**30  # So that a time plus a window fits 32 bits.


@dataclass(frozen=True)
class Pairs(Rows):
    """Queries and keys are each a layout, or an axis of that extent after one of `samples`.

    If `causal`, the query at time t sees the keys up to time t, or the last `window` of them.
    """

    samples: Rows | Extent
    queries: Steps | Extent
    keys: Steps | Extent
    causal: bool
    window: int | None

    def __post_init__(self) -> None:
        fixed = (side for side in (self.queries, self.keys) if isinstance(side, int))
        require(
            all(0 <= extent <= MAXIMUM_LENGTH for extent in fixed)
            and all(layout.samples == self.samples for layout in self.layouts)
            and not isinstance(self.samples, Pairs)
            and (self.window is None or (self.causal and 0 < self.window <= LONGEST_WINDOW)),
            f"{self} aren't pairs that attention can have.",
        )

    @property
    def layouts(self) -> list[Steps]:
        return [side for side in (self.queries, self.keys) if isinstance(side, Steps)]

    def leading(self, side: Steps | int) -> Shape:
        """The first axes of a tensor that has an item for each query, or for each key."""
        return (side,) if isinstance(side, Steps) else (self.samples, side)

    def seen_by(self, times: Any, keys: Any) -> tuple[Any, Any]:
        """The start and stop of the keys that each query at `times` sees, out of `keys` in all."""
        stops = np.minimum(keys, times + 1) if self.causal else keys + 0 * times
        starts = np.maximum(times + 1 - self.window, 0) if self.window else 0 * times
        return np.minimum(starts, stops), stops

    def __repr__(self) -> str:
        mask = ", causal" if self.causal else ""
        limit = f", window {self.window}" if self.window else mask
        return f"pairs({self.queries}, {self.keys}{limit})"
