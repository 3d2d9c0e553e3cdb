"""Arrays as generated code needs them: in order, aligned, and of the type it was compiled for."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dunnock.compiler.llvm.target import CACHE_LINE
from dunnock.graph.types import ITEM_BYTES, Array, ShapeError
from dunnock.ops.control import SampleError
from dunnock.ops.leaves import holds_masked
from dunnock.system.resources import LARGE_BYTES, make_room, require_memory

_SURELY_FITS = LARGE_BYTES // 8
_FEW = 4096


def aligned_zeros(shape: tuple[int, ...], dtype: str) -> Array:
    size = math.prod(shape) * ITEM_BYTES[dtype]
    make_room(size)
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: Array, dtype: str) -> Array:
    copy = aligned_zeros(array.shape, dtype)
    copy[...] = array
    return copy


def as_numbers(value: Any, what: str) -> Array:
    """`value` as an array of real numbers, without a copy if it is one."""
    if value is None or isinstance(value, dict):
        raise ShapeError(f"Expected an array for {what}, got {'a dict' if value else value}.")
    if holds_masked(value):
        raise ShapeError(f"Some values of {what} are masked. Choose them, with .filled(value).")
    try:
        array = np.asarray(value)
        # A table with columns of several types arrives as objects. So does text, which we refuse.
        if array.dtype.kind == "O" and not any(isinstance(x, str | None) for x in array.flat):
            array = array.astype(float)
    except (TypeError, ValueError, OverflowError) as error:
        raise ShapeError(f"Expected an array of numbers for {what}: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ShapeError(f"Expected real numbers for {what}, got an array of {array.dtype}.")
    return array


def is_usable(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned


def cast(array: Array, dtype: str, what: str) -> Array:
    """A contiguous, aligned array of `dtype`. Ids that the cast would change are refused."""
    if array.size > _SURELY_FITS and not (array.dtype == dtype and is_usable(array)):
        require_memory(array.size * ITEM_BYTES[dtype])
    if array.dtype == dtype or dtype.startswith("float") or np.can_cast(array.dtype, dtype):
        result = np.asarray(array, dtype, order="C")
        return result if result.flags.aligned else result.copy()
    if array.dtype == np.int64 and array.size < _FEW:  # A fast path for a batch of ids.
        result = array.astype(dtype, "C")
        if result.astype(np.int64).tobytes() == array.tobytes():
            return result
    with np.errstate(invalid="ignore"):
        result = np.asarray(array, dtype, order="C")
    changed = result != array
    if changed.any():
        place = tuple(np.argwhere(changed)[0])
        cause = f"The value {array[place]} of {what} is not a whole number that fits {dtype}"
        raise SampleError(cause, int(place[0]) if place else None)
    return result
