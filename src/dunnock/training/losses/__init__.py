"""Losses: `loss(output, target)` gives one value per sample, step or sequence.

The objective is their mean. Called with options alone, a loss gives itself with those options:
`cross_entropy(label_smoothing=0.1)`.
"""

from dunnock.system.pickling import publish
from dunnock.training.losses.ctc_loss import ctc
from dunnock.training.losses.masking import Masked
from dunnock.training.losses.penalties import _Norm, l1, l2
from dunnock.training.losses.spectral import multi_resolution_stft
from dunnock.training.losses.standard import (
    absolute_error,
    cross_entropy,
    huber,
    mse,
    sigmoid_cross_entropy,
    tanh_cross_entropy,
)

__all__ = [
    "Masked",
    "absolute_error",
    "cross_entropy",
    "ctc",
    "huber",
    "l1",
    "l2",
    "mse",
    "multi_resolution_stft",
    "sigmoid_cross_entropy",
    "tanh_cross_entropy",
]


publish("dunnock.losses", globals(), _Norm)
