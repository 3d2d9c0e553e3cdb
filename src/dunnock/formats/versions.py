"""Which version of the file format a graph needs.

A file has the lowest version that has all its ops, so that as many releases as possible open it.
A released version never gains an op, an elementwise function, an element type or a field.
"""

from __future__ import annotations

from typing import Any

LATEST = 2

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


def version_needed(encoded: Any) -> int:
    """The version of a graph, or of a part of one, as `vocabulary.encode` gives it."""
    if isinstance(encoded, dict):
        if any(encoded[key] not in known for key, known in _FIRST.items() if key in encoded):
            return LATEST
        encoded = list(encoded.values())
    return max(map(version_needed, encoded), default=1) if isinstance(encoded, list) else 1
