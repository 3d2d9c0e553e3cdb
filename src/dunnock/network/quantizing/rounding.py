"""Rounds weights so that their errors cancel, as SQuant does (Guo et al., 2022).

Neighbouring pixels are alike, and activations after a ReLU are all positive. So what an output
feels most is the sum of the errors over a window's taps, and over all its weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dunnock.graph.types import Array


def round_together(x: Array, summed: Sequence[int], taps: Sequence[int] = ()) -> Array:
    """Each value rounded up or down, so that sums over `taps` and over `summed` stay within 1."""
    channels = [axis for axis in summed if axis not in taps]
    order = [*(axis for axis in range(x.ndim) if axis not in summed), *channels, *taps]
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (channels, taps)]
    windows = x.transpose(order).reshape(-1, *sizes)
    sums = windows.sum(-1)
    whole = _with_totals(sums, np.rint(sums.sum(-1)))
    whole = _with_totals(windows, whole) if sizes[1] > 1 else whole
    return whole.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order))


def _with_totals(x: Array, totals: Array) -> Array:
    """The largest remainder method, along the last axis."""
    floors = np.floor(x)
    raised = np.zeros(x.shape, bool)
    first = np.arange(x.shape[-1]) < (totals - floors.sum(-1))[..., None]
    np.put_along_axis(raised, (floors - x).argsort(), first, -1)
    return np.asarray(floors + raised)
