"""The converters, with checks that a session's program is exact at every size of its open axes.

A model treats each sample as a separate run of the file. A session can't, so it refuses more.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from dunnock.formats.importing.calls import Entry, Initializer, OpCall, Pairwise
from dunnock.formats.importing.extents import varies
from dunnock.formats.importing.values import Value, as_number, elementwise
from dunnock.formats.operators import arithmetic
from dunnock.formats.operators.draws import CONVERTERS as DRAWS
from dunnock.formats.operators.table import convert
from dunnock.formats.rows import with_common_rows
from dunnock.graph.types import Steps, require
from dunnock.ops import control
from dunnock.ops.shapes import broadcast_arrays
from dunnock.ops.tensor import Tensor


class LiteralConverter:
    """Refuses an op that would be wrong at some size, or notes a limit on a length in `longest`."""

    def __init__(self, has_batch: bool) -> None:
        self._has_batch = has_batch
        self.longest: dict[Steps, int] = {}

    def __call__(self, call: OpCall) -> Entry | Sequence[Entry]:
        op_type = call.node.op_type
        if op_type == "Squeeze" and not call.has(1) and "axes" not in call.unread:
            require(not any(map(varies, call.x.shape)), "It would drop an open axis of size 1.")
        if op_type in ("Gather", "GatherND"):
            _check_times(call)
        # An open axis of size 1 would stretch to meet a fixed one, which rows can't do.
        for extents in itertools.zip_longest(*map(reversed, _broadcast_shapes(call)), fillvalue=1):
            kinds = {varies(extent) for extent in extents if extent != 1}
            require(len(kinds) < 2, "A fixed axis meets an open one.")
        y = convert(call)
        if not isinstance(y, Value | Pairwise):
            return y
        if op_type == "Slice":  # `table[:time]` stops at the table's end.
            for old, new in zip(_shape(call.entry(0)), y.shape, strict=True):
                if isinstance(new, Steps) and not varies(old):
                    self.longest[new] = min(self.longest.get(new, old), old)
        if op_type in DRAWS and self._has_batch and isinstance(y, Value):
            require(y.batch is not None, "All the samples must share its draws.")
        return y


def _shape(x: Entry | None) -> tuple[Any, ...]:
    if isinstance(x, Initializer):
        return x.array.shape
    return x.shape if isinstance(x, Value | Pairwise) else ()


def _broadcast_shapes(call: OpCall) -> list[tuple[Any, ...]]:
    op_type, shapes = call.node.op_type, [*map(_shape, call.operands)]
    if op_type == "Expand":
        return [shapes[0], tuple(call.extents(1))]
    if op_type == "MatMul":
        return [shape[:-2] for shape in shapes]
    return shapes if op_type in arithmetic.CONVERTERS and op_type != "CastLike" else []


def _check_times(call: OpCall) -> None:
    """An index past the end of a sequence is an error, where our own op would read zeros."""
    x, is_plain = call.entry(0), call.node.op_type == "Gather"
    if not isinstance(x, Value) or x.time is None:
        return
    known = call.constant(1)
    if known is not None and ((known == 0) | (known == -1)).all():
        return
    require(is_plain, "Its indices into an open axis can't be checked.")
    if x.axis(call.get("axis", 0)) == x.time:
        call.operands = [x, elementwise(_within, call.value(1), as_number(x.shape[x.time]))]


def _within(ids: Tensor, count: Tensor) -> Tensor:
    ids, count = broadcast_arrays(*with_common_rows(ids, count))
    return control.check(ids, (ids >= -count) & (ids < count), "The index {} is out of range")
