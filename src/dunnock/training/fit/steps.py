"""The inner loop of `fit`: steps that run synchronously, or are queued to keep a GPU busy."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

from dunnock.graph.types import Array
from dunnock.ops.control import LocatedError
from dunnock.training.fit.batches import renumbered
from dunnock.training.fit.loaders import Arguments
from dunnock.training.stepper import EmptyBatchError, QueuedStep

Batches = Iterable[tuple[Arguments, Array | int]]
StepResults = Generator[tuple[int, Any], None, None]  # Each update's batches and any loss.
Start = Callable[..., QueuedStep | None]  # Takes the previous queued step, and a batch.


def one_by_one(
    step: Callable[..., Any], batches: Batches, on_empty: Callable[[int], None]
) -> StepResults:
    for arguments, place in batches:
        try:
            loss = step(*arguments)
        except EmptyBatchError:  # Its sequences are all empty.
            on_empty(1)
            loss = None
        except LocatedError as error:
            raise renumbered(error, place) from None
        yield 1, loss


def queued(
    start: Start, step: Callable[..., Any], batches: Batches, on_empty: Callable[[int], None]
) -> StepResults:
    """As `one_by_one`, with the same updates and the same errors, but it may give no losses.

    A step that fails halts those behind it. Its error is raised when the queue is next looked at,
    which is when it is full, and then only the older half is waited for.
    """
    queue = _Queue()
    try:
        for arguments, place in batches:
            try:
                started = start(queue[-1][0] if queue else None, *arguments)
            except LocatedError as error:
                raise renumbered(error, place) from None
            if started is None:
                queue.settle(len(queue))
                yield from one_by_one(step, [(arguments, place)], on_empty)
                continue
            queue.append((started, place))
            if len(queue) >= started.call.room:
                queue.settle(len(queue) - started.call.room // 2)
            yield 1, None
        queue.settle(len(queue))
    except Exception:
        queue.settle(len(queue))  # An earlier batch's error comes first.
        raise
    finally:  # Only Ctrl-C leaves steps here. Later reads are ordered after them, so don't wait.
        for each, _ in reversed(queue):
            each.call.cancel()


class _Queue(deque[tuple[QueuedStep, Array | int]]):
    def settle(self, count: int) -> None:
        """Wait for the oldest steps, and raise if one has failed."""
        if count:
            self[count - 1][0].call.wait()
        for _ in range(count):
            step, place = self.popleft()
            step.call.wait(is_over=True)
            if step.call.failure():
                self.clear()  # The GPU skips every step after a failed one.
            try:
                step.check()
            except LocatedError as error:
                raise renumbered(error, place) from None
