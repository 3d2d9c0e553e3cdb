"""A model's inputs and outputs, as the parameters of C functions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.graph.node import Node
from dunnock.graph.types import ITEM_BYTES, Steps

_C_TYPES = {"float32": "float", "float64": "double", "int32": "int32_t", "int64": "int64_t"}
_C_TYPES |= {"int16": "int16_t", "uint8": "uint8_t", "bool": "uint8_t"}

# Rejects names that may clash: all capitals (macros), *_t (types), and x0 or y1 (our defaults).
_PLAIN = re.compile(r"(?![xXyY]\d*$)(?!.*(__|_t$))(?=.*[a-z])[A-Za-z]\w{0,63}", re.ASCII)
# Our other parameters, the keywords of C and C++, and the lower-case macros of common headers.
_RESERVED = re.compile(
    """rows|state|scratch|written|seed
    |alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|class|co_await
    |co_return|co_yield|compl|concept|const|const_cast|consteval|constexpr|constinit|continue
    |decltype|default|delete|do|double|dynamic_cast|else|enum|explicit|export|extern|false|float
    |for|friend|goto|if|inline|int|long|mutable|namespace|new|noexcept|not|not_eq|nullptr|operator
    |or|or_eq|private|protected|public|register|reinterpret_cast|requires|restrict|return|short
    |signed|sizeof|static|static_assert|static_cast|struct|switch|template|this|thread_local|throw
    |true|try|typedef|typeid|typename|typeof|typeof_unqual|union|unsigned|using|virtual|void
    |volatile|while|xor|xor_eq
    |cdecl|complex|errno|far|hyper|i386|imaginary|interface|linux|near|noreturn|pascal|small|stderr
    |stdin|stdout|unix""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class ArrayParameter:
    """`numbered` is x or y, with a number if there are several. `name` is the user's own."""

    numbered: str
    name: str | None
    identifier: str
    node: Node

    @property
    def is_input(self) -> bool:
        return self.numbered.startswith("x")

    @property
    def has_steps(self) -> bool:
        return isinstance(self.node.rows, Steps)

    @property
    def spellings(self) -> list[str]:
        """What the array goes by in the names of macros."""
        return list(dict.fromkeys([self.numbered.upper(), self.identifier.upper()]))

    @property
    def declaration(self) -> str:
        pointer = f"{_C_TYPES[self.node.dtype]} *{self.identifier}"
        return f"const {pointer}" if self.is_input else pointer

    @property
    def shape(self) -> str:
        each = " for each step" if self.has_steps else " for each sample" if self.node.rows else ""
        return f"{self.node.dtype}{list(self.node.type.row_shape)}{each}"


def parameters(
    inputs: Sequence[tuple[str | None, Node]], outputs: Sequence[tuple[str | None, Node]]
) -> list[ArrayParameter]:
    """Each array takes its own name if that is safe in C, and its number otherwise."""
    capitals = [name.upper() for name, _ in [*inputs, *outputs] if name]
    found = []
    for letter, arrays in (("x", inputs), ("y", outputs)):
        for number, (name, node) in enumerate(arrays):
            numbered = f"{letter}{number}" if len(arrays) > 1 else letter
            safe = name if name and _is_safe(name) and capitals.count(name.upper()) == 1 else None
            found.append(ArrayParameter(numbered, name, safe or numbered, node))
    return found


def _is_safe(name: str) -> bool:
    return bool(_PLAIN.fullmatch(name)) and not _RESERVED.fullmatch(name)


def row_bytes(node: Node) -> int:
    return node.type.row_size * ITEM_BYTES[node.dtype]
