"""A module as a model's record, and a model's weights back in a module."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dunnock.formats.importing.blueprints import record_of
from dunnock.formats.importing.calls import Context, Initializer
from dunnock.formats.importing.values import Value, reshaped
from dunnock.formats.operators.table import convert
from dunnock.formats.pytorch.aten import dtype_of
from dunnock.formats.pytorch.capture import Argument, Capture, ModuleCall, call_of, captured
from dunnock.formats.pytorch.conditions import with_checks
from dunnock.formats.pytorch.conversion import Conversion, in_both_modes, require_supported
from dunnock.formats.pytorch.programs import Program
from dunnock.formats.pytorch.proof import Imported, prove
from dunnock.formats.pytorch.signals import Complex
from dunnock.formats.pytorch.state import named_tensors, torch
from dunnock.formats.rows import broadcast_rows
from dunnock.graph.types import FLOATS, INTEGERS, Array, Samples, ShapeError, Steps, Type, require
from dunnock.network.blueprint import Record
from dunnock.ops import control
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import trace

_OPSET = 21  # Of the operators that the converters are written in.
ORDERS = "torch_axes"  # In a model's metadata: the module's axis for each axis of a weight.


def read(module: Any, example: Any, time_axis: Any, verify: bool) -> Record:
    _require_module(module)
    try:
        call = call_of(module, example, time_axis)
        captures = [captured(call, training=mode) for mode in (True, False)]
        call = captures[1].with_shared_lengths(call)
        call, record, imported = _converted(call, captures)
        exempt = prove(call, imported) if verify else list(call.sizes)
        checked = with_checks(record.blueprint, imported.conditions, call.lengths, exempt)
        return replace(record, blueprint=checked)
    except ValueError as error:
        raise ValueError(f"Can't import this {type(module).__name__}. {error}") from error.__cause__


def _require_module(module: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not a {type(module).__name__}.")


def _converted(
    call: ModuleCall, captures: Sequence[Capture]
) -> tuple[ModuleCall, Record, Imported]:
    """Converting may show that more lengths must be equal, so this returns the call updated."""
    programs, arguments = [Program(each.exported) for each in captures], call.arguments
    for program in programs:
        require_supported(program)
    training, evaluation = (program.nesting for program in programs)
    require(training == evaluation, "It must return the same outputs in training and evaluation.")
    require(programs[0].outputs, "It must return tensors, alone or in tuples, lists and dicts.")
    stored = _Stored(call.module, programs)
    tensors = [*call.module.parameters(), *(each.example for each in arguments)]
    dtype = "float64" if any(x.dtype == torch.float64 for x in tensors) else "float32"

    def run(*tensors: Tensor) -> tuple[Context, list[Value], dict[str, Value]]:
        # The module is already in memory, so it needs no limit as a file does.
        context = Context(
            convert,
            _OPSET,
            dtype,
            tensors,
            frozen=stored.frozen,
            allowance=math.inf,
            always_drops=True,
        )
        inputs = [*map(_as_value, arguments, tensors)]
        shared: dict[Hashable, tuple[Any, Any]] = {}
        conversions = []
        for program in programs:
            remaining = iter(inputs)
            names = [program.stored.get(node.name) for node in program.inputs]
            given = [stored.entry(program, name) if name else next(remaining) for name in names]
            conversions.append(Conversion(program, context, given, shared))
        outputs, layers = in_both_modes(conversions[0], conversions[1], context)
        for name, node in programs[0].written.items():
            new = context.value(conversions[0][node])
            _update(context, name, stored.entry(programs[0], name), new)
        return context, [*map(_as_output, outputs)], layers

    sources = [  # Inputs of one length share the layout of the first of them.
        each if each.time is None else arguments[call.lengths.index(length)]
        for each, length in zip(arguments, call.lengths, strict=True)
    ]
    names = (
        tuple(each.name for each in arguments) if len(arguments) > 1 or call.by_keyword else None
    )
    types = [
        _type(each, dtype, f"input {source.name}" if names else "input")
        for each, source in zip(arguments, sources, strict=True)
    ]
    traced = trace(run, types, dtype)
    context, outputs, layers = traced.returned
    context.weights = {n: context.weights[n] for n in stored.names if n in context.weights}
    for weight in context.weights.values():
        weight.array = weight.array.astype(dtype, copy=False)
    weights = {name: each.value for name, each in context.weights.items()}
    orders = {
        name: list(y.fixed) for name, y in weights.items() if list(y.fixed) != sorted(y.fixed)
    }
    record = record_of(
        context, traced.inputs, names, [y.tensor for y in outputs], evaluation, {ORDERS: orders}
    )
    layouts = [x.rows for x in traced.inputs]
    call = replace(call, lengths=[call.lengths[layouts.index(rows)] for rows in layouts])
    modes = zip(captures, programs, strict=True)
    conditions = [x for capture, program in modes for x in capture.conditions(call, program)]
    has_halves = any(program.has_half_precision for program in programs)
    imported = Imported(record.blueprint, outputs, layers, weights, conditions, has_halves)
    return call, record, imported


def _update(context: Context, name: str, entry: Any, new: Value) -> None:
    """Make `new` the value that a training step leaves in a buffer."""
    require(isinstance(entry, Initializer), f"It changes {name!r} as it runs. Make that a buffer.")
    weight = context.parameter(context.value(entry))
    require(not weight.trainable, f"It changes its parameter {name!r} as it runs.")
    require(
        new.shape == entry.array.shape and not new.tensor.rows,
        f"It gives its buffer {name!r} another shape, or a value for each sample.",
    )
    y = new.axes_last(*weight.value.fixed).tensor
    if y.dtype in INTEGERS:  # We store it as a float, which counts exactly only so far.
        message = f"The buffer {name!r} has reached {{}}, and a {context.dtype} can't count further"
        y = control.check(y, abs(y) <= 2 ** (np.finfo(context.dtype).nmant + 1), message)
    weight.updated = y.astype(context.dtype)


class _Stored:
    """The module's tensors. Tied ones are one weight, under the first of their names."""

    def __init__(self, module: Any, programs: Sequence[Program]) -> None:
        self._tensors = named_tensors(module)
        running = {each.stored.get(x.name) for each in programs for x in each.statistics}
        running.update(programs[0].written)
        changing = {id(self._tensors[name]) for name in running if name in self._tensors}
        self._entries: dict[int, Value | Initializer | Complex] = {}
        self.names, self.frozen = [], []
        for name in dict.fromkeys([*module.state_dict(keep_vars=True), *self._tensors]):
            x = self._tensors.get(name)
            is_weight = id(x) in changing or (
                isinstance(x, torch.nn.Parameter) and x.is_floating_point()
            )
            if x is not None and is_weight and id(x) not in self._entries:
                self._entries[id(x)] = Initializer(name, _as_array(x))
                self.names.append(name)
                if not (isinstance(x, torch.nn.Parameter) and x.requires_grad):
                    self.frozen.append(name)

    def entry(self, program: Program, name: str) -> Value | Initializer | Complex:
        x = self._tensors[name] if name in self._tensors else program.constants[name]
        if id(x) not in self._entries:
            if x.is_complex() and not x.requires_grad:
                self._entries[id(x)] = Complex(
                    *(Value.constant(_as_array(y)) for y in (x.real, x.imag))
                )
            else:
                self._entries[id(x)] = Value.constant(_as_array(x))
        return self._entries[id(x)]


