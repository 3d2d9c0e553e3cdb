"""The metrics for classification."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.data.ragged import values_of
from dunnock.graph.types import Array, ShapeError, positive
from dunnock.network.logits import squashing_of
from dunnock.ops import arithmetic, indexing, leaves, sequences
from dunnock.ops.shapes import same_shape
from dunnock.ops.tensor import Tensor
from dunnock.training.losses.masking import over_features
from dunnock.training.losses.scores import configurable
from dunnock.training.losses.standard import class_ids


@configurable
def top_k(output: Tensor, target: Tensor, *, k: int = 5) -> Tensor:
    """Whether the right class is among the `k` largest logits. Ties go to the lower class."""
    ids, classes = class_ids(output, target), output.shape[-1]
    labels = target.argmax(-1) if ids is None else indexing.as_ids(ids, classes, "label")
    own = indexing.Take(labels.ndim)(output, labels)[..., None]
    lower = leaves.iota(classes) < labels[..., None]
    behind = (output < own) | ((output == own) & ~lower)  # False for NaN, which is never right.
    return over_features(behind.sum(-1) > classes - min(positive(k, "k"), classes))


@configurable
def binary_accuracy(output: Tensor, target: Tensor) -> Tensor:
    """The share of logits whose sign agrees with their target in [0, 1].

    If the model ends in a sigmoid or a softmax, it is the share on the right side of one half.
    """
    threshold = 0.5 if squashing_of(output.node) else 0
    return over_features((output > threshold) == (same_shape(output, target) > 0.5))


@configurable
def accuracy(output: Tensor, target: Tensor) -> Any:
    """Whether the largest logit is the right class or, for a single logit, its sign is right."""
    single = output.ndim == 1 or output.shape[-1] == 1
    return binary_accuracy(output, target) if single else top_k(output, target, k=1)


@configurable
def sequence_accuracy(output: Tensor, target: Tensor) -> Tensor:
    """Whether every step of a sequence is right."""
    return arithmetic.equal(sequences.sum_steps(1 - accuracy(output, target)), 0)


def confusion_matrix(logits: Any, labels: Any) -> Array:
    """For arrays or sequences: how often each true class (row) was given each class (column)."""
    logits, labels = (as_numbers(values_of(x), "an argument") for x in (logits, labels))
    if logits.shape[:-1] != labels.shape or logits.ndim < 2:
        raise ShapeError(f"Logits of shape {logits.shape} don't match labels of {labels.shape}.")
    classes = max(logits.shape[-1], 2)
    if not np.isin(labels, range(classes)).all():
        raise ValueError(f"The labels must be whole numbers from 0 to {classes - 1}.")
    predicted = logits.argmax(-1) if logits.shape[-1] > 1 else logits[..., 0] > 0
    cells = labels.astype(int) * classes + predicted
    return np.bincount(cells.ravel(), minlength=classes**2).reshape(classes, classes)
