"""Containers, and layers that treat every row alike: on sequences, they apply to each step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.graph.types import Array, positive, require
from dunnock.nn import init as initialisers
from dunnock.nn.layer import Layer, Wrapper, sublayers
from dunnock.ops import arithmetic, control, indexing, random, scope
from dunnock.ops.sparse import SparseTake
from dunnock.ops.tensor import Tensor

Net = Callable[..., Any]


def features_of(x: Tensor, layer: Layer) -> int:
    """The extent of the last axis, which the layer's weights will match."""
    require(
        isinstance(x, Tensor) and x.ndim > bool(x.rows),
        f"{type(layer).__name__} needs a tensor with an axis of features, but got {x}.",
    )
    return int(x.shape[-1])


class Sequential(Layer):
    """Layers and functions, each applied to the result of the one before."""

    def __init__(self, *layers: Net, name: str | None = None) -> None:
        super().__init__(name=name)
        for index, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(
                    f"Item {index} of a Sequential isn't a layer or function: {layer!r}."
                )
        self.layers = layers

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if len(named) == 1 and not inputs:  # A model's only input, whatever it is called.
            inputs, named = tuple(named.values()), {}
        x = self.layers[0](*inputs, **named) if self.layers else inputs[0]
        for layer in self.layers[1:]:
            x = layer(x)
        return x


class Residual(Sequential):
    """`x + layers(x)`, or `shortcut(x) + layers(x)` where the shape changes."""

    def __init__(self, *layers: Net, shortcut: Net | None = None, name: str | None = None) -> None:
        super().__init__(*layers, name=name)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        change, kept = super().forward(x), self.shortcut(x) if self.shortcut else x
        require(
            change.type.row_shape == kept.type.row_shape,
            f"A residual branch gave {change.shape} to add to {kept.shape}. Pass a shortcut= "
            "that changes the shape in the same way.",
        )
        return kept + change


@sublayers.register
def _numbered(layer: Sequential) -> dict[str, Any]:
    shortcut = {"shortcut": layer.shortcut} if isinstance(layer, Residual) else {}
    return {str(index): each for index, each in enumerate(layer.layers)} | shortcut


class Frozen(Wrapper):
    """The layer in evaluation mode, with no weight or running statistic trained.

    Its weights and layers keep their names. Gradients pass through it to the layers before.
    """

    def forward(self, *inputs: Any, **options: Any) -> Any:
        with scope.overriding(frozen=True):
            return self.layer(*inputs, **options)


class Dense(Layer):
    """`x @ weight + bias`: (..., inputs) -> (..., units)."""

    def __init__(
        self,
        units: int,
        *,
        bias: bool = True,
        init: Any = initialisers.glorot,
        bias_init: Any = 0.0,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.units, self.bias = positive(units, "The number of units"), bias
        self.init, self.bias_init = init, bias_init

    def forward(self, x: Tensor) -> Tensor:
        y = self._matmul(x)
        return y + self.weight("bias", self.units, self.bias_init) if self.bias else y

    def _matmul(self, x: Tensor) -> Tensor:
        return x @ self.weight("weight", (features_of(x, self), self.units), self.init)


class Embedding(Layer):
    """A learned vector for each of `count` ids, at first standard normal: (...) -> (..., size).

    If it is `sparse`, a step updates only the rows that it read, and their optimizer state.
    """

    sparse = False  # Pickles from 0.1.0 lack this attribute.

    def __init__(
        self,
        count: int,
        size: int,
        *,
        sparse: bool = False,
        init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.count, self.size = positive(count, "The count"), positive(size, "The size")
        self.sparse, self.init = sparse, initialisers.normal(1.0) if init is None else init

    def forward(self, ids: Tensor) -> Tensor:
        take = SparseTake(0) if self.sparse else indexing.Take(0)
        return take(self._table(), indexing.as_ids(ids, self.count, "id"))

    def attend(self, x: Tensor) -> Tensor:
        """`x @ weight.T`: a logit for each id, from an output layer that is tied to this one."""
        return x @ self._table().T

    def _table(self) -> Tensor:
        return self.weight("weight", (self.count, self.size), self.init)


class Dropout(Layer):
    """In training, zeroes each element with probability `rate` and scales up the others."""

    def __init__(self, rate: float, *, name: str | None = None) -> None:
        super().__init__(name=name)
        random.require_dropout(rate)
        self.rate = rate

    def forward(self, x: Tensor) -> Any:
        if not self.rate:
            return x
        dropped = random.bernoulli(self.rate, x.shape)
        return control.by_mode(arithmetic.where(dropped, 0, x * (1 / (1 - self.rate))), x)


class GaussianNoise(Layer):
    """In training, adds noise with standard deviation `std`."""

    def __init__(self, std: float, *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not std >= 0:
            raise ValueError(f"The noise's standard deviation can't be {std}.")
        self.std = std

    def forward(self, x: Tensor) -> Any:
        return control.by_mode(x + random.normal(x.shape, std=self.std), x)


class Rescale(Layer):
    """`(x + offset) * scale`. Both are saved with the model, and are not trained."""

    def __init__(self, offset: Any = 0.0, scale: Any = 1.0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.offset: Array = np.array(as_numbers(offset, "the offset"), float)
        self.scale: Array = np.array(as_numbers(scale, "the scale"), float)

    def forward(self, x: Tensor) -> Tensor:
        offset = self.weight("offset", self.offset.shape, self.offset, trainable=False)
        return (x + offset) * self.weight("scale", self.scale.shape, self._scale(), trainable=False)

    def _scale(self) -> Array:
        return self.scale


class Flatten(Layer):
    """Each row as one vector."""

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1)
