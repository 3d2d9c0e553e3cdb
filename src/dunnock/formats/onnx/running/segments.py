"""Imports as much of a graph as can be one program, for inputs of some patterns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any

import numpy as np

from dunnock.formats.importing.blueprints import require_small
from dunnock.formats.importing.calls import (
    Context,
    Entry,
    Initializer,
    Pairwise,
    TensorList,
    TooLargeError,
)
from dunnock.formats.importing.element_types import code_of, dtype_of, is_narrow
from dunnock.formats.importing.folding import FOLDED_SIZE, DataDependentError, UnknownExtentError
from dunnock.formats.importing.values import Value, reshaped
from dunnock.formats.onnx.imports.graphs import Names, Runner
from dunnock.formats.onnx.running.flow import Flow, Numbers
from dunnock.formats.onnx.running.literal_converter import LiteralConverter
from dunnock.formats.onnx.running.patterns import Contents, Pattern, Patterns, contents_of
from dunnock.graph.node import Graph
from dunnock.graph.rewrite import substitute, with_rows
from dunnock.graph.types import MAXIMUM_LENGTH, Samples, Shape, Steps, Type
from dunnock.ops import control, leaves, random, scope
from dunnock.ops.tensor import Tensor

Hold = Callable[[Initializer, tuple[int, ...]], Tensor]


@dataclass(frozen=True)
class Arrangement:
    """How to turn a program's result, whose axes are (samples, time, ...), into the file's."""

    hides_samples: bool = False  # The file has no batch axis here, so the samples are equal.
    order: tuple[int, ...] | None = None
    merged: slice | None = None  # These axes are one.
    narrow: int | None = None


@dataclass(frozen=True)
class Segment:
    """The nodes that one program runs, and how it meets the values around it."""

    nodes: Numbers
    inputs: Patterns
    lengths: dict[str, range]  # The valid sizes of each open length.
    outputs: dict[str, Arrangement | list[Arrangement]]
    draws: bool  # If so, its last input is a random key.
    inner_values: list[tuple[str, tuple[int, ...], Contents | None]]  # For `History.note`.


def is_weight(shape: Shape, in_node: bool) -> bool:
    return math.prod(shape) > FOLDED_SIZE


def import_segment(
    flow: Flow, nodes: Numbers, patterns: Patterns, hold: Hold, *, strict: bool = False
) -> tuple[Segment, Graph] | None:
    """The most of `nodes` that can be converted, if any can.

    A node is left out if it depends on data for a shape, is a loop too long to unroll, or can't
    take an open axis. Any other error is raised, and if `strict` those are too.
    """
    wide = any(x.dtype == "float64" for x in patterns.values())
    with scope.entered(scope.Scope("float64" if wide else "float32")):
        importer = _Importer(flow, patterns, hold, strict)
        taken = importer.trim(nodes, importer.convert(nodes))
        return importer.segment(nodes, taken) if taken else None


class _Importer:
    def __init__(self, flow: Flow, patterns: Patterns, hold: Hold, strict: bool) -> None:
        self._flow, self._patterns, self._strict = flow, patterns, strict
        self._inputs = {name: _input(x) for name, x in patterns.items() if len(x.times) < 2}
        self._names: Names = {name: _pinned(x, patterns[name]) for name, x in self._inputs.items()}
        self._is_open = any(len(x.fixed) < len(x.extents) for x in patterns.values())
        self._converter = LiteralConverter(any(x.batch is not None for x in patterns.values()))
        tensors = [x.tensor for x in self._inputs.values()]
        dtype = scope.current().float_type
        self._context = Context(self._converter, flow.graph.opset, dtype, tensors, hold=hold)
        self._context.speculates = False
        self._runner = Runner(self._context, lambda x, in_node: is_weight(x.array.shape, in_node))
        self._needed = set(flow.outputs).union(*flow.reads)

    def convert(self, nodes: Sequence[int]) -> Numbers:
        """The nodes that convert. One that needs an unknown length is retried after the others."""
        taken, flow = [], self._flow
        while nodes:
            later, layouts, awaits_layout = [], len(self._context.layouts), False
            for number in nodes:
                if not all(x in self._names or flow.is_constant(x) for x in flow.reads[number]):
                    later.append(number)
                    continue
                try:
                    for each in (*flow.constants_for(flow.reads[number], self._names), number):
                        self._convert(each)
                    taken.append(number)
                except ValueError as error:
                    needs_python = _is_from(error, DataDependentError | TooLargeError)
                    if self._strict or not (self._is_open or needs_python):
                        raise
                    if _is_from(error, UnknownExtentError):
                        awaits_layout = True
                        later.append(number)
            nodes = later if awaits_layout and len(self._context.layouts) > layouts else []
        return tuple(sorted(taken))

    def _convert(self, number: int) -> None:
        node = self._flow.nodes[number]
        graph = self._flow.graph.part([node], self._flow.reads[number])
        names = [name for name in node.operator.output if name in self._needed]
        self._names.update(zip(names, self._runner.run(graph, self._names, names), strict=True))

    def trim(self, nodes: Numbers, taken: Numbers) -> Numbers:
        """Drop the nodes whose results a later step needs but no array can hold, such as scores."""
        flow, kept = self._flow, []
        later = set(flow.outputs).union(*(flow.reads[n] for n in set(nodes) - set(taken)))
        for number in reversed(taken):
            results = later.intersection(flow.nodes[number].operator.output)
            if all(self._arrays(self._names[name]) is not None for name in results):
                kept.append(number)
            else:
                later |= flow.reads[number]
        return tuple(kept[::-1])

    def _arrays(self, entry: Entry | None) -> list[tuple[Tensor, Arrangement]] | None:
        if entry is None or isinstance(entry, Pairwise):
            return None
        items = entry.items if isinstance(entry, TensorList) else [self._context.value(entry)]
        found = [*map(_arranged, items)]
        return None if None in found else [each for each in found if each]

    def segment(self, nodes: Numbers, taken: Numbers) -> tuple[Segment, Graph]:
        flow = self._flow
        made = [name for n in taken for name in flow.nodes[n].operator.output if name]
        live = set(flow.live(tuple(sorted(set(nodes) - set(taken))))).intersection(made)
        outputs: dict[str, Any] = {}
        tensors: list[Tensor] = []
        for name in dict.fromkeys(name for name in (*flow.outputs, *made) if name in live):
            arrays = self._arrays(entry := self._names[name]) or []
            tensors += [tensor for tensor, _ in arrays]
            outputs[name] = (
                [x for _, x in arrays] if isinstance(entry, TensorList) else arrays[0][1]
            )

        # A program for the whole graph takes the whole feed, so that its call plans check it.
        read = set(flow.inputs if taken == flow.work else ()).union(*(flow.reads[n] for n in taken))
        inputs = {name: x.tensor for name, x in self._inputs.items() if name in read}
        graph = Graph(tuple(x.node for x in inputs.values()), tuple(y.node for y in tensors))
        require_small(graph)
        if not any(x.rows for x in inputs.values()):
            graph = _for_one_sample(graph)
            outputs = {name: _without_samples(y) for name, y in outputs.items()}
        if draws := control.has_draws(graph.nodes):
            key = leaves.placeholder(Type("int32", ()))
            graph = Graph((*graph.inputs, key.node), graph.outputs)
            graph = control.bind(graph, training=False, key=random.mix(key, 0))
        patterns = {name: self._patterns[name] for name in inputs}
        inner = [] if self._is_open else [*self._inner_values(made)]
        return Segment(taken, patterns, self._lengths(patterns), outputs, draws, inner), graph

    def _lengths(self, patterns: Patterns) -> dict[str, range]:
        """The valid sizes of each open length: no layout is empty, and no table is overrun."""
        found = {}
        for source in {x.extents[axis] for x in patterns.values() for axis in x.times}:
            least = (x.shortest_source() for x in self._context.layouts if x.source == source)
            limits = self._converter.longest.items()
            beyond = (x.shortest_source(n + 1) for x, n in limits if x.source == source)
            found[str(source)] = range(max(least), min(beyond, default=MAXIMUM_LENGTH))
        return found

    def _inner_values(self, names: Sequence[str]) -> Iterator[tuple[str, Shape, Contents | None]]:
        for name in names:
            if isinstance(y := self._names.get(name), Value):
                op, contents = y.tensor.node.op, None
                if isinstance(op, leaves.Constant) and op.type.row_size <= FOLDED_SIZE:
                    contents = contents_of(op.array)
                yield name, y.shape, contents


def input_type(x: Pattern) -> Type:
    rows: list[Any] = [Steps(str(x.extents[axis])) for axis in x.times]
    rows = rows or [Samples()] * (x.batch is not None)
    return Type(dtype_of(code_of(x.dtype)), (*rows, *(x.extents[axis] for axis in x.fixed)))


def _input(x: Pattern) -> Value:
    code, time = code_of(x.dtype), min(x.times, default=None)
    tensor = leaves.placeholder(input_type(x))
    return Value(tensor, x.fixed, x.batch, time, narrow=code if is_narrow(code) else None)


def _pinned(x: Value, pattern: Pattern) -> Value:
    if pattern.contents is None:
        return x
    return x.with_tensor(leaves.constant(np.reshape(pattern.contents, x.shape), x.dtype))


def _is_from(error: BaseException | None, kind: type | UnionType) -> bool:
    return error is not None and (isinstance(error, kind) or _is_from(error.__cause__, kind))


def _arranged(y: Value) -> tuple[Tensor, Arrangement] | None:
    merged, narrow = None, y.narrow
    if y.batch is not None and y.is_merged:
        merged = slice(y.batch, y.batch + len(y.unmerged_shape) - y.ndim + 1)
        y = reshaped(y, y.unmerged_shape)
    y = y.with_fixed_time().in_order()
    if isinstance(y.tensor.rows, Steps) != (y.time is not None):
        return None
    axes = [axis for axis in (y.batch, y.time, *y.fixed) if axis is not None]
    order = None if axes == sorted(axes) else tuple(np.argsort(axes).tolist())
    return y.tensor, Arrangement(bool(y.tensor.rows) and y.batch is None, order, merged, narrow)


def _without_samples(y: Arrangement | list[Arrangement]) -> Any:
    return [*map(_without_samples, y)] if isinstance(y, list) else Arrangement(narrow=y.narrow)


def _for_one_sample(graph: Graph) -> Graph:
    """A scan needs a batch, so one whose inputs have no rows gets a batch of 1."""
    if not any(node.rows for node in graph.nodes):
        return graph
    single = with_rows(graph, {Samples(): Samples(1)})
    outputs = map(
        Tensor, substitute(single.outputs, dict(zip(single.inputs, graph.inputs, strict=True)))
    )
    rowless = (y.sum(0).astype(y.dtype) if y.rows else y for y in outputs)
    return Graph(graph.inputs, tuple(y.node for y in rowless))
