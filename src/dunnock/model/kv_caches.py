"""A stream's KV caches. They are arguments of its code, so a new length compiles nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock.data.fields import OneSequence
from dunnock.graph.node import Node
from dunnock.graph.types import Array, require

_FIRST_ROWS = 64


class KVCaches:
    """The keys and values of all the steps so far. A buffer doubles when it is full."""

    def __init__(self, leaves: Sequence[Node], arrays: Sequence[Any] | None = None) -> None:
        self._buffers = [np.empty((0, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        self.arrays = list(self._buffers)  # The part of each that is filled.
        if arrays is not None:
            fields = (OneSequence("a cache of the state", leaf.type) for leaf in leaves)
            self.append([field.steps(x) for field, x in zip(fields, arrays, strict=True)])
            lengths = {(leaf.rows, len(x)) for leaf, x in zip(leaves, self.arrays, strict=True)}
            require(len(lengths) == len(dict(lengths)), "The state's caches differ in length.")

    def append(self, rows: Sequence[Array]) -> None:
        filled = []
        for number, (old, new) in enumerate(zip(self.arrays, rows, strict=True)):
            buffer, stop = self._buffers[number], len(old) + len(new)
            if stop > len(buffer):
                buffer = np.empty((max(2 * stop, _FIRST_ROWS), *old.shape[1:]), old.dtype)
                buffer[: len(old)] = old
                self._buffers[number] = buffer
            buffer[len(old) : stop] = new
            filled.append(buffer[:stop])
        self.arrays = filled
