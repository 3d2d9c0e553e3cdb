"""The interface between the scheduler and a routine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from dunnock.compiler.cuda.builder import REDUCTION_BYTES, GpuBuilder
from dunnock.compiler.cuda.indices import Space, Span
from dunnock.compiler.kernels import Kernel
from dunnock.compiler.llvm.builder import Index, Value

K = TypeVar("K", bound=Kernel, covariant=True)


@dataclass(frozen=True)
class Routine(Generic[K]):
    """A kernel's work, in pieces that one block does alone: one tile, over a span of `cut`.

    Each piece may have its own block, or one block may take them all in turn, as in a time loop.
    The accesses in `aligned` begin at a multiple of `VECTOR` elements.
    """

    shared_bytes: ClassVar[int] = REDUCTION_BYTES  # The most that it uses.
    kernel: K
    aligned: frozenset[int]

    @property
    def cut(self) -> Space:
        """The index space that is divided into shards."""
        return Space()

    def tiles(self, rows: Any) -> Any:
        """Tiles per shard. It never falls as `rows` rises, so a grid also serves fewer rows."""
        return 1

    def spaces(self) -> list[Space]:
        """All its flattened index spaces."""
        return []

    def round_trips(self, rows: int) -> float:
        """About how many serial round trips to memory it takes, if one block does it all."""
        return math.inf

    def in_spans(self, indices: int) -> Self:
        """This routine, tuned for spans of `indices`. Every span must be a multiple of that."""
        return self

    def emit(
        self, code: GpuBuilder, addresses: Sequence[Value], rows: Index, tile: Index, span: Span
    ) -> None:
        raise NotImplementedError
