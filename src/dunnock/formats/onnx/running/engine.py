"""Runs a parsed file on its own arrays."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.data.arrays import as_numbers, cast
from dunnock.data.fields import Field
from dunnock.formats.importing.blueprints import require_small
from dunnock.formats.importing.calls import Context, Entry, Initializer, TensorList
from dunnock.formats.importing.folding import FOLDED_SIZE
from dunnock.formats.importing.values import Value
from dunnock.formats.onnx import files
from dunnock.formats.onnx.imports.graphs import Names, Runner
from dunnock.formats.onnx.imports.parsing import File, Port
from dunnock.formats.onnx.imports.static_inputs import StaticSources
from dunnock.formats.operators.table import convert
from dunnock.graph import tree
from dunnock.graph.node import Graph, Placeholder
from dunnock.graph.rewrite import substitute, with_rows
from dunnock.graph.types import Array, Samples, Shape, Type, require
from dunnock.ops import scope
from dunnock.ops.tensor import Tensor
from dunnock.runtime.backends import backend_named
from dunnock.runtime.draws import Draws
from dunnock.runtime.function import Function
from dunnock.runtime.variables import Variables
from dunnock.runtime.variant import Signature, Traced
from dunnock.system.locks import new_lock


@dataclass(frozen=True)
class _Request:
    """What a trace depends on, besides the inputs' shapes."""

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    pinned: tuple[tuple[str, bytes], ...]


class Engine:
    """Imports, compiles and runs a file. A call uses at most `threads`, if that is given."""

    def __init__(self, file: File, backend: str = "native", threads: int | None = None) -> None:
        self._file, self._threads = file, threads
        if not file.graph.supported_outputs:
            file.require_supported(file.graph.outputs)
        self._static = functools.cache(lambda ys: StaticSources(file.graph, ys, _is_weight))
        self._static_inputs = sorted(self._static(tuple(file.graph.outputs)).inputs)
        self._ports = {x.name: Port.of(x) for x in file.model.graph.input}
        self._weights = Variables(new_lock(), backend_named(backend).allocate, versioned=True)
        self._numbers: dict[Initializer, int] = {}
        self._draws = Draws.from_seed(None, self._weights.allocate)
        self._finishers = _finishers(file)
        self._function = Function(self._describe, self._trace, _float_type, backend)

    def run(self, feed: Mapping[str, Any], output_names: Sequence[str] | None = None) -> list[Any]:
        """The outputs named, or all of them, for a dict with an array for each input."""
        pinned = self._values_of(feed) if self._static_inputs else None
        outputs = self._function.call(output_names, feed, pinned)
        if not self._finishers:
            return outputs
        pairs = zip(output_names or self._file.graph.outputs, outputs, strict=True)
        return [self._finishers[name](y) if name in self._finishers else y for name, y in pairs]

    def _values_of(self, feed: Mapping[str, Any]) -> bytes | None:
        """The static inputs as one argument, so that a call plan notices when they change."""
        if not isinstance(feed, Mapping):
            return None
        return b"".join([np.asarray(feed.get(name, b"")).tobytes() for name in self._static_inputs])

    def _describe(
        self, outputs: Sequence[str] | None, feed: Mapping[str, Any], _: bytes | None
    ) -> tuple[Signature, list[Any]]:
        graph, needed = self._file.graph, [x.name for x in self._file.inputs]
        require(not isinstance(outputs, str), f"The outputs are a list of names, not {outputs!r}.")
        for name in outputs or ():
            require(name in graph.outputs, f"There is no output {name!r}, only {graph.outputs}.")
        require(
            isinstance(feed, Mapping) and set(needed) <= set(feed) <= set(self._ports),
            f"Expected a dict with the inputs {needed}, got "
            + (f"{list(feed)}." if isinstance(feed, Mapping) else f"a {type(feed).__name__}."),
        )
        names, wanted = (
            tuple(name for name in self._ports if name in feed),
            outputs or graph.outputs,
        )
        values = {name: _widened(feed[name]) for name in names}
        fields = {}
        for name in names:
            port, label = self._ports[name], f"input {name!r}"
            shape = as_numbers(values[name], label).shape
            port.require_fits(shape)
            fields[name] = Field(label, Type(port.dtype, shape))
        static = self._static(tuple(wanted)).fixable(
            lambda name: name not in fields or files.can_be_pinned(fields[name].type)
        )
        pinned = []
        for name in sorted(static & fields.keys()):
            label, dtype = f"input {name!r}", self._ports[name].dtype
            pinned.append((name, cast(as_numbers(values[name], label), dtype, label).tobytes()))
        request = _Request(tuple(wanted), names, tuple(pinned))
        return Signature(tuple(fields.values()), request), [*values.values()]

    def _trace(self, request: _Request, *tensors: Tensor) -> Traced:
        self._file.require_supported(request.outputs)
        inputs = dict(zip(request.inputs, tensors, strict=True))
        given: Names = {name: Value.of(x) for name, x in inputs.items()}
        for name, data in request.pinned:
            x = inputs[name]
            given[name] = Value.constant(np.frombuffer(data, x.dtype).reshape(x.shape))
        opset, dtype = self._file.graph.opset, scope.current().float_type
        context = Context(convert, opset, dtype, hold=self._hold)
        runner = Runner(context, lambda tensor, in_node: _is_weight(tensor.array.shape, in_node))
        entries = runner.run(self._file.graph, given, request.outputs)
        return self._traced([_tensors(entry, context) for entry in entries])

    def _hold(self, stored: Initializer, order: tuple[int, ...]) -> Tensor:
        """A weight that every trace shares."""
        name = f"{self._numbers.setdefault(stored, len(self._numbers))} {order}"
        tensor = self._weights.add(name, stored.array.transpose(order), stored.array.dtype.name)
        if isinstance(held := self._weights.arrays[name], np.ndarray):  # One copy is enough.
            stored.array = held.transpose(np.argsort(order))
        return tensor

    def _traced(self, results: list[Any]) -> Traced:
        graph = Graph((), tuple(y.node for y in tree.leaves(results)))
        require_small(graph)
        if any(node.rows for node in graph.nodes):  # A scan needs a batch, so give it one of 1.
            inputs = tuple(node for node in graph.nodes if isinstance(node.op, Placeholder))
            single = with_rows(Graph(inputs, graph.outputs), {Samples(): Samples(1)})
            outputs = substitute(single.outputs, dict(zip(single.inputs, inputs, strict=True)))
            results = tree.refill(results, (_only_row(Tensor(node)) for node in outputs))
        return self._draws.traced(results)


