"""An ONNX graph as a model, which needs to know where the samples and the steps are."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.formats.archive import MALFORMED
from dunnock.formats.errors import inside, reading
from dunnock.formats.importing.blueprints import record_of
from dunnock.formats.importing.calls import Context, Entry, Initializer, TooLargeError
from dunnock.formats.importing.values import MAXIMUM_TENSOR, Value, reshaped
from dunnock.formats.onnx import files
from dunnock.formats.onnx.imports.axis_inference import Axes, Guess, guesses
from dunnock.formats.onnx.imports.checking import (
    MismatchError,
    Reference,
    require_same_results,
    require_separate_samples,
)
from dunnock.formats.onnx.imports.graphs import Names, Runner
from dunnock.formats.onnx.imports.parsing import File, Port
from dunnock.formats.onnx.imports.static_inputs import StaticSources
from dunnock.formats.onnx.imports.uses import Uses
from dunnock.formats.onnx.metadata import Interface, Notes, Placement, restore_original
from dunnock.formats.operators import recurrent
from dunnock.formats.operators.attention import is_causal_mask
from dunnock.formats.operators.table import convert
from dunnock.formats.rows import broadcast_rows
from dunnock.graph.types import FLOATS, Array, Samples, Shape, Steps, Type, require
from dunnock.network.blueprint import FILE_AXES, Record, as_tuples
from dunnock.ops import sequences
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import trace
from dunnock.system.files import PathLike

_RECURRENT = {"Scan", *recurrent.CONVERTERS}
_MOST_TIES = 32  # Each pair of lengths that turn out to be equal costs one more trace.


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
    record = restore_original(
        notes.original, file.model.graph, lambda n: file.graph.tensor(n).array
    )
    return record and replace(record, metadata=_metadata(file, notes))


def _metadata(file: File, notes: Notes) -> dict[str, Any]:
    properties = {key: text for key, text in file.properties.items() if key != files.NOTES}
    return properties | notes.metadata


class _Importer:
    def __init__(
        self,
        file: File,
        example: Mapping[str, Any] | None,
        outputs: Sequence[str] | None,
        train_constants: bool,
    ) -> None:
        self.file, self.train_constants, graph = file, train_constants, file.graph
        self.is_our_export = files.NOTES in file.properties
        self.notes = _notes(file)
        self.has_chosen_outputs = outputs is not None
        whole = [name for name in graph.outputs if name not in self.notes.output_lengths]
        self.outputs = whole if outputs is None else _checked_outputs(file, outputs)
        file.require_supported(self.outputs)

        needed = graph.needed(self.outputs)[1]
        needed |= {source for name, source in self.notes.lengths.items() if name in needed}
        ports = [x for x in file.inputs if x.name not in self.notes.lengths]
        self.ports = [x for x in ports if x.name in needed or not self.has_chosen_outputs]
        self.example = None if example is None else _checked_example(file, self.ports, example)
        self.static = StaticSources(graph, self.outputs, self._may_be_weight)
        given = self.example or {}
        self.constants = self.static.fixable(
            lambda name: (
                name in graph.stored or (name in given and files.can_be_pinned(given[name]))
            )
        )
        self.pinned = {name: x for name, x in given.items() if name in self.constants}
        stored = graph.stored.values()
        doubles = any(t.data_type == t.DOUBLE and t.dims for t in stored)
        wide = doubles or any(x.dtype == "float64" for x in self.ports)
        self.dtype = "float64" if wide else "float32"
        self.uses = None if self.is_our_export or train_constants else Uses(graph, self.outputs)
        self.recurrent = any(n.operator.op_type in _RECURRENT for n in graph.all_nodes())

    def record(self) -> Record:
        """The model for the first choice of batch and time axes that the graph allows."""
        ports = [x for x in self.ports if x.name not in self.pinned]
        require(ports, "A model needs an input, and this graph has none.")
        errors = []
        for guess in guesses(ports, self.example, self.recurrent):
            try:
                try:
                    return self._imported(ports, guess)
                except MismatchError:
                    if guess.batch_size != 1:
                        raise
                    return self._imported(ports, replace(guess, per_sample=True))
            except TooLargeError:
                raise
            except ValueError as error:
                errors.append(error)
        if guess.is_literal and guess.is_exact:  # It assumed nothing, so the fault is the graph's.
            errors = errors[-1:]
        message = " With other batch and time axes: ".join(dict.fromkeys(map(str, errors)))
        if not self.example and self.static.inputs - self.constants:
            message += " Pass an example=, to fix the inputs that decide shapes or branches."
        raise ValueError(message) from errors[0]

    def _may_be_weight(self, shape: Shape, in_node: bool) -> bool:
        if in_node:
            return math.prod(shape) > 1 and (self.train_constants or not self.is_our_export)
        return len(shape) > 0 or self.is_our_export  # PyTorch stores 0.5 and the like as scalars.

    def _imported(self, ports: Sequence[Port], guess: Guess) -> Record:
        """With as many trained weights as the converters allow: some need a tensor's values."""
        *likelier, last = self.uses.choices if self.uses else [frozenset[str]()]
        for trained in likelier:
            try:
                return self._traced(ports, guess, trained)
            except (TooLargeError, MismatchError):
                raise
            except ValueError:
                continue
        return self._traced(ports, guess, last)

    def _traced(self, ports: Sequence[Port], guess: Guess, trained: Collection[str]) -> Record:
        named = len(ports) > 1 or self.notes.named_inputs
        size, notes = None if guess.per_sample else guess.batch_size, self.notes
        frozen = self.uses.names - set(trained) if self.uses else notes.frozen
        has_time = any(axes.time is not None for axes in guess.inputs)

        def is_weight(tensor: Initializer, in_node: bool) -> bool:
            if tensor.name in self.constants:
                return False
            if has_time and tensor.name in self.static.sliced and _is_mask(tensor.array):
                return False
            if in_node and self.uses:
                return tensor.name in trained
            return self._may_be_weight(tensor.array.shape, in_node)

        attempts = itertools.count()

        def run(*tensors: Tensor) -> tuple[Context, list[Entry]]:
            if next(attempts) > _MOST_TIES:
                raise TooLargeError(
                    f"Over {_MOST_TIES} of its inputs' lengths must be equal and have different "
                    "names. Give them one name."
                )
            graph = self.file.graph
            context = Context(
                convert, graph.opset, self.dtype, tensors, size, notes.shortest, frozen
            )
            given: Names = {name: Value.constant(x) for name, x in self.pinned.items()}
            for port, axes, x in zip(ports, guess.inputs, tensors, strict=True):
                value = Value(x.astype(port.dtype), axes.fixed, axes.batch, axes.time)
                if guess.per_sample and axes.batch is not None:
                    value = replace(value, batch=None).with_axis(axes.batch)
                given[port.name] = value
                for name in (n for n, source in notes.lengths.items() if source == port.name):
                    given[name] = Value(sequences.lengths(x).astype("int64"), (), 0)
            return context, Runner(context, is_weight).run(graph, given, self.outputs)

        traced = trace(run, self._types(ports, guess.inputs, named), self.dtype)
        context, entries = traced.returned
        values = {}
        for name, entry in zip(self.outputs, entries, strict=True):
            with inside(f"The output {name!r}"):
                values[name] = context.value(entry)
        if size:
            require_separate_samples(values, batch_first=not self.recurrent)
        results = {name: _output(y, guess, context) for name, y in values.items()}
        numbers = {name: number for number, name in enumerate(results)}
        nesting: Any = numbers if len(numbers) > 1 else 0
        if self.is_our_export and not self.has_chosen_outputs:
            nesting = as_tuples(notes.outputs)
        placed = zip(ports, guess.inputs, strict=True)
        interface = Interface(
            [Placement(x.name, axes.batch, axes.time) for x, axes in placed],
            [_placement(name, values[name], y) for name, y in results.items()],
        )
        metadata = _metadata(self.file, self.notes)
        if not self.is_our_export:
            metadata |= interface.as_metadata() | _file_axes(ports, guess.inputs, named)
        record = record_of(
            context,
            traced.inputs,
            tuple(x.name for x in ports) if named else None,
            [broadcast_rows(y.tensor) if guess.is_literal else y.tensor for y in results.values()],
            nesting,
            metadata,
        )
        if not notes.lengths:  # Our exports pad sequences, so their arrays can't be compared.
            reference = Reference(self.file, self.pinned, self.dtype, is_weight)
            require_same_results(record, interface, guess.batch_size, reference)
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


