"""The built-in cells, with PyTorch's equations and gate order. They are ordinary `Cell` code.

With `layer_norm`, the products with the input and with the state are each normalised, as is the
LSTM's memory before its output (Ba et al., 2016).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.nn import init
from dunnock.nn.basic import Dense
from dunnock.nn.normalization import LayerNorm
from dunnock.nn.recurrent import Cell, Recurrent
from dunnock.ops.activations import relu
from dunnock.ops.arithmetic import sigmoid, tanh
from dunnock.ops.shapes import split
from dunnock.ops.tensor import Tensor

_ACTIVATIONS = {"tanh": tanh, "relu": relu}


class _Projection(Dense):
    """A matmul, normalised if asked, and then its bias."""

    def __init__(self, units: int, layer_norm: bool, **options: Any) -> None:
        super().__init__(units, **options)
        self.norm = LayerNorm(bias=False) if layer_norm else None

    def _matmul(self, x: Tensor) -> Any:
        y = super()._matmul(x)
        return self.norm(y) if self.norm else y


class RNNCell(Cell):
    """`h = activation(x W + b + h U)`. `identity` starts U as the identity (Le et al., 2015)."""

    def __init__(
        self,
        hidden: int,
        *,
        activation: Any = "tanh",
        identity: bool = False,
        layer_norm: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(hidden, name=name)
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ValueError(f"The activation is 'tanh', 'relu' or a function, not {activation!r}.")
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]
        recurrent = init.identity if identity else init.orthogonal
        self.from_input = _Projection(hidden, layer_norm)
        self.from_state = _Projection(hidden, layer_norm, bias=False, init=recurrent)

    def step(self, h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        h = self.activation(self.from_input(x) + self.from_state(h))
        return h, h


class GRUCell(Cell):
    """Gates in the order reset, update, candidate.

    The reset gate multiplies `h U + b`, or with `reset_before` `h` itself (Cho et al., 2014); the
    candidate's part of U is then the separate layer `from_reset`.
    """

    def __init__(
        self,
        hidden: int,
        *,
        reset_before: bool = False,
        layer_norm: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(hidden, name=name)
        self.from_input = _Projection(3 * hidden, layer_norm)
        self.from_state = _Projection((3 - reset_before) * hidden, layer_norm, init=init.orthogonal)
        self.from_reset = None
        if reset_before:
            self.from_reset = _Projection(hidden, layer_norm, init=init.orthogonal)

    def step(self, h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        x_reset, x_update, x_candidate = split(self.from_input(x), 3, axis=-1)
        h_reset, h_update, *rest = split(self.from_state(h), 2 if self.from_reset else 3, axis=-1)
        reset, update = sigmoid(x_reset + h_reset), sigmoid(x_update + h_update)
        h_candidate = self.from_reset(reset * h) if self.from_reset else reset * rest[0]
        candidate = tanh(x_candidate + h_candidate)
        h = candidate + update * (h - candidate)
        return h, h


class LSTMCell(Cell):
    """The state is `(h, c)`. Gates are in the order input, forget, candidate, output.

    There is one bias, which stands for the sum of PyTorch's two. The forget gate's starts at 1.
    """

    def __init__(self, hidden: int, *, layer_norm: bool = False, name: str | None = None) -> None:
        super().__init__((hidden, hidden), name=name)
        self.from_input = _Projection(
            4 * hidden, layer_norm, bias_init=np.repeat([0, 1, 0, 0], hidden)
        )
        self.from_state = _Projection(4 * hidden, layer_norm, bias=False, init=init.orthogonal)
        self.norm = LayerNorm() if layer_norm else None

    def step(self, state: tuple[Tensor, Tensor], x: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        h, c = state
        gates = self.from_input(x) + self.from_state(h)
        input_gate, forget_gate, candidate, output_gate = split(gates, 4, axis=-1)
        c = sigmoid(forget_gate) * c + sigmoid(input_gate) * tanh(candidate)
        h = sigmoid(output_gate) * tanh(self.norm(c) if self.norm else c)
        return (h, c), h


class RNN(Recurrent):
    """An Elman layer; see `RNNCell`."""

    def __init__(
        self,
        hidden: int,
        *,
        activation: Any = "tanh",
        identity: bool = False,
        layer_norm: bool = False,
        learn_initial: bool = False,
        name: str | None = None,
    ) -> None:
        cell = RNNCell(hidden, activation=activation, identity=identity, layer_norm=layer_norm)
        super().__init__(cell, learn_initial=learn_initial, name=name)


class GRU(Recurrent):
    """A gated recurrent layer; see `GRUCell`."""

    def __init__(
        self,
        hidden: int,
        *,
        reset_before: bool = False,
        layer_norm: bool = False,
        learn_initial: bool = False,
        name: str | None = None,
    ) -> None:
        cell = GRUCell(hidden, reset_before=reset_before, layer_norm=layer_norm)
        super().__init__(cell, learn_initial=learn_initial, name=name)


class LSTM(Recurrent):
    """A long short-term memory layer; see `LSTMCell`."""

    def __init__(
        self,
        hidden: int,
        *,
        layer_norm: bool = False,
        learn_initial: bool = False,
        name: str | None = None,
    ) -> None:
        cell = LSTMCell(hidden, layer_norm=layer_norm)
        super().__init__(cell, learn_initial=learn_initial, name=name)
