"""Graphs as JSON, in a closed vocabulary of ops.

An op is saved as its name and its fields, so renaming either changes the file format. Reading
checks each field against its annotation, and each node against its shape rule. An op that is added
to `OPS` belongs to the latest version of the format, and needs a model in `tests/golden/`.
"""

from __future__ import annotations

import base64
import dataclasses
import functools
import types
import typing
from typing import Any

import numpy as np

from dunnock.formats.archive import MALFORMED
from dunnock.graph.node import Graph, Node, Op, Placeholder
from dunnock.graph.pairs import Pairs
from dunnock.graph.types import BatchSize, Samples, Steps, Type
from dunnock.ops import (
    attention,
    control,
    elementwise,
    indexing,
    leaves,
    matrices,
    products,
    quantization,
    reductions,
    scan,
    sequences,
    shapes,
    windows,
)
from dunnock.ops.custom_gradient import CustomGradient
from dunnock.ops.loop import Iterate
from dunnock.ops.sparse import SparseTake

OPS: tuple[type[Op], ...] = (
    *(Placeholder, leaves.Constant, leaves.Count, leaves.Iota, leaves.Lengths, leaves.Times),
    *(elementwise.Elementwise, elementwise.Where, elementwise.Cast),
    *(shapes.Reshape, shapes.Transpose, shapes.Broadcast, shapes.Slice, shapes.Flip),
    *(shapes.Concatenate, reductions.Sum, reductions.Max, products.Contract),
    SparseTake,
    *(indexing.Take, indexing.ScatterAdd, windows.Windows, windows.Fold),
    *(sequences.Spread, sequences.SumSteps, sequences.MaxSteps, sequences.TakeSteps),
    *(sequences.ScatterSteps, sequences.StepWindows, sequences.FoldSteps),
    *(scan.Scan, scan.Result, control.Check, control.ByMode, control.Key),
    *(attention.PairDots, attention.WeightedSums, attention.SpreadPairs, attention.SumPairs),
    *(attention.PeakScores, attention.KeyTimes),
    *(indexing.ScatterMax, sequences.ScatterMaxSteps),
    *(matrices.Cholesky, matrices.Solve, matrices.SolveTriangular, matrices.Determinant),
    *(matrices.Cofactors, matrices.Spectrum, matrices.EigenPart, matrices.QR),
    *(quantization.Quantize, quantization.Dequantize),
    *(Iterate, CustomGradient),
)
_RECORDS: dict[str, Any] = {op.name: op for op in OPS}
_RECORDS |= {
    "type": Type,
    "samples": Samples,
    "steps": Steps,
    "pairs": Pairs,
    "batch_size": BatchSize,
}
_NAMES = {record: name for name, record in _RECORDS.items()}
_MARK = {"is": "elementwise", "function": "copy"}  # As every version of the format spells it.


def encode(value: Any) -> Any:
    """A graph, or any part of one, as what `json` can write."""
    match value:
        case Graph():
            numbers = {node: number for number, node in enumerate(value.nodes)}
            return {
                "is": "graph",
                "nodes": [[encode(n.op), *map(numbers.get, n.inputs)] for n in value.nodes],
                "inputs": [numbers[node] for node in value.inputs],
                "outputs": [numbers[node] for node in value.outputs],
                "updates": [[numbers[leaf], numbers[new]] for leaf, new in value.updates],
            }
        case leaves.Variable(storage):  # Another model's live weight is saved as it is now.
            with storage.lock:
                return encode(
                    leaves.constant(np.asarray(storage.array), storage.array.dtype).node.op
                )
        case elementwise.Widen(dtype):
            return encode(elementwise.Cast(dtype))
        case elementwise.Mark():
            return _MARK
        case products.RoundedContract():  # A precision is a setting of one process.
            return encode(products.Contract(**vars(value)))
        case Op() | Type() | Samples() | Steps() | Pairs() | BatchSize():
            fields = {name: encode(item) for name, item in vars(value).items()}
            return {"is": _NAMES[type(value)], **fields}
        case bytes():
            return {"is": "bytes", "base64": base64.b64encode(value).decode()}
        case tuple():
            return [encode(item) for item in value]
    return value


def decode(value: Any, expected: Any) -> Any:
    """The inverse of `encode`. Whatever isn't an `expected` raises `ValueError`."""
    try:
        result = _decode(value)
    except MALFORMED as error:
        raise ValueError(f"The graph is malformed ({type(error).__name__}: {error}).") from None
    if not _conforms(result, expected):
        raise ValueError(f"Expected a {expected}, found {str(value)[:80]}.")
    return result


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if value == _MARK:
        return elementwise.Mark()
    kind = value["is"]
    if kind == "bytes":
        return leaves.Data(base64.b64decode(value["base64"], validate=True))
    if kind == "graph":
        return _decode_graph(value)
    if kind not in _RECORDS:
        raise ValueError(f"The graph uses {kind!r}, which this version of dunnock doesn't know.")
    hints = _field_types(_RECORDS[kind])
    fields = {name: decode(item, hints[name]) for name, item in value.items() if name != "is"}
    return _RECORDS[kind](**fields)


def _decode_graph(value: dict[str, Any]) -> Graph:
    nodes: dict[int, Node] = {}  # A node can name only earlier ones, so there is no cycle.
    for op, *operands in value["nodes"]:
        node = Node(decode(op, Op), *(nodes[number] for number in operands))
        several = isinstance(node.op, Placeholder | leaves.Constant) and node.type.parts
        if several or (any(x.type.parts for x in node.inputs) != isinstance(node.op, scan.Result)):
            raise ValueError(f"Node {len(nodes)} confuses one tensor with several.")
        nodes[len(nodes)] = node
    return Graph(
        tuple(nodes[number] for number in value["inputs"]),
        tuple(nodes[number] for number in value["outputs"]),
        tuple((nodes[leaf], nodes[new]) for leaf, new in value["updates"]),
    )


@functools.cache
def _field_types(record: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(record)
    return {field.name: hints[field.name] for field in dataclasses.fields(record)}


def _conforms(value: Any, expected: Any) -> bool:
    origin, arguments = typing.get_origin(expected), typing.get_args(expected)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, option) for option in arguments)
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        items = arguments[:1] * len(value) if arguments[-1] is Ellipsis else arguments
        return len(items) == len(value) and all(map(_conforms, value, items))
    return expected is Any or (
        type(value) is int if expected is int else isinstance(value, expected)
    )
