"""A graph made callable, by generated code or by the array evaluator."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import NoReturn

import numpy as np

from dunnock.compiler.kernels.builder import INT32, POINTER, Module, Pointer
from dunnock.compiler.pipeline import compile_graph
from dunnock.compiler.program import Program, Word, emit_program
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node
from dunnock.graph.printing import format_graph
from dunnock.graph.types import Array, Rows
from dunnock.graph.verify import verify
from dunnock.ops.leaves import Variable
from dunnock.ops.primitive import View
from dunnock.runtime import machine
from dunnock.runtime.locks import all_of
from dunnock.runtime.pool import pool
from dunnock.runtime.workspace import Workspace

# An ndarray begins with Python's object header, and then the address of its data.
_DATA_WORD = object.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)


class Executable:
    """Calls take arrays of exactly the inputs' types, contiguous and aligned.

    A call holds the locks of the variables that it uses, and either makes every update or none.
    `elements_per_row` is about how many values it holds at once for each row of the batch.
    """

    def __init__(self, graph: Graph) -> None:
        verify(graph)
        self.graph = graph
        self.elements_per_row = _row_elements(graph.nodes)
        self._lock = all_of(n.op.cell.lock for n in graph.nodes if isinstance(n.op, Variable))

    def __call__(self, batch: Batch, *arguments: Array) -> list[Array]:
        raise NotImplementedError

    def direct(self, batch: Batch) -> Callable[..., Array]:
        """The quickest way to call a graph with one output, again and again on one batch size."""
        return lambda *arguments: self(batch, *arguments)[0]


class ArrayExecutable(Executable):
    def __call__(self, batch: Batch, *arguments: Array) -> list[Array]:
        with self._lock:
            values = [
                np.array(value, order="C") for value in evaluate(self.graph, batch, arguments)
            ]
            outputs = len(self.graph.outputs)
            for (leaf, _), value in zip(self.graph.updates, values[outputs:], strict=True):
                leaf.op.evaluate(batch)[...] = value
            return values[:outputs]


class NativeExecutable(Executable):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        compiled = compile_graph(graph)
        self._checks = compiled.checks
        self._library = machine.load(_with_entry(compiled.program), ["call"])
        self._workspace = Workspace(compiled.program)
        regions = compiled.program.memory.sizes.items()
        scratch = sum(size for region, size in regions if isinstance(region, Rows))
        self.elements_per_row = scratch // 4 + _row_elements(graph.inputs + graph.outputs)
        arrays = [ctypes.py_object] * len(compiled.program.schedule.arguments)
        self._call = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, *arrays)(
            self._library["call"]
        )
        self._batch: Batch | None = None
        self._version = pool.version
        self._outputs: list[tuple[tuple[int, ...], np.dtype]] = []

    def __call__(self, batch: Batch, *arguments: Array) -> list[Array]:
        with self._lock:
            if batch is not self._batch or pool.version != self._version:
                self._prepare(batch)
            outputs = [*starmap(np.empty, self._outputs)]
            if fault := self._call(self._workspace.address, *arguments, *outputs):
                self._explain(fault, batch, arguments)
        return outputs

    def direct(self, batch: Batch) -> Callable[..., Array]:
        [output] = self.graph.outputs
        shape, dtype, empty = batch.shape(output.shape), np.dtype(output.dtype), np.empty
        # ctypes would convert a plain number anew at each call.
        lock, call, frame = self._lock, self._call, ctypes.c_void_p(self._workspace.address)

        def run(*arguments: Array) -> Array:
            y = empty(shape, dtype)
            with lock:
                if batch is not self._batch or pool.version != self._version:
                    self._prepare(batch)
                if fault := call(frame, *arguments, y):
                    self._explain(fault, batch, arguments)
            return y

        return run

    def _prepare(self, batch: Batch) -> None:
        previous, self._batch = self._batch, None  # Stays unset if we are interrupted.
        version = pool.version
        if previous is None or version != self._version or not batch.same_as(previous):
            self._outputs = [(batch.shape(y.shape), np.dtype(y.dtype)) for y in self.graph.outputs]
            sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._outputs]
            self._workspace.prepare(batch, sum(sizes))
        self._batch, self._version = batch, version

    def _explain(self, fault: int, batch: Batch, arguments: Sequence[Array]) -> NoReturn:
        """Raise for a failed check. The evaluator finds the value and the sample to name."""
        check = self._checks[-fault]
        if check.numeric:
            raise FloatingPointError(check.message)
        first = [node for node in self.graph.nodes if node.op == check]
        evaluate(Graph(self.graph.inputs, (*first, *self.graph.outputs)), batch, arguments)
        raise ValueError(check.message.replace(" {}", "") + ".")


def _row_elements(nodes: Sequence[Node]) -> int:
    return 1 + sum(n.type.row_size for n in nodes if n.rows and not isinstance(n.op, View))


def _with_entry(program: Program) -> Module:
    """The program, with `call(frame, *ndarrays)`: passing the objects is quicker than addresses."""
    module = Module(machine.host())
    run = emit_program(module, program)
    arrays = [POINTER] * len(program.schedule.arguments)
    with module.function("call", INT32, POINTER, *arrays, public=True) as code:
        frame, *objects = (Pointer(parameter, POINTER) for parameter in code.parameters)
        for number, array in enumerate(objects):
            frame[Word.EXTERNAL + number] = array[_DATA_WORD]
        code.finish(code.call(run, INT32, frame.address))
    return module


BACKENDS: dict[str, type[Executable]] = {"native": NativeExecutable, "numpy": ArrayExecutable}


def backend_named(name: str) -> type[Executable]:
    if name not in BACKENDS:
        raise ValueError(f"The back end is {' or '.join(map(repr, BACKENDS))}, not {name!r}.")
    return BACKENDS[name]


def explain(graph: Graph, form: str) -> str:
    """A graph as text, at one of the stages on its way to machine code."""
    if form == "graph":
        return format_graph(graph)
    compiled = compile_graph(graph)
    forms: dict[str, Callable[[], object]] = {
        "lowered": lambda: format_graph(compiled.lowered),
        "schedule": lambda: compiled.program.schedule,
        "llvm": lambda: _with_entry(compiled.program),
        "assembly": lambda: machine.machine_code(
            str(forms["llvm"]()), machine.host(), assembly=True
        ),
    }
    if form not in forms:
        raise ValueError(f"The form is one of graph, {', '.join(forms)}; not {form!r}.")
    return str(forms[form]())
