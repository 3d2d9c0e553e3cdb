"""The area under the ROC curve, which depends on the order of all the samples."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dunnock.data.ragged import Ragged, values_of
from dunnock.graph.types import Array, ShapeError


def auc(logits: Any, targets: Any, weights: Any = None) -> float:
    """With several logits, it is the mean of each label's, or each class's against the rest."""
    if isinstance(logits, Ragged) and weights is not None and not isinstance(weights, Ragged):
        weights = np.repeat(weights, logits.lengths)
    scores, targets = (np.asarray(values_of(x), float) for x in (logits, targets))
    weights = (
        np.ones(len(scores)) if weights is None else np.reshape(values_of(weights), len(scores))
    )
    scores = scores.reshape(len(scores), -1) if scores.ndim < 2 else scores
    classes = scores.shape[-1]
    if targets.size * classes == scores.size and classes > 1:
        if not np.isin(targets, range(classes)).all():
            raise ValueError(f"The labels must be whole numbers from 0 to {classes - 1}.")
        # A model that ends in a softmax gives probabilities, which a second one would reorder.
        if (scores < 0).any() or not np.allclose(scores.sum(-1), 1, atol=1e-4):
            scores = scores - np.logaddexp.reduce(scores, -1, keepdims=True)
        targets = targets.reshape(-1, 1) == np.arange(classes)
    elif targets.size != scores.size:
        raise ShapeError(f"Logits of shape {scores.shape} don't match targets of {targets.shape}.")
    elif not np.isin(targets, (0, 1)).all():
        raise ValueError("The area under the ROC curve needs targets of 0 and 1.")
    weights = weights.repeat(scores.size // classes // len(weights))
    columns = (x.reshape(-1, classes).T for x in (scores, targets))
    return float(np.mean([_area(a, b, weights) for a, b in zip(*columns, strict=True)]))


def _area(scores: Array, positive: Array, weights: Array) -> float:
    """How often a positive outranks a negative, with a tie as a half. NaN if either is absent."""
    _, ranks = np.unique(scores, return_inverse=True)
    above, below = (np.bincount(ranks, weights * each) for each in (positive, 1 - positive))
    pairs = above.sum() * below.sum()
    if not pairs or np.isnan(scores).any():
        return math.nan
    return float(above @ (below.cumsum() - below / 2) / pairs)
