"""Locks around native memory, which stay usable on both sides of a `fork`."""

from __future__ import annotations

import _thread
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any, TypeVar

T = TypeVar("T")

_ages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count()
_registry = threading.RLock()
_held_for_fork: list[Any] = []
_FIRST_TIMEOUT = 0.002


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant readers-writer lock that is safe against Ctrl-C.

    A reader adds a private lock that it holds to `readers`, and then releases this one. Whoever
    holds this one may read, and may write after `wait_for_readers`. An interrupted reader's private
    lock is released as the stack unwinds, so no writer waits for it.
    """

    def __init__(self) -> None:
        self.readers: set[Lock] = set()

    @property
    def is_ours(self) -> bool:
        return self._is_owned()  # type: ignore[attr-defined]

    def wait_for_readers(self) -> None:
        for reader in list(self.readers):
            if not reader.is_ours:
                with reader:
                    self.readers.discard(reader)


def new_lock() -> Lock:
    return registered(Lock())


class Access:
    """The locks of some work that writes under `written`, and only reads under `read`."""

    def __init__(self, written: Iterable[Lock], read: Iterable[Lock]) -> None:
        self.written = list(dict.fromkeys(written))
        self.read = [lock for lock in dict.fromkeys(read) if lock not in self.written]
        self.exclusive = all_of(self.written + self.read)

    def run(self, work: Callable[[], T]) -> T:
        # A writer may be waiting for this thread's read, so taking that lock again would deadlock.
        unread = [x for x in self.read if not any(each.is_ours for each in list(x.readers))]
        if len(unread) < len(self.read):
            return Access(self.written, unread).run(work)
        if self.written:
            with self.exclusive:
                for lock in self.written:
                    lock.wait_for_readers()
                return work()
        reader = Lock()
        with reader:
            try:
                with self.exclusive:
                    for lock in self.read:
                        lock.readers.add(reader)
                return work()
            finally:
                for lock in self.read:
                    lock.readers.discard(reader)


def registered(lock: Any) -> Any:
    """Register a reentrant lock, so that `fork` waits until it is free."""
    with _registry:
        _ages[lock] = next(_numbers)
    return lock


class _Together:
    def __init__(self, locks: list[Any]) -> None:
        self.locks = locks

    def acquire(self) -> None:
        _acquire_all(self.locks)

    def release(self, *_: object) -> None:
        _release_all(self.locks)

    __enter__, __exit__ = acquire, release


def all_of(locks: Iterable[Any]) -> Any:
    """One context manager that holds every lock, or a lock of its own if there are none.

    Code that holds a model's lock across calls must take with it those that the calls will need.
    """
    distinct = {each for x in locks for each in (x.locks if isinstance(x, _Together) else [x])}
    ordered = _newest_first(distinct) or [new_lock()]
    return ordered[0] if len(ordered) == 1 else _Together(ordered)


def _newest_first(locks: Iterable[Any]) -> list[Any]:
    """The order in which locks usually nest: a trainer's, its model's, and then the library's."""
    return sorted(locks, key=lambda lock: -_ages.get(lock, 0))


def _acquire_all(locks: list[Any]) -> None:
    """Take every lock. On a timeout, release all and retry, so that no order can deadlock.

    The timeout doubles, because the locks of several busy threads may never all be free at once.
    """
    timeout = _FIRST_TIMEOUT
    while True:
        held: list[Any] = []
        try:
            # `extend` runs no bytecode, so Ctrl-C can't fall between taking a lock and noting it.
            held.extend(filter(methodcaller("acquire"), locks[:1]))
            held.extend(itertools.takewhile(methodcaller("acquire", True, timeout), locks[1:]))
        except BaseException:
            _release_all(held)
            raise
        if len(held) == len(locks):
            return
        _release_all(held)
        locks, timeout = [locks[len(held)], *held, *locks[len(held) + 1 :]], 2 * timeout


def _release_all(locks: list[Any]) -> None:
    for lock in locks:
        lock.release()


def _before_fork() -> None:
    # Waiting for calls in flight gives the child whole weights, and no lock without an owner.
    while True:
        with _registry:
            locks = [*_newest_first(_ages), _registry]
        _acquire_all(locks)
        # A lock that was made meanwhile is most often free. If it isn't, wait for it too.
        new = set(_ages).difference(locks)
        taken = [lock for lock in new if lock.acquire(False)]
        if len(taken) == len(new):
            _held_for_fork[:] = locks + taken
            return
        _release_all(locks + taken)


def _after_fork() -> None:
    locks, _held_for_fork[:] = _held_for_fork[:], []
    _release_all(locks)


def _in_child() -> None:
    for lock in _held_for_fork:
        if isinstance(lock, Lock):  # The other threads' reads don't go on here.
            lock.readers.intersection_update([each for each in lock.readers if each.is_ours])
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
