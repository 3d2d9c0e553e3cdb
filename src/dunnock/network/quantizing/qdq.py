"""The planned network in QDQ form, or a float simulation of it with a switch for each unit."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.graph.node import Graph, Node, Placeholder, ancestors
from dunnock.graph.types import Array, Type
from dunnock.network.blueprint import LayerOutput, Record, Weight
from dunnock.network.quantizing.balancing import Region
from dunnock.network.quantizing.plan import Plan, Product
from dunnock.network.quantizing.rounding import round_together
from dunnock.ops import arithmetic, leaves
from dunnock.ops.match import as_convolution
from dunnock.ops.quantization import HIGHEST_LEVEL, SIGNED_ZERO, SMALL_WEIGHT, Dequantize, Quantize
from dunnock.ops.scan_bodies import rebuild_through_scans
from dunnock.ops.shapes import Transpose
from dunnock.ops.tensor import Tensor

SWITCHES = "(switches)"  # The simulation's weight that is 1 for each unit that is rounded.
_LARGEST_WEIGHT = 127
_LARGEST_BIAS = 2**30  # In units of the sums' scale, since other runtimes hold a bias as int32.


@dataclass(frozen=True)
class Calibration:
    grids: Mapping[Node, tuple[float, int]]  # Each point's scale and zero point, once balanced.
    factors: Mapping[Region, Array]


def quantized(plan: Plan, calibration: Calibration, floats: Collection[Node]) -> Record:
    """The quantised network, in which the units `floats` are not rounded."""
    blueprint, builder = plan.record.blueprint, _Builder(plan, calibration, floats)
    count = len(blueprint.output_nodes)
    folded = {x for each in plan.ends.values() for x in [each.node, *each.folded][:-1]}
    pairs = zip(blueprint.layers, plan.graph.outputs[count:], strict=True)
    layers = {layer: node for layer, node in pairs if node not in folded}
    return builder.record(plan.graph.outputs[:count], blueprint.outputs, layers)


def simulation(plan: Plan, calibration: Calibration, outputs: Sequence[Node]) -> Record:
    """A network that gives `outputs`, for any choice of units, with no need to compile it again."""
    return _Simulator(plan, calibration).record(outputs, tuple(range(len(outputs))), {})


class _Builder:
    """Makes the nodes and the weights of the new network, each of them once."""

    def __init__(self, plan: Plan, calibration: Calibration, floats: Collection[Node] = ()) -> None:
        self.plan, self.grids, self.factors = plan, calibration.grids, calibration.factors
        self.dtype, self._floats = plan.record.blueprint.dtype, floats
        self._regions = {node: region for region in self.factors for node in region.members}
        self._scaled = {node for region in self.factors for node in region.scaled}
        self._new: dict[Node, Node] = {}
        self._made: dict[Node, tuple[str, Array]] = {}
        self._known: dict[tuple[object, ...], Tensor] = {}

    def record(
        self, outputs: Sequence[Node], nesting: object, layers: Mapping[LayerOutput, Node]
    ) -> Record:
        plan, old = self.plan, [*outputs, *layers.values()]
        graph = rebuild_through_scans(Graph(plan.graph.inputs, tuple(old)), self._build)
        roots = tuple(
            (Tensor(new) / self._factor(node)).node if node in self._scaled else new
            for node, new in zip(old, graph.outputs, strict=True)
        )
        used = set(ancestors(roots))
        values = {n: (x, plan.record.values[n]) for x, n in plan.names.items() if x in used}
        for node, (name, value) in self._made.items():
            if node in used:
                values[_free_name(name, values)] = node, value
        inputs = graph.inputs[: len(plan.record.blueprint.input_nodes)]
        blueprint = dataclasses.replace(
            plan.record.blueprint,
            graph=Graph((*inputs, *(node for node, _ in values.values())), roots),
            outputs=nesting,
            weights=tuple(Weight(name, False) for name in values),
            layers=tuple(
                dataclasses.replace(layer, balanced=node in self._scaled)
                for layer, node in layers.items()
            ),
        )
        arrays = {name: value for name, (_, value) in values.items()}
        return dataclasses.replace(plan.record, blueprint=blueprint, values=arrays)

    def _build(self, old: Node, operands: list[Node]) -> Node:
        plan, node = self.plan, self.plan.twins.get(old, old)
        operands = [self._read(node, *pair) for pair in zip(node.inputs, operands, strict=True)]
        if product := plan.products.get(node):
            operands[product.position] = self._kernel(product).node
        elif node in plan.tables:
            operands[0] = self._table(node).node
        self._new[node] = old.with_inputs(operands)
        if product := plan.ends.get(node):
            y = Tensor(self._new[product.node]).reshape(node.shape)
            self._new[node] = self._shifted(y, product).node
        return self._new[node]

    def _read(self, user: Node, operand: Node, new: Node) -> Node:
        """The operand as its user takes it: rounded or not, and with its factors or without."""
        x, scaled, region = Tensor(new), operand in self._scaled, self._regions.get(operand)
        rounds = (user, operand) in self.plan.readers
        is_sink = region is not None and self.plan.products.get(user) in region.sinks
        wanted = is_sink or (region is not None and user in region.scaled - self.plan.ends.keys())
        if region and not scaled and (rounds or wanted):
            x, scaled = self._known.setdefault(("scaled", new), x * self._factor(operand)), True
        if rounds:
            x = self._known.setdefault(("rounded", x.node), self.rounded(x, operand))
        return (x / self._factor(operand) if scaled and not wanted else x).node

    def _factor(self, node: Node) -> Tensor:
        region = self._regions[node]
        factors = self.factors[region][region.members[node].numbers(node.shape[1:])]
        return leaves.constant(_without_repeats(factors), self.dtype)

    def _result_factors(self, product: Product) -> Array:
        region, ones = self._regions.get(product.end), np.ones_like(product.gain)
        if region is None or product not in region.sources:
            return ones
        factors: Array = ones * self.factors[region][region.sources[product]]
        return factors

    def _kernel(self, product: Product) -> Tensor:
        """The product's weights, with its gain and the factors on both sides folded in."""
        plan, result, point = self.plan, product.letters[2], self.plan.point_of(product)
        gain = self._result_factors(product)
        value = plan.kernel(product) * product.along_weights(gain, result)
        if region := self._regions.get(point):
            value /= self.factors[region][region.sinks[product]]
        bias = product.along_weights(abs(product.shift * gain), result)
        assert bias is not None
        finest = bias / self.grids[point][0] / _LARGEST_BIAS
        # Small weights keep `pmaddubsw` from saturating, which a depthwise kernel never uses.
        found = as_convolution(product.node)
        depthwise = found and found.is_depthwise and product.gain.size > 1
        largest = _LARGEST_WEIGHT if depthwise else SMALL_WEIGHT
        taps = [product.letters[0].index(c) for c in found.taps] if found else []
        parts = value, *_on_grid(value, product.summed, taps, largest, finest, self.dtype)
        name, op = plan.name(product.weights), product.weights.op
        if isinstance(op, Transpose):  # As it was stored, so that tied weights stay one.
            value, whole, scale = (each.transpose(np.argsort(op.axes)) for each in parts)
            return op(self.weights(name, point, value, whole, scale))
        return self.weights(name, point, *parts)

    def _table(self, lookup: Node) -> Tensor:
        table = lookup.inputs[0]
        value, tied = self.plan.value(table), len(self.plan.whole.users[table]) > 1
        largest = SMALL_WEIGHT if tied else _LARGEST_WEIGHT
        grid = _on_grid(value, range(1, value.ndim), (), largest, 0, self.dtype)
        return self.weights(self.plan.name(table), lookup, value, *grid)

    def _shifted(self, y: Tensor, product: Product) -> Tensor:
        if not product.shift.any():
            return y
        shift = product.shift * self._result_factors(product)
        whole = np.broadcast_to(shift, product.node.shape[1:]).reshape(y.shape[1:])
        name = self.plan.name(product.weights)
        stem = name.removesuffix("weight") if name.endswith("weight") else f"{name}."
        return y + self.stored(f"{stem}bias", _without_repeats(whole).astype(self.dtype))

    def rounded(self, x: Tensor, point: Node) -> Tensor:
        if point in self._floats:
            return x
        grid = [leaves.constant(each, self.dtype) for each in self.grids[point]]
        return Dequantize()(Quantize()(x, *grid), *grid)

    def weights(self, name: str, unit: Node, value: Array, whole: Array, scale: Array) -> Tensor:
        if unit in self._floats:
            return self.stored(name, value.astype(self.dtype))
        levels = (whole + SIGNED_ZERO).astype("uint8")
        key = name, scale.shape, scale.tobytes(), levels.shape, levels.tobytes()
        if key not in self._known:
            grid = (leaves.constant(x, self.dtype) for x in (scale, 0 * scale + SIGNED_ZERO))
            self._known[key] = Dequantize()(self.stored(name, levels), *grid)
        return self._known[key]

    def stored(self, name: str, value: Array) -> Tensor:
        node = Node(Placeholder(Type(value.dtype.name, value.shape)))
        self._made[node] = name, value
        return Tensor(node)


