"""Locks around native memory, which stay usable on both sides of a `fork`."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_registry = threading.RLock()
_held_for_fork: list[Any] = []


def new_lock() -> Any:
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


class _Together:
    def __init__(self, locks: list[Any]) -> None:
        self.locks = locks

    def __enter__(self) -> None:
        _acquire_all(self.locks)

    def __exit__(self, *_: object) -> None:
        for lock in self.locks:
            lock.release()


def all_of(locks: Iterable[Any]) -> Any:
    """One context manager that holds every lock, or a lock of its own if there are none."""
    distinct = list(dict.fromkeys(locks)) or [new_lock()]
    return distinct[0] if len(distinct) == 1 else _Together(distinct)


def _acquire_all(locks: list[Any]) -> None:
    """Take every lock, waiting only while holding none, so that no order can deadlock."""
    first = locks[0]
    while True:
        held = []
        try:
            first.acquire()
            held.append(first)
            for lock in locks:
                if lock is not held[0]:
                    if not lock.acquire(blocking=False):
                        first = lock
                        break
                    held.append(lock)
            else:
                held = []
                return
        finally:
            for lock in held:
                lock.release()


def _before_fork() -> None:
    # Waiting for calls in flight gives the child whole weights, and no lock without an owner.
    with _registry:
        locks = [_registry, *_locks]
    _acquire_all(locks)
    _held_for_fork[:] = locks


def _after_fork() -> None:
    locks, _held_for_fork[:] = _held_for_fork[:], []
    for lock in locks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
