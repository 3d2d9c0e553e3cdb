"""Pattern matching: recognising a composite function in a graph of primitives.

A pattern is tensor code. It is traced on placeholders, and compared with the graph node by node.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.node import Node, Op
from dunnock.graph.types import Type
from dunnock.ops import leaves
from dunnock.ops.activations import softmax
from dunnock.ops.elementwise import Cast, Elementwise, Mark, Widen
from dunnock.ops.primitive import View
from dunnock.ops.products import Contract
from dunnock.ops.sequences import StepWindows
from dunnock.ops.shapes import Concatenate, Reshape, unbroadcast
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Sliding, Windows


def is_mark(node: Node) -> bool:
    return isinstance(node.op, Mark)


def without_marks(node: Node) -> Node:
    while is_mark(node):
        node = node.inputs[0]
    return node


def scalar_value(node: Node) -> Any:
    """The number in every element, if `node` is a constant scalar or a view of one. Else `None`."""
    while isinstance(node.op, View):
        node = node.inputs[0]
    op = node.op
    return op.array.item() if isinstance(op, leaves.Constant) and op.type.row_size == 1 else None


def operands_of(node: Node, function: Callable[..., Tensor], *types: Type) -> list[Node] | None:
    """The nodes, of `types`, that `function` was applied to, if that is how `node` was made."""
    holes = [leaves.placeholder(each).node for each in types]
    found: dict[Node, Node] = {}
    pairs = [(function(*map(Tensor, holes)).node, node)]
    while pairs:
        pattern, actual = pairs.pop()
        if pattern in holes:
            first = found.setdefault(pattern, actual)
            if not same_value(first, actual) or pattern.type != actual.type:
                return None
            continue
        same_op = _as_saved(pattern.op) == _as_saved(actual.op)
        if not same_op or len(pattern.inputs) != len(actual.inputs):
            return None
        pairs += zip(pattern.inputs, actual.inputs, strict=True)
    return [found[hole] for hole in holes]


def _as_saved(op: Op) -> Op:
    """A pattern must match a loaded graph too, in which every cast is plain."""
    return Cast(op.dtype) if isinstance(op, Widen) else op


def same_value(a: Node, b: Node) -> bool:
    return a is b or (isinstance(a.op, leaves.Constant) and a.op == b.op)


def softmax_of(node: Node) -> tuple[Node, int] | None:
    """The logits and the axis, if `node` is a softmax."""
    if node.op == Elementwise("divide"):
        for axis in reversed(range(bool(node.rows), len(node.shape))):
            if found := operands_of(node, functools.partial(softmax, axis=axis), node.type):
                return found[0], axis
    return None


def padded_operand(node: Node, *fills: float) -> int | None:
    """If `node` pads one tensor with any of the values `fills`: its position among the operands."""
    if not isinstance(node.op, Concatenate):
        return None

    def is_fill(piece: Node) -> bool:
        op = unbroadcast(piece).op
        return isinstance(op, leaves.Constant) and bool(np.isin(op.array, fills).all())

    others = [position for position, piece in enumerate(node.inputs) if not is_fill(piece)]
    return others[0] if len(others) == 1 else None


@dataclass(frozen=True)
class Convolution:
    """A convolution as the einsum `windows, kernel -> result` (im2col), and its axes' extents."""

    window: Sliding
    windows: str
    kernel: str
    result: str
    extents: dict[str, Any]

    @property
    def pixels(self) -> str:
        """The letters of the batch axes and of the output's spatial axes."""
        return self.windows[: self.window.axis + len(self.window.sizes)]

    @property
    def taps(self) -> str:
        return self.windows[len(self.pixels) :][: len(self.window.sizes)]

    @property
    def channels(self) -> str:
        return self.windows.removeprefix(self.pixels + self.taps)

    @property
    def filters(self) -> str:
        return self.result.removeprefix(self.pixels)

    @property
    def is_valid(self) -> bool:
        expected = {*self.taps, *self.channels, *self.filters}
        slides = self.result.startswith(self.pixels) and set(self.taps).isdisjoint(self.result)
        return slides and set(self.kernel) == expected and 0 not in self.extents.values()

    @property
    def is_depthwise(self) -> bool:
        return all(self.extents[c] == 1 for c in set(self.channels) ^ set(self.filters))

    @property
    def plain_kernel(self) -> str:
        return self.taps + self.channels + self.filters

    def directly(self, image: Tensor, kernel: Tensor, kind: type[Contract] = Contract) -> Tensor:
        window = self.window
        windows = Windows(window.axis, window.sizes, window.strides, window.dilations)(image)
        return kind(self.windows, self.kernel, self.result)(windows, kernel)


def _window_of(node: Node) -> Sliding | None:
    """The window, if `node` slides one over fixed axes or along time."""
    if isinstance(op := node.op, StepWindows):
        return Sliding(0, (op.size,), (op.stride,), (op.dilation,))
    return op if isinstance(op, Windows) else None


def without_group_split(windows: Node) -> Node:
    """Channels are split into groups either before their windows are taken or, as here, after."""
    splits = isinstance(windows.op, Reshape) and windows.shape[:-2] == windows.inputs[0].shape[:-1]
    return windows.inputs[0] if splits else windows


def as_convolution(node: Node) -> Convolution | None:
    """`node` as a contraction of windows with a kernel, whatever layer or file it came from."""
    if not isinstance(op := node.op, Contract):
        return None
    if not (window := _window_of(without_group_split(node.inputs[0]))):
        return None
    found = Convolution(window, op.left, op.right, op.result, op.extents(*node.inputs))
    return found if found.is_valid else None
