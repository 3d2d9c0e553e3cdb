"""An ONNX graph as tensor code."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, Collection, Container, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dunnock.formats.importing.calls import (
    Context,
    Entry,
    Initializer,
    OpCall,
    TooLargeError,
    unused_name,
)
from dunnock.formats.importing.element_types import cast_to, code_of, is_narrow
from dunnock.formats.importing.folding import UnknownExtentError
from dunnock.formats.importing.values import MAXIMUM_TENSOR, Value
from dunnock.formats.onnx.files import onnx
from dunnock.formats.onnx.imports.parsing import OnnxGraph, OnnxNode
from dunnock.graph.types import LayoutError, require

Names = MutableMapping[str, Entry | None]
# The ops whose result can be outside the range of their operands' type.
_OVERFLOWING = {
    *("Abs", "Add", "BitwiseNot", "CumProd", "CumSum", "Div", "Einsum", "Gemm", "MatMul", "Mul"),
    *("Neg", "Pow", "PRelu", "ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
    *("BitShift", "ScatterElements", "ScatterND", "Shrink", "Sub"),
}


@dataclass
class Runner:
    """Converts a graph's nodes in order.

    `is_weight(tensor, in_node)` says whether a stored float is a weight, and not a constant.
    `in_node` is true if a Constant node holds it, and false for an initialiser.
    """

    context: Context
    is_weight: Callable[[Initializer, bool], bool]
    _entries: dict[Initializer, Entry] = field(default_factory=dict)

    def run(self, graph: OnnxGraph, given: Names, outputs: Sequence[str]) -> list[Entry]:
        """`given` has the graph's inputs, and the names of any graph around it."""
        nodes, needed = graph.needed(outputs)
        fed = given.maps[0] if isinstance(given, ChainMap) else given  # These override defaults.
        stored = [name for name in graph.stored if name in needed and name not in fed]
        own: Names = {name: self._stored(graph.tensor(name), False) for name in stored}
        names, outer = ChainMap(own, given), self.context.opset
        for name, code in graph.element_types.items():
            if is_narrow(code) and name in names:
                own[name] = _typed(names[name], code)
        self.context.opset = graph.opset
        while nodes:
            nodes = self._convert_all(nodes, names, needed)
        self.context.opset = outer
        require_defined(outputs, names)
        results = [names[name] for name in outputs]
        require(None not in results, "An output is one of the inputs that were left out.")
        return [y for y in results if y is not None]

    def _convert_all(
        self, nodes: list[OnnxNode], names: ChainMap[str, Any], needed: Collection[str]
    ) -> list[OnnxNode]:
        """Returns the nodes deferred because they use a length whose layout a later node makes."""
        later, missing, known = [], set[str](), len(self.context.layouts)
        first_error: ValueError | None = None
        for node in nodes:
            try:
                if missing.isdisjoint(node.reads):
                    self._convert(node, names, needed)
                    continue
            except LayoutError:
                raise  # The tracer ties the two inputs together, and tries again.
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                kind = TooLargeError if isinstance(error, TooLargeError) else ValueError
                located = kind(f"{node.description}: {error}")
                if not isinstance(error, UnknownExtentError):
                    raise located from error
                first_error = first_error or located
            later.append(node)
            missing.update(node.operator.output)
        if first_error and len(self.context.layouts) == known:
            raise first_error
        return later

    def _stored(self, tensor: Initializer, in_node: bool) -> Entry:
        if tensor not in self._entries:
            array = tensor.array
            self.context.allowance += 2 * array.size
            weight = array.dtype.kind == "f" and array.size and self.is_weight(tensor, in_node)
            self._entries[tensor] = tensor if weight else Value.constant(array)
        return self._entries[tensor]

    def _convert(self, node: OnnxNode, names: ChainMap[str, Any], needed: Collection[str]) -> None:
        self.context.count()
        operator = node.operator
        require_defined(filter(None, operator.input), names)
        operands = [names[name] if name else None for name in operator.input]
        results = self._results(node, operands, names, needed)
        for name in operator.output[len(results) :]:
            require(not name or name not in needed, f"Its output {name!r} is not supported.")
        for name, result in zip(operator.output, results, strict=False):
            require(not name or name not in names.maps[0], f"{name!r} is defined twice.")
            if isinstance(result, Value) and result.tensor.type.row_size > MAXIMUM_TENSOR:
                raise ValueError(f"A result of shape {result.shape} is too large.")
            names[name] = result
        weights = [operand.name for operand in operands if isinstance(operand, Initializer)]
        if weights and isinstance(y := results[0], Value) and y.tensor.rows:
            name = weights[0].rpartition(".")[0] or str(node.name or operator.output[0])
            layers = self.context.layers
            layers[unused_name(name, layers)] = operator.op_type, y.tensor

    def _results(
        self, node: OnnxNode, operands: list[Entry | None], names: Names, needed: Collection[str]
    ) -> Sequence[Entry | None]:
        if not node.has_converter:
            return self._call(node, operands, needed)
        if node.constant:
            return [_typed(self._stored(node.constant, True), node.element_type(0, ()))]
        bodies = {name: _Subgraph(self, graph, names) for name, graph in node.bodies.items()}
        results = OpCall(node.operator, operands, node.attributes | bodies, self.context).results()
        if bodies:
            return results
        types = [x.narrow if isinstance(x, Value) else None for x in operands]
        results = [_typed(y, node.element_type(n, types)) for n, y in enumerate(results)]
        return [*map(_wrapped, results)] if node.operator.op_type in _OVERFLOWING else results

    def _call(
        self, node: OnnxNode, operands: list[Entry | None], needed: Collection[str]
    ) -> list[Entry | None]:
        """The results of an op that is defined as a function of others."""
        graph = node.definition([*map(_type_of, operands)])
        pairs = list(zip(graph.outputs, node.operator.output, strict=False))
        wanted = [inner for inner, outer in pairs if outer in needed]
        unknown = graph.unsupported(wanted)
        require(not unknown, f"These ops are not supported: {', '.join(unknown)}.")
        given: Names = dict.fromkeys(graph.inputs) | dict(zip(graph.inputs, operands, strict=False))
        results = dict(zip(wanted, self.run(graph, given, wanted), strict=True))
        return [results.get(inner) for inner, _ in pairs]


