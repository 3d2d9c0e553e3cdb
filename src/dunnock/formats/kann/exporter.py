"""A model as a `.kan` file that KANN can run and train."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from dunnock.formats.errors import inside
from dunnock.formats.kann import lowering
from dunnock.formats.kann.builder import Builder, Fixed, Held, numbered
from dunnock.formats.kann.file import (
    CONSTANT,
    COST,
    INPUT,
    OUTPUT,
    TRUTH,
    VARIABLE,
    Code,
    Entry,
    serialise,
)
from dunnock.formats.kann.idioms import Native, State, in_kann_terms
from dunnock.formats.kann.lowering import Value
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node, ancestors
from dunnock.graph.rewrite import with_rows
from dunnock.graph.types import FLOATS, Array, Steps, require
from dunnock.network.blueprint import Record
from dunnock.ops import leaves, sequences
from dunnock.ops.attention import PairDots
from dunnock.ops.elementwise import Cast, Elementwise, Pointwise
from dunnock.ops.indexing import Take
from dunnock.ops.primitive import View
from dunnock.ops.products import Contract
from dunnock.ops.reductions import Max, Sum
from dunnock.ops.shapes import Concatenate
from dunnock.ops.windows import Fold, Windows
from dunnock.system.files import PathLike, write_atomically

_ROW_BY_ROW = Pointwise | Concatenate | leaves.Constant | leaves.Variable
_COSTS: dict[Code | None, Code] = {
    Code.SOFTMAX: Code.CE_MULTI,
    Code.SIGMOID: Code.CE_BIN,
    Code.TANH: Code.CE_BIN_NEG,
}
_BETTER_KNOWN_AS = {
    PairDots.name: "attention",
    Fold.name: "a transposed convolution",
    Take.name: "taking elements by index",
}


def write(path: PathLike, record: Record) -> None:
    try:
        require(not record.blueprint.is_quantized, "It is quantised. Save the float model instead.")
        with np.errstate(all="ignore"):
            entries = _Exporter(record).entries()
    except ValueError as error:
        message, table = f"KANN can't express this model. {error}", record.metadata.get("table")
        if isinstance(table, dict) and table.get("members", 1) != 1:
            message += " A table's plain network is simpler: train with --plain, or `plain=True`."
        raise ValueError(message) from None
    write_atomically(path, serialise(entries))


class _Exporter:
    def __init__(self, record: Record) -> None:
        blueprint, self.builder = record.blueprint, Builder()
        blueprint.name_origins()
        self.layers = blueprint.layer_nodes
        self.graph, self.next_of = in_kann_terms(
            Graph(blueprint.graph.inputs, blueprint.output_nodes)
        )
        self.values: dict[Node, Value] = {}
        self.feeds: dict[int, Node] = {}
        self.states: dict[int, Node] = {}
        self.carried: dict[int, int] = {}  # The node that is each state's next value.
        self.looped: set[int] = set()  # The feeds and states of the loops that are closed.

        count = len(blueprint.input_nodes)
        for label, node in enumerate(self.graph.inputs[:count]):
            require(node.dtype in FLOATS, f"Its inputs are floats, not {node.dtype}.")
            shape = self._shape(node, "input")
            index = self.builder.add(Entry(shape=shape, role=INPUT, label=label))
            self.feeds[index], self.values[node] = node, Held(index, numbered(node.shape[1:]))
        for weight, node in zip(blueprint.weights, self.graph.inputs[count:], strict=True):
            trained = frozenset([weight.name] * weight.trainable)
            self.values[node] = Fixed.of(record.values[weight.name], trained)

    def _shape(self, node: Node, what: str) -> tuple[int, ...]:
        require(node.rows and len(node.shape) <= 4, f"It can't have an {what} of {node.shape}.")
        return (1, *node.shape[1:])

    def entries(self) -> list[Entry]:
        builder = self.builder
        costs: dict[bool, list[int]] = {True: [], False: []}
        for label, node in enumerate(self.graph.outputs):
            costs[isinstance(node.rows, Steps)].append(self._cost(node, label))
        total = functools.partial(functools.reduce, functools.partial(builder.apply, Code.ADD))
        if costs[True]:
            costs[False].append(self._pivot(Code.AVG, total(costs[True])))
        cost = builder.with_gradient(total(costs[False]))
        builder.entries[cost].role |= COST
        return builder.finished([cost, *self.feeds])

    def _cost(self, node: Node, label: int) -> int:
        """Mark an output, and give it the cost that KANN's own layers would."""
        builder, shape = self.builder, self._shape(node, "output")
        y = self._held(node)
        output = builder.gathered(y.index, y.places, shape)
        if isinstance(node.rows, Steps):
            output = self._streamed(output)
        if builder.entries[output].role:
            output = builder.apply(Code.RESHAPE, output)
        builder.entries[output].role, builder.entries[output].label = OUTPUT, label
        truth = builder.add(Entry(shape=shape, role=TRUTH, label=label))
        code = _COSTS.get(builder.entries[output].code, Code.MSE)
        return builder.apply(code, output, truth, shape=())

    def _value(self, root: Node) -> Value:
        for node in ancestors([root], stop=self.values):
            if node not in self.values:
                named = node.origin in self.layers
                with inside(f"Layer {node.origin!r}") if named else contextlib.nullcontext():
                    self.values[node] = self._lower(node, [self.values[x] for x in node.inputs])
        return self.values[root]

    def _held(self, node: Node) -> Held:
        value = self._value(node)
        return value if isinstance(value, Held) else self.builder.lifted(value, self._feed(node))

    def _feed(self, like: Node) -> int:
        """A feed with the rows of `like`."""
        found = [index for index, feed in self.feeds.items() if feed.rows == like.rows]
        require(found, f"No input has the rows of a tensor of shape {like.shape}.")
        return found[0]

    def _lower(self, node: Node, operands: Sequence[Value]) -> Value:
        builder, op = self.builder, node.op
        if isinstance(op, State):
            return self._state(node, operands[0])
        if isinstance(op, sequences.Spread):
            return operands[0]
        require(node.type.row_size, "It has no empty tensors.")
        if isinstance(op, View):
            return dataclasses.replace(operands[0], places=_on_one_row(node, [operands[0].places]))
        stored = [x for x in operands if isinstance(x, Fixed)]
        fixed = operands and not any(x.rows for x in (node, *node.inputs))
        if len(stored) == len(operands) and (fixed or isinstance(op, _ROW_BY_ROW)):
            trained = frozenset[str]().union(*(x.trained for x in stored))
            return Fixed.of(_on_one_row(node, [x.array for x in stored]), trained)
        require(
            node.rows, f"It has no operation for a {op.name} over the whole batch or at random."
        )
        match op:
            case Elementwise(function) if node.dtype in FLOATS:
                return lowering.elementwise(builder, function, *operands)
            case Cast(dtype) if dtype in FLOATS:
                return operands[0]
            case Concatenate(axis):
                return lowering.concatenate(builder, axis - 1, operands)
            case Contract():
                return self._contract(node, op)
            case Sum(axes) | Max(axes):
                return self._reduce(node.inputs[0], axes, largest=isinstance(op, Max))
            case sequences.SumSteps():
                x = lowering.whole(builder, self._held(node.inputs[0]))
                stack = self._pivot(Code.STACK, builder.flat(x.index))
                return Held(builder.apply(Code.SUM, stack, aux=[0]), x.places)
            case Native():
                return self._native(node, op)
        name = getattr(op, "function", op.name)
        raise ValueError(f"KANN has no operation for {_BETTER_KNOWN_AS.get(name, name)}.")

    def _sliding(self, node: Node) -> tuple[Windows, Held] | None:
        if isinstance(node.op, Windows) and node.op.axis == 1 and len(node.op.sizes) <= 2:
            return node.op, self._held(node.inputs[0])
        return None

    def _contract(self, node: Node, op: Contract) -> Held:
        x, weight = node.inputs
        if weight.rows:
            x, weight, op = weight, x, Contract(op.right, op.left, op.result)
        stored = self.values[weight]
        if weight.rows or not isinstance(stored, Fixed):
            raise ValueError("It multiplies matrices only by stored weights.")
        return lowering.contract(self.builder, op, self._held(x), stored, self._sliding(x))

    def _reduce(self, x: Node, axes: tuple[int, ...], *, largest: bool) -> Held:
        if sliding := self._sliding(x):
            rank = len(sliding[0].sizes)
            if axes == tuple(range(1 + rank, 1 + 2 * rank)) and max(sliding[0].dilations) == 1:
                return lowering.pool(self.builder, *sliding, largest=largest)
        within = [axis - 1 for axis in axes]
        return lowering.reduce(self.builder, self._held(x), within, largest=largest)

    def _native(self, node: Node, op: Native) -> Held:
        builder, x = self.builder, self._held(node.inputs[0])
        if op.code in (Code.SOFTMAX, Code.STDNORM):
            return lowering.along_axis(builder, op.code, x, op.setting - 1)
        x = lowering.whole(builder, x)
        if op.code != Code.DROPOUT:
            aux = [op.setting] * (op.code == Code.SELECT)
            return Held(self._pivot(op.code, x.index, aux), x.places)
        rate = self.values[node.inputs[1]]
        assert isinstance(rate, Fixed)
        dropped = builder.apply(Code.DROPOUT, x.index, builder.leaf(rate.array))
        return Held(builder.apply(Code.SELECT, x.index, dropped, aux=[0]), x.places)

    def _state(self, node: Node, initial: Value) -> Held:
        """The state's only reader copies it, so KANN may replace it at any later node.

        The copy also gives it a batch axis, which the initial value lacks, and a gradient, which
        it would otherwise have at some steps and not at others.
        """
        builder, shape = self.builder, (1, initial.places.size)
        if isinstance(initial, Fixed):
            flags = VARIABLE if initial.trained else CONSTANT
            state = builder.add(Entry(shape=shape, flags=flags, values=initial.array))
        else:
            state = builder.apply(
                Code.RESHAPE, builder.gathered(initial.index, initial.places, shape)
            )
        copy = builder.apply(Code.ADD, builder.zeros(self._feed(node), shape[1]), state)
        self.states[state] = node
        return Held(builder.with_gradient(copy), numbered(initial.places.shape))

    def _pivot(self, code: Code, index: int, aux: Sequence[int] = ()) -> int:
        """End a time loop."""
        index = self._advancing(index)
        sources = self.builder.within_loop(index) & {*self.feeds, *self.states}
        require(self.looped.isdisjoint(sources), "It ends each time loop only once.")
        require(
            all(isinstance(self.feeds[n].rows, Steps) for n in sources & self.feeds.keys()),
            "Every input of a time loop must be a sequence.",
        )
        self.looped |= sources
        return self.builder.apply(code, index, aux=aux, pooling=True)

    def _streamed(self, output: int) -> int:
        """An output that advances its states, and still ends in the activation of its cost."""
        entry, advancing = self.builder.entries[output], self._advancing(output)
        if advancing == output or entry.code is None or entry.code not in _COSTS:
            return advancing
        return self.builder.apply(entry.code, self._advancing(*entry.operands))

    def _advancing(self, index: int) -> int:
        """The value of node `index`, plus zeros that depend on the next values of its states.

        KANN runs only what lies below a pivot or, in a stream, below the output that is asked for.
        """
        builder = self.builder
        while True:
            below = builder.within_loop(index)
            nexts = {self._next(state) for state in sorted(below & self.states.keys())}
            if nexts <= below:
                return index
            zeros = builder.zeros(max(nexts - below), builder.size(index))
            index = builder.apply(Code.ADD, index, zeros)

    def _next(self, state: int) -> int:
        """The node that replaces a state. In a stream the two share one buffer."""
        if state not in self.carried:
            builder, new = self.builder, self._held(self.next_of[self.states[state]])
            last = builder.gathered(new.index, new.places, builder.entries[state].shape)
            last = builder.with_gradient(last)
            entry = builder.entries[last]
            taken = entry.pre is not None or entry.is_pivot or state in entry.operands
            if taken or last <= state:
                last = builder.apply(Code.RESHAPE, last)
            self.carried[state], builder.entries[last].pre = last, state
        return self.carried[state]


def _on_one_row(node: Node, operands: Sequence[Array]) -> Array:
    """What NumPy gives for one row, from one row of each operand."""
    rows = {each.rows: 1 for each in (node, *node.inputs) if each.rows}
    arrays = [x[None] if each.rows else x for x, each in zip(operands, node.inputs, strict=True)]
    result = np.asarray(with_rows(node.op, rows).evaluate(Batch(1), *arrays))
    return result[0, ...] if node.rows else result
