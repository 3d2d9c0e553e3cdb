"""A graph made callable: what every back end does, and the NumPy one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.devices import Namespace, assign
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import Array
from dunnock.graph.verify import verify
from dunnock.ops.control import Check
from dunnock.ops.leaves import Variable
from dunnock.ops.primitive import View
from dunnock.runtime.variables import locks_of
from dunnock.system.interrupts import uninterrupted
from dunnock.system.locks import all_of


class Executable:
    """Calls take arrays of exactly the inputs' types, contiguous and aligned.

    A call holds the locks of the variables that it uses, and either makes every update or none.
    `elements_per_row` is about how many values it holds at once for each row of the batch.
    """

    @staticmethod
    def namespace() -> Namespace:
        """The array library in which this back end's weights are kept."""
        return np

    def __init__(self, graph: Graph) -> None:
        verify(graph)
        self.graph = graph
        self.elements_per_row = row_elements(graph.nodes)
        self._lock = all_of(locks_of(graph))

    def __call__(self, batch: Batch, *arguments: Array) -> list[Array]:
        raise NotImplementedError

    def repeater(
        self, batch: Batch, arguments: Sequence[Array | None], otherwise: Callable[..., Any]
    ) -> Callable[..., Any]:
        """The quickest way to the graph's one output, for arguments like these of a call just made.

        `None` among them stands for nothing. Any other call goes to `otherwise`.
        """
        return otherwise

    @contextlib.contextmanager
    def restoring_variables(self) -> Iterator[None]:
        """Undo the updates of the calls that are made in here. No other thread sees them."""
        with self._lock:
            saved = [leaf.op.evaluate(Batch(0)).copy() for leaf, _ in self.graph.updates]
            try:
                yield
            finally:
                self._commit(saved)

    def _commit(self, values: Sequence[Array]) -> None:
        copies = [value.copy() for value in values]  # One may be a view of another's variable.
        with uninterrupted() if copies else contextlib.nullcontext():
            for (leaf, _), value in zip(self.graph.updates, copies, strict=True):
                assert isinstance(leaf.op, Variable)
                assign(leaf.op.storage.array, value)

    def _explain(self, check: Check, batch: Batch, arguments: Sequence[Array]) -> NoReturn:
        """Raise for a failed check. The evaluator finds the value and the sample to name."""
        if check.numeric:
            raise FloatingPointError(check.message)
        first = [node for node in self.graph.nodes if node.op == check]
        evaluate(Graph(self.graph.inputs, (*first, *self.graph.outputs)), batch, arguments)
        raise ValueError(check.message.replace(" {}", "") + ".")


class ArrayExecutable(Executable):
    """The graph just as it was traced, in NumPy: the reference for the other back ends."""

    def __call__(self, batch: Batch, *arguments: Array) -> list[Array]:
        with self._lock:
            values, count = evaluate(self.graph, batch, arguments), len(self.graph.outputs)
            outputs = [np.array(value, order="C") for value in values[:count]]
            self._commit(values[count:])
            return outputs


def row_elements(nodes: Sequence[Node]) -> int:
    return 1 + sum(n.type.row_size for n in nodes if n.rows and not isinstance(n.op, View))