@dataclass
class _Subgraph:
    runner: Runner
    graph: OnnxGraph
    names: Names

    @property
    def outputs(self) -> Sequence[str]:
        return self.graph.outputs

    def condition_only(self) -> _Subgraph:
        graph, kept = copy.copy(self.graph), self.graph.outputs[:1]
        states = list(zip(graph.inputs[2:], graph.outputs[1:], strict=False))
        while True:
            graph.nodes, needed = self.graph.needed(kept)
            graph.outputs = [kept[0], *(new if old in needed else old for old, new in states)]
            if not (more := [new for old, new in states if old in needed and new not in kept]):
                return replace(self, graph=graph)
            kept += more

    def __call__(self, inputs: Sequence[Entry]) -> list[Entry]:
        graph, context = self.graph, self.runner.context
        context.count()
        require(len(graph.inputs) == len(inputs), f"Its graph must have {len(inputs)} inputs.")
        layers = dict(context.layers)
        own: Names = dict(zip(graph.inputs, inputs, strict=True))
        outputs = self.runner.run(graph, ChainMap(own, self.names), graph.outputs)
        context.layers = layers  # What is inside a loop has no value outside it.
        return outputs


def _typed(entry: Any, code: int | None) -> Any:
    narrow = code if code and is_narrow(code) else None
    differs = isinstance(entry, Value) and entry.narrow != narrow
    return replace(entry, narrow=narrow) if differs else entry


def _wrapped(y: Entry) -> Entry:
    """Narrow integers wrap. Narrow floats keep the extra digits, as in ONNX Runtime."""
    if isinstance(y, Value) and y.narrow and not y.tensor.is_float:
        return y.with_tensor(cast_to(y.tensor, y.narrow))
    return y


def require_defined(names: Iterable[str], defined: Container[str]) -> None:
    for name in names:
        if name not in defined:
            raise ValueError(
                f"{name!r} is missing, or is part of a cycle: nothing earlier gives it."
            )


def _type_of(entry: Entry | None) -> Any:
    known = entry.array if isinstance(entry, Initializer) else entry
    if not isinstance(known, Value | np.ndarray):
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in known.shape]
    return onnx.helper.make_tensor_type_proto(code_of(str(known.dtype)), shape)
