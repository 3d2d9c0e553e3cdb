"""The traced value that networks, losses and update rules compute with."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from dunnock.graph.node import Node
from dunnock.graph.types import FLOATS, Array, Rows, Shape, Type

Operand = Any  # A tensor, a number, an array, or a row count such as `x.shape[0]`.
Axes = int | Sequence[int] | None

JIT_HINT = (
    "A number that is an argument of a dn.jit function is a tensor too: to fix it, capture it in "
    "a closure or with functools.partial."
)


class Tensor:
    """A value in a traced function. It has a shape and a type, and its contents come later."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def type(self) -> Type:
        return self.node.type

    @property
    def shape(self) -> Shape:
        """The extents. In a model the first is symbolic: `samples` or `steps(...)`."""
        return self.node.shape

    @property
    def dtype(self) -> str:
        """The name of the element type, such as "float32"."""
        return self.node.dtype

    @property
    def ndim(self) -> int:
        """The number of axes, the rows included."""
        return len(self.shape)

    @property
    def rows(self) -> Rows | None:
        return self.node.rows

    @property
    def size(self) -> Operand:
        """The number of elements: a tensor if it varies with the batch."""
        if self.rows:
            return leaves.as_tensor(self.rows) * self.type.row_size
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def T(self) -> Tensor:
        """The tensor with its axes in reverse order."""
        return shapes.transpose(self)

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes exchanged."""
        return shapes.swapaxes(self, -1, -2)

    @property
    def at(self) -> assignment.At:
        """`x.at[index].set(values)`, `.add` and `.max` give a copy with those elements changed.

        Where an index repeats, every value is added or compared, and the last is set.
        """
        return assignment.At(self)

    def astype(self, dtype: Any) -> Tensor:
        """The values in another element type. `float` means the float type in use."""
        result = elementwise.cast(self, dtype)
        return elementwise.Cast("int64")(result) if widening.is_widened(result) else result

    def reshape(self, *shape: Any) -> Tensor:
        """As `dn.reshape`. The extents may be separate arguments."""
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        """As `dn.transpose`. The axes may be separate arguments."""
        whole = len(axes) == 1 and not isinstance(axes[0], int)
        return shapes.transpose(self, axes[0] if whole else axes or None)

    def squeeze(self, axis: Axes = None) -> Tensor:
        """As `dn.squeeze`."""
        return shapes.squeeze(self, axis)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `dn.sum`."""
        return reductions.sum(self, axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `dn.mean`."""
        return reductions.mean(self, axis, keepdims=keepdims)

    def var(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        """As `dn.var`."""
        return reductions.var(self, axis, ddof=ddof, keepdims=keepdims)

    def std(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        """As `dn.std`."""
        return reductions.std(self, axis, ddof=ddof, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `dn.max`."""
        return reductions.max(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """As `dn.min`."""
        return reductions.min(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """As `dn.argmax`."""
        return reductions.argmax(self, axis, keepdims=keepdims)

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.subscript(self, key)

    def __setitem__(self, key: Any, values: Operand) -> NoReturn:
        raise TypeError("A tensor can't be changed in place. Write x = x.at[index].set(values).")

    def __neg__(self) -> Tensor:
        return arithmetic.negative(self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return arithmetic.abs(self)

    def __invert__(self) -> Tensor:
        return bitwise.bitwise_invert(self)

    def __add__(self, other: Operand) -> Tensor:
        return arithmetic.add(self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return arithmetic.add(other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return arithmetic.subtract(self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return arithmetic.subtract(other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return arithmetic.multiply(self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return arithmetic.multiply(other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return arithmetic.divide(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return arithmetic.divide(other, self)

    def __floordiv__(self, other: Operand) -> Tensor:
        return arithmetic.floor_divide(self, other)

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return arithmetic.floor_divide(other, self)

    def __mod__(self, other: Operand) -> Tensor:
        return arithmetic.remainder(self, other)

    def __rmod__(self, other: Operand) -> Tensor:
        return arithmetic.remainder(other, self)

    def __pow__(self, other: Operand) -> Tensor:
        return arithmetic.power(self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return arithmetic.power(other, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return products.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return products.matmul(other, self)

    def __and__(self, other: Operand) -> Tensor:
        return bitwise.bitwise_and(self, other)

    def __or__(self, other: Operand) -> Tensor:
        return bitwise.bitwise_or(self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return bitwise.bitwise_xor(self, other)

    def __lshift__(self, other: Operand) -> Tensor:
        return bitwise.bitwise_left_shift(self, other)

    def __rlshift__(self, other: Operand) -> Tensor:
        return bitwise.bitwise_left_shift(other, self)

    def __rshift__(self, other: Operand) -> Tensor:
        return bitwise.bitwise_right_shift(self, other)

    def __rrshift__(self, other: Operand) -> Tensor:
        return bitwise.bitwise_right_shift(other, self)

    def __lt__(self, other: Operand) -> Tensor:
        return arithmetic.less(self, other)

    def __le__(self, other: Operand) -> Tensor:
        return arithmetic.less_equal(self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return arithmetic.greater(self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return arithmetic.greater_equal(self, other)

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return arithmetic.equal(self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return arithmetic.not_equal(self, other)

    __hash__ = object.__hash__
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__

    def __len__(self) -> int:
        if self.rows or not self.shape:
            raise TypeError(
                f"A tensor of shape {self.shape} has no fixed length. x.shape[0] stands for the "
                "number of rows in shapes and in arithmetic."
            )
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A tensor has no value while it is traced, so `if`, `and` and `or` can't test it. "
            f"Use dn.where(condition, a, b), `&` and `|`. {JIT_HINT}"
        )

    def __index__(self) -> NoReturn:
        raise TypeError(
            "A tensor has no value while it is traced, so it can't be an axis, a size, a slice's "
            f"bound or a count. {JIT_HINT}"
        )

    def __float__(self) -> float:
        return float(leaves.known_value(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(leaves.known_value(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """Make `array * tensor` and `np.exp(tensor)` record our op of the same name."""
        if method != "__call__" or options:
            raise TypeError(f"np.{ufunc.__name__} can't be traced in place. Write a = a + b.")
        return _namesake(ufunc)(*operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return _namesake(function)(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"Tensor({self.type})"


_FAMILIES = [
    f"dunnock.ops.{family}"
    for family in (
        *("arithmetic", "reductions", "shapes", "products", "indexing", "leaves", "elementary"),
        *("bitwise", "ordering", "aggregates", "arranging", "linalg"),
    )
]


def _namesake(function: Any) -> Any:
    name = function.__name__
    in_linalg = getattr(np.linalg, name, None) is function
    for each in (f"linalg_{name}", name) if in_linalg else (name,):
        for family in map(importlib.import_module, _FAMILIES):
            if hasattr(family, each):
                return getattr(family, each)
    raise TypeError(f"np.{name} can't be traced: dunnock has no function of that name.")


from dunnock.ops import (  # noqa: E402
    arithmetic,
    assignment,
    bitwise,
    elementwise,
    indexing,
    leaves,
    products,
    reductions,
    shapes,
    widening,
)
