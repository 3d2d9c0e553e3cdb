"""One trace of tensor code: what it depends on, what it gives, and its executable."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dunnock.compiler.low_precision.integers import integer_form
from dunnock.data.fields import Data, Field, OneSequence, require_lengths
from dunnock.data.ragged import EndToEnd, Ragged
from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.lazy import cached_property
from dunnock.graph.node import Graph
from dunnock.graph.types import Array, Samples, Steps
from dunnock.graph.verify import batch_rows, fixed_samples
from dunnock.ops import control, leaves
from dunnock.ops.custom_gradient import without_custom_gradients
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import Trace
from dunnock.runtime.executable import Executable, QueuedCall


@dataclass(frozen=True)
class Signature:
    """What a trace depends on: the types of the arguments, and how they are arranged."""

    fields: tuple[Field, ...]
    arrangement: Hashable = None

    def read(self, values: Sequence[Any]) -> list[Data]:
        return [field.read(value) for field, value in zip(self.fields, values, strict=True)]

    def samples(self, data: Sequence[Data], start: int, stop: int) -> list[Data]:
        """Some samples of the data, with the arguments that have no rows left whole."""
        return [x[start:stop] if f.type.rows else x for f, x in zip(self.fields, data, strict=True)]


@dataclass(frozen=True)
class Traced:
    """What tensor code gives back. The random key defaults to zero."""

    results: Any
    updates: Sequence[tuple[Tensor, Tensor]] = ()
    key: Tensor | None = None
    training: bool = False


@dataclass(eq=False)
class Variant:
    """One trace of a function. It is compiled when it first runs."""

    signature: Signature
    trace: Trace[Traced]
    lower: Callable[[Graph], Graph]
    compile: Callable[[Graph], Executable]
    # Sequence arguments that were traced with another's layout, so must have its lengths.
    paired: list[tuple[Field, Steps]] = field(init=False)
    has_run: bool = False

    def __post_init__(self) -> None:
        self.paired = [
            (declared, x.rows)
            for declared, x in zip(self.signature.fields, self.trace.inputs, strict=True)
            if isinstance(x.rows, Steps) and x.rows != declared.type.rows
        ]

    @cached_property
    def graph(self) -> Graph:
        traced = self.trace.returned
        graph = Graph(
            tuple(x.node for x in self.trace.inputs),
            tuple(y.node for y in tree.leaves(traced.results)),
            tuple((leaf.node, value.node) for leaf, value in traced.updates),
        )
        key = leaves.as_tensor(0) if traced.key is None else traced.key
        graph = control.bind(graph, training=traced.training, key=key)
        return self.lower(integer_form(without_custom_gradients(graph)))

    @cached_property
    def layouts(self) -> list[Steps]:
        """The layouts of the results that come back as a `Ragged`."""
        if any(isinstance(each, OneSequence) for each in self.signature.fields):
            return []
        return [y.rows for y in self.graph.outputs if isinstance(y.rows, Steps)]

    @cached_property
    def executable(self) -> Executable:
        """Its outputs are the results' values, and then the lengths in each of `layouts`."""
        graph = self.graph
        lengths = [leaves.Lengths(layout)().astype("int64").node for layout in self.layouts]
        extended = Graph(graph.inputs, (*graph.outputs, *lengths), graph.updates)
        return self.compile(extended if lengths else graph)

    @property
    def gives_one_array(self) -> bool:
        return type(self.trace.returned.results) is Tensor and not self.layouts

    @cached_property
    def pack(self) -> Callable[..., Any]:
        """From the executable's outputs to the results, nested as the traced code gave them.

        It runs at every call, so it is built once from closures: `tree.refill` is slower.
        """
        values, lengths = itertools.count(), itertools.count(len(self.graph.outputs))

        def packer(results: Any) -> Callable[[Sequence[Array]], Any]:
            if isinstance(results, Tensor):
                number = next(values)
                if results.rows not in self.layouts:
                    return operator.itemgetter(number)
                pair = operator.itemgetter(number, next(lengths))
                return lambda outputs: Ragged(EndToEnd(*pair(outputs)))
            if results is None:
                return lambda _: None
            if isinstance(results, dict):
                named = [(key, packer(item)) for key, item in results.items()]
                return lambda outputs: {key: part(outputs) for key, part in named}
            if not isinstance(results, tuple | list):  # A dataclass.
                fields = [*map(packer, tree.leaves(results))]
                return lambda outputs: tree.refill(results, [part(outputs) for part in fields])
            parts, make = [*map(packer, results)], getattr(results, "_make", type(results))
            return lambda outputs: make([part(outputs) for part in parts])

        whole = packer(self.trace.returned.results)
        return lambda *outputs: whole(outputs)

    @cached_property
    def fixed_samples(self) -> int | None:
        """The number of samples, if the trace is for one batch size alone."""
        if isinstance(self.trace.assumed.samples, int):
            return self.trace.assumed.samples
        return fixed_samples(self.graph)

    @cached_property
    def row_types(self) -> set[Samples | Steps]:
        return set(batch_rows(self.graph.nodes))

    def run(self, batch: Batch, arrays: Sequence[Array]) -> Any:
        return self.pack(*self.executable(self._checked(batch), *arrays))

    def start(self, batch: Batch, arrays: Sequence[Array], behind: QueuedCall | None) -> QueuedCall:
        return self.executable.start(self._checked(batch), arrays, behind)

    def _checked(self, batch: Batch) -> Batch:
        self.require_paired_lengths(batch)
        return batch if self.trace.assumed.samples is None else batch.on_its_own()

    def suits(self, batch: Batch) -> bool:
        """Whether the batch's lengths are as this trace assumes."""
        for declared, layout in self.paired:
            assert isinstance(declared.type.rows, Steps)
            if batch.lengths(declared.type.rows).tobytes() != batch.lengths(layout).tobytes():
                return False
        return not self.trace.assumed.has_capacities or self.trace.assumed.fits(batch)

    def require_paired_lengths(self, batch: Batch) -> None:
        for declared, layout in self.paired:
            require_lengths(declared, layout, batch)
