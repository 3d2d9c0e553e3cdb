"""The columns to predict. Each has its part of the network's output, its loss and its metrics."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from dunnock.graph.types import Array
from dunnock.ops.activations import log_softmax
from dunnock.ops.arithmetic import where
from dunnock.ops.leaves import arange
from dunnock.ops.reductions import logsumexp
from dunnock.ops.tensor import Tensor
from dunnock.tables.inputs import origin_of
from dunnock.tables.reading.columns import Column
from dunnock.tables.reading.conventions import Edition
from dunnock.tables.reading.numbers import exact_value
from dunnock.tables.wording import listed, warn
from dunnock.training.metrics.ranking import auc

TASKS = ("classification", "regression")
BASELINE = "baseline_"  # Before the name of a metric of the best constant guess.
_MOST_NUMBERED_CLASSES = 30
_MOST_CLASSES = 10_000


@dataclass(frozen=True)
class Quantity:
    """One output: the value less `origin`."""

    name: str
    origin: float
    mean: float
    spread: float
    kind: ClassVar[str] = "regression"
    width: ClassVar[int] = 1

    @classmethod
    def learn(cls, column: Column, rows: Array) -> Quantity:
        values = column.numbers()[rows]
        if values.min() == values.max():
            raise ValueError(f"The target {column.name!r} is always {values[0]:g}.")
        origin = origin_of(column, values)
        return cls(column.name, origin, float(values.mean() - origin), float(values.std()))

    def fitted_to(self, column: Column, rows: Array) -> Quantity:
        """This target for a run on fewer rows."""
        return self.learn(column, rows) if np.ptp(column.numbers()[rows]) else self

    def truth(self, column: Column) -> Array:
        return column.numbers() - self.origin

    def loss(self, output: Tensor, truth: Tensor) -> Tensor:
        return ((output[..., 0] - truth) * (1 / self.spread)) ** 2

    def prior(self, truth: Array) -> Array:
        """The standardised output that is best if the inputs say nothing."""
        return np.zeros(1)

    def average(self, outputs: Tensor) -> Tensor:
        return outputs.mean(1)

    def predictions(self, output: Array) -> dict[str, Array]:
        return {
            self.name: output[:, 0].astype(float) + self.origin if self.origin else output[:, 0]
        }

    def metrics(self, output: Array, truth: Array) -> dict[str, float]:
        return _with_baseline(*(_errors(x, truth) for x in (output[:, 0].astype(float), self.mean)))

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Classes:
    """A logit for each label."""

    name: str
    labels: list[str]
    shares: list[float] | None = None  # Of training's rows. Earlier releases didn't save them.
    boolean: bool = False
    kind: ClassVar[str] = "classification"
    mean: ClassVar[float] = 0.0
    spread: ClassVar[float] = 1.0

    @classmethod
    def learn(cls, column: Column, rows: Array) -> Classes:
        if column.edition == Edition.CURRENT and not column.verbatim:
            _refuse_twins(column, column.labels.twins())
        labels = [column.labels.names[n] for n in np.flatnonzero(column.labels.counts(rows))]
        if len(labels) < 2:
            raise ValueError(f"The target {column.name!r} is always {listed(labels)}.")
        if lone := [column.labels.names[n] for n in np.flatnonzero(column.labels.counts() == 1)]:
            warn(f"The target {column.name!r} is {listed(lone, 'or')} in only one row.")
        labels = sorted(labels, key=int) if _whole(labels) else labels
        return cls(column.name, labels, boolean=column.boolean).fitted_to(column, rows)

    def fitted_to(self, column: Column, rows: Array) -> Classes:
        """This target for a run on these rows, which may lack a class."""
        return replace(self, shares=self._shares(self.truth(column)[rows]).tolist())

    @property
    def width(self) -> int:
        return len(self.labels)

    def truth(self, column: Column) -> Array:
        """Each row's class: NaN if it has none, and -1 if it isn't one of ours."""
        places, _ = column.matched(self.labels)
        return np.where(places == -1, np.nan, np.maximum(places, -1))

    def loss(self, output: Tensor, truth: Tensor) -> Tensor:
        chosen = truth[..., None] == arange(self.width)
        return -where(chosen, log_softmax(output), 0).sum(-1)

    def prior(self, truth: Array) -> Array:
        return np.log(self._shares(truth))

    def _shares(self, truth: Array) -> Array:
        counts = np.maximum(np.bincount(truth[truth >= 0].astype(int), minlength=self.width), 0.5)
        return counts / counts.sum()

    def average(self, outputs: Tensor) -> Tensor:
        """The logarithm of the members' mean probabilities: (samples, members, labels)."""
        return logsumexp(log_softmax(outputs), axis=1) - math.log(outputs.shape[1])

    def predictions(self, output: Array) -> dict[str, Array]:
        labels = np.array(self.labels, object)
        if self.boolean or _whole(self.labels):
            labels = labels == "true" if self.boolean else labels.astype(int)
        names = (f"{self.name}={label}" for label in self.labels)
        probabilities = dict(zip(names, np.exp(_log_softmax(output)).T, strict=True))
        return {self.name: labels[output.argmax(1)]} | probabilities

    def metrics(self, output: Array, truth: Array) -> dict[str, float]:
        if (truth < 0).any():
            warn(f"{self.name!r} has labels that the model has not learned. They count as wrong.")
        guess = np.log(self.shares or self._shares(truth))[None]
        outputs = (np.broadcast_to(_log_softmax(each), output.shape) for each in (output, guess))
        return _with_baseline(*(_class_scores(each, truth.astype(int)) for each in outputs))

    def __str__(self) -> str:
        return f"{self.kind}: {listed(self.labels, 'or')}"


