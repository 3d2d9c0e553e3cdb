"""The calling convention that losses and metrics share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from dunnock.graph.types import ShapeError
from dunnock.ops import leaves
from dunnock.ops.tensor import Tensor

Score = Callable[..., Any]


def configurable(score: Score) -> Score:
    """Let `score(option=...)`, with no tensors, give the score with that option set."""

    @functools.wraps(score)
    def call(*tensors: Any, **options: Any) -> Any:
        if not tensors:
            return functools.partial(call, **options)
        if len(tensors) != 2 or not isinstance(tensors[0], Tensor) or tensors[1] is None:
            given = "no target" if tensors[-1] is None else repr(tensors)
            raise ShapeError(
                f"{score.__name__} compares one output with one target, but got {given}. "
                "For several outputs, write a loss that picks from them."
            )
        if isinstance(tensors[1], dict):
            raise ShapeError(f"{score.__name__} takes one target, not a dict of them.")
        return score(tensors[0], leaves.as_tensor(tensors[1], tensors[0].dtype), **options)

    return call
