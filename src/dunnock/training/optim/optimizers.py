"""`Optimizer`, and the built-in chains of rules."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, ParamSpec, Protocol

from dunnock.graph import tree
from dunnock.graph.printing import call_text, short
from dunnock.graph.types import require
from dunnock.ops import control, leaves
from dunnock.ops.tensor import Operand, Tensor
from dunnock.runtime.jitting import jit
from dunnock.training.optim.changes import axes_of, change_for, factor_for
from dunnock.training.optim.rules import (
    Rule,
    Step,
    _by_moments,
    _decay,
    _velocity,
    by_mean_square,
    by_sum_of_squares,
    may_be_nonzero,
)
from dunnock.training.optim.schedules import RateSchedule

Rate = Any  # A number, a schedule, or what `Optimizer.scaled` takes.
Options = ParamSpec("Options")


class RateUser(Protocol):
    def follow(self, optimizer: Optimizer) -> None:
        """Take the optimizer's new rate."""


# Kept outside the optimizers, so that a copy or a pickle of one has none.
users: weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[RateUser]] = weakref.WeakKeyDictionary()
_FIXED = (
    *("lr", "learning_rate", "momentum", "dampening", "nesterov", "weight_decay", "initial"),
    *("alpha", "centered", "betas", "epsilon", "eps"),
)


class Optimizer:
    """A rate, or a schedule `f(updates so far)`, and the rules that find the direction.

    Assigning a number or a schedule to `rate` takes effect at the next step. In tensor code,
    the rate and the other numbers may be tensors.
    """

    _made_by: tuple[str, dict[str, Any]] | None = None

    def __init__(self, rate: Rate, *rules: Rule) -> None:
        per_element = isinstance(rate, dict) or (not callable(rate) and axes_of(rate) > 0)
        self.rate: float | RateSchedule = 1.0 if per_element else rate
        self.factors: tuple[Any, ...] = (rate,) if per_element else ()
        self.rules = rules

    def __setattr__(self, name: str, value: Any) -> None:
        if (name in _FIXED and type(self) is Optimizer) or (
            name in ("rules", "factors") and users.get(self)
        ):
            raise AttributeError(
                f"Setting an optimizer's {name} would have no effect. Only its .rate can change."
            )
        if name == "rate" and not callable(value):
            if isinstance(value, dict | str | None) or axes_of(value):
                raise ValueError(f"A rate is a number or a schedule, not {short(value)}.")
            value = _below(math.inf, "rate", value)
        super().__setattr__(name, value)
        for user in list(users.get(self, ())) if name == "rate" else ():
            user.follow(self)

    def __repr__(self) -> str:
        name, options = self._made_by or (type(self).__name__, {})
        text = call_text(name, [self.rate, *(() if self._made_by else self.rules)], options)
        return text + "".join(f".scaled({short(each)})" for each in self.factors)

    def scaled(self, factors: Any) -> Optimizer:
        """This optimizer with its rate multiplied element by element.

        `factors` is a number or an array that broadcasts to each weight, a dict of those by weight
        name, or one vector in the order of `get_flat`.
        """
        scaled = copy.copy(self)
        scaled.factors = (*self.factors, factors)
        return scaled

    def init(self, weights: Any) -> dict[str, Any]:
        """The state before the first `update` of a tree of weights.

        It has the number of `"updates"`, and in `"rules"` a dict of arrays for each weight.
        """
        return _compiled(_first_state, "numpy")(self, weights)

    def update(self, weights: Any, gradient: Any, state: Any) -> tuple[Any, dict[str, Any]]:
        """`(weights, state)` after one step, as tensor code. It is the step that a trainer takes,
        but nothing checks that it is finite. A schedule is given its count as a tensor."""
        return _compiled(_updated, "native")(self, weights, gradient, state)


@cache
def _compiled(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    return jit(function, backend=backend)


def _first_state(optimizer: Optimizer, weights: Any) -> dict[str, Any]:
    """The rules declare their states by asking for them, so they are traced to find out."""
    weights, updates = tree.map(leaves.as_tensor, weights), leaves.constant(0, "int64")

    def declared(name: str, weight: Tensor) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}

        def state(key: str, initial: float) -> Tensor:
            return found.setdefault(key, leaves.full_like(weight, initial))

        new: dict[str, Tensor] = {}
        rate, count = leaves.ones((), weight.dtype), leaves.ones((), "float64")
        change_for(optimizer.rules, weight, Step(name, weight, rate, count, state, new))
        return {key: state(key, 0) for key in found | new}

    return {"updates": updates, "rules": tree.map(declared, _names(weights), weights)}


