"""An ONNX graph as a model, which needs to know where the samples and the steps are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dunnock.formats.errors import reading
from dunnock.formats.importing.calls import Context
from dunnock.formats.importing.values import Value
from dunnock.formats.onnx import files
from dunnock.formats.onnx.imports import graphs
from dunnock.formats.onnx.notes import Notes
from dunnock.formats.rows import with_rows
from dunnock.graph.node import Graph
from dunnock.graph.types import FLOATS, Samples, Steps, Type, require
from dunnock.network.blueprint import Blueprint, LayerOutput, Record, Weight, as_tuples
from dunnock.ops import sequences
from dunnock.ops.primitive import View
from dunnock.ops.tensor import Tensor
from dunnock.ops.tracing import trace
from dunnock.system.files import PathLike

OLDEST_OPSET = 7
_RECURRENT = {"RNN", "GRU", "LSTM", "Scan"}


@dataclass(frozen=True)
class _Input:
    name: str
    dtype: str
    extents: tuple[int | str, ...]  # A dynamic extent is its name, which may be empty.

    @property
    def dynamic(self) -> list[int]:
        return [axis for axis, extent in enumerate(self.extents) if isinstance(extent, str)]


def read(path: PathLike) -> Record:
    with reading(path, "an ONNX model", damage=(RecursionError,)):
        return _Importer(files.parse(Path(path)), Path(path).parent).record()


class _Importer:
    def __init__(self, model: Any, folder: Path) -> None:
        self.graph, self.folder = model.graph, folder
        graphs.require_supported(self.graph)
        versions = [o.version for o in model.opset_import if o.domain in graphs.STANDARD_DOMAINS]
        self.opset, newest = max(versions, default=0), files.onnx.defs.onnx_opset_version()
        require(versions, "It names no opset, so it may be truncated.")
        require(
            OLDEST_OPSET <= self.opset <= newest,
            f"Opset {self.opset} is not supported, only {OLDEST_OPSET} to {newest}.",
        )
        self.properties = {str(entry.key): str(entry.value) for entry in model.metadata_props}
        self.ours = files.NOTES in self.properties
        self.notes = Notes.parse(self.properties[files.NOTES]) if self.ours else Notes()

        supplied = {tensor.name for tensor in self.graph.initializer} | set(self.notes.lengths)
        self.inputs = [_declared(x) for x in self.graph.input if x.name not in supplied]
        require(self.inputs, "A model needs an input, and this graph has none.")
        doubles = [t.data_type == t.DOUBLE and t.dims for t in self.graph.initializer]
        wide = any(doubles) or any(x.dtype == "float64" for x in self.inputs)
        self.dtype = "float64" if wide else "float32"
        self.recurrent = any(n.op_type in _RECURRENT for n in graphs.all_nodes(self.graph))

    def record(self) -> Record:
        """The model for the first choice of batch axes that the graph allows."""
        errors = []
        for axes in self._batch_axes():
            try:
                return self._traced(axes)
            except ValueError as error:
                errors.append(error)
        # With fixed shapes the last choice is the literal one, so its error is the graph's own.
        raise errors[0 if any(x.dynamic for x in self.inputs) else -1]

    def _batch_axes(self) -> Iterator[list[int | None]]:
        """The batch is first, or second for a recurrent op, or else each input is one sample."""
        guide = max(self.inputs, key=lambda x: len(x.dynamic))
        for place in range(min(len(guide.extents), 1 + self.recurrent)):
            axis = guide.dynamic[place] if len(guide.dynamic) > 1 else place
            axes = [self._matching(x, guide.extents[axis], axis) for x in self.inputs]
            if guide.dynamic or None not in axes:
                yield axes
        yield [None] * len(self.inputs)

    def _matching(self, x: _Input, extent: int | str, axis: int) -> int | None:
        # A recurrent op's states have the batch second, wherever its sequences have it.
        others = x.dynamic if isinstance(extent, str) else range(2 * self.recurrent)
        found = [a for a in (axis, *others) if x.extents[a : a + 1] == (extent,)]
        if isinstance(extent, str):  # Each input may have its own name for the batch.
            found += [axis] * (axis in x.dynamic) + x.dynamic
        return found[0] if found else None

    def _traced(self, batch_axes: Sequence[int | None]) -> Record:
        pairs = list(zip(self.inputs, batch_axes, strict=True))
        times = [_time_axis(x, batch) for x, batch in pairs]
        sizes = [x.extents[batch] for x, batch in pairs if batch is not None]
        batch_size = next((size for size in sizes if isinstance(size, int)), None)
        named = len(self.inputs) > 1 or self.notes.named_inputs
        fixed, types, layouts = [], [], dict[Any, Steps]()
        for (x, batch), time in zip(pairs, times, strict=True):
            rows: Samples | Steps = Samples()
            if time is not None:
                own = Steps(f"input {x.name}" if named else "input")
                rows = layouts.setdefault(x.extents[time] or x, own)
            fixed.append(tuple(a for a in range(len(x.extents)) if a not in (batch, time)))
            shape = (rows, *(x.extents[axis] for axis in fixed[-1]))
            types.append(Type(self.dtype if x.dtype in FLOATS else x.dtype, shape))
            require(
                0 < types[-1].row_size <= graphs.MAXIMUM_TENSOR,
                f"The input {x.name!r} of shape {x.extents} is empty or too large.",
            )

        def run(*tensors: Tensor) -> tuple[list[Value], Context]:
            context = Context(files.Arrays(self.folder), self.opset, self.dtype, batch_size)
            context.shortest, context.frozen = self.notes.shortest, self.notes.frozen
            context.scalar_weights = self.ours
            context.layouts = {x.rows: None for x in tensors if isinstance(x.rows, Steps)}
            given: dict[str, Any] = {
                x.name: Value(tensor.astype(x.dtype), axes, batch, time)
                for x, tensor, axes, batch, time in zip(
                    self.inputs, tensors, fixed, batch_axes, times, strict=True
                )
            }
            for name, source in self.notes.lengths.items():
                require(source in given, f"The input {source!r} is missing.")
                given[name] = Value(sequences.lengths(given[source].tensor).astype("int64"), (), 0)
            return graphs.run(self.graph, given, context), context

        traced = trace(run, types, self.dtype)
        values, context = traced.returned
        outputs = {}
        for declared, value in zip(self.graph.output, values, strict=True):
            _require_declared(declared, value)
            require(not (batch_size and context.is_merged(value)), "An output has no batch axis.")
            if batch_size is not None and not self.recurrent:
                require(value.batch == 0, f"The output {declared.name!r} has no batch axis first.")
            if declared.name not in self.notes.output_lengths:
                tensor = value.in_order().tensor
                outputs[str(declared.name)] = tensor if sizes else with_rows(tensor)
        return self._assembled(traced.inputs, named, outputs, context)

    def _assembled(
        self, inputs: Sequence[Tensor], named: bool, outputs: Mapping[str, Tensor], context: Context
    ) -> Record:
        weights, layers = context.weights, context.layers
        graph = Graph(
            tuple(x.node for x in (*inputs, *(w.value.tensor for w in weights.values()))),
            tuple(y.node for y in (*outputs.values(), *(y for _, y in layers.values()))),
            tuple(
                (w.value.tensor.node, w.updated.node)
                for w in weights.values()
                if w.updated is not None
            ),
        )
        for node in graph.nodes:  # Such as the padding inside a pool, whose result is small.
            small = isinstance(node.op, View) or node.type.row_size <= graphs.MAXIMUM_TENSOR
            require(small, f"It needs a tensor of shape {node.shape}, which is too large.")
        numbers = {name: number for number, name in enumerate(outputs)}
        blueprint = Blueprint(
            graph,
            self.dtype,
            tuple(x.name for x in self.inputs) if named else None,
            as_tuples(self.notes.outputs) if self.ours else numbers if len(numbers) > 1 else 0,
            tuple(Weight(name, weight.trainable) for name, weight in weights.items()),
            tuple(LayerOutput(name, kind) for name, (kind, _) in layers.items()),
        )
        values = {name: weight.array for name, weight in weights.items()}
        others = {key: text for key, text in self.properties.items() if key != files.NOTES}
        return Record(blueprint, values, metadata=others | self.notes.metadata)


def _extents(declared: Any) -> tuple[int | str, ...]:
    return tuple(
        n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else str(n.dim_param)
        for n in declared.type.tensor_type.shape.dim
    )


def _declared(declared: Any) -> _Input:
    tensor = declared.type.tensor_type
    require(tensor.HasField("shape"), f"The input {declared.name!r} isn't a tensor with a shape.")
    return _Input(str(declared.name), files.dtype_of(tensor.elem_type), _extents(declared))


def _time_axis(x: _Input, batch: int | None) -> int | None:
    others = [axis for axis in x.dynamic if axis != batch]
    require(
        len(others) <= 1,
        f"The input {x.name!r} has shape {x.extents}, but only a batch and a time axis may be "
        "dynamic. Export it with the other sizes fixed.",
    )
    return others[0] if others else None


def _require_declared(declared: Any, value: Value) -> None:
    extents = _extents(declared)
    pairs = zip(extents, value.shape, strict=False)
    require(
        not extents
        or (len(extents) == value.ndim and all(a == b for a, b in pairs if type(a) is type(b))),
        f"The output {declared.name!r} is declared as {extents}, but comes out as {value.shape}.",
    )
