"""Wrappers that say how a metric is computed: in plain Python, or with the sample weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class OnArrays:
    """A metric in plain Python: `count(outputs, targets)` gives `(total, out of)` for a batch.

    It is computed in `evaluate` and on validation data, not during training steps. The batches'
    totals are added up, so for a metric that isn't a ratio of sums, use `OnDataSet`.
    """

    count: Callable[..., tuple[float, float]]


@dataclass(frozen=True)
class OnDataSet:
    """A metric in plain Python: `score(outputs, targets)` is called once, on the whole data set.

    It is computed in `evaluate` and on validation data, which then hold all the outputs at once.
    """

    score: Callable[..., float]


@dataclass(frozen=True)
class Weighted:
    """A metric, or its name, as a mean that is weighted by `sample_weight`.

    An `OnArrays` or an `OnDataSet` is given the weights, if there are any, as a third argument.
    """

    metric: Any


def unweighted(metric: Any) -> Any:
    return metric.metric if isinstance(metric, Weighted) else metric


def is_traced(metric: Any) -> bool:
    return not isinstance(unweighted(metric), OnArrays | OnDataSet)
