"""Post-training int8 quantisation: rewrites a float network in QDQ form."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, Placeholder, ancestors, invariant_nodes
from dunnock.graph.types import Array, Type
from dunnock.network.blueprint import Record, Weight
from dunnock.network.scaling import ports
from dunnock.ops import control, leaves, shapes
from dunnock.ops.elementwise import Elementwise, Where
from dunnock.ops.indexing import Take
from dunnock.ops.match import is_mark, padded_operand
from dunnock.ops.primitive import View
from dunnock.ops.products import Contract
from dunnock.ops.quantization import LONGEST_SUM, SIGNED_ZERO, Dequantize, Quantize, grid_for
from dunnock.ops.reductions import Max, Sum
from dunnock.ops.scan import Scan, results_of
from dunnock.ops.scan_bodies import inline_body, rebuild_through_scans
from dunnock.ops.sequences import StepWindows, SumSteps
from dunnock.ops.shapes import Concatenate, Reshape, Transpose
from dunnock.ops.sparse import SparseTake
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Windows

_LARGEST_WEIGHT = 127  # Symmetric quantisation.
_SMALLEST_TABLE = 4096  # A smaller one saves too little to be worth its error.
_ADD, _MULTIPLY = Elementwise("add"), Elementwise("multiply")
_SCALINGS = (_MULTIPLY, Elementwise("divide"))
_AFFINE = (_ADD, Elementwise("subtract"), *_SCALINGS)
_CLIPS = (Where(), *map(Elementwise, ("relu", "minimum", "maximum")))


@dataclass(frozen=True, eq=False)
class _Product:
    """A product with weights, and the scaling and shifting by channel that follow it."""

    node: Node
    position: int  # Of the weights among its operands.
    folded: list[Node]
    gain: Array  # Both broadcast over one row of the product.
    shift: Array

    @property
    def end(self) -> Node:
        return self.folded[-1] if self.folded else self.node


class Quantizer:
    """Plans a network's quantised form. `points` are the activations whose ranges it needs."""

    def __init__(self, record: Record, keep: Iterable[str] = ()) -> None:
        self._record, blueprint = record, record.blueprint
        whole = Graph(blueprint.graph.inputs, blueprint.graph.outputs)
        self.graph = control.bind(whole, training=False, key=control.Key()())
        weights = self.graph.inputs[len(blueprint.input_nodes) :]
        self._names = dict(zip(weights, blueprint.weight_nodes, strict=True))
        self._outputs = set(self.graph.outputs[: len(blueprint.output_nodes)])

        # Calibration can't see inside a scan. So each node of a body gets a twin outside, which
        # recomputes it for all the steps from the stored states.
        self._twins: dict[Node, Node] = {}
        for node in self.graph.nodes:
            if isinstance(node.op, Scan):
                self._twins |= inline_body(
                    node.op, results_of(node)[: node.op.carries], node.inputs
                )
        self._whole = Graph(self.graph.inputs, (*self.graph.outputs, *self._twins.values()))
        self._fixed = self._fixed_nodes()

        self._keep = self._checked(keep)
        candidates = (self._product(node) for node in self._whole.nodes)
        self._products = {each.node: each for each in candidates if each}
        self._ends = {each.end: each for each in self._products.values()}
        self._tables = {node for node in self._whole.nodes if self._is_large_lookup(node)}
        if not self._products and not self._tables:
            but = " but those that keep= names" if self._keep else ""
            raise ValueError(f"There is nothing to quantise: no layer multiplies by weights{but}.")
        self._readers = self._plan_rounding()
        self.points = list(dict.fromkeys(operand for _, operand in self._readers))

    def _fixed_nodes(self) -> set[Node]:
        """The nodes computed from weights alone, except the scalings, which may be set later."""
        blueprint = self._record.blueprint
        sides = (port for side in ("input", "output") for port in ports(blueprint, side))
        scalings = {name for port in sides for name in port.weights}
        fixed = {node for node, name in self._names.items() if name not in scalings}
        fixed |= {node for node in self._whole.nodes if isinstance(node.op, leaves.Constant)}
        return invariant_nodes(self._whole, fixed.__contains__)

    def _checked(self, keep: Iterable[str]) -> list[str]:
        keep = [keep] if isinstance(keep, str) else list(keep)
        names = [*self._record.blueprint.layer_nodes, *self._names.values()]
        for name in keep:
            if not isinstance(name, str) or not any(_is_within(each, name) for each in names):
                close = difflib.get_close_matches(str(name), names, 5, 0)
                raise ValueError(f"There is no layer {name!r} to keep. The nearest are {close}.")
        return keep

    def _is_kept(self, nodes: Sequence[Node], weights: Node) -> bool:
        names = [*(node.origin for node in nodes), *self._sources(weights)]
        return any(_is_within(name, kept) for name in names for kept in self._keep)

    def _sources(self, node: Node) -> list[str]:
        return [self._names[each] for each in ancestors([node]) if each in self._names]

    def _value(self, node: Node) -> Array:
        sources = [each for each in ancestors([node]) if each in self._names]
        values = [self._record.values[self._names[each]] for each in sources]
        return evaluate(Graph(tuple(sources), (node,)), Batch(0), values)[0]

    def _is_large_lookup(self, node: Node) -> bool:
        if node.op not in (Take(0), SparseTake(0)) or node.inputs[0] not in self._names:
            return False
        table = node.inputs[0]
        large = table.type.row_size >= _SMALLEST_TABLE and table.type.row_size > 8 * table.shape[0]
        return large and not self._is_kept([node], table)

    def _product(self, node: Node) -> _Product | None:
        """A product whose factors are constants, as a Fourier transform's are, stays in float."""
        if not isinstance(node.op, Contract) or not node.rows:
            return None
        position = int(node.inputs[1] in self._fixed)
        weights, term = node.inputs[position], (node.op.left, node.op.right)[position]
        if weights not in self._fixed or not self._sources(weights) or not node.type.row_size:
            return None
        channels = [n if c in term else 1 for c, n in zip(node.op.result, node.shape, strict=True)]
        if not 1 < weights.type.row_size // np.prod(channels[1:], dtype=int) <= LONGEST_SUM:
            return None
        product = _Product(node, position, [], np.ones(channels[1:]), np.zeros(channels[1:]))
        longer: _Product | None = product
        while longer and (longer := self._fold_next(longer)):
            product = longer if longer.end.op in _AFFINE else product
        return None if self._is_kept([node, *product.folded], weights) else product

    def _fold_next(self, product: _Product) -> _Product | None:
        """The product with one more step folded in, if that only scales or shifts its channels."""
        end, gain, shift = product.end, product.gain, product.shift
        if end in self._outputs or len(users := self._whole.users[end]) != 1:
            return None
        [user] = users
        if user.op in _AFFINE:
            first = user.inputs[0] is end
            other = shapes.unbroadcast(user.inputs[first])
            if other not in self._fixed or not (first or user.op in (_ADD, _MULTIPLY)):
                return None
            value = np.broadcast_to(self._value(other), (1, *end.shape[1:]))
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
        """The edges (user, operand) that get a Quantize and Dequantize pair."""
        readers = dict.fromkeys(
            self._source(product.node, product.node.inputs[1 - product.position])
            for product in self._products.values()
        )
        # Between one product and the next, pools and residual sums work on bytes too.
        rounded = {operand for _, operand in readers}
        between: set[Node] = set()
        for node in self.graph.nodes:
            passes = _passes_bytes(node, self._fixed) and between.intersection(node.inputs)
            if passes or node in self._ends:
                between.add(node)
        onward = set(rounded)
        for node in reversed(self.graph.nodes):
            if node in onward and node in between and node not in self._ends:
                onward.update(node.inputs)
                for operand in _stored_operands(node, between, rounded):
                    readers[edge := self._source(node, operand)] = None
                    rounded.add(edge[1])
        return readers

    def _source(self, user: Node, operand: Node) -> tuple[Node, Node]:
        """The edge at which to quantise an operand: before any padding, windows or views of it."""
        while True:
            sources = [x for x in operand.inputs if shapes.unbroadcast(x) not in self._fixed]
            moves = isinstance(operand.op, Windows | StepWindows | Reshape | Transpose | Max)
            pads = padded_operand(operand, 0, -np.inf) is not None  # Any grid can hold these fills.
            keeps_values = moves or pads or is_mark(operand)
            if not keeps_values or operand in self._ends or len(sources) != 1:
                return user, operand
            user, operand = operand, sources[0]

    def quantized(self, ranges: Sequence[tuple[float, float]]) -> Record:
        """The quantised network, given the least and the greatest value at each of `points`."""
        blueprint, builder = self._record.blueprint, _QdqBuilder(self._record.blueprint.dtype)
        grids = {node: grid_for(*each) for node, each in zip(self.points, ranges, strict=True)}
        new: dict[Node, Node] = {}

        def build(old: Node, operands: list[Node]) -> Node:
            node = self._twins.get(old, old)
            for position, operand in enumerate(node.inputs):
                if (node, operand) in self._readers:
                    operands[position] = builder.rounded(operands[position], *grids[operand])
            if product := self._products.get(node):
                operands[product.position] = self._weights(builder, product)
            elif node in self._tables:
                table = node.inputs[0]
                name, value = self._names[table], self._value(table)
                operands[0] = builder.weights(name, value, range(1, value.ndim)).node
            new[node] = old.with_inputs(operands)
            if product := self._ends.get(node):
                y = Tensor(new[product.node]).reshape(node.shape)
                new[node] = builder.shifted(y, product, self._name(product)).node
            return new[node]

        graph = rebuild_through_scans(self.graph, build)
        count = len(blueprint.output_nodes)
        folded = {x for each in self._ends.values() for x in [each.node, *each.folded][:-1]}
        pairs = zip(blueprint.layers, self.graph.outputs[count:], strict=True)
        layers = {layer: new[node] for layer, node in pairs if node not in folded}
        outputs = (*graph.outputs[:count], *layers.values())
        used = set(ancestors(outputs))
        values = {n: (x, self._record.values[n]) for x, n in self._names.items() if x in used}
        for node, (name, value) in builder.made.items():
            if node in used:
                values[next(_free_names(name, values))] = node, value
        inputs = graph.inputs[: len(blueprint.input_nodes)]
        blueprint = dataclasses.replace(
            blueprint,
            graph=Graph((*inputs, *(node for node, _ in values.values())), outputs),
            weights=tuple(Weight(name, False) for name in values),
            layers=tuple(layers),
        )
        arrays = {name: value for name, (_, value) in values.items()}
        return dataclasses.replace(self._record, blueprint=blueprint, values=arrays)

    def _name(self, product: _Product) -> str:
        return self._sources(product.node.inputs[product.position])[0]

    def _weights(self, builder: _QdqBuilder, product: _Product) -> Node:
        """The product's weights with its gain folded in, dequantised from bytes."""
        op, node = product.node.op, product.node.inputs[product.position]
        assert isinstance(op, Contract)
        term, letters = (op.left, op.right)[product.position], op.result[1:]
        order = sorted(range(len(letters)), key=lambda axis: term.find(letters[axis]))
        shape = [n if c in letters else 1 for c, n in zip(term, node.shape, strict=True)]
        value = self._value(node) * product.gain.transpose(order).reshape(shape)
        summed = [axis for axis, c in enumerate(term) if c not in letters]
        if not np.isfinite(value).all():
            raise ValueError(f"{self._name(product)!r} isn't finite, so it can't be quantised.")
        if isinstance(node.op, Transpose):  # As it was stored, so that tied weights stay one.
            stored = value.transpose(np.argsort(node.op.axes))
            summed = [node.op.axes[axis] for axis in summed]
            return node.op(builder.weights(self._name(product), stored, summed)).node
        return builder.weights(self._name(product), value, summed).node


