"""Functions of integers' bits, composed from arithmetic. On booleans they are the logical ones."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dunnock.graph.types import INTEGERS, ITEM_BYTES, require
from dunnock.ops import arithmetic, indexing, leaves
from dunnock.ops.tensor import Operand, Tensor


def _whole(*operands: Operand) -> list[Tensor]:
    tensors = arithmetic.promote(*operands)
    require(
        not tensors[0].is_float,
        f"`&`, `|`, `^`, `~` and shifts take booleans or integers, not {tensors[0].dtype}. "
        "Compare first.",
    )
    # A plain number takes the type of the tensor that it meets, if it fits.
    typed = [each.dtype for each in operands if isinstance(each, Tensor)]
    small = all(
        isinstance(each, Tensor) or (type(each) is int and 0 <= each < 256) for each in operands
    )
    if small and set(typed) == {"uint8"}:
        return [each.astype("uint8") for each in tensors]
    return tensors


def _powers(dtype: str) -> Tensor:
    """The value of each bit. The highest of a signed integer is negative."""
    return leaves.constant(
        np.ones((), dtype) << np.arange(8 * ITEM_BYTES[dtype], dtype=dtype), dtype
    )


def _bit_by_bit(logical: Callable[[Tensor, Tensor], Tensor], a: Operand, b: Operand) -> Tensor:
    a, b = _whole(a, b)
    if a.dtype == "bool":
        return logical(a, b)
    powers = _powers(a.dtype)
    places = leaves.iota(len(powers))
    bits = (bitwise_right_shift(x[..., None], places) % 2 == 1 for x in (a, b))
    return arithmetic.where(logical(*bits), powers, 0).sum(-1).astype(a.dtype)


def logical_xor(a: Operand, b: Operand) -> Tensor:
    """As `np.logical_xor`."""
    return leaves.asarray(a, "bool") != leaves.asarray(b, "bool")


def bitwise_and(a: Operand, b: Operand) -> Tensor:
    """As `np.bitwise_and`."""
    return _bit_by_bit(arithmetic.logical_and, a, b)


def bitwise_or(a: Operand, b: Operand) -> Tensor:
    """As `np.bitwise_or`."""
    return _bit_by_bit(arithmetic.logical_or, a, b)


def bitwise_xor(a: Operand, b: Operand) -> Tensor:
    """As `np.bitwise_xor`."""
    return _bit_by_bit(logical_xor, a, b)


def bitwise_invert(x: Operand) -> Tensor:
    """As `np.invert`."""
    [x] = _whole(x)
    return arithmetic.logical_not(x) if x.dtype == "bool" else (-1 - x).astype(x.dtype)


def bitwise_left_shift(x: Operand, places: Operand) -> Tensor:
    """As `np.left_shift`."""
    x, places = _whole(x, places)
    dtype = "int32" if x.dtype == "bool" else x.dtype
    [ids] = arithmetic.promote(places, accepts=INTEGERS)
    return arithmetic.apply("multiply", x, indexing.Take(0)(_powers(dtype), ids)).astype(dtype)


def bitwise_right_shift(x: Operand, places: Operand) -> Tensor:
    """As `np.right_shift`."""
    x, places = _whole(x, places)
    dtype = "int32" if x.dtype == "bool" else x.dtype
    divisor = bitwise_left_shift(leaves.ones((), dtype), places)
    return arithmetic.where(
        divisor > 0, arithmetic.apply("floor_divide", x, divisor), arithmetic.where(x < 0, -1, 0)
    ).astype(dtype)


invert, left_shift, right_shift = bitwise_invert, bitwise_left_shift, bitwise_right_shift
