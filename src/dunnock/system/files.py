"""Writing a file so that a reader sees the old contents or the new, never a part."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

# A partial file or folder of this age was left by a process that was killed.
_ABANDONED_SECONDS = 3600
_PATIENCE_SECONDS = 5.0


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
    # A folder, so that a library's own temporary files are swept up with ours.
    folder = destination.with_name(f".{destination.name[:100]}.{os.urandom(6).hex()}.partial")
    if durable:
        remove_abandoned(destination.parent, destination.name[:100])
    try:
        folder.mkdir()
        yield (temporary := folder / "contents")
        if durable:
            _flush(temporary)
        if sys.platform == "win32" and durable:
            _replace_when_closed(temporary, destination)
            return
        temporary.chmod(folder.stat().st_mode & 0o666)  # What the umask allows.
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(destination, temporary)
        os.replace(temporary, destination)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _flush(path: Path) -> None:
    with open(path, "r+b") as file:
        os.fsync(file.fileno())
        if sys.platform == "darwin":  # There, `fsync` leaves the data in the drive's own cache.
            import fcntl

            with contextlib.suppress(OSError):  # Not every file system can do more.
                fcntl.fcntl(file, fcntl.F_FULLFSYNC)


def _replace_when_closed(temporary: Path, destination: Path) -> None:
    """Windows won't replace an open file. Most readers, such as virus scanners, are brief."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return os.replace(temporary, destination)
        time.sleep(0.02)
    spare = destination.with_stem(f"{destination.stem}.{os.urandom(3).hex()}")
    temporary.rename(spare)
    raise PermissionError(
        f"Can't replace {destination}: a program has it open, or it is read-only. It is "
        f"unchanged, and the new contents are in {spare.name} beside it."
    )


def remove_abandoned(folder: Path, name: str | None = None) -> None:
    """Delete what killed processes left while writing the file `name`, or any file."""
    partial = re.compile(rf"\.{re.escape(name) if name else '.+'}\.[0-9a-f]{{12}}\.partial")
    with contextlib.suppress(OSError):
        for found in filter(partial.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):
                path = folder / found
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink()
