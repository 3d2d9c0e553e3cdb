"""Object code on disk. An entry that is missing, damaged or unwritable only costs a compilation."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from dunnock.runtime.files import write_atomically

MAXIMUM_BYTES = 256 * 2**20
_SUFFIX = ".code"
_DIGEST_BYTES = 32


def directory() -> Path:
    return Path(os.environ.get("DUNNOCK_CACHE") or platformdirs.user_cache_dir("dunnock"))


def read(key: str) -> bytes | None:
    path = directory() / (key + _SUFFIX)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by last use.
    code = entry[_DIGEST_BYTES:]
    # LLVM would crash on a damaged object, so it never sees one.
    return code if entry[:_DIGEST_BYTES] == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(directory() / (key + _SUFFIX), _digest(key, code) + code, durable=False)
        _evict()


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _evict() -> None:
    entries = [(e.stat(), e.path) for e in os.scandir(directory()) if e.name.endswith(_SUFFIX)]
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept += status.st_size
        if kept > MAXIMUM_BYTES:
            os.unlink(path)
