"""RNN, GRU and LSTM, as scans."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dunnock.formats.importing.calls import Context, Converter, OpCall
from dunnock.formats.importing.values import Value, aligned
from dunnock.formats.operators.arithmetic import UNARY
from dunnock.formats.operators.dynamic_quantization import dequantized_by_row, quantized_by_range
from dunnock.formats.rows import broadcast_rows
from dunnock.graph.types import Samples, Steps, require
from dunnock.ops import arithmetic, leaves, products, scan, sequences, shapes
from dunnock.ops.tensor import Tensor

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]


def _matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, where the weight may be an input, with a row for each sample."""
    if not weight.rows:
        return x @ weight
    lead = "nN"[: x.ndim - 1]
    return products.einsum(f"{lead}i,nio->{lead}o", x, broadcast_rows(weight, x.rows))


def _by_row(x: Tensor, vector: Tensor) -> Tensor:
    """A vector that may have a row for each sample, to broadcast against `x`."""
    if not vector.rows:
        return vector
    return broadcast_rows(vector, x.rows).reshape(
        x.shape[0], *(1,) * (x.ndim - 2), vector.shape[-1]
    )


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = _matmul(x, weight)
    return y + _by_row(y, bias)


@dataclass(frozen=True)
class Direction:
    """One direction's weights and equations. A step takes the state and the projected input."""

    input_weight: Tensor  # (inputs, gates * hidden)
    input_bias: Tensor
    weight: Tensor  # (hidden, gates * hidden)
    bias: Tensor
    activations: Sequence[Activation]
    reverse: bool
    order: Sequence[int] = (0, 1, 2, 3)  # Where each of ONNX's gates is in the weights.
    variant: bool = False  # A GRU's linear_before_reset, or an LSTM's input_forget.
    peepholes: Tensor | None = None
    projection: Tensor | None = None  # Of an LSTM's output.
    rounding: Activation | None = None  # Quantises an LSTM's state before its product.

    def _gates(self, x: Tensor, count: int) -> list[Tensor]:
        parts = shapes.split(x, count, -1)
        return [parts[place] for place in self.order[:count]]

    def rnn(self, state: State, x: Tensor) -> State:
        return (self.activations[0](x + _by_row(x, self.bias) + _matmul(state[0], self.weight)),)

    def gru(self, state: State, x: Tensor) -> State:
        [h], (f, g) = state, self.activations
        x_update, x_reset, x_candidate = self._gates(x, 3)
        cut = [2 * h.shape[-1]]
        if self.variant:
            gates, rest = shapes.split(_affine(h, self.weight, self.bias), cut, -1)
        else:
            weights, biases = (shapes.split(each, cut, -1) for each in (self.weight, self.bias))
            gates = _affine(h, weights[0], biases[0])
        h_update, h_reset = self._gates(gates, 2)
        update, reset = f(x_update + h_update), f(x_reset + h_reset)
        rest = reset * rest if self.variant else _affine(reset * h, weights[1], biases[1])
        candidate = g(x_candidate + rest)
        return (candidate + update * (h - candidate),)

    def lstm(self, state: State, x: Tensor) -> State:
        (h, c), (f, g, squash) = state, self.activations
        h = self.rounding(h) if self.rounding else h
        gates = x + _by_row(x, self.bias) + _matmul(h, self.weight)
        input_gate, output_gate, forget_gate, candidate = self._gates(gates, 4)
        peep = None if self.peepholes is None else shapes.split(_by_row(c, self.peepholes), 3, -1)
        i = f(input_gate + peep[0] * c if peep else input_gate)
        forget = 1 - i if self.variant else f(forget_gate + peep[2] * c if peep else forget_gate)
        c = forget * c + i * g(candidate)
        h = f(output_gate + peep[1] * c if peep else output_gate) * squash(c)
        return h if self.projection is None else h @ self.projection, c


@dataclass(frozen=True)
class _Kind:
    step: Callable[[Direction, State, Tensor], State]
    gates: int
    states: int
    activations: list[str]
    variant: str = ""


