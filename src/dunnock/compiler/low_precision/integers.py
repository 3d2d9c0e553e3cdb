"""A quantised network, as arithmetic on integers.

Every back end runs the result of this pass. Its sums are exact, and its float steps are single
operations that round alike everywhere, so every target gives the same bytes.
"""

from __future__ import annotations

import math

from dunnock.compiler.low_precision.qdq import Levels, levels_of, to_levels
from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, Placeholder, ancestors, between
from dunnock.graph.rewrite import nested_nodes, rewrite
from dunnock.graph.types import FLOATS
from dunnock.ops import leaves, shapes
from dunnock.ops.control import check
from dunnock.ops.elementwise import Cast, Elementwise
from dunnock.ops.indexing import Take
from dunnock.ops.leaves import Constant, Variable
from dunnock.ops.match import scalar_value
from dunnock.ops.primitive import View
from dunnock.ops.products import Contract
from dunnock.ops.quantization import (
    LONGEST_SUM,
    SIGNED_ZERO,
    Dequantize,
    IntegerContract,
    Quantize,
    are_small,
    is_quantized,
)
from dunnock.ops.reductions import Max, Sum
from dunnock.ops.scan_bodies import rebuild_through_scans
from dunnock.ops.sequences import SumSteps
from dunnock.ops.tensor import Tensor

_NAN = "NaN reached a quantised layer, whose bytes can't hold it"
_PARTIAL_FUNCTIONS = "log", "log1p", "sqrt", "fmod", "floor_divide"


def integer_form(graph: Graph) -> Graph:
    """Compute on the bytes that were dequantised, and leave no `Quantize` or `Dequantize`.

    Before: quantize(relu(dequantize(x) @ dequantize(w) + bias))
    After:  round_to_byte((integer_contract(x, w) - zero * sum(w)) * multiplier + offset)
    """
    if not is_quantized(graph):
        return graph
    return rewrite(rebuild_through_scans(graph, _Rewriter(graph).build), _in_floats)


def _in_floats(node: Node) -> Node | None:
    """Lower a `Quantize` or `Dequantize` that is left over, or is in a loop, to arithmetic."""
    if isinstance(node.op, Quantize):
        x, scale, zero = map(Tensor, node.inputs)
        return check(to_levels(x, scale, zero, {x.node}), x == x, _NAN).node
    if not isinstance(node.op, Dequantize):
        return None
    found = Levels(*map(Tensor, node.inputs))
    return (found.centred * found.scale).node


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._users = graph.users
        self._varying = set(between(graph.inputs, graph.roots))
        self._shared: set[Node] = set()
        self._nans = {node: node.dtype in FLOATS for node in graph.inputs}
        self._whole_numbers: dict[Node, Tensor] = {}  # Products whose scale is 1, as int32.

    def build(self, old: Node, operands: list[Node]) -> Node:
        node = old.with_inputs(operands)
        better = self._on_integers(old, node)
        node = node if better is None else better.node
        if len(self._users.get(old, ())) > 1:
            self._shared.add(node)
        return node

    def _may_be_nan(self, node: Node) -> bool:
        """Whether it comes from a float input, or an op with a limited domain, by way of floats."""
        for each in ancestors([node], stop=self._nans):
            if each not in self._nans:
                inherits = any(self._nans[operand] for operand in each.inputs)
                makes = any(map(_can_make_nan, nested_nodes([each])))
                holds_floats = each.dtype in FLOATS or bool(each.type.parts)
                self._nans[each] = holds_floats and (inherits or makes)
        return self._nans[node]

    def _on_integers(self, old: Node, node: Node) -> Tensor | None:
        match op := node.op:
            case Quantize():
                x, scale, zero = map(Tensor, node.inputs)
                levels = to_levels(x, scale, zero, self._shared)
                return check(levels, x == x, _NAN) if self._may_be_nan(x.node) else levels
            case Contract():
                first = old.inputs[0]
                fixed = not (first in self._varying or isinstance(first.op, Placeholder))
                return self._product(op, node, weights_first=fixed and not first.rows)
            case Cast("int32"):
                return self._whole_numbers.get(node.inputs[0])
            case Max() if found := levels_of(node):
                return Dequantize()(found.levels, found.scale, found.zero)
            case Sum() | SumSteps() if (found := levels_of(node.inputs[0])) and found.is_per_tensor:
                return op(found.centred) * found.scale  # Exact, in any order.
            case Take(0) if found := levels_of(node.inputs[0]):
                return _rows(found, Tensor(node.inputs[1]))
        return None

    def _product(self, op: Contract, node: Node, weights_first: bool) -> Tensor | None:
        sides = [(op.left, levels_of(node.inputs[0])), (op.right, levels_of(node.inputs[1]))]
        (left, x), (right, weights) = reversed(sides) if weights_first else sides
        if not x or not weights or not x.is_per_tensor or weights.levels.rows or node.is_partial:
            return None
        extents = op.extents(*node.inputs)
        summed = [axis for axis, c in enumerate(right) if c not in op.result]
        if (
            0 in extents.values()
            or math.prod(weights.levels.shape[axis] for axis in summed) > LONGEST_SUM
            or any(_varies(each, summed) for each in (weights.scale, weights.zero))
        ):
            return None
        # Without its axes of 1, a depthwise convolution has the shape of the work that follows.
        result = "".join(c for c in op.result if extents[c] != 1)
        product = IntegerContract(left, right, result, _is_small(weights.levels.node))
        sums = _centred_sums(product, x, weights)
        scale = x.scale * aligned(weights.scale, right, result)
        y = (sums.astype(node.dtype) * scale).reshape(node.shape)
        if scalar_value(x.scale.node) == scalar_value(weights.scale.node) == 1:
            self._whole_numbers[y.node] = sums.reshape(node.shape)
        return y


