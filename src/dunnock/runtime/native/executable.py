"""The native back end: a graph's machine code, bound to one model's arrays."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cpu.frame import Word
from dunnock.compiler.cpu.program import INTERRUPTED
from dunnock.compiler.cpu.threads import MAXIMUM_THREADS
from dunnock.data.arrays import aligned_copy, aligned_zeros
from dunnock.data.fields import bytes_of
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.types import Array, require
from dunnock.ops.leaves import Constant, Variable
from dunnock.runtime.executable import Executable, row_elements
from dunnock.runtime.native import llvm
from dunnock.runtime.native.background import background
from dunnock.runtime.native.code import Code, LinkedCode, code_for
from dunnock.runtime.native.pool import pool
from dunnock.runtime.native.signals import INTERRUPT_TABLE
from dunnock.runtime.native.workspace import IdleWorkspace, Scratch, Workspace
from dunnock.runtime.process_group import DistributedBatch
from dunnock.runtime.variables import versions_of
from dunnock.system.resources import require_memory

# Arrays that several executables read, and scratch. Each lives while some executable has it.
_shared: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class NativeExecutable(Executable):
    """Each call borrows one of the `idle` workspaces and a block of `scratch`, or makes another.

    By default all that read one model's weights share their scratch. If the code is given as
    `linked`, the graph need only have the right inputs and outputs.
    """

    def __init__(
        self,
        graph: Graph,
        linked: LinkedCode | None = None,
        scratch: Scratch | None = None,
        threads: int | None = None,
    ) -> None:
        super().__init__(graph)
        if linked is None:
            canonical = Canonical(_advancing_versions(graph))
            linked = LinkedCode(self._compile(canonical), canonical.key, canonical.parameters)
        self.linked, self.code, self._threads = linked, linked.code, threads or MAXIMUM_THREADS
        manifest, parameters, host = self.code.manifest, linked.parameters, llvm.host()
        leaves = {word: parameters[n] for word, n in manifest.parameters.items()}
        self.bound = {word: _array(op) for word, op in (leaves | manifest.constants).items()}
        for word, op in manifest.prepared.items():
            key = host, op.work, *(parameters[n] for n in op.parameters)
            self.bound[word] = _one_of(key, aligned_zeros, op.type.shape, op.type.dtype)
        versions = versions_of(graph.nodes)
        addresses = [version.array.ctypes.data for version in versions]
        self.bound[Word.VERSIONS] = np.array([-1, len(addresses), *addresses], "int64")
        self.bound[Word.INTERRUPTS] = INTERRUPT_TABLE
        self.idle: deque[IdleWorkspace] = deque()
        if scratch is None:
            scratch = _one_of(versions[0], deque) if versions else deque()
        self.scratch = scratch
        self.elements_per_row = manifest.row_bytes // 4 + row_elements(graph.inputs + graph.outputs)
        if self.code.functions.has_drafts:
            background.submit(self, self.code.functions.optimise)
            if pool.threads == 1:  # The draft is from when there were more.
                background.finish()

    def _compile(self, canonical: Canonical) -> Code:
        return code_for(canonical)

    def _run(self, batch: Batch, arguments: Sequence[Array]) -> list[Array]:
        for node, array in zip(self.graph.inputs, arguments, strict=True):
            # Generated code would read past an array that its owner has since reshaped.
            require(array.shape == batch.shape(node.shape), "An array changed its shape in use.")
        size = bytes_of((y.type for y in self.graph.outputs), batch)
        require_memory(size)
        outputs = [np.empty(batch.shape(y.shape), y.dtype) for y in self.graph.outputs]
        try:
            idle = self.idle.pop()
        except IndexError:
            addresses = {word: array.ctypes.data for word, array in self.bound.items()}
            idle = IdleWorkspace.of(Workspace(self.code, addresses, self._threads))
        with idle.workspace.borrowing(self.scratch):
            idle.workspace.prepare(batch, [*arguments, *outputs], size)
            fault = self._start(idle.workspace, batch)
        self.idle.append(idle)
        if fault == INTERRUPTED:  # The signal's handler didn't raise, and nothing has changed.
            return self._run(batch, arguments)
        if fault:
            self.explain_failure(self.code.manifest.checks[-fault], batch, arguments)
        return outputs

    def _start(self, workspace: Workspace, batch: Batch) -> int:
        if isinstance(batch, DistributedBatch):
            return workspace.run_in_segments(batch.group)
        return workspace.run()


def _advancing_versions(graph: Graph) -> Graph:
    """Make the graph also increment the version counters of the weights that it writes."""
    versions = (Variable(each)() for each in versions_of(leaf for leaf, _ in graph.updates))
    counts = tuple((version.node, (version + 1).node) for version in versions)
    return Graph(graph.inputs, graph.outputs, graph.updates + counts) if counts else graph


def _one_of(key: Hashable, make: Callable[..., Any], *arguments: Any) -> Any:
    """What another executable made under this key, or else a new one."""
    found = _shared.get(key)
    return _shared.setdefault(key, make(*arguments)) if found is None else found


def _array(op: Variable | Constant) -> Array:
    if isinstance(op, Constant):
        # Only the address is used, so equal bytes can be shared whatever their type.
        return _one_of(op.data, lambda: aligned_copy(op.array, op.type.dtype))
    if not isinstance(op.storage.array, np.ndarray):
        raise ValueError(
            "Code for the CPU can't read a model whose weights are on the GPU. Give both the same "
            "back end."
        )
    return op.storage.array
