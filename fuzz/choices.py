"""A fuzzer's bytes, read as a series of decisions."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")

SMALL = (-2, -1, 0, 1, 2, 3, 4, 5, 8, 17)
LARGE = (255, 4096, 2**16, 2**24, 2**30, 2**31 - 1, -(2**31))


class Choices:
    """Once the bytes run out, every decision is the first option."""

    def __init__(self, data: bytes) -> None:
        self._bytes = iter(data)

    def below(self, count: int) -> int:
        size = ((count - 1).bit_length() + 7) // 8
        return int.from_bytes(bytes(next(self._bytes, 0) for _ in range(size))) % count

    def one_of(self, options: Sequence[Item]) -> Item:
        return options[self.below(len(options))]

    def rarely(self, one_in: int) -> bool:
        return self.below(one_in) == one_in - 1

    def integer(self) -> int:
        return self.one_of(LARGE if self.rarely(4) else SMALL)

    def damaged(self, contents: bytes) -> bytes:
        """`contents` with a few bytes overwritten, inserted or removed, or cut short."""
        start = self.below(len(contents))
        new = bytes(self.below(256) for _ in range(self.below(5)))
        removed = self.one_of([len(new), len(new), 0, 4, len(contents)])
        return contents[:start] + new + contents[start + removed :]