class _QdqBuilder:
    """Makes the nodes and the weights of the quantised network, each of them once."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.made: dict[Node, tuple[str, Array]] = {}
        self._rounded: dict[Node, Node] = {}
        self._weights: dict[tuple[object, ...], Tensor] = {}

    def rounded(self, x: Node, scale: float, zero: int) -> Node:
        if x not in self._rounded:
            grid = leaves.constant(scale, self.dtype), leaves.constant(zero, self.dtype)
            self._rounded[x] = Dequantize()(Quantize()(Tensor(x), *grid), *grid).node
        return self._rounded[x]

    def weights(self, name: str, value: Array, summed: Iterable[int]) -> Tensor:
        """Weights as bytes, with a scale for each channel: each index of the axes not `summed`."""
        largest = np.abs(value).max(tuple(summed), keepdims=True).astype("float64")
        scale = np.where(largest > 1e-30, largest / _LARGEST_WEIGHT, 1).astype(self.dtype)
        levels = (np.rint(value.astype("float64") / scale) + SIGNED_ZERO).astype("uint8")
        key = name, scale.shape, scale.tobytes(), levels.shape, levels.tobytes()
        if key not in self._weights:
            grid = (leaves.constant(x, self.dtype) for x in (scale, 0 * scale + SIGNED_ZERO))
            self._weights[key] = Dequantize()(self._new(name, levels), *grid)
        return self._weights[key]

    def shifted(self, y: Tensor, product: _Product, name: str) -> Tensor:
        if not product.shift.any():
            return y
        whole = np.broadcast_to(product.shift, product.node.shape[1:]).reshape(y.shape[1:])
        while whole.ndim > 1 and (whole == whole[0]).all():
            whole = whole[0]
        stem = name.removesuffix("weight") if name.endswith("weight") else f"{name}."
        return y + self._new(f"{stem}bias", whole.astype(self.dtype))

    def _new(self, name: str, value: Array) -> Tensor:
        node = Node(Placeholder(Type(value.dtype.name, value.shape)))
        self.made[node] = name, value
        return Tensor(node)


def _is_within(name: str, layer: str) -> bool:
    return name == layer or name.startswith(f"{layer}.")


def _free_names(name: str, taken: Mapping[str, object]) -> Iterator[str]:
    numbered = (f"{name}_{number}" for number in range(1, len(taken) + 2))
    return (each for each in (name, *numbered) if each not in taken)


def _passes_bytes(node: Node, fixed: set[Node]) -> bool:
    """Whether it is a cheap op that can run on bytes between two int8 products."""
    op = node.op
    by_number = op in _SCALINGS and (
        shapes.unbroadcast(node.inputs[1]) in fixed or isinstance(node.inputs[0].op, SumSteps)
    )
    moves = isinstance(op, View | Concatenate | StepWindows | Max | Sum | SumSteps)
    return moves or by_number or is_mark(node) or op in (_ADD, *_CLIPS)


def _stored_operands(node: Node, between: set[Node], rounded: set[Node]) -> list[Node]:
    """The operands that a pool or a sum would otherwise read from memory as floats."""
    if isinstance(node.op, Max | Sum | SumSteps):
        return [node.inputs[0]]
    if node.op != _ADD:
        return []
    ready = [x for x in node.inputs if x in rounded]
    fresh = [x for x in node.inputs if x not in rounded and x in between]
    return ready + fresh[1:]  # The first is added in its product's epilogue, unstored.
