"""Checks that an imported model gives the same results as its file does at fixed shapes.

Any converter could mishandle a dynamic batch or time axis. At fixed shapes there are none, so that
conversion serves as the reference.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.formats.importing.blueprints import require_small
from dunnock.formats.importing.calls import Context, Initializer
from dunnock.formats.importing.values import Value
from dunnock.formats.onnx.imports.graphs import Names, Runner
from dunnock.formats.onnx.imports.parsing import File
from dunnock.formats.onnx.metadata import Interface, Placement
from dunnock.formats.operators.table import convert
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import FLOATS, Array, Samples, Steps, Type, require
from dunnock.network.blueprint import Record, mixes_samples
from dunnock.ops import control, leaves
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.primitive import View
from dunnock.ops.products import Contract
from dunnock.ops.quantization import is_quantized
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import trace

Feed = dict[str, Array]
_MOST_WORK = 2**29  # Elements: a few seconds of evaluation. A larger model isn't checked.
_PRODUCTS_PER_ELEMENT = 64  # A multiply-add in BLAS is this much cheaper than an element in NumPy.
_TOLERANCE = 1e-3  # Of the error's norm, relative to the output's.
_QUANTISED_TOLERANCE = 5e-2  # Sums in another order may round to the next level.


class MismatchError(ValueError):
    """The model would not mean what the file does."""


@dataclass(frozen=True)
class Reference:
    """The file with every extent fixed, and its `pinned` inputs too."""

    file: File
    pinned: Mapping[str, Array]
    dtype: str
    is_weight: Callable[[Initializer, bool], bool]

    def results(self, feeds: Sequence[Feed], outputs: Sequence[str]) -> list[list[Array]]:
        """The outputs for each feed. All have the same shapes."""
        graph = self.file.graph
        ports = [self.file.ports[name] for name in feeds[0]]

        def run(*tensors: Tensor) -> tuple[Context, list[Tensor]]:
            context = Context(convert, graph.opset, self.dtype)
            given: Names = {name: Value.constant(x) for name, x in self.pinned.items()}
            given.update((x.name, Value.of(each)) for x, each in zip(ports, tensors, strict=True))
            entries = Runner(context, self.is_weight).run(graph, given, outputs)
            return context, [context.value(y).in_order().tensor for y in entries]

        traced = trace(run, [Type(x.dtype, feeds[0][x.name].shape) for x in ports], self.dtype)
        context, results = traced.returned
        weights = context.weights.values()
        inputs = (*traced.inputs, *(w.value.tensor for w in weights))
        whole = _in_evaluation([x.node for x in inputs], [y.node for y in results])
        require_small(whole)
        arrays = [w.array for w in weights]
        return [
            evaluate(whole, Batch(1), [*(feed[x.name].astype(x.dtype) for x in ports), *arrays])
            for feed in feeds
        ]


def require_separate_samples(outputs: Mapping[str, Value], *, batch_first: bool) -> None:
    """A fixed batch can grow only if no sample's outputs depend on the other samples."""
    for name, y in outputs.items():
        has_batch = y.batch == 0 or not batch_first
        require(has_batch and not y.is_merged, f"The output {name!r} has no batch axis first.")
    graph = _in_evaluation((), [y.tensor.node for y in outputs.values()])
    if mixes_samples(graph) or any(_uses_sample_index(node, graph) for node in graph.nodes):
        raise MismatchError("Its samples interact, so its batch can't grow.")


def _uses_sample_index(node: Node, graph: Graph) -> bool:
    """Whether it is a sample's index in the batch, used other than to seed random draws."""
    is_index = isinstance(node.op, leaves.Iota) and isinstance(node.rows, Samples)
    return is_index and any(user.op != Elementwise("mix") for user in graph.users[node])


