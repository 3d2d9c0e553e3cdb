"""One thread for work that nothing waits for. It never meets a fork, and never delays an exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator

from dunnock.runtime.native import compile_process
from dunnock.system.interrupts import uninterrupted
from dunnock.system.locks import new_lock
from dunnock.system.threads import wait_until_gone

# A task is a generator function. It may be stopped at any `yield`, and started again.
Task = Callable[[], Generator[None, None, None]]

_POLL_SECONDS, _LONGEST_EXIT_SECONDS = 0.002, 1.0


class Background:
    def __init__(self) -> None:
        self._tasks: weakref.WeakKeyDictionary[object, Task] = weakref.WeakKeyDictionary()
        self._lock = new_lock()
        self._thread: threading.Thread | None = None
        self._is_working = self._is_exiting = False

    def submit(self, owner: object, task: Task) -> None:
        """Run `task`, unless `owner` is gone before its turn. The newest goes first."""
        with self._lock:
            self._tasks[owner] = task
        self._start()

    def finish(self) -> None:
        """Wait until no task is left, and the thread has ended."""
        self._start()
        while self._is_working:  # A `join` that Ctrl-C interrupts takes the thread for ended.
            time.sleep(_POLL_SECONDS)
        if self._thread:
            wait_until_gone(self._thread)

    def stop(self) -> None:
        self._is_exiting = True
        compile_process.end_helpers()
        if self._thread:
            self._thread.join(_LONGEST_EXIT_SECONDS)

    def forget_thread(self) -> None:
        self._thread, self._is_working = None, False

    def _start(self) -> None:
        with self._lock, uninterrupted():
            if self._is_working or self._is_exiting or not self._tasks:
                return
            thread = threading.Thread(target=self._work, name="dunnock-compiler", daemon=True)
            with contextlib.suppress(RuntimeError):  # Python may be shutting down.
                thread.start()
                self._thread, self._is_working = thread, True

    def _work(self) -> None:
        while task := self._next():
            try:
                with contextlib.closing(task()) as steps:
                    for _ in steps:
                        if self._is_exiting:
                            break
            except Exception as error:  # Nothing waits for it, and the other tasks must go on.
                print(f"dunnock could not optimise some code: {error!r}", file=sys.stderr)

    def _next(self) -> Task | None:
        with self._lock:
            with contextlib.suppress(KeyError):
                if not self._is_exiting:
                    return self._tasks.popitem()[1]
            self._is_working = False
            return None


background = Background()
atexit.register(background.stop)
if hasattr(os, "register_at_fork"):
    # A child has no such thread, so it would be left with slow code.
    os.register_at_fork(before=background.finish, after_in_child=background.forget_thread)


def finish_compiling() -> None:
    """Wait until all code runs at its full speed, as before timing it.

    With more than one thread, new code starts as a draft, and is optimised in the background.
    """
    background.finish()
