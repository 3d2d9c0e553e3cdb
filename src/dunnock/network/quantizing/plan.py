"""Which products and tables of a network become int8, and which activations are rounded."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, ancestors, between, invariant_nodes
from dunnock.graph.types import FLOATS, Array
from dunnock.network.blueprint import Record
from dunnock.network.scaling import ports
from dunnock.ops import control, leaves, shapes
from dunnock.ops.elementwise import Elementwise, Mark, Where
from dunnock.ops.indexing import Take
from dunnock.ops.match import is_mark, operands_of, padded_operand, scalar_value
from dunnock.ops.primitive import View
from dunnock.ops.products import Contract
from dunnock.ops.quantization import LONGEST_SUM
from dunnock.ops.reductions import Max, Sum
from dunnock.ops.scan import Scan, results_of
from dunnock.ops.scan_bodies import inline_body
from dunnock.ops.sequences import StepWindows, SumSteps, mean_steps
from dunnock.ops.shapes import Concatenate, Reshape, Transpose
from dunnock.ops.sparse import SparseTake
from dunnock.ops.windows import Windows

_SMALLEST_TABLE = 4096  # A smaller one saves too little to be worth its error.
_ADD, _MULTIPLY, _DIVIDE = map(Elementwise, ("add", "multiply", "divide"))
_SCALINGS = _MULTIPLY, _DIVIDE
_AFFINE = (_ADD, Elementwise("subtract"), *_SCALINGS)
_LOGARITHMS = Elementwise("log"), Elementwise("log1p")
_OF_SPECTRA = (*_AFFINE, Where(), *map(Elementwise, ("abs", "sqrt", "maximum")))
_CLIPS = (Where(), *map(Elementwise, ("relu", "minimum", "maximum")))


@dataclass(frozen=True, eq=False)
class Product:
    """A product with weights, and the scaling and shifting by channel that follow it."""

    node: Node
    position: int  # Of the weights among its operands.
    folded: list[Node]
    gain: Array  # Both broadcast over one row of the product.
    shift: Array

    @property
    def end(self) -> Node:
        return self.folded[-1] if self.folded else self.node

    @property
    def weights(self) -> Node:
        return self.node.inputs[self.position]

    @property
    def operand(self) -> Node:
        return self.node.inputs[1 - self.position]

    @property
    def letters(self) -> tuple[str, str, str]:
        """The axes of the weights, of a row of the other operand, and of a row of the result."""
        op = self.node.op
        assert isinstance(op, Contract)
        terms = op.left, op.right
        return terms[self.position], terms[1 - self.position][1:], op.result[1:]

    @property
    def summed(self) -> tuple[int, ...]:
        """The axes of the weights that are summed over."""
        term, _, result = self.letters
        return tuple(axis for axis, c in enumerate(term) if c not in result)

    def along_weights(self, array: Array, letters: str) -> Array | None:
        """`array`, whose axes are `letters`, shaped to broadcast over the weights, if it can."""
        term, extents = self.letters[0], dict(zip(letters, array.shape, strict=True))
        if any(n > 1 and c not in term for c, n in extents.items()):
            return None
        order = sorted(range(len(letters)), key=lambda axis: term.find(letters[axis]))
        return array.transpose(order).reshape([extents.get(c, 1) for c in term])


class Plan:
    """`points` are the activations to round, and `readers` the edges (user, point) that do so.

    A *unit* is what stays in float or not as a whole: a lookup in a table, or a point with the
    products that read it.
    """

    def __init__(self, record: Record, keep: Iterable[str] = ()) -> None:
        self.record, blueprint = record, record.blueprint
        whole = Graph(blueprint.graph.inputs, blueprint.graph.outputs)
        self.graph = control.bind(whole, training=False, key=control.Key()())
        weights = self.graph.inputs[len(blueprint.input_nodes) :]
        self.names = dict(zip(weights, blueprint.weight_nodes, strict=True))

        # Calibration can't see inside a scan. So each node of a body gets a twin outside, which
        # recomputes it for all the steps from the stored states.
        self.twins: dict[Node, Node] = {}
        # What enters a scan, or leaves its step as the next state, can't be rescaled.
        self.scan_values: set[Node] = set()
        for node in self.graph.nodes:
            if isinstance(scan := node.op, Scan):
                self.twins |= inline_body(scan, results_of(node)[: scan.carries], node.inputs)
                self.scan_values.update(node.inputs, (self.twins[y] for y in scan.body.outputs))
        self._pinned = {*self.graph.outputs[: len(blueprint.output_nodes)], *self.scan_values}
        self.whole = Graph(self.graph.inputs, (*self.graph.outputs, *self.twins.values()))
        self.fixed = self._fixed_nodes()

        self._keep = self._checked(keep)
        candidates = (self._product(node) for node in self.whole.nodes)
        self.products = {each.node: each for each in candidates if each}
        self.ends = {each.end: each for each in self.products.values()}
        self.tables = [node for node in self.whole.nodes if self._is_large_lookup(node)]
        if not self.products and not self.tables:
            but = " but those that keep= names" if self._keep else ""
            raise ValueError(f"There is nothing to quantise: no layer multiplies by weights{but}.")
        self.readers = self._plan_rounding()
        self.points = list(dict.fromkeys(operand for _, operand in self.readers))
        self.units = [*self.points, *self.tables]

    def point_of(self, product: Product) -> Node:
        return self._rounding_edge(product.node, product.operand)[1]

    def path_to(self, product: Product) -> list[Node]:
        """The views, padding and pools between a product and its point."""
        return between([self.point_of(product)], [product.operand])

    def kernel(self, product: Product) -> Array:
        """The product's weights, with its gain folded in."""
        gain = product.along_weights(product.gain, product.letters[2])
        kernel: Array = self.value(product.weights) * gain
        if not np.isfinite(kernel).all():
            raise ValueError(
                f"{self.name(product.weights)!r} isn't finite, so it can't be quantised."
            )
        return kernel

    def name(self, weights: Node) -> str:
        """The name of the first stored weight behind a node. A constant takes its layer's name."""
        return next(iter(self._weight_names(weights)), f"{weights.origin or 'constant'}.weight")

    def fixed_transforms(self) -> list[Node]:
        """The units made of constants, such as a Fourier basis, in a network that has weights."""
        factors = [(self.point_of(each), each.weights) for each in self.products.values()]
        factors += [(node, node.inputs[0]) for node in self.tables]
        learned = {unit for unit, weights in factors if self._weight_names(weights)}
        return [unit for unit in dict(factors) if learned and unit not in learned]

    def _fixed_nodes(self) -> set[Node]:
        """The nodes computed from weights alone, except the scalings, which may be set later."""
        blueprint = self.record.blueprint
        sides = (port for side in ("input", "output") for port in ports(blueprint, side))
        scalings = {name for port in sides for name in port.weights}
        fixed = {node for node, name in self.names.items() if name not in scalings}
        fixed |= {node for node in self.whole.nodes if isinstance(node.op, leaves.Constant)}
        return invariant_nodes(self.whole, fixed.__contains__)

    def _checked(self, keep: Iterable[str]) -> list[str]:
        keep = [keep] if isinstance(keep, str) else list(keep)
        names = [*self.record.blueprint.layer_nodes, *self.names.values()]
        for name in keep:
            if not isinstance(name, str) or not any(_is_within(each, name) for each in names):
                close = difflib.get_close_matches(str(name), names, 5, 0)
                raise ValueError(f"There is no layer {name!r} to keep. The nearest are {close}.")
        return keep

    def _is_kept(self, nodes: Sequence[Node], weights: Node) -> bool:
        names = [*(node.origin for node in nodes), *self._weight_names(weights)]
        return any(_is_within(name, kept) for name in names for kept in self._keep)

    def _weight_names(self, node: Node) -> list[str]:
        return [self.names[each] for each in ancestors([node]) if each in self.names]

    def value(self, node: Node) -> Array:
        sources = [each for each in ancestors([node]) if each in self.names]
        values = [self.record.values[self.names[each]] for each in sources]
        return evaluate(Graph(tuple(sources), (node,)), Batch(0), values)[0]

    def _is_large_lookup(self, node: Node) -> bool:
        if node.op not in (Take(0), SparseTake(0)) or node.inputs[0] not in self.fixed:
            return False
        table = node.inputs[0]
        large = table.type.row_size >= _SMALLEST_TABLE and table.type.row_size > 8 * table.shape[0]
        return large and table.dtype in FLOATS and not self._is_kept([node], table)

    def _product(self, node: Node) -> Product | None:
        if not isinstance(node.op, Contract) or not node.rows:
            return None
        position = int(node.inputs[1] in self.fixed)
        weights, term = node.inputs[position], (node.op.left, node.op.right)[position]
        if weights not in self.fixed or not node.type.row_size:
            return None
        if not self._weight_names(weights) and self._feeds_logarithm(node):
            return None
        channels = [n if c in term else 1 for c, n in zip(node.op.result, node.shape, strict=True)]
        if not 1 < weights.type.row_size // np.prod(channels[1:], dtype=int) <= LONGEST_SUM:
            return None
        product = Product(node, position, [], np.ones(channels[1:]), np.zeros(channels[1:]))
        longer: Product | None = product
        while longer and (longer := self._fold_next(longer)):
            product = longer if longer.end.op in _AFFINE else product
        return None if self._is_kept([node, *product.folded], weights) else product

    def _feeds_logarithm(self, product: Node) -> bool:
        """Whether it leads to a log spectrum, in which rounding would swamp the quiet bands."""
        reached = {product}
        for node in self.whole.nodes:
            if not reached.isdisjoint(node.inputs):
                if node.op in _LOGARITHMS:
                    return True
                is_linear = isinstance(node.op, View | Concatenate | Contract | Sum | Mark)
                if is_linear or node.op in _OF_SPECTRA:
                    reached.add(node)
        return False

    def _fold_next(self, product: Product) -> Product | None:
        """The product with one more step folded in, if that only scales or shifts its channels."""
        end, gain, shift = product.end, product.gain, product.shift
        if end in self._pinned or len(users := self.whole.users[end]) != 1:
            return None
        [user] = users
        if user.op in _AFFINE:
            first = user.inputs[0] is end
            other = shapes.unbroadcast(user.inputs[first])
            if other not in self.fixed or not (first or user.op in (_ADD, _MULTIPLY)):
                return None
            value = np.broadcast_to(self.value(other), (1, *end.shape[1:]))
            value = value.reshape(product.node.shape[1:])
            by_channel = value[tuple(map(slice, gain.shape))]
            if not (value == by_channel).all():
                return None
            shift = user.op.evaluate(Batch(0), shift, by_channel)
            gain = user.op.evaluate(Batch(0), gain, by_channel) if user.op in _SCALINGS else gain
        elif not isinstance(user.op, Reshape) and not is_mark(user):
            return None
        return dataclasses.replace(product, folded=[*product.folded, user], gain=gain, shift=shift)

    def _plan_rounding(self) -> dict[tuple[Node, Node], None]:
        """The edges (user, operand) that get a Quantize and Dequantize pair, as an ordered set."""
        readers = dict.fromkeys(
            self._rounding_edge(product.node, product.operand) for product in self.products.values()
        )
        # Between one product and the next, pools and residual sums work on bytes too.
        rounded = {operand for _, operand in readers}
        cheap: set[Node] = set()
        for node in self.graph.nodes:
            passes = _passes_bytes(node, self.fixed) and cheap.intersection(node.inputs)
            if passes or node in self.ends:
                cheap.add(node)
        onward = set(rounded)
        for node in reversed(self.graph.nodes):
            if node in onward and node in cheap and node not in self.ends:
                onward.update(node.inputs)
                for operand in _stored_operands(node, cheap, rounded):
                    user, point = self._rounding_edge(node, operand)
                    if not _is_masked(point):
                        readers[user, point] = None
                        rounded.add(point)
        return readers

    def _rounding_edge(self, user: Node, operand: Node) -> tuple[Node, Node]:
        """The edge at which to quantise an operand: before any padding, windows or views of it."""
        after_pool = None
        while True:
            if isinstance(operand.op, Max):
                after_pool = user, operand
            sources = [x for x in operand.inputs if shapes.unbroadcast(x) not in self.fixed]
            moves = isinstance(operand.op, Windows | StepWindows | Reshape | Transpose | Max)
            pads = padded_operand(operand, 0, -np.inf) is not None  # Any grid can hold these fills.
            keeps_values = moves or pads or is_mark(operand)
            if not keeps_values or operand in self.ends or len(sources) != 1:
                return after_pool if after_pool and _is_masked(operand) else (user, operand)
            user, operand = operand, sources[0]


