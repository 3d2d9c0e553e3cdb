"""Derivatives of functions of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dunnock.autodiff.modes import forward, gradients, independent
from dunnock.graph import tree
from dunnock.graph.types import ShapeError
from dunnock.ops import leaves, shapes
from dunnock.ops.primitive import or_zeros
from dunnock.ops.tensor import Operand, Tensor


def _variable(value: Operand) -> Tensor:
    """A float to differentiate by. Whole numbers count as the reals that they equal."""
    x = leaves.as_tensor(value)
    return independent(x if x.is_float else x.astype(float))


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0
) -> Callable[..., Any]:
    def differentiated(*arguments: Any, **keywords: Any) -> tuple[Tensor, Any]:
        given = list(arguments)
        chosen = [argnums] if isinstance(argnums, int) else list(argnums)
        for position in dict.fromkeys(chosen):
            if not -len(given) <= position < len(given):
                raise ValueError(f"argnums is {argnums}, but there are {len(given)} arguments.")
            given[position] = tree.map(_variable, given[position])
        variables = given[argnums] if isinstance(argnums, int) else tuple(given[i] for i in chosen)
        value = leaves.as_tensor(function(*given, **keywords))
        if value.rows or value.type.row_size != 1 or not value.is_float:
            raise ShapeError(
                f"A gradient is of one float, but the function returned {value.type}. "
                "Take its sum or mean."
            )
        return value, tree.refill(variables, gradients(value, tree.leaves(variables)))

    return differentiated


def jvp(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    def direction(x: Tensor, tangent: Operand) -> Tensor:
        return shapes.broadcast_to(leaves.asarray(tangent, x.dtype), x.shape)

    variables = tree.map(_variable, tuple(primals))
    directions = tree.map(direction, variables, tuple(tangents))
    result = tree.map(leaves.as_tensor, function(*variables))
    outputs = tree.leaves(result)
    moved = forward(outputs, tree.leaves(variables), tree.leaves(directions))
    return result, tree.refill(result, map(or_zeros, moved, outputs))
