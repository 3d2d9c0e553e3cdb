"""A model in evaluation mode as an ONNX file, with a dynamic batch."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

from dunnock.formats.onnx.exports.builder import OnnxBuilder, read_by, time_name
from dunnock.formats.onnx.exports.graphs import emit_all
from dunnock.formats.onnx.files import MAXIMUM_FILE_BYTES, NOTES, onnx
from dunnock.formats.onnx.metadata import Interface, Notes, Placement, describe_original
from dunnock.formats.table_models import without_columns
from dunnock.graph.node import Graph, Node, ancestors
from dunnock.graph.rewrite import rewrite
from dunnock.graph.types import Array, Samples, Steps, Type, require
from dunnock.network.blueprint import Record, mixes_samples
from dunnock.ops import control
from dunnock.ops.scan import without_unused_captures
from dunnock.system.files import PathLike, write_atomically

OPSET, IR_VERSION = 18, 8
_LENGTHS = Type("int64", (Samples(),))


def write(path: PathLike, record: Record) -> None:
    size = sum(value.nbytes for value in record.values.values())
    require(size < MAXIMUM_FILE_BYTES, "The weights are over ONNX's limit of 2 GiB for a file.")
    write_atomically(path, _model(_in_evaluation(record)).SerializeToString())


def _in_evaluation(record: Record) -> Record:
    """The record without its training mode, and without the weights and layers only that needs."""
    blueprint = record.blueprint
    graph = Graph(blueprint.graph.inputs, blueprint.graph.outputs)
    graph = control.bind(graph, training=False, key=control.Key()())
    inputs, outputs = len(blueprint.input_nodes), len(blueprint.output_nodes)
    needed = set(ancestors(graph.outputs[:outputs]))
    weights = {
        w: n for w, n in zip(blueprint.weights, graph.inputs[inputs:], strict=True) if n in needed
    }
    layers = {
        y: n for y, n in zip(blueprint.layers, graph.outputs[outputs:], strict=True) if n in needed
    }
    kept = Graph(
        (*graph.inputs[:inputs], *weights.values()), (*graph.outputs[:outputs], *layers.values())
    )
    return dataclasses.replace(
        record,
        blueprint=dataclasses.replace(
            blueprint, graph=kept, weights=(*weights,), layers=(*layers,)
        ),
        values={weight.name: record.values[weight.name] for weight in weights},
    )


def _model(record: Record) -> Any:
    blueprint, b = record.blueprint, OnnxBuilder()
    graph = rewrite(Graph(blueprint.graph.inputs, blueprint.output_nodes), without_unused_captures)
    interface = Interface.of(record.metadata, len(blueprint.input_nodes), len(graph.outputs))
    notes = Notes(
        named_inputs=blueprint.inputs is not None,
        outputs=blueprint.outputs,
        shortest=max(_shortest(node) for node in ancestors(graph.outputs)),
        metadata=without_columns(record.metadata),
    )
    # Inputs and outputs are named first, so that no inner value takes one of their names.
    prefix = "output." if isinstance(blueprint.outputs, tuple) else ""
    names = [name or "input" for name in blueprint.input_names]
    names += [prefix + (name or "output") for name in blueprint.output_names]
    ports = [*interface.inputs, *interface.outputs] if interface else []
    ports = [port._replace(name=b.fresh(port.name)) for port in ports]
    names, count = [b.fresh(name) for name in names], len(blueprint.input_nodes)
    input_names, output_names = names[:count], names[count:]
    weights = {b.fresh(w.name): record.values[w.name] for w in blueprint.weights}
    notes.frozen = [n for n, w in zip(weights, blueprint.weights, strict=True) if not w.trainable]
    b.names = dict(zip(graph.inputs, [*input_names, *weights], strict=True))
    b.stored |= weights

    given = dict(zip(input_names, graph.inputs, strict=False))
    inputs = [_from_file(b, port, *each) for port, each in zip(ports, given.items(), strict=False)]
    own = _inputs(b, given, notes, whole=bool(ports))
    emit_all(b, graph.outputs)
    results = dict(zip(output_names, graph.outputs, strict=True))
    outputs = _outputs(b, results, notes)
    if ports:
        outputs = [
            _to_file(b, *each) for each in zip(ports[count:], results, graph.outputs, strict=True)
        ]
        notes.lengths, notes.output_lengths = {}, []
    nodes, stored, orders = _initialisers(b.needed(y.name for y in outputs), b.stored)
    proto = onnx.helper.make_graph(nodes, "model", inputs or own, outputs, stored)
    moved = any((port.batch, port.time) != (0, None) for port in ports)
    if moved or not _imports_plainly(graph):
        held = zip(blueprint.weight_nodes, weights, strict=True)
        places = {name: (n, orders.get(n, [*range(weights[n].ndim)])) for name, n in held}
        notes.original = describe_original(record, proto, places)
    model = onnx.helper.make_model(
        proto,
        producer_name="dunnock",
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    onnx.helper.set_model_props(model, {NOTES: notes.text()})
    return model


def _imports_plainly(graph: Graph) -> bool:
    """Whether an import recovers it unaided: it has no sequences, and doesn't mix samples."""
    rows = (node.rows for node in graph.nodes)
    return all(each in (None, Samples()) for each in rows) and not mixes_samples(graph)


