"""Code generation in a process of its own, which Ctrl-C can end."""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
from pathlib import Path
from typing import Any

import llvmlite

from dunnock.runtime.native import codegen

_POLL_SECONDS = 0.1  # On Windows, Ctrl-C can't interrupt a wait.


def generate(job: tuple[Any, ...]) -> tuple[Any, str] | None:
    """`codegen.generate(*job)` and LLVM's remarks, or `None` if no helper can give them."""
    # Where Python is embedded or frozen, `sys.executable` is some other program.
    if hasattr(sys, "frozen") or not Path(sys.executable or "").name.lower().startswith("python"):
        return None
    try:
        code, remarks = _run(marshal.dumps(job))
        return marshal.loads(code), remarks.decode(errors="replace")
    except (OSError, EOFError, ValueError):
        return None


def _run(job: bytes) -> tuple[bytes, bytes]:
    import subprocess  # Most programs never need these.
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.write(job)
        file.seek(0)
        with subprocess.Popen(
            [sys.executable, "-P", "-S", codegen.__file__],
            stdin=file,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parent.parent)},
            # The terminal's Ctrl-C must reach only this process, on POSIX and on Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        ) as helper:
            try:
                while True:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        return helper.communicate(timeout=_POLL_SECONDS)
            finally:
                helper.kill()
                helper.wait()
