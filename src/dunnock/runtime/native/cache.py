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
_BLOCK_BYTES = 4096  # The least room that a file takes on a disk.
_SUFFIX = ".code"
_DIGEST_BYTES = 32
_UNUSABLE = OSError, RuntimeError  # The second is for a user with no home, or a loop of links.


def directory() -> Path:
    return Path(os.environ.get("DUNNOCK_CACHE") or platformdirs.user_cache_dir("dunnock"))


def read(key: str) -> bytes | None:
    with contextlib.suppress(*_UNUSABLE, ValueError):
        entry = _read_file(key)
        if b"\n" not in entry:  # An alias, which holds only the entry's own key.
            entry = _read_file(entry.decode())
        digest, body = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        keys, _, code = body.partition(b"\n")
        # LLVM would crash on a damaged object, so it never sees one.
        if digest == hashlib.sha256(body).digest() and key.encode() in keys.split():
            return code
    return None


def _read_file(key: str) -> bytes:
    contents = (path := directory() / (key + _SUFFIX)).read_bytes()
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by last use.
    return contents


def write(key: str, code: bytes, aliases: Sequence[str] = ()) -> None:
    """`aliases` are further keys for the same entry."""
    body = " ".join([key, *aliases]).encode() + b"\n" + code
    digest = hashlib.sha256(body).digest()
    with contextlib.suppress(*_UNUSABLE):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(folder / (key + _SUFFIX), digest + body, durable=False)
        for alias in aliases:  # Half of one names no entry, so it needn't be atomic.
            (folder / (alias + _SUFFIX)).write_bytes(key.encode())
        size = len(body) + _BLOCK_BYTES * len(aliases)
        # A sweep of a full cache takes longer than a compilation. With the digest as a random
        # number, all the processes that share the cache sweep it at the right rate between them.
        if int.from_bytes(digest) % MAXIMUM_BYTES < _SWEEPS_PER_FILLING * size:
            remove_abandoned(folder)
            _evict()


def _evict() -> None:
    # Other processes evict too, so any entry may be gone by the time we come to it.
    entries = []
    for path in directory().glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):
            entries.append((path.stat(), path))
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept += max(status.st_size, _BLOCK_BYTES)
        if kept > MAXIMUM_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
