"""A block's rows: those of one sequence or, in the graph of a single step, a fixed one."""

from __future__ import annotations

from dunnock.graph.types import NUMBERS, Samples, Steps
from dunnock.ops import arithmetic, leaves, sequences, shapes
from dunnock.ops.tensor import Tensor


def count_of(rows: Steps | int) -> Tensor:
    return leaves.as_tensor(rows).astype("int32")


def times_of(rows: Steps | int) -> Tensor:
    """Each step's position in the block."""
    return leaves.Times(rows)() if isinstance(rows, Steps) else leaves.iota(rows)


def steps_at(x: Tensor, times: Tensor, earlier: Tensor) -> Tensor:
    """A block's steps at `times`, and `earlier` where those are negative."""
    if not x.rows:
        steps = x[0]
    elif times.rows:
        steps = sequences.take_steps(x, times)
    else:
        steps = only_row(sequences.take_steps(x, for_the_block(times)))
    is_new = (times >= 0).reshape(*times.shape, *(1,) * (x.ndim - 1))
    return arithmetic.where(is_new, steps, earlier)


def last_of(x: Tensor, otherwise: Tensor) -> Tensor:
    """A block's last step, if it has one."""
    return steps_at(x, count_of(x.shape[0]) - 1, otherwise) if x.rows else x[0]


def for_the_block(x: Tensor) -> Tensor:
    """A fixed value, as the row of the block's one sample."""
    return shapes.broadcast_to(x, (Samples(), *x.shape))


def only_row(x: Tensor) -> Tensor:
    return (x if x.dtype in NUMBERS else x.astype("int32")).sum(0).astype(x.dtype)
