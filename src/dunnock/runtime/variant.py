"""One trace of tensor code: what it depends on, what it gives, and its executable."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dunnock.data.fields import Data, Field, require_lengths, returned
from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.lazy import cached_property
from dunnock.graph.node import Graph
from dunnock.graph.types import Array, Samples, Steps
from dunnock.ops import control, leaves
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import Trace
from dunnock.runtime.executable import Executable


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


@dataclass
class Variant:
    """One trace of a function. It is compiled when it first runs."""

    signature: Signature
    trace: Trace[Traced]
    backend: type[Executable]
    paired: list[tuple[Field, Steps]] = field(init=False)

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
        return control.bind(graph, training=traced.training, key=key)

    @cached_property
    def executable(self) -> Executable:
        return self.backend(self.graph)

    @cached_property
    def fixed_samples(self) -> int | None:
        """The number of samples, if the trace is for one batch size alone."""
        return next((n.rows.count for n in self.graph.nodes if isinstance(n.rows, Samples)), None)

    @cached_property
    def gives_flat_dict(self) -> bool:
        results = self.trace.returned.results
        return type(results) is dict and all(isinstance(y, Tensor) for y in results.values())

    @cached_property
    def gives_sequences(self) -> bool:
        return any(isinstance(y.rows, Steps) for y in self.graph.outputs)

    def run(self, batch: Batch, arrays: Sequence[Array]) -> Any:
        self.require_paired_lengths(batch)
        return self.arranged(batch, self.executable(batch, *arrays))

    def require_paired_lengths(self, batch: Batch) -> None:
        for declared, layout in self.paired:
            require_lengths(declared, layout, batch)

    def arranged(self, batch: Batch, outputs: Sequence[Data]) -> Any:
        results = self.trace.returned.results
        if self.gives_sequences:
            types = (y.type for y in self.graph.outputs)
            outputs = [
                returned(np.asarray(y), t, batch) for y, t in zip(outputs, types, strict=True)
            ]
        if type(results) is Tensor:
            return outputs[0]
        if self.gives_flat_dict:
            return dict(zip(results, outputs, strict=False))
        return tree.refill(results, outputs)
