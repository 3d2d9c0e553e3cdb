"""Metrics. Like a loss, a metric is tensor code that gives one value per sample or step."""

from dunnock.system.pickling import publish
from dunnock.training.metrics.standard import (
    OnArrays,
    accuracy,
    binary_accuracy,
    confusion_matrix,
    sequence_accuracy,
    top_k,
)

__all__ = [
    "OnArrays",
    "accuracy",
    "binary_accuracy",
    "confusion_matrix",
    "sequence_accuracy",
    "top_k",
]


publish("dunnock.metrics", globals())
