"""The worker threads: daemons that live in native code, without the GIL."""

from __future__ import annotations

import atexit
import ctypes
import functools
import numbers
import os
import sys
import threading
from typing import Any

from dunnock.compiler.cpu.threads import MAXIMUM_THREADS, POOL_WORDS, Own, Shared, emit_pool
from dunnock.data.arrays import aligned_zeros
from dunnock.runtime.code_cache import cached_library
from dunnock.runtime.native import llvm
from dunnock.runtime.native.background import background
from dunnock.system.cores import available_cores
from dunnock.system.interrupts import uninterrupted
from dunnock.system.locks import new_lock
from dunnock.system.threads import wait_until_gone

_LONGEST_EXIT_SECONDS = 1.0


class Pool:
    def __init__(self) -> None:
        self._chosen: int | None = None
        self._sharers = 1
        self._words = aligned_zeros((POOL_WORDS,), "int64")
        self.address = self._words.ctypes.data
        self._workers: list[threading.Thread] = []
        self._library: Any = None
        self._lock = new_lock()

    @property
    def threads(self) -> int:
        if not self._words[Shared.WANTED]:
            setting = os.environ.get("DUNNOCK_THREADS", "").strip()
            default = min(max(available_cores() // self._sharers, 1), MAXIMUM_THREADS)
            wanted = int(setting) if setting.isdecimal() else setting or default
            self._words[Shared.WANTED] = self._chosen or _checked(wanted, "DUNNOCK_THREADS")
        return int(self._words[Shared.WANTED])

    def resize(self, threads: int | None) -> None:
        self._chosen = None if threads is None else _checked(threads, "The number of threads")
        self._words[Shared.WANTED] = self._chosen or 0

    def share_with(self, processes: int) -> None:
        """Divide the default number of threads among `processes` that share these cores."""
        self._sharers = max(self._sharers, processes)
        self.resize(self._chosen)

    def start(self) -> None:
        """Make any missing workers."""
        with self._lock:
            if not self._words[Shared.YIELD]:
                self._prepare()
            work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._library["work"])
            for number in range(len(self._workers) + 1, self.threads):
                self._give_lock(number)
                name = f"dunnock-{number}"
                worker = threading.Thread(
                    target=work, args=(self.address, number), name=name, daemon=True
                )
                worker.start()
                self._workers.append(worker)
            self._words[Shared.STARTED] = len(self._workers) + 1

    def _prepare(self) -> None:
        symbols = "dispatch", "work", "stop"
        # It only waits for other cores, so optimising it would gain nothing and delay a first call.
        emit = functools.partial(emit_pool, llvm.host())
        self._library = cached_library("pool", emit, symbols, llvm.UNOPTIMISED)
        self._words[Shared.DISPATCH] = self._library["dispatch"]
        if sys.platform == "win32":
            yield_ = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_ = ctypes.CDLL(None).sched_yield
        # CPython's own locks are a portable way to sleep, and need no GIL.
        functions = {
            Shared.YIELD: yield_,
            Shared.ACQUIRE: ctypes.pythonapi.PyThread_acquire_lock,
            Shared.RELEASE: ctypes.pythonapi.PyThread_release_lock,
        }
        for word, function in functions.items():
            self._words[word] = ctypes.cast(function, ctypes.c_void_p).value
        self._give_lock(0)

    def _give_lock(self, thread: int) -> None:
        """A lock that is already held, so that acquiring it sleeps until a release."""
        word = Shared.THREADS + thread * Own.SIZE + Own.LOCK
        if not self._words[word]:
            allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)
            self._words[word] = lock = allocate(("PyThread_allocate_lock", ctypes.pythonapi))()
            ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)

    def forget_workers(self) -> None:
        self._words[:] = 0
        self._workers = []

    def stop(self) -> None:
        if self._workers:
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library["stop"])(self.address)
        for worker in self._workers:
            worker.join(_LONGEST_EXIT_SECONDS)

    def pause(self) -> None:
        """End the workers until a call next needs them. Python warns of a fork beside threads.

        A call in flight goes on, since its own thread takes any part that no worker claims.
        """
        if not self._workers:
            return
        with self._lock, uninterrupted():
            self._words[Shared.STARTED] = 1
            self.stop()
            for worker in self._workers:
                wait_until_gone(worker)
            self._words[Shared.STOP], self._workers = 0, []


def _checked(threads: Any, what: str) -> int:
    if not isinstance(threads, numbers.Integral) or not 1 <= int(threads) <= MAXIMUM_THREADS:
        raise ValueError(
            f"{what} must be a whole number from 1 to {MAXIMUM_THREADS}, not {threads!r}."
        )
    return int(threads)


pool = Pool()
atexit.register(pool.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=pool.pause, after_in_child=pool.forget_workers)


def set_threads(threads: int | None) -> None:
    """Use up to `threads` threads. `None` goes back to `DUNNOCK_THREADS`, or the cores we have."""
    pool.resize(threads)
    if threads == 1:
        background.finish()


def get_threads() -> int:
    """The most threads that one call will use."""
    return pool.threads
