"""Fourier transforms, and the complex numbers that they give, as pairs of real tensors."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.formats.importing.values import Value, elementwise, joined
from dunnock.formats.pytorch import arithmetic, reductions, shapes
from dunnock.formats.pytorch.aten import AtenOp, Converter
from dunnock.formats.pytorch.state import torch
from dunnock.ops import fourier
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Complex:
    real: Value
    imaginary: Value


def _as_complex(t: AtenOp, x: Any) -> Complex:
    if isinstance(x, Complex):
        return x
    if isinstance(x, Value):
        return Complex(x, t("Expand", t.value(0, x.dtype), x.shape))
    return Complex(*t.like_result(np.real(x), np.imag(x)))


def _on_parts(converter: Converter, t: AtenOp, z: Complex, *given: Any, **named: Any) -> Complex:
    return Complex(*(converter(t, part, *given, **named) for part in (z.real, z.imaginary)))


def _as_real(t: AtenOp, z: Complex) -> Value:
    return joined([part.unsqueezed(part.ndim) for part in (z.real, z.imaginary)], -1)


def _from_real(t: AtenOp, x: Value) -> Complex:
    return Complex(t("Gather", x, 0, axis=-1), t("Gather", x, 1, axis=-1))


def _sum(op_type: str, t: AtenOp, a: Any, b: Any) -> Complex:
    a, b = _as_complex(t, a), _as_complex(t, b)
    return Complex(t(op_type, a.real, b.real), t(op_type, a.imaginary, b.imaginary))


def _product(t: AtenOp, a: Any, b: Any) -> Complex:
    a, b = _as_complex(t, a), _as_complex(t, b)
    parts = t.like_result(a.real, a.imaginary, b.real, b.imaginary)
    return Complex(
        elementwise(lambda p, q, r, s: p * r - q * s, *parts),
        elementwise(lambda p, q, r, s: p * s + q * r, *parts),
    )


def _magnitude(t: AtenOp, z: Complex) -> Value:
    return reductions.root(elementwise(lambda a, b: a * a + b * b, z.real, z.imaginary))


def _scale(n: int, norm: str | None, inverse: bool) -> float:
    """What `norm` multiplies by, beyond the default."""
    power = {"ortho": 0.5, "forward": 1}.get(norm or "", 0)
    return float(n ** (power if inverse else -power))


def _fft(
    inverse: bool,
    one_sided: bool,
    t: AtenOp,
    x: Any,
    n: Any = None,
    dim: int = -1,
    norm: Any = None,
) -> Complex:
    z = _as_real(t, x) if isinstance(x, Complex) else t.value(x, t.dtype).unsqueezed(x.ndim)
    axis = dim % (z.ndim - 1)
    y = t("DFT", z, n, axis, inverse=int(inverse), onesided=int(one_sided))
    return _from_real(t, y.with_tensor(y.tensor * _scale(n or z.extent(axis), norm, inverse)))


def _irfft(t: AtenOp, z: Any, n: Any = None, dim: int = -1, norm: Any = None) -> Value:
    z = _as_complex(t, z)
    both = _as_real(t, z).axes_last(-1, dim % z.real.ndim)
    y: Tensor = fourier.irfft(both.tensor[..., 0, :], both.tensor[..., 1, :], n=n)
    return both.with_tensor(y[..., None, :] * _scale(y.shape[-1], norm, True)).squeezed(-1)


def _window(name: str, t: AtenOp, *given: Any) -> Value:
    return Value.constant(getattr(torch, name)(*given, dtype=torch.float64).numpy())


# These apply to the real and imaginary parts separately.
_LINEAR = (
    "alias clone contiguous detach expand flatten mean neg permute reshape select slice squeeze "
    "sum transpose unsqueeze view"
)
_OF_REAL = {**shapes.CONVERTERS, **reductions.CONVERTERS, **arithmetic.CONVERTERS}
# For a call that has a complex operand.
OF_COMPLEX: dict[str, Converter] = {
    **{name: functools.partial(_on_parts, _OF_REAL[name]) for name in _LINEAR.split()},
    **dict.fromkeys(("_conj", "conj"), lambda t, z: Complex(z.real, t("Neg", z.imaginary))),
    "abs": _magnitude,
    "add": functools.partial(_sum, "Add"),
    "mul": _product,
    "sub": functools.partial(_sum, "Sub"),
    "sym_size": lambda t, z, dim: _OF_REAL["sym_size"](t, z.real, dim),
}
CONVERTERS: dict[str, Converter] = {
    **{
        f"{kind}_window": functools.partial(_window, f"{kind}_window")
        for kind in ("bartlett", "blackman", "hamming", "hann")
    },
    "angle": lambda t, z: elementwise(arithmetic.atan2, z.imaginary, z.real),
    "complex": lambda t, a, b: Complex(t("Expand", a, b.shape), t("Expand", b, a.shape)),
    "fft_fft": functools.partial(_fft, False, False),
    "fft_ifft": functools.partial(_fft, True, False),
    "fft_irfft": _irfft,
    "fft_rfft": functools.partial(_fft, False, True),
    "imag": lambda t, z: z.imaginary,
    "polar": lambda t, r, angle: Complex(*(t("Mul", r, t(f, angle)) for f in ("Cos", "Sin"))),
    "real": lambda t, z: _as_complex(t, z).real,
    "view_as_complex": _from_real,
    "view_as_real": _as_real,
}
