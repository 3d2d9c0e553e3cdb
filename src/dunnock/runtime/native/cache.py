"""Object code on disk. An entry that is missing, damaged or unwritable only costs a compilation."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from dunnock.system.files import remove_abandoned, write_atomically

MAXIMUM_BYTES = 256 * 2**20
_SWEEPS_PER_FILLING = 32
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
    digest, body = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    keys, _, code = body.partition(b"\n")
    # LLVM would crash on a damaged object, so it never sees one.
    return (
        code if digest == hashlib.sha256(body).digest() and key.encode() in keys.split() else None
    )


def write(key: str, code: bytes, aliases: Sequence[str] = ()) -> None:
    """`aliases` are further keys for the same entry, where the file system has hard links."""
    body = " ".join([key, *aliases]).encode() + b"\n" + code
    digest = hashlib.sha256(body).digest()
    with contextlib.suppress(*_UNUSABLE):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path := folder / (key + _SUFFIX), digest + body, durable=False)
        for alias in aliases:
            with contextlib.suppress(OSError):
                os.link(path, folder / (alias + _SUFFIX))
        # A sweep of a full cache takes longer than a compilation. With the digest as a random
        # number, all the processes that share the cache sweep it at the right rate between them.
        if int.from_bytes(digest) % MAXIMUM_BYTES < _SWEEPS_PER_FILLING * len(body):
            remove_abandoned(folder)
            _evict()


def _evict() -> None:
    # Other processes evict too, so any entry may be gone by the time we come to it.
    entries = []
    for path in directory().glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):
            entries.append((path.stat(), path))
    kept = 0.0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept += status.st_size / max(status.st_nlink, 1)
        if kept > MAXIMUM_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
