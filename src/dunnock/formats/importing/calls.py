"""One operator as its converter sees it, and what the operators of a graph share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from dunnock.formats.importing import folding
from dunnock.formats.importing.extents import varies
from dunnock.formats.importing.values import Value, common_factors, vector
from dunnock.graph.node import Node
from dunnock.graph.types import Array, Shape, Steps, Type, require
from dunnock.ops import leaves
from dunnock.ops.tensor import Tensor

# A limit on the elements that an import allocates for ranges and tables, beyond twice those that
# the file stores. Without it, a tiny file could exhaust memory.
MAXIMUM_GENERATED = 2**24
# A limit on the nodes that one trace converts, where a loop or a function repeats its own.
MAXIMUM_CONVERSIONS = 100_000
REQUIRED: Any = object()
ONLY_ATTENTION = (
    "It would pair the time axis with itself, which only attention's scores and masks can do, in "
    "elementwise arithmetic. Give the length a fixed size."
)
_RESHAPING = {"Reshape", "Flatten", "If", "Loop", "Scan"}


class TooLargeError(ValueError):
    """A graph that would take too long to import, whichever way its axes are read."""


def require_few(conversions: int) -> None:
    if conversions > MAXIMUM_CONVERSIONS:
        raise TooLargeError(f"Unrolled, it has too many nodes: over {MAXIMUM_CONVERSIONS:,}.")


@dataclass(eq=False)
class Initializer:
    """A float initialiser. It becomes a weight when an op first computes with it."""

    name: str
    array: Array


@dataclass
class ImportedWeight:
    value: Value
    array: Array
    trainable: bool
    stored: Initializer
    updated: Tensor | None = None


@dataclass(frozen=True)
class TensorList:
    """What ONNX calls a sequence. Its length is known at import."""

    items: tuple[Value, ...]


@dataclass(frozen=True)
class Dots:
    """`q @ k.T`, for operands (..., time, size)."""

    q: Value
    k: Value


@dataclass(frozen=True, eq=False)
class Pairwise:
    """Attention scores or a mask, of shape (..., time, time), kept as a formula and never built.

    `formula` gives one element from scalar placeholders. Each stands for an element of one of the
    `terms`: dot products, or a value that varies with at most one of the query and the key.
    """

    shape: Shape
    formula: Tensor
    terms: Mapping[Node, Value | Dots]
    is_softmax: bool = False  # Whether a softmax over the keys has been applied.
    dropout: float = 0.0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        return self.formula.dtype


Entry = Value | Initializer | TensorList | Pairwise


class Subgraph(Protocol):
    """The body of an If, a Loop or a Scan."""

    @property
    def outputs(self) -> Sequence[str]: ...

    def condition_only(self) -> Subgraph:
        """A Loop's body without what its condition doesn't need. Other states pass unchanged."""

    def __call__(self, inputs: Sequence[Entry]) -> list[Entry]: ...


@dataclass(frozen=True)
class Operator:
    op_type: str
    input: Sequence[str]  # Names, for messages and weights.
    output: Sequence[str]


@dataclass
class Context:
    """The state of one trace of a graph."""

    convert: Converter
    opset: int
    dtype: str
    inputs: Sequence[Tensor] = ()
    batch_size: int | None = None  # The one that the file fixes, if we let it vary.
    shortest: int = 1  # The fewest steps that the graph is meant for.
    frozen: Collection[str] = ()
    # Gives the tensor of a weight that is stored elsewhere, with its axes in some order.
    hold: Callable[[Initializer, tuple[int, ...]], Tensor] | None = None
    allowance: float = MAXIMUM_GENERATED
    always_drops: bool = False  # Whether dropout is on in evaluation too.

    def __post_init__(self) -> None:
        self.speculates = True  # Whether an untaken branch or loop pass may run and be discarded.
        self.looping, self.conversions = False, 0
        self.layouts = {x.rows: None for x in self.inputs if isinstance(x.rows, Steps)}
        self.weights: dict[str, ImportedWeight] = {}
        self.layers: dict[str, tuple[str, Tensor]] = {}
        self.formulas = folding.Formulas(dict)
        self._values: dict[Initializer, Value] = {}

    def spend(self, elements: int) -> None:
        """Count an array against the import's budget, before making it at a declared size."""
        self.allowance -= max(elements, 0)
        require(self.allowance >= 0, f"It asks for {elements:,} values that the file doesn't hold.")

    def count(self, conversions: int = 1) -> None:
        self.conversions += conversions
        require_few(self.conversions)

    def along_time(self, x: Value, axis: int) -> Value:
        """`x` as sequences. Making them from a fixed axis takes a table of its positions."""
        if x.axis(axis) != x.time:
            self.spend(2 * x.extent(axis))
        return x.along_time(axis)

    def apply(self, op_type: str, *operands: Any, outputs: int = 0, **attributes: Any) -> Any:
        """An operator's first result, or a list of `outputs`. Operands may be numbers or lists."""
        entries = [x if isinstance(x, Entry | None) else vector(x) for x in operands]
        node = Operator(op_type, [*map(str, range(len(entries)))], [""] * max(outputs, 1))
        results = OpCall(node, entries, attributes, self).results()
        return results[:outputs] if outputs else results[0]

    def value(self, entry: Entry, order: Sequence[int] | None = None) -> Value:
        """`entry` as a value. A weight's axes are stored in the `order` that its first use asks."""
        if isinstance(entry, TensorList):
            raise ValueError("It got a sequence of tensors, where it takes one tensor.")
        if isinstance(entry, Pairwise):
            raise ValueError(ONLY_ATTENTION)
        if isinstance(entry, Value):
            if order and isinstance(entry.tensor.node.op, leaves.Constant):
                require(len(order) == entry.ndim, f"A weight must have {len(order)} axes.")
                held = entry.axes_last(*order)
                if (array := folding.constant_value(held.tensor)) is not None:
                    return held.with_tensor(leaves.constant(array, held.dtype))
            return entry
        if entry not in self._values:
            held = self.new_weight(entry, order, trainable=entry.name not in self.frozen).value
            self._values[entry] = held.with_tensor(held.tensor.astype(entry.array.dtype))
        return self._values[entry]

    def parameter(self, value: Value) -> ImportedWeight:
        """The weight that `value` is."""
        for parameter in self.weights.values():
            held = parameter.value.tensor.node
            if held is value.tensor.node or (held,) == value.tensor.node.inputs:  # It may be cast.
                return parameter
        raise ValueError("It updates a tensor that isn't a weight.")

    def note_layout(self, y: Value | Pairwise) -> None:
        """Record a result's layout, so that shape arithmetic can be matched to its length."""
        rows = y.tensor.rows if isinstance(y, Value) else None
        if isinstance(rows, Steps) and isinstance(rows.source, str):
            self.layouts[rows] = None

    def new_weight(
        self, stored: Initializer, order: Sequence[int] | None, trainable: bool
    ) -> ImportedWeight:
        self.spend(stored.array.size)
        order = tuple(range(stored.array.ndim) if order is None else order)
        require(len(order) == stored.array.ndim, f"{stored.name!r} must have {len(order)} axes.")
        held = self.hold(stored, order) if self.hold else None
        array = stored.array.transpose(order)
        value = Value(
            leaves.placeholder(Type(self.dtype, array.shape)) if held is None else held, order
        )
        parameter = ImportedWeight(value, array, trainable, stored)
        self.weights[unused_name(stored.name, self.weights)] = parameter
        return parameter


