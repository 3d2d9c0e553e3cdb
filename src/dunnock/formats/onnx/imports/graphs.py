"""An ONNX graph as tensor code."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from typing import Any

from dunnock.formats.importing.calls import Call, Context, Initializer, unused_name
from dunnock.formats.importing.folding import constant_value
from dunnock.formats.importing.values import Value
from dunnock.formats.onnx.files import onnx
from dunnock.formats.operators.table import CONVERTERS
from dunnock.graph.types import LayoutError, Steps, require
from dunnock.ops.leaves import Constant, constant

STANDARD_DOMAINS = ("", "ai.onnx")
MAXIMUM_NODES = 20_000
MAXIMUM_TENSOR = 2**28  # Elements in one sample or step of a value.
_FOLDED_SIZE = 256

Names = MutableMapping[str, Value | Initializer]


def all_nodes(graph: Any) -> list[Any]:
    """The graph's nodes, and those of the graphs inside them."""
    inner = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return [*graph.node, *(node for body in inner for node in all_nodes(body))]


def require_supported(graph: Any) -> None:
    nodes = all_nodes(graph)
    require(len(nodes) <= MAXIMUM_NODES, f"It has more than {MAXIMUM_NODES:,} nodes.")
    ops = {n.op_type if n.domain in STANDARD_DOMAINS else f"{n.domain}.{n.op_type}" for n in nodes}
    unknown = sorted(map(str, ops - set(CONVERTERS)))
    require(not unknown, f"These ops are not supported: {', '.join(unknown)}.")


def run(graph: Any, given: Names, context: Context) -> list[Value]:
    """The outputs of `graph`. `given` has its inputs, and the names of any graph around it."""
    own = _initialisers(graph, context)
    names = ChainMap(dict(own), given)
    needed = {name for node in all_nodes(graph) for name in node.input}
    needed |= {output.name for output in graph.output}
    unused = [name for name in own if isinstance(own[name], Initializer) and name not in needed]
    require(not unused, f"No node uses these weights: {unused}.")

    for node in graph.node:
        try:
            _convert(node, names, needed, context)
        except LayoutError:
            raise  # The tracer ties the two inputs together, and tries again.
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            label = node.name or "".join(map(str, node.output[:1]))
            raise ValueError(f"{node.op_type} node {label!r}: {error}") from error
    return [context.value(_named(names, output.name)) for output in graph.output]


def _initialisers(graph: Any, context: Context) -> Names:
    require(not graph.sparse_initializer, "Sparse initialisers are not supported.")
    names: Names = {}
    for tensor in graph.initializer:
        require(tensor.name not in names, f"The tensor {tensor.name!r} is stored twice.")
        array = context.arrays.read(tensor)
        context.allowance += 2 * array.size
        weight = array.dtype.kind == "f" and array.size and (array.ndim or context.scalar_weights)
        names[tensor.name] = (
            Initializer(str(tensor.name), array) if weight else Value.constant(array)
        )
    return names


def _named(names: Names, name: str) -> Value | Initializer:
    require(name in names, f"{name!r} is missing, or is part of a cycle: nothing earlier gives it.")
    return names[name]


def _convert(node: Any, names: Names, needed: set[str], context: Context) -> None:
    def run_inner(graph: Any, inputs: Sequence[Value]) -> list[Value]:
        require(len(graph.input) == len(inputs), f"Its graph must have {len(inputs)} inputs.")
        layers = dict(context.layers)
        own: Names = {x.name: value for x, value in zip(graph.input, inputs, strict=True)}
        outputs = run(graph, ChainMap(own, names), context)
        context.layers = layers  # What is inside a loop has no value outside it.
        return outputs

    _require_schema(node, context.opset)
    operands = [_named(names, name) if name else None for name in node.input]
    call = Call(node, operands, context, run_inner)
    returned = CONVERTERS[node.op_type](call)
    require(not call.unread, f"These attributes are not supported: {sorted(call.unread)}.")
    results = [returned] if isinstance(returned, Value | Initializer) else returned
    for name in node.output[len(results) :]:
        require(not name or name not in needed, f"Its output {name!r} is not supported.")

    constants = all(_is_small_constant(operand) for operand in operands if operand)
    for name, result in zip(node.output, results, strict=False):
        require(not name or name not in names, f"{name!r} is defined twice.")
        names[name] = _admitted(result, constants, context) if isinstance(result, Value) else result
    weights = [operand.name for operand in operands if isinstance(operand, Initializer)]
    if weights and isinstance(results[0], Value) and results[0].tensor.rows:
        name = weights[0].rpartition(".")[0] or str(node.name or node.output[0])
        context.layers[unused_name(name, context.layers)] = node.op_type, results[0].tensor


def _is_small_constant(entry: Value | Initializer) -> bool:
    op = entry.tensor.node.op if isinstance(entry, Value) else None
    return isinstance(op, Constant) and op.type.row_size <= _FOLDED_SIZE


def _admitted(value: Value, from_constants: bool, context: Context) -> Value:
    size = value.tensor.type.row_size
    require(size <= MAXIMUM_TENSOR, f"A result of shape {value.shape} is too large.")
    if isinstance(value.tensor.rows, Steps) and isinstance(value.tensor.rows.source, str):
        context.layouts[value.tensor.rows] = None
    array = constant_value(value.tensor) if from_constants and size <= _FOLDED_SIZE else None
    return value if array is None else value.holding(constant(array, value.dtype))


def _require_schema(node: Any, opset: int) -> None:
    require(onnx.defs.has(node.op_type, opset), f"Opset {opset} has no such op.")
    schema = onnx.defs.get_schema(node.op_type, opset)
    require(
        schema.min_input <= len(node.input) <= schema.max_input
        and schema.min_output <= len(node.output) <= schema.max_output,
        f"It can't have {len(node.input)} inputs and {len(node.output)} outputs.",
    )
    declared = schema.attributes
    for attribute in node.attribute:
        require(
            attribute.name in declared and attribute.type == int(declared[attribute.name].type),
            f"The attribute {attribute.name} is unknown in opset {opset}, or of the wrong type.",
        )
