"""An ONNX graph as a model, which needs to know where the samples and the steps are."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.formats.archive import MALFORMED
from dunnock.formats.errors import inside, reading
from dunnock.formats.importing.blueprints import record_of
from dunnock.formats.importing.calls import Context, Entry, Initializer
from dunnock.formats.importing.values import MAXIMUM_TENSOR, Value, reshaped
from dunnock.formats.onnx import files, original
from dunnock.formats.onnx.imports.axis_inference import Axes, Guess, guesses
from dunnock.formats.onnx.imports.graphs import Names, Runner
from dunnock.formats.onnx.imports.parsing import File, Port
from dunnock.formats.onnx.interface import Interface, Placement
from dunnock.formats.onnx.notes import Notes
from dunnock.formats.operators.table import CONVERTERS
from dunnock.formats.rows import with_rows
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import FLOATS, Array, Samples, Steps, Type, require
from dunnock.network.blueprint import Record, as_tuples
from dunnock.ops import control, leaves, sequences
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import trace
from dunnock.system.files import PathLike

_RECURRENT = {"RNN", "GRU", "LSTM", "Scan"}


def read(
    path: PathLike,
    example: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    train_constants: bool = False,
) -> Record:
    with reading(path, "an ONNX model", damage=MALFORMED):
        names = [outputs] if isinstance(outputs, str) else outputs
        file = File(Path(path))
        restored = _original(file) if outputs is None and not train_constants else None
        return restored or _Importer(file, example, names, train_constants).record()


def _notes(file: File) -> Notes:
    return Notes.parse(file.properties.get(files.NOTES, "{}"))


def _original(file: File) -> Record | None:
    """The model that one of our exports was made from, if it carries that."""
    notes = _notes(file)
    if not notes.original:
        return None
    record = original.restore(
        notes.original, file.model.graph, lambda n: file.graph.tensor(n).array
    )
    return record and replace(record, metadata=_metadata(file, notes))


def _metadata(file: File, notes: Notes) -> dict[str, Any]:
    properties = {key: text for key, text in file.properties.items() if key != files.NOTES}
    return properties | notes.metadata


class _MixingError(ValueError):
    """The file's fixed batch can't grow, because what a sample gives depends on the batch."""


class _Importer:
    def __init__(
        self,
        file: File,
        example: Mapping[str, Any] | None,
        outputs: Sequence[str] | None,
        train_constants: bool,
    ) -> None:
        self.file, self.train_constants, graph = file, train_constants, file.graph
        self.ours = files.NOTES in file.properties
        self.notes = _notes(file)
        self.chosen = outputs is not None
        whole = [name for name in graph.outputs if name not in self.notes.output_lengths]
        self.outputs = whole if outputs is None else _checked_outputs(file, outputs)
        file.require_supported(self.outputs)

        needed = graph.needed(self.outputs)[1]
        needed |= {source for name, source in self.notes.lengths.items() if name in needed}
        ports = [x for x in file.inputs if x.name not in self.notes.lengths]
        self.ports = [x for x in ports if x.name in needed or not self.chosen]
        self.example = None if example is None else _checked_example(file, self.ports, example)
        self.pinned: dict[str, Array] = {}  # Inputs that decide shapes or branches.
        self.settings: set[int] = set()  # The ids of the stored arrays that do.
        stored = graph.stored.values()
        doubles = any(t.data_type == t.DOUBLE and t.dims for t in stored)
        wide = doubles or any(x.dtype == "float64" for x in self.ports)
        self.dtype = "float64" if wide else "float32"
        self.recurrent = any(n.operator.op_type in _RECURRENT for n in graph.all_nodes())

    def record(self) -> Record:
        """The model for the first choice of batch and time axes that the graph allows."""
        ports = [x for x in self.ports if x.name not in self.pinned]
        require(ports, "A model needs an input, and this graph has none.")
        failures = []
        for guess in guesses(ports, self.example, self.recurrent):
            context = self._context(guess)
            try:
                with contextlib.suppress(_MixingError):
                    return self._traced(ports, guess, context)
                if guess.batch_size == 1:
                    guess = replace(guess, apart=True)
                    return self._traced(ports, guess, context := self._context(guess))
            except ValueError as error:
                if self._learn(context):
                    return self.record()
                if not self.example and context.undecided & self._names.keys():
                    error = ValueError(
                        f"{error} Pass an example=, to fix the inputs that decide it."
                    )
                # Of equals, a dynamic file's first guess is the likeliest. With fixed shapes the
                # last is the literal one, so its error is the graph's own.
                failures.append((context.progress, guess.is_literal and guess.is_exact, error))
        raise max(failures, key=lambda failure: failure[:2])[2]

    def _context(self, guess: Guess) -> Context:
        size = None if guess.apart else guess.batch_size
        context = Context(CONVERTERS, self.file.graph.opset, self.dtype, size)
        context.shortest, context.frozen = self.notes.shortest, self.notes.frozen
        return context

    def _learn(self, context: Context) -> bool:
        """Make constants of what a refused setting came from. False if that can't be done."""
        arrays = {w.value.tensor.node: id(w.stored.array) for w in context.weights.values()}
        names = {self._names[node] for node in context.undecided if node in self._names}
        given = {name: (self.example or {}).get(name) for name in names}
        pinned = {n: x for n, x in given.items() if x is not None and files.can_be_pinned(x)}
        settings = {arrays[node] for node in context.undecided if node in arrays}
        if len(pinned) < len(names) or not (pinned or settings):
            return False
        self.pinned |= pinned
        self.settings |= settings
        return True

    def _is_weight(self, tensor: Initializer, in_node: bool) -> bool:
        if id(tensor.array) in self.settings:
            return False
        if in_node:
            return self.train_constants and tensor.array.size > 1
        return tensor.array.ndim > 0 or self.ours  # PyTorch stores 0.5 and the like as scalars.

    def _traced(self, ports: Sequence[Port], guess: Guess, context: Context) -> Record:
        named = len(ports) > 1 or self.notes.named_inputs
        self._names: dict[Node, str] = {}

        def run(*tensors: Tensor) -> list[Entry]:
            context.restart(tensors)
            self._names = {x.node: port.name for port, x in zip(ports, tensors, strict=True)}
            given: Names = {name: Value.constant(x) for name, x in self.pinned.items()}
            for port, axes, x in zip(ports, guess.inputs, tensors, strict=True):
                value = Value(x.astype(port.dtype), axes.fixed, axes.batch, axes.time)
                if guess.apart and axes.batch is not None:
                    value = replace(value, batch=None).with_axis(axes.batch)
                given[port.name] = value
                for name in (n for n, source in self.notes.lengths.items() if source == port.name):
                    given[name] = Value(sequences.lengths(x).astype("int64"), (), 0)
            return Runner(context, self._is_weight).run(self.file.graph, given, self.outputs)

        traced = trace(run, self._types(ports, guess.inputs, named), self.dtype)
        values = {}
        for name, entry in zip(self.outputs, traced.returned, strict=True):
            with inside(f"The output {name!r}"):
                values[name] = context.value(entry)
        if guess.batch_size and not guess.apart:
            self._require_widened(values)
        results = {name: _output(y, guess, context) for name, y in values.items()}
        numbers = {name: number for number, name in enumerate(results)}
        nesting = numbers if len(numbers) > 1 else 0
        placed = zip(ports, guess.inputs, strict=True)
        interface = Interface(
            [Placement(x.name, axes.batch, axes.time) for x, axes in placed],
            [Placement(n, y.batch, y.time, _has_merged(values[n], y)) for n, y in results.items()],
        )
        metadata = _metadata(self.file, self.notes) | ({} if self.ours else interface.as_metadata())
        record = record_of(
            context,
            traced.inputs,
            tuple(x.name for x in ports) if named else None,
            [with_rows(y.tensor) if guess.is_literal else y.tensor for y in results.values()],
            as_tuples(self.notes.outputs) if self.ours and not self.chosen else nesting,
            metadata,
        )
        self._warn_of_unused()
        return record

    def _types(self, ports: Sequence[Port], inputs: Sequence[Axes], named: bool) -> list[Type]:
        types, layouts = [], dict[Any, Steps]()
        for x, axes in zip(ports, inputs, strict=True):
            rows: Samples | Steps = Samples()
            if axes.time is not None:
                own = Steps(f"input {x.name}" if named else "input")
                rows = layouts.setdefault(axes.extents[axes.time] or x, own)
            shape = (rows, *(axes.extents[axis] for axis in axes.fixed))
            types.append(Type(self.dtype if x.dtype in FLOATS else x.dtype, shape))
            require(
                0 < types[-1].row_size <= MAXIMUM_TENSOR,
                f"The input {x.name!r} of shape {axes.extents} is empty or too large.",
            )
        return types

    def _require_widened(self, outputs: Mapping[str, Value]) -> None:
        """Raise unless a batch of any size means what the file's own does."""
        for name, y in outputs.items():
            has_batch = y.batch == 0 or self.recurrent
            require(has_batch and not y.is_merged, f"The output {name!r} has no batch axis first.")
        graph = Graph((), tuple(y.tensor.node for y in outputs.values()))
        graph = control.bind(graph, training=False, key=control.Key()())
        if any(node.is_partial or _counts_samples(node, graph) for node in graph.nodes):
            raise _MixingError

    def _warn_of_unused(self) -> None:
        graph = self.file.graph
        read = set(graph.outputs).union(*(node.reads for node in graph.nodes))
        unused = [
            name
            for name, tensor in graph.stored.items()
            if name not in read and len(tensor.dims) > 1 and tensor.data_type == tensor.FLOAT
        ]
        if unused:
            warnings.warn(
                f"No node uses these weights, so they are left out: {unused}.", stacklevel=1
            )


