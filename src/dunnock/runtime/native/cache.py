"""Object code on disk. An entry that is missing, damaged or unwritable only costs a compilation."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from dunnock.system.files import remove_abandoned, write_atomically

MAXIMUM_BYTES = 256 * 2**20
_SUFFIX = ".code"
_DIGEST_BYTES = 32
_UNUSABLE = OSError, RuntimeError  # The second is for a user with no home, or a loop of links.


def directory() -> Path:
    return Path(os.environ.get("DUNNOCK_CACHE") or platformdirs.user_cache_dir("dunnock"))


def read(key: str) -> bytes | None:
    try:
        path = directory() / (key + _SUFFIX)
        entry = path.read_bytes()
    except _UNUSABLE:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by last use.
    code = entry[_DIGEST_BYTES:]
    # LLVM would crash on a damaged object, so it never sees one.
    return code if entry[:_DIGEST_BYTES] == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(*_UNUSABLE):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        remove_abandoned(directory())
        write_atomically(directory() / (key + _SUFFIX), _digest(key, code) + code, durable=False)
        _evict()


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _evict() -> None:
    # Other processes evict too, so any entry may be gone by the time we come to it.
    entries = []
    for path in directory().glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):
            entries.append((path.stat(), path))
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept += status.st_size
        if kept > MAXIMUM_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
