"""Tensors with no operands: constants, stored variables, and facts about the batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.evaluate import evaluate
from dunnock.graph.node import Graph, Node, Placeholder, ancestors
from dunnock.graph.types import (
    DTYPES,
    ITEM_BYTES,
    MAXIMUM_RANK,
    Array,
    BatchSize,
    Extent,
    Rows,
    Samples,
    Shape,
    Steps,
    Type,
    require,
)
from dunnock.ops import elementwise, scope, shapes, widening
from dunnock.ops.primitive import Primitive
from dunnock.ops.tensor import JIT_HINT, Operand, Tensor

_PLAIN = {float, int, bool}


class Data(bytes):
    """A constant's bytes, which print as their size."""

    def __repr__(self) -> str:
        return f"0x{self.hex()}" if len(self) <= 8 else f"<{len(self)} bytes>"


@dataclass(frozen=True)
class Constant(Primitive):
    name = "constant"
    type: Type
    data: bytes

    def infer(self) -> Type:
        size = self.type.row_size * ITEM_BYTES[self.type.dtype]
        require(not self.type.rows and len(self.data) == size, f"The data isn't a {self.type}.")
        require(self.type.dtype != "bool" or max(self.data, default=0) < 2, "A boolean is 0 or 1.")
        return self.type

    def evaluate(self, batch: Batch) -> Array:
        return self.array

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, self.type.dtype).reshape(self.type.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Storage:
    """An array that compiled code reads and updates in place, and the lock that guards it.

    If it has a `version`, every writer adds one to that, and work on the array can be kept.
    """

    array: Array
    lock: Any
    version: Storage | None = None

    def __repr__(self) -> str:
        return "..."


@dataclass(frozen=True)
class Variable(Primitive):
    """The value that a storage holds when the code runs."""

    name = "variable"
    storage: Storage

    def infer(self) -> Type:
        return Type(self.storage.array.dtype.name, self.storage.array.shape)

    def evaluate(self, batch: Batch) -> Array:
        return np.asarray(self.storage.array)


class Measure(Primitive):
    """Integers that follow from the batch's sizes alone."""


@dataclass(frozen=True)
class Count(Measure):
    name = "count"
    rows: Rows | Extent

    def infer(self) -> Type:
        require(
            not isinstance(self.rows, int) or 0 <= self.rows < 2**63, "A count is out of range."
        )
        return Type("int64", ())

    def evaluate(self, batch: Batch) -> int:
        return batch.whole.size(self.rows)


@dataclass(frozen=True)
class Iota(Measure):
    name = "iota"
    rows: Rows | Extent

    def infer(self) -> Type:
        return Type("int32", (self.rows,))

    def evaluate(self, batch: Batch) -> Array:
        return np.arange(batch.size(self.rows)) + batch.first_row(self.rows)


@dataclass(frozen=True)
class Lengths(Measure):
    name = "lengths"
    layout: Steps

    def infer(self) -> Type:
        return Type("int32", (self.layout.samples,))

    def evaluate(self, batch: Batch) -> Array:
        return batch.lengths(self.layout)


@dataclass(frozen=True)
class Times(Measure):
    name = "times"
    layout: Steps

    def infer(self) -> Type:
        return Type("int32", (self.layout,))

    def evaluate(self, batch: Batch) -> Array:
        return batch.times(self.layout)


def placeholder(type: Type) -> Tensor:
    return Tensor(Node(Placeholder(type)))


def dtype_name(dtype: Any) -> str:
    """The name of an element type. `None` and `float` mean the float type in use."""
    if dtype is None or dtype is float:
        return scope.current().float_type
    return dtype if type(dtype) is str and dtype in DTYPES else np.dtype(dtype).name


def constant(value: Any, dtype: Any) -> Tensor:
    array = np.asarray(value, name := dtype_name(dtype))
    return Constant(Type(name, array.shape), Data(array.tobytes()))()


def holds_masked(value: Any, depth: int = MAXIMUM_RANK) -> bool:
    """Whether it has a masked element, which `np.asarray` would silently unmask."""
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return type(value) is not np.ndarray and bool(np.ma.is_masked(value))
        return np.ma.is_masked(value) or holds_masked(list(value.flat), depth)
    if not depth or not isinstance(value, list | tuple) or {*map(type, value)} <= _PLAIN:
        return False
    return any(holds_masked(item, depth - 1) for item in value)


def as_tensor(value: Operand, like: str | None = None) -> Tensor:
    """`value` as a tensor. Plain numbers and arrays take the type `like` if they fit its kind."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Rows | BatchSize):
        return Count(value)()  # type: ignore[arg-type]  # See `Extent`.
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        return shapes.stack(value)
    require(not holds_masked(value), "Some values are masked. Choose them, with .filled(value).")
    if type(value) is int and like in ("float32", "float64"):
        value = float(value)  # It may be past any integer type.
    array = np.asarray(value)
    kind = array.dtype.kind
    if kind not in "biuf":
        raise TypeError(f"Expected a tensor or numbers, got {type(value).__name__}.")
    if like in ("float32", "float64") and kind != "b":
        return constant(array, like)
    if kind in "bf":
        return constant(array, "bool" if kind == "b" else None)
    fits = array.size == 0 or (array.min() >= -(2**31) and array.max() < 2**31)
    if not fits:
        require(array.max() < 2**63, f"The integer {array.max()} doesn't fit int64.")
        return constant(array, "int64")
    if type(value) is int or np.can_cast(array.dtype, "int32"):
        return constant(array, "int32")
    return elementwise.widened(constant(array, "int32"))


def asarray(value: Operand, dtype: Any = None) -> Tensor:
    """A tensor holding `value`, which is fixed when it is traced."""
    if dtype is None:
        return as_tensor(np.asarray(value) if type(value) is int else value)
    return as_tensor(value, dtype_name(dtype)).astype(dtype)


def known_value(tensor: Tensor) -> Array:
    """The contents of a tensor that is made of constants alone."""
    leaves = [node for node in ancestors([tensor.node]) if not node.inputs or node.rows]
    if not all(isinstance(leaf.op, Constant) for leaf in leaves):
        raise TypeError(
            "A tensor has no value while it is traced, so NumPy and `float` can't read it. "
            f"Compute with dunnock's functions, and return what you want to see. {JIT_HINT}"
        )
    return evaluate(Graph((), (tensor.node,)), Batch(0), ())[0]


def full(shape: Shape | int | Rows, value: Operand, dtype: Any = None) -> Tensor:
    """A tensor of one value. The shape may begin with another tensor's `shape[0]`."""
    return shapes.broadcast_to(asarray(value, dtype), shapes.as_shape(shape))


def zeros(shape: Shape | int | Rows, dtype: Any = None) -> Tensor:
    """As `np.zeros`, in the float type in use by default."""
    return full(shape, 0.0, dtype)


def ones(shape: Shape | int | Rows, dtype: Any = None) -> Tensor:
    """As `np.ones`, in the float type in use by default."""
    return full(shape, 1.0, dtype)


def full_like(x: Operand, value: Operand, dtype: Any = None) -> Tensor:
    """As `np.full_like`."""
    x = as_tensor(x)
    return filled(x.shape, value, x) if dtype is None else full(x.shape, value, dtype)


def filled(shape: Shape, value: Operand, like: Tensor) -> Tensor:
    """A tensor of one value, in the type of `like`."""
    if type(value) is int and widening.is_widened(like):
        return full(shape, value)
    return full(shape, value, like.dtype)


def zeros_like(x: Operand, dtype: Any = None) -> Tensor:
    """As `np.zeros_like`."""
    return full_like(x, 0, dtype)


def ones_like(x: Operand, dtype: Any = None) -> Tensor:
    """As `np.ones_like`."""
    return full_like(x, 1, dtype)


def arange(*bounds: Any, dtype: Any = None) -> Tensor:
    """As `np.arange`; `arange(x.shape[0])` numbers the rows of a batch."""
    numbers = iota(*bounds, dtype=dtype)
    return elementwise.widened(numbers) if dtype is None else numbers


def iota(*bounds: Any, dtype: Any = None) -> Tensor:
    """As `arange`, but whole numbers are int32 where they fit, which is the quicker."""
    if len(bounds) == 1 and isinstance(bounds[0], Samples | Steps | BatchSize):
        return asarray(Iota(bounds[0])(), dtype)  # type: ignore[arg-type]  # See `Extent`.
    return elementwise.unwidened(asarray(np.arange(*bounds), dtype))


def eye(size: Any, dtype: Any = None, *, k: int = 0) -> Tensor:
    """Ones on the diagonal that is `k` above the main one. `eye(rows, columns)` works too."""
    columns, dtype = (dtype, None) if isinstance(dtype, int | np.integer) else (size, dtype)
    if isinstance(size, int | np.integer) and isinstance(columns, int | np.integer):
        return constant(np.eye(int(size), int(columns), k), dtype)
    return (iota(size)[:, None] + k == iota(columns)[None]).astype(dtype)


def lowest(dtype: str) -> Any:
    """The value that no maximum of this type is below."""
    return -np.inf if dtype.startswith("float") else np.iinfo(dtype).min
