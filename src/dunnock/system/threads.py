"""Waiting for a thread to end."""

from __future__ import annotations

import os
import threading
import time

_LONGEST_LINGERING_SECONDS = 1.0


def wait_until_gone(thread: threading.Thread) -> None:
    """Python's fork warning counts threads in /proc, where one lingers briefly after `join`."""
    thread.join()
    deadline = time.monotonic() + _LONGEST_LINGERING_SECONDS
    while os.path.exists(f"/proc/self/task/{thread.native_id}") and time.monotonic() < deadline:
        time.sleep(1e-4)
