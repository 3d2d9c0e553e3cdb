"""ONNX's element types, by their numbers in its schema."""

from __future__ import annotations

import numpy as np

from dunnock.graph.types import require
from dunnock.ops import arithmetic
from dunnock.ops.elementwise import NARROW_FLOATS
from dunnock.ops.tensor import Tensor

_NAMES = (
    *("undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
    *("float16", "double", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4"),
    *("float4e2m1", "float8e8m0", "uint2", "int2"),
)
# The type that we compute each in. Those that our tensors lack are widened.
_COMPUTED_IN = {
    **{name: name for name in ("bool", "uint8", "int32", "int64")},
    **dict.fromkeys(("float", "float16", "bfloat16"), "float32"),
    "double": "float64",
    "int8": "int32",
    **dict.fromkeys(("int16", "uint16", "uint32"), "int64"),
}


def name_of(code: int) -> str:
    return _NAMES[code] if 0 <= code < len(_NAMES) else str(code)


def code_of(dtype: str) -> int:
    return _NAMES.index({"float32": "float", "float64": "double"}.get(dtype, dtype))


def is_narrow(code: int) -> bool:
    """Whether we compute in a wider type than this one."""
    return name_of(code) in _COMPUTED_IN and code != code_of(dtype_of(code))


def cast_to(x: Tensor, code: int) -> Tensor:
    """`x` with the values that it has in an element type: a narrow one rounds it, or wraps it."""
    name, held = name_of(code), dtype_of(code)
    if name in NARROW_FLOATS:
        return arithmetic.apply(f"round_to_{name}", x).astype(held)
    if not is_narrow(code):
        return x.astype(held)
    limits, x = np.iinfo(name), x.astype(held)
    return ((x - limits.min) % (limits.max - limits.min + 1) + limits.min).astype(held)


def dtype_of(code: int) -> str:
    name = name_of(code)
    require(name in _COMPUTED_IN, f"The element type {name.upper()} is not supported.")
    return _COMPUTED_IN[name]
