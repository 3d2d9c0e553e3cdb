"""Tensor contraction, and the functions built on it: matmul, einsum, dot and outer."""

from __future__ import annotations

import string
from dataclasses import dataclass
from typing import Any

from dunnock.graph.batch import Batch
from dunnock.graph.types import FLOATS, Array, ShapeError, Type, require
from dunnock.ops import arithmetic, shapes
from dunnock.ops.primitive import Linear
from dunnock.ops.tensor import Operand, Tensor


@dataclass(frozen=True)
class Contract(Linear):
    """`einsum("left,right->result")`, where each letter is in at least two of the three.

    Both transposes are contractions too, so the rows of a batch never have to leave axis 0.
    """

    name = "contract"
    left: str
    right: str
    result: str

    def infer(self, left: Type, right: Type) -> Type:
        terms = (self.left, self.right, self.result)
        letters = "".join(terms)
        require(
            all(len(set(term)) == len(term) for term in terms)
            and all(c in string.ascii_letters and letters.count(c) > 1 for c in letters)
            and (len(self.left), len(self.right)) == (len(left.shape), len(right.shape))
            and left.dtype == right.dtype
            and left.dtype in FLOATS,
            f"{self.left},{self.right}->{self.result} is no product of {left} and {right}.",
        )
        extents = self.extents(left, right)
        require(
            tuple(extents[c] for c in self.left) == left.shape,
            f"Shapes {left.shape} and {right.shape} disagree on an axis that they share.",
        )
        require(
            sum(not isinstance(extent, int) for extent in extents.values()) <= 1,
            f"A product of {left.shape} and {right.shape} would pair every row with every other.",
        )
        return left.with_shape(tuple(extents[c] for c in self.result))

    def extents(self, left: Any, right: Any) -> dict[str, Any]:
        return dict(zip(self.left + self.right, left.shape + right.shape, strict=True))

    def evaluate(self, batch: Batch, left: Array, right: Array) -> Any:
        equation = f"{self.left},{self.right}->{self.result}"
        return batch.xp.einsum(equation, left, right, optimize=True)  # A matrix product, in BLAS.

    def transpose(self, cotangent: Tensor, position: int, left: Tensor, right: Tensor) -> Tensor:
        if position == 0:
            return Contract(self.result, self.right, self.left)(cotangent, right)
        return Contract(self.left, self.result, self.right)(left, cotangent)


def einsum(equation: str, *operands: Operand) -> Tensor:
    """As `np.einsum`, with an explicit result: `einsum("ni,nj->ij", a, b)`."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    tensors = arithmetic.promote(*operands, accepts=FLOATS)
    require(
        arrow
        and [len(term) for term in terms] == [tensor.ndim for tensor in tensors]
        and all(term == "".join(dict.fromkeys(term)) for term in [*terms, result])
        and set(result) <= set(given) <= {*string.ascii_letters, ","},
        f"{equation!r} doesn't fit shapes {[tensor.shape for tensor in tensors]}. Give each axis "
        "its own letter, and name the result's after '->'.",
    )
    product, letters = tensors[0], terms[0]
    for position, (tensor, term) in enumerate(zip(tensors[1:], terms[1:], strict=True), 2):
        later = result + "".join(terms[position:])
        product, letters = _keep(product, letters, later + term)
        tensor, term = _keep(tensor, term, later + letters)
        if letters and letters[0] == term[:1]:
            leading = shapes.common_extent([product.shape[0], tensor.shape[0]])
            product, tensor = (shapes.with_leading(x, leading) for x in (product, tensor))
        kept = "".join(c for c in dict.fromkeys(later) if c in letters + term)
        product, letters = Contract(letters, term, kept)(product, tensor), kept
    product, letters = _keep(product, letters, result)
    return shapes.transpose(product, [letters.index(c) for c in result])


def _keep(x: Tensor, letters: str, wanted: str) -> tuple[Tensor, str]:
    """Sum over the axes that nothing else mentions."""
    others = [axis for axis, c in enumerate(letters) if c not in wanted]
    return x.sum(others), "".join(c for c in letters if c in wanted)


def matmul(a: Operand, b: Operand) -> Tensor:
    """As `np.matmul`, in floats."""
    a, b = arithmetic.promote(a, b, accepts=FLOATS)
    require(a.ndim and b.ndim, "matmul takes no scalars; use `*`.")
    if shapes.common_extent([a.shape[-1], b.shape[-min(b.ndim, 2)]]) is None:
        raise ShapeError(f"Shapes {a.shape} and {b.shape} can't be multiplied as matrices.")
    if a.ndim > 2 and b.ndim > 2:
        leading = shapes.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (shapes.broadcast_to(x, leading + x.shape[-2:]) for x in (a, b))
    stacked_a, stacked_b = (string.ascii_uppercase[: max(x.ndim - 2, 0)] for x in (a, b))
    row, column = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    stacked = stacked_a or stacked_b
    return einsum(f"{stacked_a}{row}k,{stacked_b}k{column}->{stacked}{row}{column}", a, b)


def dot(a: Operand, b: Operand) -> Tensor:
    """The product of vectors or matrices."""
    a, b = arithmetic.promote(a, b)
    require(b.ndim <= 2, "dot takes a vector or a matrix on the right; use dn.einsum.")
    return matmul(a, b) if a.ndim and b.ndim else a * b


def outer(a: Operand, b: Operand) -> Tensor:
    """As `np.outer`."""
    return shapes.reshape(a, (-1, 1)) * shapes.reshape(b, (1, -1))