def _is_mask(array: Array) -> bool:
    """Whether it is a causal mask, as GPT-2 stores one in a buffer."""
    table = array.squeeze()
    return table.ndim == 2 and table[0, 0] != table[0, 1] and is_causal_mask(table)


def _output(y: Value, guess: Guess, context: Context) -> Value:
    """`y` as the model gives it: the rows first, and then the other axes in order."""
    if guess.per_sample:
        place = guess.inputs[0].batch or 0
        ones = [axis for axis in (place, 0, 1) if y.shape[axis : axis + 1] == (1,)]
        y = replace(y.squeezed(ones[0]).with_gap(ones[0]), batch=ones[0]) if ones else y
        y = y.with_tensor(broadcast_rows(y.tensor))
    if y.is_merged:  # (batch * time, ...) is given as sequences.
        y = reshaped(y, y.unmerged_shape)
        if y.batch == 0 and y.time is None:
            y = context.along_time(y, 1)
    return y.in_order()


def _placement(name: str, in_file: Value, given: Value) -> Placement:
    if not in_file.is_merged or in_file.batch is None:
        return Placement(name, given.batch, given.time)
    return Placement(name, given.batch, given.time, given.ndim - in_file.ndim, in_file.batch)


def _file_axes(ports: Sequence[Port], inputs: Sequence[Axes], named: bool) -> dict[str, Any]:
    """The metadata that lets a model refuse an array that may be in the file's order."""
    moved = {}
    for x, axes in zip(ports, inputs, strict=True):
        order = Placement(x.name, axes.batch, axes.time).order(len(axes.extents))
        if axes.batch is not None and order != sorted(order):
            extents = [n if isinstance(n, int) else 0 for n in axes.extents]
            moved[x.name if named else ""] = [order, extents]
    return {FILE_AXES: moved} if moved else {}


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
