"""An MPI process group, in which no rank is left waiting for one that has failed or ended.

Every collective begins with a rendezvous: an all-gather of three numbers that say what each rank
has come for. A rank that fails or exits joins the next rendezvous, and reports that instead.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import functools
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dunnock.graph.types import Array
from dunnock.runtime.distributed import launchers
from dunnock.runtime.native.pool import pool
from dunnock.runtime.process_group import SINGLE_PROCESS, ProcessGroup
from dunnock.system.cores import allowed_cores
from dunnock.system.extras import optional
from dunnock.system.interrupts import replacing_default_handler

# Arrays smaller than this travel in one message, since a message costs more than copying them.
_PACKED_BYTES = 2**16
_SPINS = 5000  # A waiting rank yields this many times, and then sleeps between polls.
_NAP_SECONDS = 2e-4

_groups: list[MpiGroup] = []


class _Purpose(enum.IntEnum):
    ALL_GATHER = 0
    ALL_GATHER_OBJECTS = 1
    BROADCAST = 2
    ALL_REDUCE = 3
    FINISH = 4
    FAIL = 5
    EXIT = 6


def group_for(comm: Any) -> ProcessGroup:
    """The group of an mpi4py communicator, or of this process alone for `None`."""
    if comm is None:
        return SINGLE_PROCESS
    if not isinstance(comm, _mpi().Intracomm) or not comm:
        raise TypeError(f"comm is an mpi4py communicator, such as MPI.COMM_WORLD, not {comm!r}.")
    if comm.size == 1:
        if comm == _mpi().COMM_WORLD:
            launchers.require_alone(_mpi().get_vendor()[0])
        return SINGLE_PROCESS
    if comm.Get_attr(_group_key()) is None:
        comm.Set_attr(_group_key(), MpiGroup(comm))
    return comm.Get_attr(_group_key())


def launched_world() -> Any:
    """`MPI.COMM_WORLD` if a launcher started this process among others, and otherwise `None`."""
    return _mpi().COMM_WORLD if launchers.expect_mpi() else None


class MpiGroup(ProcessGroup):
    def __init__(self, comm: Any) -> None:
        self._comm = comm.Dup()  # Keeps our messages apart from the user's.
        self.rank, self.size = comm.rank, comm.size
        self._posted, self._read = np.zeros(3, np.int64), np.zeros((self.size, 3), np.int64)
        self._in_place = _mpi().IN_PLACE
        # Stays set if a rendezvous is interrupted, after which the ranks can't resynchronise.
        self._in_rendezvous = False
        self._all_failed = self._interrupted = False
        self._stopping = False  # One Ctrl-C reaches every rank, and counts only the first time.
        _groups.append(self)

        host = self._comm.Split_type(_mpi().COMM_TYPE_SHARED)
        ours = allowed_cores()
        pool.share_with(sum(not ours.isdisjoint(theirs) for theirs in host.allgather(ours)))
        host.Free()

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        self._all_failed = False
        try:
            yield
        except BaseException as error:
            if not self._all_failed and not self._in_rendezvous:
                self._rendezvous(_Purpose.FAIL, error=error)
            raise
        self._rendezvous(_Purpose.FINISH)

    @contextlib.contextmanager
    def sharing_interrupts(self) -> Iterator[None]:
        self._interrupted = self._stopping = False
        try:
            with replacing_default_handler(lambda *_: setattr(self, "_interrupted", True)):
                yield
        finally:
            pending, self._interrupted = self._interrupted and not self._stopping, False
        if pending:  # It came after the last rendezvous.
            raise KeyboardInterrupt

    def all_gather(self, number: int) -> list[int]:
        return self._rendezvous(_Purpose.ALL_GATHER, number)

    def all_gather_objects(self, value: Any) -> list[Any]:
        self._rendezvous(_Purpose.ALL_GATHER_OBJECTS)
        return self._comm.allgather(value)

    def broadcast(self, make: Callable[[], Any]) -> Any:
        with self.sharing_errors():
            value = make() if self.rank == 0 else None
            self._rendezvous(_Purpose.BROADCAST)
            return self._comm.bcast(value)

    def all_reduce(self, arrays: Sequence[Array], function: str) -> None:
        self._rendezvous(
            _Purpose.ALL_REDUCE, sizes_hash=hash(tuple(array.nbytes for array in arrays))
        )
        small = [array.reshape(-1) for array in arrays if array.nbytes < _PACKED_BYTES]
        packed = np.concatenate(small) if small else np.empty(0)
        for array in [packed, *(array for array in arrays if array.nbytes >= _PACKED_BYTES)]:
            if function == "add":
                self._comm.Allreduce(self._in_place, array)
            else:  # MPI's own maximum may drop a NaN.
                every = np.empty((self.size, *array.shape), array.dtype)
                self._comm.Allgather(array, every)
                every.max(0, out=array)
        start = 0
        for array in small:
            array[:] = packed[start : start + array.size]
            start += array.size

    def _rendezvous(
        self,
        purpose: _Purpose,
        number: int = 0,
        *,
        sizes_hash: int = 0,
        error: BaseException | None = None,
    ) -> list[int]:
        """Each rank's number. Raises unless all pass the same `purpose` and `sizes_hash`."""
        if self._in_rendezvous:
            raise RuntimeError("The ranks lost touch in an earlier call, so they can't go on.")
        if self._interrupted and not self._stopping:
            purpose, error = _Purpose.FAIL, error or KeyboardInterrupt()
        _wait([self._post(purpose, sizes_hash, number)])
        purposes, hashes, numbers = self._read.T.tolist()
        if _Purpose.EXIT in purposes:
            raise RuntimeError(f"Rank {purposes.index(_Purpose.EXIT)} ended before the others.")
        self._in_rendezvous = False
        out_of_step = len(set(purposes)) > 1 or len(set(hashes)) > 1
        self._all_failed = _Purpose.FAIL in purposes or out_of_step
        if _Purpose.FAIL in purposes:
            first = purposes.index(_Purpose.FAIL)
            raised = self._comm.bcast(_portable(error) if self.rank == first else None, first)
            raised = error if error and self.rank == first else raised
            self._stopping |= isinstance(raised, KeyboardInterrupt)
            raised.add_note(f"Raised on rank {first} of {self.size}.")
            raise raised
        if out_of_step:
            raise RuntimeError(
                "The ranks are out of step. Each must make the same calls in the same order, on "
                "the same network and loss."
            )
        return numbers

    def announce_exit(self) -> list[Any]:
        """The request that tells the other ranks, unless we have lost touch with them."""
        return [] if self._in_rendezvous else [self._post(_Purpose.EXIT, 0, 0)]

    def _post(self, *numbers: int) -> Any:
        self._in_rendezvous = True
        self._posted[:] = numbers
        return self._comm.Iallgather(self._posted, self._read)