def unused_name(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name = f"{name}_{len(taken)}"
    return name


def _is_small_constant(entry: Entry) -> bool:
    op = entry.tensor.node.op if isinstance(entry, Value) else None
    return isinstance(op, leaves.Constant) and op.type.row_size <= folding.FOLDED_SIZE


class OpCall:
    """A node's operands and attributes. An attribute that no one asks for is refused."""

    def __init__(
        self,
        node: Operator,
        operands: Sequence[Entry | None],
        attributes: Mapping[str, Any],
        context: Context,
    ) -> None:
        self.node, self.operands, self.context = node, operands, context
        self._attributes, self.unread = attributes, set(attributes)

    def results(self) -> list[Entry]:
        returned = self.context.convert(self)
        require(not self.unread, f"These attributes are not supported: {sorted(self.unread)}.")
        results = [returned] if isinstance(returned, Entry) else returned
        return [self._finish(y) if isinstance(y, Value) else y for y in results]

    def _finish(self, y: Value) -> Value:
        """Fold a result of constants, and pass on how the operands merged their batch axis."""
        self.context.note_layout(y)
        if all(map(_is_small_constant, [x for x in self.operands if x])):
            small = y.tensor.type.row_size <= folding.FOLDED_SIZE
            array = folding.constant_value(y.tensor) if small else None
            return y if array is None else y.with_tensor(leaves.constant(array, y.dtype))
        merged = [x for x in self.operands if isinstance(x, Value) and x.is_merged]
        if not merged or y.batch is None or y.factors or self.node.op_type in _RESHAPING:
            return y
        return replace(y, factors=common_factors(merged))

    def get(self, name: str, default: Any = REQUIRED) -> Any:
        self.unread.discard(name)
        value = self._attributes.get(name, default)
        require(value is not REQUIRED, f"The attribute {name} is missing.")
        return value

    def choice(self, name: str, *supported: Any) -> Any:
        """An attribute that must have one of these values. The first is its default."""
        value = self.get(name, supported[0])
        require(value in supported, f"The attribute {name}={value!r} is not supported.")
        return value

    def entry(self, index: int) -> Entry | None:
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
        return entry.array if isinstance(entry, Initializer) else None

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
            require(value.batch is None and value.time is None, "It has an entry for each sample.")
            require(value.tensor.type.row_size <= 2**12, "It is too long.")
            context = self.context
            return folding.extents(
                value.tensor, context.layouts, context.shortest, context.formulas
            )
        except ValueError as error:
            raise type(error)(f"Input {self.node.input[index]!r} is a setting. {error}") from None

    def numbers(self, index: int, attribute: str = "", default: Any = REQUIRED) -> Any:
        entries = self.extents(index, attribute, default)
        varying = any(varies(entry) for entry in entries or ())
        require(not varying, f"Input {index} can't vary with the batch or time extent.")
        return entries


Converter = Callable[[OpCall], Entry | Sequence[Entry]]
