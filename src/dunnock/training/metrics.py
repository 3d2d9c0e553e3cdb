"""Metrics. Like a loss, a metric is tensor code that gives one value per sample or step."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.types import Array, ShapeError
from dunnock.nn.layer import positive
from dunnock.ops import arithmetic, indexing, leaves, sequences
from dunnock.ops.tensor import Tensor
from dunnock.runtime.ragged import Ragged
from dunnock.training import decoding, losses
from dunnock.training.scoring import Score, configurable, over_features, same_shape

__all__ = [
    "OnArrays",
    "accuracy",
    "binary_accuracy",
    "confusion_matrix",
    "sequence_accuracy",
    "top_k",
]


@configurable
def top_k(output: Tensor, target: Tensor, *, k: int = 5) -> Tensor:
    """Whether the right class is among the `k` largest logits. Ties go to the lower class."""
    ids, classes = losses.class_ids(output, target), output.shape[-1]
    labels = target.argmax(-1) if ids is None else indexing.as_ids(ids, classes, "label")
    own = indexing.Take(labels.ndim)(output, labels)[..., None]
    lower = leaves.arange(classes) < labels[..., None]
    behind = (output < own) | ((output == own) & ~lower)  # False for NaN, which is never right.
    return over_features(behind.sum(-1) > classes - min(positive(k, "k"), classes))


@configurable
def binary_accuracy(output: Tensor, target: Tensor) -> Tensor:
    """The share of logits whose sign agrees with their target in [0, 1]."""
    return over_features((output > 0) == (same_shape(output, target) > 0.5))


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
    logits, labels = (
        x.values if isinstance(x, Ragged) else np.asarray(x) for x in (logits, labels)
    )
    if logits.shape[:-1] != labels.shape or logits.ndim < 2:
        raise ShapeError(f"Logits of shape {logits.shape} don't match labels of {labels.shape}.")
    classes = max(logits.shape[-1], 2)
    if not np.isin(labels, range(classes)).all():
        raise ValueError(f"The labels must be whole numbers from 0 to {classes - 1}.")
    predicted = logits.argmax(-1) if logits.shape[-1] > 1 else logits[..., 0] > 0
    cells = labels.astype(int) * classes + predicted
    return np.bincount(cells.ravel(), minlength=classes**2).reshape(classes, classes)


@dataclass(frozen=True)
class OnArrays:
    """A metric in plain Python: `count(outputs, targets)` gives `(total, out of)` for a batch.

    It is computed in `evaluate` and on validation data, not during training steps.
    """

    count: Callable[[Any, Any], tuple[float, float]]


def _best_path_errors(logits: Any, targets: Any) -> tuple[int, int]:
    return decoding.label_errors(decoding.best_path(logits), targets)


Metric = Score | OnArrays
Metrics = tuple[tuple[str, Metric], ...]

_BY_NAME: dict[str, Metric] = {
    "accuracy": accuracy,
    "binary_accuracy": binary_accuracy,
    "sequence_accuracy": sequence_accuracy,
    "mse": losses.mse,
    "absolute_error": losses.absolute_error,
    "label_error_rate": OnArrays(_best_path_errors),
}


@functools.cache
def _named(name: str) -> Metric:
    if match := re.fullmatch(r"top[-_]?(\d+)", name):
        return functools.partial(top_k, k=int(match[1]))
    if name not in _BY_NAME:
        raise ValueError(f"There is no metric {name!r}; choose from {', '.join(_BY_NAME)} or top5.")
    return _BY_NAME[name]


def resolve(metrics: Any) -> Metrics:
    """Names and functions, from a name, a function, a list of either or a dict of them."""
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed = [metrics] if isinstance(metrics, str | OnArrays) or callable(metrics) else metrics
        pairs = [(_name_of(metric), metric) for metric in listed or ()]
    names = [name for name, _ in pairs]
    if len({*names, "loss", "skipped"}) < len(names) + 2:
        raise ValueError(f"Metrics need names of their own, unlike {names}. Pass a dict of them.")
    return tuple((name, _named(each) if isinstance(each, str) else each) for name, each in pairs)


def _name_of(metric: Any) -> str:
    if isinstance(metric, str):
        return metric
    function = metric.count if isinstance(metric, OnArrays) else getattr(metric, "func", metric)
    return str(getattr(function, "__name__", type(function).__name__))
