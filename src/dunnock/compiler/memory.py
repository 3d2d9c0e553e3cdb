"""Buffers whose live ranges don't overlap share bytes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

Key = TypeVar("Key")
Life = tuple[int, int]  # The times of the first use and the last.


def place(lives: Mapping[Key, Life], size_of: Callable[[Key], int]) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, which is the first that fits, and the bytes that they all take."""
    offsets: dict[Key, int] = {}
    taken: list[tuple[int, int, int]] = []  # Start, end, last use.
    total = 0
    for key, (first, last) in sorted(lives.items(), key=lambda life: life[1][0]):
        taken = sorted(block for block in taken if block[2] >= first)
        offset, size = 0, size_of(key)
        for start, end, _ in taken:
            if start - offset >= size:
                break
            offset = end
        offsets[key] = offset
        taken.append((offset, offset + size, last))
        total = max(total, offset + size)
    return offsets, total
