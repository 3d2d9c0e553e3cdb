"""Random keys for calls outside training. Training steps take theirs from the update count."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.graph import tree
from dunnock.graph.node import ancestors
from dunnock.ops import random
from dunnock.ops.control import has_draws
from dunnock.ops.tensor import Operand, Tensor
from dunnock.runtime.variables import Allocate, Variables
from dunnock.runtime.variant import Traced
from dunnock.system.locks import new_lock


class Draws:
    """A count of the calls that have drawn, and a random key for each of them."""

    def __init__(self, key: Tensor, allocate: Allocate) -> None:
        self._key, self._variables = key, Variables(new_lock(), allocate)
        self._calls = self._variables.add("calls", 0, "int32")

    @classmethod
    def from_seed(cls, seed: int | None, allocate: Allocate) -> Draws:
        key = random.key_from(random.random_seed(seed))
        return cls(Variables(new_lock()).add("key", key, "int32"), allocate)

    def traced(self, results: Any) -> Traced:
        """Count the call only if it draws, since calls that write a variable can't overlap."""
        if not has_draws(ancestors(y.node for y in tree.leaves(results))):
            return Traced(results)
        return Traced(results, [(self._calls, self._calls + 1)], self.key(self._calls))

    def key(self, call: Operand) -> Tensor:
        return random.mix(self._key, call)

    @property
    def latest_key(self) -> Tensor:
        return self.key(self._calls - 1)

    @property
    def calls(self) -> int:
        return int(self._variables.get()["calls"])

    @calls.setter
    def calls(self, count: int) -> None:
        self._variables.set({"calls": np.int64(count).astype("int32")})

    def take(self) -> int:
        """Advance the counter from Python, for a call made in several parts. Gives its number."""
        with self._variables.lock:
            self.calls = (number := self.calls) + 1
        return number
