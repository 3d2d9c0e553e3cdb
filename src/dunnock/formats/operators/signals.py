"""Fourier transforms."""

from __future__ import annotations

from dataclasses import replace

from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.values import Value, elementwise
from dunnock.graph.types import require
from dunnock.ops import arithmetic, fourier, sequences, shapes
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Windows


def _spectrum(z: Tensor, n: int, *, one_sided: bool) -> Tensor:
    """(..., 1 or 2 parts, values) -> (..., 2 parts, bins)."""
    require(z.shape[-2] in (1, 2), "Its last axis must hold a real or a complex number.")
    return fourier.transform(z[..., :n], n, n // 2 + 1 if one_sided else n, parts=2)


def _dft(call: OpCall) -> Value:
    [axis] = call.numbers(2, "axis", 1 if call.context.opset < 20 else -2)
    x = call.x.axes_last(-1, axis)
    inverse, one_sided = call.get("inverse", 0), call.get("onesided", 0)
    z, length = x.tensor, x.extent(axis)
    [n] = call.numbers(1, default=2 * (length - 1) if inverse and one_sided else length)
    require(n > 0, f"Its length can't be {n}.")
    call.context.spend(8 * n)
    if not inverse:
        return x.with_tensor(_spectrum(z, n, one_sided=one_sided))
    if one_sided:
        return x.with_tensor(fourier.irfft(z[..., 0, :], z[..., 1, :], n=n)[..., None, :])
    # The inverse is the conjugate of the conjugate's transform.
    conjugate = z * [[1], [-1]][: z.shape[-2]]
    return x.with_tensor(_spectrum(conjugate, n, one_sided=False) * [[1 / n], [-1 / n]])


def _stft(call: OpCall) -> Value:
    x, [hop] = call.x.with_rank(2), call.numbers(1)
    window = call.setting(2) if call.has(2) else None
    x = x.unsqueezed(2) if x.ndim == 2 else x
    require(window or call.has(3), "It needs a window or a frame length.")
    [size] = call.numbers(3, default=window.extent(0) if window else None)
    call.context.spend(8 * size)
    if x.time == 1:
        x = x.axes_last(2)
        frames = sequences.StepWindows(sequences.layout_of(x.tensor), size, hop, 1, 0, 0)(x.tensor)
        frames = shapes.moveaxis(frames, 1, -1)
    else:
        x = x.axes_last(1, 2)
        frames = Windows(x.position(1), (size,), (hop,), (1,))(x.tensor)
        frames = shapes.swapaxes(frames, -1, -2)
    z = x.with_gap(2)
    z = replace(z, tensor=frames, fixed=(*z.fixed, 2))  # (batch, frames, size, parts)
    if window:
        z = elementwise(arithmetic.multiply, z, window.unsqueezed(1)).axes_last(3, 2)
    return z.with_tensor(_spectrum(z.tensor, size, one_sided=call.get("onesided", 1)))


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}
