"""QDQ rewrites: move Dequantize past views and pooling, and fold Quantize into its producer."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Node, Op
from dunnock.graph.types import Array, Shape
from dunnock.ops import arithmetic, leaves, shapes
from dunnock.ops.arithmetic import where
from dunnock.ops.elementwise import Elementwise, Where
from dunnock.ops.leaves import Constant
from dunnock.ops.match import is_mark, operands_of, same_value, scalar_value, without_marks
from dunnock.ops.primitive import View
from dunnock.ops.quantization import HIGHEST_LEVEL, Dequantize, LargestByte, RoundToByte, flip_bits
from dunnock.ops.reductions import Max
from dunnock.ops.sequences import StepWindows
from dunnock.ops.shapes import Broadcast, Concatenate, Reshape, Transpose
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Levels:
    """The floats `(levels - zero) * scale`. The last two are scalars, or constants by axis."""

    levels: Tensor
    scale: Tensor
    zero: Tensor

    @property
    def is_per_tensor(self) -> bool:
        return not self.scale.shape and not self.zero.shape

    @property
    def centred(self) -> Tensor:
        """The values in units of the scale."""
        levels = self.levels.astype(self.scale.dtype)
        return levels if scalar_value(self.zero.node) == 0 else levels - self.zero

    def has_grid(self, scale: Tensor, zero: Tensor) -> bool:
        return same_value(self.scale.node, scale.node) and same_value(self.zero.node, zero.node)


def levels_of(node: Node, *, floor: bool = False) -> Levels | None:
    """`node` in quantised form, if only views, padding and max pooling follow its Dequantize.

    With `floor`, padding of minus infinity becomes the lowest level, which is safe in a maximum.
    """
    node = without_marks(node)
    op = node.op
    if isinstance(op, Dequantize):
        levels, scale, zero = map(Tensor, node.inputs)
        if scale.shape and not all(isinstance(x.op, Constant) for x in node.inputs[1:]):
            return None
        return Levels(levels, _compact(scale), _compact(zero))
    if isinstance(op, Concatenate):
        return _concatenated_levels(op, node, floor)
    if not isinstance(op, View | StepWindows | Max):
        return None
    found = levels_of(node.inputs[0], floor=floor or isinstance(op, Max))
    if found is None:
        return None
    if not found.is_per_tensor:
        if not isinstance(op, View) or node.rows:
            return None
        scale, zero = (_viewed(op, x, found.levels.shape) for x in (found.scale, found.zero))
        return Levels(op(found.levels), scale, zero)
    if isinstance(op, Max):
        peaks = LargestByte(op.axes)(found.levels)
        return replace(found, levels=peaks) if (scalar_value(found.scale.node) or 0) > 0 else None
    if isinstance(op, StepWindows) and scalar_value(found.zero.node) != 0:
        # Windows pad with 0. An XOR with the zero point before and after makes that the zero point.
        return replace(found, levels=flip_bits(op(flip_bits(found.levels, found.zero)), found.zero))
    return replace(found, levels=op(found.levels))


def _concatenated_levels(op: Concatenate, node: Node, floor: bool) -> Levels | None:
    fills = (0, -math.inf) if floor else (0,)
    real = {x: levels_of(x, floor=floor) for x in node.inputs if scalar_value(x) not in fills}
    first = next(iter(real.values()), None)
    if not first or not first.is_per_tensor:
        return None
    pieces = []
    for piece in node.inputs:
        if piece not in real:
            pieces.append(
                leaves.full(piece.shape, 0 if scalar_value(piece) else first.zero, "uint8")
            )
        elif (found := real[piece]) and found.has_grid(first.scale, first.zero):
            pieces.append(found.levels)
        else:
            return None
    return replace(first, levels=op(*pieces))


def _viewed(op: Op, x: Tensor, shape: Shape) -> Tensor:
    if not x.shape:
        return x
    whole = np.broadcast_to(leaves.known_value(x), shape)
    return leaves.constant(_unbroadcast_array(op.evaluate(Batch(0), whole)), x.dtype)


def _compact(x: Tensor) -> Tensor:
    return leaves.constant(_unbroadcast_array(leaves.known_value(x)), x.dtype) if x.shape else x


def _unbroadcast_array(array: Array) -> Array:
    """The smallest array that broadcasts to this one: a scalar, or one with as many axes."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        if not array.strides[axis] or (array == first).all():
            array = first
    return array.reshape(()) if array.size == 1 else array


