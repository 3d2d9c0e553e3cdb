"""A model in evaluation mode as an ONNX file, with a dynamic batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from dunnock.formats.onnx.exports.builder import Builder, read_by, time_name
from dunnock.formats.onnx.exports.graphs import emit_all
from dunnock.formats.onnx.files import MAXIMUM_FILE_BYTES, NOTES, onnx
from dunnock.formats.onnx.notes import Notes
from dunnock.graph.node import Graph, Node, ancestors
from dunnock.graph.rewrite import rewrite
from dunnock.graph.types import Array, Samples, Steps, Type, require
from dunnock.network.blueprint import Record
from dunnock.ops import control
from dunnock.ops.scan import without_unused_captures
from dunnock.system.files import PathLike, write_atomically

OPSET, IR_VERSION = 18, 8
_LENGTHS = Type("int64", (Samples(),))


def write(path: PathLike, record: Record) -> None:
    size = sum(value.nbytes for value in record.values.values())
    require(size < MAXIMUM_FILE_BYTES, "The weights are over ONNX's limit of 2 GiB for a file.")
    write_atomically(path, _model(record).SerializeToString())


def _model(record: Record) -> Any:
    blueprint, b = record.blueprint, Builder()
    whole = Graph(blueprint.graph.inputs, blueprint.output_nodes)
    graph = control.bind(whole, training=False, key=control.Key()())
    graph = rewrite(graph, without_unused_captures)
    notes = Notes(
        named_inputs=blueprint.inputs is not None,
        outputs=blueprint.outputs,
        shortest=max(_shortest(node) for node in ancestors(graph.outputs)),
        metadata=dict(record.metadata),
    )
    # These take their names first, so that only a clash among them changes one.
    input_names = [b.fresh(name or "input") for name in blueprint.inputs or [""]]
    prefix = "output." if isinstance(blueprint.outputs, tuple) else ""
    output_names = [b.fresh(prefix + (name or "output")) for name in blueprint.output_names]
    weights = {b.fresh(w.name): record.values[w.name] for w in blueprint.weights}
    notes.frozen = [n for n, w in zip(weights, blueprint.weights, strict=True) if not w.trainable]
    b.names = dict(zip(graph.inputs, [*input_names, *weights], strict=True))
    b.stored |= weights

    inputs = _inputs(b, dict(zip(input_names, graph.inputs, strict=False)), notes)
    emit_all(b, graph.outputs)
    outputs = _outputs(b, dict(zip(output_names, graph.outputs, strict=True)), notes)
    nodes, stored = _initialisers(b.needed(output.name for output in outputs), b.stored)
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "model", inputs, outputs, stored),
        producer_name="dunnock",
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    onnx.helper.set_model_props(model, {NOTES: notes.text()})
    return model


def _shortest(node: Node) -> int:
    """The fewest steps in an input that leave this node one. ONNX Runtime needs at least one."""
    needed = 1
    if isinstance(node.rows, Steps) and isinstance(node.rows.source, str):
        for factor, offset, stride in reversed(node.rows.resizes):
            needed = max(-((offset - needed * stride) // factor), 1)
    return needed


def _inputs(b: Builder, inputs: Mapping[str, Node], notes: Notes) -> list[Any]:
    declared = [b.declared(name, node.type) for name, node in inputs.items()]
    b.extents[Samples()] = b.op("Shape", next(iter(inputs)), end=1)
    for name, node in inputs.items():
        if not isinstance(layout := node.rows, Steps):
            continue
        missing = b.op("Max", b.op("Sub", notes.shortest, b.op("Shape", name, start=1, end=2)), 0)
        b.names[node] = b.op("Pad", name, b.op("Concat", [0], missing, axis=0), "", [1])
        if not layout.resizes and layout not in b.extents:
            b.extents[layout] = b.op("Shape", b.names[node], start=1, end=2)
            lengths = b.fresh(f"{name}_lengths" if notes.named_inputs else "lengths")
            b.known_lengths[layout], notes.lengths[lengths] = lengths, name
            declared.append(b.declared(lengths, _LENGTHS))
    return declared


def _outputs(b: Builder, outputs: Mapping[str, Node], notes: Notes) -> list[Any]:
    declared = [b.declared(name, node.type) for name, node in outputs.items()]
    for name, node in outputs.items():
        y, layout = b.masked(b.names[node], node.type), node.rows
        if isinstance(layout, Steps) and time_name(layout):  # As wide as the input was given.
            source = notes.lengths[b.lengths(layout)]
            y = b.op("Slice", y, [0], b.op("Shape", source, start=1, end=2), [1])
        elif isinstance(layout, Steps):
            notes.output_lengths.append(lengths := b.fresh(f"{name}_lengths"))
            b.named(b.lengths(layout), lengths)
            declared.append(b.declared(lengths, _LENGTHS))
        b.named(y, name)
    return declared


def _initialisers(nodes: list[Any], weights: Mapping[str, Array]) -> tuple[list[Any], list[Any]]:
    """The nodes and the weights that they use. A kernel is stored as its Conv takes it."""
    uses = Counter(name for node in nodes for name in read_by(node))
    arrays = {name: array for name, array in weights.items() if uses[name]}
    convolutions = {node.input[1]: node for node in nodes if node.op_type == "Conv"}
    kept = []
    for node in nodes:
        source = node.input[0] if node.op_type == "Transpose" else None
        if (
            source in arrays
            and node.output[0] in convolutions
            and uses[source] == 1 == uses[node.output[0]]
        ):
            arrays[source] = arrays[source].transpose(node.attribute[0].ints)
            convolutions[node.output[0]].input[1] = source
        else:
            kept.append(node)
    return kept, [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
