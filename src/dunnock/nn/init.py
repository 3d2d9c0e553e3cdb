"""Initialisers: functions of `(rng, shape)` that give a weight its first values.

A weight's last axis is its outputs. The one before is its inputs, and any others are the positions
of a convolution's kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.graph.types import Array, ShapeError

__all__ = [
    "glorot",
    "glorot_normal",
    "he",
    "he_uniform",
    "identity",
    "normal",
    "ones",
    "orthogonal",
    "scaled",
    "uniform",
    "zeros",
]

Shape = tuple[int, ...]
Initialiser = Callable[["np.random.Generator", Shape], Array]


def _fans(shape: Shape) -> tuple[int, int]:
    inputs, outputs = shape[-2:] if len(shape) > 1 else (math.prod(shape),) * 2
    positions = math.prod(shape[:-2])
    return max(inputs * positions, 1), max(outputs * positions, 1)


def zeros(rng: np.random.Generator, shape: Shape) -> Array:
    """All zeros."""
    return np.zeros(shape)


def ones(rng: np.random.Generator, shape: Shape) -> Array:
    """All ones."""
    return np.ones(shape)


def glorot(rng: np.random.Generator, shape: Shape) -> Array:
    """Uniform, with variance 2 / (fan in + fan out) (Glorot and Bengio, 2010)."""
    return _uniform(rng, shape, math.sqrt(6 / sum(_fans(shape))))


def glorot_normal(rng: np.random.Generator, shape: Shape) -> Array:
    """Normal, with the variance of `glorot`."""
    return _normal(rng, shape, math.sqrt(2 / sum(_fans(shape))))


def he(rng: np.random.Generator, shape: Shape) -> Array:
    """Normal, with variance 2 / fan in, for ReLU layers (He et al., 2015)."""
    return _normal(rng, shape, math.sqrt(2 / _fans(shape)[0]))


def he_uniform(rng: np.random.Generator, shape: Shape) -> Array:
    """Uniform, with the variance of `he`."""
    return _uniform(rng, shape, math.sqrt(6 / _fans(shape)[0]))


def orthogonal(rng: np.random.Generator, shape: Shape) -> Array:
    """Orthonormal rows or columns, whichever are fewer (Saxe et al., 2014)."""
    if len(shape) < 2:
        raise ShapeError(f"An orthogonal weight needs at least two axes, not shape {shape}.")
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diagonal(r))  # Without this the factorisation favours some directions.
    return (q if rows >= columns else q.T).reshape(shape)


def identity(rng: np.random.Generator, shape: Shape) -> Array:
    """Ones on the diagonal of a matrix, which needn't be square."""
    if len(shape) != 2:
        raise ShapeError(f"An identity weight needs two axes, not shape {shape}.")
    return np.eye(shape[0], shape[1])


def _uniform(rng: np.random.Generator, shape: Shape, limit: float) -> Array:
    return rng.uniform(-limit, limit, shape)


def _normal(rng: np.random.Generator, shape: Shape, std: float) -> Array:
    return rng.normal(0, std, shape)


def _scaled(rng: np.random.Generator, shape: Shape, init: Any, gain: float) -> Array:
    return gain * initial_value(init, rng, shape)


def uniform(limit: float) -> Initialiser:
    """Draws between `-limit` and `limit`."""
    return functools.partial(_uniform, limit=limit)


def normal(std: float) -> Initialiser:
    """Gaussian draws about zero."""
    return functools.partial(_normal, std=std)


def scaled(init: Any, gain: float) -> Initialiser:
    """Another initialiser's values, times `gain`."""
    return functools.partial(_scaled, init=init, gain=gain)


_BY_NAME = {
    each.__name__: each
    for each in (zeros, ones, glorot, glorot_normal, he, he_uniform, orthogonal, identity)
}


def initial_value(init: Any, rng: np.random.Generator, shape: Shape) -> Array:
    """The values that an initialiser, its name, a number or an array gives a weight."""
    if isinstance(init, str):
        if init not in _BY_NAME:
            raise ValueError(
                f"There is no initialiser {init!r}; choose from {', '.join(_BY_NAME)}."
            )
        init = _BY_NAME[init]
    value = as_numbers(init(rng, shape) if callable(init) else init, "the initial value")
    try:
        return np.broadcast_to(value, shape)
    except ValueError:
        raise ShapeError(f"An initial value of shape {value.shape} can't fill {shape}.") from None
