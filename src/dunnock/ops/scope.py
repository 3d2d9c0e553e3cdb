"""What the operations know about the function being traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from dunnock.graph.batch import Batch
from dunnock.graph.node import Node
from dunnock.graph.types import BatchSize, Rows, Samples, ShapeError, Steps


@dataclass
class Scope:
    float_type: str = "float32"
    # The batch that prompted the trace, if one did, and what was assumed about its sizes.
    batch: Batch | None = None
    capacities: dict[Steps, int] = field(default_factory=dict)
    row_capacities: dict[Rows, int] = field(default_factory=dict)
    samples: int | BatchSize | None = None
    random_sites: int = 0
    key: Node | None = None  # Inside a loop or `vmap`: the random key of one pass or member.
    member: Node | None = None  # Inside `nn.Ensemble`: the number of one member.
    frozen: bool = False  # Inside `nn.Frozen`: in evaluation mode, with no weight trained.
    stepping: Steps | None = None  # Inside a scan's step: the layout that it runs along.
    # For each scan: the nodes that were traced in its step, and their sequences outside it.
    closed_loops: list[dict[Node, Node]] = field(default_factory=list)

    def capacity(self, layout: Steps) -> int:
        """A fixed width that holds any of these sequences. Longer ones cause a new trace."""
        if self.batch is None:
            raise ShapeError(
                "dn.padded needs width= inside a model. Only a loss or dn.jit knows the longest "
                "sequence."
            )
        return self.capacities.setdefault(layout, capacity_for(self.batch, layout))

    def row_capacity(self, rows: Rows) -> int:
        """A fixed number that holds all of these rows. Many more or fewer cause a new trace."""
        assert self.batch
        return self.row_capacities.setdefault(rows, row_capacity_for(self.batch, rows))

    def fits(self, batch: Batch) -> bool:
        """Whether tracing for `batch` would assume the same of its sizes."""
        return (
            self.samples in (None, batch.whole.samples)
            and all(capacity_for(batch, layout) == n for layout, n in self.capacities.items())
            and all(row_capacity_for(batch, rows) == n for rows, n in self.row_capacities.items())
        )

    @property
    def has_capacities(self) -> bool:
        return bool(self.capacities or self.row_capacities)

    def batch_size(self, rows: Samples) -> Any:
        """The number of samples, as the extent of any axis. Another number causes a new trace."""
        if rows.count is None and self.samples is None:
            self.samples = self.batch.whole.samples if self.batch else BatchSize()
        return self.samples if rows.count is None else rows.count


def capacity_for(batch: Batch, layout: Steps) -> int:
    """The first power of two above the longest length, so that few widths are ever compiled."""
    return max(16, 1 << int(batch.whole.lengths(layout).max(initial=0)).bit_length())


def row_capacity_for(batch: Batch, rows: Rows) -> int:
    return max(256, 1 << (batch.whole.size(rows) - 1).bit_length())


_active: ContextVar[Scope | None] = ContextVar("scope", default=None)


def is_tracing() -> bool:
    return _active.get() is not None


def current() -> Scope:
    return _active.get() or Scope()


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[Scope]:
    token = _active.set(scope)
    try:
        yield scope
    finally:
        _active.reset(token)


@contextlib.contextmanager
def overriding(**fields: Any) -> Iterator[None]:
    """Give some fields of the current scope other values, within this block."""
    active = vars(current())
    before = {name: active[name] for name in fields}
    active.update(fields)
    try:
        yield
    finally:
        active.update(before)
