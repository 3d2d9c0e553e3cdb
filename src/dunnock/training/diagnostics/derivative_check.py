"""Tests a network's first and second derivatives against central differences."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.autodiff.modes import forward, gradients, independent
from dunnock.data.fields import Field, feed
from dunnock.data.ragged import values_of
from dunnock.graph import tree
from dunnock.graph.types import FLOATS, Array, Steps
from dunnock.model.inputs import Input
from dunnock.model.model import Model
from dunnock.model.state import ModelState
from dunnock.network.apply import apply_network
from dunnock.nn.recurrent import Cell, Recurrent
from dunnock.ops.arithmetic import sin
from dunnock.ops.primitive import or_zeros
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variant import Signature, Traced

_LENGTHS = (7, 1, 0, 4)
# A long step may cross a kink and a short one is lost in rounding, so the best of these counts.
_STEPS = (1e-5, 1e-6, 1e-7, 1e-4)
# Below this fraction of its function's size, a derivative is compared in absolute terms.
_SMALL_DERIVATIVE = 1e-3

Derivatives = Callable[[Sequence[Array], Sequence[Array]], dict[str, Any]]


def check_derivatives(
    net: Callable[..., Any],
    inputs: Input | Mapping[str, Input],
    *,
    x: Any = None,
    order: int = 2,
    tolerance: float = 1e-6,
    seed: int = 0,
    backend: str = "native",
) -> float:
    """Raise `AssertionError` unless `net`'s derivatives match central differences, in float64.

    `net` and `inputs` are as for `dn.Model`; a cell is run along sequences. Forward and reverse
    mode are checked for each float input and trainable weight, in training and in evaluation. `x`
    is a batch to check on, in place of a random one. Returns the largest relative error.
    """
    if order not in (1, 2):
        raise ValueError(f"The order is 1 or 2, not {order!r}.")
    if isinstance(net, Model):
        raise TypeError("check_derivatives takes a layer, cell or function, not a model.")
    net = Recurrent(net) if isinstance(net, Cell) else net
    model = Model(net, inputs, seed=seed, dtype="float64", backend=backend)
    state = model.internals
    rng, fields = np.random.default_rng(seed), state.inference.fields
    given = [_random(f, rng) for f in fields] if x is None else state.inference.in_order(x)
    batch, point = feed(fields, given)
    # Perturb the weights: at their initial zeros and ones, a wrong term could vanish.
    weights = state.split(model.get_flat())
    point += [np.array(w + 0.1 * rng.standard_normal(w.shape)) for w in weights.values()]
    fields += tuple(Field(f"weight {n!r}", state.weights.tensors[n].type) for n in weights)
    floats = [n for n, field in enumerate(fields) if field.type.dtype in FLOATS]

    function = state.inference.function(feed, functools.partial(_derivatives, state, order))
    worst = 0.0
    for mode in ("evaluation", "training"):
        variant = function.variant(Signature(fields + fields, mode == "training"), batch)

        def run(at: Sequence[Array], direction: Sequence[Array], variant: Any = variant) -> Any:
            return variant.run(batch, [*at, *direction])

        for n in floats:
            for what, error in _errors(run, point, n, rng).items():
                if not error <= tolerance:
                    raise AssertionError(_failure(what, fields[n].name, mode, error, tolerance))
                worst = max(worst, error)
    return worst


def _random(field: Field, rng: np.random.Generator) -> Any:
    shape, dtype = field.type.row_shape, field.type.dtype
    draw = rng.standard_normal if dtype in FLOATS else functools.partial(rng.integers, 0, 2)
    if isinstance(field.type.rows, Steps):
        return [draw((length, *shape)) for length in _LENGTHS]
    return draw((len(_LENGTHS), *shape))


def _derivatives(model: ModelState, order: int, training: bool, *tensors: Tensor) -> Traced:
    """Derivatives of a nonlinear scalar of the outputs. `tensors` are a point and a direction."""
    half, inputs = len(tensors) // 2, len(model.inference.fields)
    point = [independent(x) for x in tensors[:half]]
    direction = [d if d.is_float else None for d in tensors[half:]]
    weights = model.weights.tensors | dict(zip(model.trainable, point[inputs:], strict=True))
    output = apply_network(model.blueprint, point[:inputs], weights, training=training).output
    value = functools.reduce(Tensor.__add__, (sin(y + 1).sum() for y in tree.leaves(output)))
    gradient = gradients(value, point)
    tangent = or_zeros(forward([value], point, direction)[0], value)
    found = {"value": value, "gradient": gradient, "forward": tangent}
    if order == 2:
        found["forward over reverse"] = list(
            map(or_zeros, forward(gradient, point, direction), point)
        )
        found["reverse over forward"] = gradients(tangent, point)
    return Traced(found, key=model.key, training=training)


def _errors(
    run: Derivatives, point: Sequence[Array], moving: int, rng: np.random.Generator
) -> dict[str, float]:
    """The relative error of each derivative, along a random move of one array."""
    direction = [np.zeros_like(each) for each in point]
    move = direction[moving] = np.array(rng.standard_normal(point[moving].shape))

    def at(distance: float) -> dict[str, Array]:
        moved = [*point]
        moved[moving] = np.array(point[moving] + distance * move)
        found = run(moved, direction)
        found["reverse"] = (_flat(found["gradient"][moving]) * move.ravel()).sum()
        return {name: _flat(each) for name, each in found.items()}

    here = at(0)
    around = {step: (at(step), at(-step)) for step in _STEPS}

    def error(derivative: str, of: str) -> float:
        estimates = ((a[of] - b[of]) / (2 * step) for step, (a, b) in around.items())
        size = max(
            _largest(here[derivative]), _SMALL_DERIVATIVE * _largest(here[of]), np.finfo(float).tiny
        )
        found = [
            _largest(here[derivative] - each) / max(size, _largest(each)) for each in estimates
        ]
        return float(np.fmin.reduce(found))

    ways = {"reverse": "value", "forward": "value"}
    ways |= {"forward over reverse": "gradient", "reverse over forward": "gradient"}
    with np.errstate(invalid="ignore"):
        return {way: error(way, of) for way, of in ways.items() if way in here}


def _flat(results: Any) -> Array:
    return np.concatenate([np.ravel(values_of(x)) for x in tree.leaves(results)])


def _largest(values: Array) -> float:
    return float(np.abs(values).max(initial=0))


def _failure(way: str, variable: str, mode: str, error: float, tolerance: float) -> str:
    order = "second" if " over " in way else "first"
    start = f"In {mode}, the {order} derivative ({way} mode) with respect to {variable}"
    if not np.isfinite(error):
        return f"{start} is not finite. Look for a sqrt, log or division at zero, even in a where."
    return (
        f"{start} differs from central differences by {error:.1e}, and the tolerance is "
        f"{tolerance:g}. Look for a stop_gradient, or a kink at this very point."
    )