def _wait(requests: Sequence[Any]) -> None:
    """Poll, since MPI's own wait spins on a core that the awaited rank may need."""
    polls = 0
    for request in requests:
        while not request.Test():
            polls += 1
            if polls < _SPINS and hasattr(os, "sched_yield"):
                os.sched_yield()
            else:
                time.sleep(_NAP_SECONDS)


def _portable(error: BaseException | None) -> Any:
    """An error that the other ranks can unpickle."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


@functools.cache
def _mpi() -> Any:
    try:
        return optional("mpi4py.MPI", extra="mpi")
    except RuntimeError as error:
        raise ImportError(
            "mpi4py can't load an MPI library. On a cluster, load the site's MPI module. "
            "Elsewhere, install dunnock's `mpich` extra, or on Windows Microsoft MPI."
        ) from error


@functools.cache
def _group_key() -> int:
    """The key under which a communicator keeps its group. The first use prepares for the exit."""
    mpi, report = _mpi(), sys.excepthook

    def report_and_abort(*error: Any) -> None:
        report(*error)
        sys.stdout.flush()
        time.sleep(0.5)  # An abort drops whatever the launcher hasn't yet passed on.
        if not mpi.Is_finalized():
            mpi.COMM_WORLD.Abort(1)

    sys.excepthook = report_and_abort
    atexit.register(_exit)
    # MPI.Finalize() begins by deleting the attributes of COMM_SELF.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _exit()), True)
    return mpi.Comm.Create_keyval()


def _exit() -> None:
    _wait([request for group in _groups for request in group.announce_exit()])
