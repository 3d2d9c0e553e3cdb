"""The mel front end for audio."""

from __future__ import annotations

import math

import numpy as np

from dunnock.graph.types import Array, Steps, positive
from dunnock.nn.layer import Layer
from dunnock.ops import arithmetic
from dunnock.ops.fourier import stft
from dunnock.ops.tensor import Tensor

# Slaney's mel scale is linear up to a knee, and logarithmic beyond it.
_KNEE_HERTZ, _KNEE_MEL = 1000.0, 15.0
_OCTAVES_PER_MEL = math.log2(6.4) / 27
_FLOOR = 1e-6


class MelSpectrogram(Layer):
    """Sequences of samples, `()` or `(1,)`, to sequences of frames `(bands,)`. It has no weights.

    Every `hop` samples, the power spectrum of `window` samples under a periodic Hann window goes
    through librosa's default (Slaney) filters, and then `log(x + 1e-6)`. Frames aren't centred.
    Clips of a fixed length, `(samples,)` or `(samples, 1)`, give `(frames, bands)`.
    """

    def __init__(
        self,
        sample_rate: float,
        *,
        window: int,
        hop: int,
        bands: int,
        log: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if not 0 < sample_rate < math.inf:
            raise ValueError(f"The sample rate is a positive number of hertz, not {sample_rate!r}.")
        self.sample_rate: float = float(sample_rate)
        self.log: bool = log
        self.window: int = positive(window, "The window")
        self.hop: int = positive(hop, "The hop")
        self.bands: int = positive(bands, "The number of bands")

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x.rows, Steps) and x.shape[2:] == (1,):
            x = x[..., 0]
        real, imaginary = stft(x, window=self.window, hop=self.hop)
        power = (real * real + imaginary * imaginary) @ self._filters()
        return arithmetic.log(power + _FLOOR) if self.log else power

    def _filters(self) -> Array:
        """(bins, bands): triangles of unit area, evenly spaced in mels up to half the rate."""
        edges = _hertz(np.linspace(0, _mel(self.sample_rate / 2), self.bands + 2))
        low, centre, high = edges[:-2], edges[1:-1], edges[2:]
        bins = np.fft.rfftfreq(self.window, 1 / self.sample_rate)[:, None]
        heights = np.minimum((bins - low) / (centre - low), (high - bins) / (high - centre))
        return np.asarray(heights.clip(0) * 2 / (high - low))


def _mel(hertz: float) -> float:
    if hertz < _KNEE_HERTZ:
        return hertz / _KNEE_HERTZ * _KNEE_MEL
    return _KNEE_MEL + math.log2(hertz / _KNEE_HERTZ) / _OCTAVES_PER_MEL


def _hertz(mels: Array) -> Array:
    above = 2 ** ((mels - _KNEE_MEL) * _OCTAVES_PER_MEL)
    return _KNEE_HERTZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, above)
