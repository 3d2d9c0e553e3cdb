"""Layer and batch normalisation of the last axis, for layers and importers alike."""

from __future__ import annotations

from dunnock.ops import arithmetic
from dunnock.ops.activations import relu
from dunnock.ops.tensor import Operand, Tensor


def standardised(x: Tensor, epsilon: float) -> Tensor:
    """`x` with zero mean and unit variance along its last axis."""
    # Shift first: the mean of a constant row may be rounded, and dividing would magnify that.
    x = x - arithmetic.stop_gradient(x[..., :1])
    mean = x.mean(-1, keepdims=True)
    # Var(x) = E[(x - c)^2] - (E[x] - c)^2 for any c. With c a constant, the gradient's two
    # sums over `x` are independent, and share one pass.
    point = arithmetic.stop_gradient(mean)
    variance = ((x - point) ** 2).mean(-1, keepdims=True) - (mean - point) ** 2
    return (x - mean) * (variance + epsilon) ** -0.5


def by_running_statistics(
    x: Tensor, weight: Operand, bias: Operand, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """Batch normalisation in evaluation."""
    return (x - mean) * (weight * (variance + epsilon) ** -0.5) + bias


def by_batch_statistics(
    x: Tensor, weight: Operand, bias: Operand, mean: Tensor, variance: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Batch normalisation in training, and each channel's mean and unbiased variance.

    One value for each channel has no variance, so the running `mean` and `variance` stand in.
    """
    axes, count = range(x.ndim - 1), arithmetic.divide(x.size, x.shape[-1])
    divisor = arithmetic.maximum(count, 2)
    # The mean is `centre + error`. The second pass finds what the first lost to rounding, which
    # epsilon would magnify in a constant channel. The gradient's two sums also share one pass.
    centre = arithmetic.stop_gradient(arithmetic.where(count > 1, x.sum(axes) / divisor, mean))
    deviations = x - centre
    error = arithmetic.where(count > 1, deviations.sum(axes) / divisor, 0)
    squares = relu((deviations**2).sum(axes) - count * error**2)
    biased, unbiased = (
        arithmetic.where(count > 1, squares / n, variance) for n in (divisor, divisor - 1)
    )
    gain = weight * (biased + epsilon) ** -0.5
    return deviations * gain + (bias - error * gain), centre + error, unbiased