class _Simulator(_Builder):
    def __init__(self, plan: Plan, calibration: Calibration) -> None:
        super().__init__(plan, calibration)
        self._switches = self.stored(SWITCHES, np.ones(len(plan.units), self.dtype))

    def rounded(self, x: Tensor, point: Node) -> Tensor:
        scale, zero = self.grids[point]
        levels = arithmetic.clip(arithmetic.rint(x / scale), -zero, HIGHEST_LEVEL - zero)
        return arithmetic.where(self._is_on(point), levels * scale, x)

    def weights(self, name: str, unit: Node, value: Array, whole: Array, scale: Array) -> Tensor:
        rounded, exact = (
            self.stored(name, each.astype(self.dtype)) for each in (whole * scale, value)
        )
        return arithmetic.where(self._is_on(unit), rounded, exact)

    def _is_on(self, unit: Node) -> Tensor:
        return self._switches[self.plan.units.index(unit)] > 0


def _on_grid(
    value: Array,
    summed: Sequence[int],
    taps: Sequence[int],
    largest: int,
    finest: Array | float,
    dtype: str,
) -> tuple[Array, Array]:
    """Symmetric integers up to `largest`, and per-channel scales of `finest` or more."""
    value = value.astype("float64", copy=False)
    scale = np.maximum(np.abs(value).max(tuple(summed), keepdims=True) / largest, finest)
    scale = np.where(scale > 1e-32, scale, 1).astype(dtype)
    return round_together(value / scale, summed, taps).clip(-largest, largest), scale


def _without_repeats(array: Array) -> Array:
    while array.ndim > 1 and (array == array[0]).all():
        array = array[0]
    return array


def _free_name(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)
