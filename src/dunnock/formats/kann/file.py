"""The bytes of a `.kan` file, as a list of nodes in which each refers only to earlier ones."""

from __future__ import annotations

import enum
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.formats.blueprint_builder import require_size
from dunnock.formats.errors import inside
from dunnock.graph.types import Array, require

MAGIC = b"KAN\x01"
MAXIMUM_NODES = 5_000
MAXIMUM_OPERANDS = 20_000  # Of all the nodes together.

VARIABLE, CONSTANT, POOLING, SHARED_DRAW = 1, 2, 4, 16  # Flags.
INPUT, OUTPUT, TRUTH, COST = 1, 2, 4, 8  # Roles.

Code = enum.IntEnum(
    "Code",
    "ADD MUL CMUL CE_BIN_NEG SQUARE SIGMOID TANH RELU MATMUL AVG ONE_MINUS SELECT CE_MULTI SOFTMAX "
    "DROPOUT CONV2D MAX2D CONV1D MAX1D SLICE MAX CE_BIN SUB SAMPLE_NORMAL SUM MEAN LOG AVG1D MSE "
    "RESHAPE CONCAT STDNORM EXP SIN STACK REVERSE",
)
COSTS = (Code.MSE, Code.CE_BIN, Code.CE_BIN_NEG, Code.CE_MULTI)
POOLS = (Code.AVG, Code.MAX, Code.STACK, Code.SELECT)

# Any operation that isn't listed has one operand, and no aux numbers.
OPERAND_COUNTS: dict[Code, Sequence[int]] = {
    **dict.fromkeys([Code.ADD, Code.SUB, Code.MUL, Code.CMUL, Code.MATMUL, Code.DROPOUT], (2,)),
    **dict.fromkeys([Code.CONV1D, Code.CONV2D, *COSTS], (2,)),
    **dict.fromkeys([Code.CONCAT, *POOLS], range(1, MAXIMUM_OPERANDS + 1)),
    Code.CE_MULTI: (2, 3),
}
AUX_COUNTS: dict[Code, Sequence[int]] = {
    **dict.fromkeys([Code.SUM, Code.MEAN, Code.CONCAT, Code.REVERSE, Code.SELECT], (1,)),
    **dict.fromkeys([Code.CONV1D, Code.MAX1D, Code.AVG1D], (4,)),
    **dict.fromkeys([Code.CONV2D, Code.MAX2D], (8,)),
    Code.SLICE: (3,),
    Code.RESHAPE: range(5),
}


@dataclass
class Entry:
    """A node. A leaf has no `code`; unless it is a feed, it has `values`."""

    code: Code | None = None
    operands: tuple[int, ...] = ()
    aux: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()  # For a batch of one. The file holds only those of leaves.
    flags: int = 0
    role: int = 0
    label: int = 0
    pre: int | None = None
    values: Array | None = None

    @property
    def is_feed(self) -> bool:
        return self.code is None and not self.flags & (VARIABLE | CONSTANT)

    @property
    def is_variable(self) -> bool:
        return self.code is None and bool(self.flags & VARIABLE)

    @property
    def is_pivot(self) -> bool:
        return self.code in POOLS and len(self.operands) == 1 and bool(self.flags & POOLING)

    @property
    def kind(self) -> str:
        return self.code.name.lower() if self.code else "leaf"


def reach(roots: Iterable[int], edges: Callable[[int], Iterable[int]]) -> set[int]:
    """`roots`, and every node that `edges` lead to from them."""
    found = set(roots)
    pending = list(found)
    while pending:
        new = set(edges(pending.pop())) - found
        found |= new
        pending += new
    return found


class _Reader:
    def __init__(self, contents: bytes) -> None:
        self.contents, self.position = memoryview(contents), len(MAGIC)

    def take(self, count: int) -> memoryview:
        left = len(self.contents) - self.position
        require(0 <= count <= left, f"It is cut short: {count:,} bytes are due, {left:,} left.")
        self.position += count
        return self.contents[self.position - count : self.position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)))


def parse(contents: bytes) -> list[Entry]:
    require(contents.startswith(MAGIC), "It doesn't begin as KANN's files do.")
    reader, entries, spare = _Reader(contents), [], MAXIMUM_OPERANDS
    [count] = reader.unpack("i")
    require(0 < count <= MAXIMUM_NODES, f"It claims {count:,} nodes, not 1 to {MAXIMUM_NODES:,}.")
    for index in range(count):
        with inside(f"Node {index}"):
            entries.append(_parse_entry(reader, index, spare))
            spare -= len(entries[-1].operands)
    for entry in _stored(entries):
        data = reader.take(4 * math.prod(entry.shape))
        entry.values = np.frombuffer(data, "<f4").reshape(entry.shape)
    return entries


def _parse_entry(reader: _Reader, index: int, spare: int) -> Entry:
    label, role, flags, count = reader.unpack("iIBi")
    entry = Entry(flags=flags, role=role, label=label)
    require(0 <= count <= spare, f"It claims {count:,} operands; a file has {MAXIMUM_OPERANDS:,}.")
    if not count:
        [rank] = reader.unpack("B")
        require(rank <= 4, f"It claims {rank} axes, but KANN has at most 4.")
        entry.shape = reader.unpack(f"{rank}i")
        require(min(entry.shape, default=1) > 0, f"It has the shape {entry.shape}.")
        require(~flags & (VARIABLE | CONSTANT), "It is both a variable and a constant.")
        if entry.is_feed:
            require_size(entry.shape[1:])
        return entry

    number, *operands, pre, aux_bytes = reader.unpack(f"H{count}iii")
    require(1 <= number <= len(Code), f"KANN has no operation {number}.")
    entry.code, entry.operands = Code(number), tuple(operands)
    entry.pre = None if pre == -1 else pre
    for other in [*operands, *([] if pre == -1 else [pre])]:
        require(0 <= other < index, f"It refers to node {other}, which doesn't come before it.")
    require(count in OPERAND_COUNTS.get(entry.code, (1,)), f"{entry.kind} has {count} operands.")
    aux = reader.take(aux_bytes)
    # The aux data of these two is a random generator's state.
    if entry.code not in (Code.DROPOUT, Code.SAMPLE_NORMAL):
        fits = aux_bytes / 4 in AUX_COUNTS.get(entry.code, (0,))
        require(fits, f"{entry.kind} can't have {aux_bytes} bytes of settings.")
        entry.aux = struct.unpack(f"<{aux_bytes // 4}i", aux)
    return entry


def _stored(entries: Sequence[Entry]) -> list[Entry]:
    """The leaves whose values follow the nodes, in that order."""
    leaves = [entry for entry in entries if entry.code is None]
    return [leaf for flag in (VARIABLE, CONSTANT) for leaf in leaves if leaf.flags & flag]


def serialise(entries: Sequence[Entry]) -> bytes:
    parts = [MAGIC, struct.pack("<i", len(entries))]
    for entry in entries:
        operands, aux, shape = entry.operands, entry.aux, entry.shape
        parts.append(struct.pack("<iIBi", entry.label, entry.role, entry.flags, len(operands)))
        if entry.code is None:
            parts.append(struct.pack(f"<B{len(shape)}i", len(shape), *shape))
        else:
            numbers = (*operands, -1 if entry.pre is None else entry.pre, 4 * len(aux), *aux)
            parts.append(struct.pack(f"<H{len(numbers)}i", entry.code, *numbers))
    parts += [np.asarray(entry.values, "<f4").tobytes() for entry in _stored(entries)]
    return b"".join(parts)
