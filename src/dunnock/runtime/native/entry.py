"""The fast path from Python into native code: a built-in function that runs call plans.

On a small network, checking arguments in Python and calling through ctypes take far longer than the
arithmetic. The entry tries each plan in turn. If none fits, or anything is out of the ordinary (a
lock is taken, memory must grow, a check fails), it hands the call back to Python, unchanged.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dunnock.compiler.cpu.frame import Entry, Word, function_at
from dunnock.compiler.cpu.schedule import THREAD_WORK
from dunnock.compiler.llvm.builder import (
    BYTE,
    INT32,
    INT64,
    POINTER,
    VOID,
    FunctionBuilder,
    Index,
    Kind,
    Pointer,
    Value,
)
from dunnock.compiler.llvm.module import Module
from dunnock.runtime.code_cache import cached_library
from dunnock.runtime.native import cpython, llvm
from dunnock.runtime.native.cpython import Python, data_of
from dunnock.runtime.native.workspace import IdleWorkspace


class Object(NamedTuple):
    """A Python object, which is packed as its address. A plan's other values are packed as data."""

    value: Any


class ArrayTest(NamedTuple):
    """The array has this dtype, these flags, and a shape from `least` to `most`."""

    dtype: Object
    flags: int
    least: list[int]
    most: list[int]
    counts_samples: bool


class Fetch(NamedTuple):
    """The next object is `getter(*objects[first : first + size])`, and must pass the tests.

    With no getter, it is the argument `first`.
    """

    getter: Object | None
    first: int
    size: int
    type: Object
    equal_to: Object | None = None
    array: ArrayTest | None = None


class Binding(NamedTuple):
    """Store the data pointer of the fetched array number `object` in a word of the frame."""

    word: int
    object: int


class Output(NamedTuple):
    """A new array for a word of the frame. The word `rows`, if not 0, has its first extent."""

    word: int
    dtype: Object
    shape: list[int]
    rows: int


class LockUse(NamedTuple):
    """A `Lock` and its methods. `blocking` is `False`, the argument for `acquire`."""

    lock: Object
    acquire: Object
    blocking: Object
    release: Object
    readers: Object
    writes: bool


class Lender(NamedTuple):
    """A deque of things that one call at a time may use, and its methods."""

    idle: Object
    borrow: Object
    give_back: Object

    @classmethod
    def of(cls, idle: deque[Any]) -> Lender:
        return cls(Object(idle), Object(idle.pop), Object(idle.append))


class CallPlan(NamedTuple):
    """How to make one kind of call. `samples` is -1 if the arguments decide it.

    The result is `pack(*outputs)`, or the only output if there is no `pack`.
    """

    arguments: int
    samples: int
    fetches: list[Fetch]
    bindings: list[Binding]
    outputs: list[Output]
    holds: list[LockUse]
    workspaces: Lender
    scratch: Lender
    scratch_bytes: int
    pack: Object | None
    executable: Object


class _Entry(NamedTuple):
    api: int
    plans: list[int]
    otherwise: Object


class Packed:
    """A record as words in memory: its fields in order, where a list begins with its length."""

    def __init__(self, record: Any) -> None:
        self._kept: list[Any] = [record]
        self.address = self._word(record)
        self.words = self._kept[-1]

    def _word(self, value: Any) -> int:
        if isinstance(value, Object):
            return id(value.value)
        if not isinstance(value, tuple | list):
            return int(value or 0)
        words = [*map(self._word, value)]
        if isinstance(value, list):
            words.insert(0, len(value))
        self._kept.append(array := np.array(words, "int64"))
        return array.ctypes.data


