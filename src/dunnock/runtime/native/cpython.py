"""All that generated code knows of CPython's and NumPy's structs and C functions.

`api()` tests this knowledge on the running interpreter. Where it doesn't hold, calls go through
ctypes instead, which is slower and needs none of it.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dunnock.compiler.llvm.builder import (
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
from dunnock.graph.types import Array
from dunnock.system.locks import Lock

USABLE = 0x101  # The flags of an array that is contiguous and aligned.
_HEADER = object.__basicsize__ // 8
_FASTCALL = 0x80
_EQUALS = 2
_NUMPY_ABI = 2
_NUMPY_FUNCTIONS = {"PyArray_GetNDArrayCVersion": 0, "PyArray_NewFromDescr": 94}
_RESULTS = {
    "PyErr_Occurred": POINTER,
    "PyEval_RestoreThread": VOID,
    "PyEval_SaveThread": POINTER,
    "PyObject_RichCompareBool": INT32,
    "PyObject_Size": INT64,
    "PyObject_Vectorcall": POINTER,
    "PySet_Add": INT32,
    "PySet_Discard": INT32,
    "PySet_Size": INT64,
    "PyTuple_New": POINTER,
    "Py_DecRef": VOID,
    "Py_IncRef": VOID,
    "PyArray_NewFromDescr": POINTER,
}
_TABLE = *_RESULTS, "ndarray", "True"


class _Word(enum.IntEnum):
    """Where the fields of an object, a tuple, a reentrant lock and an ndarray are."""

    TYPE = _HEADER - 1
    ITEMS = tuple.__basicsize__ // 8
    OWNER = _HEADER + 1
    DATA = _HEADER
    RANK = _HEADER + 1
    SHAPE = _HEADER + 2
    DTYPE = _HEADER + 5
    FLAGS = _HEADER + 6


@functools.cache
def api() -> Array | None:
    """The addresses that `Python` needs, or `None` if this interpreter isn't as it assumes."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    if sys.implementation.name != "cpython" or sys.maxsize < 2**32 or not has_gil:
        return None
    try:
        found = _numpy_functions() | {"ndarray": id(np.ndarray), "True": id(True)}
        for name in _RESULTS.keys() - found.keys():
            found[name] = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value
    except (AttributeError, ValueError):
        return None
    abi = ctypes.PYFUNCTYPE(ctypes.c_uint)(found["PyArray_GetNDArrayCVersion"])() >> 24
    if abi != _NUMPY_ABI or not _structs_are_as_assumed():
        return None
    return np.array([found[name] for name in _TABLE], "int64")


def _numpy_functions() -> dict[str, Any]:
    opened = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_void_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]  # noqa: SLF001
    table = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return {name: table[place] for name, place in _NUMPY_FUNCTIONS.items()}


def _structs_are_as_assumed() -> bool:
    def read(value: Any, word: _Word, kind: Any = ctypes.c_int64) -> int:
        return kind.from_address(id(value) + 8 * word).value

    array = np.zeros((3, 5, 7), np.float32)
    pair, lock = (array, array[:, ::2]), Lock()
    with lock:
        owner = read(lock, _Word.OWNER)
    return (
        read(array, _Word.TYPE) == id(np.ndarray)
        and read(pair, _Word.ITEMS) == id(array)
        and (bool(owner), read(lock, _Word.OWNER)) == (True, 0)
        and read(array, _Word.DATA) == array.ctypes.data
        and read(array, _Word.DTYPE) == id(array.dtype)
        and read(array, _Word.RANK, ctypes.c_int32) == array.ndim
        and [read(x, _Word.FLAGS, ctypes.c_int32) & USABLE == USABLE for x in pair] == [True, False]
        # Last, since it follows a pointer.
        and tuple((ctypes.c_int64 * 3).from_address(read(array, _Word.SHAPE))) == array.shape
    )


class Builtins:
    """Makes built-in functions from `PyObject *function(self, PyObject **arguments, count)`."""

    def __init__(self, name: str, library: Mapping[str, int]) -> None:
        self._library, self._name = library, ctypes.create_string_buffer(name.encode())
        method = ctypes.addressof(self._name), library[name], _FASTCALL, 0
        self._definition = np.array(method, "int64")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # At exit they may outlive any module.

    def new(self, words: Array, kept: Any) -> Callable[..., Any]:
        """A function whose `self` is `words`, and which keeps `kept` alive as its "module"."""
        objects = [ctypes.py_object] * 2
        make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *objects)
        definition = self._definition.ctypes.data
        return make(("PyCFunction_NewEx", ctypes.pythonapi))(definition, words, kept)


def data_of(array: Value) -> Value:
    return _field(array, _Word.DATA)


def _field(value: Value, word: _Word, kind: Kind = POINTER) -> Value:
    return (Pointer(value, POINTER) + word).to(kind).load()


class Python:
    """Writes the code that reads and makes Python's objects, given the address of `api()`."""

    def __init__(self, code: FunctionBuilder, table: Value) -> None:
        self._code, self._table = code, Pointer(table, POINTER)
        self.null = Value(code, POINTER, "null")

    def __getitem__(self, name: str) -> Value:
        return self._table[_TABLE.index(name)]

    def __call__(self, function: str, *arguments: Index) -> Value:
        return self._code.call(
            self[function], _RESULTS[function], *map(self._code.index, arguments)
        )

    def call(self, function: Value, arguments: Pointer | None = None, count: Index = 0) -> Value:
        """A new reference to `function(*arguments[:count])`, or null if that raises."""
        first = arguments.address if arguments else self.null
        return self("PyObject_Vectorcall", function, first, count, self.null)

    def are_equal(self, a: Value, b: Value) -> Value:
        equal, operator = self._code.variable(a.equals(b)), self._code.literal(_EQUALS, INT32)
        with self._code.when(~equal.load()):
            equal.store(self("PyObject_RichCompareBool", a, b, operator).equals(1))
        return equal.load()

    def type_of(self, value: Value) -> Value:
        return _field(value, _Word.TYPE)

    def items(self, tuple_: Value) -> Pointer:
        return Pointer(tuple_, POINTER) + _Word.ITEMS

    def is_free(self, lock: Value) -> Value:
        return _field(lock, _Word.OWNER, INT64).equals(0)

    def dtype(self, array: Value) -> Value:
        return _field(array, _Word.DTYPE)

    def flags(self, array: Value) -> Value:
        return _field(array, _Word.FLAGS, INT32).convert("i64")

    def rank(self, array: Value) -> Value:
        return _field(array, _Word.RANK, INT32).convert("i64")

    def shape(self, array: Value) -> Pointer:
        return Pointer(_field(array, _Word.SHAPE), INT64)

    def empty(self, dtype: Value, rank: Value, shape: Pointer) -> Value:
        """As `np.empty`, or null if that raises."""
        self("Py_IncRef", dtype)  # NumPy takes this reference.
        null, no_flags = self.null, self._code.literal(0, INT32)
        described = self["ndarray"], dtype, rank.convert("i32"), shape.address
        return self("PyArray_NewFromDescr", *described, null, null, no_flags, null)
