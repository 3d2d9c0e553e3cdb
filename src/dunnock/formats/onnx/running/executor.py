"""Runs a graph in steps: programs where it can, and NumPy for the ops between them.

Most graphs are one program. One ends at an op whose result's shape depends on data, or that can't
take an open axis. That op runs in NumPy, with the cheap ops after it, and the next program starts
at the first op that is worth compiling. Each step is chosen when a call first needs it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dunnock.formats.importing.element_types import code_of
from dunnock.formats.onnx import files
from dunnock.formats.onnx.imports.parsing import OnnxNode
from dunnock.formats.onnx.imports.static_inputs import StaticSources
from dunnock.formats.onnx.running import control, numpy_ops
from dunnock.formats.onnx.running.flow import Flow, Numbers
from dunnock.formats.onnx.running.library import Library, Request
from dunnock.formats.onnx.running.patterns import (
    History,
    Pattern,
    Patterns,
    Sizes,
    Values,
    contents_of,
    matched,
    opened,
)
from dunnock.formats.onnx.running.programs import Program
from dunnock.formats.onnx.running.segments import is_weight
from dunnock.graph.types import require
from dunnock.system.locks import new_lock

_MOST_STEPS = 64  # For each stage. A program that is dropped comes back from the disk.


@dataclass(eq=False)
class _Stage:
    """A point in a call: the nodes that remain, and the steps that have been taken from here."""

    nodes: Numbers
    live: list[str]
    steps: tuple[_Step, ...] = ()
    # For each operand that decides a shape or a branch: the live values that it depends on.
    static_sources: list[set[str]] | None = None


class _Step(NamedTuple):
    sizes: Callable[[Values], Sizes | None]  # `None` if the step isn't right for these values.
    run: Callable[[Values, Sizes], None]
    after: _Stage


class Executor:
    """Runs a flow. `place` names it within the file, for the disk cache's keys.

    If `exact`, no axis is opened and nothing runs in NumPy: each set of shapes and static inputs
    gets one program, or an error. With `images`, each new size of image is compiled whole, unless
    one program can take every size.
    """

    def __init__(
        self, flow: Flow, library: Library, place: str, *, exact: bool = False, images: bool = False
    ) -> None:
        self._flow, self._library, self._place = flow, library, place
        self._is_exact, self._takes_images = exact, images
        self._history, self._lock = History(), new_lock()
        self._stages: dict[Numbers, _Stage] = {}
        self._first = self._stage(flow.work)
        self._constants: Values = {}
        self._stored_outputs = self._constants_among(flow.outputs)

    def __call__(self, values: Values) -> list[Any]:
        """The outputs, as contiguous arrays that nothing else refers to. It changes `values`."""
        stage, step = self._first, None
        while stage.nodes:
            step, sizes = self._known_step(stage, values) or self._new_step(stage, values)
            step.run(values, sizes)
            if (stage := step.after).nodes:
                values = {name: values[name] for name in stage.live}
        values.update(self._stored_outputs)
        fresh = step.run.segment.outputs if step and isinstance(step.run, Program) else ()
        return [_unshared(values[name], name in fresh) for name in self._flow.outputs]

    def shortcuts(self) -> list[Callable[[Any], Any]]:
        """A native call for each program that runs the whole graph. See `Program.shortcut`."""
        runs = (step.run for step in self._first.steps if not step.after.nodes)
        whole = (x for x in runs if isinstance(x, Program) and x.outputs == self._flow.outputs)
        return [shortcut for program in whole if (shortcut := program.shortcut())]

    def exact_request(self, values: Values) -> Request:
        self._note(values)
        return self._request(self._first, [self._patterns(self._first, values)])

    def _stage(self, nodes: Numbers) -> _Stage:
        if nodes not in self._stages:
            self._stages[nodes] = _Stage(nodes, self._flow.live(nodes))
        return self._stages[nodes]

    def _after(self, stage: _Stage, done: Sequence[int]) -> _Stage:
        return self._stage(tuple(sorted(set(stage.nodes).difference(done))))

    def _known_step(self, stage: _Stage, values: Values) -> tuple[_Step, Sizes] | None:
        for step in stage.steps:
            if (sizes := step.sizes(values)) is not None:
                return step, sizes
        return None

    def _new_step(self, stage: _Stage, values: Values) -> tuple[_Step, Sizes]:
        with self._lock:
            if not self._known_step(stage, values):  # Another thread may have made it.
                stage.steps = (*stage.steps[1 - _MOST_STEPS :], self._plan(stage, values))
            found = self._known_step(stage, values)
        assert found
        return found

    def _plan(self, stage: _Stage, values: Values) -> _Step:
        self._note(values)
        if stage is not self._first and (cheap := self._cheap_nodes(stage)):
            return self._node_by_node(stage, cheap, {})
        exact = self._patterns(stage, values)
        options = [] if self._is_exact else opened(exact, self._history)
        program = self._program(stage, exact, options, values)
        if program:
            # If one of these becomes a later stage's input, its history tells which axes vary.
            for inner in () if stage.steps else program.segment.inner_values:
                self._history.note(*inner)
            return _Step(program.sizes, program, self._after(stage, program.segment.nodes))
        first = stage.nodes[0]
        described = self._flow.nodes[first].description
        require(
            not self._is_exact, f"{described}: It can't take a sequence that is made at run time."
        )
        read = self._flow.reads[first]
        guard = {name: x for option in options[:1] for name, x in option.items() if name in read}
        return self._node_by_node(stage, [first], guard)

    def _program(
        self, stage: _Stage, exact: Patterns, options: list[Patterns], values: Values
    ) -> Program | None:
        """An open program if there is one, unless what varies is the size of an image."""
        library, closed = self._library, self._request(stage, [exact])
        if not options:
            return library.program(closed)
        images = self._takes_images and stage is self._first
        if images:
            with contextlib.suppress(KeyError):
                return library.saved(closed)
        program = library.program(self._request(stage, options)._replace(whole=images))
        if program and program.sizes(values) is not None:
            return program
        first = self._flow.nodes[stage.nodes[0]]
        image = options[0].get(first.operator.input[0]) if "Conv" in first.label else None
        if program or images or (image and len(image.times) > 1):
            return library.program(closed)
        return None

    def _request(self, stage: _Stage, options: list[Patterns]) -> Request:
        return Request(self._flow, self._place, stage.nodes, options, strict=self._is_exact)

    def _note(self, values: Mapping[str, Any]) -> None:
        for name, x in values.items():
            if isinstance(x, np.ndarray):
                self._history.note(
                    name, x.shape, contents_of(x) if files.can_be_pinned(x) else None
                )

    def _patterns(self, stage: _Stage, values: Values) -> Patterns:
        """The values' shapes, and the contents of those that decide shapes and haven't changed."""
        names = self._flow.inputs if stage is self._first else stage.live
        arrays = {name: x for name in sorted(names) if isinstance(x := values[name], np.ndarray)}

        def can_pin(name: str) -> bool:
            if name not in arrays or not files.can_be_pinned(x := arrays[name]):
                return False
            return bool((x == x).all()) and (self._is_exact or self._history.is_steady(name))

        if stage.static_sources is None:
            may_pin = any(map(can_pin, arrays))
            stage.static_sources = self._static_sources(stage, arrays) if may_pin else []
        pinned = set[str]().union(*(g for g in stage.static_sources if all(map(can_pin, g))))
        return {
            name: Pattern(x.dtype.name, x.shape, contents_of(x) if name in pinned else None)
            for name, x in arrays.items()
        }

    def _static_sources(self, stage: _Stage, arrays: Values) -> list[set[str]]:
        flow = self._flow
        read = set[str]().union(*(flow.reads[number] for number in stage.nodes))
        nodes = [flow.nodes[number] for number in (*flow.constants_for(read), *stage.nodes)]
        graph = flow.graph.part(nodes, flow.graph.stored)
        graph.inputs = list(arrays)
        graph.element_types |= {name: code_of(x.dtype.name) for name, x in arrays.items()}
        groups = StaticSources(graph, flow.outputs, is_weight).groups
        return [{x.name for x in group} for group in groups]

    def _cheap_nodes(self, stage: _Stage) -> list[int]:
        """The nodes that NumPy can run next, other than products with weights."""
        flow, found, ready = self._flow, [], set(stage.live)
        for number in stage.nodes:
            node, reads = flow.nodes[number], flow.reads[number]
            if not all(name in ready or flow.is_constant(name) for name in reads):
                continue
            weighted = node.label == "MatMul" and any(map(flow.is_constant, reads))
            if not weighted and numpy_ops.function_for(node, flow.graph.opset):
                found.append(number)
                ready.update(node.operator.output)
        return found

    def _node_by_node(self, stage: _Stage, numbers: Sequence[int], guard: Patterns) -> _Step:
        calls = [*map(self._single_node, numbers)]
        constants = self._constants_among({x for n in numbers for x in self._flow.reads[n]})
        is_new = True

        def run(values: Values, _: Sizes) -> None:
            nonlocal is_new
            values.update(constants)
            with np.errstate(all="ignore"):
                for call in calls:
                    call(values)
            if is_new:  # One of its results may be a later program's input.
                is_new = False
                self._note(values)

        return _Step(functools.partial(matched, guard), run, self._after(stage, numbers))

    def _constants_among(self, names: Any) -> Values:
        flow, known = self._flow, self._constants
        numbers = flow.constants_for(names, known)
        for name in set(names).union(*(flow.reads[n] for n in numbers)) & flow.graph.stored.keys():
            dtype = files.numpy_type(flow.graph.element_types[name])
            known[name] = flow.graph.tensor(name).array.astype(dtype, copy=False)
        with np.errstate(all="ignore"):
            for number in numbers:
                self._single_node(number)(known)
        return {name: known[name] for name in names if flow.is_constant(name)}

    def _single_node(self, number: int) -> Callable[[Values], None]:
        """One node: in NumPy, by running its own graphs, or as a program for each of its shapes."""
        flow, node = self._flow, self._flow.nodes[number]
        inputs, outputs = node.operator.input, node.operator.output
        if function := numpy_ops.function_for(node, flow.graph.opset):
            return _in_python(node, function, inputs)
        read = sorted(name for name in flow.reads[number] if not flow.is_constant(name))

        def executor(name: str, inner: Flow, exact: bool = False) -> Executor:
            return Executor(inner, self._library, f"{self._place}/{number} {name}", exact=exact)

        if node.label in control.OPS:
            bodies = {
                name: control.Body(g, executor(name, Flow(g, [*g.inputs, *read], g.outputs, flow)))
                for name, g in node.bodies.items()
            }
            return _in_python(node, control.function_for(node, bodies, read), [*read, *inputs])
        if (graph := node.own_function) and not node.has_converter and all(inputs):
            inner = Flow(graph, graph.inputs[: len(inputs)], graph.outputs[: len(outputs)])
            return _in_executor(
                executor("", inner), dict(zip(inner.inputs, inputs, strict=False)), outputs
            )
        used = set(flow.outputs).union(*flow.reads)
        results = [name for name in outputs if name in used]
        inner = Flow(flow.graph.part([node], ()), read, results, flow)
        return _in_executor(executor("", inner, True), {name: name for name in read}, results)


def _in_executor(
    executor: Executor, inputs: Mapping[str, str], outputs: Sequence[str]
) -> Callable[[Values], None]:
    def call(values: Values) -> None:
        results = executor({inner: values[outer] for inner, outer in inputs.items()})
        values.update(zip(outputs, results, strict=False))

    return call


def _in_python(
    node: OnnxNode, function: Callable[..., Any], inputs: Sequence[str]
) -> Callable[[Values], None]:
    outputs = node.operator.output

    def call(values: Values) -> None:
        try:
            y = function(*[values[name] if name else None for name in inputs])
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise ValueError(f"{node.description}: {error}") from error
        if type(y) is tuple:
            values.update(zip(outputs, y, strict=False))
        else:  # NumPy gives a scalar where ONNX has an array of no axes.
            values[outputs[0]] = y if type(y) is list else np.asarray(y)

    return call


def _unshared(y: Any, is_fresh: bool) -> Any:
    if isinstance(y, list):
        return [_unshared(each, is_fresh) for each in y]
    return y if is_fresh and y.flags.c_contiguous else y.copy()
