"""Metrics. Like a loss, a metric is tensor code that gives one value per sample or step."""

from dunnock.system.pickling import publish
from dunnock.training.metrics.naming import _LabelErrors, label_error_rate
from dunnock.training.metrics.standard import (
    accuracy,
    binary_accuracy,
    confusion_matrix,
    sequence_accuracy,
    top_k,
)
from dunnock.training.metrics.wrappers import OnArrays, OnDataSet, Weighted

__all__ = [
    "OnArrays",
    "OnDataSet",
    "Weighted",
    "accuracy",
    "binary_accuracy",
    "confusion_matrix",
    "label_error_rate",
    "sequence_accuracy",
    "top_k",
]


publish("dunnock.metrics", globals(), _LabelErrors)
