"""Other formats broadcast over the batch and time, where our tensors must be given rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dunnock.graph.types import Rows, Samples, Steps
from dunnock.ops import sequences, shapes
from dunnock.ops.tensor import Tensor


def broadcast_rows(tensor: Tensor, rows: Rows | None = None) -> Tensor:
    """`tensor` with these rows, repeated for them if it has none or has one for each sample."""
    if tensor.rows is None:
        return shapes.broadcast_to(tensor, (rows or Samples(), *tensor.shape))
    if isinstance(rows, Steps) and not isinstance(tensor.rows, Steps):
        return sequences.Spread(rows)(tensor)
    return tensor


def common_rows(tensors: Sequence[Tensor]) -> Any:
    """The rows that all of them can be given: steps before samples, and `None` for neither."""
    kinds = [tensor.rows for tensor in tensors if tensor.rows]
    layouts = [rows for rows in kinds if isinstance(rows, Steps)]
    return shapes.common_extent(layouts or kinds)


def with_common_rows(*tensors: Tensor) -> list[Tensor]:
    """The tensors, all with rows if any has them."""
    rows = common_rows(tensors)
    return [broadcast_rows(tensor, rows) if rows else tensor for tensor in tensors]
