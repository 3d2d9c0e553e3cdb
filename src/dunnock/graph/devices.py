"""Arrays on the host, which are NumPy's, or on a GPU, which are CuPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.graph.types import Array

Namespace = Any  # The module `numpy` or `cupy`. By custom, a variable that holds one is `xp`.


def on_host(array: Any) -> bool:
    return isinstance(array, np.ndarray | np.generic)


def to_host(array: Any) -> Array:
    """The array itself if it is NumPy's, and otherwise a copy."""
    return array if on_host(array) else array.get()


def assign(target: Any, value: Any) -> None:
    """`target[...] = value`, for arrays of one shape, wherever each of them is."""
    if on_host(target):
        target[...] = to_host(value)
    elif on_host(value):
        target.set(np.asarray(value, target.dtype, order="C"))
    else:
        target[...] = value
