"""A model as a `.kan` file that KANN can run and train."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from dunnock.formats import table_models
from dunnock.formats.errors import inside
from dunnock.formats.kann import lowering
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
from dunnock.formats.kann.idioms import KannOp, in_kann_terms
from dunnock.formats.kann.lowering import Lowered
from dunnock.formats.kann.node_writer import Computed, NodeWriter, Stored, numbered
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
from dunnock.ops.scan_bodies import Carry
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
        message, table = (
            f"KANN can't express this model. {error}",
            record.metadata.get(table_models.KEY),
        )
        if isinstance(table, dict) and table.get("members", 1) != 1:
            message += " A table's plain network is simpler: train with --plain, or `plain=True`."
        raise ValueError(message) from None
    write_atomically(path, serialise(entries))


class _Exporter:
    def __init__(self, record: Record) -> None:
        blueprint, self.writer = record.blueprint, NodeWriter()
        blueprint.name_origins()
        self.layers = blueprint.layer_nodes
        self.graph, self.next_of = in_kann_terms(
            Graph(blueprint.graph.inputs, blueprint.output_nodes)
        )
        self.values: dict[Node, Lowered] = {}
        self.feeds: dict[int, Node] = {}
        self.states: dict[int, Node] = {}
        self.carried: dict[int, int] = {}  # The node that is each state's next value.
        self.looped: set[int] = set()  # The feeds and states of loops that have a pivot.

        count = len(blueprint.input_nodes)
        for label, node in enumerate(self.graph.inputs[:count]):
            require(node.dtype in FLOATS, f"Its inputs are floats, not {node.dtype}.")
            shape = self._shape(node, "input")
            index = self.writer.add(Entry(shape=shape, role=INPUT, label=label))
            self.feeds[index], self.values[node] = node, Computed(index, numbered(node.shape[1:]))
        for weight, node in zip(blueprint.weights, self.graph.inputs[count:], strict=True):
            trained = frozenset([weight.name] if weight.trainable else [])
            self.values[node] = Stored.of(record.values[weight.name], trained)

    def _shape(self, node: Node, what: str) -> tuple[int, ...]:
        require(node.rows and len(node.shape) <= 4, f"It can't have an {what} of {node.shape}.")
        return (1, *node.shape[1:])

    def entries(self) -> list[Entry]:
        writer = self.writer
        costs: dict[bool, list[int]] = {True: [], False: []}
        for label, node in enumerate(self.graph.outputs):
            costs[isinstance(node.rows, Steps)].append(self._cost(node, label))
        total = functools.partial(functools.reduce, functools.partial(writer.apply, Code.ADD))
        if costs[True]:
            costs[False].append(self._pivot(Code.AVG, total(costs[True])))
        cost = writer.with_gradient(total(costs[False]))
        writer.entries[cost].role |= COST
        return writer.finished([cost, *self.feeds])

    def _cost(self, node: Node, label: int) -> int:
        """Mark an output, and give it the cost that KANN's own layers would."""
        writer, shape = self.writer, self._shape(node, "output")
        y = self._computed(node)
        output = writer.gathered(y.index, y.places, shape)
        if isinstance(node.rows, Steps):
            output = self._streamed(output)
        if writer.entries[output].role:
            output = writer.apply(Code.RESHAPE, output)
        writer.entries[output].role, writer.entries[output].label = OUTPUT, label
        truth = writer.add(Entry(shape=shape, role=TRUTH, label=label))
        code = _COSTS.get(writer.entries[output].code, Code.MSE)
        return writer.apply(code, output, truth, shape=())

    def _value(self, root: Node) -> Lowered:
        for node in ancestors([root], stop=self.values):
            if node not in self.values:
                named = node.origin in self.layers
                with inside(f"Layer {node.origin!r}") if named else contextlib.nullcontext():
                    self.values[node] = self._lower(node, [self.values[x] for x in node.inputs])
        return self.values[root]

    def _computed(self, node: Node) -> Computed:
        value = self._value(node)
        if isinstance(value, Computed):
            return value
        return self.writer.with_batch(value, self._feed(node))

    def _feed(self, like: Node) -> int:
        """A feed with the rows of `like`."""
        found = [index for index, feed in self.feeds.items() if feed.rows == like.rows]
        require(found, f"No input has the rows of a tensor of shape {like.shape}.")
        return found[0]

    def _lower(self, node: Node, operands: Sequence[Lowered]) -> Lowered:
        writer, op = self.writer, node.op
        if isinstance(op, Carry):
            return self._state(node, operands[0])
        if isinstance(op, sequences.Spread):
            return operands[0]
        require(node.type.row_size, "It has no empty tensors.")
        if isinstance(op, View):
            return dataclasses.replace(operands[0], places=_on_one_row(node, [operands[0].places]))
        stored = [x for x in operands if isinstance(x, Stored)]
        fixed = operands and not any(x.rows for x in (node, *node.inputs))
        if len(stored) == len(operands) and (fixed or isinstance(op, _ROW_BY_ROW)):
            trained = frozenset[str]().union(*(x.trained for x in stored))
            return Stored.of(_on_one_row(node, [x.array for x in stored]), trained)
        require(
            node.rows, f"It has no operation for a {op.name} over the whole batch or at random."
        )
        match op:
            case Elementwise(function) if node.dtype in FLOATS:
                return lowering.elementwise(writer, function, *operands)
            case Cast(dtype) if dtype in FLOATS:
                return operands[0]
            case Concatenate(axis):
                return lowering.concatenate(writer, axis - 1, operands)
            case Contract():
                return self._contract(node, op)
            case Sum(axes) | Max(axes):
                return self._reduce(node.inputs[0], axes, largest=isinstance(op, Max))
            case sequences.SumSteps():
                x = lowering.compact(writer, self._computed(node.inputs[0]))
                stack = self._pivot(Code.STACK, writer.flat(x.index))
                return Computed(writer.apply(Code.SUM, stack, aux=[0]), x.places)
            case KannOp():
                return self._native(node, op)
        name = getattr(op, "function", op.name)
        raise ValueError(f"KANN has no operation for {_BETTER_KNOWN_AS.get(name, name)}.")

    def _windows_of(self, node: Node) -> tuple[Windows, Computed] | None:
        if isinstance(node.op, Windows) and node.op.axis == 1 and len(node.op.sizes) <= 2:
            return node.op, self._computed(node.inputs[0])
        return None

    def _contract(self, node: Node, op: Contract) -> Computed:
        x, weight = node.inputs
        if weight.rows:
            x, weight, op = weight, x, Contract(op.right, op.left, op.result)
        stored = self.values[weight]
        if weight.rows or not isinstance(stored, Stored):
            raise ValueError("It multiplies matrices only by stored weights.")
        return lowering.contract(self.writer, op, self._computed(x), stored, self._windows_of(x))

    def _reduce(self, x: Node, axes: tuple[int, ...], *, largest: bool) -> Computed:
        if sliding := self._windows_of(x):
            rank = len(sliding[0].sizes)
            if axes == tuple(range(1 + rank, 1 + 2 * rank)) and max(sliding[0].dilations) == 1:
                return lowering.pool(self.writer, *sliding, largest=largest)
        within = [axis - 1 for axis in axes]
        return lowering.reduce(self.writer, self._computed(x), within, largest=largest)

    def _native(self, node: Node, op: KannOp) -> Computed:
        writer, x = self.writer, self._computed(node.inputs[0])
        if op.code in (Code.SOFTMAX, Code.STDNORM):
            return lowering.along_axis(writer, op.code, x, op.setting - 1)
        x = lowering.compact(writer, x)
        if op.code != Code.DROPOUT:
            aux = [op.setting] if op.code == Code.SELECT else []
            return Computed(self._pivot(op.code, x.index, aux), x.places)
        rate = self.values[node.inputs[1]]
        assert isinstance(rate, Stored)
        dropped = writer.apply(Code.DROPOUT, x.index, writer.leaf(rate.array))
        return Computed(writer.apply(Code.SELECT, x.index, dropped, aux=[0]), x.places)

    def _state(self, node: Node, initial: Lowered) -> Computed:
        """A recurrent state, read only through a copy, so that KANN may overwrite it at any time.

        The copy also gives it a batch axis, which the initial value lacks, and a gradient, which
        it would otherwise have at some steps and not at others.
        """
        writer, shape = self.writer, (1, initial.places.size)
        if isinstance(initial, Stored):
            flags = VARIABLE if initial.trained else CONSTANT
            state = writer.add(Entry(shape=shape, flags=flags, values=initial.array))
        else:
            gathered = writer.gathered(initial.index, initial.places, shape)
            state = writer.apply(Code.RESHAPE, gathered)
        copy = writer.apply(Code.ADD, writer.zeros(self._feed(node), shape[1]), state)
        self.states[state] = node
        return Computed(writer.with_gradient(copy), numbered(initial.places.shape))

    def _pivot(self, code: Code, index: int, aux: Sequence[int] = ()) -> int:
        """Pool over time, which in KANN also marks the end of the loop to unroll."""
        index = self._depend_on_states(index)
        sources = self.writer.within_loop(index) & {*self.feeds, *self.states}
        require(self.looped.isdisjoint(sources), "It ends each time loop only once.")
        require(
            all(isinstance(self.feeds[n].rows, Steps) for n in sources & self.feeds.keys()),
            "Every input of a time loop must be a sequence.",
        )
        self.looped |= sources
        return self.writer.apply(code, index, aux=aux, pooling=True)

    def _streamed(self, output: int) -> int:
        """An output that also updates the states. The activation that its cost needs stays last."""
        entry, advancing = self.writer.entries[output], self._depend_on_states(output)
        if advancing == output or entry.code is None or entry.code not in _COSTS:
            return advancing
        return self.writer.apply(entry.code, self._depend_on_states(*entry.operands))

    def _depend_on_states(self, index: int) -> int:
        """The value of node `index`, plus zeros that depend on the next values of its states.

        KANN runs only what lies below a pivot or, in a stream, below the output that is asked for.
        """
        writer = self.writer
        while True:
            below = writer.within_loop(index)
            nexts = {self._next(state) for state in sorted(below & self.states.keys())}
            if nexts <= below:
                return index
            zeros = writer.zeros(max(nexts - below), writer.size(index))
            index = writer.apply(Code.ADD, index, zeros)

    def _next(self, state: int) -> int:
        """The node that replaces a state. In a stream the two share one buffer."""
        if state not in self.carried:
            writer, new = self.writer, self._computed(self.next_of[self.states[state]])
            last = writer.gathered(new.index, new.places, writer.entries[state].shape)
            last = writer.with_gradient(last)
            entry = writer.entries[last]
            taken = entry.pre is not None or entry.is_pivot or state in entry.operands
            if taken or last <= state:
                last = writer.apply(Code.RESHAPE, last)
            self.carried[state], writer.entries[last].pre = last, state
        return self.carried[state]


def _on_one_row(node: Node, operands: Sequence[Array]) -> Array:
    """What NumPy gives for one row, from one row of each operand."""
    rows = {each.rows: 1 for each in (node, *node.inputs) if each.rows}
    arrays = [x[None] if each.rows else x for x, each in zip(operands, node.inputs, strict=True)]
    result = np.asarray(with_rows(node.op, rows).evaluate(Batch(1), *arrays))
    return result[0, ...] if node.rows else result
