"""Entry points for exported code, which sets up its own frame because there is no runtime.

They use one thread, keep their frame on the stack, and carve everything else from the caller's
scratch. A call is on a batch of samples or, if the program has sequences, on one sequence.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from dunnock.compiler.buffers import Home
from dunnock.compiler.cpu.batching import fill_table, length_in, rows_of, whole_lines
from dunnock.compiler.cpu.frame import Program, Word
from dunnock.compiler.cpu.program import emit_program
from dunnock.compiler.kernels import Kernel
from dunnock.compiler.llvm.builder import (
    BYTE,
    INT32,
    POINTER,
    STORED,
    FunctionBuilder,
    Index,
    Pointer,
    Value,
)
from dunnock.compiler.llvm.module import Module
from dunnock.compiler.llvm.target import CACHE_LINE
from dunnock.graph.batch import Batch
from dunnock.graph.types import Rows, Steps
from dunnock.ops.leaves import Measure


@dataclass(frozen=True)
class ScratchSize:
    """Bytes enough for a call. It is linear in the rows so that a C macro can state it."""

    fixed: int
    per_row: int

    def at(self, rows: Any) -> Any:
        return rows * self.per_row + self.fixed


class Standalone:
    """A program in a module, with its variables fixed at the values that they have now."""

    def __init__(
        self, module: Module, program: Program, prefix: str, kernels: dict[Kernel, str]
    ) -> None:
        self._program = program
        self._run = emit_program(module, program, prefix, kernels)
        self._has_sequences = any(isinstance(rows, Steps) for rows in program.row_types)
        leaves = {buffer: buffer.leaf.op for buffer in program.schedule.bound if buffer.leaf}
        self._tables = {buffer: op for buffer, op in leaves.items() if isinstance(op, Measure)}
        self._data = {
            buffer: module.data(op.evaluate(Batch(0)).tobytes())
            for buffer, op in leaves.items()
            if buffer not in self._tables
        }

    def count(self, code: FunctionBuilder, extent: Rows | int, rows: Index) -> Value:
        """How many rows of one type a call on `rows` has."""
        if not isinstance(extent, Steps):
            samples = 1 if self._has_sequences else rows
            return code.index(extent if isinstance(extent, int) else samples)
        steps = rows if isinstance(extent.source, str) else extent.source
        return length_in(extent, code.index(steps))

    def scratch(self, longest: Mapping[Rows | int, Steps] = {}) -> ScratchSize:
        """`longest` gives an upper bound for each layout in the `counts` that `call` will get."""
        # The scratch is aligned first, and each table is rounded up to whole lines.
        fixed, per_row = Fraction(CACHE_LINE * (1 + len(self._tables))), Fraction(0)
        for extent, row_bytes in self._regions.values():
            constant, slope = self._bound(longest.get(extent, extent))
            fixed, per_row = fixed + constant * row_bytes, per_row + slope * row_bytes
        return ScratchSize(math.ceil(fixed), math.ceil(per_row))

    def _bound(self, extent: Rows | int) -> tuple[Fraction, Fraction]:
        """`(a, b)` such that `count(extent, rows) <= a + b * rows`."""
        source = extent.source if isinstance(extent, Steps) else extent
        if isinstance(source, Rows) and self._has_sequences:
            source = 1
        a, b = map(Fraction, (source, 0) if isinstance(source, int) else (0, 1))
        for factor, offset, stride in extent.resizes if isinstance(extent, Steps) else ():
            a, b = max(a * factor + offset, Fraction(0)) / stride, b * factor / stride
        return a, b

    def call(
        self,
        code: FunctionBuilder,
        arguments: Sequence[Value],
        rows: Index,
        scratch: Value,
        counts: Mapping[Rows | int, Value] = {},
    ) -> Value:
        """Run the program on the inputs and then the outputs, and give its fault code.

        `counts` has the lengths that `rows` doesn't give, such as a stream's after a stride.
        """

        def count(extent: Rows | int) -> Value:
            return counts.get(extent) or self.count(code, extent, rows)

        misalignment = code.emit(code.word, f"ptrtoint {scratch} to {code.word}")
        cursor = Pointer(scratch, BYTE) + (-misalignment & CACHE_LINE - 1)
        places: dict[object, Value] = {}
        for region, (extent, row_bytes) in self._regions.items():
            size = count(extent) * row_bytes
            places[region], cursor = cursor.address, cursor + whole_lines(size)

        shard = [places[Home.PARTIAL]]
        for kind in self._program.row_types:
            shard += [code.index(0), count(kind), places[kind]]
        words: dict[int, Value] = {
            Word.THREADS: code.index(1),
            Word.SHARDS: code.index(1),
            Word.SEGMENT: code.index(0),
            Word.SHARD_TABLE: _table(code, dict(enumerate(shard))),
            Word.SCRATCH: places[Home.SCRATCH],
        }
        addresses = dict(zip(self._program.schedule.arguments, arguments, strict=True))
        addresses |= {buffer: Value(code, POINTER, name) for buffer, name in self._data.items()}
        samples = 1 if self._has_sequences else rows
        for buffer, op in self._tables.items():
            addresses[buffer] = places[buffer]
            out, total = Pointer(places[buffer], STORED[buffer.type.dtype]), count(rows_of(op))
            fill_table(op, out, samples, 0, total, lambda _: total)  # noqa: B023
        slots = {self._program.slots[buffer]: address for buffer, address in addresses.items()}
        return code.call(self._run, INT32, _table(code, words | slots))

    @property
    def _regions(self) -> dict[object, tuple[Rows | int, int]]:
        """Each part of the scratch, as its rows and the bytes in one."""
        sizes = self._program.memory.sizes
        regions: dict[object, tuple[Rows | int, int]] = {
            home: (1, sizes.get(home, 0)) for home in (Home.SCRATCH, Home.PARTIAL)
        }
        for kind in self._program.row_types:
            regions[kind] = kind, sizes.get(kind, 0)
        for buffer in self._tables:
            regions[buffer] = buffer.type.rows or 1, buffer.row_bytes
        return regions


def _table(code: FunctionBuilder, words: dict[int, Value]) -> Value:
    table = code.allocate(code.word, max(words) + 1)
    for number, value in words.items():
        table[int(number)] = value
    return table.address
