"""The loss that compares two signals by their spectra."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.graph.types import Steps, positive
from dunnock.ops import arithmetic, sequences
from dunnock.ops.fourier import stft
from dunnock.ops.shapes import same_shape
from dunnock.ops.tensor import Tensor
from dunnock.training.losses.scores import configurable

_POWER_FLOOR = 1e-7  # Keeps the log and the square root's gradient finite at 0.


@configurable
def multi_resolution_stft(
    output: Tensor, target: Tensor, *, windows: Sequence[int] = (512, 1024, 2048)
) -> Tensor:
    """For each signal, `|T - Y| / |T| + mean(abs(log T - log Y))`, averaged over the `windows`.

    `Y` and `T` are the magnitudes of centred short-time transforms, a quarter of a window apart,
    and `|.|` is the Frobenius norm. Signals are sequences of samples, or clips of a fixed length.
    """
    if not len(windows):
        raise ValueError("The spectral loss needs at least one window.")
    signals = [output, same_shape(output, target)]
    if not isinstance(output.rows, Steps) and output.shape[2:] == (1,):
        signals = [x[..., 0] for x in signals]
    terms = []
    for window in windows:
        ours, theirs = (_magnitudes(x, positive(window, "A window")) for x in signals)
        error, size = _mean((theirs - ours) ** 2), _mean(theirs**2)
        # Keep 0 out of the square root, whose gradient is infinite there.
        exact = error == 0
        ratio = arithmetic.where(exact, 1, error) / arithmetic.where(exact, 1, size)
        convergence = arithmetic.where(exact, 0, arithmetic.sqrt(ratio))
        terms.append(convergence + _mean(abs(arithmetic.log(theirs / ours))))
    return sum(terms[1:], terms[0]) / len(terms)


def _magnitudes(x: Tensor, window: int) -> Tensor:
    real, imaginary = stft(x, window=window, hop=max(window // 4, 1), padding=window // 2)
    return arithmetic.sqrt(real * real + imaginary * imaginary + _POWER_FLOOR)


def _mean(x: Tensor) -> Tensor:
    """Over the frames and bins of each signal."""
    x = x.mean(range(1, x.ndim))
    return sequences.mean_steps(x) if isinstance(x.rows, Steps) else x
