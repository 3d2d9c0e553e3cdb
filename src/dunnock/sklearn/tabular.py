"""`dunnock.tables` as estimators, which take a DataFrame as it is: text, dates and gaps."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from dunnock import tables
from dunnock.graph.types import Array
from dunnock.model.model import Model
from dunnock.system.extras import optional
from dunnock.tables.matching import name_key
from dunnock.tables.reading.conventions import Options
from dunnock.tables.reading.table import opened
from dunnock.tables.schema import Schema, names
from dunnock.tables.splitting import FEWEST_ROWS

Columns = str | int | Sequence[str | int]


class _TableEstimator(BaseEstimator):  # type: ignore[misc]
    # For the pickles of a release that lacked these parameters.
    keep: Columns = ()
    split = "auto"

    def __init__(
        self,
        *,
        categorical: Columns = (),
        ignore: Columns = (),
        keep: Columns = (),
        group: str | int | None = None,
        split: str = "auto",
        plain: bool = False,
        epochs: int | None = None,
        rate: float | None = None,
        batch_size: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.categorical, self.ignore, self.group = categorical, ignore, group
        self.keep, self.split = keep, split
        self.plain, self.epochs, self.rate, self.batch_size = plain, epochs, rate, batch_size
        self.random_state, self.verbose = random_state, verbose

    def to_model(self) -> Model:
        """A copy of the model, as `tables.train` gives it: to save, or for `tables.predict`."""
        check_is_fitted(self)
        return self.model_.copy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _train(self, X: Any, y: Array, name: object, groups: Any, task: str) -> None:
        """`y` has a column for each target, and `name` is that of a Series."""
        if groups is not None and self.group is not None:
            raise ValueError("Give either the column `group` or the array `groups`, not both.")
        frame = self._frame(X, reset=True)
        check_consistent_length(frame, y, groups)
        stem, many = name if isinstance(name, str) and name.strip() else "y", y.shape[1] > 1
        targets = [_added(frame, f"{stem}{n if many else ''}", each) for n, each in enumerate(y.T)]
        group = None if self.group is None else self._named(self.group)[0]
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        self.model_ = tables.train(
            frame,
            targets,
            task=task,
            ignore=self._named(self.ignore),
            categorical=self._named(self.categorical),
            keep=self._named(self.keep) + targets,
            split=self.split,
            group=group if groups is None else _added(frame, "groups", np.asarray(groups)),
            plain=self.plain,
            epochs=self.epochs,
            rate=self.rate,
            batch_size=self.batch_size,
            seed=int(seed),
            progress=bool(self.verbose),
        )

    def _outputs(self, X: Any) -> tuple[Schema, Array]:
        check_is_fitted(self, "model_")
        schema, frame = Schema.of(self.model_), self._frame(X, reset=False)
        with opened(frame, (), Options(), schema.conventions, every_row=True) as table:
            return schema, self.model_.predict(schema.features(table)).astype(float)

    def _frame(self, X: Any, *, reset: bool) -> Any:
        """`X` as a frame of our own, with the names that its columns had in `fit`."""
        pandas = optional("pandas", extra="sklearn")
        if not isinstance(X, pandas.DataFrame):
            values = X if hasattr(X, "shape") else np.asarray(X, object)  # Keeps mixed types.
            fewest = FEWEST_ROWS if reset else 1
            values = check_array(
                values, dtype=None, ensure_all_finite=False, ensure_min_samples=fewest
            )
        validate_data(self, X, reset=reset, skip_check_array=True)
        frame = X if isinstance(X, pandas.DataFrame) else pandas.DataFrame(values)
        return frame.set_axis(column_names(self), axis=1)

    def _named(self, columns: Columns) -> list[str]:
        """As elsewhere in scikit-learn, an integer is a column's position."""
        given = [columns] if isinstance(columns, str | int | np.integer) else columns
        known = column_names(self)
        if any(isinstance(each, bool | np.bool_) for each in given):
            raise ValueError(f"Columns go by name or position, not by a mask such as {columns}.")
        if outside := [n for n in given if not isinstance(n, str) and not 0 <= n < len(known)]:
            raise ValueError(f"X has {len(known)} columns, so there is no column {outside[0]}.")
        return [each if isinstance(each, str) else known[each] for each in given]


class TableClassifier(ClassifierMixin, _TableEstimator):  # type: ignore[misc]
    """The classifier that `tables.train` makes, whose options these are.

    Columns go by name or position. `random_state` is its `seed`, and `verbose` its `progress`.
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train on a DataFrame or an array. Rows of one of the `groups` are held out together."""
        name, y = getattr(y, "name", None), column_or_1d(y, warn=True)
        check_classification_targets(y)
        if len(classes := np.unique(y)) < 2:
            raise ValueError(f"Training needs two classes or more, but y has {len(classes)} class.")
        self._train(X, y[:, None], name, groups, "classification")
        schema = Schema.of(self.model_)
        frame = optional("pandas", extra="sklearn").DataFrame({names(schema.targets)[0]: classes})
        with opened(frame, (), Options(), every_row=True) as table:
            places = schema.truth(table)[:, 0]
        if set(places) != set(range(len(classes))):
            raise ValueError("Some labels in y are blank, or differ only in spacing or spelling.")
        self.classes_, self.class_outputs_ = classes, places.astype(int)
        return self

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithms of `predict_proba`."""
        logits = self._outputs(X)[1][:, self.class_outputs_]
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def predict_proba(self, X: Any) -> Array:
        """For each row, the probability of each of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> Array:
        """For each row, the likeliest of `classes_`."""
        likeliest = self.predict_log_proba(X).argmax(1)
        return self.classes_[likeliest]


class TableRegressor(RegressorMixin, _TableEstimator):  # type: ignore[misc]
    """The regressor that `tables.train` makes, whose options these are.

    Columns go by name or position. `random_state` is its `seed`, and `verbose` its `progress`.
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train on a DataFrame or an array. Rows of one of the `groups` are held out together."""
        if y is None:
            raise ValueError("TableRegressor requires y to be passed, but the target y is None.")
        name, y = getattr(y, "name", None), check_array(y, ensure_2d=False, input_name="y")
        self._train(X, y.astype(float).reshape(len(y), -1), name, groups, "regression")
        self.target_shape_ = y.shape[1:]
        return self

    def predict(self, X: Any) -> Array:
        """For each row, a value, or a row of them if `y` had columns."""
        schema, outputs = self._outputs(X)
        values = np.column_stack(list(schema.predictions(outputs).values()))
        return values.reshape(len(values), *self.target_shape_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def column_names(estimator: Any) -> list[str]:
    default = [f"x{number}" for number in range(estimator.n_features_in_)]
    return list(getattr(estimator, "feature_names_in_", default))


def _added(frame: Any, name: str, values: Array) -> str:
    """Add a column, under a name that no other has."""
    taken = set(map(name_key, frame.columns))
    while name_key(name) in taken:
        name += "'"
    frame[name] = values
    return name
