"""CTC decoding (best path and prefix beam search), and the label error rate."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock.data.ragged import Ragged
from dunnock.graph.types import Array, ShapeError, positive
from dunnock.system.pickling import publish
from dunnock.training.losses.ctc_loss import blank_class

__all__ = ["beam_search", "best_path", "edit_distance", "label_error_rate"]


def _as_logits(logits: Any) -> Ragged:
    sequences = Ragged(logits)
    if sequences.values.ndim != 2 and sequences.values.size:
        raise ShapeError("Expected a batch of logits of shape (time, classes). Put one in a list.")
    return sequences


def best_path(logits: Any, *, blank: int = 0) -> list[list[int]]:
    """For each sequence, its likeliest class at every step, without repeats and then blanks."""
    return [_collapsed(steps, blank) if len(steps) else [] for steps in _as_logits(logits)]


def _collapsed(logits: Array, blank: int) -> list[int]:
    path, blank = logits.argmax(-1), blank_class(blank, logits.shape[-1])
    return path[(np.diff(path, prepend=blank) != 0) & (path != blank)].tolist()


def beam_search(logits: Any, *, width: int = 16, blank: int = 0) -> list[list[int]]:
    """For each sequence, the likeliest labels that a prefix search of `width` finds.

    Unlike `best_path`, it adds up all the alignments of a prefix.
    """
    width = positive(width, "The beam's width")
    return [_search(steps, width, blank) if len(steps) else [] for steps in _as_logits(logits)]


def _search(logits: Array, width: int, blank: int) -> list[int]:
    blank = blank_class(blank, logits.shape[-1])
    classes = [label for label in range(logits.shape[-1]) if label != blank]
    # Prefixes form a trie of (parent, last label), so extending a long one copies nothing.
    empty = -1, blank
    numbers: dict[tuple[int, int], int] = {}
    # For each prefix, the probability of its alignments that end in a blank, and in its last label.
    beam: dict[tuple[int, int], Sequence[float]] = {empty: (1.0, 0.0)}
    for step in logits.astype(float):
        p = np.exp(step - step.max()).tolist()
        # Only so many new prefixes can survive from each old one: its repeat may not be among them.
        likeliest = heapq.nlargest(width + 1, classes, key=p.__getitem__)
        labels = {*likeliest, *(last for _, last in beam)} - {blank}
        grown: dict[tuple[int, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, (in_blank, in_label) in beam.items():
            number, last = numbers.setdefault(prefix, len(numbers)), prefix[1]
            grown[prefix][0] += (in_blank + in_label) * p[blank]
            grown[prefix][1] += in_label * p[last]
            for label in labels:
                reaching = in_blank if label == last else in_blank + in_label
                grown[number, label][1] += reaching * p[label]
        best = heapq.nlargest(width, grown.items(), key=lambda item: sum(item[1]))
        scale = sum(best[0][1]) or math.nan  # Rescaled at each step, so nothing underflows.
        beam = {prefix: [share / scale for share in shares] for prefix, shares in best}
    prefix, prefixes, backwards = next(iter(beam)), list(numbers), []
    while prefix != empty:
        backwards.append(prefix[1])
        prefix = prefixes[prefix[0]]
    return backwards[::-1]


def edit_distance(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The fewest insertions, deletions and substitutions that turn `a` into `b`."""
    others, positions = np.array(list(b)), np.arange(len(b) + 1)
    row = positions
    for item in a:
        cheapest = np.minimum(row[1:] + 1, row[:-1] + (others != item))
        row = np.minimum.accumulate(np.append(row[0] + 1, cheapest) - positions) + positions
    return int(row[-1])


def label_errors(
    decoded: Sequence[Any], targets: Sequence[Any], weights: Any = None
) -> tuple[float, float]:
    if len(decoded) != len(targets):
        raise ShapeError(f"There are {len(decoded)} decoded sequences and {len(targets)} targets.")
    weights = np.ones(len(targets)) if weights is None else np.ravel(weights)
    errors, labels = [*map(edit_distance, decoded, targets)], [*map(len, targets)]
    return float(weights @ errors), float(weights @ labels)


def label_error_rate(decoded: Sequence[Any], targets: Sequence[Any]) -> float:
    """The edits that turn the decoded labels into the targets, per target label."""
    errors, labels = label_errors(decoded, targets)
    return errors / max(labels, 1)


publish("dunnock.decoding", globals())