def entry(plans: Sequence[Packed], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """A function that carries out the first plan that fits its arguments, or calls `otherwise`."""
    api = cpython.api()
    assert api is not None
    packed = Packed(_Entry(api.ctypes.data, [plan.address for plan in plans], Object(otherwise)))
    return _builtins().new(packed.words, (packed, tuple(plans), api))


@functools.cache
def _builtins() -> cpython.Builtins:
    # The code holds the offsets in this interpreter's structs.
    return cpython.Builtins("call", cached_library(f"entry {sys.version}", _emit_entry, ["call"]))


def _emit_entry() -> Module:
    module = Module(llvm.host())
    for name, write in {
        "fetch": _CallEmitter.fetch,
        "make": _CallEmitter.make,
        "run": _CallEmitter.run,
    }.items():
        with module.function(name, INT64, *[POINTER] * 4) as code:
            write(_CallEmitter(code), Pointer(code.parameters[3], POINTER))
    with module.function("call", POINTER, POINTER, POINTER, INT64, public=True) as code:
        _write_entry(code, *code.parameters)
    return module


class _Record:
    """Reads a packed record in generated code."""

    def __init__(self, kind: Any, address: Value) -> None:
        self._fields, self.address = kind._fields, address

    def place(self, name: str) -> Pointer:
        return Pointer(self.address, POINTER) + self._fields.index(name)

    def __getitem__(self, name: str) -> Value:
        return self.place(name).load()

    def number(self, name: str) -> Value:
        return self.place(name).to(INT64).load()

    def has(self, name: str) -> Value:
        return ~self.number(name).equals(0)

    def length(self, name: str) -> Value:
        return Pointer(self[name], INT64).load()

    def numbers(self, name: str) -> Pointer:
        return Pointer(self[name], INT64) + 1

    def each(
        self, name: str, kind: Any, count: Value | None = None
    ) -> Iterator[tuple[Index, _Record]]:
        for number in self.address.code.range(0, count or self.length(name)):
            yield number, _Record(kind, self.numbers(name).to(POINTER)[number])


def _write_entry(code: FunctionBuilder, words: Value, arguments: Value, count: Value) -> None:
    """A tuple owns a call's objects: those fetched, the workspace, the outputs and the scratch."""
    own = _Record(_Entry, data_of(words))
    python = Python(code, own["api"])
    for _, plan in own.each("plans", CallPlan):
        with code.when(plan.number("arguments").equals(count)):
            fetched, outputs = plan.length("fetches"), plan.length("outputs")
            owner = python("PyTuple_New", fetched + outputs + 2)
            with code.when(owner.equals(python.null)):
                code.finish(python.null)
            objects, result = python.items(owner), code.variable(python.null)
            context = own["api"], plan.address, objects.address
            samples = code.call("fetch", INT64, *context, arguments)
            workspaces, scratch = (_Record(Lender, plan[x]) for x in ("workspaces", "scratch"))
            available = (python("PyObject_Size", x["idle"]) > 0 for x in (workspaces, scratch))
            with code.when(functools.reduce(operator.and_, available, samples >= 0)):
                objects[fetched] = idle = python.call(workspaces["borrow"])
                block = objects + (fetched + outputs + 1)
                block.store(python.call(scratch["borrow"]))
                frame = data_of(_Record(IdleWorkspace, python.items(idle).address)["frame"])
                Pointer(frame, INT64)[Word.SAMPLES] = samples
                _point_at_scratch(python, frame, block.load(), plan.number("scratch_bytes"))
                made = code.call("make", INT64, *context, frame) > 0
                python("Py_DecRef", python.call(workspaces["give_back"], objects + fetched, 1))
                python("Py_DecRef", python.call(scratch["give_back"], block, 1))
                first = objects + (fetched + 1)
                with code.when(made & plan.has("pack")):
                    result.store(python.call(plan["pack"], first, outputs))
                with code.when(made & ~plan.has("pack")):
                    python("Py_IncRef", first.load())
                    result.store(first.load())
            python("Py_DecRef", owner)
            with code.when(~result.load().equals(python.null)):
                code.finish(result.load())
            with code.when(~python("PyErr_Occurred").equals(python.null)):
                code.finish(python.null)
    code.finish(python.call(own["otherwise"], Pointer(arguments, POINTER), count))


def _point_at_scratch(python: Python, frame: Value, block: Value, fixed: Value) -> None:
    """If the block is too small, the arena's size is negative, and `measure` refuses the call."""
    addresses, start = Pointer(frame, POINTER), Pointer(data_of(block), BYTE)
    addresses[Word.SCRATCH], addresses[Word.ARENA] = start.address, (start + fixed).address
    Pointer(frame, INT64)[Word.ARENA_BYTES] = python.shape(block).load() - fixed


def _enter(frame: Pointer, entry: Entry, result: Kind = INT32) -> Value:
    return frame.address.code.call(function_at(frame, entry), result, frame.address)


class _CallEmitter:
    """Emits a call's steps, as `i64 step(api, plan, objects, pointer)`. -1 means fall back."""

    def __init__(self, code: FunctionBuilder) -> None:
        api, plan, objects, _ = code.parameters
        self.code, self.python = code, Python(code, api)
        self.plan, self.objects = _Record(CallPlan, plan), Pointer(objects, POINTER)

    def fetch(self, arguments: Pointer) -> None:
        """Fetch and test each object, and give the number of samples."""
        code, python = self.code, self.python
        samples = code.variable(self.plan.number("samples"))
        for number, fetch in self.plan.each("fetches", Fetch):
            place, first = self.objects + number, fetch.number("first")
            with code.when(fetch.has("getter")):
                place.store(
                    python.call(fetch["getter"], self.objects + first, fetch.number("size"))
                )
            with code.when(~fetch.has("getter")):
                python("Py_IncRef", arguments[first])
                place.store(arguments[first])
            x = place.load()
            self._require(~x.equals(python.null))
            self._require(python.type_of(x).equals(fetch["type"]))
            with code.when(fetch.has("equal_to")):
                self._require(python.are_equal(x, fetch["equal_to"]))
            with code.when(fetch.has("array")):
                self._test(x, _Record(ArrayTest, fetch["array"]), samples)
        code.finish(samples.load().at_least(0))

    def _test(self, x: Value, test: _Record, samples: Pointer) -> None:
        code, python, flags = self.code, self.python, test.number("flags")
        self._require(python.rank(x).equals(test.length("least")))
        self._require((python.flags(x) & flags).equals(flags))
        self._require(python.are_equal(python.dtype(x), test["dtype"]))
        for axis in code.range(0, python.rank(x)):
            extent, least, most = python.shape(x)[axis], test.numbers("least"), test.numbers("most")
            self._require((extent >= least[axis]) & (extent <= most[axis]))
        with code.when(test.has("counts_samples")):
            rows = python.shape(x).load()
            self._require((samples.load() < 0) | samples.load().equals(rows))
            samples.store(rows)

    def make(self, frame: Pointer) -> None:
        """Fit the workspace to the batch, make the outputs, and run."""
        code, plan = self.code, self.plan
        for _, binding in plan.each("bindings", Binding):
            frame[binding.number("word")] = data_of(self.objects[binding.number("object")])
        self._require(_enter(frame, Entry.MEASURE) > 0)
        _enter(frame, Entry.PREPARE, VOID)
        for number, output in plan.each("outputs", Output):
            shape = output.numbers("shape")
            with code.when(output.has("rows")):  # We hold the GIL until NumPy has copied this.
                shape.store(frame.to(INT64)[output.number("rows")])
            y = self.python.empty(output["dtype"], output.length("shape"), shape)
            self._require(~y.equals(self.python.null))
            self.objects[plan.length("fetches") + 1 + number] = y
            frame[output.number("word")] = data_of(y)
        code.finish(code.call("run", INT64, *code.parameters))

    def run(self, frame: Pointer) -> None:
        """A brief run keeps the GIL, which could take far longer than the run to get back."""
        code, python, plan = self.code, self.python, self.plan
        brief = frame.to(INT64)[Word.WORK] < THREAD_WORK
        alone = code.variable(brief)
        for _, hold in plan.each("holds", LockUse):
            alone.store(alone.load() & python.is_free(hold["lock"]) & ~self._is_being_read(hold))
        with code.when(alone.load()):  # No other thread can take a lock until we let go of the GIL.
            self._finish(_enter(frame, Entry.RUN))

        self._acquire()
        with code.when(brief):
            fault = _enter(frame, Entry.RUN)
            for _, hold in plan.each("holds", LockUse):
                self._do(hold["release"])
            self._finish(fault)

        idle = _Record(IdleWorkspace, python.items(self.objects[plan.length("fetches")]).address)
        self._do(idle["acquire"])
        for _, hold in plan.each("holds", LockUse):
            with code.when(~hold.has("writes")):
                python("PySet_Add", hold["readers"], idle["reader"])
                self._do(hold["release"])
        thread = python("PyEval_SaveThread")
        fault = _enter(frame, Entry.RUN)
        python("PyEval_RestoreThread", thread)
        for _, hold in plan.each("holds", LockUse):
            python("PySet_Discard", hold["readers"], idle["reader"])
            with code.when(hold.has("writes")):
                self._do(hold["release"])
        self._do(idle["release"])
        self._finish(fault)

    def _acquire(self) -> None:
        code, python = self.code, self.python
        for number, hold in self.plan.each("holds", LockUse):
            answer = python.call(hold["acquire"], hold.place("blocking"), 1)
            python("Py_DecRef", answer)
            taken = answer.equals(python["True"])
            with code.when(~taken | self._is_being_read(hold)):
                for _, held in self.plan.each("holds", LockUse, taken.convert("i64") + number):
                    self._do(held["release"])
                code.finish(code.index(-1))

    def _is_being_read(self, hold: _Record) -> Value:
        """Whether a call must wait for readers before it writes."""
        return hold.has("writes") & (self.python("PySet_Size", hold["readers"]) > 0)

    def _do(self, function: Value) -> None:
        self.python("Py_DecRef", self.python.call(function))

    def _finish(self, fault: Value) -> None:
        self._require(fault.equals(0))
        self.code.finish(self.code.index(1))

    def _require(self, condition: Value) -> None:
        with self.code.when(~condition):
            self.code.finish(self.code.index(-1))
