"""New random draws at each call of a function that has no model to count its updates."""

from __future__ import annotations

from typing import Any

from dunnock.graph import tree
from dunnock.graph.node import ancestors
from dunnock.ops import random
from dunnock.ops.control import Key
from dunnock.runtime.variables import Allocate, Variables
from dunnock.runtime.variant import Traced
from dunnock.system.locks import new_lock


class Draws:
    def __init__(self, seed: int | None, allocate: Allocate) -> None:
        variables = Variables(new_lock(), allocate)
        self._key = variables.add("key", random.key_from(random.random_seed(seed)), "int32")
        self._calls = variables.add("calls", 0, "int32")

    def traced(self, results: Any) -> Traced:
        """Only code that draws counts its calls, since calls that write must take turns."""
        nodes = ancestors(y.node for y in tree.leaves(results))
        if not any(isinstance(node.op, Key) for node in nodes):
            return Traced(results)
        calls = self._calls
        return Traced(results, [(calls, calls + 1)], random.mix(self._key, calls))
