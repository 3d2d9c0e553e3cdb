"""Tracing a function together with its hand-written gradient."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from dunnock.autodiff.modes import independent
from dunnock.graph import tree
from dunnock.graph.node import between
from dunnock.graph.rewrite import substitute
from dunnock.graph.types import ShapeError, require
from dunnock.ops import arithmetic, leaves, shapes
from dunnock.ops.custom_gradient import CustomGradient
from dunnock.ops.loop import pass_axis
from dunnock.ops.scan import body_of
from dunnock.ops.tensor import Operand, Tensor


def with_custom_gradient(
    forward_pass: Callable[..., Any], backward_pass: Callable[..., Any], *arguments: Any
) -> Any:
    """The result of `forward_pass`, whose gradient is `backward_pass(residuals, cotangent)`."""
    arguments = tree.map(lambda x: independent(leaves.as_tensor(x)), arguments)
    returned = forward_pass(*arguments)
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise ShapeError(f"A forward pass must return (result, residuals), not {returned!r}.")
    result, residuals = tree.map(leaves.as_tensor, returned[0]), returned[1]
    inputs = [x for x in tree.leaves(arguments) if x.is_float]
    outputs = [y for y in tree.leaves(result) if y.is_float]
    if not outputs:
        return result
    packed = _packed(outputs)
    cotangent = leaves.placeholder(packed.type)
    parts = iter(_unpacked(cotangent, outputs))
    given = tree.map(lambda y: next(parts) if y.is_float else leaves.zeros_like(y), result)
    returned = backward_pass(residuals, given)
    if not isinstance(returned, tuple | list) or len(returned) != len(arguments):
        raise ShapeError(
            f"A hand-written gradient must return a tuple with one item for each of the "
            f"{len(arguments)} arguments, not {returned!r}."
        )
    pulled = [
        _cotangent_for(x, share).node
        for argument, shares in zip(arguments, returned, strict=True)
        for x, share in _paired(argument, shares)
        if x.is_float
    ]
    inside = dict.fromkeys([cotangent.node, *between([cotangent.node], pulled)])
    backward, captured = body_of([cotangent.node], inside, pulled)
    [y] = substitute([packed.node], {x.node: arithmetic.stop_gradient(x).node for x in inputs})
    joined = CustomGradient(backward)(Tensor(y), *inputs, *map(Tensor, captured))
    parts = iter(_unpacked(joined, outputs))
    return tree.map(lambda y: next(parts) if y.is_float else y, result)


def _paired(argument: Any, shares: Any) -> list[tuple[Tensor, Any]]:
    """Each tensor of an argument, with its cotangent. `None` is zeros for a whole subtree."""
    items, given = tree.children(argument), tree.children(shares)
    if items is None or shares is None:
        return [(x, shares) for x in tree.leaves(argument)]
    require(
        given is not None and given.keys() == items.keys(),
        f"{shares!r} isn't nested as {argument!r}.",
    )
    return [pair for key, item in items.items() for pair in _paired(item, (given or {})[key])]


def _cotangent_for(x: Tensor, share: Operand) -> Tensor:
    share = leaves.zeros_like(x) if share is None else leaves.asarray(share, x.dtype)
    require(share.shape == x.shape, f"A hand-written gradient gave {share.shape} for a {x.type}.")
    return share


def _packed(outputs: Sequence[Tensor]) -> Tensor:
    """Several results as one, since the gradient may need all their cotangents together."""
    if len(outputs) == 1:
        return outputs[0]
    return shapes.concatenate([y.reshape(*y.shape[: pass_axis(y)], -1) for y in outputs], -1)


def _unpacked(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    if len(like) == 1:
        return [packed]
    edges = [*itertools.accumulate(y.type.row_size for y in like)][:-1]
    pairs = zip(shapes.split(packed, edges, -1), like, strict=True)
    return [part.reshape(y.shape).astype(y.dtype) for part, y in pairs]
