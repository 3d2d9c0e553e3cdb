"""Arrays as generated code needs them: in order, aligned, and of the type it was compiled for."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dunnock.compiler.target import CACHE_LINE
from dunnock.graph.types import ITEM_BYTES, Array, ShapeError
from dunnock.ops.control import SampleError


def aligned_zeros(shape: tuple[int, ...], dtype: str) -> Array:
    size = math.prod(shape) * ITEM_BYTES[dtype]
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
    try:
        array = np.asarray(value)
        # A table with columns of several types arrives as objects. So does text, which we refuse.
        if array.dtype.kind == "O" and not any(isinstance(x, str | None) for x in array.flat):
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ShapeError(f"Expected an array of numbers for {what}: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ShapeError(f"Expected real numbers for {what}, got an array of {array.dtype}.")
    return array


def cast(array: Array, dtype: str, what: str) -> Array:
    """A contiguous, aligned array of `dtype`. Ids that the cast would change are refused."""
    if array.dtype == dtype or dtype.startswith("float") or np.can_cast(array.dtype, dtype):
        result = np.asarray(array, dtype, order="C")
        return result if result.flags.aligned else result.copy()
    with np.errstate(invalid="ignore"):
        result = np.asarray(array, dtype, order="C")
    changed = result != array
    if changed.any():
        place = tuple(np.argwhere(changed)[0])
        cause = f"The value {array[place]} of {what} is not a whole number that fits {dtype}"
        raise SampleError(cause, int(place[0]) if place else None)
    return result
