"""Tensor code as a function of data: traced and compiled once for each kind of argument."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.lazy import cached_property
from dunnock.graph.node import Graph
from dunnock.graph.types import Array, Samples, Steps
from dunnock.ops import control, leaves
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import Trace, trace
from dunnock.runtime.arrays import cast
from dunnock.runtime.backends import backend_named
from dunnock.runtime.executable import Executable
from dunnock.runtime.feed import (
    Data,
    Field,
    batch_of,
    count_samples,
    feed,
    gathered,
    require_lengths,
    returned,
)
from dunnock.runtime.native import explain
from dunnock.runtime.pool import pool
from dunnock.runtime.profile import Profile, profile
from dunnock.runtime.ragged import Ragged

# A large data set is worked through in parts that hold about this many values at once.
_CHUNK_ELEMENTS = 2**23
_REMEMBERED_SHAPES = 64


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


class Function:
    """`describe(*arguments)` gives a signature and a value for each of its fields, and
    `body(arrangement, *tensors)` is the code to trace for that signature.

    `quickly` does what a call does, at the least cost if the arguments are like the last call's.
    """

    def __init__(
        self,
        describe: Callable[..., tuple[Signature, Sequence[Any]]],
        body: Callable[..., Traced],
        float_type: Callable[[Signature], str] | str,
        backend: str,
    ) -> None:
        self.describe, self._body = describe, body
        self._float_type, self._backend = float_type, backend_named(backend)
        self._elements_at_once = 0  # Of the first input in one part, once that is known.
        self._variants: dict[Signature, list[Variant]] = {}
        self._shortcuts: dict[Hashable, tuple[Variant, Batch]] = {}
        self._casts: dict[Hashable, list[str]] = {}
        self._repeaters: dict[Hashable, Callable[..., Any]] = {}
        self.quickly: Callable[..., Any] = self

    def __call__(self, *arguments: Any) -> Any:
        # Arguments like those of an earlier call, which needed no conversion, skip its checks.
        kinds: list[Hashable] = []
        arrays, lengths, named = [], [], False
        for x in arguments:
            if type(x) is np.ndarray:
                kinds.append((x.shape, x.dtype, x.flags.num))
                arrays.append(x)
            elif type(x) is Ragged:
                kinds.append((len(x), x.values.shape[1:], x.values.dtype, x.values.flags.num))
                arrays.append(x.values)
                lengths.append(x.lengths)
            elif type(x) is dict and all(type(each) is np.ndarray for each in x.values()):
                kinds.append(tuple([(k, v.shape, v.dtype, v.flags.num) for k, v in x.items()]))
                arrays += x.values()
                named = True
            else:
                kinds.append(x is None)
        key = tuple(kinds)
        if dtypes := self._casts.get(key):
            return self.quickly(*map(_converted, arguments, dtypes))
        if shortcut := self._shortcuts.get(key):
            variant, batch = shortcut
            if not lengths:
                if not named and type(variant.trace.returned.results) is Tensor:
                    self._expect_again(key, arguments)
                return variant.arranged(batch, variant.executable(batch, *arrays))
            batch = Batch(batch.samples, dict(zip(batch.sources, lengths, strict=True)))
            if variant.trace.fits(batch):
                return variant.run(batch, arrays)

        variant, batch, fed = self._prepared(arguments)
        result = variant.run(batch, fed)
        if len(self._shortcuts) + len(self._casts) >= _REMEMBERED_SHAPES:
            self._shortcuts, self._casts, self._repeaters = {}, {}, {}
        given = list(map(id, arrays))
        # One array under two names would hide that a dict isn't in the order of the fields.
        if False in key or len(fed) != len(arrays) or (named and len(set(given)) < len(given)):
            return result
        if list(map(id, fed)) == given:
            self._shortcuts[key] = variant, batch
        elif not named and not lengths and all(map(_always_converts, arrays, fed)):
            remaining = iter(fed)
            self._casts[key] = ["" if x is None else next(remaining).dtype.name for x in arguments]
        return result

    def _expect_again(self, key: Hashable, arguments: Sequence[Any]) -> None:
        repeater = self._repeaters.get(key)
        if repeater is None and (shortcut := self._shortcuts.get(key)):
            variant, batch = shortcut
            repeater = self._repeaters[key] = variant.executable.repeater(batch, arguments, self)
        self.quickly = repeater or self

    def variant(self, signature: Signature, batch: Batch | None = None) -> Variant:
        variants = self._variants.setdefault(signature, [])
        for variant in variants:
            if batch is None or variant.trace.fits(batch):
                return variant
        float_type = self._float_type
        traced = trace(
            lambda *tensors: self._body(signature.arrangement, *tensors),
            [field.type for field in signature.fields],
            float_type if isinstance(float_type, str) else float_type(signature),
            batch,
        )
        variants.append(variant := Variant(signature, traced, self._backend))
        return variant

    def explain(self, *arguments: Any, form: str) -> str:
        return explain(self._prepared(arguments)[0].graph, form)

    def profile(self, *arguments: Any, seconds: float) -> Profile:
        variant, batch, arrays = self._prepared(arguments)
        variant.require_paired_lengths(batch)
        return profile(variant.graph, batch, arrays, seconds)

    def _prepared(self, arguments: Sequence[Any]) -> tuple[Variant, Batch, list[Array]]:
        signature, values = self.describe(*arguments)
        batch, arrays = feed(signature.fields, values)
        variant = self.variant(signature, batch)
        if variant.fixed_samples is not None:
            batch = Batch(variant.fixed_samples, batch.sources)
        return variant, batch, arrays

    def takes_at_once(self, x: Any) -> bool:
        """Whether the input `x` is known to fit in one part. A quick "no" may be wrong."""
        values = x.values if type(x) is Ragged else x
        return type(values) is np.ndarray and values.size < self._elements_at_once

    def in_parts(self, *arguments: Any, samples: int | None = None) -> Iterator[Any]:
        """The results for successive parts of a data set: of `samples`, or of a bounded size."""
        return self._parts(*self._read(arguments), samples)

    def whole(self, *arguments: Any) -> Any:
        """The results for samples that stand alone, in little more memory than the results take."""
        signature, data = self._read(arguments)
        batch = batch_of(signature.fields, data)
        if self._part_size(signature, data, 0) >= batch.samples:
            batch, arrays = feed(signature.fields, data)
            return self.variant(signature, batch).run(batch, arrays)
        parts = self._parts(signature, data, None)
        variant = self.variant(signature)
        types = [y.type for y in variant.graph.outputs]
        return variant.arranged(batch, gathered(map(tree.leaves, parts), types, batch))

    def _read(self, arguments: Sequence[Any]) -> tuple[Signature, list[Data]]:
        signature, values = self.describe(*arguments)
        return signature, signature.read(values)

    def _parts(self, signature: Signature, data: list[Data], samples: int | None) -> Iterator[Any]:
        fields = signature.fields
        start, total = 0, count_samples(fields, data)
        while True:
            stop = start + (samples or self._part_size(signature, data, start))
            batch, arrays = feed(fields, signature.samples(data, start, stop), first=start)
            yield self.variant(signature, batch).run(batch, arrays)
            if (start := stop) >= total:
                return

    def _part_size(self, signature: Signature, data: Sequence[Data], start: int) -> int:
        fields = signature.fields
        if not self._variants.get(signature):
            self.variant(signature, feed(fields, signature.samples(data, 0, 1))[0])
        rows = max(1, _CHUNK_ELEMENTS // self.variant(signature).executable.elements_per_row)
        self._elements_at_once = rows * fields[0].type.row_size
        steps = [x.lengths[start : start + rows].cumsum() for x in data if isinstance(x, Ragged)]
        samples = min([rows, *(int(np.searchsorted(each, rows)) + 1 for each in steps)])
        return max(samples, pool.threads)  # A thread works on whole samples.


def _always_converts(given: Array, fed: Array) -> bool:
    """Whether any values of this kind would be fed after a plain cast, with nothing to check."""
    safe = fed.dtype.kind == "f" or np.can_cast(given.dtype, fed.dtype)
    return safe and given.dtype.kind in "biuf" and given.shape == fed.shape


def _converted(x: Array | None, dtype: str) -> Array | None:
    return x if x is None else cast(x, dtype, "an argument")