def _updated(optimizer: Optimizer, weights: Any, gradient: Any, state: Any) -> tuple[Any, Any]:
    if not isinstance(state, dict) or state.keys() != {"updates", "rules"}:
        raise ValueError(f"The state is what init or update gave, not {short(state)}.")
    weights, updates = tree.map(leaves.as_tensor, weights), leaves.asarray(state["updates"])
    names, so_far = _names(weights), updates.astype("float64")
    by_name = dict(zip(tree.leaves(names), tree.leaves(weights), strict=True))
    base = optimizer.rate(so_far) if callable(optimizer.rate) else optimizer.rate
    states = []

    def stepped(name: str, weight: Tensor, slope: Operand, old: dict[str, Any]) -> Tensor:
        slope, rate = leaves.asarray(slope, weight.dtype), leaves.asarray(base, weight.dtype)
        require(weight.is_float, f"An optimizer updates floats, but {name!r} is {weight.type}.")
        require(slope.type == weight.type, f"{name!r} is {weight}, but its gradient is {slope}.")
        for factors in optimizer.factors:
            rate = rate * factor_for(factors, name, by_name)

        def kept(key: str, initial: float) -> Tensor:
            require(key in old, f"The state has no {key!r}: it is from another optimizer.")
            return leaves.asarray(old[key], weight.dtype)

        new: dict[str, Tensor] = {}
        change = change_for(optimizer.rules, slope, Step(name, weight, rate, so_far + 1, kept, new))
        states.append({key: leaves.asarray(x, weight.dtype) for key, x in (old | new).items()})
        return (weight - change).astype(weight.dtype)

    moved = tree.map(stepped, names, weights, gradient, state["rules"])
    return moved, {"updates": updates + 1, "rules": tree.refill(names, states)}


def _names(weights: Any) -> Any:
    return tree.refill(weights, tree.paths(weights))


def _printed(make: Callable[Options, Optimizer]) -> Callable[Options, Optimizer]:
    """Have an optimizer print as the call that made it, with its present rate."""

    @wraps(make)
    def call(*given: Options.args, **options: Options.kwargs) -> Optimizer:
        optimizer = make(*given, **options)
        settings = {name: value for name, value in options.items() if name != "rate"}
        vars(optimizer)["_made_by"] = make.__name__, settings
        return optimizer

    return call


def _below(limit: float, name: str, value: Operand) -> Operand:
    """A setting, from 0 up to a limit. A tensor is checked when the code runs."""
    message = f"The {name} must be at least 0 and below {limit}, not {{}}"
    if isinstance(value, Tensor):
        return control.check(value, (value >= 0) & (value < limit), message)
    if not 0 <= value < limit:
        raise ValueError(f"{message.format(value)}.")
    return value


def _weight_decay(strength: float) -> Rule:
    return partial(_decay, strength=_below(math.inf, "weight_decay", strength))


def with_momentum(momentum: float, dampening: float = 0.0, nesterov: bool = False) -> Rule:
    momentum, dampening = _below(1, "momentum", momentum), _below(1, "dampening", dampening)
    if nesterov and (not may_be_nonzero(momentum) or may_be_nonzero(dampening)):
        raise ValueError("Nesterov's method needs a momentum, and no dampening.")
    return partial(_velocity, momentum=momentum, dampening=dampening, nesterov=nesterov)


def _moments(betas: tuple[float, float], epsilon: float) -> Rule:
    betas = _below(1, "first_beta", betas[0]), _below(1, "second_beta", betas[1])
    return partial(_by_moments, betas=betas, epsilon=epsilon)


@_printed
def sgd(
    rate: Rate,
    *,
    momentum: float = 0.0,
    dampening: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Gradient descent. A momentum makes it follow `momentum * velocity + gradient`."""
    velocity = with_momentum(momentum, dampening, nesterov)
    return Optimizer(rate, _weight_decay(weight_decay), velocity)


@_printed
def adagrad(
    rate: Rate = 1e-2, *, initial: float = 0.0, epsilon: float = 1e-10, weight_decay: float = 0.0
) -> Optimizer:
    """Duchi et al. (2011). The sum of squared gradients starts at `initial`."""
    scale = partial(by_sum_of_squares, initial=initial, epsilon=epsilon)
    return Optimizer(rate, _weight_decay(weight_decay), scale)


@_printed
def rmsprop(
    rate: Rate = 1e-2,
    *,
    alpha: float = 0.99,
    epsilon: float = 1e-8,
    momentum: float = 0.0,
    centered: bool = False,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Divides by the root of the gradient's mean square, which keeps `alpha` of its old value."""
    alpha = _below(1, "alpha", alpha)
    scale = partial(by_mean_square, alpha=alpha, epsilon=epsilon, centered=centered)
    return Optimizer(rate, _weight_decay(weight_decay), scale, with_momentum(momentum))


@_printed
def adam(
    rate: Rate = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Kingma and Ba (2015). The weight decay is added to the gradient."""
    return Optimizer(rate, _weight_decay(weight_decay), _moments(betas, epsilon))


@_printed
def adamw(
    rate: Rate = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 1e-2,
) -> Optimizer:
    """Loshchilov and Hutter (2019). The weight decay bypasses the moments."""
    return Optimizer(rate, _moments(betas, epsilon), _weight_decay(weight_decay))