def _is_within(name: str, layer: str) -> bool:
    return name == layer or name.startswith(f"{layer}.")


def _is_masked(node: Node) -> bool:
    """Whether it is filled with minus infinity for a maximum. No range of bytes holds that."""
    return isinstance(node.op, Where) and -np.inf in map(scalar_value, node.inputs)


def is_mean_over_time(node: Node) -> bool:
    if node.op != _DIVIDE or not isinstance((total := node.inputs[0]).op, SumSteps):
        return False
    return operands_of(node, mean_steps, total.inputs[0].type) is not None


def _passes_bytes(node: Node, fixed: set[Node]) -> bool:
    """Whether it is a cheap op that can run on bytes between two int8 products."""
    op = node.op
    by_number = op in _SCALINGS and shapes.unbroadcast(node.inputs[1]) in fixed
    moves = isinstance(op, View | Concatenate | StepWindows | Max | Sum | SumSteps)
    return moves or by_number or is_mean_over_time(node) or is_mark(node) or op in (_ADD, *_CLIPS)


def _stored_operands(node: Node, cheap: set[Node], rounded: set[Node]) -> list[Node]:
    """The operands that a pool or a sum would otherwise read from memory as floats."""
    if isinstance(node.op, Max | Sum | SumSteps):
        return [node.inputs[0]]
    if node.op != _ADD:
        return []
    ready = [x for x in node.inputs if x in rounded]
    fresh = [x for x in node.inputs if x not in rounded and x in cheap]
    return ready + fresh[1:]  # The first is added in its product's epilogue, unstored.
