"""Writing a file so that a reader sees the old contents or the new, never a part."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

# A partial file that nobody has written to for this long was left by a process that was killed.
_ABANDONED_SECONDS = 3600


def write_atomically(path: PathLike, contents: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as temporary, open(temporary, "xb") as file:
        file.write(contents)


@contextlib.contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[Path]:
    """Where to write a file that then replaces `path`, if nothing fails.

    If `durable`, the contents reach the disk before the name does.
    """
    destination = Path(path).resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"Can't write {path}: there is no folder {destination.parent}.")
    temporary = destination.with_name(f".{destination.name[:100]}.{os.urandom(6).hex()}.partial")
    if durable:
        remove_abandoned(destination.parent, destination.name[:100])
    try:
        yield temporary
        if durable:
            with open(temporary, "r+b") as file:
                os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(destination, temporary)
        os.replace(temporary, destination)
    finally:
        temporary.unlink(missing_ok=True)


def remove_abandoned(folder: Path, name: str | None = None) -> None:
    """Delete what killed processes left while writing the file `name`, or any file."""
    partial = re.compile(rf"\.{re.escape(name) if name else '.+'}\.[0-9a-f]{{12}}\.partial")
    with contextlib.suppress(OSError):
        for found in filter(partial.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):
                if (folder / found).stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    (folder / found).unlink()
