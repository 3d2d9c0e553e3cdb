"""Builds call plans, which let repeated calls skip Python's argument checks.

A plan is made from a call that has just passed those checks. It says how to fetch each array from
the arguments, and which guards it must pass. `entry.py` runs plans in native code.
"""

from __future__ import annotations

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from dunnock.compiler.cpu.frame import Word
from dunnock.data.arrays import cast, is_usable
from dunnock.data.fields import Data, Field, OneSequence
from dunnock.data.ragged import Ragged, values_of
from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.types import Array, Rows, Samples, Steps
from dunnock.runtime.native import cpython
from dunnock.runtime.native.entry import (
    ArrayTest,
    Binding,
    CallPlan,
    Fetch,
    Lender,
    LockUse,
    Object,
    Output,
)
from dunnock.runtime.native.executable import NativeExecutable
from dunnock.runtime.variant import Signature, Variant

_CONTAINERS = tuple, list, dict
_VALUES = np.ndarray, Ragged, list, tuple, float, int, bool
_OF_RAGGED = operator.attrgetter("_values"), operator.attrgetter("_lengths")
_as_lengths = functools.partial(np.array, dtype=np.int64, ndmin=1)

Describe = Callable[..., tuple[Signature, Sequence[Any]]]


class _UnplannableError(Exception):
    """Some data is of a type that only Python's checks can vouch for."""


def plan_for(
    describe: Describe,
    arguments: Sequence[Any],
    values: Sequence[Any],
    data: Sequence[Data],
    variant: Variant,
    rows: int,
) -> CallPlan | None:
    """A plan for calls like one that has just run, with up to `rows` rows or as many as it had.

    `describe` gave `values` for the `arguments`, and they were read as `data`.
    """
    executable = variant.executable
    if type(executable) is not NativeExecutable or cpython.api() is None:
        return None
    planner = _Planner(variant, executable, rows)
    try:
        # One array may be passed twice, so distinct stand-ins show which place feeds which field.
        stand_ins = _stand_ins(arguments, values)
        signature, values = describe(*stand_ins)
        if signature != variant.signature:
            return None
        return planner.plan(stand_ins, values, data)
    except _UnplannableError:
        return None


def _stand_ins(arguments: Sequence[Any], values: Sequence[Any]) -> Any:
    """The arguments, with a distinct object in place of each occurrence of one of the `values`."""
    ids, numbers = {*map(id, values)}, itertools.count(1000)  # Python shares smaller ints.

    def is_leaf(x: Any) -> bool:
        return id(x) in ids or (isinstance(x, dict) and type(x) is not dict)

    def stand_in(x: Any) -> Any:
        if id(x) not in ids:
            if not isinstance(x, str | bytes | type) or isinstance(x, np.generic):
                raise _UnplannableError  # It is mutable, or is data that `describe` converted.
            return x
        if type(x) not in _VALUES and not isinstance(x, np.number):
            raise _UnplannableError
        if isinstance(x, np.ndarray):
            return x.view()
        if isinstance(x, Ragged):
            return Ragged(x)
        return type(x)(next(numbers)) if type(x) in (int, float) else copy.copy(x)

    return tree.map(stand_in, tuple(arguments), is_leaf=is_leaf)


