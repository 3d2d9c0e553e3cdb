"""From what a loss or a metric returns to its means, with masks and sample weights."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from dunnock.graph.node import ancestors
from dunnock.graph.types import Samples, ShapeError, Steps, require
from dunnock.ops import arithmetic, leaves, sequences, shapes
from dunnock.ops.tensor import Operand, Tensor
from dunnock.training.losses.masking import split_mask

Name = str | None  # A loss that isn't a dict is one term with no name.


class Term(NamedTuple):
    """Values for each sample or step, and perhaps a mask with as many axes."""

    values: Tensor
    kept: Tensor | None

    @property
    def size(self) -> Tensor:
        """What its mean is over: the rows or, if it has a mask, the values that are kept."""
        if self.kept is not None and self.values.ndim:
            return shapes.broadcast_to(self.kept, self.values.shape).sum().astype("int64")
        return leaves.asarray(self.values.shape[0] if self.values.ndim else Samples(), "int64")

    @property
    def is_shared(self) -> bool:
        """Whether no sample affects it, as with a term of `dn.Shared` rows alone."""
        return not any(node.rows for node in ancestors(x.node for x in self if x is not None))

    def mean(self, weights: Tensor | None) -> Tensor:
        """The mean of the values, each times its row's weight."""
        values = self.values if self.values.is_float else self.values.astype(float)
        if self.kept is None:
            values = values.mean(range(1, values.ndim))
        if weights is not None:
            weights = sequences.per_row(self._for_each_row(weights), values)
            values *= weights if self.kept is None else arithmetic.where(self.kept, weights, 0)
        if self.kept is not None:
            values = arithmetic.where(self.kept, values, 0)
        # With no axes, the mean was taken already.
        return values.sum() / arithmetic.maximum(self.size, 1) if values.ndim else values

    def _for_each_row(self, weights: Tensor) -> Tensor:
        require(
            weights.type.row_size == 1, f"Expected one weight for each row, got {weights.shape}."
        )
        weights, shape = weights.reshape(weights.shape[0]), self.values.shape
        if isinstance(self.values.rows, Steps) and isinstance(weights.rows, Samples):
            return sequences.spread(weights, self.values)
        require(shape, "With sample weights, return a value for each sample, not their mean.")
        if shapes.common_extent([shape[0], weights.rows]) is None:
            raise ShapeError(f"The loss has shape {shape}, but its weights {weights.shape}.")
        return weights


def as_term(values: Any, what: str) -> Term:
    if not isinstance(values, Tensor):
        raise TypeError(
            f"The {what} must return a tensor with one value per sample, not {values!r}."
        )
    return Term(*split_mask(values))


def as_terms(returned: Any) -> dict[Name, Term]:
    if not isinstance(returned, Mapping) or not returned:
        return {None: as_term(returned, "loss")}
    for name in returned:
        if not isinstance(name, str) or name in ("loss", "skipped"):
            raise ValueError(f"A term of the loss needs a name of its own, unlike {name!r}.")
    return {name: as_term(each, f"loss's term {name!r}") for name, each in returned.items()}


def means_of(terms: Mapping[Name, Term], weights: Tensor | None) -> dict[Name, Tensor]:
    """Each term's mean. Sample weights apply to all the terms but the shared ones."""
    shared = [name for name, term in terms.items() if weights is not None and term.is_shared]
    require(
        len(shared) < len(terms),
        "The loss doesn't depend on the samples, so their weights would have no effect.",
    )
    return {name: term.mean(None if name in shared else weights) for name, term in terms.items()}


def by_count(terms: Mapping[Name, Term]) -> list[list[Name]]:
    """The terms in groups whose means are over the same count, in any batch."""
    groups: dict[Hashable, list[Name]] = {}
    for name, (values, kept) in terms.items():
        rows = values.shape[0] if values.ndim else Samples()
        groups.setdefault(rows if kept is None else (name,), []).append(name)
    return list(groups.values())


def count_skipped(terms: Mapping[Name, Term]) -> Operand:
    """How many samples, steps or values some term leaves out, in the units of its mask."""
    masks: dict[Hashable, Tensor] = {}
    for values, kept in terms.values():
        if kept is not None and values.ndim:
            own = shapes.broadcast_to(~kept, (values.shape[0], *kept.shape[1:]))
            masks[own.shape] = masks[own.shape] | own if own.shape in masks else own
    return sum(each.sum() for each in masks.values())
