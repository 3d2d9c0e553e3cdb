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

from dunnock.compiler.kernels.builder import INT32, INT64, POINTER, VOID, Module, Pointer, Value
from dunnock.compiler.program import Word
from dunnock.graph.types import Array
from dunnock.runtime import machine

_HEADER = object.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
_CONTIGUOUS_AND_ALIGNED = 0x101
_FASTCALL = 0x80


class ArrayWord(enum.IntEnum):
    """The words of an ndarray object, which NumPy keeps fixed for compiled extensions."""

    TYPE = _HEADER - 1
    DATA = _HEADER
    RANK = _HEADER + 1
    SHAPE = _HEADER + 2
    DTYPE = _HEADER + 5
    FLAGS = _HEADER + 6


class _Plan(enum.IntEnum):
    """A gate's words. An example of each argument follows them."""

    RUN = 0
    FRAME = 1
    COUNT = 2
    NONE = 3
    EMPTY = 4  # np.empty, and the next its arguments.
    OUTPUT = 5
    PYTHON = 6  # The addresses of `_PYTHON`.
    EXAMPLES = 11


_PYTHON = "PyObject_Call", "PyEval_SaveThread", "PyEval_RestoreThread", "Py_IncRef", "Py_DecRef"


def gate(
    run: int, frame: int, arguments: Sequence[Array | None], output: tuple[Any, ...]
) -> Callable[..., Array | None]:
    """A function of arguments like these, which has `run(frame)` fill `np.empty(*output)`.

    It gives `None` for any other arguments, and after a fault. The caller holds the locks.
    """
    examples = [
        x if x is None else np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in arguments
    ]
    python = [ctypes.cast(getattr(ctypes.pythonapi, f), ctypes.c_void_p).value for f in _PYTHON]
    objects = map(id, (None, np.empty, output))
    plan = np.array([run, frame, len(examples), *objects, *python, *map(id, examples)], "int64")
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    # The last argument, meant for a module's name, keeps alive what the plan points to.
    return new(("PyCFunction_NewEx", ctypes.pythonapi))(_definition(), plan, (output, examples))


_definitions: list[Any] = []


@functools.cache
def _definition() -> int:
    """The address of the gate's `PyMethodDef`. It and its code are never freed."""
    library, name = machine.load(_emit(), ["gate"]), ctypes.create_string_buffer(b"gate")
    words = np.array([ctypes.addressof(name), library["gate"], _FASTCALL, 0], "int64")
    _definitions.append((library, name, words))
    return words.ctypes.data


def _emit() -> Module:
    module = Module(machine.host())
    with module.function("gate", POINTER, POINTER, POINTER, INT64, public=True) as code:
        plan_array, arguments, count = code.parameters
        plan = Pointer(_word(plan_array, ArrayWord.DATA).load(), POINTER)
        frame, none = Pointer(plan[_Plan.FRAME], POINTER), plan[_Plan.NONE]

        def python(name: str, result: Any, *given: Value) -> Value:
            return code.call(plan[_Plan.PYTHON + _PYTHON.index(name)], result, *given)

        def refuse_unless(condition: Value) -> None:
            with code.when(~condition):
                python("Py_IncRef", VOID, none)
                code.finish(none)

        refuse_unless(count.equals(plan.to(INT64)[_Plan.COUNT]))
        slot = code.variable(int(Word.EXTERNAL))
        for number in code.range(0, count):
            x, example = Pointer(arguments, POINTER)[number], plan[number + int(_Plan.EXAMPLES)]
            refuse_unless(_same(x, example, ArrayWord.TYPE, POINTER))
            with code.when(~example.equals(none)):
                flags = _word(x, ArrayWord.FLAGS).to(INT32).load() & _CONTIGUOUS_AND_ALIGNED
                refuse_unless(
                    flags.equals(_CONTIGUOUS_AND_ALIGNED)
                    & _same(x, example, ArrayWord.DTYPE, POINTER)
                    & _same(x, example, ArrayWord.RANK, INT32)
                )
                shapes = [Pointer(_word(a, ArrayWord.SHAPE).load(), INT64) for a in (x, example)]
                for axis in code.range(0, _word(x, ArrayWord.RANK).to(INT32).load().convert("i64")):
                    refuse_unless(shapes[0][axis].equals(shapes[1][axis]))
                frame[slot.load()] = _word(x, ArrayWord.DATA).load()
                slot.store(slot.load() + 1)

        null = Value(code, POINTER, "null")
        y = python("PyObject_Call", POINTER, plan[_Plan.EMPTY], plan[_Plan.OUTPUT], null)
        with code.when(y.equals(null)):  # Out of memory, and NumPy has set the error.
            code.finish(null)
        frame[slot.load()] = _word(y, ArrayWord.DATA).load()
        thread = python("PyEval_SaveThread", POINTER)
        fault = code.call(plan[_Plan.RUN], INT32, frame.address)
        python("PyEval_RestoreThread", VOID, thread)
        with code.when(fault > 0):
            python("Py_DecRef", VOID, y)
        refuse_unless(fault.equals(0))
        code.finish(y)
    return module


def _word(array: Value, word: ArrayWord) -> Pointer:
    return Pointer(array, POINTER) + int(word)


def _same(first: Value, second: Value, word: ArrayWord, kind: Any) -> Value:
    return _word(first, word).to(kind).load().equals(_word(second, word).to(kind).load())
