"""RNN, GRU, LSTM and Scan, as scans; and If, where the condition is known."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dunnock.formats.importing.calls import Call, Converter
from dunnock.formats.importing.values import Value, aligned, elementwise, expanded
from dunnock.formats.operators.arithmetic import UNARY
from dunnock.formats.rows import with_rows
from dunnock.graph.types import Samples, require
from dunnock.ops import arithmetic, leaves, products, scan, sequences, shapes
from dunnock.ops.tensor import Tensor

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]


def _times(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, where the weight may be an input, with a row for each sample."""
    if not weight.rows:
        return x @ weight
    lead = "nN"[: x.ndim - 1]
    return products.einsum(f"{lead}i,nio->{lead}o", x, with_rows(weight, x.rows))


def _beside(x: Tensor, vector: Tensor) -> Tensor:
    """A vector that may have a row for each sample, to broadcast against `x`."""
    if not vector.rows:
        return vector
    return with_rows(vector, x.rows).reshape(x.shape[0], *(1,) * (x.ndim - 2), vector.shape[-1])


@dataclass(frozen=True)
class _Direction:
    """One direction's equations. Each takes the state, and the input's share of the gates."""

    weight: Tensor  # (hidden, gates * hidden)
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]
    variant: bool  # A GRU's linear_before_reset, or an LSTM's input_forget.

    def rnn(self, state: State, x: Tensor) -> State:
        return (self.activations[0](x + _beside(x, self.bias) + _times(state[0], self.weight)),)

    def gru(self, state: State, x: Tensor) -> State:
        [h], (f, g) = state, self.activations
        x_update, x_reset, x_candidate = shapes.split(x, 3, -1)
        cut = [2 * h.shape[-1]]
        if self.variant:
            gates, rest = shapes.split(_times(h, self.weight) + _beside(h, self.bias), cut, -1)
        else:
            weights, biases = (shapes.split(each, cut, -1) for each in (self.weight, self.bias))
            gates = _times(h, weights[0]) + _beside(h, biases[0])
        h_update, h_reset = shapes.split(gates, 2, -1)
        update, reset = f(x_update + h_update), f(x_reset + h_reset)
        rest = (
            reset * rest if self.variant else _times(reset * h, weights[1]) + _beside(h, biases[1])
        )
        candidate = g(x_candidate + rest)
        return (candidate + update * (h - candidate),)

    def lstm(self, state: State, x: Tensor) -> State:
        (h, c), (f, g, squash) = state, self.activations
        gates = x + _beside(x, self.bias) + _times(h, self.weight)
        admit, reveal, keep, candidate = shapes.split(gates, 4, -1)
        peep = None if self.peepholes is None else shapes.split(_beside(c, self.peepholes), 3, -1)
        admit = f(admit + peep[0] * c if peep else admit)
        keep = 1 - admit if self.variant else f(keep + peep[2] * c if peep else keep)
        c = keep * c + admit * g(candidate)
        return f(reveal + peep[1] * c if peep else reveal) * squash(c), c


@dataclass(frozen=True)
class _Kind:
    step: Callable[[_Direction, State, Tensor], State]
    gates: int
    states: int
    activations: list[str]
    variant: str = ""


