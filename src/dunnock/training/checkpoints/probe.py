"""A digest of what a network computes from fixed inputs and weights.

Checkpoints hold these digests, so the inputs, the weights and the digest must never change. A
release that changes what a layer computes must migrate the digests that are stored for it.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from dataclasses import dataclass

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, Op
from dunnock.graph.rewrite import rewrite, substitute
from dunnock.graph.types import FLOATS, Array, Steps, Type
from dunnock.network.blueprint import Blueprint
from dunnock.network.float_types import in_float_type
from dunnock.ops import control, leaves
from dunnock.ops.arithmetic import where
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.indexing import Take
from dunnock.ops.sequences import SlidingSteps
from dunnock.ops.tensor import Tensor

SHORTEST_PROBE, LONGEST_PROBE = 8, 2**16  # In steps.
_SAMPLE_SIZES = np.array([0.5, 30.0])  # The second sample saturates the activations.
_PERIOD = 1009
_RANDOM_BITS = 2**29  # A uniform draw of 0.625.
Digests = list[list[float]]
_known: weakref.WeakKeyDictionary[Graph, dict[int, Digests]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Weight(Op):
    """A probe's weight. As an op, it takes memory only while the evaluator needs it."""

    name = "probe_weight"
    shape: tuple[int, ...]
    seed: int
    scale: float
    offset: float

    def infer(self) -> Type:
        return Type("float64", self.shape)

    def evaluate(self, batch: Batch) -> Array:
        values = _pattern(self.shape, self.seed)
        values *= self.scale
        values += self.offset
        return values


def probe_length(blueprint: Blueprint) -> int:
    """A sequence length that fills every window along time, and leaves several steps after it."""
    nodes = blueprint.graph.nodes
    windows = [node.op for node in nodes if isinstance(node.op, SlidingSteps)]
    layouts = {node.rows for node in nodes if isinstance(node.rows, Steps)}
    needs = [layout.shortest_source(SHORTEST_PROBE) for layout in layouts]
    needs += [op.layout.shortest_source(op.span + SHORTEST_PROBE - 1) for op in windows]
    return min(max([SHORTEST_PROBE, *needs]), LONGEST_PROBE)


def response(blueprint: Blueprint, steps: int) -> Digests:
    """A digest of each layer and output in evaluation mode, or none if it can't be run."""
    known = _known.setdefault(blueprint.graph, {})
    if steps not in known:
        try:
            known[steps] = _response(blueprint, steps)
        except (ValueError, FloatingPointError, MemoryError):  # It can't be run on these inputs.
            known[steps] = []
    return known[steps]


def _response(blueprint: Blueprint, steps: int) -> Digests:
    # In float64, rounding that differs between processors and releases is far below the tolerance.
    graph = control.bind(blueprint.graph, training=False, key=leaves.as_tensor(0))
    graph = in_float_type(rewrite(graph, _repeatable), "float64")
    count = len(blueprint.output_nodes)
    inputs = graph.inputs[: len(blueprint.input_nodes)]
    pairs = enumerate(zip(graph.inputs[len(inputs) :], blueprint.weights, strict=True), len(inputs))
    weights = {node: _weight(node.shape, weight.trainable, seed) for seed, (node, weight) in pairs}
    outputs = substitute(graph.outputs[count:] + graph.outputs[:count], weights)
    graph = rewrite(Graph(inputs, tuple(outputs)), _shorten_table)
    lengths = np.full(len(_SAMPLE_SIZES), steps)
    layouts = (node.rows for node in inputs if isinstance(node.rows, Steps))
    batch = Batch(len(lengths), {str(layout.source): lengths for layout in layouts})
    values = [_input(node, batch, seed) for seed, node in enumerate(inputs)]
    return [_digest(y) for y in evaluate(graph, batch, values)]


def _repeatable(node: Node) -> Node | None:
    """Fixed values for what may differ between two runs of one network."""
    if node.op == Elementwise("mix"):  # A random draw, whose value shifts with any dropout.
        return leaves.full(node.shape, _RANDOM_BITS, "int32").node
    if isinstance(node.op, leaves.Variable):  # Another model's live weight.
        return leaves.constant(_pattern(node.shape, 0) / 4 + 0.3, node.dtype).node
    return None


def _weight(shape: tuple[int, ...], trainable: bool, seed: int) -> Node:
    if trainable:
        return Node(_Weight(shape, seed, 2 / math.sqrt(max(math.prod(shape[:-1]), 1)), 0))
    return Node(_Weight(shape, seed, 1, 2))  # A variance or a scale must be positive.


def _shorten_table(node: Node) -> Node | None:
    """The pattern's rows repeat, so a lookup in a large table needs only one period of them."""
    if node.op != Take(0) or not isinstance(table := node.inputs[0].op, _Weight):
        return None
    ids, rows = Tensor(node.inputs[1]), table.shape[0]
    short = Node(dataclasses.replace(table, shape=(min(rows, _PERIOD), *table.shape[1:])))
    return Take(0)(Tensor(short), where((ids >= 0) & (ids < rows), ids % _PERIOD, -1)).node


def _pattern(shape: tuple[int, ...], seed: int) -> Array:
    """Numbers between -1 and 1. NumPy has promised never to change `RandomState`'s."""
    return np.resize(np.random.RandomState(seed).uniform(-1, 1, _PERIOD), shape)


def _input(node: Node, batch: Batch, seed: int) -> Array:
    assert node.rows
    values = _pattern(batch.shape(node.shape), seed)
    if node.dtype not in FLOATS:
        return (values > 0).astype(node.dtype)
    return (values.T * _SAMPLE_SIZES[batch.owners(node.rows)]).T


def _digest(y: Array) -> list[float]:
    """The norm, and a projection that no symmetry leaves unchanged."""
    values = np.arcsinh(np.nan_to_num(y.astype(float).ravel()))
    return [math.sqrt((values**2).sum()), float((values * _pattern(values.shape, 0)).sum())]