def to_levels(x: Tensor, scale: Tensor, zero: Tensor, shared: Container[Node]) -> Tensor:
    """`Quantize`, done where `x` is computed so that only bytes are stored and moved.

    A `shared` node has other users, so the work that leads to it is left as it is.
    """
    op, operands = x.node.op, [Tensor(operand) for operand in x.node.inputs]
    step, offset = scalar_value(scale.node), scalar_value(zero.node)
    if step is None or offset is None or step <= 0:
        return RoundToByte()(arithmetic.rint(x / scale) + zero)
    if (found := levels_of(x.node)) and found.has_grid(scale, zero):
        return found.levels
    keeps_channels = isinstance(op, Transpose) and op.axes[-1] == x.ndim - 1
    if isinstance(op, Reshape | Concatenate | Broadcast) or keeps_channels:
        return Tensor(Node(op, *(to_levels(each, scale, zero, shared).node for each in operands)))
    inner = _unclipped(x.node, -offset * step, (HIGHEST_LEVEL - offset) * step, step)
    if inner is not None:
        return to_levels(Tensor(inner), scale, zero, shared)
    if x.node not in shared and (found or op in (Elementwise("add"), Elementwise("multiply"))):
        if offset % 2:  # Added before the rounding, it would send each tie to the odd level.
            return RoundToByte()(arithmetic.rint(_affine(x, 1 / step, 0, shared)) + zero)
        return RoundToByte()(_affine(x, 1 / step, offset, shared))
    return RoundToByte()(arithmetic.rint(x / scale) + zero)


def _unclipped(node: Node, lowest: float, highest: float, step: float) -> Node | None:
    """The operand of a mark, or of a ReLU or a clip that Quantize's saturation makes redundant."""

    def below(bound: Node) -> bool:
        return (value := scalar_value(bound)) is not None and value < lowest + step / 2

    def above(bound: Node) -> bool:
        return (value := scalar_value(bound)) is not None and value > highest - step / 2

    if is_mark(node):
        return node.inputs[0]
    match node.op, node.inputs:
        case Elementwise("relu"), [x] if lowest == 0:
            return x
        case Elementwise("maximum"), [x, bound] if below(bound):
            return x
        case Elementwise("minimum"), [x, bound] if above(bound):
            return x
        case Where(), _:
            types = node.type, node.type.with_shape(())
            if found := operands_of(node, lambda x, low: where(x < low, low, x), *types):
                return found[0] if below(found[1]) else None
            if found := operands_of(node, lambda x, high: where(x > high, high, x), *types):
                return found[0] if above(found[1]) else None
    return None


def _affine(x: Tensor, factor: float, offset: float, shared: Container[Node]) -> Tensor:
    """`x * factor + offset`, with both folded into the scales and biases that `x` is made with."""
    op, operands = x.node.op, [Tensor(operand) for operand in x.node.inputs]
    if isinstance(op, Broadcast):
        return shapes.broadcast_to(operands[0] * factor + offset, x.shape)
    if (found := levels_of(x.node)) and found.is_per_tensor:
        y = found.centred * (found.scale * factor)
    elif x.node in shared:
        y = x * factor
    elif isinstance(op, Reshape) or is_mark(x.node):
        return _affine(operands[0], factor, offset, shared).reshape(x.shape)
    elif op == Elementwise("add"):
        first, second = operands
        return _affine(first, factor, 0, shared) + _affine(second, factor, offset, shared)
    elif op == Elementwise("multiply") and isinstance(operands[1].node.op, Broadcast):
        y = operands[0] * _affine(operands[1], factor, 0, shared)
    else:
        y = x * factor
    return y + offset if offset else y
