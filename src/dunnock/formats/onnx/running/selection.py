"""The ops that select by value, so that the shapes of their results depend on the data."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.graph.types import Array, require


def non_zero(x: Array) -> Array:
    return np.array(np.atleast_1d(x).nonzero(), "int64")


def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.compress(condition[: x.size if axis is None else x.shape[axis]], x, axis)


def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    """The values, where each first occurs, which of them each element is, and their counts."""
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    if not sorted:
        order = firsts.argsort()
        values, firsts, counts = values.take(order, axis), firsts[order], counts[order]
        inverse = order.argsort()[inverse]
    return values, *(each.ravel().astype("int64") for each in (firsts, inverse, counts))


def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    overlap: Array | None = None,
    least: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    """(sample, class, box) for the best boxes that overlap no better one of their class too much."""
    require(
        scores.ndim == 3 and boxes.shape == (len(scores), scores.shape[2], 4),
        f"Boxes of shape {boxes.shape} don't fit scores of shape {scores.shape}.",
    )
    count, limit = (0 if x is None else x.item() for x in (most, overlap))
    require(0 <= limit <= 1, f"Its iou_threshold must be from 0 to 1, not {limit}.")
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    corners = np.concatenate([low, high, (high - low).prod(-1, keepdims=True)], -1)
    eligible = scores > least.item() if least is not None else np.ones(scores.shape, bool)
    kept = []
    for sample, kind in np.argwhere(eligible.any(-1)).tolist():
        [candidates] = eligible[sample, kind].nonzero()
        candidates = candidates[np.argsort(-scores[sample, kind, candidates], kind="stable")]
        chosen = _unsuppressed(corners[sample, candidates].T, count, limit)
        kept += [(sample, kind, box) for box in candidates[chosen].tolist()]
    return np.array(kept, "int64").reshape(-1, 3)


def _unsuppressed(boxes: Array, count: int, limit: float) -> list[int]:
    """`boxes` has rows of two low edges, two high ones and the area, and the best box first."""
    chosen: list[int] = []
    places: Any = np.arange(boxes.shape[1])
    while places.size and len(chosen) < count:
        chosen.append(int(places[0]))
        best, rest = boxes[:, :1], boxes[:, 1:]
        sides = np.maximum(np.minimum(best[2:4], rest[2:4]) - np.maximum(best[:2], rest[:2]), 0)
        shared = sides[0] * sides[1]
        survives = ~(shared / (best[4] + rest[4] - shared) > limit)  # An empty union gives NaN.
        boxes, places = rest[:, survives], places[1:][survives]
    return chosen
