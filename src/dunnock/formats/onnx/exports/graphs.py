"""Our graphs as ONNX nodes, with a Scan for each scan."""

from __future__ import annotations

from collections.abc import Iterable

from dunnock.formats.onnx.exports import attention, composites, primitives, quantization
from dunnock.formats.onnx.exports.builder import OnnxBuilder
from dunnock.formats.onnx.files import onnx
from dunnock.graph.node import Node, ancestors
from dunnock.graph.pairs import Pairs
from dunnock.ops.control import Key
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.scan import Result, Scan


def emit_all(b: OnnxBuilder, roots: Iterable[Node]) -> None:
    """Give each node a name in `b.names`, where the graph's inputs must have theirs."""
    for node in ancestors(roots):
        if node in b.names:
            continue
        if isinstance(node.op, Key) or node.op == Elementwise("mix"):
            raise ValueError(
                "The model draws random numbers (dn.random) in evaluation mode, which ONNX can't "
                "reproduce. Make them an input, or draw them only in training with dn.by_mode."
            )
        if isinstance(node.op, Scan):
            b.names[node] = _scan(b, node, node.op)
        elif isinstance(node.op, Result):
            b.names[node] = b.names[node.inputs[0]][node.op.index]
        else:
            families = attention, composites, quantization, primitives
            names = (family.emit(b, node) for family in families)
            b.names[node] = next(filter(None, names), None)
            assert b.names[node], f"{node.op.name} has no ONNX form."


def _scan(b: OnnxBuilder, node: Node, op: Scan) -> list[str]:
    """The states before each step, and then those after it."""
    body, states = OnnxBuilder(b), op.body.inputs[: op.carries]
    captured = list(zip(op.body.inputs, node.inputs, strict=True))[op.carries :]
    if any(isinstance(outer.rows, Pairs) for _, outer in captured):
        raise ValueError("The derivative of a cell that attends has no ONNX form.")
    keys = op.keys
    scanned = [(x, outer) for x, outer in captured if x.rows == op.layout and x not in keys]
    body.names = {inner: b.names[outer] for inner, outer in captured}
    body.names |= {state: b.fresh("state") for state in states}
    body.names |= {inner: b.fresh("step") for inner, _ in scanned}
    inputs = [body.declared(body.names[x], x.type) for x in (*states, *dict(scanned))]
    live = b.fresh("live")
    inputs.append(onnx.helper.make_tensor_value_info(live, onnx.TensorProto.BOOL, ["batch"]))

    sequences = [b.names[outer] for _, outer in scanned] + [b.mask(op.layout)]
    if any(x.rows for x in keys):
        body.time = b.fresh("time")
        inputs.append(onnx.helper.make_tensor_value_info(body.time, onnx.TensorProto.INT64, [1]))
        sequences.append(b.unsqueeze(b.arange(op.layout), [0]))

    emit_all(body, op.body.outputs)
    before = [body.names[state] for state in states]
    after = [body.names[state] for state in op.body.outputs]
    if op.reverse:  # The padding comes first, and must leave the initial state alone.
        after = [
            body.where(body.unsqueeze(live, range(1, len(state.shape))), new, old, state.dtype)
            for state, new, old in zip(states, after, before, strict=True)
        ]
    names = [body.op("Identity", name) for name in (*after, *before, *after)]
    outputs = [body.declared(name, x.type) for name, x in zip(names, 3 * states, strict=True)]

    results = [b.fresh("scan") for _ in names]
    b.nodes.append(
        onnx.helper.make_node(
            "Scan",
            [b.names[initial] for initial in node.inputs[: op.carries]] + sequences,
            results,
            body=onnx.helper.make_graph(body.needed(names), b.fresh("cell"), inputs, outputs),
            num_scan_inputs=len(sequences),
            scan_input_axes=[1] * len(sequences),
            scan_input_directions=[int(op.reverse)] * len(sequences),
            scan_output_axes=[1] * 2 * op.carries,
            scan_output_directions=[int(op.reverse)] * 2 * op.carries,
        )
    )
    return results[op.carries :]