def require_same_results(
    record: Record, interface: Interface, batch_size: int | None, reference: Reference
) -> None:
    """`batch_size` is the file's, if it is fixed. Inputs that either side refuses are skipped."""
    blueprint = record.blueprint
    graph = _in_evaluation(blueprint.graph.inputs, blueprint.output_nodes)
    if control.has_draws(graph.nodes):
        return
    # One batch of a file whose batch is open, or two of its own size, which must not interact.
    is_open = batch_size is None and any(x.batch is not None for x in interface.inputs)
    parts, samples = (1, 2) if is_open else (2, 2 * (batch_size or 1))
    layouts = {node.rows for node in graph.nodes if isinstance(node.rows, Steps)}
    given = {str(x.rows.source) for x in graph.inputs if isinstance(x.rows, Steps)}
    shortest = max([1, *(x.shortest_source(3) for x in layouts if x.source in given)])

    def differing(steps: int, seed: int) -> list[str] | None:
        batch = Batch(samples, {name: np.full(samples, steps) for name in given})
        work = [_work(node, batch) for node in graph.nodes]
        if sum(work) > _MOST_WORK or max(work) > _MOST_WORK // 8:
            return None
        inputs = [_random(x, batch, seed, n) for n, x in enumerate(blueprint.input_nodes)]
        placed = zip(interface.inputs, blueprint.input_nodes, inputs, strict=True)
        split = {port.name: _as_in_file(port, node, x, batch, parts) for port, node, x in placed}
        feeds = [{name: each[n] for name, each in split.items()} for n in range(parts)]
        try:
            expected = reference.results(feeds, [y.name for y in interface.outputs])
            outputs = evaluate(graph, batch, [*inputs, *weights])
        except (ValueError, MemoryError):
            return None
        found = zip(interface.outputs, graph.outputs, outputs, *expected, strict=True)
        return [
            port.name
            for port, node, y, *wanted in found
            if not _agree(_as_in_file(port, node, y, batch, parts), wanted, tolerance)
        ]

    weights = [record.values[name] for name in blueprint.weight_nodes]
    tolerance = _QUANTISED_TOLERANCE if is_quantized(graph) else _TOLERANCE
    # An odd length finds the most faults, but strides and skip connections may need a round one.
    for steps in [(shortest + 4) | 1, -(-shortest // 32) * 32][: 1 + bool(given)]:
        if (names := differing(steps, 0)) is None:
            continue
        # A tie, or a query whose keys are all masked, may go either way, so try new inputs.
        if names and differing(steps, 1) != []:
            raise MismatchError(f"As a model, it would give other values for {names} than it does.")
        return


def _in_evaluation(inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    return control.bind(Graph(tuple(inputs), tuple(outputs)), training=False, key=control.Key()())


def _work(node: Node, batch: Batch) -> int:
    """A view is free, but whatever reads one may copy it."""
    if isinstance(node.op, View) or not (node.inputs or node.rows):
        return 0
    tensors = (x for x in (node, *node.inputs) if x.rows or x is node)
    sizes = [math.prod(batch.shape(x.shape)) for x in tensors if not x.type.parts]
    if isinstance(node.op, Contract):
        products = math.prod(map(batch.size, node.op.extents(*node.inputs).values()))
        sizes.append(products // _PRODUCTS_PER_ELEMENT)
    return max(sizes, default=0)


def _random(node: Node, batch: Batch, seed: int, number: int) -> Array:
    """Each sample has a scale of its own. Zeros and ones suit ids, masks and lengths alike."""
    assert node.rows
    rng, shape = np.random.default_rng([seed, number]), batch.shape(node.shape)
    if node.dtype in FLOATS:
        scales = 1 + 2 * (batch.owners(node.rows) % 2)
        return (rng.uniform(-0.3, 0.5, shape).T * scales).T.astype(node.dtype)
    values = rng.integers(2, size=shape)
    values.reshape(batch.samples, -1)[:, 0] = 1 - seed
    return values.astype(node.dtype)


def _as_in_file(port: Placement, node: Node, x: Array, batch: Batch, parts: int) -> list[Array]:
    """A model's input or output, as the arrays of `parts` runs of the file."""
    if not node.rows:
        return [x] * parts
    if isinstance(node.rows, Steps):
        x = x.reshape(batch.samples, len(x) // batch.samples, *x.shape[1:])
    pieces = [each[0] if port.batch is None else each for each in np.split(x, parts)]
    return [each.transpose(np.argsort(port.order(each.ndim))) for each in pieces]


def _agree(found: Sequence[Array], expected: Sequence[Array], tolerance: float) -> bool:
    """Merged axes and axes of 1 may differ, so only the order of the elements counts."""
    a, b = (np.concatenate([x.ravel() for x in each]).astype(float) for each in (found, expected))
    if a.shape != b.shape:
        return False
    known = np.isfinite(b)
    error, size = np.linalg.norm(a[known] - b[known]), np.linalg.norm(b[known])
    return bool(error <= tolerance * size + 1e-5)
