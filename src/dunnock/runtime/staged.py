"""A graph that no single program can run: compiled stages, with Python between them.

Python calls the ops that have no kernel, and drives the loops that a back end's code can't hold.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dunnock.compiler.passes.iteration import FEW_PASSES
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node, ancestors
from dunnock.graph.pairs import Pairs
from dunnock.graph.rewrite import nested_nodes, rewrite, row_types, substitute
from dunnock.graph.types import Array, Steps, Type
from dunnock.graph.verify import fixed_samples
from dunnock.ops import leaves
from dunnock.ops.control import Check
from dunnock.ops.loop import Iterate, stacked_shape
from dunnock.ops.primitive import View
from dunnock.ops.scan import Result, results_of
from dunnock.runtime.executable import Executable

Stage = Callable[..., Sequence[Array]]  # Of a batch and arrays.


class Compiler(NamedTuple):
    lower: Callable[[Graph], Graph]
    compile: Callable[[Graph], Executable]


def needs_python(graph: Graph) -> Node | None:
    """A node that has no kernel, if there is one."""
    return next((node for node in nested_nodes(graph.nodes) if node.op.runs_in_python), None)


def require_kernels(graph: Graph, action: str) -> None:
    if node := needs_python(graph):
        # Name an op that the user called, and not the determinant that checks a solve's matrix.
        unchecked = rewrite(graph, lambda x: x.inputs[0] if isinstance(x.op, Check) else None)
        node = needs_python(unchecked) or node
        what = "loop" if isinstance(node.op, Iterate) else node.op.name
        raise ValueError(
            f"Python runs a {what} in this model or function, so it can't be {action}."
        )


def compile_in_stages(graph: Graph, compiler: Compiler) -> Executable:
    return StagedExecutable(graph, compiler) if needs_python(graph) else compiler.compile(graph)


class StagedExecutable(Executable):
    """Only the last stage writes variables, so a call still makes every update or none."""

    def __init__(self, graph: Graph, compiler: Compiler) -> None:
        super().__init__(graph)
        self._compiler = compiler
        self._stages: list[tuple[Stage, Sequence[Node], Sequence[Node]]] = []
        self._known = set(graph.inputs)
        levels, by_level = _levels(graph), defaultdict(list)
        for node in filter(_is_in_python, graph.nodes):
            by_level[levels[node]].append(node)
        for level, in_python in sorted(by_level.items()):
            later = [x for node in levels if levels[node] > level for x in node.inputs]
            stored = [x for x in _bases([*later, *graph.roots]) if levels[x] == level]
            operands = [x for node in in_python for x in node.inputs]
            self._add_compiled([x for x in operands + stored if not _is_in_python(x)])
            for node in in_python:
                self._add_python(node)
        self._add_compiled(graph.outputs, graph.updates)

    def _add_compiled(
        self, wanted: Sequence[Node], updates: Sequence[tuple[Node, Node]] = ()
    ) -> None:
        outputs = [node for node in dict.fromkeys(wanted) if node not in self._known]
        roots = [*outputs, *(value for _, value in updates)]
        if not roots:
            return
        inputs = [node for node in ancestors(roots, stop=self._known) if node in self._known]
        holes = {node: leaves.placeholder(node.type).node for node in inputs}
        new = substitute(roots, holes)
        pairs = zip((leaf for leaf, _ in updates), new[len(outputs) :], strict=True)
        graph = Graph(tuple(holes.values()), tuple(new[: len(outputs)]), tuple(pairs))
        self._stages.append((_compiled(graph, self._compiler), inputs, outputs))
        self._known.update(outputs)

    def _add_python(self, node: Node) -> None:
        op, results = node.op, self.graph.users[node] if node.type.parts else [node]
        run = _loop(op, self._compiler) if isinstance(op, Iterate) else op.evaluate

        def stage(batch: Batch, *operands: Array) -> list[Array]:
            with np.errstate(all="ignore"):
                found = run(batch, *operands)
            return [
                np.require(
                    found[y.op.index] if isinstance(y.op, Result) else found, y.dtype, ["C", "A"]
                )
                for y in results
            ]

        self._stages.append((stage, node.inputs, results))
        self._known.update(results)

    def _run(self, batch: Batch, arguments: Sequence[Array]) -> list[Array]:
        values = dict(zip(self.graph.inputs, arguments, strict=True))
        for stage, inputs, outputs in self._stages:
            values.update(zip(outputs, stage(batch, *[values[x] for x in inputs]), strict=True))
        return [values[y].copy() for y in self.graph.outputs]


def _is_in_python(node: Node) -> bool:
    """A scan that holds such an op has no kernel either."""
    return any(each.op.runs_in_python for each in nested_nodes([node]))


def _levels(graph: Graph) -> dict[Node, int]:
    """For each node, how many times Python must run before it."""
    levels: dict[Node, int] = {}
    after: dict[Node, int] = {}
    for node in graph.nodes:
        levels[node] = max((after[x] for x in node.inputs), default=0)
        after[node] = levels[node] + _is_in_python(node)
    return levels


def _bases(nodes: Sequence[Node]) -> list[Node]:
    """What to store for a later stage. It recomputes views, constants and attention's pairs."""
    found, pending = dict[Node, None](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += node.inputs if _is_recomputed(node) and not _is_in_python(node) else ()
    return [node for node in found if not _is_recomputed(node)]


def _is_recomputed(node: Node) -> bool:
    return (
        bool(isinstance(node.op, View) or isinstance(node.rows, Pairs) or node.type.parts)
        or not node.inputs
    )


def _compiled(graph: Graph, compiler: Compiler) -> Stage:
    """A lowered graph's stage. Only inputs can give lengths, so each layout gets an empty one."""
    rows = (x for node in graph.nodes for x in row_types(node) if isinstance(x, Steps))
    layouts = dict.fromkeys(Steps(x.source, x.samples) for x in rows if isinstance(x.source, str))
    markers = [leaves.placeholder(Type("bool", (layout, 0))).node for layout in layouts]
    graph = dataclasses.replace(graph, inputs=(*graph.inputs, *markers))
    executable, count = compile_in_stages(graph, compiler), fixed_samples(graph)

    def stage(batch: Batch, *arrays: Array) -> Sequence[Array]:
        own = batch.of_size(count)
        return executable(own, *arrays, *(np.empty((own.size(x), 0), bool) for x in layouts))

    return stage


def _loop(op: Iterate, compiler: Compiler) -> Stage:
    """Each call runs as many passes as it can: all, if the loop needed only a batch of its own."""
    if not needs_python(whole := compiler.lower(_alone(op))):
        return _compiled(whole, compiler)
    passes = None
    if op.stops:
        passes = compiler.lower(_alone(dataclasses.replace(op, length=FEW_PASSES)))
    if passes is None or needs_python(passes):
        passes = compiler.lower(op.body)
    body = _compiled(passes, compiler)
    return lambda batch, *operands: op.run(functools.partial(body, batch), batch, operands)


def _alone(op: Iterate) -> Graph:
    """The graph that is just this loop."""
    carries, xs, captured = op.split([x.type for x in op.body.inputs])
    stacked = [x.with_shape(stacked_shape(x, op.length)) for x in xs]
    inputs = [leaves.placeholder(each).node for each in carries + stacked + captured]
    return Graph(tuple(inputs), tuple(results_of(Node(op, *inputs))))
