"""A graph made callable: what every back end does, and the NumPy one."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import NoReturn

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.lazy import cached_property
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import Array
from dunnock.graph.verify import verify
from dunnock.ops.control import Check
from dunnock.ops.leaves import Variable
from dunnock.ops.primitive import View
from dunnock.runtime.variables import locks_of, versions_of
from dunnock.system.interrupts import uninterrupted
from dunnock.system.locks import Access


class QueuedCall(abc.ABC):
    """An asynchronous call. It has its own copy of the `arguments`."""

    executable: Executable
    batch: Batch
    room: int  # How many such calls may be queued at once.

    @property
    @abc.abstractmethod
    def arguments(self) -> list[Array]: ...

    @abc.abstractmethod
    def cancel(self) -> None:
        """Skip it, and all that are behind it, unless it has begun."""

    @abc.abstractmethod
    def wait(self, *, is_over: bool = False) -> None:
        """Wait for its end. If a later call has ended, `is_over` skips the synchronisation."""

    @abc.abstractmethod
    def failure(self) -> Check | None:
        """The check that it failed."""


class Executable:
    """Calls take arrays of exactly the inputs' types, contiguous and aligned.

    A call either makes every update or none. Calls that only read variables run concurrently.
    """

    def __init__(self, graph: Graph) -> None:
        verify(graph)
        self.graph = graph
        self.access = Access(locks_of(leaf for leaf, _ in graph.updates), locks_of(graph.nodes))

    @cached_property
    def elements_per_row(self) -> int:
        """About how many values a call holds at once, for each row of the batch."""
        return row_elements(self.graph.nodes)

    def __call__(self, batch: Batch, *arguments: Array) -> list[Array]:
        return self.access.run(lambda: self._run(batch, arguments))

    def _run(self, batch: Batch, arguments: Sequence[Array]) -> list[Array]:
        raise NotImplementedError

    def start(
        self, batch: Batch, arguments: Sequence[Array], behind: QueuedCall | None
    ) -> QueuedCall:
        """Queue a call, which changes nothing if one that it is `behind` fails."""
        raise NotImplementedError

    @contextlib.contextmanager
    def restoring_variables(self) -> Iterator[None]:
        """Undo the updates of the calls that are made in here. No other thread sees them."""
        with self.access.exclusive:
            saved = [leaf.op.evaluate(Batch(0)).copy() for leaf, _ in self.graph.updates]
            try:
                yield
            finally:
                self._commit(saved)

    def _commit(self, values: Sequence[Array]) -> None:
        copies = [value.copy() for value in values]  # One may be a view of another's variable.
        with uninterrupted() if copies else contextlib.nullcontext():
            for version in versions_of(leaf for leaf, _ in self.graph.updates):
                version.array[...] += 1
            for (leaf, _), value in zip(self.graph.updates, copies, strict=True):
                assert isinstance(leaf.op, Variable)
                leaf.op.storage.array[...] = value

    def explain_failure(self, check: Check, batch: Batch, arguments: Sequence[Array]) -> NoReturn:
        """Raise for a failed check. The evaluator finds the value and the sample to name."""
        if check.numeric:
            raise FloatingPointError(check.message)
        first = [node for node in self.graph.nodes if node.op == check]
        evaluate(Graph(self.graph.inputs, (*first, *self.graph.outputs)), batch, arguments)
        raise ValueError(check.message.replace(" {}", "") + ".")


class ArrayExecutable(Executable):
    """The graph just as it was traced, in NumPy: the reference for the other back ends."""

    def _run(self, batch: Batch, arguments: Sequence[Array]) -> list[Array]:
        values, count = evaluate(self.graph, batch, arguments), len(self.graph.outputs)
        outputs = [np.array(value, order="C") for value in values[:count]]
        self._commit(values[count:])
        return outputs


def row_elements(nodes: Sequence[Node]) -> int:
    return 1 + sum(n.type.row_size for n in nodes if n.rows and not isinstance(n.op, View))