def _is_weight(shape: Shape, in_node: bool) -> bool:
    return math.prod(shape) > FOLDED_SIZE


def _widened(x: Any) -> Any:
    """NumPy has no bfloat16 of its own, and doesn't count the onnx package's among its floats."""
    return x.astype("float32") if isinstance(x, np.ndarray) and x.dtype.name == "bfloat16" else x


def _float_type(signature: Signature) -> str:
    return (
        "float64" if any(each.type.dtype == "float64" for each in signature.fields) else "float32"
    )


def _tensors(entry: Entry, context: Context) -> Any:
    if isinstance(entry, TensorList):
        return [item.in_order().tensor for item in entry.items]
    return context.value(entry).in_order().tensor


def _only_row(y: Tensor) -> Tensor:
    return y.sum(0).astype(y.dtype) if y.rows else y


def _finishers(file: File) -> dict[str, Callable[[Any], Any]]:
    """What Python must do to the outputs that aren't arrays of a type that we compute in."""
    found: dict[str, Callable[[Any], Any]] = {}
    for y in map(Port.of, file.model.graph.output):
        with contextlib.suppress(ValueError):  # It is no tensor, or `run` will refuse it.
            if (dtype := files.numpy_type(y.element_type)) != y.dtype:
                found[y.name] = functools.partial(np.asarray, dtype=dtype)
    maps = {}
    for node in file.graph.nodes:
        operator = node.operator
        if operator.op_type == "ZipMap" and node.attributes:
            maps[operator.output[0]] = functools.partial(_zipped, *node.attributes.values())
        elif operator.op_type == "Identity" and operator.input[0] in maps:
            maps[operator.output[0]] = maps[operator.input[0]]
    return found | maps


def _zipped(labels: Sequence[Any], rows: Array) -> list[dict[Any, float]]:
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(rows).tolist()]
