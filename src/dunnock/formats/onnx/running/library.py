"""A session's programs, which share its weights and its scratch, and are kept on disk.

An entry is found by the file's digest and the inputs' patterns, and names the code and the weights.
So loading one converts no nodes, and a program in memory holds no graph.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dunnock.formats.importing.calls import Initializer
from dunnock.formats.onnx.imports.parsing import File
from dunnock.formats.onnx.running.flow import Flow, Numbers
from dunnock.formats.onnx.running.patterns import Patterns
from dunnock.formats.onnx.running.programs import Program
from dunnock.formats.onnx.running.segments import Segment, import_segment
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Op
from dunnock.graph.rewrite import inline
from dunnock.graph.types import Array, Samples, Type
from dunnock.ops import leaves
from dunnock.ops.primitive import Primitive
from dunnock.ops.tensor import Tensor
from dunnock.runtime.backend import Backend
from dunnock.runtime.backends import backend_named
from dunnock.runtime.code_cache import source_digest
from dunnock.runtime.native import cache, llvm
from dunnock.runtime.native.backend import HostBackend
from dunnock.runtime.native.code import LinkedCode, cached_code
from dunnock.runtime.native.executable import NativeExecutable
from dunnock.runtime.variables import Variables
from dunnock.system.locks import new_lock

_LARGEST_INLINE_BYTES = 2**14  # A larger constant has an entry of its own, which programs share.


class Request(NamedTuple):
    """A program for as many of `nodes` as one of the `options` allows. `place` names the flow."""

    flow: Flow
    place: str
    nodes: Numbers
    options: Sequence[Patterns]
    whole: bool = False  # Whether a length may be open only if all the nodes can take that.
    strict: bool = False


class _Weight(NamedTuple):
    name: str
    order: tuple[int, ...]


class _Table(NamedTuple):
    type: Type
    digest: str


class _Entry(NamedTuple):
    segment: Segment
    outputs: list[Type]
    samples: int | None
    code: str
    parameters: list[Any]


@dataclass(frozen=True)
class _Output(Primitive):
    """A result of cached code. Its graph is imported again only to explain a failed check."""

    name = "output"
    type: Type
    graph: Callable[[], Graph] = field(repr=False)

    def infer(self, *operands: Type) -> Type:
        return self.type

    def evaluate(self, batch: Batch, *operands: Array) -> Array:
        graph = self.graph()
        evaluate(graph, batch, operands[: len(graph.inputs)])  # It raises, naming the value.
        return np.zeros(batch.shape(self.type.shape), self.type.dtype)


class Library:
    def __init__(self, file: File, backend: str, threads: int | None) -> None:
        self._backend = backend_named(backend)
        self._weights = Variables(new_lock(), self._backend.allocate, versioned=True)
        self._numbers: dict[Initializer, int] = {}
        self._sources: dict[Op, tuple[Initializer, tuple[int, ...]]] = {}
        self._tables: weakref.WeakValueDictionary[_Table, Any] = weakref.WeakValueDictionary()
        self._native = functools.partial(NativeExecutable, scratch=deque(), threads=threads)
        self._is_native = getattr(self._backend, "executable", None) is NativeExecutable
        if self._is_native:
            self._backend = self._native_backend(None)
            sources = source_digest() + source_digest(("formats",))
            self._origin = llvm.cache_key(llvm.host(), sources + _digest(file))

    def program(self, request: Request) -> Program | None:
        """From the disk, or else imported and compiled. There is none if no node converts."""
        with contextlib.suppress(KeyError):
            return self.saved(request)
        program = self.imported(request)
        if not self._is_native:
            return program
        try:
            entry = program and self._entry(request.flow, program)
        except KeyError:  # It has a part that runs in Python, or a weight with no name here.
            return program
        cache.write(self._key(request), pickle.dumps(entry))
        return entry and self._linked(request, entry)

    def saved(self, request: Request) -> Program | None:
        """Raises `KeyError` unless some process has made it."""
        data = cache.read(self._key(request)) if self._is_native else None
        if data is None:
            raise KeyError(request.place)
        entry = pickle.loads(data)
        return entry and self._linked(request, entry)

    def imported(self, request: Request) -> Program | None:
        """The program with its graph, which can be explained and profiled."""
        if not (best := self._import(request)):
            return None
        segment, graph = best
        return Program(
            segment, lambda *xs: [*map(Tensor, inline(graph, [x.node for x in xs]))], self._backend
        )

    def _import(self, request: Request) -> tuple[Segment, Graph] | None:
        best = None
        for option in request.options:
            flow, nodes = request.flow, request.nodes
            found = import_segment(flow, nodes, option, self._hold, strict=request.strict)
            if found and found[0].nodes == nodes:
                return found
            allowed = not (request.whole and any(x.times for x in option.values()))
            if found and allowed and (not best or len(found[0].nodes) > len(best[0].nodes)):
                best = found
        return best

    def _hold(self, stored: Initializer, order: tuple[int, ...]) -> Tensor:
        name = f"{self._numbers.setdefault(stored, len(self._numbers))} {order}"
        if name not in self._weights.tensors:
            tensor = self._weights.add(name, stored.array.transpose(order), stored.array.dtype.name)
            self._sources[tensor.node.op] = stored, order
            if isinstance(held := self._weights.arrays[name], np.ndarray):  # One copy is enough.
                stored.array = held.transpose(np.argsort(order))
        return self._weights.tensors[name]

    def _entry(self, flow: Flow, program: Program) -> _Entry:
        variant = program.function.variant(program.signature)
        if not isinstance(executable := variant.executable, NativeExecutable):
            raise KeyError(executable)
        parameters = [self._reference(flow, op) for op in executable.linked.parameters]
        outputs = [y.type for y in variant.graph.outputs]
        return _Entry(
            program.segment, outputs, variant.fixed_samples, executable.linked.key, parameters
        )

    def _reference(self, flow: Flow, op: leaves.Variable | leaves.Constant) -> Any:
        if isinstance(op, leaves.Variable):
            stored, order = self._sources[op]
            if flow.initializer(stored.name) is not stored:
                raise KeyError(stored.name)
            return _Weight(stored.name, order)
        if len(op.data) <= _LARGEST_INLINE_BYTES:
            return op
        table = _Table(op.type, hashlib.sha256(op.data).hexdigest())
        if self._tables.setdefault(table, op) is op:
            cache.write(table.digest, op.data)
        return table

    def _parameter(self, flow: Flow, reference: Any) -> Any:
        if isinstance(reference, _Weight):
            stored = flow.initializer(reference.name)
            assert stored is not None
            return self._hold(stored, reference.order).node.op
        if not isinstance(reference, _Table):
            return reference
        if found := self._tables.get(reference):
            return found
        if (data := cache.read(reference.digest)) is None:
            raise KeyError(reference.digest)
        return self._tables.setdefault(reference, leaves.Constant(reference.type, data))

    def _linked(self, request: Request, entry: _Entry) -> Program:
        parameters = [self._parameter(request.flow, each) for each in entry.parameters]
        linked = LinkedCode(cached_code(entry.code), entry.code, parameters)

        @functools.cache
        def graph() -> Graph:
            program = self.imported(request)
            assert program is not None
            return program.function.variant(program.signature).graph

        def body(*inputs: Tensor) -> list[Tensor]:
            batch = [leaves.zeros((Samples(entry.samples),))] if entry.samples else []
            return [_Output(type, graph)(*inputs, *batch) for type in entry.outputs]

        return Program(entry.segment, body, self._native_backend(linked))

    def _native_backend(self, linked: LinkedCode | None) -> Backend:
        assert isinstance(self._backend, HostBackend)
        return replace(self._backend, executable=functools.partial(self._native, linked=linked))

    def _key(self, request: Request) -> str:
        described = repr((self._origin, *request[1:]))
        return hashlib.sha256(described.encode()).hexdigest()


def _digest(file: File) -> str:
    """A hash of the file's message, and of the tensors whose bytes are not in that."""
    main, digest = file.graph, hashlib.sha256(file.model.SerializeToString())
    nodes = list(main.all_nodes())
    for graph in (main, *(body for node in nodes for body in node.bodies.values())):
        for name in (name for name, x in graph.stored.items() if not x.HasField("raw_data")):
            with contextlib.suppress(ValueError):  # It is an error only if something needs it.
                digest.update(np.ascontiguousarray(graph.tensor(name).array).data)
    for node in nodes:
        if node.tensor is not None and node.tensor.external_data and node.constant:
            digest.update(np.ascontiguousarray(node.constant.array).data)
    return digest.hexdigest()