def _as_in_file(b: OnnxBuilder, port: Placement, node: Node) -> tuple[Any, list[int]]:
    """An input or output as an imported file declared it, and the order of its axes there."""
    declared = b.declared(port.name, node.type)
    axes = declared.type.tensor_type.shape.dim
    extents = [copy.copy(n) for n in axes[port.batch is None and bool(node.rows) :]]
    order = port.order(len(extents))
    del axes[:]
    axes.extend(extents[order.index(axis)] for axis in range(len(order)))
    if port.merged:
        del axes[port.first_merged : port.first_merged + port.merged]
        axes[port.first_merged].Clear()
    return declared, order


def _from_file(b: OnnxBuilder, port: Placement, name: str, node: Node) -> Any:
    declared, order = _as_in_file(b, port, node)
    x = b.transpose(port.name, order)
    b.named(b.unsqueeze(x, [0]) if port.batch is None else x, name)
    return declared


def _to_file(b: OnnxBuilder, port: Placement, name: str, node: Node) -> Any:
    declared, order = _as_in_file(b, port, node)
    y = b.op("Squeeze", name, [0]) if port.batch is None and node.rows else name
    y = b.transpose(y, [order.index(axis) for axis in range(len(order))])
    if port.merged:
        rest = b.op("Shape", y, start=port.first_merged + port.merged + 1)
        y = b.op("Reshape", y, b.op("Concat", [0] * port.first_merged + [-1], rest, axis=0))
    b.named(y, port.name)
    return declared


def _shortest(node: Node) -> int:
    """The shortest input that gives this node a step, since ONNX Runtime needs at least one."""
    if isinstance(node.rows, Steps) and isinstance(node.rows.source, str):
        return node.rows.shortest_source()
    return 1


def _inputs(b: OnnxBuilder, inputs: Mapping[str, Node], notes: Notes, *, whole: bool) -> list[Any]:
    """With `whole`, every sequence fills its row, and the lengths are no input."""
    declared = [b.declared(name, node.type) for name, node in inputs.items()]
    b.extents[Samples()] = b.op("Shape", next(iter(inputs)), end=1)
    for name, node in inputs.items():
        if not isinstance(layout := node.rows, Steps):
            continue
        missing = b.op("Max", b.op("Sub", notes.shortest, b.op("Shape", name, start=1, end=2)), 0)
        b.names[node] = b.pad_time(name, node, [0], missing)
        if not layout.resizes and layout not in b.extents:
            b.extents[layout] = b.op("Shape", b.names[node], start=1, end=2)
            lengths = b.fresh(f"{name}_lengths" if notes.named_inputs else "lengths")
            b.known_lengths[layout], notes.lengths[lengths] = lengths, name
            declared.append(b.declared(lengths, _LENGTHS))
            if whole:
                width = b.op("Shape", name, start=1, end=2)
                b.named(b.op("Expand", width, b.extents[Samples()]), lengths)
    return declared


def _outputs(b: OnnxBuilder, outputs: Mapping[str, Node], notes: Notes) -> list[Any]:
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


def _initialisers(
    nodes: list[Any], weights: Mapping[str, Array]
) -> tuple[list[Any], list[Any], dict[str, list[int]]]:
    """The nodes, their weights, and the order of each kernel, which is stored as Conv takes it."""
    uses = Counter(name for node in nodes for name in read_by(node))
    arrays = {name: array for name, array in weights.items() if uses[name]}
    convolutions = {node.input[1]: node for node in nodes if node.op_type == "Conv"}
    kept, orders = [], {}
    for node in nodes:
        source = node.input[0] if node.op_type == "Transpose" else None
        if (
            source in arrays
            and node.output[0] in convolutions
            and uses[source] == 1 == uses[node.output[0]]
        ):
            orders[source] = [*node.attribute[0].ints]
            arrays[source] = arrays[source].transpose(orders[source])
            convolutions[node.output[0]].input[1] = source
        else:
            kept.append(node)
    stored = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    return kept, stored, orders
