"""The losses for regression and classification."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from dunnock.graph.types import ShapeError, require
from dunnock.network.logits import logits_of
from dunnock.ops import arithmetic, control, indexing, leaves, reductions, shapes
from dunnock.ops.activations import log_softmax, softplus
from dunnock.ops.arithmetic import where
from dunnock.ops.shapes import same_rows, same_shape
from dunnock.ops.tensor import Tensor
from dunnock.training.losses.masking import over_features
from dunnock.training.losses.scores import configurable


@configurable
def mse(output: Tensor, target: Tensor) -> Tensor:
    """The squared error, averaged over features."""
    return over_features((output - same_shape(output, target)) ** 2)


@configurable
def absolute_error(output: Tensor, target: Tensor) -> Tensor:
    """The absolute error, averaged over features."""
    return over_features(abs(output - same_shape(output, target)))


@configurable
def huber(output: Tensor, target: Tensor, *, delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond; averaged over features."""
    if not delta > 0:
        raise ValueError(f"Huber's delta must be positive, not {delta}.")
    error = output - same_shape(output, target)
    bounded = arithmetic.clip(error, -delta, delta)
    return over_features(bounded * (error - 0.5 * bounded))


def class_ids(output: Tensor, target: Tensor) -> Tensor | None:
    """The target as unchecked class ids, or `None` if it has a value for every class."""
    target = same_rows(output, target)
    if output.ndim < 2 or output.shape[-1] < 2:
        raise ShapeError(
            f"Expected a logit for each of several classes, got shape {output.shape}. "
            "With one logit, use sigmoid_cross_entropy."
        )
    if target.shape == output.shape:
        return None
    if target.shape not in (output.shape[:-1], (*output.shape[:-1], 1)):
        raise ShapeError(
            f"Logits of shape {output.shape} need class ids of shape {output.shape[:-1]} or "
            f"probabilities of the same shape, but the target has {target.shape}."
        )
    return target.reshape(output.shape[:-1])


@configurable
def cross_entropy(
    output: Tensor, target: Tensor, *, class_weights: Any = None, label_smoothing: float = 0.0
) -> Tensor:
    """Softmax cross-entropy of logits, against class ids or probabilities.

    If the model ends in a softmax or a sigmoid, its logits are what goes into that.
    `class_weights` multiply each class's term; the mean is still over the samples. They are one
    for each class, or a dict by class id, in which a class that is absent has weight 1.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"Label smoothing is between 0 and 1, not {label_smoothing}.")
    output, _ = logits_of(output)
    ids, classes = class_ids(output, target), output.shape[-1]
    if ids is None:
        shares = _within(same_shape(output, target), 0, 1, "probability")
    else:
        chosen = indexing.as_ids(ids, classes, "label")[..., None] == leaves.iota(classes)
        if not label_smoothing and class_weights is None:
            return over_features(_negative_log_likelihood(output, chosen))
        shares = chosen.astype(output.dtype)
    if label_smoothing:
        shares = shares * (1 - label_smoothing) + label_smoothing / classes
    if class_weights is not None:
        shares = shares * _class_weights(class_weights, classes, output.dtype)
    return over_features(-_weighted(log_softmax(output), shares).sum(-1))


def _class_weights(given: Any, classes: int, dtype: str) -> Tensor:
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in range(classes)]:
            raise ValueError(
                f"There are weights for {unknown}, but the classes are 0 to {classes - 1}."
            )
        given = [given.get(label, 1.0) for label in range(classes)]
    weights = leaves.as_tensor(given, dtype)
    require(weights.shape == (classes,), f"Expected {classes} class weights, got {weights.shape}.")
    return weights


def _negative_log_likelihood(logits: Tensor, chosen: Tensor) -> Tensor:
    """`-log_softmax(logits)` of the one chosen class, in fewer passes over the classes."""
    peak = arithmetic.stop_gradient(logits.max(-1, keepdims=True))
    total = arithmetic.exp(logits - peak).sum(-1)
    return arithmetic.log(total) + (peak[..., 0] - where(chosen, logits, 0).sum(-1))


@configurable
def sigmoid_cross_entropy(output: Tensor, target: Tensor, *, positive_weight: Any = None) -> Tensor:
    """Binary cross-entropy of logits against targets in [0, 1], averaged over features.

    If the model ends in a sigmoid or a softmax, the logits are the log-odds of what that gives.
    `positive_weight` multiplies the term of the positive label: a number, or one for each feature.
    """
    output, of_softmax = logits_of(output)
    output = _against_the_rest(output) if of_softmax else output
    target = _within(same_shape(output, target), 0, 1, "target")
    if positive_weight is not None:
        weight = shapes.broadcast_to(leaves.asarray(positive_weight, output.dtype), output.shape)
        positive = _weighted(softplus(-output), target * weight)
        return over_features(positive + _weighted(softplus(output), 1 - target))
    # Use the form that is exact for the nearer label. At an infinite logit the other is inf - inf.
    nearer_one = target > 0.5
    signed, distance = where(nearer_one, -output, output), where(nearer_one, 1 - target, target)
    return over_features(softplus(signed) - _weighted(signed, distance))


def _against_the_rest(logits: Tensor) -> Tensor:
    """The log-odds of each class under a softmax."""
    classes = leaves.iota(logits.shape[-1])
    others = where(classes[:, None] == classes, -math.inf, logits[..., None, :])
    return logits - reductions.logsumexp(others, -1)


@configurable
def tanh_cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    """Binary cross-entropy of outputs in [-1, 1], such as tanh gives, against targets in [-1, 1].

    Both are read as the probability `(1 + value) / 2`. It is averaged over features.
    """
    target = _within(same_shape(output, target), -1, 1, "target")

    def term(y: Tensor, t: Tensor) -> Tensor:
        # A saturated tanh gives a large loss, not an infinite one.
        return -0.5 * (1 + t) * arithmetic.log(arithmetic.clip(0.5 * (1 + y), 1e-9))

    return over_features(term(output, target) + term(-output, -target))


def _weighted(values: Tensor, shares: Tensor) -> Tensor:
    """`values * shares`, where 0 * inf is 0."""
    return where(shares == 0, 0, values) * shares


def _within(target: Tensor, low: int, high: int, what: str) -> Tensor:
    # A NaN is left for the check on the loss, and rounding is given a little room.
    outside = (target < low - 1e-5) | (target > high + 1e-5)
    return control.check(target, ~outside, f"The {what} {{}} is not between {low} and {high}")
