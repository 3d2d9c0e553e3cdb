"""The function transforms and loops, for callers with arrays as well as inside traced code."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from dunnock.autodiff import transforms
from dunnock.autodiff.custom import with_custom_gradient
from dunnock.autodiff.transforms import Function, Positions
from dunnock.data.ragged import Ragged
from dunnock.graph import tree as trees
from dunnock.ops import loop as loops
from dunnock.ops import scan as scans
from dunnock.ops import scope
from dunnock.ops.random import random_seed
from dunnock.runtime.jitting import jit


def value_and_grad(function: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """A compiled function that gives `(function(...), its gradient)`; see `grad`."""
    return jit(transforms.value_and_grad(function, argnums, has_aux))


def grad(function: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """A compiled function that gives the gradient of a scalar `function`.

    The gradient is nested like the argument `argnums`, or is a tuple if that is several. With
    `has_aux`, the function returns `(scalar, aux)`, and this gives `(gradient, aux)`.
    """
    both = transforms.value_and_grad(function, argnums, has_aux)

    def gradient(*positional: Any, **keywords: Any) -> Any:
        value, found = both(*positional, **keywords)
        return (found, value[1]) if has_aux else found

    return jit(gradient)


def jvp(
    function: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> Any:
    """`(function(*primals), its derivative along tangents)`, by forward mode, and then any aux."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise ValueError("The primals and the tangents are tuples, with one item per argument.")
    run = functools.partial(transforms.jvp, function, has_aux=has_aux)
    return jit(run)(tuple(primals), tuple(tangents))


def vjp(function: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`(function(*primals), pullback)`, and then any aux.

    `pullback(cotangent)` gives a tuple with a gradient for each primal. Outside traced code, it
    runs the function again, with the same draws.
    """
    if scope.is_tracing():
        return transforms.vjp(function, *primals, has_aux=has_aux)
    seed, given = random_seed(None), copy.deepcopy(primals)

    def pulled(primals: Any, cotangent: Any) -> Any:
        return transforms.vjp(function, *primals, has_aux=has_aux)[1](cotangent)

    def results(primals: Any) -> Any:
        return transforms.vjp(function, *primals, has_aux=has_aux)[::2]

    result, *aux = jit(results, seed=seed)(given)
    return result, lambda cotangent: jit(pulled, seed=seed)(given, cotangent), *aux


def jacobian(function: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """A compiled function that gives the Jacobian, by reverse mode.

    For each output, it has an array of shape `(*output, *input)` for each input in `argnums`.
    """
    return jit(transforms.jacobian(function, argnums, has_aux))


def hessian(function: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """A compiled function that gives the Jacobian of the Jacobian."""
    return jit(transforms.hessian(function, argnums, has_aux))


def vmap(function: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """A compiled function that maps `function` over an axis of its arguments.

    `in_axes` is an axis, or is nested as the arguments are; `None` shares an argument among the
    members. Keywords are mapped over axis 0. `out_axes` says where the results have the members.
    Each member has its own random draws.
    """
    return jit(transforms.vmap(function, in_axes, out_axes))


def loop(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> Any:
    """Run `step(carry, x) -> (carry, y)` along axis 0 of `xs`, giving `(final carry, ys)`.

    All three may be nested. With no `xs`, give the `length`. The step is traced once, whatever the
    length, and each pass has its own random draws.
    """
    return jit(functools.partial(loops.loop, step, length=length, reverse=reverse))(carry, xs)


def while_loop(
    condition: Callable[[Any], Any],
    body: Callable[[Any], Any],
    carry: Any,
    *,
    max_steps: int | None = None,
) -> Any:
    """Repeat `carry = body(carry)` while `condition(carry)` holds, and give the last carry.

    Under `vmap`, each member stops at its own time. A loop that would exceed `max_steps` raises.
    The reverse derivative needs that bound, and takes so many passes.
    """
    return jit(functools.partial(loops.while_loop, condition, body, max_steps=max_steps))(carry)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    xs: Any,
    *,
    reverse: bool = False,
    shared: bool = False,
) -> Any:
    """Run `step(state, x) -> (state, y)` along sequences, giving `(final state, ys)`.

    `xs` is sequences, or a tuple or dict of them. The state may be nested too. A part with two or
    more axes has a row for each sequence, unless it is `shared`; a number or a vector always is.
    The step sees one row per sequence, of what it captures too, and must not mix them.
    """
    if not scope.is_tracing():
        xs = trees.map(Ragged, xs, is_leaf=lambda value: isinstance(value, list))
    return jit(functools.partial(scans.scan, step, reverse=reverse, shared=shared))(state, xs)


# A hand-written gradient may call its own function, which then has that gradient too, for the next
# order of derivative. Tracing must end, so past this depth the function is differentiated as it is.
_MOST_NESTED = 3
_being_traced: ContextVar[tuple[custom_vjp, ...]] = ContextVar("custom_vjp", default=())


class custom_vjp:
    """A function with a hand-written gradient, which `defvjp` gives.

    The arguments in `nondiff_argnums` may be any objects, and have no gradient.
    """

    def __init__(self, function: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, function)
        self._function, self._fixed = function, sorted(nondiff_argnums)
        self._signature = inspect.signature(function)
        self._passes: tuple[Function, Function] | None = None

    def defvjp(self, forward: Function, backward: Function) -> None:
        """`forward(*arguments)` gives `(result, residuals)`.

        `backward(*nondiff arguments, residuals, cotangent)` gives a tuple with the gradient of each
        other argument, or `None` for zeros.
        """
        self._passes = forward, backward

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        """The result of `forward`, whose gradient is that of `backward`."""
        if self._passes is None:
            raise TypeError("Call defvjp(forward, backward) before calling this function.")
        (forward, backward), bound = self._passes, self._signature.bind(*positional, **keywords)
        bound.apply_defaults()
        if named := sorted(keywords.keys() & bound.kwargs.keys()):
            raise TypeError(f"A hand-written gradient takes positional arguments, unlike {named}.")
        if (outer := _being_traced.get()).count(self) == _MOST_NESTED:
            return self._function(*bound.args)
        fixed = {n: bound.args[n] for n in self._fixed}

        def with_fixed(*others: Any) -> Any:
            rest = iter(others)
            return forward(
                *(fixed[n] if n in fixed else next(rest) for n in range(len(bound.args)))
            )

        pulled = functools.partial(backward, *fixed.values())
        others = (x for n, x in enumerate(bound.args) if n not in fixed)
        token = _being_traced.set((*outer, self))
        try:
            return jit(functools.partial(with_custom_gradient, with_fixed, pulled))(*others)
        finally:
            _being_traced.reset(token)


def tree_map(function: Function, tree: Any, *others: Any, is_leaf: Function | None = None) -> Any:
    """`function` of each leaf of `tree`, and of the matching parts of `others`.

    Dicts, lists, tuples, named tuples and dataclasses are trees, and `None` is an empty one.
    """
    return trees.map(function, tree, *others, is_leaf=is_leaf)
