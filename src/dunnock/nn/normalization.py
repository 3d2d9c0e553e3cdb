"""Layers that bring values to zero mean and unit variance."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.data.moments import Moments, is_constant
from dunnock.graph.types import Array, positive
from dunnock.nn.basic import Rescale, features_of
from dunnock.nn.layer import Layer
from dunnock.ops import control, scope
from dunnock.ops.images import group_norm
from dunnock.ops.normalization import by_batch_statistics, by_running_statistics, standardised
from dunnock.ops.tensor import Tensor


class LayerNorm(Layer):
    """Normalises each row along its last axis, then scales by `weight` and adds `bias`."""

    def __init__(
        self, *, bias: bool = True, epsilon: float = 1e-5, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.bias, self.epsilon = bias, epsilon

    def forward(self, x: Tensor) -> Tensor:
        features = features_of(x, self)
        y = standardised(x, self.epsilon) * self.weight("weight", features, 1.0)
        return y + self.weight("bias", features, 0.0) if self.bias else y


class RMSNorm(Layer):
    """Divides each row by its root mean square along the last axis, then scales by `weight`.

    `epsilon` defaults to the float type's own, as in PyTorch.
    """

    def __init__(self, *, epsilon: float | None = None, name: str | None = None) -> None:
        super().__init__(name=name)
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight("weight", features_of(x, self), 1.0)
        x = x.astype(weight.dtype)
        epsilon = float(np.finfo(x.dtype).eps) if self.epsilon is None else self.epsilon
        return x * ((x * x).mean(-1, keepdims=True) + epsilon) ** -0.5 * weight


class GroupNorm(Layer):
    """Normalises each sample's groups of channels, over its image or its sequence.

    It then scales each channel by `weight`, and adds `bias`.
    """

    def __init__(self, groups: int, *, epsilon: float = 1e-5, name: str | None = None) -> None:
        super().__init__(name=name)
        self.groups, self.epsilon = positive(groups, "The number of groups"), epsilon

    def forward(self, x: Tensor) -> Tensor:
        channels = features_of(x, self)
        weight, bias = self.weight("weight", channels, 1.0), self.weight("bias", channels, 0.0)
        return group_norm(x.astype(weight.dtype), self.groups, weight, bias, self.epsilon)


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
        channels = features_of(x, self)
        weight, bias = self.weight("weight", channels, 1.0), self.weight("bias", channels, 0.0)
        running_mean = self.weight("running_mean", channels, 0.0, trainable=False)
        running_variance = self.weight("running_variance", channels, 1.0, trainable=False)

        given = x, weight, bias, running_mean, running_variance, self.epsilon
        training, mean, variance = by_batch_statistics(*given)
        self.update("running_mean", running_mean + self.momentum * (mean - running_mean))
        self.update(
            "running_variance", running_variance + self.momentum * (variance - running_variance)
        )
        return control.by_mode(training, by_running_statistics(*given))


class Standardize(Rescale):
    """A `Rescale` that gives each feature of `data` zero mean and unit variance.

    `data` is a `dn.Moments`, or anything that one takes: the features are on the last axis.
    A feature that varies by no more than the rounding of the model's type is only centred.
    """

    def __init__(self, data: Any, *, name: str | None = None) -> None:
        moments = data if isinstance(data, Moments) else Moments(data)
        super().__init__(*moments.scaling("float64"), name=name)

    def _scale(self) -> Array:
        constant = is_constant(self.offset, 1 / self.scale, scope.current().float_type)
        return np.where(constant, 1, self.scale)
