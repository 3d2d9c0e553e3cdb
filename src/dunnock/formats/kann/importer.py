"""From KANN's graph of one time step to a model of whole sequences.

The variables keep KANN's order and shapes, so the model's flat vector is KANN's own.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from dunnock.formats.blueprint_builder import BlueprintBuilder
from dunnock.formats.errors import inside, reading
from dunnock.formats.kann.file import COST, COSTS, OUTPUT, Code, Entry, parse, reach
from dunnock.formats.kann.operations import KannTensor, compute
from dunnock.graph.types import Samples, Steps, Type, require
from dunnock.network.blueprint import Record
from dunnock.ops import leaves, sequences, shapes
from dunnock.ops.scan import close_loop
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import trace
from dunnock.system.files import PathLike

MAXIMUM_INPUTS = 32
MAXIMUM_STATES = 64
MAXIMUM_PIVOTS = 16


def read(path: PathLike) -> Record:
    with reading(path, "a KANN model"):
        topology = _Topology(parse(Path(path).read_bytes()))
        traced = trace(lambda *xs: _Tracer(topology, xs).record(), topology.types, "float32")
        return traced.returned


class _Topology:
    """The outputs, inputs, loops and weights' names, found from the graph's edges alone."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        carried = [(entry.pre, n) for n, entry in enumerate(entries) if entry.pre is not None]
        self.next_of = dict(carried)
        require(len(self.next_of) == len(carried), "Two nodes are the next value of one state.")
        require(len(carried) <= MAXIMUM_STATES, f"It has more than {MAXIMUM_STATES} states.")

        self.outputs = self._named("output", (n for n, e in enumerate(entries) if e.role & OUTPUT))
        require(self.outputs, "No node is marked as an output.")
        self.needed = reach(self.outputs.values(), self._sources)
        self.inputs = self._named("input", (n for n in self.needed if entries[n].is_feed))
        require(
            0 < len(self.inputs) <= MAXIMUM_INPUTS,
            f"Its outputs read {len(self.inputs)} inputs, not 1 to {MAXIMUM_INPUTS}.",
        )
        ends = [entry.operands[0] for entry in entries if entry.is_pivot]
        require(len(ends) <= MAXIMUM_PIVOTS, f"It has more than {MAXIMUM_PIVOTS} pivots.")
        self.looped = self.within_loop([*ends, *self.next_of.values()])
        self.weights = self._weight_names()

    def _sources(self, index: int) -> list[int]:
        carried = [self.next_of[index]] if index in self.next_of else []
        return [*self.entries[index].operands, *carried]

    def within_loop(self, roots: Iterable[int]) -> set[int]:
        """What `roots` read at this step or an earlier one. An earlier loop's result is fixed."""
        return reach(roots, lambda n: () if self.entries[n].is_pivot else self._sources(n))

    def _named(self, stem: str, indices: Iterable[int]) -> dict[str, int]:
        """Nodes by their labels or, if those don't tell them apart, by their order."""
        ordered = sorted(indices)
        labels = [self.entries[index].label for index in ordered]
        numbers = labels if len(set(labels)) == len(labels) else range(len(labels))
        return {f"{stem}{number}": index for number, index in zip(numbers, ordered, strict=True)}

    def _weight_names(self) -> dict[int, str]:
        """Each variable is named after the first node that reads it."""
        ends = (n for n, entry in enumerate(self.entries) if entry.role & (OUTPUT | COST))
        names = {state: f"node{new}.initial" for state, new in self.next_of.items()}
        for index in sorted(reach(ends, self._sources)):
            entry = self.entries[index]
            stem = f"node{index}.{'bias' if entry.code in (Code.ADD, Code.SUB) else 'weight'}"
            new = [n for n in entry.operands if self.entries[n].is_variable and n not in names]
            names |= {n: f"{stem}{k or ''}" for k, n in enumerate(dict.fromkeys(new))}
        variables = [n for n, entry in enumerate(self.entries) if entry.is_variable]
        unused = [n for n in variables if n not in names]
        require(not unused, f"The variables at nodes {unused[:8]} reach no output and no cost.")
        return {n: names[n] for n in variables}

    @property
    def types(self) -> list[Type]:
        types = []
        for name, index in self.inputs.items():
            source = f"input {name}" if len(self.inputs) > 1 else "input"
            stepped = index in self.looped and index not in self.next_of
            rows = Steps(source) if stepped else Samples()
            types.append(Type("float32", (rows, *self.entries[index].shape[1:])))
        return types

    def loops(self) -> Iterator[list[int]]:
        """The groups of states that feed each other, each after those that it reads.

        Each of a stack of layers thus gets its own scan, with its input projection outside it.
        """
        states = self.needed & self.next_of.keys()
        groups: dict[frozenset[int], list[int]] = {}
        for state in sorted(states):
            groups.setdefault(frozenset(reach([state], self._sources) & states), []).append(state)
        return (groups[read] for read in sorted(groups, key=len))