def _counts_samples(node: Node, graph: Graph) -> bool:
    """Whether it tells how many samples there are, or which one this is, unless to draw for it."""
    if isinstance(node.op, leaves.Iota) and isinstance(node.rows, Samples):
        return any(user.op != Elementwise("mix") for user in graph.users[node])
    return isinstance(node.op, leaves.Count)


def _output(y: Value, guess: Guess, context: Context) -> Value:
    """`y` as the model gives it: the rows first, and then the other axes in order."""
    if guess.apart:
        place = guess.inputs[0].batch or 0
        ones = [axis for axis in (place, 0, 1) if y.shape[axis : axis + 1] == (1,)]
        y = replace(y.squeezed(ones[0]).making_room(ones[0]), batch=ones[0]) if ones else y
        y = y.holding(with_rows(y.tensor))
    if y.is_merged:  # (batch * time, ...) is given as sequences.
        y = reshaped(y, y.unmerged_shape)
        if y.batch == 0 and y.time is None:
            y = context.along_time(y, 1)
    return y.in_order()


def _has_merged(in_file: Value, given: Value) -> bool:
    return in_file.is_merged and (given.batch, given.time) == (0, 1)


def _checked_outputs(file: File, outputs: Sequence[str]) -> list[str]:
    graph = file.graph
    known = {*graph.inputs, *(name for node in graph.nodes for name in node.operator.output)}
    require(outputs, "outputs= must name at least one value.")
    for name in outputs:
        require(name in known, f"It has no value {name!r}. Its outputs are {graph.outputs}.")
    return list(dict.fromkeys(outputs))


def _checked_example(file: File, ports: Sequence[Port], example: Any) -> dict[str, Array]:
    names = [x.name for x in ports]
    if not isinstance(example, Mapping) and len(ports) == 1:
        example = {names[0]: example}
    require(
        isinstance(example, Mapping) and set(names) <= set(example) <= set(file.graph.inputs),
        f"The example must be a dict with an array for each of the inputs {names}.",
    )
    arrays = {x.name: np.asarray(example[x.name], x.dtype) for x in ports}
    for x in ports:
        x.require_fits(arrays[x.name].shape)
    return arrays
