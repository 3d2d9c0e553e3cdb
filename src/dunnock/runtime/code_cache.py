"""Compiled graphs, kept in memory and on disk, for every back end."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import pickle
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from dunnock.compiler.llvm.module import Module
from dunnock.compiler.llvm.target import Target
from dunnock.runtime.native import cache, llvm
from dunnock.system.bounded_cache import BoundedCache
from dunnock.system.locks import new_lock
from dunnock.system.version import VERSION

Code = TypeVar("Code")
_COMPILER = "graph", "ops", "autodiff", "compiler", "runtime/native"

# Code lives while a model uses it. The most recent is kept longer, for hyperparameter sweeps.
_loaded: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_recent: BoundedCache[Hashable, Any] = BoundedCache()
_building = new_lock()  # One graph is compiled at a time, and a fork waits for it.


class EvictedError(KeyError):
    """An entry refers to code that is no longer in the cache."""


def cached(
    target: Target,
    description: str,
    build: Callable[[], tuple[Any, ...]],
    load: Callable[..., Code],
    device: Hashable = None,
) -> Code:
    """`load(*build())`, cached on disk and in memory. `device` is where it loads, if not here."""
    key = key_for(target, description)
    code = _loaded.get((key, device))
    if code is None:
        code = _loaded[key, device] = load(*(_stored(key) or _built(key, build)))
    _recent.pop((key, device), None)
    _recent[key, device] = code
    return code


def is_compiling() -> bool:
    """Whether another thread is compiling a graph."""
    if is_free := _building.acquire(blocking=False):
        _building.release()
    return not is_free


def _stored(key: str) -> tuple[Any, ...] | None:
    entry = cache.read(key)
    with contextlib.suppress(EvictedError):
        return pickle.loads(entry) if entry else None
    return None


def _built(key: str, build: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
    """A copy, as another process would read it, so that it keeps no graph alive."""
    with _building, _collector_paused():
        if stored := _stored(key):  # Another thread has just built it.
            return stored
        built = build()
        cache.write(key, entry := pickle.dumps(built))
        return pickle.loads(entry)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A compilation makes many objects and few cycles, which the collector would search often."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def cached_library(
    name: str, emit: Callable[[], Module], symbols: Sequence[str], level: int = llvm.OPTIMISED
) -> llvm.Library:
    """Code that no graph decides, found by its name, since writing its IR is slower than a call."""
    target = llvm.host()
    key = key_for(target, name)
    if (code := cache.read(key)) is None:
        cache.write(key, code := llvm.machine_code(str(emit()), target, level=level))
    return llvm.Library([code], symbols)


def key_for(target: Target, description: str) -> str:
    """Differs for every processor, LLVM and version of our compiler."""
    return llvm.cache_key(target, source_digest() + description)


@functools.cache
def source_digest(folders: tuple[str, ...] = _COMPILER) -> str:
    """Changes with the folders' source, since an install from git keeps its version number."""
    digest, package = hashlib.sha256(VERSION.encode()), Path(__file__).parents[1]
    for folder in folders:
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