def _can_make_nan(node: Node) -> bool:
    if node.op == Elementwise("divide"):
        return not isinstance(shapes.unbroadcast(node.inputs[1]).op, Constant)
    return isinstance(node.op, Elementwise) and node.op.function in _PARTIAL_FUNCTIONS


def _is_small(levels: Node) -> bool:
    """Whether weights are within `SMALL_WEIGHT`. A model's uint8 weights can never change."""
    for node in ancestors([levels]):
        is_stored = isinstance(node.op, Variable) and node.dtype == "uint8"
        if node.rows or not (node.inputs or is_stored or isinstance(node.op, Constant)):
            return False
    return are_small(evaluate(Graph((), (levels,)), Batch(0), ())[0])


def _whole(zero: Tensor) -> Tensor:
    """A zero point as int32, without the floats that held it, which a target may lack."""
    op = zero.node.op
    if isinstance(op, Constant):
        return leaves.constant(op.array, "int32")
    if isinstance(op, View):
        return op(_whole(Tensor(zero.node.inputs[0])))
    from_integers = isinstance(op, Cast) and zero.node.inputs[0].dtype not in FLOATS
    return (Tensor(zero.node.inputs[0]) if from_integers else zero).astype("int32")


def _centred_sums(op: IntegerContract, x: Levels, weights: Levels) -> Tensor:
    """sum((x - a)(w - b)) = sum(x (w - 128)) - a sum(w - 128) - (b - 128) sum(x - a)"""
    sums, zero = op(x.levels, weights.levels), _whole(x.zero)
    if scalar_value(x.zero.node) != 0:
        signed = weights.levels.astype("int32") - SIGNED_ZERO
        sums = sums - zero * _summed(signed, op.right, op.result)
    if scalar_value(weights.zero.node) != SIGNED_ZERO:
        excess = aligned(_whole(weights.zero) - SIGNED_ZERO, op.right, op.result)
        sums = sums - excess * _summed(x.levels.astype("int32") - zero, op.left, op.result)
    return sums


def aligned(x: Tensor, term: str, letters: str) -> Tensor:
    """`x`, whose axes are `term`, shaped to broadcast over `letters`. Its other axes are 1."""
    if not x.shape:
        return x
    order = [term.index(c) for c in letters if c in term]
    order += [axis for axis, c in enumerate(term) if c not in letters]
    shape = [x.shape[term.index(c)] if c in term else 1 for c in letters]
    return shapes.transpose(x, order).reshape(shape)


def sum_of_products(op: IntegerContract, x: Tensor, weights: Tensor) -> Tensor:
    """An integer product as elementwise work and a sum, for one that isn't a matmul."""
    letters = op.left + "".join(c for c in op.result if c not in op.left)
    left, right = x.astype("int32"), weights.astype("int32") - SIGNED_ZERO
    terms = aligned(left, op.left, letters) * aligned(right, op.right, letters)
    return _summed(terms, letters, op.result)


def _summed(x: Tensor, term: str, result: str) -> Tensor:
    """`x`, whose axes are `term`, summed over those that `result` lacks and aligned with it."""
    axes = tuple(axis for axis, c in enumerate(term) if c not in result and x.shape[axis] != 1)
    return aligned(Sum(axes)(x) if axes else x, term, result)


def _varies(x: Tensor, axes: list[int]) -> bool:
    return bool(x.shape) and any(x.shape[axis] != 1 for axis in axes)


def _rows(table: Levels, ids: Tensor) -> Tensor | None:
    """An embedding lookup that dequantises only its rows. An id out of range gets a scale of 0."""
    count, *item = table.levels.shape
    if table.zero.shape or _varies(table.scale, list(range(1, 1 + len(item)))):
        return None
    scales = shapes.broadcast_to(table.scale, (count, *[1] * len(item)))
    rows = Levels(Take(0)(table.levels, ids), table.scale, table.zero)
    return rows.centred * Take(0)(scales, ids)
