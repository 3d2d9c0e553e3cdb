"""Finding the bytes behind a float tensor, and the cheapest way from floats back to bytes."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Node, Op
from dunnock.graph.types import Array, Shape
from dunnock.ops import arithmetic, leaves, shapes
from dunnock.ops.elementwise import Elementwise, Where
from dunnock.ops.leaves import Constant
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
        return levels if uniform(self.zero.node) == 0 else levels - self.zero

    def has_grid(self, scale: Tensor, zero: Tensor) -> bool:
        pairs = (self.scale.node, scale.node), (self.zero.node, zero.node)
        return all(a is b or (isinstance(a.op, Constant) and a.op == b.op) for a, b in pairs)


def uniform(node: Node) -> float | None:
    """The value in every element of a node, if it is one known number."""
    while isinstance(node.op, View):
        node = node.inputs[0]
    known = isinstance(node.op, Constant) and node.type.row_size == 1
    return float(node.op.evaluate(Batch(0)).item()) if known else None


def levels_of(node: Node, *, floor: bool = False) -> Levels | None:
    """The same views, padding and pooling, of the bytes that `node` was dequantised from.

    With `floor`, padding of minus infinity stands for the lowest level, as it can in a maximum.
    """
    op = node.op
    if isinstance(op, Dequantize):
        levels, scale, zero = map(Tensor, node.inputs)
        if scale.shape and not all(isinstance(x.op, Constant) for x in node.inputs[1:]):
            return None
        return Levels(levels, _compact(scale), _compact(zero))
    if isinstance(op, Concatenate):
        return _joined(op, node, floor)
    if not isinstance(op, View | StepWindows | Max) and op != Elementwise("copy"):
        return None
    found = levels_of(node.inputs[0], floor=floor or isinstance(op, Max))
    if found is None or isinstance(op, Elementwise):
        return found
    if not found.is_per_tensor:
        if not isinstance(op, View) or node.rows:
            return None
        scale, zero = (_viewed(op, x, found.levels.shape) for x in (found.scale, found.zero))
        return Levels(op(found.levels), scale, zero)
    if isinstance(op, Max):
        peaks = LargestByte(op.axes)(found.levels)
        return replace(found, levels=peaks) if (uniform(found.scale.node) or 0) > 0 else None
    if isinstance(op, StepWindows) and uniform(found.zero.node) != 0:
        # The windows are padded with bytes of 0, which the second flip makes the zero point.
        return replace(found, levels=flip_bits(op(flip_bits(found.levels, found.zero)), found.zero))
    return replace(found, levels=op(found.levels))


def _joined(op: Concatenate, node: Node, floor: bool) -> Levels | None:
    fills = (0, -math.inf) if floor else (0,)
    real = {x: levels_of(x, floor=floor) for x in node.inputs if uniform(x) not in fills}
    first = next(iter(real.values()), None)
    if not first or not first.is_per_tensor:
        return None
    pieces = []
    for piece in node.inputs:
        if piece not in real:
            pieces.append(leaves.full(piece.shape, 0 if uniform(piece) else first.zero, "uint8"))
        elif (found := real[piece]) and found.has_grid(first.scale, first.zero):
            pieces.append(found.levels)
        else:
            return None
    return replace(first, levels=op(*pieces))


def _viewed(op: Op, x: Tensor, shape: Shape) -> Tensor:
    if not x.shape:
        return x
    whole = np.broadcast_to(leaves.known_value(x), shape)
    return leaves.constant(_least(op.evaluate(Batch(0), whole)), x.dtype)


def _compact(x: Tensor) -> Tensor:
    return leaves.constant(_least(leaves.known_value(x)), x.dtype) if x.shape else x


def _least(array: Array) -> Array:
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
    step, offset = uniform(scale.node), uniform(zero.node)
    if step is None or offset is None or step <= 0:
        return RoundToByte()(arithmetic.apply("rint", x / scale) + zero)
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
    return RoundToByte()(arithmetic.apply("rint", x / scale) + zero)


def _unclipped(node: Node, lowest: float, highest: float, step: float) -> Node | None:
    """The operand of a ReLU or a clip that the ends of the grid make needless."""

    def below(bound: Node) -> bool:
        return (value := uniform(bound)) is not None and value < lowest + step / 2

    def above(bound: Node) -> bool:
        return (value := uniform(bound)) is not None and value > highest - step / 2

    match node.op, node.inputs:
        case Elementwise("copy"), [x]:
            return x
        case Elementwise("relu"), [x] if lowest == 0:
            return x
        case Elementwise("maximum"), [x, bound] if below(bound):
            return x
        case Elementwise("minimum"), [x, bound] if above(bound):
            return x
        case Where(), [test, bound, x] if test.op == Elementwise("less"):
            first, second = test.inputs
            from_below = first is x and uniform(second) == uniform(bound) and below(bound)
            from_above = second is x and uniform(first) == uniform(bound) and above(bound)
            return x if from_below or from_above else None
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
    elif isinstance(op, Reshape) or op == Elementwise("copy"):
        return _affine(operands[0], factor, offset, shared).reshape(x.shape)
    elif op == Elementwise("add"):
        first, second = operands
        return _affine(first, factor, 0, shared) + _affine(second, factor, offset, shared)
    elif op == Elementwise("multiply") and isinstance(operands[1].node.op, Broadcast):
        y = operands[0] * _affine(operands[1], factor, 0, shared)
    else:
        y = x * factor
    return y + offset if offset else y
