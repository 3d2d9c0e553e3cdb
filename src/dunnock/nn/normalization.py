"""Layers that bring values to zero mean and unit variance."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.graph.types import Array
from dunnock.nn.layer import Layer
from dunnock.nn.plain import Rescale, features_of
from dunnock.ops import arithmetic, control
from dunnock.ops.tensor import Tensor
from dunnock.runtime.arrays import as_numbers
from dunnock.runtime.ragged import Ragged

# A feature whose spread is below this share of its size varies only by float32's rounding.
_CONSTANT_SPREAD = 1e-6
_ELEMENTS_AT_ONCE = 2**22


def _squares(x: Tensor, mean: Tensor, count: Any, axes: Any) -> Tensor:
    """`sum((x - mean) ** 2)`, where `mean` is that of the `count` values along `axes`.

    The identity below holds about any point. Taken about a constant, the gradient's two sums over
    `x` don't wait for each other, and share one pass.
    """
    point = arithmetic.stop_gradient(mean)
    return ((x - point) ** 2).sum(axes, keepdims=mean.ndim == x.ndim) - count * (mean - point) ** 2


class LayerNorm(Layer):
    """Normalises each row along its last axis, then scales by `weight` and adds `bias`."""

    def __init__(
        self, *, bias: bool = True, epsilon: float = 1e-5, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.bias, self.epsilon = bias, epsilon

    def forward(self, x: Tensor) -> Tensor:
        features = features_of(x, self)
        mean = x.mean(-1, keepdims=True)
        variance = _squares(x, mean, features, -1) / features
        normal = (x - mean) * (variance + self.epsilon) ** -0.5
        y = normal * self.weight("weight", features, 1.0)
        return y + self.weight("bias", features, 0.0) if self.bias else y


class BatchNorm(Layer):
    """Normalises each channel (the last axis) over the whole batch, as PyTorch does.

    Training moves `running_mean` and `running_variance` by `momentum` towards the batch's, and
    evaluation uses them. A batch with one value per channel has no variance, so it uses them too
    and leaves them alone.
    """

    def __init__(
        self, *, momentum: float = 0.1, epsilon: float = 1e-5, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        if not 0 <= momentum <= 1:
            raise ValueError(f"BatchNorm's momentum is between 0 and 1, not {momentum}.")
        self.momentum, self.epsilon = momentum, epsilon

    def forward(self, x: Tensor) -> Any:
        channels, axes = features_of(x, self), range(x.ndim - 1)
        weight, bias = self.weight("weight", channels, 1.0), self.weight("bias", channels, 0.0)
        running_mean = self.weight("running_mean", channels, 0.0, trainable=False)
        running_variance = self.weight("running_variance", channels, 1.0, trainable=False)

        count = arithmetic.divide(x.size, channels)
        divisor = arithmetic.maximum(count, 2)
        mean = arithmetic.where(count > 1, x.sum(axes) / divisor, running_mean)
        squares = _squares(x, mean, count, axes)
        variance, unbiased = (
            arithmetic.where(count > 1, squares / n, running_variance)
            for n in (divisor, divisor - 1)
        )
        self.update("running_mean", running_mean + self.momentum * (mean - running_mean))
        self.update(
            "running_variance", running_variance + self.momentum * (unbiased - running_variance)
        )

        training = (x - mean) * (weight * (variance + self.epsilon) ** -0.5) + bias
        gain = weight * (running_variance + self.epsilon) ** -0.5
        return control.by_mode(training, (x - running_mean) * gain + bias)


class Standardize(Rescale):
    """A `Rescale` that gives each feature of `data` zero mean and unit variance.

    `data` is an array, a `dn.Ragged` or a list of sequences, with the features on its last axis.
    A feature that is constant, relative to its size, is only centred.
    """

    def __init__(self, data: Any, *, name: str | None = None) -> None:
        mean, std = feature_moments(data)
        constant = std <= _CONSTANT_SPREAD * np.abs(mean)
        super().__init__(-mean, 1 / np.where(constant, 1, std), name=name)


def feature_moments(data: Any) -> tuple[Array, Array]:
    """The mean and standard deviation of each feature, without a float copy of the data."""
    sequences = isinstance(data, list | tuple) and any(np.ndim(item) > 1 for item in data)
    data = Ragged(data) if sequences else data
    values = data.values if isinstance(data, Ragged) else as_numbers(data, "the data")
    if values.ndim < 2 or not values.size:
        raise ValueError(f"Expected data with rows of features, got shape {values.shape}.")
    axes, rows = tuple(range(values.ndim - 1)), max(1, _ELEMENTS_AT_ONCE // values[0].size)
    mean = values.mean(axes, float)
    if not np.isfinite(mean).all():
        raise ValueError(f"Feature {np.argmin(np.isfinite(mean))} has NaN or infinite values.")
    parts = (values[start : start + rows] - mean for start in range(0, len(values), rows))
    squares = sum(np.square(part).sum(axes) for part in parts)
    return mean, np.sqrt(squares / (values.size / mean.size))
