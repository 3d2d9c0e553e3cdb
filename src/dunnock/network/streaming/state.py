"""What a stream carries from one block to the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.node import Node
from dunnock.graph.types import Array, Type
from dunnock.network.streaming.rows import count_of, times_of
from dunnock.ops import arithmetic, leaves
from dunnock.ops.indexing import Take, gathered
from dunnock.ops.tensor import Tensor
from dunnock.ops.updates import rows_update


@dataclass(frozen=True)
class Carried:
    """One of the arrays that callers get and set. If it has a `cursor`, it is a ring buffer.

    A cursor counts the rows written. It stays below twice the ring's size, and at or above the
    size once the ring is full, so a reset needs to clear no rows.
    """

    leaf: Node
    cursor: Node | None = None

    def shown(self, arrays: dict[Node, Array]) -> Array:
        """The array, given those of the leaves. A ring's rows are oldest first."""
        array = arrays[self.leaf]
        if self.cursor is None:
            return array
        ids = _wrapped(arrays[self.cursor] + np.arange(-len(array), 0), len(array), np.where)
        return gathered(array, ids)

    def stored(self, array: Any) -> dict[Node, Any]:
        """The values of the leaves for which `shown` gives `array`."""
        return {self.leaf: array} | ({self.cursor: self.leaf.shape[0]} if self.cursor else {})


class State:
    """Placeholders for the state, and their next values. None is read until `started` is set."""

    def __init__(self) -> None:
        self.started = leaves.placeholder(Type("bool", ()))
        self.updates: dict[Node, Node] = {}
        self.carried: list[Carried] = []

    def new(self, initial: Tensor) -> tuple[Tensor, Tensor]:
        """A leaf, and its value before this block."""
        leaf = leaves.placeholder(initial.type)
        return leaf, arithmetic.where(self.started, leaf, initial)

    def carry(self, leaf: Tensor, value: Tensor, *, shown: bool = True) -> Tensor:
        self.updates[leaf.node] = value.node
        if shown:
            self.carried.append(Carried(leaf.node))
        return value


class Ring:
    """The last `size` steps of `x` before this block. A block writes only its own steps."""

    def __init__(self, state: State, x: Tensor, size: int) -> None:
        self._rows, self._size = leaves.placeholder(x.type.with_shape((size, *x.shape[1:]))), size
        leaf, self._cursor = state.new(leaves.as_tensor(0))
        state.carried.append(Carried(self._rows.node, leaf.node))
        count = count_of(x.shape[0])
        moved = _wrapped(self._cursor + (arithmetic.minimum(count, size) - size), size) + size
        state.carry(leaf, moved, shown=False)
        ages = count - times_of(x.shape[0])
        ids = arithmetic.where(ages <= size, _wrapped(moved - ages, size), -1)
        state.carry(*rows_update(self._rows, ids, x), shown=False)

    def latest(self, count: Tensor) -> tuple[Tensor, Tensor]:
        """The whole buffer, and the row in it of the first of the last `count` steps."""
        return self._rows, (self._cursor - count) % self._size

    def at(self, times: Tensor) -> Tensor:
        """The steps at times from `-size` to -1; zeros before the sequence began."""
        return Take(0)(self._rows, _wrapped(self._cursor + times, self._size))


def _wrapped(ids: Any, size: int, where: Callable[..., Any] = arithmetic.where) -> Any:
    """Negative ids stay so, and read zeros."""
    return where(ids >= size, ids - size, ids)
