"""Which version of the file format a graph needs.

A file has the lowest version that has all its ops, so that as many releases as possible open it.
A released version never gains an op, an elementwise function, an element type or a field.
"""

from __future__ import annotations

from typing import Any

from dunnock.graph.node import Graph
from dunnock.graph.rewrite import nested_nodes
from dunnock.graph.types import FLOATS
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.indexing import MaximumByIds
from dunnock.ops.matrices import MatrixOp

LATEST = 3

_FIRST_RECORDS = (
    "graph bytes input constant count iota lengths times elementwise where cast reshape "
    "transpose broadcast slice flip concatenate sum max contract take scatter_add windows fold "
    "spread sum_steps max_steps take_steps scatter_steps step_windows fold_steps scan result "
    "check by_mode key type samples steps"
)
_FIRST_FUNCTIONS = (
    "copy stop_gradient add subtract multiply divide floor_divide maximum minimum negative abs "
    "floor rint sqrt exp expm1 log log1p sin cos tanh erf sigmoid softplus relu equal less "
    "less_equal and or not mix"
)
# The values that version 1 allows under these keys of an encoded record.
_FIRST = {
    "is": frozenset(_FIRST_RECORDS.split()),
    "function": frozenset(_FIRST_FUNCTIONS.split()),
    "dtype": frozenset(("bool", "uint8", "int32", "int64", "float32", "float64")),
}


_THIRD_FUNCTIONS = "erfc", "fmod", "round_to_float16", "round_to_bfloat16"
_THIRD_OPS = "iterate", "custom_gradient"
# These ops took only floats before version 3.
_FORMERLY_FLOAT_OPS = "scatter_add", "scatter_steps", "sum_steps", "max_steps"


def version_needed(graph: Graph, encoded: Any) -> int:
    """`encoded` is what `serialize.encode` gives for the graph."""
    return 3 if _needs_third(graph) else 1 if _fits_first(encoded) else 2


def _needs_third(graph: Graph) -> bool:
    return any(
        (isinstance(node.op, Elementwise) and node.op.function in _THIRD_FUNCTIONS)
        or node.op.name in _THIRD_OPS
        or isinstance(node.op, MatrixOp | MaximumByIds)
        or (node.op.name in _FORMERLY_FLOAT_OPS and node.dtype not in FLOATS)
        for node in nested_nodes(graph.nodes)
    )


def _fits_first(encoded: Any) -> bool:
    if isinstance(encoded, dict):
        if any(encoded[key] not in known for key, known in _FIRST.items() if key in encoded):
            return False
        encoded = list(encoded.values())
    return all(map(_fits_first, encoded)) if isinstance(encoded, list) else True