_KINDS = {
    "RNN": _Kind(Direction.rnn, 1, 1, ["Tanh"]),
    "GRU": _Kind(Direction.gru, 3, 1, ["Sigmoid", "Tanh"], "linear_before_reset"),
    "LSTM": _Kind(Direction.lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"], "input_forget"),
}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(call: OpCall, kind: _Kind, directions: int) -> list[list[Activation]]:
    names, count = call.get("activations", kind.activations * directions), len(kind.activations)
    require(len(names) >= count * directions, f"The activations {names} are too few.")
    given = {key: iter(call.get(f"activation_{key}", [])) for key in ("alpha", "beta")}
    limit, table = call.get("clip", None), {name.lower(): entry for name, entry in UNARY.items()}

    def activation(number: int, name: str) -> Activation:
        require(name.lower() in table, f"The activation {name} is not supported.")
        function, defaults = table[name.lower()]
        chosen = {key: next(given[key], value) for key, value in defaults.items()}
        bound = functools.partial(function, **chosen)
        if limit is None or number % count == 2:  # An LSTM's memory isn't clipped.
            return bound
        return lambda x: bound(arithmetic.clip(x, -limit, limit))

    functions = [activation(number, name) for number, name in enumerate(names)]
    return [functions[count * d : count * (d + 1)] for d in range(directions)]


def _parameter(call: OpCall, index: int, shape: tuple[int, ...]) -> list[Tensor]:
    """An operand's part for each direction. A matrix is held as (inputs, units)."""
    order = (0, 2, 1) if len(shape) == 3 else (0, 1)
    value = call.value(index, order)
    require(value.shape == shape, f"{call.node.input[index]!r} is {value.shape}, not {shape}.")
    tensor = value.axes_last(*order).tensor
    return [tensor[:, d] if tensor.rows else tensor[d] for d in range(shape[0])]


def _recurrent(call: OpCall, op_type: str, rounding: Activation | None = None) -> list[Value]:
    kind, batch_first = _KINDS[op_type], call.choice("layout", 0, 1)
    reverses = _REVERSED[call.choice("direction", *_REVERSED)]
    require(call.x.ndim == 3, f"Its input must have three axes, not shape {call.x.shape}.")
    x = call.x.transposed((1, 0, 2) if batch_first else (0, 1, 2))
    count, size = len(reverses), call.value(2, (0, 2, 1)).extent(2)
    call.choice("hidden_size", size)
    units, zeros = kind.gates * size, [leaves.zeros(2 * kind.gates * size, x.dtype)] * count
    inputs = _parameter(call, 1, (count, units, x.extent(2)))
    recurrent = _parameter(call, 2, (count, units, size))
    biases = _parameter(call, 3, (count, 2 * units)) if call.has(3) else zeros
    peepholes: Any = _parameter(call, 7, (count, 3 * size)) if call.has(7) else [None] * count
    activations, variant = _activations(call, kind, count), bool(call.get(kind.variant, 0))

    directions = []
    for d, reverse in enumerate(reverses):
        input_bias, bias = shapes.split(biases[d], 2, -1)
        weights = inputs[d], input_bias, recurrent[d], bias
        plain = Direction(*weights, activations[d], reverse)
        directions.append(
            replace(plain, variant=variant, peepholes=peepholes[d], rounding=rounding)
        )
    initials = [_initial(call, 5 + n, count, batch_first) for n in range(kind.states)]
    lengths = call.value(4) if call.has(4) else None
    outputs = recur(call.context, op_type, x, directions, initials, lengths)
    if batch_first:
        return outputs
    return [outputs[0].transposed((1, 2, 0, 3)), *(v.transposed((1, 0, 2)) for v in outputs[1:])]


def _quantized_lstm(call: OpCall) -> list[Value]:
    """ONNX Runtime's LSTM on 8-bit weights, which rounds its input and each state to bytes."""
    x, context = call.x, call.context
    require(x.batch is None or context.batch_size == 1, "Its range is that of a fixed batch.")

    def weights(index: int, grid: int) -> Value:
        levels, scale, zero = (call.constant(each) for each in (index, grid, grid + 1))
        if levels is None or scale is None or zero is None or levels.ndim != 3:
            raise ValueError("Its weights must be stored, with their scales and zero points.")
        scale, zero = (each.reshape(len(levels), 1, -1) for each in (scale, zero))
        floats = (levels.astype("int32") - zero) * scale
        return Value.constant(floats, x.dtype).transposed((0, 2, 1))

    def rounded(v: Value) -> Tensor:
        return dequantized_by_row(*quantized_by_range(v)).reordered(*v.fixed).tensor

    x = x.with_tensor(rounded(x if x.batch is None else x.without(x.batch)))
    call.operands = [x, weights(1, 8), weights(2, 10), *call.operands[3:8]]
    return _recurrent(call, "LSTM", lambda h: rounded(Value.of(h)))


def recur(
    context: Context,
    op_type: str,
    x: Value,
    directions: Sequence[Direction],
    initials: Sequence[Sequence[Value] | None],
    lengths: Value | None = None,
) -> list[Value]:
    """A layer over (time, batch, inputs). `initials` has each state for each direction, or zeros.

    It gives (batch, time, directions, hidden), and the final states, (batch, directions, hidden).
    """
    kind = _KINDS[op_type]
    # A streaming model's single step needs no loop.
    single = x.shape[0] == 1 and lengths is None and not isinstance(x.tensor.rows, Steps)
    single = single and not any(each.weight.rows or each.input_weight.rows for each in directions)
    x = x.squeezed(0).with_gap(0) if single else context.along_time(x, 0)
    fixed = (0,) if 1 in x.fixed else ()  # The batch is the rows, a fixed axis, or both.
    steps = shapes.moveaxis(x.tensor, bool(x.tensor.rows) + x.fixed.index(2), -1)
    given = [v.tensor.rows for states in initials for v in states or ()]
    lead = (Samples(),) * bool(steps.rows or any(given))
    batch = None if x.batch is None else 0

    def like_state(value: Value | None, size: int) -> Tensor:
        zeros = leaves.zeros((*lead, *steps.shape[bool(steps.rows) : -1], size), x.dtype)
        if value is None:
            return zeros
        like = Value(zeros, (*fixed, 1), batch, None, x.factors)
        spread = aligned(value, like)[0].in_order().tensor
        return shapes.broadcast_to(spread, zeros.shape)

    results = []
    for d, direction in enumerate(directions):
        sizes = direction.weight.shape[-2], direction.weight.shape[-1] // kind.gates
        state = tuple(
            like_state(states[d] if states else None, size)
            for states, size in zip(initials, sizes, strict=False)
        )
        gates = _affine(steps, direction.input_weight, direction.input_bias)
        advance = functools.partial(kind.step, direction)
        if single:
            state = advance(state, gates)
            results.append((state[0], *state))
        else:
            counts = None if lengths is None else like_state(lengths.unsqueezed(1), 1)
            results.append(_run(advance, state, gates, counts, direction.reverse))

    # The directions go next to the features, so that the usual reshape after this moves nothing.
    y, *finals = (shapes.stack(parts, -2) for parts in zip(*results, strict=True))
    states = [Value(each, (*fixed, 1, 2), batch, None, x.factors) for each in finals]
    if single:
        return [states[0].with_tensor(y).unsqueezed(1), *states]
    return [Value(y, (*fixed, 2, 3), batch, 1, x.factors).with_fixed_time(), *states]


def _initial(call: OpCall, index: int, count: int, batch_first: bool) -> list[Value] | None:
    """A state for each direction; or none, for the zeros that exporters store."""
    known = call.constant(index)
    if not call.has(index) or (known is not None and not known.any()):
        return None
    state = call.value(index).transposed((1, 0, 2) if batch_first else (0, 1, 2))
    require(state.extent(0) == count, f"An initial state can't have shape {state.shape}.")
    parts = shapes.split(state.tensor, count, state.position(0))
    return [state.with_tensor(part).squeezed(0) for part in parts]


def _run(
    advance: Callable[[State, Tensor], State],
    state: State,
    gates: Tensor,
    lengths: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, ...]:
    """(outputs, *final state). Steps past the `lengths` give zeros and leave the state alone."""
    live = None
    if lengths is not None:
        live = sequences.per_row(sequences.times(gates), gates) < sequences.spread(lengths, gates)

    def step(old: State, x: Tensor) -> tuple[State, Tensor]:
        new = advance(old, x)
        if live is None:
            return new, new[0]
        kept = tuple(arithmetic.where(live, a, b) for a, b in zip(new, old, strict=True))
        return kept, arithmetic.where(live, kept[0], 0)

    final, y = scan.scan(step, state, gates, reverse=reverse)
    if lengths is not None:  # As in ONNX Runtime; the standard is silent on empty sequences.
        final = [arithmetic.where(lengths > 0, each, 0) for each in final]
    return y, *final


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_KINDS, lambda call: _recurrent(call, call.node.op_type)),
    "DynamicQuantizeLSTM": _quantized_lstm,
}
