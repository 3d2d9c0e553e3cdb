"""Tensor code as a function of data: traced and compiled once for each kind of argument."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dunnock.data.fields import Data, batch_of, concatenated, count_samples, feed
from dunnock.data.ragged import Ragged
from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.types import Array
from dunnock.ops.tracing import trace
from dunnock.runtime.backend import Backend
from dunnock.runtime.backends import backend_named
from dunnock.runtime.executable import Executable
from dunnock.runtime.native.call_plan import plan_for, plan_key
from dunnock.runtime.native.entry import Packed, entry
from dunnock.runtime.native.pool import pool
from dunnock.runtime.profile import Profile
from dunnock.runtime.staged import require_kernels
from dunnock.runtime.variant import Signature, Traced, Variant
from dunnock.system.bounded_cache import BoundedCache

# A large data set is worked through in parts that hold about this many values at once.
_CHUNK_ELEMENTS = 2**23
_MOST_PLANS = 32


class _Arguments(NamedTuple):
    """A call's raw arguments, each field's raw value among them, and those values once checked."""

    arguments: Sequence[Any]
    signature: Signature
    values: Sequence[Any]
    data: list[Data]


class Fed(NamedTuple):
    """A call's arguments, as its executable takes them."""

    signature: Signature
    batch: Batch
    arrays: Sequence[Array]


class Function:
    """Tensor code that is traced and compiled on demand.

    `describe(*arguments)` gives a signature and a value for each of its fields, and
    `body(arrangement, *tensors)` is the code to trace for that signature.

    `call(*arguments)` runs it. The first calls of each kind go through Python, which leaves a call
    plan, so that later ones run natively. `attempt` runs only by a plan, or gives `None`.
    """

    _is_read_live = True  # See `fingerprints.py`.

    def __init__(
        self,
        describe: Callable[..., tuple[Signature, Sequence[Any]]],
        body: Callable[..., Traced],
        float_type: Callable[[Signature], str] | str,
        backend: str | Backend,
    ) -> None:
        self.describe, self._body = describe, body
        self._float_type = float_type
        self._backend = backend if isinstance(backend, Backend) else backend_named(backend)
        self._lower: Callable[[Graph], Graph] = self._backend.lower
        self._compile: Callable[[Graph], Executable] = self._backend.executable_for
        self._variants: BoundedCache[Signature, list[Variant]] = BoundedCache()
        self._plans: BoundedCache[Hashable, Packed] = BoundedCache(_MOST_PLANS)
        self.call: Callable[..., Any] = self._call_in_python
        self.attempt: Callable[..., Any] = _nothing

    def __call__(self, *arguments: Any) -> Any:
        return self.call(*arguments)

    def _call_in_python(self, *arguments: Any) -> Any:
        return self._run_whole(self._read(arguments))

    def _run_whole(self, given: _Arguments) -> Any:
        variant, batch, arrays = self._prepared(given)
        result = variant.run(batch, arrays)
        if variant.has_run:  # A function that is called once isn't worth a plan.
            self._plan(given, variant)
        variant.has_run = True
        return result

    def _plan(self, given: _Arguments, variant: Variant) -> None:
        rows = _rows_at_once(variant)
        if plan := plan_for(
            self.describe, given.arguments, given.values, given.data, variant, rows
        ):
            self._plans[plan_key(plan)] = Packed(plan)
            packed = list(self._plans.values())
            self.call, self.attempt = entry(packed, self._call_in_python), entry(packed, _nothing)

    def variant(self, signature: Signature, batch: Batch | None = None) -> Variant:
        variants = self._variants.setdefault(signature, [])
        for variant in variants:
            if batch is None or variant.trace.assumed.fits(batch):
                return variant
        float_type = self._float_type
        traced = trace(
            lambda *tensors: self._body(signature.arrangement, *tensors),
            [field.type for field in signature.fields],
            float_type if isinstance(float_type, str) else float_type(signature),
            batch,
        )
        del variants[:-_MOST_PLANS]
        variants.append(variant := Variant(signature, traced, self._lower, self._compile))
        return variant

    def fed(self, *arguments: Any) -> Fed:
        given = self._read(arguments)
        return Fed(given.signature, *feed(given.signature.fields, given.data))

    def explain(self, *arguments: Any, form: str) -> str:
        return self._backend.explain(self._prepared(self._read(arguments))[0].graph, form)

    def profile(self, *arguments: Any, seconds: float) -> Profile:
        variant, batch, arrays = self._prepared(self._read(arguments))
        variant.require_paired_lengths(batch)
        require_kernels(variant.graph, "profiled")
        return self._backend.profile(variant.graph, batch, arrays, seconds)

    def in_parts(self, *arguments: Any, samples: int | None = None) -> Iterator[Any]:
        """The results for successive parts of a data set: of `samples`, or of a bounded size."""
        given = self._read(arguments)
        if not samples and self._is_one_part(given):
            return iter([self._run_whole(given)])
        return self._parts(given.signature, given.data, samples)

    def whole(self, *arguments: Any) -> Any:
        """The results for independent samples, in little more memory than the results take."""
        given = self._read(arguments)
        if self._is_one_part(given):
            return self._run_whole(given)
        variant = self.variant(given.signature)
        batch = batch_of(given.signature.fields, given.data)
        parts = map(tree.leaves, self._parts(given.signature, given.data, None))
        types = [y.type for y in variant.graph.outputs]
        # Every part must see the same weights.
        outputs = variant.executable.access.run(lambda: concatenated(parts, types, batch))
        return variant.pack(*outputs, *map(batch.lengths, variant.layouts))

    def _read(self, arguments: Sequence[Any]) -> _Arguments:
        signature, values = self.describe(*arguments)
        return _Arguments(arguments, signature, values, signature.read(values))

    def _prepared(self, given: _Arguments) -> tuple[Variant, Batch, list[Array]]:
        batch, arrays = feed(given.signature.fields, given.data)
        variant = self.variant(given.signature, batch)
        if variant.fixed_samples is not None:
            batch = Batch(variant.fixed_samples, batch.sources)
        return variant, batch, arrays

    def _is_one_part(self, given: _Arguments) -> bool:
        samples = count_samples(given.signature.fields, given.data)
        return self._part_size(given.signature, given.data, 0) >= samples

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
        if not self._variants.get(signature):
            self.variant(signature, feed(signature.fields, signature.samples(data, 0, 1))[0])
        rows = _rows_at_once(self.variant(signature))
        steps = [x.lengths[start : start + rows].cumsum() for x in data if isinstance(x, Ragged)]
        samples = min([rows, *(int(np.searchsorted(each, rows)) + 1 for each in steps)])
        return max(samples, pool.threads)  # Threads do best on whole samples.


def _rows_at_once(variant: Variant) -> int:
    return max(1, _CHUNK_ELEMENTS // variant.executable.elements_per_row)


def _nothing(*arguments: Any) -> None:
    return None
