"""The array API's questions about element types. Each takes a type or a tensor of it."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock.graph.types import DTYPES
from dunnock.ops import arithmetic, leaves
from dunnock.ops.tensor import Operand, Tensor


def _named(value: Any) -> str:
    return leaves.dtype_name(value.dtype if isinstance(value, Tensor | np.ndarray) else value)


def astype(x: Operand, dtype: Any, *, copy: bool = True) -> Tensor:
    """`x` in another element type. A tensor never changes, so a copy is the same as none."""
    return leaves.asarray(x, dtype)


def can_cast(source: Any, target: Any) -> bool:
    """As `np.can_cast`."""
    return bool(np.can_cast(_named(source), _named(target)))


def finfo(dtype: Any) -> Any:
    """As `np.finfo`."""
    return np.finfo(_named(dtype))


def iinfo(dtype: Any) -> Any:
    """As `np.iinfo`."""
    return np.iinfo(_named(dtype))


def isdtype(dtype: Any, kind: Any) -> bool:
    """As `np.isdtype`. A kind may also be a type's name."""
    kinds = kind if isinstance(kind, tuple) else (kind,)
    return np.isdtype(
        np.dtype(_named(dtype)), tuple(np.dtype(k) if k in DTYPES else k for k in kinds)
    )


def result_type(*operands: Any) -> str:
    """The element type in which tensors, types and plain numbers are combined."""
    typed = (x if isinstance(x, int | float) else leaves.zeros((), _named(x)) for x in operands)
    return arithmetic.promote(*typed)[0].dtype
