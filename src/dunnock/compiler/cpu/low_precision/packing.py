"""Lays out int8 products for dot-product instructions: four terms of the sum to a 32-bit word."""

from __future__ import annotations

import math
import string
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.compiler.low_precision.integers import aligned, sum_of_products
from dunnock.compiler.passes.lowered import TakeRows, copy
from dunnock.compiler.passes.rules import rewrite_ops
from dunnock.compiler.passes.simplify import column_letter
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import Array, Type
from dunnock.ops import shapes
from dunnock.ops.products import Contract
from dunnock.ops.quantization import SIGNED_ZERO, FlipBits, IntegerContract, flip_bits
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Windows

TERMS = 4


@dataclass(frozen=True)
class ByteProduct(Contract):
    """Unsigned bytes times signed ones, summed in int32.

    The signed ones come `TERMS` to an int32, and the other operand has an axis of its own for
    those terms. A depthwise product takes one term at a time, so both its operands are bytes.
    """

    name = "byte_product"
    narrowed_to = "int8"

    def infer(self, left: Type, right: Type) -> Type:
        return IntegerContract(self.left, self.right, self.result).infer(left, right)

    def evaluate(self, batch: Batch, left: Array, right: Array) -> Any:
        letters = self.right
        if right.dtype.name == "int32":
            letters += self.left[-1]
            right = ((right[..., None] >> np.arange(TERMS) * 8) & 0xFF).astype("uint8")
        plain = IntegerContract(self.left, letters, self.result)
        return plain.evaluate(batch, left, right ^ SIGNED_ZERO)


@dataclass(frozen=True)
class SmallByteProduct(ByteProduct):
    """One whose signed bytes are within `SMALL_WEIGHT` of 0."""

    name = "small_byte_product"
    narrowed_to = "7-bit int8"


def pack_integers(graph: Graph) -> Graph:
    """Pack the weights of integer products into words. That runs once, not at each call.

    Before: integer_contract("nk,kf->nf", x, w)
    After:  byte_product("nkt,kf->nf", x.reshape(n, -1, 4), every four rows of w as one of words)
    """
    return rewrite_ops(graph, IntegerContract | FlipBits, _pack)


def _pack(node: Node) -> Node | None:
    if isinstance(node.op, IntegerContract):
        return _product(node.op, *map(Tensor, node.inputs)).node
    if isinstance(node.op, FlipBits) and _is_step_windows(windows := node.inputs[0]):
        # Flip each row once, so that the product can read the windows without a copy.
        mask = Tensor(shapes.unbroadcast(node.inputs[1]))
        return windows.with_inputs(
            [flip_bits(Tensor(windows.inputs[0]), mask).node, windows.inputs[1]]
        )
    return None


def _is_step_windows(node: Node) -> bool:
    return isinstance(node.op, TakeRows) and bool(node.op.window) and not node.op.sparse


def _product(op: IntegerContract, x: Tensor, weights: Tensor) -> Tensor:
    left, right, result = op.left, op.right, op.result
    extents = dict(zip(left + right, x.shape + weights.shape, strict=True))
    columns = "".join(c for c in result if c not in left)
    kept = "".join(c for c in result if c in left and c in right)
    summed = "".join(c for c in left if c not in result and (c in right or extents[c] != 1))
    if columns and not result.endswith(columns):
        order = "".join(c for c in result if c not in columns) + columns
        return aligned(_product(replace(op, result=order), x, weights), order, result)
    if not columns:
        signed = copy(flip_bits(aligned(weights, right, summed + kept), SIGNED_ZERO).node)
        depthwise = ByteProduct(left, summed + kept, result)
        if kept and column_letter(depthwise, x.node, signed) == kept[-1]:
            return depthwise(x, Tensor(signed))
        return sum_of_products(op, x, weights)  # It has no axis of columns to vectorise.

    x, others, run = _in_words(x, left, summed)
    outer = kept + columns[:-1] + "".join(c for c in others if c in summed)
    weights = aligned(weights, right, outer + run + columns[-1])
    weights = weights.reshape(*weights.shape[: len(outer)], -1, weights.shape[-1])
    spare = x.shape[-2] * TERMS - weights.shape[-2]
    words = _words(shapes.pad_axis(weights, len(outer), 0, spare, SIGNED_ZERO))
    word, term = [c for c in string.ascii_letters if c not in left + right][:2]
    kind = SmallByteProduct if op.small else ByteProduct
    return kind(others + word + term, outer + word + columns[-1], result)(x, words)


def _words(weights: Tensor) -> Tensor:
    """(..., terms, columns) levels -> (..., terms / 4, columns) words of signed bytes."""
    *outer, _, columns = weights.shape
    grouped = weights.reshape(*outer, -1, TERMS, columns)
    a, b, c, d = (
        flip_bits(term, SIGNED_ZERO).astype("int32") * 256**number
        for number, term in enumerate(shapes.split(grouped, TERMS, -2))
    )
    return Tensor(copy((a + b + c + d).reshape(*outer, -1, columns).node))


def _in_words(x: Tensor, left: str, summed: str) -> tuple[Tensor, str, str]:
    """`x` as (*others, words, TERMS), the letters of `others`, and those of the packed axes.

    Bytes past the end of the packed axes may hold anything, since their weights are zero.
    """
    node, op = x.node, x.node.op
    if left[-1:] and left[-1] in summed:
        if _is_step_windows(node) and node.inputs[0].type.row_shape:
            table = _split(Tensor(node.inputs[0]))
            return Tensor(node.with_inputs([table.node, node.inputs[1]])), left[:-1], left[-1]
        if x.shape[-1] % TERMS == 0:
            return _split(x), left[:-1], left[-1]
        if isinstance(op, Windows) and op.dilations[-1] == 1:
            last_tap = op.axis + 2 * len(op.sizes) - 1
            if set(left[last_tap:]) <= set(summed):
                return _split(_whole_rows(op, x)), left[:last_tap], left[last_tap:]
    others = "".join(c for c in left if c not in summed)
    ordered = aligned(x, left, others + summed)
    flat = ordered.reshape(*ordered.shape[: len(others)], math.prod(ordered.shape[len(others) :]))
    return _split(Tensor(copy(flat.node))), others, summed


def _split(x: Tensor) -> Tensor:
    padded = shapes.pad_axis(x, x.ndim - 1, 0, -x.shape[-1] % TERMS)
    return padded.reshape(*x.shape[:-1], padded.shape[-1] // TERMS, TERMS)


def _whole_rows(op: Windows, windows: Tensor) -> Tensor:
    """With few channels, merge a window's last axis with them, and pad that to whole words."""
    image, axis = Tensor(windows.node.inputs[0]), op.axis + len(op.sizes) - 1
    channels = math.prod(image.shape[axis + 1 :])
    spare = -op.sizes[-1] * channels % TERMS
    image = shapes.pad_axis(image, axis, 0, -(-spare // channels))
    sizes = (*op.sizes[:-1], op.sizes[-1] * channels + spare)
    strides = (*op.strides[:-1], op.strides[-1] * channels)
    runs = Windows(op.axis, sizes, strides, op.dilations)(image.reshape(*image.shape[:axis], -1))
    return shapes.Slice(axis, 0, windows.shape[axis])(runs)
