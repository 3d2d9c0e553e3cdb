"""Cross-layer equalisation: a factor for each channel of an activation, undone in the next weights.

An activation has one scale, so one wide channel would leave the others a few levels each. The
factors split the difference between activations and weights, as in SmoothQuant (Xiao et al., 2023).
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from dunnock.graph.node import Node
from dunnock.graph.types import Array
from dunnock.network.quantizing.plan import Plan, Product, is_mean_over_time
from dunnock.network.quantizing.ranges import Channels, ChannelSizes
from dunnock.ops import shapes
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.match import is_mark, padded_operand
from dunnock.ops.quantization import HIGHEST_LEVEL, SMALL_WEIGHT
from dunnock.ops.reductions import Max, Sum
from dunnock.ops.sequences import StepWindows, SumSteps
from dunnock.ops.shapes import Concatenate, Reshape, Slice, Transpose
from dunnock.ops.windows import Windows

_WORTHWHILE = 0.9  # Balance only where that leaves less than this share of the noise.
_NARROWEST = 1 / 16  # A channel keeps this share of the median range, as other ops may read it.


@dataclass(eq=False)
class Region:
    """Activations that must share their factors, since only ReLUs, pools and sums join them.

    The `scaled` members are computed with the factors in them. The others are multiplied where they
    are read. `sources` and `sinks` are the products that write and read the region, each with the
    channel of every one of its weights.
    """

    members: dict[Node, Channels]
    scaled: set[Node] = field(default_factory=set)
    sources: dict[Product, Array] = field(default_factory=dict)
    sinks: dict[Product, Array] = field(default_factory=dict)


def find_regions(plan: Plan) -> list[Region]:
    """The regions of rounded activations in which the next products can undo the factors."""
    order = {node: number for number, node in enumerate(plan.whole.nodes)}
    regions: list[Region] = []
    taken: set[Node] = set()
    for user, point in sorted(plan.readers, key=lambda edge: order[edge[1]]):
        if point in taken or (channels := _channels_of(point, user, plan)).count == 1:
            continue
        region = _grown(plan, point, channels)
        if region and taken.isdisjoint(region.members) and _attach_products(plan, region):
            _scale_late(plan, region)
            regions.append(region)
            taken.update(region.members)
    return regions


def _channels_of(point: Node, user: Node, plan: Plan) -> Channels:
    """The last axis or, for an input with its channels first, the one that is moved there."""
    shape = point.shape
    axes = list(range(len(shape)))
    if isinstance(user.op, Transpose) and not _follows_product(point, plan):
        axes = list(user.op.axes)
    wide = [axis for axis in axes[1:] if shape[axis] > 1]
    return Channels.along(shape, wide[-1]) if wide else Channels()


def _follows_product(node: Node, plan: Plan) -> bool:
    while node not in plan.ends and node.inputs:
        node = node.inputs[0]
    return node in plan.ends


def _grown(plan: Plan, point: Node, channels: Channels) -> Region | None:
    """Everything joined to `point`, or `None` if two paths disagree on where the channels are."""
    region = Region({})
    pending = [(point, channels)]
    folded = {node for product in plan.products.values() for node in product.folded}
    barriers = folded | plan.scan_values
    while pending:
        node, channels = pending.pop()
        if node in region.members:
            if region.members[node] != channels:
                return None
            continue
        region.members[node] = channels
        for user in (node, *plan.whole.users[node]):
            operands = [] if user in barriers else _homogeneous_in(user, plan)
            if user is node and operands and (before := _across(user, channels, backward=True)):
                region.scaled.add(node)
                pending += [(operand, before) for operand in operands]
            elif node in operands and (after := _across(user, channels, backward=False)):
                pending.append((user, after))
    region.scaled |= region.members.keys() & plan.ends.keys() - plan.scan_values
    return region


def _homogeneous_in(node: Node, plan: Plan) -> list[Node]:
    """The operands for which `f(c * x) = c * f(x)`, for any positive `c`."""
    op, inputs = node.op, node.inputs
    if not node.rows or node.dtype != plan.record.blueprint.dtype:
        return []
    if (position := padded_operand(node, 0, -np.inf)) is not None:
        return [inputs[position]]
    varying = [x for x in inputs if shapes.unbroadcast(x) not in plan.fixed]
    if op == Elementwise("add"):
        return varying if len(varying) == 2 else []
    if op in (Elementwise("multiply"), Elementwise("divide")):
        return [inputs[0]] if varying == [inputs[0]] or is_mean_over_time(node) else []
    moves = isinstance(op, Reshape | Transpose | Slice | Windows | StepWindows)
    pools = isinstance(op, Max | Sum | SumSteps)
    return [inputs[0]] if moves or pools or is_mark(node) or op == Elementwise("relu") else []


def _across(node: Node, channels: Channels, *, backward: bool) -> Channels | None:
    """Where the channels are on the other side of `node`, unless it mixes them."""
    shape, op = node.inputs[0].shape, node.op
    match op:
        case Transpose(axes):
            for new, old in enumerate(axes[1:], 1):
                sides = Channels.along(shape, old), Channels.along(node.shape, new)
                if sides[backward] == channels:
                    return sides[not backward]
            last = max((new for new, old in enumerate(axes) if new != old), default=0)
        case Windows():
            last = op.axis + len(op.sizes) - 1
        case Max() | Sum():
            last = max(op.axes, default=0)
        case Slice() | Concatenate():
            last = op.axis
        case _:
            last = 0
    return channels if channels.repeat_within(shape[last + 1 :]) else None


def _attach_products(plan: Plan, region: Region) -> bool:
    """Find the sources and the sinks. False if a product that reads it can't undo the factors."""
    for product in plan.products.values():
        _, operand, result = product.letters
        if product.end in region.scaled:
            numbers = region.members[product.end].numbers(product.node.shape[1:])
            if product.along_weights(numbers, result) is None:
                region.scaled.remove(product.end)
            else:
                region.sources[product] = numbers
        ends = plan.point_of(product), product.operand
        if any(node in region.members for node in ends):
            if not region.scaled.issuperset(plan.path_to(product)) or ends[0] not in region.members:
                return False
            numbers = region.members[product.operand].numbers(product.operand.shape[1:])
            if (by_weight := product.along_weights(numbers, operand)) is None:
                return False
            region.sinks[product] = by_weight
    return bool(region.sinks)


