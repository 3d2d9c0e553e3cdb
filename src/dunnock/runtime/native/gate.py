"""A built-in function of Python, written in LLVM IR, that repeats a call in a few instructions.

On a small network, checking the arrays in Python and calling through ctypes take longer than the
arithmetic. A gate compares its arguments with those of an earlier call, and runs the same code.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dunnock.compiler.kernels.builder import (
    INT32,
    INT64,
    POINTER,
    VOID,
    FunctionBuilder,
    Kind,
    Module,
    Pointer,
    Value,
)
from dunnock.compiler.program import Word
from dunnock.graph.batch import Batch
from dunnock.graph.types import Array
from dunnock.runtime.native import llvm
from dunnock.runtime.native.pool import pool

_HEADER = object.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
_CONTIGUOUS_AND_ALIGNED = 0x101
_FASTCALL = 0x80
_NEW_LIKE_ARRAY = 277  # Its place in the table of NumPy's C API.
_PYTHON = (
    "PyObject_Vectorcall",
    "PyObject_CallNoArgs",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "Py_DecRef",
)
# A gate's words, which an example of each argument follows.
_OBJECTS = "none", "batch", "output", "acquire", "release", "otherwise"
_PLAN = "run", "frame", "count", "brief", "version", *_OBJECTS, *_PYTHON, "PyArray_NewLikeArray"


class ArrayWord(enum.IntEnum):
    """The words of an ndarray object, which NumPy keeps fixed for compiled extensions."""

    TYPE = _HEADER - 1
    DATA = _HEADER
    RANK = _HEADER + 1
    SHAPE = _HEADER + 2
    DTYPE = _HEADER + 5
    FLAGS = _HEADER + 6


def like(shape: tuple[int, ...], dtype: Any) -> Array:
    """An example of an array, which takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def gate(
    run: int,
    frame: int,
    batch: Batch,
    arguments: Sequence[Array | None],
    output: Array,
    lock: Any,
    otherwise: Callable[..., Any],
    *,
    brief: bool,
) -> Callable[..., Any]:
    """A function that takes the lock, and has `run(frame)` fill a new array like `output`.

    It calls `otherwise` instead unless its arguments are like these, and the frame is prepared for
    `batch`. It does so after a fault too, which changed nothing and now needs explaining. A
    `brief` run keeps the GIL, which could take far longer than the run to get back.
    """
    definition, functions, _ = _compiled()
    examples = [x if x is None else like(x.shape, x.dtype) for x in arguments]
    objects = None, batch, output, lock.acquire, lock.release, otherwise
    numbers = run, frame, len(examples), brief, ctypes.addressof(pool.version)
    plan = np.array([*numbers, *map(id, objects), *functions, *map(id, examples)], "int64")
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    # The last argument, meant for a module's name, keeps alive what the plan points to.
    return new(("PyCFunction_NewEx", ctypes.pythonapi))(definition, plan, (objects, examples))


@functools.cache
def _compiled() -> tuple[int, list[Any], Any]:
    """The address of a `PyMethodDef`, those of the functions that it calls, and its memory."""
    library, name = llvm.load(_emit(), ["gate"]), ctypes.create_string_buffer(b"gate")
    definition = np.array([ctypes.addressof(name), library["gate"], _FASTCALL, 0], "int64")
    python = [ctypes.cast(getattr(ctypes.pythonapi, f), ctypes.c_void_p).value for f in _PYTHON]
    opened = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_void_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]  # noqa: SLF001
    table = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    kept = library, name, definition
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))  # At exit, gates may outlive this module.
    return definition.ctypes.data, [*python, table[_NEW_LIKE_ARRAY]], kept


def _emit() -> Module:
    module = Module(llvm.host())
    with module.function("gate", POINTER, POINTER, POINTER, INT64, public=True) as code:
        _GateWriter(code).write()
    return module


