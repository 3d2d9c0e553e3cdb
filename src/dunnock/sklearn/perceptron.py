"""scikit-learn's network, loss and momentum, as tensor code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dunnock.graph.types import Array
from dunnock.nn.layer import Layer
from dunnock.ops import arithmetic
from dunnock.ops.activations import relu, softmax
from dunnock.ops.tensor import Tensor
from dunnock.training import losses
from dunnock.training.optim.rules import Step

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "logistic": arithmetic.sigmoid,
    "tanh": arithmetic.tanh,
    "relu": relu,
    "softmax": softmax,
    "exp": arithmetic.exp,
}


class Perceptron(Layer):
    """Dense layers that start at the values given, with no activation after the last."""

    def __init__(self, weights: Sequence[Array], biases: Sequence[Array], activation: str) -> None:
        super().__init__()
        self.weights, self.biases, self.activation = weights, biases, activation

    def forward(self, x: Tensor) -> Any:
        for number, bias in enumerate(self.biases):
            x = ACTIVATIONS[self.activation](x) if number else x
            x = x @ self._matrix(number) + self.weight(f"{number}.bias", bias.shape, bias)
        return x

    def _matrix(self, number: int) -> Tensor:
        return self.weight(f"{number}.weight", self.weights[number].shape, self.weights[number])


class Penalised(Perceptron):
    """Also gives the penalty, which the loss must divide by the weight of its batch."""

    def forward(self, x: Tensor) -> Any:
        output = super().forward(x)
        squares = sum((self._matrix(number) ** 2).sum() for number in range(len(self.weights)))
        alpha = self.weight("alpha", (), trainable=False)
        return {"output": output, "penalty": alpha * squares / 2}


def row_losses(link: str, output: Tensor, target: Tensor) -> Tensor:
    """The loss that goes with the output's activation, summed over the outputs of each row."""
    if link == "softmax":
        return losses.cross_entropy(output, target[:, 0].astype("int32"))
    if link == "logistic":
        return losses.sigmoid_cross_entropy(output, target) * output.shape[1]
    if link == "exp":  # Half the Poisson deviance.
        logarithm = arithmetic.log(arithmetic.where(target > 0, target, 1))
        return (target * (logarithm - output - 1) + arithmetic.exp(output)).sum(1)
    return ((output - target) ** 2).sum(1) / 2


def batch_loss(link: str, network: dict[str, Tensor], target: Tensor) -> Tensor:
    """The target's last column is the sample's weight. A batch that weighs nothing has no loss."""
    weights = target[:, -1]
    total = (row_losses(link, network["output"], target[:, :-1]) * weights).sum()
    if link == "identity":  # scikit-learn descends the sum over the outputs, but reports the mean.
        total -= arithmetic.stop_gradient(total) * (1 - 1 / network["output"].shape[1])
    weight = weights.sum()
    return (total + network["penalty"]) * arithmetic.where(weight > 0, 1 / weight, 0)


@dataclass
class Rate:
    """A schedule that holds whatever value it was last given."""

    value: float

    def __call__(self, updates: int) -> float:
        return self.value


@dataclass(frozen=True)
class Momentum:
    """Unlike in `dn.optim.sgd`, the velocity accumulates rate * gradient, as in scikit-learn."""

    momentum: float
    nesterov: bool

    def __call__(self, gradient: Tensor, step: Step) -> Tensor:
        velocity = self.momentum * step.state("velocity") + step.rate * gradient
        direction = step.update("velocity", velocity) / step.rate
        return self.momentum * direction + gradient if self.nesterov else direction