class _Planner:
    def __init__(self, variant: Variant, executable: NativeExecutable, rows: int) -> None:
        self._variant, self._executable, self._rows = variant, executable, rows
        self._fetches: list[Fetch] = []
        self._places: dict[int, list[int]] = {}  # Where each field's value was met, by its id.
        self._lengths: dict[str, int] = {}

    def plan(
        self, arguments: Sequence[Any], values: Sequence[Any], data: Sequence[Data]
    ) -> CallPlan:
        variant, executable = self._variant, self._executable
        words = executable.code.manifest.words
        self._places = {id(value): [] for value in values}
        for number, argument in enumerate(arguments):
            self._walk(None, number, argument)
        if any(len(places) != 1 for places in self._places.values()):
            raise _UnplannableError

        fields = variant.signature.fields
        found = [self._read(*each) for each in zip(fields, values, data, strict=True)]
        self._guard()
        # The casts come last, so that a plan that doesn't fit wastes none.
        inputs = [self._cast(field, *each) for field, each in zip(fields, found, strict=True)]
        bindings = [Binding(Word.EXTERNAL + n, place) for n, place in enumerate(inputs)]
        bindings += [Binding(word, self._lengths[name]) for name, word in words.sources.items()]
        outputs = [
            Output(
                Word.EXTERNAL + number,
                Object(np.dtype(y.dtype)),
                [0, *y.type.row_shape] if y.rows else [*y.type.row_shape],
                words.rows[y.rows] if y.rows else 0,
            )
            for number, y in enumerate(executable.graph.outputs, len(inputs))
        ]
        access = executable.access
        holds = [
            LockUse._make(
                [*map(Object, (x, x.acquire, False, x.release, x.readers)), x in access.written]
            )
            for x in access.written + access.read
        ]
        return CallPlan(
            len(arguments),
            -1 if variant.fixed_samples is None else variant.fixed_samples,
            self._fetches,
            bindings,
            outputs,
            holds,
            Lender.of(executable.idle),
            Lender.of(executable.scratch),
            executable.code.manifest.scratch_bytes,
            None if variant.gives_one_array else Object(variant.pack),
            Object(executable),
        )

    def _fetch(self, getter: Any, source: int, kind: type, **tests: Any) -> int:
        self._fetches.append(Fetch(getter and Object(getter), source, 1, Object(kind), **tests))
        return len(self._fetches) - 1

    def _walk(self, getter: Any, source: int, x: Any) -> None:
        """Fetch `x` and all inside it. Guard whatever isn't a field's value against change."""
        if id(x) in self._places:
            self._places[id(x)].append(self._fetch(getter, source, type(x)))
        elif isinstance(x, _CONTAINERS):
            place, named = self._fetch(getter, source, type(x)), isinstance(x, dict)
            outline = tuple if named and x else len
            self._fetch(outline, place, type(outline(x)), equal_to=Object(outline(x)))
            for key in x if named else range(len(x)):
                self._walk(operator.itemgetter(key), place, x[key])
        else:
            self._fetch(getter, source, type(x), equal_to=None if x is None else Object(x))

    def _read(self, field: Field, value: Any, data: Data) -> tuple[int, Array]:
        """The fetch number of a field's array, and an example of it. Records its lengths too."""
        [place], rows = self._places[id(value)], field.type.rows
        if isinstance(field, OneSequence):
            return self._read_steps(field, place, value)
        if not isinstance(data, np.ndarray) and type(data) is not Ragged:
            raise _UnplannableError
        if type(value) is np.ndarray:
            self._test(place, value, rows, counts=bool(rows))
        if type(value) is not type(data):
            place = self._fetch(functools.partial(_or_none, field.read), place, type(data))
        elif np.ndim(values_of(value)) != len(field.type.shape):
            raise _UnplannableError  # An empty batch, which was given the field's shape.
        if isinstance(data, Ragged):
            assert isinstance(rows, Steps)
            place, lengths = (self._fetch(getter, place, np.ndarray) for getter in _OF_RAGGED)
            self._test(lengths, data.lengths, rows, counts=True)
            self._lengths[str(rows.source)], data = lengths, data.values
        assert isinstance(data, np.ndarray)
        self._test(place, data, rows, counts=isinstance(rows, Samples))
        return place, data

    def _read_steps(self, field: OneSequence, place: int, value: Any) -> tuple[int, Array]:
        rows, steps = field.type.rows, field.steps(value)
        assert isinstance(rows, Steps)
        if steps is not value:
            place = self._fetch(functools.partial(_or_none, field.steps), place, np.ndarray)
        self._test(place, steps, rows, counts=False)
        lengths = self._fetch(_as_lengths, self._fetch(len, place, int), np.ndarray)
        self._test(lengths, _as_lengths(len(steps)), rows, counts=True)
        self._lengths[str(rows.source)] = lengths
        return place, steps

    def _test(self, place: int, example: Array, rows: Rows | None, *, counts: bool) -> None:
        least, most = list(example.shape), list(example.shape)
        if rows:
            least[0], most[0] = 0, max(most[0], self._rows)
        flags = cpython.USABLE if is_usable(example) else 0
        test = ArrayTest(Object(example.dtype), flags, least, most, counts)
        self._fetches[place] = self._fetches[place]._replace(array=test)

    def _guard(self) -> None:
        """Have Python check what the trace assumed of the lengths, if anything."""
        if self._variant.paired or self._variant.trace.assumed.has_capacities:
            counted = [n for n, x in enumerate(self._fetches) if x.array and x.array.counts_samples]
            guard = functools.partial(_suits, self._variant, self._lengths, counted)
            count = len(self._fetches)
            self._fetches.append(Fetch(Object(guard), 0, count, Object(bool), Object(True)))

    def _cast(self, field: Field, place: int, example: Array) -> int:
        dtype = np.dtype(field.type.dtype)
        if example.dtype == dtype and is_usable(example):
            return place
        getter: Callable[[Array], Any] = operator.methodcaller("astype", dtype, "C")
        if dtype.kind != "f" and not np.can_cast(example.dtype, dtype):
            getter = functools.partial(_or_none, functools.partial(_cast, dtype.name))
        return self._fetch(getter, place, np.ndarray)


def _or_none(convert: Callable[[Any], Any], value: Any) -> Any:
    """`None` fails the plan's guards, so Python repeats the call and raises a full error."""
    try:
        return convert(value)
    except ValueError:
        return None


def _cast(dtype: str, array: Array) -> Array:
    return cast(array, dtype, "an argument")


def _suits(variant: Variant, sources: dict[str, int], counted: list[int], *objects: Any) -> bool:
    samples = len(objects[counted[0]]) if counted else variant.fixed_samples or 0
    return variant.suits(Batch(samples, {name: objects[n] for name, n in sources.items()}))


def plan_key(plan: CallPlan) -> Hashable:
    """Equal for plans that accept the same calls, apart from their limits on rows."""
    tests = [
        (
            each.first,
            each.type,
            each.array and (each.array.dtype, each.array.flags, *each.array.least),
        )
        for each in plan.fetches
    ]
    return plan.executable, *tests, *(each.equal_to for each in plan.fetches)