def _scale_late(plan: Plan, region: Region) -> None:
    """Where no product's weights absorb the factors, apply them in the Quantize, at no cost."""
    needed = {product.end for product in region.sources}
    for node in plan.whole.nodes:
        reads = (x in needed or (node, x) in plan.readers for x in node.inputs)
        if node in region.scaled and any(reads):
            needed.add(node)
    region.scaled = needed


class _Sink:
    """How noise in a product's operands reaches its outputs, each relative to its own power."""

    def __init__(self, plan: Plan, product: Product, numbers: Array, sizes: ChannelSizes) -> None:
        self._numbers, self._summed = numbers, product.summed
        self._peaks, self._powers = sizes.peaks, sizes.powers
        # Taps that share a channel and an output needn't be told apart.
        squares = plan.kernel(product) ** 2
        taps = tuple(axis for axis in self._summed if numbers.shape[axis] == 1)
        self._largest, total = squares.max(taps, keepdims=True), squares.sum(taps, keepdims=True)
        self._taps = squares.size // total.size
        signal = (total * self._powers[numbers]).sum(self._summed, keepdims=True)
        self._shares = np.divide(1 / signal.size, signal, np.zeros_like(signal), where=signal > 0)
        channel = np.broadcast_to(numbers, total.shape).ravel()
        self.sensitivity = np.bincount(channel, (total * self._shares).ravel(), len(self._peaks))

    def noise(self, factors: Array) -> float:
        """The variance that rounding the activations and the weights would add, times 12."""
        step = (self._peaks * factors).max() / HIGHEST_LEVEL
        squares = factors[self._numbers] ** 2
        steps = (self._largest / squares).max(self._summed, keepdims=True) / SMALL_WEIGHT**2
        power = self._taps * (self._powers[self._numbers] * squares).sum(
            self._summed, keepdims=True
        )
        of_weights = (steps * power * self._shares).sum()
        return float(step**2 * (self.sensitivity / factors**2).sum() + of_weights)


def choose_factors(plan: Plan, region: Region, sizes: Mapping[Node, ChannelSizes]) -> Array | None:
    """A factor for each channel, or `None` if they are near enough to balance as they are."""
    sinks = [
        _Sink(plan, p, numbers, sizes[plan.point_of(p)]) for p, numbers in region.sinks.items()
    ]
    peaks = np.sqrt(sum(sizes[node].peaks ** 2 for node in region.members if node in sizes))
    reach = np.sqrt(sum(sink.sensitivity for sink in sinks))
    ranges = np.sqrt(peaks * reach)  # Both the activation's and the weights', once balanced.
    if not ranges.any():
        return None
    typical, live = np.median(ranges[ranges > 0]), peaks > 0
    # A dead channel's weights get a typical size, so they neither vanish nor swamp the others.
    factors = reach / typical
    factors[live] = np.maximum(ranges[live], _NARROWEST * typical) / peaks[live]
    factors = np.where(factors > 0, factors / np.median(factors[live]), 1)
    before, after = (sum(s.noise(f) for s in sinks) for f in (np.ones_like(factors), factors))
    return factors if after < _WORTHWHILE * before else None
