"""A module's graph in each mode, from `torch.export`, for any batch size and length."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.formats.pytorch.conditions import BATCH, Condition, conditions_of
from dunnock.formats.pytorch.interception import intercepted
from dunnock.formats.pytorch.programs import Program
from dunnock.formats.pytorch.slices import slice_conditions
from dunnock.formats.pytorch.state import in_mode, preserved, torch
from dunnock.graph.types import require


@dataclass(frozen=True)
class Argument:
    """One of the module's inputs."""

    name: str
    example: Any
    batch: int  # An axis, as `time` is.
    time: int | None

    @property
    def dynamic_axes(self) -> list[int]:
        return [self.batch] if self.time is None else [self.batch, self.time]

    @property
    def tiled(self) -> Any:
        """The example with no dynamic extent of 1, which `torch.export` would specialise on."""
        counts = [1 + (a in self.dynamic_axes and n == 1) for a, n in enumerate(self.example.shape)]
        return self.example.repeat(counts)

    def as_rows(self, x: Any) -> Any:
        """A tensor of this input's shape, with a row for each sample or step."""
        count = len(self.dynamic_axes)
        return x.movedim(self.dynamic_axes, [*range(count)]).flatten(0, count - 1)


@dataclass(frozen=True)
class ModuleCall:
    """A module, and how to call it on tensors."""

    module: Any
    arguments: Sequence[Argument]
    by_keyword: bool
    settings: Mapping[str, Any]  # Keywords that aren't tensors.
    lengths: Sequence[str | None]  # The name of each input's length. Equal lengths share one.

    @property
    def sizes(self) -> dict[str, int]:
        """The batch size and the lengths that the module is traced with, by their names."""
        first, pairs = self.arguments[0], zip(self.lengths, self.arguments, strict=True)
        lengths = {name: each.tiled.shape[each.time] for name, each in pairs if name}
        return {BATCH: first.tiled.shape[first.batch], **lengths}

    def __call__(self, tensors: Sequence[Any]) -> Any:
        if not self.by_keyword:
            return _tensors_only(self.module(*tensors))
        named = {each.name: x for each, x in zip(self.arguments, tensors, strict=True)}
        return _tensors_only(self.module(**named, **self.settings))


def _tensors_only(returned: Any) -> Any:
    """Outputs in tuples and dicts. An object beside them, such as a cache, is left out."""
    if isinstance(returned, Mapping):
        items = {key: _tensors_only(item) for key, item in returned.items()}
        return {key: y for key, y in items.items() if y is not None or returned[key] is None}
    if isinstance(returned, tuple | list):
        return tuple(map(_tensors_only, returned))
    numbers = int | float | str | torch.SymInt | torch.SymFloat
    require(not isinstance(returned, numbers), "It must return only tensors.")
    return returned if isinstance(returned, torch.Tensor) else None


def call_of(module: Any, example: Any, time_axis: Any) -> ModuleCall:
    settings = {}
    if by_keyword := isinstance(example, Mapping):
        settings = {key: x for key, x in example.items() if isinstance(x, int | float | str | None)}
        example = {key: x for key, x in example.items() if key not in settings}
    arguments = _arguments_of(module, example, time_axis)
    lengths = [None if x.time is None else f"the length of {x.name!r}" for x in arguments]
    return ModuleCall(module, arguments, by_keyword, settings, lengths)


def _arguments_of(module: Any, example: Any, time_axis: Any) -> list[Argument]:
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


@dataclass(frozen=True)
class Capture:
    """`exported` gives (the outputs, the buffers that were assigned by their names)."""

    exported: Any
    training: bool
    branches: Sequence[Any]  # SymPy's form of each test of a size in the user's code.
    extents: Sequence[Sequence[Any]]  # Each input's batch size and any length, as `SymInt`s.

    def conditions(self, call: ModuleCall, program: Program) -> list[Condition]:
        names = {
            extent.node._expr: name
            for extents, length in zip(self.extents, call.lengths, strict=True)
            for extent, name in zip(extents, (BATCH, str(length)), strict=False)
        }
        guards = [guard.expr for guard in self.extents[0][0].node.shape_env.guards]
        tests = [*self.branches, *slice_conditions(program, self.branches)]
        return conditions_of(tests, guards, names, self.training)

    def with_shared_lengths(self, call: ModuleCall) -> ModuleCall:
        """The call, with one name for the lengths that the module needs to be equal."""
        first: dict[Any, str | None] = {}
        pairs = zip(self.extents, call.lengths, strict=True)
        lengths = [name and first.setdefault(each[1].node.expr, name) for each, name in pairs]
        return replace(call, lengths=lengths)


class _Traced(torch.nn.Module):  # type: ignore[misc]
    """Wraps the module, so that the export keeps its gradient hooks and its assigned buffers."""

    def __init__(self, call: ModuleCall, branches: list[Any]) -> None:
        super().__init__()
        self.module = call.module
        hooks = {name: x._backward_hooks or {} for name, x in call.module.named_parameters()}

        def run(tensors: Sequence[Any]) -> Any:
            before = dict(call.module.named_buffers(remove_duplicate=False))
            with intercepted(call.module, branches):
                for name, x in call.module.named_parameters(remove_duplicate=False):
                    for hook in hooks.get(name, {}).values():
                        x.register_hook(hook)
                outputs = call([x.clone() for x in tensors])
            assigned = {}
            for name, old in before.items():
                path, _, attribute = name.rpartition(".")
                buffers = call.module.get_submodule(path)._buffers
                if (new := buffers.get(attribute)) is not old and new is not None:
                    assigned[name], buffers[attribute] = new, old
            return outputs, assigned

        self.run = run

    def forward(self, tensors: Sequence[Any]) -> Any:
        return self.run(tensors)


def captured(call: ModuleCall, *, training: bool) -> Capture:
    for name, x in call.module.named_parameters():
        require(
            not x._post_accumulate_grad_hooks, f"{name!r} has a hook that follows its gradient."
        )
    branches: list[Any] = []
    try:
        with preserved(call.module), in_mode(call.module, training), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They concern tracing, not the user's code.
            tensors = [each.tiled for each in call.arguments]
            shapes = torch.export.ShapesCollection()
            for each, x in zip(call.arguments, tensors, strict=True):
                shapes[x] = dict.fromkeys(each.dynamic_axes, torch.export.Dim.AUTO)
                x.requires_grad_(x.is_floating_point())
            program = torch.export.export(
                _Traced(call, branches), (tensors,), dynamic_shapes=shapes
            )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"torch.export can't trace it: {type(error).__name__}: {cause}") from error
    return Capture(program, training, branches, _dynamic_extents(program, call.arguments))


def _dynamic_extents(program: Any, arguments: Sequence[Argument]) -> list[list[Any]]:
    inputs = program.graph_signature.user_inputs
    nodes = [
        node for node in program.graph.nodes if node.op == "placeholder" and node.name in inputs
    ]
    found = []
    for each, node in zip(arguments, nodes, strict=True):
        found.append([node.meta["val"].shape[axis] for axis in each.dynamic_axes])
        for axis, extent, kind in zip(
            each.dynamic_axes, found[-1], ("batch size", "length"), strict=False
        ):
            require(
                isinstance(extent, torch.SymInt) and extent.node.expr.free_symbols,
                f"Its code works only for a {kind} of {extent}, on axis {axis} of {each.name!r}. "
                + (
                    "If it loops over the steps, leave out time_axis, for a fixed length."
                    if axis == each.time
                    else "Take sizes from the input's shape; if that axis is time, pass time_axis."
                ),
            )
    return found