class _Tracer:
    def __init__(self, topology: _Topology, inputs: Sequence[Tensor]) -> None:
        self.topology, self.entries, self.builder = topology, topology.entries, BlueprintBuilder()
        self.inputs = dict(zip(topology.inputs, inputs, strict=True))
        self.values: dict[int, KannTensor] = {}
        self.states: dict[int, KannTensor] = {}  # What a state's readers see inside its loop.
        self.open: set[int] = set()  # The nodes that read a state whose loop isn't closed yet.
        for index, x in zip(topology.inputs.values(), inputs, strict=True):
            self.values[index] = KannTensor(x, (1, *x.shape[1:]))
        for index, name in topology.weights.items():
            shape = self.entries[index].shape
            self.values[index] = KannTensor(self.builder.weight(name, shape), shape)

    def record(self) -> Record:
        topology = self.topology
        for states in topology.loops():
            self._loop(states)
        self._evaluate(topology.outputs.values())
        self._check_costs()
        outputs = {name: self.values[index].tensor for name, index in topology.outputs.items()}
        weights = {name: np.array(self.entries[n].values) for n, name in topology.weights.items()}
        return Record(self.builder.blueprint(self.inputs, outputs), weights)

    def _evaluate(self, roots: Iterable[int]) -> None:
        pending = reach(roots, lambda n: () if n in self.values else self.entries[n].operands)
        for index in sorted(pending - self.values.keys()):
            entry = self.entries[index]
            with inside(f"Node {index} ({entry.kind})"):
                self.values[index] = self._compute(index, entry)
                self.builder.count(self.values[index].size)
            if not self.open.isdisjoint(entry.operands):
                self.open.add(index)
            elif entry.code:
                self._name(index)

    def _compute(self, index: int, entry: Entry) -> KannTensor:
        if entry.code is None:
            return KannTensor(leaves.constant(entry.values, "float32"), entry.shape)
        operands = [self._operand(operand, index) for operand in entry.operands]
        stored = self.entries[entry.operands[0]].code is None and not operands[0].tensor.rows
        return operands[0] if entry.code == Code.DROPOUT and stored else compute(entry, operands)

    def _operand(self, operand: int, reader: int) -> KannTensor:
        # A computed initial state means the current state only to readers inside the loop.
        as_state = reader in self.topology.looped or self.entries[operand].code is None
        return (self.states if as_state and operand in self.states else self.values)[operand]

    def _name(self, index: int) -> None:
        value = self.values[index]
        if value.tensor.rows:
            named = self.builder.layer(f"node{index}", self.entries[index].kind, value.tensor)
            self.values[index] = value.with_tensor(named)

    def _loop(self, states: Sequence[int]) -> None:
        nexts = [self.topology.next_of[state] for state in states]
        layout = self._layout(nexts)
        self._evaluate(states)
        initials = [self._initial(state, layout) for state in states]
        for state, initial in zip(states, initials, strict=True):
            type = Type("float32", (layout, *initial.tensor.shape[1:]))
            self.states[state] = initial.with_tensor(leaves.placeholder(type))
        self.open = set(states)
        self._evaluate(nexts)

        before, after = [self.states[state].tensor for state in states], []
        for state, new, old in zip(states, nexts, before, strict=True):
            rows = shapes.common_extent(self._layouts([new], layout))
            value = self.values[new].broadcast_rows(rows)
            require(
                value.size == self.states[state].size and not value.batch,
                f"Node {new}, of shape {value.shape}, can't replace the state at node {state}.",
            )
            after.append(value.tensor.reshape(old.shape))
        # Read the new states from the scan's results, so that they aren't recomputed.
        inner = sorted(self.open - {*states, *nexts})
        wanted = [*before, *after, *(self.values[index].tensor for index in inner)]
        closed = close_loop(before, [x.tensor for x in initials], after, wanted, reverse=False)
        places = [(self.states, n) for n in states] + [(self.values, n) for n in nexts + inner]
        for (table, index), x in zip(places, closed, strict=True):
            table[index] = table[index].with_tensor(x)
        self.open = set()
        for index in nexts:
            self._name(index)

    def _layouts(self, indices: Iterable[int], *others: Steps) -> list[Steps]:
        rows = (self.values[index].tensor.rows for index in indices)
        return [*others, *(each for each in rows if isinstance(each, Steps))]

    def _layout(self, nexts: Sequence[int]) -> Steps:
        """The layout of the loop's inputs or, if it has none, of those under the same pivot."""
        ends = (entry.operands for entry in self.entries if entry.is_pivot)
        for roots in [nexts, *ends]:
            nodes = self.topology.within_loop(roots)
            layouts = self._layouts(sorted(nodes.intersection(self.topology.inputs.values())))
            if layouts and nodes.issuperset(nexts):
                return shapes.common_extent(layouts)
        raise ValueError(f"No input gives a length to the time loop of node {nexts[0]}.")

    def _initial(self, state: int, layout: Steps) -> KannTensor:
        value = self.values[state]
        require(not value.batch and not value.stacked, f"Node {state} is a stack, not a state.")
        if isinstance(value.tensor.rows, Steps):
            return value.with_tensor(sequences.first_step(value.tensor))
        return value.broadcast_rows(layout.samples)

    def _check_costs(self) -> None:
        """A cost isn't imported, but one that doesn't fit its truth means a damaged file."""
        for index, entry in enumerate(self.entries):
            if entry.code in COSTS and entry.operands[0] in self.values:
                prediction, truth = self.values[entry.operands[0]], self.entries[entry.operands[1]]
                sizes = math.prod(truth.shape), math.prod(truth.shape[1:])
                require(
                    not truth.is_feed or prediction.stacked or prediction.size in sizes,
                    f"Node {index} compares a shape of {prediction.shape} with {truth.shape}.",
                )