Target = Quantity | Classes


def task_for(column: Column, asked: str | None) -> str:
    task = asked or _likely_task(column)
    if task == Classes.kind:
        # In a file, nothing says whether 1.1 and 1.10 are one number or two versions.
        is_text = asked and column.has_types
        if column.edition == Edition.CURRENT and not (is_text or column.verbatim):
            _refuse_twins(column, column.labels.twins(_value_or_text))
        labels, rows = len(column.labels.names), len(column.labels.codes)
        if labels > min(max(rows / 2, _MOST_NUMBERED_CLASSES), _MOST_CLASSES):
            raise ValueError(
                f"The target {column.name!r} has {labels:,} labels in {rows:,} rows, too many to "
                "be classes."
            )
    return task


def _likely_task(column: Column) -> str:
    """Classify text, two values, or a few integers from 0 or 1 with none very rare."""
    if column.kind == "date":
        raise ValueError(f"The target {column.name!r} holds dates. Give it as a number of days.")
    if column.kind == "category":
        return "classification"
    numbers = column.numbers()
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if not 2 < len(values) <= _MOST_NUMBERED_CLASSES:
        return "classification" if len(values) == 2 else "regression"
    numbered = values[0] in (0, 1) and (np.diff(values) == 1).all() and counts.mean() >= 3
    even = len(values) <= 5 or 20 * counts.min() >= counts.max()
    return "classification" if numbered and even else "regression"


def _refuse_twins(column: Column, twins: list[list[int]]) -> None:
    for first, second, *_ in twins:
        column.refuse(
            column.labels.codes == second,
            f"may be the class {column.labels.names[first]!r}. If so, spell it that way. If not, "
            "name the column with the `keep` option",
        )


def _value_or_text(label: str) -> object:
    return label if (value := exact_value(label)) is None else value


def _with_baseline(found: dict[str, float], baseline: dict[str, float]) -> dict[str, float]:
    return found | {BASELINE + name: value for name, value in baseline.items()}


def _errors(predicted: Array | float, truth: Array) -> dict[str, float]:
    errors = predicted - truth
    squared, variance = float(np.mean(errors**2)), float(truth.var(dtype=float))
    found = {"rmse": math.sqrt(squared), "mae": float(np.abs(errors).mean())}
    return found | ({"r2": 1 - squared / variance} if variance else {})


def _class_scores(log_chances: Array, truth: Array) -> dict[str, float]:
    right, classes = log_chances.argmax(1) == truth, np.unique(truth, return_inverse=True)[1]
    recalls = np.bincount(classes, right) / np.bincount(classes)
    found = {"accuracy": float(right.mean()), "balanced_accuracy": float(recalls.mean())}
    if (truth < 0).any():
        return found
    if log_chances.shape[1] == len(recalls) == 2:
        found["roc_auc"] = auc(log_chances[:, 1] - log_chances[:, 0], truth)
    return found | {"log_loss": -float(log_chances[np.arange(len(truth)), truth].mean(dtype=float))}


def _whole(labels: list[str]) -> bool:
    """Whether every label is a whole number as Python would write it, unlike 007."""
    digits = (label.removeprefix("-") for label in labels)
    return all(each.isdecimal() and len(each) < 19 for each in digits) and all(
        str(int(label)) == label for label in labels
    )


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
