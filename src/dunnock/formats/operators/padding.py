"""Padding along dynamic time, moved into the window beside it.

PyTorch has no causal convolution. People pad first, or pad both ends and cut the last steps off. As
one window with padding only before it, either can be streamed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from dunnock.graph.node import Node, ancestors
from dunnock.graph.rewrite import with_rows
from dunnock.graph.types import Steps
from dunnock.ops.primitive import View
from dunnock.ops.sequences import StepWindows
from dunnock.ops.tensor import Tensor


def without_padding(x: Tensor) -> tuple[Tensor, int, int]:
    """What `x` was before zeros were put round its steps, and how many before and after."""
    node = x.node
    while isinstance(node.op, View):
        node = node.inputs[0]
    op = node.op
    if not isinstance(op, StepWindows) or (op.size, op.stride) != (1, 1):
        return x, 0, 0
    plain = _rebuilt(x, op.layout, lambda _: Tensor(node.inputs[0])[:, None].node)
    return (x, 0, 0) if plain is None else (plain, op.before, op.after)


def without_last_steps(x: Tensor, count: int) -> Tensor | None:
    """`x[:-count]` as windows with less padding after them, if that is how it was made."""
    windows = [node.op for node in _same_rows(x) if isinstance(node.op, StepWindows)]
    if len(windows) != 1 or windows[0].stride != 1 or windows[0].after < count:
        return None
    shorter = replace(windows[0], after=windows[0].after - count)
    return _rebuilt(x, shorter.places, lambda node: Node(shorter, *node.inputs))


def _same_rows(x: Tensor) -> list[Node]:
    """The nodes that lead to `x` with its rows, back to those that made these rows."""
    others = {node for node in ancestors([x.node]) if node.rows != x.rows}
    return [node for node in ancestors([x.node], stop=others) if node not in others]


def _rebuilt(x: Tensor, layout: Steps, window: Callable[[Node], Node]) -> Tensor | None:
    """`x` in another layout, if it is work on each step of windows. `window` gives the new ones."""
    assert isinstance(x.rows, Steps)
    new: dict[Node, Node] = {}
    for node in _same_rows(x):
        if isinstance(node.op, StepWindows) and node.op.layout != x.rows:
            new[node] = window(node)
        elif not node.inputs or getattr(node.op, "mixes_rows", True):
            return None
        else:
            operands = (new.get(operand, operand) for operand in node.inputs)
            new[node] = Node(with_rows(node.op, {x.rows: layout}), *operands)
    return Tensor(new[x.node])
