"""Deferring and redirecting Ctrl-C."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C until the end of a few lines that must happen together."""
    received: list[int] = []
    try:
        with _handled_by(lambda number, _: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(signal.SIGINT)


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
    if not in_main_thread or not signal.getsignal(signal.SIGINT):
        yield
        return
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
