"""Fourier transforms, made of products with small tables, so derivatives and exports follow.

Inside, complex numbers have an axis of parts: the real one and, unless it is known to be zero
or isn't wanted, the imaginary one.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from dunnock.graph.types import FLOATS, Array, Steps, positive, require
from dunnock.ops import arithmetic, leaves, sequences, shapes
from dunnock.ops.products import einsum
from dunnock.ops.tensor import Operand, Tensor
from dunnock.ops.windows import Windows

_LARGEST_RADIX = 32
_PASS_COST = 20  # Of one more pass over the data, in the units of a radix.


def rfft(x: Operand, *, n: int | None = None) -> tuple[Tensor, Tensor]:
    """As `np.fft.rfft` along the last axis, as `(real, imaginary)`."""
    [x] = arithmetic.promote(x, accepts=FLOATS)
    length = _last_extent(x)
    n = positive(length if n is None else n, "The length of a Fourier transform")
    spectrum = transform(x[..., None, :n], n, n // 2 + 1, parts=2)
    return spectrum[..., 0, :], spectrum[..., 1, :]


def irfft(real: Operand, imaginary: Operand, *, n: int | None = None) -> Tensor:
    """As `np.fft.irfft` along the last axis. Give `n` to get an odd number of samples back."""
    real, imaginary = shapes.broadcast_arrays(*arithmetic.promote(real, imaginary, accepts=FLOATS))
    length = _last_extent(real)
    n = positive(2 * (length - 1) if n is None else n, "The length of a Fourier transform")
    bins = np.arange(min(length, n // 2 + 1))
    # Most bins also stand for their mirror image. The inverse is the transform of the conjugate.
    shares = np.where((bins == 0) | (2 * bins == n), 1, 2) / n
    parts = [real[..., : len(bins)] * shares, imaginary[..., : len(bins)] * -shares]
    return transform(shapes.stack(parts, -2), n, n, parts=1)[..., 0, :]


def stft(x: Operand, *, window: int, hop: int, padding: int = 0) -> tuple[Tensor, Tensor]:
    """The `rfft` of `window` samples under a periodic Hann window, every `hop` samples.

    Sequences of samples give sequences of frames `(bins,)`, and an array `(..., samples)` gives
    `(..., frames, bins)`. `padding` zeros go at each end; `window // 2` centres the frames.
    """
    window, hop = positive(window, "The window"), positive(hop, "The hop")
    require(padding >= 0, f"The padding can't be {padding}.")
    [x] = arithmetic.promote(x, accepts=FLOATS)
    if isinstance(x.rows, Steps):
        require(
            x.shape[1:] in ((), (1,)),
            f"Expected one sample at each step, of shape () or (1,), but got {x.shape[1:]}.",
        )
        slide = sequences.StepWindows(x.rows, window, hop, 1, padding, padding)
        frames = slide(x.reshape(x.rows))
    else:
        _last_extent(x)
        x = shapes.pad_axis(x, x.ndim - 1, padding, padding)
        frames = Windows(x.ndim - 1, (window,), (hop,), (1,))(x)
    return rfft(frames * np.sin(np.pi * np.arange(window) / window) ** 2)


def _last_extent(x: Tensor) -> int:
    require(
        x.type.row_shape and x.shape[-1],
        f"A Fourier transform needs a last axis of some fixed length, unlike that of {x.shape}. "
        "Along time, use dn.stft.",
    )
    return int(x.shape[-1])


def transform(z: Tensor, n: int, count: int, *, parts: int) -> Tensor:
    """(..., parts, up to n values) -> (..., parts, the first `count` bins)."""
    flat = z.reshape(z.rows or 1, math.prod(z.type.row_shape[:-2]), *z.shape[-2:])
    method = _stockham if _radices(n) else _bluestein
    return method(flat, n, count, parts).reshape(*z.shape[:-2], parts, count)


@functools.cache
def _radices(n: int) -> tuple[int, ...]:
    """The cheapest small factors of `n`; none if it has a large prime factor.

    Later passes run their vectors along the first, so that is the one that best fills a vector.
    """
    if n <= _LARGEST_RADIX:
        return (n,)
    divisors = (r for r in range(2, _LARGEST_RADIX + 1) if n % r == 0 and _radices(n // r))
    choices = (sorted((r, *_radices(n // r)), key=_lanes, reverse=True) for r in divisors)
    return tuple(
        min(choices, key=lambda x: sum(x) + _PASS_COST * len(x) - _lanes(x[0]), default=())
    )


def _lanes(radix: int) -> int:
    return math.gcd(radix, 16)


def _stockham(z: Tensor, n: int, count: int, parts: int) -> Tensor:
    """Mixed-radix Cooley-Tukey. Each pass finds one more digit of the bin's number.

    The digits found so far are the last axis, so every pass runs on whole vectors, and the bins
    end in order. No pass computes with the zeros after the input, or for the bins after `count`.
    """
    rows, batch, _, given = z.shape
    radices, left, found = _radices(n), n, 1
    z = shapes.pad_axis(z, 3, 0, -given % (n // radices[0]))
    z = shapes.swapaxes(z, 2, 3)[..., None]  # (rows, batch, samples left, parts, bins found)
    for radix in radices:
        left //= radix
        z = z.reshape(rows, batch, z.shape[2] // left, left, *z.shape[3:])
        digits, wanted = (radix, 2) if left > 1 else (-(-count // found), parts)
        roots = _roots(z.shape[2], digits, radix)
        table = np.array([[roots.real, roots.imag], [-roots.imag, roots.real]])
        table = table[: z.shape[4], :wanted].transpose(2, 0, 1, 3)
        z = einsum("nbjmcf,jcdk->nbmdkf", z, table)
        if left > 1:
            z = _rotated(z, _roots(left, radix, left * radix)[:, None, :, None], axis=3)
        found *= digits
        z = z.reshape(rows, batch, left, wanted, found)
    return z[:, :, 0, :, :count]


def _bluestein(z: Tensor, n: int, count: int, parts: int) -> Tensor:
    """The transform as a convolution with a chirp, which a power of two's transforms compute."""
    given = z.shape[-1]
    size = 1 << (given + count - 2).bit_length()
    chirp = np.exp(-1j * np.pi * (np.arange(n) ** 2 % (2 * n)) / n)
    kernel = np.zeros(size, complex)
    lags = np.arange(1 - given, count)
    kernel[lags] = chirp[np.abs(lags)].conj()
    z = _rotated(shapes.pad_axis(z, 2, 0, 2 - z.shape[2]), chirp[None, :given], axis=2)
    z = _rotated(_stockham(z, size, size, 2), np.fft.fft(kernel)[None] / size, axis=2)
    # Swapping the parts before and after a transform makes it the inverse.
    z = shapes.flip(_stockham(shapes.flip(z, 2), size, count, 2), 2)
    return _rotated(z, chirp[None, :count], axis=2)[:, :, :parts]


def _roots(rows: int, columns: int, n: int) -> Array:
    return np.exp(-2j * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % n) / n)


def _rotated(z: Tensor, factors: Array, axis: int) -> Tensor:
    """`z` times complex constants, which broadcast against it and have 1 along its parts."""
    crossed = np.concatenate([-factors.imag, factors.imag], axis - z.ndim)
    return z * leaves.constant(factors.real, z.dtype) + shapes.flip(z, axis) * crossed
