"""The native back end: a graph compiled to machine code for this processor."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from dunnock.compiler.kernels.builder import INT32, POINTER, Module, Pointer
from dunnock.compiler.pipeline import compile_graph
from dunnock.compiler.program import Program, Word, emit_program
from dunnock.data.fields import bytes_of
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.printing import format_graph
from dunnock.graph.types import Array, Rows
from dunnock.runtime.executable import Executable, row_elements
from dunnock.runtime.native import llvm
from dunnock.runtime.native.gate import ArrayWord, gate, like
from dunnock.runtime.native.pool import pool
from dunnock.runtime.native.workspace import Workspace
from dunnock.runtime.process_group import DistributedBatch


class NativeExecutable(Executable):
    def __init__(self, graph: Graph, *, timed: bool = False) -> None:
        super().__init__(graph)
        compiled = compile_graph(graph, timed=timed)
        self.schedule = compiled.program.schedule
        self._checks = compiled.checks
        self._library = llvm.load(_with_entry(compiled.program), ["call", "enter"])
        self._workspace = Workspace(compiled.program)
        self.counters = self._workspace.counters
        regions = compiled.program.memory.sizes.items()
        scratch = sum(size for region, size in regions if isinstance(region, Rows))
        self.elements_per_row = scratch // 4 + row_elements(graph.inputs + graph.outputs)
        arrays = [ctypes.py_object] * len(compiled.program.schedule.arguments)
        self._call = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, *arrays)(
            self._library["call"]
        )
        self._batch: Batch | None = None
        self._version = pool.version.value
        self._outputs: list[tuple[tuple[int, ...], np.dtype]] = []

    def __call__(self, batch: Batch, *arguments: Array) -> list[Array]:
        with self._lock:
            if batch is not self._batch or pool.version.value != self._version:
                self._prepare(batch)
            outputs = [*starmap(np.empty, self._outputs)]
            if type(batch) is DistributedBatch:
                fault = self._call_in_segments(batch, *arguments, *outputs)
            else:
                fault = self._call(self._workspace.address, *arguments, *outputs)
            if fault:
                self._explain(self._checks[-fault], batch, arguments)
        return outputs

    def _call_in_segments(self, batch: DistributedBatch, *arrays: Array) -> int:
        with contextlib.closing(self._workspace.segments(batch.group)) as segments:
            faults = (self._call(self._workspace.address, *arrays) for _ in segments)
            return next(filter(None, faults), 0)

    def repeater(
        self, batch: Batch, arguments: Sequence[Array | None], otherwise: Callable[..., Any]
    ) -> Callable[..., Any]:
        output = like(batch.shape(self.graph.outputs[0].shape), self.graph.outputs[0].dtype)
        run, frame = self._library["enter"], self._workspace.address
        brief = self._workspace.is_brief(batch)
        return gate(run, frame, batch, arguments, output, self._lock, otherwise, brief=brief)

    def _prepare(self, batch: Batch) -> None:
        previous, self._batch = self._batch, None  # Stays unset if we are interrupted.
        self._workspace.mark(None, 0)
        version = pool.version.value
        if previous is None or version != self._version or not batch.same_as(previous):
            self._outputs = [(batch.shape(y.shape), np.dtype(y.dtype)) for y in self.graph.outputs]
            self._workspace.prepare(batch, bytes_of((y.type for y in self.graph.outputs), batch))
        self._batch, self._version = batch, version
        self._workspace.mark(batch, version)


def _with_entry(program: Program) -> Module:
    """The program, with `enter(frame)` for a gate, and `call(frame, *ndarrays)` for ctypes."""
    module = Module(llvm.host())
    run = emit_program(module, program)
    with module.function("enter", INT32, POINTER, public=True) as code:
        code.finish(code.call(run, INT32, *code.parameters))
    arrays = [POINTER] * len(program.schedule.arguments)
    with module.function("call", INT32, POINTER, *arrays, public=True) as code:
        frame, *objects = (Pointer(parameter, POINTER) for parameter in code.parameters)
        for number, array in enumerate(objects):
            frame[Word.EXTERNAL + number] = array[int(ArrayWord.DATA)]
        code.finish(code.call(run, INT32, frame.address))
    return module


def explain(graph: Graph, form: str) -> str:
    """A graph as text, at one of the stages on its way to machine code."""
    if form == "graph":
        return format_graph(graph)
    compiled = compile_graph(graph)
    forms: dict[str, Callable[[], object]] = {
        "lowered": lambda: format_graph(compiled.lowered),
        "schedule": lambda: compiled.program.schedule,
        "llvm": lambda: _with_entry(compiled.program),
        "assembly": lambda: llvm.machine_code(str(forms["llvm"]()), llvm.host(), assembly=True),
    }
    if form not in forms:
        raise ValueError(f"The form is one of graph, {', '.join(forms)}; not {form!r}.")
    return str(forms[form]())