_KINDS = {
    "RNN": _Kind(_Direction.rnn, 1, 1, ["Tanh"]),
    "GRU": _Kind(_Direction.gru, 3, 1, ["Sigmoid", "Tanh"], "linear_before_reset"),
    "LSTM": _Kind(_Direction.lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"], "input_forget"),
}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(call: Call, kind: _Kind, directions: int) -> list[list[Activation]]:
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


def _parameter(call: Call, index: int, shape: tuple[int, ...]) -> list[Tensor]:
    """An operand's part for each direction. A matrix is held as (inputs, units)."""
    order = (0, 2, 1) if len(shape) == 3 else (0, 1)
    value = call.value(index, order)
    require(value.shape == shape, f"{call.node.input[index]!r} is {value.shape}, not {shape}.")
    tensor = value.ending(*order).tensor
    return [tensor[:, d] if tensor.rows else tensor[d] for d in range(shape[0])]


def _recurrent(call: Call) -> list[Value]:
    kind, batch_first = _KINDS[call.node.op_type], call.choice("layout", 0, 1)
    reverses = _REVERSED[call.choice("direction", *_REVERSED)]
    require(call.x.ndim == 3, f"Its input must have three axes, not shape {call.x.shape}.")
    time_first = call.x.transposed((1, 0, 2) if batch_first else (0, 1, 2))
    x = call.context.along_time(time_first, 0).in_order()
    count, size = len(reverses), call.value(2, (0, 2, 1)).extent(2)
    call.choice("hidden_size", size)
    units, zeros = kind.gates * size, [leaves.zeros(2 * kind.gates * size, x.dtype)] * count
    inputs = _parameter(call, 1, (count, units, x.extent(2)))
    recurrent = _parameter(call, 2, (count, units, size))
    biases = _parameter(call, 3, (count, 2 * units)) if call.has(3) else zeros
    peepholes: Any = _parameter(call, 7, (count, 3 * size)) if call.has(7) else [None] * count
    activations, variant = _activations(call, kind, count), bool(call.get(kind.variant, 0))

    # (batch, hidden), where the batch is the rows or else a fixed axis.
    frame = x.holding(leaves.zeros((Samples(), *x.tensor.shape[1:-1], size), x.dtype)).without(0)

    def like_state(value: Value) -> Tensor:
        return with_rows(aligned(expanded(value, frame.shape), frame)[0].in_order().tensor)

    initials = [
        _initial(call, 5 + n, count, batch_first) or [frame] * count for n in range(kind.states)
    ]
    lengths = like_state(call.value(4).unsqueezed(1))[..., :1] if call.has(4) else None
    results = []
    for d, reverse in enumerate(reverses):
        input_bias, bias = shapes.split(biases[d], 2, -1)
        direction = _Direction(recurrent[d], bias, peepholes[d], activations[d], variant)
        gates = _times(x.tensor, inputs[d]) + _beside(x.tensor, input_bias)
        state = tuple(like_state(initial[d]) for initial in initials)
        results.append(
            _run(functools.partial(kind.step, direction), state, gates, lengths, reverse)
        )

    # The directions go next to the features, so that the usual reshape after this moves nothing.
    y, *finals = (shapes.stack(parts, -2) for parts in zip(*results, strict=True))
    fixed, batch = ((), 0) if x.batch is not None else ((0,), None)
    outputs = [Value(y, (*fixed, 2, 3), batch, 1).settled()]
    outputs += [Value(final, (*fixed, 1, 2), batch) for final in finals]
    if batch_first:
        return outputs
    return [outputs[0].transposed((1, 2, 0, 3)), *(v.transposed((1, 0, 2)) for v in outputs[1:])]


def _initial(call: Call, index: int, count: int, batch_first: bool) -> list[Value] | None:
    """A state for each direction; or none, for the zeros that exporters store."""
    known = call.constant(index)
    if not call.has(index) or (known is not None and not known.any()):
        return None
    state = call.value(index).transposed((1, 0, 2) if batch_first else (0, 1, 2))
    require(state.extent(0) == count, f"An initial state can't have shape {state.shape}.")
    parts = shapes.split(state.tensor, count, state.position(0))
    return [state.holding(part).squeezed(0) for part in parts]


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


def _scan(call: Call) -> list[Value]:
    require(call.context.opset >= 9, "It needs opset 9 or later.")
    body, count, values = call.get("body"), call.get("num_scan_inputs"), call.values
    require(0 < count <= len(values), f"It can't scan {count} inputs.")
    carries = len(values) - count
    results = len(body.output) - carries
    [reverse] = set(call.choice("scan_input_directions", [0] * count, [1] * count))
    backwards = call.get("scan_output_directions", [0] * results)
    axes, output_axes = (
        call.get("scan_input_axes", [0] * count),
        call.get("scan_output_axes", [0] * results),
    )
    scanned = [
        call.context.along_time(x, axis) for x, axis in zip(values[carries:], axes, strict=True)
    ]
    layout = shapes.common_extent(x.tensor.rows for x in scanned)
    steps = [x.without(x.time) for x in scanned if x.time is not None]
    initials = [state.holding(with_rows(state.tensor)) for state in values[:carries]]
    emitted: list[Value] = []

    def step(states: State, _: Any) -> tuple[State, State]:
        before = [initial.holding(state) for initial, state in zip(initials, states, strict=True)]
        call.context.looping = True
        outputs = call.run(body, before + steps)
        call.context.looping = False
        emitted.extend(outputs[carries:])
        after = [
            elementwise(lambda old, new: shapes.broadcast_arrays(old, new)[1], old, new)
            for old, new in zip(before, outputs, strict=False)
        ]
        return (
            tuple(new.ending(*old.fixed).tensor for old, new in zip(before, after, strict=True)),
            tuple(with_rows(y.tensor, layout) for y in emitted),
        )

    finals, ys = scan.scan(
        step, tuple(x.tensor for x in initials), steps[0].tensor, reverse=bool(reverse)
    )
    outputs = [initial.holding(final) for initial, final in zip(initials, finals, strict=True)]
    for value, y, axis, backward in zip(emitted, ys, output_axes, backwards, strict=True):
        axis = shapes.as_axis(axis, value.ndim + 1)
        moved = value.making_room(axis)
        y = y if backward == reverse else sequences.reverse_steps(y)
        outputs.append(Value(y, moved.fixed, moved.batch, axis).settled())
    return outputs


def _if(call: Call) -> list[Value]:
    branches, [condition] = (call.get("else_branch"), call.get("then_branch")), call.numbers(0)
    return call.run(branches[bool(condition)], [])


CONVERTERS: dict[str, Converter] = {**dict.fromkeys(_KINDS, _recurrent), "If": _if, "Scan": _scan}
