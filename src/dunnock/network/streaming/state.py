"""The steps of a stream's block, and the state that it carries to the next.

A block's rows are one sequence or, in the graph of a single step, a fixed extent of 1.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.node import Node
from dunnock.graph.types import NUMBERS, Array, Samples, Steps, Type
from dunnock.ops import arithmetic, leaves, sequences, shapes
from dunnock.ops.indexing import Take, gathered
from dunnock.ops.tensor import Tensor
from dunnock.ops.updates import rows_update


def count_of(rows: Steps | int) -> Tensor:
    return leaves.as_tensor(rows).astype("int32")


def times_of(rows: Steps | int) -> Tensor:
    """Each step's position in the block."""
    return leaves.Times(rows)() if isinstance(rows, Steps) else leaves.iota(rows)


def steps_at(x: Tensor, times: Tensor, earlier: Tensor) -> Tensor:
    """A block's steps at `times`, and `earlier` where those are negative."""
    if not x.rows:
        steps = x[0]
    elif times.rows:
        steps = sequences.take_steps(x, times)
    else:
        steps = only_row(sequences.take_steps(x, for_the_block(times)))
    is_new = (times >= 0).reshape(*times.shape, *(1,) * (x.ndim - 1))
    return arithmetic.where(is_new, steps, earlier)


def last_of(x: Tensor, otherwise: Tensor) -> Tensor:
    """A block's last step, if it has one."""
    return steps_at(x, count_of(x.shape[0]) - 1, otherwise) if x.rows else x[0]


def for_the_block(x: Tensor) -> Tensor:
    """A fixed value, as the row of the block's one sample."""
    return shapes.broadcast_to(x, (Samples(), *x.shape))


def only_row(x: Tensor) -> Tensor:
    return (x if x.dtype in NUMBERS else x.astype("int32")).sum(0).astype(x.dtype)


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
    """Placeholders for the state, and their next values. Until `started`, initial values apply."""

    def __init__(self) -> None:
        self.started = leaves.placeholder(Type("bool", ()))
        self.updates: dict[Node, Node] = {}
        self.carried: list[Carried] = []

    def new(self, initial: Tensor) -> tuple[Tensor, Tensor]:
        """A leaf, and its value before this block."""
        leaf = leaves.placeholder(initial.type)
        return leaf, arithmetic.where(self.started, leaf, initial)

    def carry(self, leaf: Tensor, value: Tensor, *, shown: bool = True) -> Tensor:
        """Set a leaf's value after this block. If it is `shown`, `Stream.get_state` gives it."""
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
    """`ids % size` for ids below `2 * size`, except that negative ones stay so, and read zeros."""
    return where(ids >= size, ids - size, ids)
