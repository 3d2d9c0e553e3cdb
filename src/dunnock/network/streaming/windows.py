"""Windows along time that reach from one block into another. Times count from a block's start."""

from __future__ import annotations

import math

from dunnock.graph.types import Steps
from dunnock.network.streaming.state import Ring, State, count_of, steps_at, times_of
from dunnock.ops import leaves, sequences, shapes
from dunnock.ops.indexing import ScatterAdd, Take
from dunnock.ops.tensor import Tensor

# What a ring buffer's bookkeeping and each lookup in it cost, in elements copied. A history that is
# shorter than that is cheaper to keep in order.
_RING_COST, _TAP_COST = 200, 20


def read_windows(state: State, op: sequences.StepWindows, x: Tensor, times: Tensor) -> Tensor:
    """The steps of `x` at `times`. Those before the block come from a history in the state."""
    size = op.span - 1
    if size * math.prod(x.shape[1:]) > _RING_COST + _TAP_COST * op.size:
        return steps_at(x, times, Ring(state, x, size).at(times))

    leaf, history = state.new(leaves.zeros((size, *x.shape[1:]), x.dtype))
    if not x.rows:
        recent = shapes.concatenate([history, x])
        state.carry(leaf, recent[1:])
        return recent[None, :: op.dilation]
    if not size:
        state.carry(leaf, history)
        return sequences.take_steps(x, times)
    last = count_of(x.shape[0]) + leaves.arange(-size, 0, dtype="int32")
    state.carry(leaf, steps_at(x, last, Take(0)(history, last + size)))
    return steps_at(x, times, Take(0)(history, times + size))


def add_windows(
    state: State, windows: Tensor, times: Tensor, rows: Steps | int, overhang: int
) -> Tensor:
    """Overlap-add into `rows` steps. The state keeps the sums for the `overhang` after them."""
    step = windows.shape[2:]
    if isinstance(rows, Steps):
        y = sequences.ScatterSteps(rows, windows.shape[0])(windows, times)
    else:
        y = ScatterAdd(0, (rows, *step))(windows, times)
    if not overhang:
        return y
    leaf, pending = state.new(leaves.zeros((overhang, *step), windows.dtype))
    later = ScatterAdd(0, pending.shape)(windows, times - count_of(rows))
    state.carry(
        leaf, later + Take(0)(pending, count_of(rows) + leaves.arange(overhang, dtype="int32"))
    )
    return y + Take(0)(pending, times_of(rows))
