"""Tensor contraction, and the functions built on it: matmul, einsum, dot and outer."""

from __future__ import annotations

import math
import string
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Node
from dunnock.graph.types import FLOATS, NUMBERS, Array, Rows, ShapeError, Type, require
from dunnock.ops import arithmetic, reductions, shapes
from dunnock.ops.primitive import Linear
from dunnock.ops.tensor import Operand, Tensor


@dataclass(frozen=True)
class Contract(Linear):
    """`einsum("left,right->result")`, where each letter is in at least two of the three.

    Both transposes are contractions too, so the rows of a batch never have to leave axis 0.
    """

    name = "contract"
    narrowed_to: ClassVar[str] = ""  # The type in which a subclass multiplies, if it is narrower.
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
            sum(isinstance(extent, Rows) for extent in extents.values()) <= 1,
            f"A product of {left.shape} and {right.shape} would pair every row with every other.",
        )
        return left.with_shape(tuple(extents[c] for c in self.result))

    def extents(self, left: Any, right: Any) -> dict[str, Any]:
        return dict(zip(self.left + self.right, left.shape + right.shape, strict=True))

    def evaluate(self, batch: Batch, left: Array, right: Array) -> Any:
        equation = f"{self.left},{self.right}->{self.result}"
        return np.einsum(equation, left, right, optimize=True)  # A matrix product, in BLAS.

    def transpose(self, cotangent: Tensor, position: int, left: Tensor, right: Tensor) -> Tensor:
        if position == 0:
            return type(self)(self.result, self.right, self.left)(cotangent, right)
        return type(self)(self.left, self.result, self.right)(left, cotangent)

    def term_by_term(self, left: Tensor, right: Tensor) -> Tensor:
        """The same result as `sum(left * right)`, which integers have too."""
        self.infer(*(Type("float32", x.shape) for x in (left, right)))
        extents = self.extents(left, right)

        def size(term: str) -> int:
            return math.prod(n if isinstance(n := extents[c], int) else 2 for c in term)

        # With nothing to sum, a product in the result's own shape can fuse with its user.
        sums = any(extent != 1 and c not in self.result for c, extent in extents.items())
        larger = max(self.left, self.right, key=size)
        order = dict.fromkeys(larger + self.left + self.right if sums else self.result)
        letters = sorted(order, key=lambda c: not isinstance(extents[c], Rows))

        def aligned(operand: Tensor, term: str) -> Tensor:
            axes = [term.index(c) for c in dict.fromkeys([*letters, *term]) if c in term]
            ordered = shapes.transpose(operand, axes)
            return ordered.reshape([extents[c] if c in term else 1 for c in letters])

        terms = aligned(left, self.left) * aligned(right, self.right)
        summed = tuple(axis for axis, c in enumerate(letters) if c not in self.result)
        total = shapes.squeeze(reductions.Sum(summed)(terms), summed) if summed else terms
        kept = [c for c in letters if c in self.result]
        return shapes.transpose(total, [kept.index(c) for c in self.result])


@dataclass(frozen=True)
class RoundedContract(Contract):
    """A contraction that, with its derivatives, may round its operands to bfloat16."""

    name = "rounded_contract"
    narrowed_to = "bfloat16"


def allow_bfloat16(node: Node) -> Node | None:
    """A rule for `rewrite`."""
    if type(node.op) is not Contract:
        return None
    return Node(RoundedContract(**vars(node.op)), *node.inputs)


