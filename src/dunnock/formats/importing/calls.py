"""One ONNX node as its converter sees it, and what the nodes of a graph share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dunnock.formats.importing import folding
from dunnock.formats.importing.values import Value
from dunnock.formats.onnx.files import Arrays, onnx
from dunnock.graph.types import Array, Rows, Steps, Type, require
from dunnock.ops import leaves
from dunnock.ops.tensor import Tensor

# How many elements an import may make up, such as ranges and tables, beyond twice those it reads.
MAXIMUM_GENERATED = 2**24
REQUIRED: Any = object()


@dataclass(frozen=True, eq=False)
class Initializer:
    """A float initialiser. It becomes a weight when an op first computes with it."""

    name: str
    array: Array


@dataclass
class Parameter:
    value: Value
    array: Array
    trainable: bool
    updated: Tensor | None = None


@dataclass
class Context:
    arrays: Arrays
    opset: int
    dtype: str
    batch_size: int | None = None  # The file's, where it is fixed and we let it vary.
    shortest: int = 1  # The fewest steps that the graph is meant for.
    frozen: Sequence[str] = ()
    scalar_weights: bool = False  # PyTorch stores its constants, such as 0.5, as initialisers.
    looping: bool = False
    layouts: dict[Steps, None] = field(default_factory=dict)
    weights: dict[str, Parameter] = field(default_factory=dict)
    layers: dict[str, tuple[str, Tensor]] = field(default_factory=dict)
    allowance: int = MAXIMUM_GENERATED
    _values: dict[Initializer, Value] = field(default_factory=dict)

    def spend(self, elements: int) -> None:
        """Count an array against the import's budget, before making it at a declared size."""
        self.allowance -= max(elements, 0)
        require(self.allowance >= 0, f"It asks for {elements:,} values that the file doesn't hold.")

    def along_time(self, x: Value, axis: int) -> Value:
        """`x` as sequences. Making them from a fixed axis takes a table of its positions."""
        if x.axis(axis) != x.time:
            self.spend(2 * x.extent(axis))
        return x.along_time(axis)

    def is_merged(self, x: Value) -> bool:
        """Whether a reshape has made one axis of the batch and time. It passes for the batch."""
        steps = isinstance(x.tensor.rows, Steps)
        return steps and x.time is None and x.batch is not None and not self.looping

    def value(self, entry: Value | Initializer, order: Sequence[int] | None = None) -> Value:
        """`entry` to compute with. A weight is held in the `order` that its first user asks for."""
        if isinstance(entry, Value):
            return entry
        if entry not in self._values:
            held = self.new_weight(entry, order, trainable=entry.name not in self.frozen).value
            self._values[entry] = held.holding(held.tensor.astype(entry.array.dtype))
        return self._values[entry]

    def new_weight(
        self, stored: Initializer, order: Sequence[int] | None, trainable: bool
    ) -> Parameter:
        self.spend(stored.array.size)
        order = tuple(range(stored.array.ndim) if order is None else order)
        require(len(order) == stored.array.ndim, f"{stored.name!r} must have {len(order)} axes.")
        array = stored.array.transpose(order)
        value = Value(leaves.placeholder(Type(self.dtype, array.shape)), order)
        parameter = Parameter(value, array, trainable)
        self.weights[unused_name(stored.name, self.weights)] = parameter
        return parameter


def unused_name(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name = f"{name}_{len(taken)}"
    return name


class Call:
    """A node's operands and attributes. An attribute that no one asks for is refused."""

    def __init__(
        self,
        node: Any,
        operands: Sequence[Value | Initializer | None],
        context: Context,
        run: Callable[[Any, Sequence[Value]], list[Value]],
    ) -> None:
        self.node, self.operands, self.context = node, operands, context
        self.run = run  # Gives the outputs of a graph in an attribute, for some inputs.
        self.unread = {attribute.name for attribute in node.attribute}

    def get(self, name: str, default: Any = REQUIRED) -> Any:
        self.unread.discard(name)
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                if attribute.type == attribute.STRINGS:
                    return [item.decode() for item in value]
                return value.decode() if attribute.type == attribute.STRING else value
        require(default is not REQUIRED, f"The attribute {name} is missing.")
        return default

    def choice(self, name: str, *supported: Any) -> Any:
        """An attribute that must have one of these values. The first is its default."""
        value = self.get(name, supported[0])
        require(value in supported, f"The attribute {name}={value!r} is not supported.")
        return value

    def entry(self, index: int) -> Value | Initializer | None:
        return self.operands[index] if index < len(self.operands) else None

    def has(self, index: int) -> bool:
        return self.entry(index) is not None

    def value(self, index: int, order: Sequence[int] | None = None) -> Value:
        entry = self.entry(index)
        if entry is None:
            raise ValueError(f"Input {index} is missing.")
        return self.context.value(entry, order)

    @property
    def x(self) -> Value:
        return self.value(0)

    @property
    def values(self) -> list[Value]:
        return [self.value(index) for index in range(len(self.operands))]

    def constant(self, index: int) -> Array | None:
        """An operand's contents, if they are known."""
        entry = self.entry(index)
        if isinstance(entry, Value):
            return folding.constant_value(entry.in_order().tensor)
        return entry.array if entry else None

    def setting(self, index: int) -> Value:
        """An operand that isn't trained even if the file stores it, such as a bound."""
        entry = self.entry(index)
        if isinstance(entry, Initializer):
            self.context.spend(entry.array.size)
            return Value.constant(entry.array)
        return self.value(index)

    def extents(self, index: int, attribute: str = "", default: Any = REQUIRED) -> Any:
        """A list that was an attribute in older opsets. It may hold the batch and time extents."""
        if not self.has(index):
            given = self.get(attribute, default)
            return [given] if np.isscalar(given) else given
        value = self.setting(index).in_order()
        try:
            require(len(value.fixed) == value.ndim, "It has an entry for each sample.")
            require(value.tensor.type.row_size <= 2**12, "It is too long.")
            return folding.extents(value.tensor, self.context.layouts, self.context.shortest)
        except ValueError as error:
            raise ValueError(f"Input {self.node.input[index]!r} is a setting. {error}") from None

    def numbers(self, index: int, attribute: str = "", default: Any = REQUIRED) -> Any:
        entries = self.extents(index, attribute, default)
        varying = any(isinstance(entry, Rows) for entry in entries or ())
        require(not varying, f"Input {index} can't vary with the batch or time extent.")
        return entries


Converter = Callable[[Call], Value | Initializer | Sequence[Value]]
