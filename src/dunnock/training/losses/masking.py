"""Masked losses, and how a mask passes through arithmetic on them."""

from __future__ import annotations

from dunnock.compiler.canonical import same_values
from dunnock.graph.node import Node, ancestors, between
from dunnock.graph.rewrite import substitute
from dunnock.graph.types import Samples, ShapeError, Steps, require
from dunnock.ops import arithmetic, leaves, reductions, sequences, shapes
from dunnock.ops.elementwise import Pointwise, Where
from dunnock.ops.tensor import Axes, Operand, Tensor
from dunnock.training.losses.mask_propagation import propagate_mask

# A `Masked` is a `where` with this very instance as its op, so its mask is found after arithmetic.
_MASKING = Where()


class Masked(Tensor):
    """Losses of which only those where `kept` holds count towards the mean. The rest are zero.

    `kept` has a value for each sample, step, position or output, and broadcasts. What it leaves
    out has no effect, even a NaN target or a label that is out of range. Elementwise arithmetic
    keeps the mask, as do the methods `sum` and `mean`, and anything else is refused.
    """

    __slots__ = ("kept",)

    def __init__(self, values: Operand, kept: Operand) -> None:
        values, kept = _aligned(leaves.as_tensor(values), _unmarked(leaves.asarray(kept, "bool")))
        values, earlier = split_mask(values)
        kept = kept if earlier is None else kept & earlier
        self.node, self.kept = _marked(propagate_mask(values, kept), kept), kept

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The sum of what is kept."""
        return self._reduced(_unmarked(self).sum(axis, keepdims=keepdims), axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The mean of what is kept."""
        kept = shapes.broadcast_to(self.kept, self.shape)
        total, count = (x.sum(axis, keepdims=keepdims) for x in (_unmarked(self), kept))
        return self._reduced(total / arithmetic.maximum(count, 1), axis, keepdims)

    def _reduced(self, result: Tensor, axis: Axes, keepdims: bool) -> Tensor:
        if 0 in shapes.as_axes(axis, self.ndim) or not self.ndim:
            return result
        kept = shapes.broadcast_to(self.kept, self.shape)
        return masked_finite(result, reductions.any(kept, axis, keepdims=keepdims))

    def __repr__(self) -> str:
        return f"Masked({self.type})"


def masked_finite(values: Tensor, kept: Tensor) -> Masked:
    """`Masked`, with less work, for values whose derivatives are finite where they are left out."""
    masked = Masked.__new__(Masked)
    masked.node, masked.kept = _marked(values, kept), kept
    return masked


class _Averaged(Tensor):
    """A mean for each row. It remembers its terms, for a mask that has a value for each of them."""

    __slots__ = ("terms",)

    def __init__(self, terms: Tensor) -> None:
        super().__init__(terms.mean(range(1, terms.ndim)).node)
        self.terms = terms


def over_features(values: Tensor) -> Tensor:
    return _Averaged(values)


def split_mask(values: Tensor) -> tuple[Tensor, Tensor | None]:
    """Values as a plain tensor, and the mask of the masked losses that they were made from."""
    markers = {node for node in ancestors([values.node]) if node.op is _MASKING}
    if not markers:
        return values, None
    path = between(markers, [values.node])
    require(
        all(isinstance(node.op, Pointwise | shapes.Broadcast) for node in path),
        "A masked loss went through a reduction or a change of shape, which would count what it "
        "leaves out. Apply dn.losses.Masked last, or use its own .sum() and .mean().",
    )
    first, *others = (shapes.unbroadcast(marker.inputs[0]) for marker in markers)
    require(
        all(same_values(first, other) for other in others),
        "Losses with different masks can't be combined value by value. Return them in a dict, "
        "where each has its own mean.",
    )
    plain = _unmarked(values)
    if path:  # What was combined with them is left out too.
        kept = _with_axes(Tensor(first), plain.ndim)
        return propagate_mask(plain, kept), kept
    return plain, _with_axes(Tensor(first), plain.ndim)


def _marked(values: Tensor, kept: Tensor) -> Node:
    return Node(_MASKING, *arithmetic.where(kept, values, 0).node.inputs)


def _unmarked(x: Tensor) -> Tensor:
    markers = [node for node in ancestors([x.node]) if node.op is _MASKING]
    plain = {marker: Node(Where(), *marker.inputs) for marker in markers}
    return Tensor(*substitute([x.node], plain)) if plain else x


def _aligned(values: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """The values in their full shape, and the mask with as many axes. Rows line up with rows."""
    shapes_given = f"A loss of shape {values.shape} can't take a mask of shape {kept.shape}."
    if isinstance(values, _Averaged) and kept.ndim > 1 and _has_several_in_a_row(kept):
        values = values.terms
    elif isinstance(values, _Averaged) and values.rows and not kept.rows and kept.ndim:
        values = values if shapes.common_extent([values.rows, kept.shape[0]]) else values.terms
    if isinstance(values.rows, Steps) and isinstance(kept.rows, Samples):
        kept = sequences.spread(kept, values)
    if kept.rows or (values.ndim == 1 and kept.shape[:1] == values.shape):
        require(values.ndim, f"{shapes_given} Mask it before taking its mean.")
        lost = kept.shape[values.ndim :]
        require(all(n == 1 for n in lost), f"{shapes_given} Mask it before summing its rows.")
        kept = kept.reshape(*kept.shape[: values.ndim], *(1,) * (values.ndim - kept.ndim))
    try:
        shape = shapes.broadcast_shapes(values.shape, kept.shape)
    except ShapeError as error:
        error.add_note(shapes_given)
        raise
    kept = _with_axes(kept, len(shape))
    kept = shapes.with_leading(kept, shape[0]) if shape else kept
    return shapes.broadcast_to(values, shape), kept


def _has_several_in_a_row(kept: Tensor) -> bool:
    return any(extent != 1 for extent in kept.shape[1:])


def _with_axes(kept: Tensor, ndim: int) -> Tensor:
    return kept.reshape(*(1,) * (ndim - kept.ndim), *kept.shape)
