"""Finding NumPy's masked values, which `np.asarray` would replace by the numbers under them."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.graph.types import MAXIMUM_RANK

_PLAIN = frozenset((float, int, bool))


def holds_masked(value: Any, depth: int = MAXIMUM_RANK) -> bool:
    """Whether an array has a masked element, or nested lists have such an array."""
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return type(value) is not np.ndarray and bool(np.ma.is_masked(value))
        return np.ma.is_masked(value) or holds_masked(list(value.flat), depth)
    if not depth or not isinstance(value, list | tuple) or _PLAIN.issuperset(map(type, value)):
        return False
    return any(holds_masked(item, depth - 1) for item in value)
