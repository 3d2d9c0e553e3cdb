"""Training as Caffe does: its solvers as optimizers, and its loss."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from dunnock.formats.caffe.model import net_text
from dunnock.formats.caffe.net import Net
from dunnock.formats.caffe.schema import Message, enum_name, parse, read_text
from dunnock.formats.errors import reading
from dunnock.graph.types import require
from dunnock.model.model import Model
from dunnock.ops import arithmetic, leaves
from dunnock.ops.arithmetic import sqrt
from dunnock.ops.shapes import same_shape
from dunnock.ops.tensor import Tensor
from dunnock.system.files import PathLike
from dunnock.system.pickling import publish
from dunnock.training.losses.scores import configurable
from dunnock.training.optim.optimizers import Optimizer, with_momentum
from dunnock.training.optim.rules import (
    EarlyEpsilonAdam,
    Rule,
    Step,
    average,
    by_mean_square,
    by_sum_of_squares,
)

__all__ = ["euclidean_loss", "optimizer"]

_POLICIES = ("fixed", "step", "multistep", "exp", "inv", "poly", "sigmoid")
_METHODS = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")


@configurable
def euclidean_loss(output: Tensor, target: Tensor) -> Tensor:
    """Half the squared error, summed over features."""
    return 0.5 * ((output - same_shape(output, target)) ** 2).sum(range(1, output.ndim))


def optimizer(solver: PathLike, net: Model | PathLike) -> Optimizer:
    """The optimizer that takes the steps of a solver prototxt.

    `net` has each weight's `lr_mult` and `decay_mult`. It is a model that was loaded from Caffe, or
    the path of a net with the same layers.
    """
    if isinstance(net, Model):
        parameters = Net(net_text(net.metadata)).parameters
    else:
        with reading(net, "a Caffe net"):
            parameters = Net(read_text(net)).parameters
    with reading(solver, "a Caffe solver"):
        settings = parse(read_text(solver), "Solver")
        _check(settings)
        decays = {name: settings.weight_decay * p.decay_mult for name, p in parameters.items()}
        decay = partial(_decay, strengths=decays, absolute=settings.regularization_type == "L1")
        rate = _Rate(
            {name: settings.base_lr * p.lr_mult for name, p in parameters.items()},
            *(settings.lr_policy, settings.gamma, settings.power, settings.stepsize),
            *(tuple(settings.stepvalue), settings.max_iter),
        )
        # Caffe's momentum includes the rate, and moves the weights even at rate 0. So the rate is
        # one of the rules, and the optimizer's own is 1.
        return Optimizer(1.0, decay, *_rules(settings, rate))


def _check(settings: Message) -> None:
    policy = settings.lr_policy
    require(policy in _POLICIES, f"Its lr_policy is one of {', '.join(_POLICIES)}, not {policy!r}.")
    require(policy != "step" or settings.stepsize > 0, "The step policy needs a stepsize.")
    require(policy != "poly" or settings.max_iter > 0, "The poly policy needs a max_iter.")
    require(settings.HasField("base_lr"), "It has no base_lr.")
    require(math.isfinite(settings.gamma + settings.power), "Its gamma or power isn't finite.")
    for name in ("base_lr", "weight_decay", "delta", "momentum", "momentum2", "rms_decay"):
        limit = 1 if name.startswith(("momentum", "rms")) else math.inf
        value = getattr(settings, name)
        require(0 <= value < limit, f"Its {name} is at least 0 and below {limit}, not {value}.")
    require(settings.regularization_type in ("L1", "L2"), "Its regularization_type isn't L1 or L2.")
    require(settings.iter_size == 1, "In place of iter_size, use a batch that many times larger.")
    require(settings.clip_gradients < 0, "In place of clip_gradients, use the trainer's clip_norm.")


def _rules(settings: Message, rate: Rule) -> list[Rule]:
    momentum, delta, method = settings.momentum, settings.delta, settings.type.upper()
    if settings.HasField("solver_type"):
        require(not settings.HasField("type"), "It has both type and solver_type.")
        method = enum_name(settings, "solver_type")
    require(not momentum or method not in ("ADAGRAD", "RMSPROP"), f"{method} takes no momentum.")
    match method:
        case "SGD" | "NESTEROV":
            return [rate, with_momentum(momentum, nesterov=method == "NESTEROV" and momentum > 0)]
        case "ADAGRAD":
            return [partial(by_sum_of_squares, initial=0.0, epsilon=delta), rate]
        case "RMSPROP":
            alpha = settings.rms_decay
            return [partial(by_mean_square, alpha=alpha, epsilon=delta, centered=False), rate]
        case "ADADELTA":
            return [partial(_adadelta, keep=momentum, delta=delta), rate]
        case "ADAM":
            return [EarlyEpsilonAdam((momentum, settings.momentum2), delta), rate]
    raise ValueError(f"Its type is one of {', '.join(_METHODS)}, not {settings.type!r}.")


def _decay(direction: Tensor, step: Step, strengths: Mapping[str, float], absolute: bool) -> Tensor:
    if step.name not in strengths:
        raise ValueError(f"The solver's net has no weight {step.name!r}, only {list(strengths)}.")
    pull = arithmetic.sign(step.weight) if absolute else step.weight
    return direction + strengths[step.name] * pull if strengths[step.name] else direction


@dataclass(frozen=True)
class _Rate:
    """The rule that multiplies by `base_lr * lr_mult * policy(updates so far)`."""

    rates: Mapping[str, float]
    policy: str
    gamma: float
    power: float
    stepsize: int
    stepvalues: tuple[int, ...]
    max_iter: int

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        if self.policy == "fixed":
            return direction * self.rates[step.name]
        rate = self._factor(step.count - 1) * self.rates[step.name]
        return direction * rate.astype(direction.dtype)

    def _factor(self, done: Tensor) -> Tensor:
        match self.policy:
            case "step":
                return self.gamma ** (done // self.stepsize)
            case "multistep":
                passed = done >= leaves.constant(self.stepvalues, "float64")
                return self.gamma ** passed.astype("float64").sum()
            case "exp":
                return self.gamma**done
            case "inv":
                return (1 + self.gamma * done) ** -self.power
            case "poly":
                return arithmetic.maximum(1 - done / self.max_iter, 0) ** self.power
        return arithmetic.sigmoid(self.gamma * (done - self.stepsize))


def _adadelta(direction: Tensor, step: Step, keep: float, delta: float) -> Tensor:
    mean_square = average(step, "mean_square", direction**2, keep)
    move = direction * sqrt((step.state("moves") + delta) / (mean_square + delta))
    average(step, "moves", move**2, keep)
    return move


publish("dunnock.caffe", globals(), _decay, _Rate, _adadelta)
