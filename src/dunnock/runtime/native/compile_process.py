"""Code generation in a process of its own, which can be ended, and holds no lock of ours."""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import llvmlite

from dunnock.runtime.native import codegen

Job = tuple[Any, ...]  # The arguments of `codegen.generate`.

_POLL_SECONDS = 0.1  # On Windows, Ctrl-C can't interrupt a wait.
_NO_ANSWER = OSError, EOFError, ValueError
_running: set[Any] = set()
_ended = threading.Event()


def generate(job: Job) -> tuple[Any, str] | None:
    """A job's result and LLVM's remarks, or `None` if no helper can give them."""
    import subprocess  # Most programs never need this.

    with contextlib.suppress(*_NO_ANSWER), _helper([job], subprocess.PIPE) as helper:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code, remarks = helper.communicate(timeout=_POLL_SECONDS)
                return marshal.loads(code), remarks.decode(errors="replace")
    return None


def generate_each(jobs: Sequence[Job]) -> Generator[Any, None, None]:
    """Each job's result as soon as it is ready. They end early if the helper fails."""
    import subprocess

    with contextlib.suppress(*_NO_ANSWER), _helper(jobs, subprocess.DEVNULL) as helper:
        for _ in jobs:
            yield marshal.load(helper.stdout)


@contextlib.contextmanager
def _helper(jobs: Sequence[Job], remarks: int) -> Iterator[Any]:
    import subprocess
    import tempfile

    if hasattr(sys, "frozen") or not Path(sys.executable or "").name.lower().startswith("python"):
        raise OSError("Python is embedded or frozen, so `sys.executable` is some other program.")
    with tempfile.TemporaryFile() as file:
        file.write(marshal.dumps([*jobs]))
        file.seek(0)
        with subprocess.Popen(
            [sys.executable, "-P", "-S", codegen.__file__, str(os.getpid())],
            stdin=file,
            stdout=subprocess.PIPE,
            stderr=remarks,
            env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parent.parent)},
            # The terminal's Ctrl-C must reach only this process, on POSIX and on Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        ) as helper:
            try:
                _running.add(helper)
                if _ended.is_set():
                    raise OSError("Python is exiting.")
                yield helper
            finally:
                helper.kill()
                helper.wait()
                _running.discard(helper)


def end_helpers() -> None:
    """At exit: end those that are running, and any that another thread is starting."""
    _ended.set()
    for helper in list(_running):
        helper.kill()
        helper.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
