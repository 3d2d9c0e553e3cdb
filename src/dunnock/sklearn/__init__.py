"""Replacements for scikit-learn's multi-layer perceptrons."""

from dunnock.runtime.extras import optional

optional("sklearn", extra="sklearn")

from dunnock.sklearn.estimators import MLPClassifier, MLPRegressor  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor"]
