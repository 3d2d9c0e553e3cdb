"""The back end "guarded": native code whose every buffer lies against a page that it can't touch.

Inputs, outputs, weights, constants, tables, each shard's scratch buffers and the packed panels all
get a mapping of their own. Each call runs twice, once with the buffers' first bytes after a guard
and once with their last bytes before one. A stray read or write kills the process.
"""

import ctypes
import mmap
import sys
from unittest import mock

import numpy as np

from dunnock.compiler.buffers import Home
from dunnock.compiler.cpu.frame import Entry, Frame, Word
from dunnock.compiler.cpu.memory import region_of
from dunnock.compiler.cpu.pipeline import compile_graph
from dunnock.compiler.llvm import builder
from dunnock.compiler.llvm.builder import POINTER, STORED, Pointer
from dunnock.data.fields import bytes_of
from dunnock.graph.types import ITEM_BYTES, Rows
from dunnock.runtime.native import llvm
from dunnock.runtime.native.code import Code
from dunnock.runtime.native.executable import NativeExecutable

_SYSTEM = ctypes.windll.kernel32 if sys.platform == "win32" else ctypes.CDLL(None)
_STAGE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_RUN = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
_PANELS = np.zeros(4096, "int64")  # Where the code finds what would be on its stack.


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, _STAGE, ctypes.c_void_p, ctypes.c_int64)
def _one_after_another(pool, stage, frame, parts):
    """In place of the threads, which would need panels of their own."""
    for part in range(parts):
        stage(frame, part, parts)


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_ulong())
        assert _SYSTEM.VirtualProtect(address, size, no_access, before)
    else:
        assert _SYSTEM.mprotect(address, size, 0) == 0


def guarded_bytes(size, at_end):
    """Bytes that begin just after a guard page, or end just before one. As floats they are NaN."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xFF
    for start in (0, page + inner):
        _forbid(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page))
    return np.ndarray(size, np.uint8, memory, page + (inner - size) * at_end)


def _at(address, size):
    return np.frombuffer((ctypes.c_char * int(size)).from_address(int(address)), np.uint8)


def guarded_copy(array, at_end):
    copy = np.ndarray(array.shape, array.dtype, guarded_bytes(array.nbytes, at_end))
    copy[...] = array
    return copy


class GuardedExecutable(NativeExecutable):
    def _compile(self, canonical):
        self._panels, self._scratch = [], {}
        find, allocate = Frame.buffer, builder.FunctionBuilder.allocate

        def buffer(frame, buffer, shard):
            if buffer.home is Home.EXTERNAL:
                return find(frame, buffer, shard)
            number = self._scratch.setdefault(buffer, len(self._scratch))
            shards = Pointer(frame.address(Word.SCRATCH), POINTER)[number]
            return Pointer(Pointer(shards, POINTER)[shard], STORED[buffer.type.dtype])

        def panel(code, element, count=1):
            if count == 1:
                return allocate(code, element)
            word = _PANELS.ctypes.data + 8 * len(self._panels)
            self._panels.append(count * element.bits // 8)
            name = f"%panel{len(self._panels)}"
            code._allocations.append(f"  {name} = load ptr, ptr inttoptr (i64 {word} to ptr)")
            return Pointer(builder.Value(code, POINTER, name), element)

        with (
            mock.patch.object(Frame, "buffer", buffer),
            mock.patch.object(builder.FunctionBuilder, "allocate", panel),
        ):
            compiled = compile_graph(canonical.graph(), target=llvm.host())
            self._program = compiled.program
            return Code.of(compiled)

    def __call__(self, batch, *arguments):
        with self.restoring_variables():
            self._at_end = False
            super().__call__(batch, *arguments)
        self._at_end = True
        return super().__call__(batch, *arguments)

    def _start(self, workspace, batch):
        self._kept, at_end = [], self._at_end
        frame = workspace.frame.copy()
        frame[Word.DISPATCH] = ctypes.cast(_one_after_another, ctypes.c_void_p).value
        words = self._program.shard_words
        shards = _at(frame[Word.SHARD_TABLE], 8 * words * frame[Word.SHARDS]).view("int64")
        shards = [
            dict(zip(self._program.row_types, s[2::3], strict=True))
            for s in shards.reshape(-1, words)
        ]

        copies = []
        for buffer, word in self._program.slots.items():
            original = _at(frame[word], bytes_of([buffer.type], batch))
            copies.append((original, guarded_copy(original, at_end)))
            frame[word] = copies[-1][1].ctypes.data
        sizes = [self._sizes(buffer, shards, frame[Word.BY_ROWS]) for buffer in self._scratch]
        tables = [self._addresses(each, len(shards), at_end) for each in sizes]
        table = np.array([each.ctypes.data for each in tables], "int64")
        frame[Word.SCRATCH] = table.ctypes.data
        _PANELS[: len(self._panels)] = self._addresses(self._panels, 0, at_end)

        fault = _RUN(self.code.functions.addresses.item(Entry.RUN))(frame.ctypes.data)
        for original, copy in copies[len(self.graph.inputs) :]:
            original[...] = copy
        return fault

    def _addresses(self, sizes, count, at_end):
        blocks = [guarded_bytes(size, at_end) for size in sizes]
        self._kept += blocks
        addresses = [block.ctypes.data for block in blocks]
        return np.array(addresses + addresses[:1] * (count - len(blocks)), "int64")

    @staticmethod
    def _sizes(buffer, shards, by_rows):
        """Its exact bytes for each shard or, if the shards share it, just once."""
        region, size = region_of(buffer), buffer.type.row_size * ITEM_BYTES[buffer.type.dtype]
        if not isinstance(region, Rows):
            return [size] * (len(shards) if buffer.home is Home.PARTIAL else 1)
        rows = (int(shard[region]) for shard in shards[: 1 if by_rows else None])
        return [count and (count - 1) * buffer.row_bytes + size for count in rows]
