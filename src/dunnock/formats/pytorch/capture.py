"""A module's graph in each mode, from `torch.export`, for any batch size and length."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.types import require
from dunnock.system.extras import optional

torch = optional("torch", extra="torch")

_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


@dataclass(frozen=True)
class Argument:
    """One of the module's inputs."""

    name: str
    example: Any
    batch: int
    time: int | None

    @property
    def open_axes(self) -> list[int]:
        return [self.batch] if self.time is None else [self.batch, self.time]

    @property
    def tiled(self) -> Any:
        """The example with no dynamic extent of 1, which `torch.export` would specialise on."""
        counts = [1 + (a in self.open_axes and n == 1) for a, n in enumerate(self.example.shape)]
        return self.example.repeat(counts)


def arguments_of(module: Any, example: Any, time_axis: Any) -> list[Argument]:
    given = example if isinstance(example, tuple | Mapping) else (example,)
    names = list(given) if isinstance(given, Mapping) else _parameter_names(module, len(given))
    tensors = [*map(_as_tensor, names, given.values() if isinstance(given, Mapping) else given)]
    require(tensors, "The example needs at least one tensor.")
    floats = [p.dtype for p in module.parameters() if p.is_floating_point()]
    tensors = [x.to(floats[0]) if floats and x.is_floating_point() else x for x in tensors]
    if isinstance(time_axis, tuple | list):
        require(len(time_axis) == len(names), f"time_axis needs an entry for each of {names}.")
        times = list(time_axis)
    else:  # An input that lacks the axis, such as a label for each sequence, has no steps.
        times = [time_axis] + [
            time_axis if x.ndim > (time_axis or 0) else None for x in tensors[1:]
        ]

    arguments: list[Argument] = []
    for name, x, time in zip(names, tensors, times, strict=True):
        require(
            time is None or (isinstance(time, int) and -x.ndim <= time < x.ndim),
            f"The example of {name!r} has shape {tuple(x.shape)}, with no time_axis={time}.",
        )
        time = None if time is None else time % x.ndim
        size = arguments[0].example.shape[arguments[0].batch] if arguments else None
        axes = [a for a, n in enumerate(x.shape) if a != time and size in (None, n)]
        require(
            axes and x.numel(),
            f"The example of {name!r} has shape {tuple(x.shape)}, but every input needs a batch "
            "axis, of one size. Keep what is the same for all samples in a buffer of the module.",
        )
        arguments.append(Argument(name, x, axes[0], time))
    return arguments


def _as_tensor(name: str, x: Any) -> Any:
    if not isinstance(x, torch.Tensor | np.ndarray):
        raise TypeError(
            f"The example is a tensor, or a tuple or dict of them, but {name!r} is a "
            f"{type(x).__name__}."
        )
    return x.detach() if isinstance(x, torch.Tensor) else torch.tensor(x)


def _parameter_names(module: Any, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (names + [f"input{number}" for number in range(len(names), count)])[:count]


def exported(module: Any, arguments: Sequence[Argument], named: bool, *, training: bool) -> Any:
    tensors = [each.tiled for each in arguments]
    shapes = torch.export.ShapesCollection()
    for each, x in zip(arguments, tensors, strict=True):
        shapes[x] = dict.fromkeys(each.open_axes, torch.export.Dim.AUTO)
    keywords = {each.name: x for each, x in zip(arguments, tensors, strict=True) if named}
    try:
        with _in_mode(module, training), torch.enable_grad(), warnings.catch_warnings():
            # They are about tracing, which the user didn't ask for.
            warnings.simplefilter("ignore")
            with _WholeRecurrences(), _sizes_left_open(module), _distributions_unchecked():
                positional = () if named else tuple(tensors)
                program = torch.export.export(module, positional, keywords, dynamic_shapes=shapes)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"torch.export can't trace it: {type(error).__name__}: {cause}") from error
    _require_open(program, arguments)
    return program


@contextlib.contextmanager
def _in_mode(module: Any, training: bool) -> Iterator[None]:
    """A module that is in training mode trains as it is, with any parts that were put in eval."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        if not (training and module.training):
            module.train(training)
        yield
    finally:
        for part, mode in modes:
            part.training = mode


@contextlib.contextmanager
def _sizes_left_open(module: Any) -> Iterator[None]:
    """Shadow `len` in the user's modules: the built-in returns an int, which fixes the batch."""

    def length(x: Any) -> Any:
        return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x)

    found = (getattr(inspect.unwrap(part.forward), "__globals__", {}) for part in module.modules())
    scopes = [each for each in found if not each.get("__name__", "torch.").startswith("torch.")]
    scopes = [each for each in scopes if "len" not in each]
    try:
        for scope in scopes:
            scope["len"] = length
        yield
    finally:
        for scope in scopes:
            scope.pop("len", None)


@contextlib.contextmanager
def _distributions_unchecked() -> Iterator[None]:
    """A distribution checks its arguments by branching on their values, which can't be traced."""
    kind = torch.distributions.Distribution
    checked = vars(kind)["_validate_args"]  # PyTorch has a setter for it, and no getter.
    kind.set_default_validate_args(False)
    try:
        yield
    finally:
        kind.set_default_validate_args(checked)


def _require_open(program: Any, arguments: Sequence[Argument]) -> None:
    inputs = program.graph_signature.user_inputs
    nodes = [
        node for node in program.graph.nodes if node.op == "placeholder" and node.name in inputs
    ]
    for each, node in zip(arguments, nodes, strict=True):
        for axis, kind in zip(each.open_axes, ("batch size", "length"), strict=False):
            extent = node.meta["val"].shape[axis]
            require(
                isinstance(extent, torch.SymInt) and extent.node.expr.free_symbols,
                f"Its code works only for a {kind} of {extent}, on axis {axis} of {each.name!r}. "
                + (
                    "If it loops over the steps, leave out time_axis, for a fixed length."
                    if axis == each.time
                    else "Take sizes from the input's shape; if that axis is time, pass time_axis."
                ),
            )


class _WholeRecurrences(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
    """Traces a recurrent layer as one op. PyTorch's own is unrolled, which fixes its length."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _RECURRENT or not isinstance(args[3], bool):
            return function(*args, **(kwargs or {}))
        x, state, weights, biased, layers, dropout, training, both_ways, batch_first = args
        states = list(state) if isinstance(state, tuple | list) else [state]
        options = biased, layers, dropout * training, both_ways, batch_first
        return tuple(_recurrence()(function.__name__, x, states, list(weights), *options))


@functools.cache
def _recurrence() -> Any:
    name = "dunnock::recurrence"
    torch.library.define(
        name,
        "(str kind, Tensor x, Tensor[] states, Tensor[] weights, bool biased, int layers, "
        "float dropout, bool both_ways, bool batch_first) -> Tensor[]",
    )

    def results(kind: str, x: Any, states: Any, weights: Any, *options: Any) -> list[Any]:
        y = x.new_empty(*x.shape[:2], states[0].shape[-1] * (1 + options[-2]))
        return [y, *(state.new_empty(state.shape) for state in states)]

    torch.library.register_fake(name, results)
    return torch.ops.dunnock.recurrence
