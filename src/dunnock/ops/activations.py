"""Activation functions."""

from __future__ import annotations

import math

from dunnock.graph.types import FLOATS
from dunnock.ops.arithmetic import (
    apply,
    clip,
    erfc,
    exp,
    expm1,
    log,
    maximum,
    promote,
    sigmoid,
    stop_gradient,
    where,
)
from dunnock.ops.leaves import as_tensor
from dunnock.ops.reductions import peak
from dunnock.ops.tensor import Operand, Tensor


def relu(x: Operand) -> Tensor:
    """`max(x, 0)`, with derivative 0 at 0."""
    x = as_tensor(x)
    return apply("relu", x) if x.is_float or x.dtype == "bool" else maximum(x, 0)


def leaky_relu(x: Operand, *, slope: float = 0.01) -> Tensor:
    """`x` above zero and `slope * x` below."""
    x = as_tensor(x)
    return where(x > 0, x, slope * x)


def elu(x: Operand, *, alpha: float = 1.0) -> Tensor:
    """`x` above zero and `alpha * (exp(x) - 1)` below."""
    x = as_tensor(x)
    # A large x stays out of the exponential, whose overflow would make the gradient NaN.
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


def gelu(x: Operand, *, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or its tanh approximation."""
    x = as_tensor(x)
    if approximate:
        near = clip(x, -25, 25)  # It is flat beyond, and a huge cube would make the gradient NaN.
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (near + 0.044715 * near**3))
    return 0.5 * x * erfc(x * -math.sqrt(0.5))


def silu(x: Operand) -> Tensor:
    """`x * sigmoid(x)`."""
    return sigmoid(x) * x


def softplus(x: Operand) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return apply("softplus", x)


def softmax(x: Operand, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    powers = exp(_below_peak(x, axis))
    return powers / powers.sum(axis, keepdims=True)


def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """`log(softmax(x))`, which stays finite where the softmax would round to zero."""
    shifted = _below_peak(x, axis)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def _below_peak(x: Operand, axis: int) -> Tensor:
    [x] = promote(x, accepts=FLOATS)
    return x - stop_gradient(peak(x, axis, keepdims=True))
