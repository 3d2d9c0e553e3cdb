"""One thread for work that nothing waits for. A fork finishes that work first; an exit drops it."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass

from dunnock.runtime.code_cache import is_compiling
from dunnock.runtime.native import compile_process
from dunnock.system.interrupts import resending_interrupts, uninterrupted
from dunnock.system.locks import new_lock
from dunnock.system.threads import wait_until_gone

# A task is a generator function. It may be stopped at any `yield`, and started again.
Task = Callable[[], Generator[None, None, None]]

_POLL_SECONDS, _PAUSE_SECONDS, _LONGEST_EXIT_SECONDS = 0.01, 0.1, 1.0


@dataclass(eq=False)
class _Job:
    owner: weakref.ref[object]
    task: Task
    is_awaited: bool = False


class Background:
    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._lock = new_lock()
        self._thread: threading.Thread | None = None
        self._is_working = self._is_exiting = False
        self._pause_ends = 0.0

    def submit(self, owner: object, task: Task) -> None:
        """Run `task`, for as long as `owner` lives."""
        with self._lock:
            self._jobs.append(_Job(weakref.ref(owner), task))
            self._pause_ends = time.monotonic() + _PAUSE_SECONDS
        self._start()

    def finish(self) -> None:
        """Wait for the tasks so far, and not for those that other threads submit meanwhile."""
        if len(self._jobs) > 1:
            gc.collect()  # After a search, most owners have been dropped but not yet freed.
        with self._lock:
            awaited = set(self._jobs)
            for job in awaited:
                job.is_awaited = True
        self._start()
        # Not `join`: once Ctrl-C has interrupted that, Python reports the thread as ended.
        while self._is_working and (not self._jobs or not awaited.isdisjoint(self._jobs)):
            time.sleep(_POLL_SECONDS)
        with self._lock:
            if self._thread and not self._is_working:
                wait_until_gone(self._thread)

    def stop(self) -> None:
        self._is_exiting = True
        compile_process.end_helpers()
        if self._thread:
            self._thread.join(_LONGEST_EXIT_SECONDS)

    def restart_in_child(self) -> None:
        self._thread, self._is_working = None, False
        self._start()

    def _start(self) -> None:
        with self._lock, uninterrupted():
            if self._is_working or self._is_exiting or not self._jobs:
                return
            thread = threading.Thread(target=self._work, name="dunnock-compiler", daemon=True)
            with contextlib.suppress(RuntimeError):  # Python may be shutting down.
                thread.start()
                self._thread, self._is_working = thread, True

    def _work(self) -> None:
        while job := self._next():
            if not job.is_awaited and self._gives_way():
                continue
            try:
                with contextlib.closing(job.task()) as steps:
                    for _ in steps:
                        if self._is_exiting or job.owner() is None:
                            break
            except Exception as error:  # Nothing waits for it, and the other tasks must go on.
                print(f"dunnock could not optimise some code: {error!r}", file=sys.stderr)
            with self._lock:  # Only now, so that a child that was forked meanwhile still has it.
                self._jobs.remove(job)

    def _next(self) -> _Job | None:
        """A job that is awaited, or else the newest, whose code is the likeliest to be running."""
        with self._lock:
            self._jobs = [job for job in self._jobs if job.owner() is not None]
            self._is_working = bool(self._jobs) and not self._is_exiting
            awaited = [job for job in self._jobs if job.is_awaited]
            return (awaited or self._jobs)[-1] if self._is_working else None

    def _gives_way(self) -> bool:
        """Pause after a compilation: in a search, the next one will soon need every core."""
        if time.monotonic() >= self._pause_ends:
            return False
        time.sleep(_POLL_SECONDS)
        if is_compiling():
            self._pause_ends = time.monotonic() + _PAUSE_SECONDS
        return True


background = Background()
atexit.register(background.stop)
if hasattr(os, "register_at_fork"):
    # Python warns of a fork beside threads, and each child would repeat the work.
    os.register_at_fork(
        before=resending_interrupts()(background.finish), after_in_child=background.restart_in_child
    )


def finish_compiling() -> None:
    """Wait until all code runs at its full speed, as before timing it.

    With more than one thread, new code starts as a draft, and is optimised in the background.
    """
    background.finish()
