"""From the `metrics=` argument to named metrics."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dunnock.data.ragged import Ragged
from dunnock.training import losses
from dunnock.training.losses.scores import Score
from dunnock.training.metrics.decoding import best_path, label_errors
from dunnock.training.metrics.ranking import auc
from dunnock.training.metrics.standard import (
    accuracy,
    binary_accuracy,
    sequence_accuracy,
    top_k,
)
from dunnock.training.metrics.wrappers import OnArrays, OnDataSet, Weighted

Metric = Score | OnArrays | OnDataSet | Weighted
Metrics = tuple[tuple[str, Metric], ...]
_BY_NAME: dict[str, Metric] = {
    "accuracy": accuracy,
    "binary_accuracy": binary_accuracy,
    "sequence_accuracy": sequence_accuracy,
    "auc": OnDataSet(auc),
    "mse": losses.mse,
    "absolute_error": losses.absolute_error,
}


def label_error_rate(*, blank: int = 0) -> OnArrays:
    """The metric "label_error_rate", for a CTC model with this blank."""
    return OnArrays(_LabelErrors(blank))


@dataclass(frozen=True)
class _LabelErrors:
    __name__ = "label_error_rate"
    blank: int

    def __call__(self, logits: Any, targets: Any, weights: Any = None) -> tuple[float, float]:
        paths, labels = best_path(logits, blank=self.blank), Ragged(targets).values
        if labels.size and (labels == self.blank % Ragged(logits).values.shape[-1]).any():
            raise ValueError(
                f"A target has the label {self.blank}, which this metric takes for the blank. Use "
                "dn.metrics.label_error_rate(blank=...)."
            )
        return label_errors(paths, targets, weights)


@functools.cache
def _named(name: str, blank: int) -> Metric:
    if match := re.fullmatch(r"top[-_]?(\d+)", name):
        return functools.partial(top_k, k=int(match[1]))
    known = _BY_NAME | {"label_error_rate": label_error_rate(blank=blank)}
    if name.startswith("weighted_"):
        return Weighted(_named(name.removeprefix("weighted_"), blank))
    if name not in known:
        raise ValueError(f"There is no metric {name!r}; choose from {', '.join(known)} or top5.")
    return known[name]


def resolve(metrics: Any, loss: Score) -> Metrics:
    """Names and functions, from a name, a function, a list of either or a dict of them."""
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        single = isinstance(metrics, str | OnArrays | OnDataSet | Weighted) or callable(metrics)
        pairs = [(_name_of(metric), metric) for metric in ([metrics] if single else metrics or ())]
    names = [name for name, _ in pairs]
    if len({*names, "loss", "skipped"}) < len(names) + 2:
        raise ValueError(f"Metrics need names of their own, unlike {names}. Pass a dict of them.")
    blank = loss.keywords.get("blank", 0) if isinstance(loss, functools.partial) else 0
    return tuple((name, _looked_up(each, blank)) for name, each in pairs)


def _looked_up(metric: Any, blank: int) -> Any:
    if isinstance(metric, Weighted):
        return Weighted(_looked_up(metric.metric, blank))
    return _named(metric, blank) if isinstance(metric, str) else metric


def _name_of(metric: Any) -> str:
    match metric:
        case str():
            return metric
        case Weighted(inner):
            return f"weighted_{_name_of(inner)}"
        case OnArrays(function) | OnDataSet(function):
            metric = function
    function = getattr(metric, "func", metric)
    return str(getattr(function, "__name__", type(function).__name__))
