"""One call of an op of ATen, PyTorch's tensor library, as its converter sees it.

A converter takes the `AtenOp`, named `t`, and then the op's own arguments. It is written in ONNX's
operators, which `t` applies: `t("Add", a, b)`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.formats.importing.calls import Context, Initializer, Pairwise
from dunnock.formats.importing.element_types import code_of
from dunnock.formats.importing.values import Value
from dunnock.formats.pytorch.state import torch
from dunnock.graph.types import DTYPES, require

Converter = Callable[..., Any]
_WIDENED = {
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    **dict.fromkeys(("int8", "int16"), "int32"),
}


def dtype_of(torch_dtype: Any) -> str:
    name = str(torch_dtype).removeprefix("torch.")
    name = _WIDENED.get(name, name)
    require(name in DTYPES, f"The element type {name} is not supported.")
    return name


@dataclass(frozen=True)
class AtenOp:
    context: Context
    result: Any  # What PyTorch says it gives: tensors with shapes and types, and no values.
    in_place: bool = False
    operands: Sequence[Any] = ()  # Its positional arguments, described as `result` is.

    def __call__(self, op_type: str, *operands: Any, **attributes: Any) -> Any:
        return self.context.apply(op_type, *operands, **attributes)

    @property
    def dtype(self) -> str:
        """The element type of the result, or of the first."""
        listed = isinstance(self.result, tuple | list)
        return dtype_of((self.result[0] if listed else self.result).dtype.to_real())

    @property
    def promoted_type(self) -> Any:
        """PyTorch's own element type in which its two operands meet, such as `torch.float16`."""
        numbers = {torch.SymInt: 0, torch.SymFloat: 0.0}
        return torch.result_type(*(numbers.get(type(x), x) for x in self.operands))

    def value(self, x: Any, dtype: str | None = None) -> Any:
        """A tensor or a number to compute with, in `dtype` if that is given."""
        if isinstance(x, Initializer):
            x = self.context.value(x)
        if not isinstance(x, Value | Pairwise):
            return Value.constant(np.asarray(x).astype(dtype) if dtype else x)
        return x if dtype in (None, x.dtype) else self("Cast", x, to=code_of(str(dtype)))

    def narrowed(self, x: Any, dtype: Any) -> Any:
        """`x` cast to one of PyTorch's types: a type that we widen still rounds or wraps it."""
        name = str(dtype).removeprefix("torch.")
        x = self("Cast", x, to=code_of(name)) if name in _WIDENED and isinstance(x, Value) else x
        return self.value(x, dtype_of(dtype))

    def like_result(self, *operands: Any) -> list[Any]:
        """The operands in the result's element type, which follows PyTorch's type promotion."""
        return [self.value(x, self.dtype) for x in operands]


@dataclass(frozen=True, eq=False, repr=False)
class PairEmbedding:
    """A relative position bias, (..., time, time, heads), as in T5.

    `Pairwise` needs both time axes last, so this is usable only once a `permute` moves the heads.
    """

    heads_first: Pairwise

    @property
    def ndim(self) -> int:
        return self.heads_first.ndim


def each_axis(value: Any, count: int) -> list[Any]:
    """An argument that may be one number for all the axes."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * count if len(values) == 1 else values
