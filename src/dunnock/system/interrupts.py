"""Deferring and redirecting Ctrl-C."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_SIGACTION_BYTES = 256  # More than any system's `struct sigaction`.
_RESEND_SECONDS = 0.01


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C until the end of a few lines that must happen together."""
    received: list[Any] = []
    handler = signal.getsignal(signal.SIGINT)
    try:
        with _handled_by(lambda *arguments: received.append(arguments)):
            yield
    finally:
        if received and callable(handler):
            handler(*received.pop())


@contextlib.contextmanager
def resending_interrupts() -> Iterator[None]:
    """For finalisers and fork hooks, whose exceptions Python ignores: send a Ctrl-C there again."""
    try:
        yield
    except KeyboardInterrupt:
        threading.Timer(_RESEND_SECONDS, _thread.interrupt_main).start()


def finalize(owner: object, release: Callable[..., object], *arguments: object) -> None:
    """Call `release(*arguments)` when `owner` is collected, but not at exit."""

    def run() -> None:
        with resending_interrupts(), uninterrupted():
            release(*arguments)

    weakref.finalize(owner, run).atexit = False


@contextlib.contextmanager
def raising_interrupts() -> Iterator[None]:
    """Raise `KeyboardInterrupt` in place of the error that a library turns Ctrl-C into."""
    received: list[KeyboardInterrupt] = []

    def handle(*_: object) -> None:
        received.append(KeyboardInterrupt())
        raise received[-1]

    with replacing_default_handler(handle):
        try:
            yield
        except Exception:
            if received:
                raise received[0] from None
            raise


@contextlib.contextmanager
def replacing_default_handler(handler: Callable[..., object]) -> Iterator[None]:
    """Give Ctrl-C to `handler`, where it would otherwise raise `KeyboardInterrupt` in here."""
    ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with _handled_by(handler) if ours else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _handled_by(handler: Callable[..., object]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or not callable(previous := signal.getsignal(signal.SIGINT)):
        yield
        return
    try:
        _set_python_handler(handler)
        yield
    finally:
        _set_python_handler(previous)


def _set_python_handler(handler: Callable[..., object]) -> None:
    """As `signal.signal`, but a handler that C code has put in front of Python's stays there."""
    if sys.platform == "win32":  # There, C code adds console handlers, which this leaves alone.
        signal.signal(signal.SIGINT, handler)
        return
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    ctypes.pythonapi.sigaction(signal.SIGINT, None, action)
    try:
        signal.signal(signal.SIGINT, handler)
    finally:
        ctypes.pythonapi.sigaction(signal.SIGINT, action, None)
