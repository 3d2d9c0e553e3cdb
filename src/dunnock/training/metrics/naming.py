"""From the `metrics=` argument to named metrics."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from dunnock.training import losses
from dunnock.training.losses.scores import Score
from dunnock.training.metrics import decoding
from dunnock.training.metrics.standard import (
    OnArrays,
    accuracy,
    binary_accuracy,
    sequence_accuracy,
    top_k,
)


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
