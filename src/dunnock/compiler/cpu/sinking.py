"""Code sinking: a call that expands its operands runs just before its results are needed.

Fusion starts every kernel as early as it can. Work that only the backward pass needs, such as
Winograd's transform of a layer's input, would then be written out to memory and read back.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from dunnock.compiler.buffers import Buffer
from dunnock.compiler.plan import Call, CountedLoop, Timed, TimeLoop


def sink_expanding_calls(work: Sequence[Timed]) -> list[Timed]:
    """The same tasks, in an order that keeps less alive. It goes backwards, so chains move too."""
    later: deque[Timed] = deque()
    for time, task in reversed(work):
        place = 0
        if isinstance(task, Call) and _expands(task):
            place = next((n for n, (_, other) in enumerate(later) if _depends(other, task)), 0)
        if place and later[place][0].is_on_rows:
            later.insert(place, (later[place][0], task))
        else:
            later.appendleft((time, task))
    return list(later)


def _expands(call: Call) -> bool:
    only_rows = all(buffer.type.rows == call.rows for buffer in call.written)
    return bool(call.rows) and only_rows and _row_bytes(call.written) > _row_bytes(call.read)


def _row_bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.row_bytes for buffer in set(buffers) if buffer.type.rows)


def _depends(task: Call | TimeLoop | CountedLoop, call: Call) -> bool:
    """Whether `task` must stay after `call`. A loop may write any of its buffers."""
    used = {view.buffer for view in task.views}
    written = set(task.written) if isinstance(task, Call) else used
    return not (used.isdisjoint(call.written) and written.isdisjoint(call.read))
