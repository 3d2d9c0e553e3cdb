"""Code sinking: a call that expands its operands runs just before its results are needed.

Fusion starts every kernel as early as it can. Work that only the backward pass needs, such as
Winograd's transform of a layer's input, would then be written out to memory and read back.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dunnock.compiler.buffers import Buffer
from dunnock.compiler.plan import Call, Timed


def sink_expanding_calls(work: Sequence[Timed]) -> list[Timed]:
    """The same tasks, in an order that keeps less alive. It goes backwards, so chains move too."""
    places = list(range(len(work)))  # For each task, the one just before which it will run.
    next_use: dict[Buffer, int] = {}
    next_write: dict[Buffer, int] = {}
    for number, (_, task) in reversed(list(enumerate(work))):
        if isinstance(task, Call) and _expands(task):
            limits = [next_use[buffer] for buffer in task.written if buffer in next_use]
            limits += [next_write[buffer] for buffer in task.read if buffer in next_write]
            if limits and work[min(limits)][0].is_on_rows:
                places[number] = min(limits)
        used = [view.buffer for view in task.views]
        written = task.written if isinstance(task, Call) else used  # A loop may write any of them.
        for firsts, buffers in ((next_use, used), (next_write, written)):
            for buffer in buffers:
                firsts[buffer] = min(places[number], firsts.get(buffer, len(work)))
    order = sorted(range(len(work)), key=places.__getitem__)
    return [(work[places[number]][0], work[number][1]) for number in order]


def _expands(call: Call) -> bool:
    only_rows = all(buffer.type.rows == call.rows for buffer in call.written)
    return bool(call.rows) and only_rows and _row_bytes(call.written) > _row_bytes(call.read)


def _row_bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.row_bytes for buffer in set(buffers) if buffer.type.rows)
