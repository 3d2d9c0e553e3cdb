"""A module as a model's record, and a model's weights back in a module."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.formats.importing.blueprints import record_of
from dunnock.formats.importing.calls import Context, Initializer
from dunnock.formats.importing.values import Value, reshaped
from dunnock.formats.operators.table import convert
from dunnock.formats.pytorch.capture import Argument, arguments_of, exported, torch
from dunnock.formats.pytorch.graphs import Run, in_both_modes, require_supported
from dunnock.formats.pytorch.programs import Program
from dunnock.formats.pytorch.steps import dtype_of
from dunnock.formats.rows import broadcast_rows
from dunnock.graph import tree
from dunnock.graph.types import FLOATS, Array, Samples, ShapeError, Steps, Type, require
from dunnock.network.blueprint import Record, as_tuples
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import trace

_OPSET = 21  # Of the operators that the converters are written in.
ORDERS = "torch_axes"  # In a model's metadata: the module's axis for each axis of a weight.


def read(module: Any, example: Any, time_axis: Any) -> Record:
    _require_module(module)
    try:
        arguments, named = arguments_of(module, example, time_axis), isinstance(example, Mapping)
        modes = [exported(module, arguments, named, training=mode) for mode in (True, False)]
        return _record(module, arguments, [*map(Program, modes)])
    except ValueError as error:
        raise ValueError(f"Can't import this {type(module).__name__}. {error}") from error.__cause__


def _require_module(module: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not a {type(module).__name__}.")


def _record(module: Any, arguments: Sequence[Argument], programs: Sequence[Program]) -> Record:
    for program in programs:
        require_supported(program)
    training, evaluation = (program.exported.call_spec.out_spec for program in programs)
    require(training == evaluation, "It must return the same outputs in training and evaluation.")
    stored = _Stored(module, programs)
    tensors = [*module.parameters(), *(each.example for each in arguments)]
    dtype = "float64" if any(x.dtype == torch.float64 for x in tensors) else "float32"

    def run(*tensors: Tensor) -> tuple[Context, list[Value | None]]:
        # The module is already in memory, so it needs no limit as a file does.
        context = Context(convert, _OPSET, dtype, tensors, frozen=stored.frozen, allowance=math.inf)
        inputs = [*map(_as_value, arguments, tensors)]
        shared: dict[Hashable, tuple[Any, Any]] = {}
        runs = []
        for program in programs:
            remaining = iter(inputs)
            names = [program.stored.get(node.name) for node in program.inputs]
            given = [stored.entry(program, name) if name else next(remaining) for name in names]
            runs.append(Run(program, context, given, shared))
        outputs = in_both_modes(runs[0], runs[1], context)
        for node in programs[0].written:
            name = programs[0].stored[node.name]
            parameter = context.parameter(context.value(stored.entry(programs[0], name)))
            new = context.value(runs[0][node]).axes_last(*parameter.value.fixed).tensor
            require(not parameter.trainable, f"It changes its parameter {name!r} as it runs.")
            parameter.updated = new.astype(dtype)
        return context, outputs

    traced = trace(run, [_type(each, dtype, len(arguments) > 1) for each in arguments], dtype)
    context, returned = traced.returned
    outputs = [_as_given(y) for y in returned if y]
    numbers = iter(range(len(outputs)))
    nesting = _nesting(evaluation.unflatten([y and next(numbers) for y in returned]))
    context.weights = {n: context.weights[n] for n in stored.names if n in context.weights}
    orders = {name: list(each.value.fixed) for name, each in context.weights.items()}
    metadata = {ORDERS: {name: order for name, order in orders.items() if order != sorted(order)}}
    names = tuple(each.name for each in arguments) if len(arguments) > 1 else None
    return record_of(context, traced.inputs, names, outputs, nesting, metadata)


class _Stored:
    """The module's tensors. Tied ones are one weight, under the first of their names."""

    def __init__(self, module: Any, programs: Sequence[Program]) -> None:
        self._tensors = _named_tensors(module)
        running = {
            each.stored.get(x.name) for each in programs for x in (*each.statistics, *each.written)
        }
        changing = {id(self._tensors[name]) for name in running if name in self._tensors}
        self._entries: dict[int, Value | Initializer] = {}
        self.names, self.frozen = [], []
        for name in dict.fromkeys([*module.state_dict(keep_vars=True), *self._tensors]):
            x = self._tensors.get(name)
            is_weight = isinstance(x, torch.nn.Parameter) or id(x) in changing
            if x is not None and is_weight and x.is_floating_point() and id(x) not in self._entries:
                self._entries[id(x)] = Initializer(name, _as_array(x))
                self.names.append(name)
                if not x.requires_grad:
                    self.frozen.append(name)

    def entry(self, program: Program, name: str) -> Value | Initializer:
        x = self._tensors[name] if name in self._tensors else program.exported.constants[name]
        if id(x) not in self._entries:
            self._entries[id(x)] = Value.constant(_as_array(x))
        return self._entries[id(x)]


def _named_tensors(module: Any) -> dict[str, Any]:
    """Its buffers and parameters. A tied one appears under each of its names."""
    buffers = dict(module.named_buffers(remove_duplicate=False))
    return buffers | dict(module.named_parameters(remove_duplicate=False))


def _as_array(x: Any) -> Array:
    return x.detach().to("cpu", getattr(torch, dtype_of(x.dtype))).numpy()


def _fixed_axes(argument: Argument) -> tuple[int, ...]:
    return tuple(a for a in range(argument.example.ndim) if a not in argument.open_axes)


def _type(argument: Argument, float_type: str, named: bool) -> Type:
    dtype, shape = dtype_of(argument.example.dtype), argument.example.shape
    source = f"input {argument.name}" if named else "input"
    rows = Samples() if argument.time is None else Steps(source)
    extents = (shape[axis] for axis in _fixed_axes(argument))
    return Type(float_type if dtype in FLOATS else dtype, (rows, *extents))


def _as_value(argument: Argument, x: Tensor) -> Value:
    x = x.astype(dtype_of(argument.example.dtype))
    return Value(x, _fixed_axes(argument), argument.batch, argument.time)


def _as_given(y: Value) -> Tensor:
    """An output with its samples first, and not merged with any other axis."""
    y = reshaped(y, y.unmerged_shape) if y.is_merged else y
    return broadcast_rows(y.in_order().tensor) if y.time is not None else y.in_order().tensor


def _nesting(returned: Any) -> Any:
    nested = as_tuples(returned)
    require(
        all(isinstance(leaf, int) for leaf in tree.leaves(nested)),
        f"It must return tensors in tuples, lists and dicts, not a {type(returned).__name__}.",
    )
    return nested


def write(weights: Mapping[str, Array], metadata: Mapping[str, Any], module: Any) -> None:
    """Overwrite the module's tensors. If one is missing or misshapen, nothing changes."""
    _require_module(module)
    tensors = _named_tensors(module)
    if missing := [name for name in weights if name not in tensors]:
        raise ValueError(f"This {type(module).__name__} has no tensors named {missing}.")
    orders, arrays = metadata.get(ORDERS, {}), {}
    for name, array in weights.items():
        arrays[name] = array.transpose(np.argsort(orders[name])) if name in orders else array
        if arrays[name].shape != tensors[name].shape:
            raise ShapeError(
                f"{name!r} is {arrays[name].shape} in the model, and "
                f"{tuple(tensors[name].shape)} in the module."
            )
    with torch.no_grad():
        for name, array in arrays.items():
            tensors[name].copy_(torch.from_numpy(array))
