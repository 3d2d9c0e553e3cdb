"""Derivatives of functions of tensors, and `vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dunnock.autodiff.batching import batched
from dunnock.autodiff.modes import forward, gradients, independent, reverse
from dunnock.graph import tree
from dunnock.graph.node import between
from dunnock.graph.types import ShapeError, require
from dunnock.ops import leaves, random, shapes
from dunnock.ops.loop import pass_axis
from dunnock.ops.primitive import or_zeros
from dunnock.ops.tensor import Operand, Tensor

Function = Callable[..., Any]
Positions = int | Sequence[int]


def _variable(value: Operand) -> Tensor:
    """A float to differentiate by. Whole numbers count as the reals that they equal."""
    x = leaves.as_tensor(value)
    return independent(x if x.is_float else x.astype(float))


def _with_variables(arguments: Sequence[Any], argnums: Positions) -> tuple[list[Any], Any]:
    """The arguments, and those among them that have been made variables."""
    given, chosen = list(arguments), [argnums] if isinstance(argnums, int) else list(argnums)
    for position in chosen:
        if not -len(given) <= position < len(given):
            raise ValueError(f"argnums is {argnums}, but there are {len(given)} arguments.")
    for position in {each % len(given) for each in chosen}:
        given[position] = tree.map(_variable, given[position])
    return given, given[argnums] if isinstance(argnums, int) else tuple(given[n] for n in chosen)


def _and_aux(returned: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return returned, None
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise ShapeError(f"With has_aux, the function must return a pair, not {returned!r}.")
    return returned[0], returned[1]


def _like(x: Tensor, value: Operand) -> Tensor:
    return shapes.broadcast_to(leaves.asarray(value, x.dtype), x.shape)


def value_and_grad(function: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    def differentiated(*arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        given, variables = _with_variables(arguments, argnums)
        value, aux = _and_aux(function(*given, **keywords), has_aux)
        if isinstance(value, tuple | list | dict):
            raise ShapeError(
                f"A gradient is of one float, but the function returned {value!r}. If all but the "
                "first are only to be passed back, give has_aux=True."
            )
        value = leaves.as_tensor(value)
        if value.rows or value.type.row_size != 1 or not value.is_float:
            raise ShapeError(
                f"A gradient is of one float, but the function returned {value.type}. "
                "Take its sum or mean."
            )
        gradient = tree.refill(variables, gradients(value, tree.leaves(variables)))
        return (value, aux) if has_aux else value, gradient

    return differentiated


def jvp(
    function: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    variables = tree.map(_variable, tuple(primals))
    directions = tree.map(_like, variables, tuple(tangents))
    result, aux = _and_aux(function(*variables), has_aux)
    result = tree.map(leaves.as_tensor, result)
    outputs = tree.leaves(result)
    moved = forward(outputs, tree.leaves(variables), tree.leaves(directions))
    tangent = tree.refill(result, map(or_zeros, moved, outputs))
    return (result, tangent, aux) if has_aux else (result, tangent)


def vjp(function: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    variables = tree.map(_variable, primals)
    result, aux = _and_aux(function(*variables), has_aux)
    result, inputs = tree.map(leaves.as_tensor, result), tree.leaves(variables)

    def pullback(cotangent: Any) -> Any:
        outputs, cotangents = tree.leaves(result), tree.leaves(tree.map(_like, result, cotangent))
        given = [each if y.is_float else None for y, each in zip(outputs, cotangents, strict=True)]
        found = reverse(outputs, inputs, given)
        return tree.refill(variables, map(or_zeros, found, inputs))

    return (result, pullback, aux) if has_aux else (result, pullback)


def jacobian(function: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    def differentiated(*arguments: Any, **keywords: Any) -> Any:
        given, variables = _with_variables(arguments, argnums)
        result, aux = _and_aux(function(*given, **keywords), has_aux)
        inputs = tree.leaves(variables)

        def of_output(y: Tensor) -> Any:
            require(
                not any(x.rows for x in (y, *inputs)),
                "A Jacobian needs fixed shapes. For each sample's, use dn.vmap(dn.jacobian(f)).",
            )
            size, seed = y.type.row_size, leaves.placeholder(y.type)
            rows = [*map(or_zeros, reverse([y], inputs, [seed]), inputs)]
            basis = leaves.iota(size)[:, None] == leaves.iota(size)
            found = batched(rows, {seed.node: basis.astype(y.dtype).reshape(size, *y.shape)}, size)
            return tree.refill(variables, (x.reshape(y.shape + x.shape[1:]) for x in found))

        found = tree.map(of_output, tree.map(leaves.as_tensor, result))
        return (found, aux) if has_aux else found

    return differentiated


def hessian(function: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    return jacobian(jacobian(function, argnums, has_aux), argnums, has_aux)


def vmap(function: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        given = arguments, keywords
        pairs = zip(tree.leaves(given), _for_each_leaf((in_axes, 0), given, "in_axes"), strict=True)
        members, sizes, inputs = {}, [], []
        for x, axis in pairs:
            if axis is not None:
                x = leaves.as_tensor(x)
                axis = shapes.as_axis(axis, x.ndim)
                sizes.append(x.shape[axis])
                one = leaves.placeholder(x.type.with_shape(shapes.replaced(x.shape, axis)))
                members[one.node], x = shapes.moveaxis(x, axis, pass_axis(one)), one
            inputs.append(x)
        extent = shapes.common_extent(sizes)
        require(extent is not None, f"vmap needs mapped axes of one size, not of {sizes}.")
        members = {node: shapes.with_leading(x, extent) for node, x in members.items()}
        number = leaves.placeholder(leaves.as_tensor(0).type)
        with random.varying_with(number):
            positional, named = tree.refill(given, inputs)
            result = tree.map(leaves.as_tensor, function(*positional, **named))
        members[number.node] = leaves.Iota(extent)()
        outputs, axes = tree.leaves(result), _for_each_leaf(out_axes, result, "out_axes")
        shared = [y.node for y, axis in zip(outputs, axes, strict=True) if axis is None]
        require(
            set(shared).isdisjoint([*members, *between(members, shared)]),
            "out_axes is None for a result that differs among the members.",
        )
        found = [
            y if axis is None else shapes.moveaxis(every, pass_axis(y), axis)
            for y, every, axis in zip(outputs, batched(outputs, members, extent), axes, strict=True)
        ]
        return tree.refill(result, found)

    return mapped


def _for_each_leaf(axes: Any, values: Any, name: str) -> list[Any]:
    """An axis may stand for a whole subtree."""
    if axes is None or isinstance(axes, int | np.integer):
        return [axes] * len(tree.leaves(values))
    ours, theirs = tree.children(axes), tree.children(values)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        raise ValueError(f"{name} has {axes!r} where the values are {values!r}.")
    return [axis for key in theirs for axis in _for_each_leaf(ours[key], theirs[key], name)]
