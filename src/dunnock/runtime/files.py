"""Writing a file so that a reader sees the old contents or the new, never a part."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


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