def _as_array(x: Any) -> Array:
    return x.detach().to("cpu", getattr(torch, dtype_of(x.dtype))).numpy()


def _fixed_axes(argument: Argument) -> tuple[int, ...]:
    return tuple(a for a in range(argument.example.ndim) if a not in argument.dynamic_axes)


def _type(argument: Argument, float_type: str, source: str) -> Type:
    dtype, shape = dtype_of(argument.example.dtype), argument.example.shape
    rows = Samples() if argument.time is None else Steps(source)
    extents = (shape[axis] for axis in _fixed_axes(argument))
    return Type(float_type if dtype in FLOATS else dtype, (rows, *extents))


def _as_value(argument: Argument, x: Tensor) -> Value:
    x = x.astype(dtype_of(argument.example.dtype))
    return Value(x, _fixed_axes(argument), argument.batch, argument.time)


def _as_output(y: Value) -> Value:
    """An output with its samples first, and not merged with any other axis."""
    y = reshaped(y, y.unmerged_shape) if y.is_merged else y
    y = y.in_order()
    return y if y.time is None else y.with_tensor(broadcast_rows(y.tensor))


def write(weights: Mapping[str, Array], metadata: Mapping[str, Any], module: Any) -> None:
    """Overwrite the module's tensors. If one is missing or misshapen, nothing changes."""
    _require_module(module)
    tensors = named_tensors(module)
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
