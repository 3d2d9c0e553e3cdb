"""Chooses how to compute each convolution, and each of its gradients."""

from __future__ import annotations

import functools

from dunnock.compiler.cpu.passes.winograd import Winograd
from dunnock.compiler.llvm.target import Target
from dunnock.compiler.passes.convolutions import crops_of, image_gradient
from dunnock.compiler.passes.prologue import steady_nodes
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import rebuild
from dunnock.graph.types import ITEM_BYTES
from dunnock.ops import shapes
from dunnock.ops.match import Convolution, as_convolution
from dunnock.ops.products import Contract
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Fold, Windows

# What a vector of the kernel costs for each sample, in multiply-adds: from main memory, and nearer.
_FAR_COST, _NEAR_COST = 14, 2


def plan_convolutions(graph: Graph, target: Target) -> Graph:
    """Use Winograd's transform where it pays, and gather a depthwise gradient.

    A forward pass that will be differentiated stays direct. The transform leaves rounding errors
    where a result is exactly zero or two are equal, and those would steer a ReLU or a maximum.
    It saves more than bfloat16 does, and would magnify that rounding, so its products are float32.
    """
    if not any(isinstance(node.op, Windows) for node in graph.nodes):
        return graph
    steady, gather = steady_nodes(graph), functools.partial(_image_gradient, target)

    def build(old: Node, operands: list[Node]) -> Node:
        node, better = old.with_inputs(operands), None
        if isinstance(old.op, Fold):
            better = image_gradient(old.op, operands[0], crops_of(graph, old, old.op), gather)
        elif isinstance(op := old.op, Contract) and isinstance(window := operands[0].op, Windows):
            image, other = Tensor(operands[0].inputs[0]), Tensor(operands[1])
            if not (forward := as_convolution(node)):
                backward = Convolution(window, op.left, op.result, op.right, op.extents(*operands))
                better = _kernel_gradient(backward, image, other, target)
            elif old.inputs[1] in steady and all(len(graph.users[x]) == 1 for x in old.inputs):
                better = _inference(forward, image, other, target)  # No gradient reads either.
        return node if better is None else better.node

    return rebuild(graph, build)


def _winograd(
    found: Convolution, target: Target, dtype: str, *, for_one_sample: bool
) -> Winograd | None:
    dense = len(found.channels) == len(found.filters) == 1 and found.channels != found.filters
    if not found.is_valid or not dense or len(found.taps) > 3 or found.window.axis > 8:
        return None
    channels, filters = found.extents[found.channels], found.extents[found.filters]
    size = channels * filters * 4 ** len(found.taps) * ITEM_BYTES[dtype]
    cost = _FAR_COST if for_one_sample and size > target.cache_bytes else _NEAR_COST
    places = [found.extents[c] for c in found.pixels[found.window.axis :]]
    return Winograd.quickest(found.window, places, channels, filters, target.lanes(dtype), cost)


def _ordered(x: Tensor, letters: str, wanted: str) -> Tensor:
    return shapes.transpose(x, [letters.index(c) for c in wanted])


def _inference(found: Convolution, image: Tensor, kernel: Tensor, target: Target) -> Tensor | None:
    winograd = _winograd(found, target, image.dtype, for_one_sample=True)
    if not winograd or _is_causal(image.node):
        return None
    return winograd.convolve(image, _ordered(kernel, found.kernel, found.plain_kernel))


def _is_causal(image: Node) -> bool:
    """Whether some axis is padded only at its start. A tile would let later steps reach back."""
    while isinstance(image.op, shapes.Concatenate):
        real = [x for x in image.inputs if not isinstance(x.op, shapes.Broadcast)]
        if len(real) != 1 or real[0] is image.inputs[-1]:
            return len(real) == 1
        image = real[0]
    return False


def _kernel_gradient(found: Convolution, x: Tensor, dy: Tensor, target: Target) -> Tensor | None:
    if not (winograd := _winograd(found, target, x.dtype, for_one_sample=False)):
        return None
    return _ordered(winograd.kernel_gradient(x, dy), found.plain_kernel, found.kernel)


def _image_gradient(target: Target, found: Convolution, dy: Tensor, w: Tensor) -> Tensor | None:
    if winograd := _winograd(found, target, dy.dtype, for_one_sample=False):
        return winograd.convolve(dy, _ordered(w, found.kernel, found.plain_kernel))
    return found.directly(dy, w) if found.is_depthwise else None
