"""Recording what a function does to tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from dunnock.graph.batch import Batch
from dunnock.graph.rewrite import with_rows
from dunnock.graph.types import LayoutError, Type
from dunnock.ops import leaves, scope
from dunnock.ops.tensor import Tensor

Returned = TypeVar("Returned")


@dataclass(frozen=True)
class Trace(Generic[Returned]):
    inputs: list[Tensor]
    returned: Returned
    assumed: scope.Scope


def trace(
    function: Callable[..., Returned],
    types: Sequence[Type],
    float_type: str,
    batch: Batch | None = None,
) -> Trace[Returned]:
    """Call `function` on placeholders of `types`.

    Each sequence input starts with a layout of its own. When the function combines two step by
    step, it is traced again with one layout for both, and every call must then give equal lengths.
    """
    while True:
        inputs = [leaves.placeholder(each) for each in types]
        try:
            with scope.entered(scope.Scope(float_type, batch)) as active:
                return Trace(inputs, function(*inputs), active)
        except LayoutError as error:
            types = _share_layout(types, error)


def _share_layout(types: Sequence[Type], error: LayoutError) -> list[Type]:
    first, second = error.layouts
    # Replace the later input's layout, so that a target takes the network's and not the reverse.
    for layout in reversed(dict.fromkeys(each.rows for each in types)):
        if layout in error.layouts and first.source != second.source and not layout.resizes:
            other = second if layout == first else first
            return [with_rows(each, {layout: other}) for each in types]
    raise error
