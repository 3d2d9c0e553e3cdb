"""Weight prepacking: constant weights are copied once into the layout that a matmul reads."""

from __future__ import annotations

import math
from dataclasses import replace

from dunnock.compiler.cpu.matmul.tiling import choose_tiling, lanes_for
from dunnock.compiler.fusion import left_operand
from dunnock.compiler.kernels import Axis
from dunnock.compiler.llvm.target import CACHE_LINE, Target, odd_multiple
from dunnock.compiler.passes.lowered import Unpacked, copy
from dunnock.compiler.passes.prologue import steady_nodes
from dunnock.compiler.passes.simplify import column_letter
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import rebuild
from dunnock.graph.types import ITEM_BYTES
from dunnock.ops import shapes
from dunnock.ops.primitive import View
from dunnock.ops.products import Contract
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Windows

_SMALLEST_BYTES = 64 * 1024  # A smaller matrix is read as quickly unpacked.


def pack_weights(graph: Graph, target: Target) -> Graph:
    """Pack the matmul operands that depend only on weights. The prologue then does so once.

    Before: x @ w
    After:  x @ unpacked(copy(w.reshape(depth, panels, width).transpose(1, 0, 2)))
    """
    steady = steady_nodes(graph)
    packed: dict[tuple[Node, tuple[int, ...], int], Tensor] = {}

    def build(node: Node, operands: list[Node]) -> Node:
        op = node.op
        # A product in bfloat16 packs its operands itself, as it rounds them.
        if not isinstance(op, Contract) or op.narrowed_to == "bfloat16" or node in steady:
            return node.with_inputs(operands)
        side, column = left_operand(node), str(column_letter(op, *node.inputs))
        left, right = (op.left, op.right)[side], (op.left, op.right)[1 - side]
        x, weights = operands[side], operands[1 - side]
        extents = op.extents(*node.inputs)
        rows = _tile_rows(x, [extents[c] for c in op.result if c not in right])
        if node.inputs[1 - side] not in steady or column in left:
            return node.with_inputs(operands)
        if not _pays(weights, right.index(column), rows):
            return node.with_inputs(operands)

        outer = "".join(c for c in op.result if c in right and c != column)
        letters = outer + "".join(c for c in left if c in right and c not in op.result) + column
        lanes = lanes_for(target, node.dtype, extents[column])
        vectors = -(-extents[column] // lanes)
        width = lanes * choose_tiling(rows, vectors, target.registers).vectors
        key = weights, tuple(map(right.index, letters)), width
        if key not in packed:
            packed[key] = _in_panels(shapes.transpose(Tensor(weights), key[1]), len(outer), width)
        return Node(type(op)(left, letters, op.result), x, packed[key].node)

    return rebuild(graph, build)


def _tile_rows(x: Node, extents: list[object]) -> Axis:
    """The matmul's innermost row axis. The axes of sliding windows can't be merged into one."""
    extents = [n for n in extents if n != 1]
    extents = extents[-1:] if isinstance(x.op, Windows) else extents
    fixed = [n for n in extents if isinstance(n, int)]
    return Axis(math.prod(fixed), scaled=fixed != extents)


def _pays(weights: Node, column: int, rows: Axis) -> bool:
    views = _views(weights)
    if views & {shapes.Broadcast, Windows}:  # A copy could be far larger than its source.
        return False
    if shapes.Transpose in views or math.prod(weights.shape[column + 1 :]) > 1:
        return True
    large = weights.type.row_size * ITEM_BYTES[weights.dtype] >= _SMALLEST_BYTES
    return large and (rows.scaled or rows.extent > 2)


def _views(node: Node) -> set[type]:
    return {type(node.op), *_views(node.inputs[0])} if isinstance(node.op, View) else set()


def _in_panels(weights: Tensor, axis: int, width: int) -> Tensor:
    """The same matrix, stored as (*outer, panels, *depth, width), where `axis` starts the depth."""
    *others, columns = weights.shape
    padded = shapes.pad_axis(weights, weights.ndim - 1, 0, -columns % width)
    panels = shapes.moveaxis(padded.reshape(*others, -1, width), -2, axis)
    return Tensor(Node(Unpacked(axis, columns), copy(panels.node)))


def lay_out_loop_weights(contract: Contract, node: Node) -> tuple[Contract, list[Node]]:
    """Copy the fixed operand of a matmul in a loop, once, into the layout that its tiles read.

    Its columns go last, and its rows an odd number of cache lines apart, so that they spread over
    the whole cache.
    """
    column = column_letter(contract, *node.inputs)
    terms, operands = [contract.left, contract.right], list(node.inputs)
    for position, term in enumerate(terms):
        if operands[position].rows or not column or column not in term:
            continue
        weights = shapes.moveaxis(Tensor(operands[position]), term.index(column), -1)
        terms[position] = term.replace(column, "") + column
        axis, width = weights.ndim - 1, weights.shape[-1]
        pitch = odd_multiple(width, CACHE_LINE // ITEM_BYTES[weights.dtype])
        padded = shapes.pad_axis(Tensor(copy(weights.node)), axis, 0, pitch - width)
        operands[position] = shapes.Slice(axis, 0, width)(padded).node
    return replace(contract, left=terms[0], right=terms[1]), operands
