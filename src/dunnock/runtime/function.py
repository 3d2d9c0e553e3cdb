"""Tensor code as a function of data: traced and compiled once for each kind of argument."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from dunnock.data.fields import Data, batch_of, concatenated, count_samples, feed
from dunnock.data.ragged import Ragged
from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.types import Array
from dunnock.ops.tracing import trace
from dunnock.runtime.backends import backend_named
from dunnock.runtime.native.executable import explain
from dunnock.runtime.native.pool import pool
from dunnock.runtime.native.profile import Profile, profile
from dunnock.runtime.shortcuts import AfterCasts, AsTheyAre, shortcut_for, taken_apart
from dunnock.runtime.variant import Signature, Traced, Variant

# A large data set is worked through in parts that hold about this many values at once.
_CHUNK_ELEMENTS = 2**23
_REMEMBERED_SHAPES = 64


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
        self._shortcuts: dict[Hashable, AsTheyAre | AfterCasts | None] = {}
        self.quickly: Callable[..., Any] = self

    def __call__(self, *arguments: Any) -> Any:
        given = taken_apart(arguments)
        shortcut = self._shortcuts.get(given.key)
        if type(shortcut) is AfterCasts:
            return self.quickly(*shortcut(arguments))
        if type(shortcut) is AsTheyAre:
            variant, batch = shortcut.variant, shortcut.batch
            if not given.lengths:
                if not given.named and shortcut.can_repeat:
                    if shortcut.repeater is None:
                        shortcut.repeater = variant.executable.repeater(batch, arguments, self)
                    self.quickly = shortcut.repeater
                return variant.arranged(batch, variant.executable(batch, *given.arrays))
            batch = Batch(batch.samples, dict(zip(batch.sources, given.lengths, strict=True)))
            if variant.trace.fits(batch):
                return variant.run(batch, given.arrays)

        variant, batch, fed = self._prepared(arguments)
        result = variant.run(batch, fed)
        if len(self._shortcuts) >= _REMEMBERED_SHAPES:
            self._shortcuts.clear()
        self._shortcuts[given.key] = shortcut_for(given, fed, variant, batch)
        return result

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
        """The results for independent samples, in little more memory than the results take."""
        signature, data = self._read(arguments)
        batch = batch_of(signature.fields, data)
        if self._part_size(signature, data, 0) >= batch.samples:
            batch, arrays = feed(signature.fields, data)
            return self.variant(signature, batch).run(batch, arrays)
        parts = self._parts(signature, data, None)
        variant = self.variant(signature)
        types = [y.type for y in variant.graph.outputs]
        return variant.arranged(batch, concatenated(map(tree.leaves, parts), types, batch))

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