class _GateWriter:
    """Writes `PyObject *gate(plan, PyObject **arguments, count)`."""

    def __init__(self, code: FunctionBuilder) -> None:
        self.code, self.null = code, Value(code, POINTER, "null")
        plan, arguments, self.count = code.parameters
        self.plan = Pointer(_field(plan, ArrayWord.DATA), POINTER)
        self.arguments, self.frame = Pointer(arguments, POINTER), Pointer(self["frame"], POINTER)

    def __getitem__(self, name: str) -> Value:
        return self.plan[_PLAN.index(name)]

    def write(self) -> None:
        code = self.code
        self._give_up_unless(self.count.equals(self.plan.to(INT64)[_PLAN.index("count")]))
        for number in code.range(0, self.count):
            self._require_like(self.arguments[number], self.plan[number + len(_PLAN)])

        zero = code.literal(0, INT32)
        y = self._call("PyArray_NewLikeArray", self["output"], zero, self.null, zero)
        self._fail_if_null(y, self.null)
        acquired = self._call("PyObject_CallNoArgs", self["acquire"])
        self._fail_if_null(acquired, y)
        self._drop(acquired)
        fault = code.variable(code.literal(1, INT32))
        version = Pointer(self["version"], INT64).load().equals(self.frame.to(INT64)[Word.VERSION])
        with code.when(version & self["batch"].equals(self.frame[Word.BATCH])):
            fault.store(self._run(y))
        self._drop(self._call("PyObject_CallNoArgs", self["release"]))
        with code.when(fault.load().equals(0)):
            code.finish(y)
        self._drop(y)
        self._give_up()

    def _require_like(self, x: Value, example: Value) -> None:
        def same(word: ArrayWord, kind: Kind = POINTER) -> Value:
            return _field(x, word, kind).equals(_field(example, word, kind))

        self._give_up_unless(same(ArrayWord.TYPE))
        with self.code.when(~example.equals(self["none"])):
            flags = _field(x, ArrayWord.FLAGS, INT32) & _CONTIGUOUS_AND_ALIGNED
            usable = flags.equals(_CONTIGUOUS_AND_ALIGNED)
            self._give_up_unless(usable & same(ArrayWord.DTYPE) & same(ArrayWord.RANK, INT32))
            ours, theirs = (Pointer(_field(a, ArrayWord.SHAPE), INT64) for a in (x, example))
            for axis in self.code.range(0, _field(x, ArrayWord.RANK, INT32).convert("i64")):
                self._give_up_unless(ours[axis].equals(theirs[axis]))

    def _run(self, y: Value) -> Value:
        code, slot = self.code, self.code.variable(int(Word.EXTERNAL))
        for number in code.range(0, self.count):
            x = self.arguments[number]
            with code.when(~x.equals(self["none"])):
                self.frame[slot.load()] = _field(x, ArrayWord.DATA)
                slot.store(slot.load() + 1)
        self.frame[slot.load()] = _field(y, ArrayWord.DATA)
        releases, thread = self["brief"].equals(self.null), code.variable(self.null)
        with code.when(releases):
            thread.store(self._call("PyEval_SaveThread"))
        fault = code.call(self["run"], INT32, self.frame.address)
        with code.when(releases):
            code.call(self["PyEval_RestoreThread"], VOID, thread.load())
        return fault

    def _call(self, name: str, *arguments: Value) -> Value:
        return self.code.call(self[name], POINTER, *arguments)

    def _drop(self, reference: Value) -> None:
        self.code.call(self["Py_DecRef"], VOID, reference)

    def _fail_if_null(self, result: Value, held: Value) -> None:
        """Pass on the exception that a call has set."""
        with self.code.when(result.equals(self.null)):
            self._drop(held)
            self.code.finish(self.null)

    def _give_up_unless(self, condition: Value) -> None:
        with self.code.when(~condition):
            self._give_up()

    def _give_up(self) -> None:
        arguments = self["otherwise"], self.arguments.address, self.count, self.null
        self.code.finish(self._call("PyObject_Vectorcall", *arguments))


def _field(array: Value, word: ArrayWord, kind: Kind = POINTER) -> Value:
    return (Pointer(array, POINTER) + int(word)).to(kind).load()