def einsum(equation: str, *operands: Operand) -> Tensor:
    """As `np.einsum`, with an explicit result: `einsum("ni,nj->ij", a, b)`."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    tensors = _factors(*operands)
    if "..." in equation and len(terms) == len(tensors):
        terms, result, tensors = _without_ellipses(terms, result, tensors)
    require(
        arrow
        and [len(term) for term in terms] == [tensor.ndim for tensor in tensors]
        and all(term == "".join(dict.fromkeys(term)) for term in [*terms, result])
        and set(result) <= set("".join(terms)) <= set(string.ascii_letters),
        f"{equation!r} doesn't fit shapes {[tensor.shape for tensor in tensors]}. Give each axis "
        "its own letter, and name the result's after '->'.",
    )
    tensors = _with_one_axis_of_samples(terms, result, tensors)
    product, letters = tensors[0], terms[0]
    for position, (tensor, term) in enumerate(zip(tensors[1:], terms[1:], strict=True), 2):
        later = result + "".join(terms[position:])
        product, letters = _keep(product, letters, later + term)
        tensor, term = _keep(tensor, term, later + letters)
        if letters and letters[0] == term[:1]:
            leading = shapes.common_extent([product.shape[0], tensor.shape[0]])
            product, tensor = (shapes.with_leading(x, leading) for x in (product, tensor))
        kept = "".join(c for c in dict.fromkeys(later) if c in letters + term)
        op = Contract(letters, term, kept)
        product = op(product, tensor) if tensor.is_float else op.term_by_term(product, tensor)
        letters = kept
    product, letters = _keep(product, letters, result)
    return shapes.transpose(product, [letters.index(c) for c in result])


def _factors(*operands: Operand) -> list[Tensor]:
    """The operands in one type. Booleans are counted, in floats."""
    tensors = arithmetic.promote(*operands)
    accepted = FLOATS if tensors[0].dtype == "bool" else NUMBERS
    return arithmetic.promote(*tensors, accepts=accepted)


def _without_ellipses(
    terms: list[str], result: str, tensors: list[Tensor]
) -> tuple[list[str], str, list[Tensor]]:
    """Give letters to the axes that "..." stands for, and broadcast them together."""
    spans = {
        number: slice(term.index("..."), term.index("...") + x.ndim - len(term) + 3)
        for number, (term, x) in enumerate(zip(terms, tensors, strict=True))
        if "..." in term
    }
    common = shapes.broadcast_shapes(*(tensors[n].shape[span] for n, span in spans.items()))
    unused = "".join(c for c in string.ascii_letters if c not in "".join(terms))[: len(common)]
    terms, tensors = list(terms), list(tensors)
    for number, span in spans.items():
        x = tensors[number]
        first = len(common) - len(x.shape[span])
        terms[number] = terms[number].replace("...", unused[first:], 1)
        shape = (*x.shape[: span.start], *common[first:], *x.shape[span.stop :])
        tensors[number] = shapes.broadcast_to(x, shape)
    return terms, result.replace("...", unused, 1), tensors


def _with_one_axis_of_samples(terms: list[str], result: str, tensors: list[Tensor]) -> list[Tensor]:
    """Keep one letter as the batch's rows, first in every term. Others become fixed axes."""
    leading = [term[0] for term, x in zip(terms, tensors, strict=True) if x.rows]
    able = [c for c in leading if all(c not in term[1:] for term in [*terms, result])]
    kept = next((c for c in able if c in result), able[0] if able else "")
    pairs = zip(terms, tensors, strict=True)
    return [x if term[:1] == kept else shapes.whole_batch(x) for term, x in pairs]


def _keep(x: Tensor, letters: str, wanted: str) -> tuple[Tensor, str]:
    """Sum over the axes that nothing else mentions."""
    others = [axis for axis, c in enumerate(letters) if c not in wanted]
    return x.sum(others).astype(x.dtype), "".join(c for c in letters if c in wanted)


def matmul(a: Operand, b: Operand) -> Tensor:
    """As `np.matmul`."""
    a, b = _factors(a, b)
    require(a.ndim and b.ndim, "matmul takes no scalars; use `*`.")
    if shapes.common_extent([a.shape[-1], b.shape[-min(b.ndim, 2)]]) is None:
        raise ShapeError(f"Shapes {a.shape} and {b.shape} can't be multiplied as matrices.")
    if a.ndim > 2 and b.ndim > 2:
        leading = shapes.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (shapes.broadcast_to(x, leading + x.shape[-2:]) for x in (a, b))
    stacked_a, stacked_b = (string.ascii_uppercase[: max(x.ndim - 2, 0)] for x in (a, b))
    row, column = "m" if a.ndim > 1 else "", "n" if b.ndim > 1 else ""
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


def tensordot(a: Operand, b: Operand, axes: Any = 2) -> Tensor:
    """As `np.tensordot`."""
    a, b = _factors(a, b)
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    ours, theirs = shapes.as_axes(pairs[0], a.ndim), shapes.as_axes(pairs[1], b.ndim)
    require(len(ours) == len(theirs), f"The axes {axes} aren't in pairs.")
    left, shared = string.ascii_lowercase[: a.ndim], dict(zip(theirs, ours, strict=True))
    right = [left[shared[n]] if n in shared else string.ascii_uppercase[n] for n in range(b.ndim)]
    result = [c for c in [*left, *right] if (c in left) != (c in right)]
    return einsum(f"{left},{''.join(right)}->{''.join(result)}", a, b)


def vecdot(a: Operand, b: Operand, *, axis: int = -1) -> Tensor:
    """As `np.vecdot`."""
    a, b = (shapes.moveaxis(x, axis, -1) for x in (a, b))
    require(
        a.shape[-1] == b.shape[-1], f"Vectors of {a.shape[-1]} and {b.shape[-1]} have no product."
    )
    return (a * b).sum(-1)
