"""Waiting for a thread to end."""

from __future__ import annotations

import os
import threading
import time

_POLL_SECONDS = 0.1  # On Windows, Ctrl-C can't interrupt a wait.
_LONGEST_LINGERING_SECONDS = 1.0


def join(thread: threading.Thread) -> None:
    """As `thread.join()`, but Ctrl-C ends the wait on every system."""
    while thread.is_alive():
        thread.join(_POLL_SECONDS)


def wait_until_gone(thread: threading.Thread) -> None:
    """Python's fork warning counts threads in /proc, where one lingers briefly after `join`."""
    join(thread)
    deadline = time.monotonic() + _LONGEST_LINGERING_SECONDS
    while os.path.exists(f"/proc/self/task/{thread.native_id}") and time.monotonic() < deadline:
        time.sleep(1e-4)
