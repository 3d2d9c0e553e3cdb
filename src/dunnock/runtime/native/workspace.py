"""The memory that one call at a time borrows: a frame, and a block of scratch to point it at."""

from __future__ import annotations

import contextlib
import ctypes
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dunnock.compiler.cpu.frame import Entry, Word
from dunnock.compiler.cpu.schedule import THREAD_WORK
from dunnock.data.arrays import aligned_zeros
from dunnock.graph.batch import Batch
from dunnock.graph.types import Array
from dunnock.runtime.native.code import Code
from dunnock.runtime.native.pool import pool
from dunnock.runtime.process_group import ProcessGroup
from dunnock.system.locks import Lock
from dunnock.system.resources import LARGE_BYTES, require_memory

# The cost, in units of work, of adding one element of another core's partial result.
_MERGE_WORK = 24
_NO_BYTES = aligned_zeros((0,), "uint8")
_OfFrame = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)


# Blocks of bytes that no call is using. Any executable can use any block that is large enough: its
# fixed scratch comes first, and the rest is the arena.
Scratch = deque[Array]


class Workspace:
    def __init__(self, code: Code, addresses: Mapping[int, int], threads: int) -> None:
        """`addresses` are those of the variables and constants, by their words in the frame."""
        self._manifest = manifest = code.manifest
        self._functions = code.functions
        self.frame = frame = aligned_zeros((manifest.words.end,), "int64")
        self._address = frame.ctypes.data
        self._block = _NO_BYTES
        frame[list(addresses)] = list(addresses.values())
        frame[Word.FUNCTIONS] = code.functions.addresses.ctypes.data
        frame[Word.POOL], frame[manifest.words.most_threads] = pool.address, threads
        frame[Word.SHARD_WORK] = (
            THREAD_WORK * manifest.sharded_stages + _MERGE_WORK * manifest.merged_elements
        )

    @contextlib.contextmanager
    def borrowing(self, scratch: Scratch) -> Iterator[None]:
        try:
            self._use(scratch.pop())
        except IndexError:
            self._use(_NO_BYTES)
        try:
            yield
        finally:
            scratch.append(self._block)
            self._block = _NO_BYTES

    def _use(self, block: Array) -> None:
        frame, fixed, address = self.frame, self._manifest.scratch_bytes, block.ctypes.data
        self._block, frame[Word.SCRATCH] = block, address
        frame[Word.ARENA], frame[Word.ARENA_BYTES] = address + fixed, block.size - fixed

    def prepare(self, batch: Batch, arrays: Sequence[Array], unwritten_bytes: int) -> None:
        """Point the frame at a call's inputs and outputs, and make room for its batch."""
        frame, words = self.frame, self._manifest.words
        frame[Word.SAMPLES] = batch.samples
        frame[Word.EXTERNAL : Word.EXTERNAL + len(arrays)] = [x.ctypes.data for x in arrays]
        lengths = {
            word: np.ascontiguousarray(batch.sources[name], np.int64)
            for name, word in words.sources.items()
        }
        for word, array in lengths.items():
            frame[word] = array.ctypes.data
        for rows, word in words.rows.items():
            frame[word + 1] = batch.whole.size(rows) - batch.size(rows)
            frame[word + 2] = batch.first_row(rows)
        while not self._call(Entry.MEASURE):
            if (needed := int(frame[Word.NEEDED_BYTES])) > frame[Word.ARENA_BYTES]:
                self._grow(needed, unwritten_bytes)
            elif min(pool.threads, frame[words.most_threads]) == frame[Word.THREADS]:
                pool.start()
        self._call(Entry.PREPARE)
        for word in words.rows.values():  # A call from a plan is always on a whole batch.
            frame[word + 1 : word + 3] = 0

    def _grow(self, needed: int, unwritten_bytes: int) -> None:
        # Some room to spare, since the next batch of sequences may be a little longer.
        size = self._manifest.scratch_bytes + needed + min(needed // 4, LARGE_BYTES)
        self._use(_NO_BYTES)  # Free the old block first, to make room.
        require_memory(size + unwritten_bytes)
        self._use(aligned_zeros((size,), "uint8"))

    def run(self) -> int:
        """Run the prepared call, and give its fault code."""
        return self._call(Entry.RUN)

    def _call(self, entry: Entry) -> int:
        return _OfFrame(self._functions.addresses.item(entry))(self._address)

    def run_in_segments(self, group: ProcessGroup) -> int:
        """As `run`, with an MPI all-reduce of the partial results after each segment."""
        arena = self._block[self._manifest.scratch_bytes :]
        for number, partials in enumerate(self._manifest.segments, 1):
            self.frame[Word.SEGMENT] = number
            if fault := self.run():
                break
            for (dtype, function), spans in partials.items():
                group.all_reduce([arena[span].view(dtype) for span in spans], function)
        self.frame[Word.SEGMENT] = 0
        return fault


class IdleWorkspace(NamedTuple):
    """A workspace between calls, with the parts of it that the native entry needs.

    A call holds `reader` while it reads variables without their lock.
    """

    frame: Array
    reader: Lock
    acquire: Callable[[], object]
    release: Callable[[], object]
    workspace: Workspace

    @classmethod
    def of(cls, workspace: Workspace) -> IdleWorkspace:
        reader = Lock()
        return cls(workspace.frame, reader, reader.acquire, reader.release, workspace)
