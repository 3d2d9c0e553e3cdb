"""What the scheduler knows of any routine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from dunnock.compiler.cuda.block import REDUCTION_BYTES, Block
from dunnock.compiler.cuda.indices import Space, Span
from dunnock.compiler.kernels import Kernel
from dunnock.compiler.llvm.builder import Index, Value

K = TypeVar("K", bound=Kernel, covariant=True)


@dataclass(frozen=True)
class Routine(Generic[K]):
    """A kernel's work, in pieces that one block does alone: a tile, over a span of `cut`.

    Blocks may take a piece each, or one block may take them all in turn, as in a time loop.
    The accesses in `aligned` begin at a multiple of `VECTOR` elements.
    """

    shared_bytes: ClassVar[int] = REDUCTION_BYTES  # The most that it uses.
    kernel: K
    aligned: frozenset[int]

    @property
    def cut(self) -> Space:
        return Space()

    def tiles(self, rows: Any) -> Any:
        """It never falls as the rows rise, so a grid for many rows serves fewer."""
        return 1

    def spaces(self) -> list[Space]:
        """Each that it walks with one index."""
        return []

    def rounds(self, rows: int) -> float:
        """If one block does it all: about how many times in a row it waits for memory."""
        return math.inf

    def in_spans(self, indices: int) -> Self:
        """The routine for spans that are multiples of `indices`, and most often just that long."""
        return self

    def emit(
        self, code: Block, addresses: Sequence[Value], rows: Index, tile: Index, span: Span
    ) -> None:
        raise NotImplementedError
