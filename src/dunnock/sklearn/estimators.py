"""The estimators. They keep scikit-learn's parameters and prediction, and replace training."""

from __future__ import annotations

import itertools
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import metrics, neural_network
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import unique_labels
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from dunnock.graph.types import Array
from dunnock.model.inputs import Input
from dunnock.model.model import Model
from dunnock.nn.basic import Sequential
from dunnock.sklearn import solvers
from dunnock.sklearn.perceptron import ACTIVATIONS, Perceptron


def _is_stochastic(estimator: Any) -> bool:
    if estimator.solver == "lbfgs":
        raise AttributeError("partial_fit needs the solver 'adam' or 'sgd', not 'lbfgs'.")
    return True


def _dense(y: Any) -> Array:
    return y.toarray() if sparse.issparse(y) else y


class _Training:
    """What the two estimators share. Each has `_encode`, `_output` and `_held_out_score`."""

    def fit(self: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Train on the rows of `X`: from new weights, unless `warm_start` is set."""
        return self._train(X, y, sample_weight, None, once=False)

    def to_model(self: Any) -> Model:
        """The network as a `dn.Model`, to save or export. A classifier's gives probabilities."""
        check_is_fitted(self)
        net = Perceptron(self.coefs_, self.intercepts_, self.activation)
        whole = Sequential(net, ACTIVATIONS[self.out_activation_])
        return Model(whole, Input(self.n_features_in_), dtype=self.coefs_[0].dtype)

    def _train(self: Any, X: Any, y: Any, sample_weight: Any, classes: Any, *, once: bool) -> Any:
        self._validate_params()
        hidden = np.atleast_1d(self.hidden_layer_sizes).tolist()
        if any(width <= 0 for width in hidden):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {hidden}.")
        if once and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        fresh = not hasattr(self, "coefs_") or not (once or self.warm_start)
        X, y = validate_data(
            self,
            X,
            y,
            accept_sparse="csr",
            dtype=(np.float64, np.float32),
            order="C",
            multi_output=True,
            y_numeric=isinstance(self, MLPRegressor),
            reset=fresh,
        )
        y = column_or_1d(_dense(y), warn=True) if y.shape[1:] == (1,) else y
        weights = _check_sample_weight(sample_weight, X)
        columns = self._encode(y, classes, fresh=fresh, once=once)
        y = columns if y.ndim > 1 else y
        random = check_random_state(self.random_state)
        if fresh:
            self.out_activation_, self.n_outputs_ = self._output(columns)
            self._start([X.shape[1], *hidden, self.n_outputs_], X.dtype, random)
        target = np.column_stack([columns, weights]).astype(self.coefs_[0].dtype, order="C")
        try:
            if self.solver == "lbfgs":
                solvers.lbfgs(self, X, target)
                return self
            if not once or self._solver is None:
                self._solver = solvers.Stochastic(self)
            self._solver.stalled = self._stalled  # It outlasts a solver, with `warm_start`.
            self._solver.run(self, X, y, target, random, self._held_out_score, once=once)
            self._stalled = self._solver.stalled
        except FloatingPointError:
            raise ValueError(
                "Training reached non-finite parameter weights. Scale the data, or lower the rate."
            ) from None
        return self

    def _start(self: Any, sizes: list[int], dtype: Any, random: Any) -> None:
        """Glorot's uniform weights and biases, drawn in scikit-learn's order, and no history."""
        self.n_layers_, self.coefs_, self.intercepts_ = len(sizes), [], []
        for inputs, units in itertools.pairwise(sizes):
            limit = np.sqrt((2 if self.activation == "logistic" else 6) / (inputs + units))
            self.coefs_.append(random.uniform(-limit, limit, (inputs, units)).astype(dtype))
            self.intercepts_.append(random.uniform(-limit, limit, units).astype(dtype))
        self.n_iter_, self.t_, self._stalled, self._solver = 0, 0, 0, None
        self.loss_curve_: list[float] = []
        self.validation_scores_: list[float] | None = [] if self.early_stopping else None
        self.best_validation_score_ = -np.inf if self.early_stopping else None
        self.best_loss_ = None if self.early_stopping else np.inf


class MLPClassifier(_Training, neural_network.MLPClassifier):  # type: ignore[misc]
    """`sklearn.neural_network.MLPClassifier`, trained by generated code."""

    @available_if(_is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch. The first call needs all the `classes` that there will be."""
        if classes is None and not hasattr(self, "coefs_"):
            raise ValueError("classes must be passed on the first call to partial_fit.")
        return self._train(X, y, sample_weight, classes, once=True)

    def _encode(self, y: Array, classes: Any, *, fresh: bool, once: bool) -> Array:
        """One column of class numbers, or a column of 0 and 1 for each of several labels."""
        if fresh:
            # The inherited `predict` turns outputs into labels through this.
            self._label_binarizer = LabelBinarizer().fit(
                y if classes is None or y.ndim > 1 else classes
            )
            self.classes_ = self._label_binarizer.classes_
        known, found = set(self.classes_), set(unique_labels(y))
        if classes is not None and set(classes) != known:
            raise ValueError(f"`classes={classes}` is not the same as before: {self.classes_}.")
        if found - known or (found != known and not once):
            raise ValueError(f"`y` has the classes {unique_labels(y)}, not {self.classes_}.")
        if y.ndim == 1:
            return np.searchsorted(self.classes_, y)[:, None]
        return _dense(self._label_binarizer.transform(y)) > 0

    def _output(self, columns: Array) -> tuple[str, int]:
        if columns.shape[1] == 1 and len(self.classes_) > 2:
            return "softmax", len(self.classes_)
        return "logistic", columns.shape[1]

    def _held_out_score(self, X: Any, y: Array, weights: Array) -> float:
        predicted = self._predict(X, check_input=False)
        return float(metrics.accuracy_score(y, predicted, sample_weight=weights))


class MLPRegressor(_Training, neural_network.MLPRegressor):  # type: ignore[misc]
    """`sklearn.neural_network.MLPRegressor`, trained by generated code."""

    @available_if(_is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch."""
        return self._train(X, y, sample_weight, None, once=True)

    def _encode(self, y: Array, classes: None, *, fresh: bool, once: bool) -> Array:
        columns = _dense(y).reshape(y.shape[0], -1)
        if not fresh and columns.shape[1] != self.n_outputs_:
            raise ValueError(
                f"`y` has {columns.shape[1]} columns, not {self.n_outputs_} as before."
            )
        if self.loss == "poisson" and (columns < 0).any():
            raise ValueError("The Poisson loss needs a `y` with no negative values.")
        return columns

    def _output(self, columns: Array) -> tuple[str, int]:
        return "exp" if self.loss == "poisson" else "identity", columns.shape[1]

    def _held_out_score(self, X: Any, y: Array, weights: Array) -> float:
        predicted = self._predict(X, check_input=False)
        return float(metrics.r2_score(y, predicted, sample_weight=weights))
