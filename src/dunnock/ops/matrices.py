"""The primitives of `dn.linalg`, each on a stack of matrices.

A derivative comes from the equation that the result satisfies, not from the algorithm, so a back
end may use any algorithm (`compiler/passes/matrices.py`). None of these ops raises: a missing
factor is NaN, and a `Check` beside the op reports it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.types import FLOATS, Array, Type, require
from dunnock.ops import control, leaves, shapes
from dunnock.ops.arithmetic import where
from dunnock.ops.arranging import on_diagonal, tril, triu
from dunnock.ops.primitive import Derivative, Stacked, total
from dunnock.ops.tensor import Tensor

LARGEST = 1024
_LARGEST_BY_MINORS = 4
_TRIANGULAR_BLOCK = 32

Operands = Sequence[Tensor]
Tangents = Sequence[Derivative]


class MatrixOp(Stacked):
    """NumPy's LAPACK runs it, unless a back end has lowered it."""

    runs_in_python = True

    def infer(self, a: Type, *others: Type) -> Type:
        _require_tall(a)
        require(a.shape[-1] == a.shape[-2], f"Expected square matrices, not a shape of {a.shape}.")
        return a


def _require_tall(a: Type) -> None:
    matrices = a.dtype in FLOATS and len(a.row_shape) >= 2
    require(matrices and a.shape[-1] <= a.shape[-2], f"A {a} can't be factored.")
    size = a.shape[-1]
    require(
        not isinstance(size, int) or size <= LARGEST,
        f"dn.linalg takes matrices of size up to {LARGEST:,}, not {size}.",
    )


def _or_nan(function: Callable[..., Array], shape: Sequence[int], *stacks: Array) -> Array:
    """`function` of the stacks, with NaN for each matrix that LAPACK refuses."""
    try:
        return function(*stacks)
    except np.linalg.LinAlgError:
        if stacks[0].ndim == 2:
            return np.full(shape, np.nan)
        return np.stack([_or_nan(function, shape[1:], *each) for each in zip(*stacks, strict=True)])


def positive_definite(factor: Tensor) -> Tensor:
    """A Cholesky factor, checked."""
    valid = (factor > 0) | ~on_diagonal(factor)
    return control.check(factor, valid, "cholesky: the matrix isn't positive definite")


def invertible(a: Tensor) -> Tensor:
    valid = Determinant("sign")(a) != 0
    return control.check(a, valid[..., None, None], "The matrix is singular, so it has no inverse")


def invertible_triangle(a: Tensor, message: str) -> Tensor:
    return control.check(a, (a != 0) | ~on_diagonal(a), message)


def inverse(a: Tensor, *, transposed: bool = False) -> Tensor:
    identity = shapes.broadcast_to(on_diagonal(a).astype(a.dtype), a.shape)
    return Solve(transposed)(invertible(a), identity)


@dataclass(frozen=True)
class Cholesky(MatrixOp):
    """The lower triangle `L` with `L @ L.T == a`, for a symmetric `a`."""

    name = "cholesky"

    def evaluate(self, batch: Batch, a: Array) -> Array:
        return _or_nan(np.linalg.cholesky, a.shape, a)

    # Both rules are from Murray, "Differentiation of the Cholesky decomposition" (2016).
    def tangent(self, result: Tensor, operands: Operands, tangents: Tangents) -> Derivative:
        factor, solve, [moved] = positive_definite(result), SolveTriangular(lower=True), tangents
        assert moved is not None
        return factor @ _lower_half(solve(factor, solve(factor, moved).mT))

    def cotangent(
        self, result: Tensor, operands: Operands, cotangent: Tensor, position: int
    ) -> Derivative:
        upper, solve = positive_definite(result).mT, SolveTriangular(lower=False)
        return solve(upper, solve(upper, _lower_half(upper @ cotangent)).mT)


def _lower_half(x: Tensor) -> Tensor:
    return where(on_diagonal(x), 0.5 * x, tril(x))


class Solver(MatrixOp):
    """(a, b) -> the `x` with `m @ x == b`, where `m` is a linear function of `a`."""

    def infer(self, a: Type, *others: Type) -> Type:
        super().infer(a)
        [b] = others
        require(
            (a.dtype, a.shape[:-1]) == (b.dtype, b.shape[:-1]),
            f"Matrices of shape {a.shape} don't fit right-hand sides of shape {b.shape}.",
        )
        return b

    def matrix(self, a: Tensor) -> Tensor:
        """`m`. The function is its own transpose, so it serves both modes."""
        raise NotImplementedError

    def solve_transposed(self, a: Tensor, b: Tensor) -> Tensor:
        raise NotImplementedError

    def with_one_matrix(self, a: Tensor, b: Tensor) -> Tensor:
        """The solutions where `b` has further leading axes, which become columns of one system."""
        moved = shapes.moveaxis(b, range(b.ndim - a.ndim), range(a.ndim - b.ndim, 0))
        columns = math.prod(moved.shape[a.ndim - 1 :])
        x = self(a, moved.reshape(*a.shape[:-1], columns)).reshape(moved.shape)
        return shapes.moveaxis(x, range(a.ndim - b.ndim, 0), range(b.ndim - a.ndim))

    def tangent(self, result: Tensor, operands: Operands, tangents: Tangents) -> Derivative:
        of_a, of_b = tangents
        moved = total([of_b, None if of_a is None else -(self.matrix(of_a) @ result)])
        assert moved is not None
        return self(operands[0], moved)

    def cotangents(
        self, result: Tensor, operands: Operands, cotangent: Tensor, positions: list[int]
    ) -> list[Derivative]:
        of_b = self.solve_transposed(operands[0], cotangent)
        return [of_b if position else self.matrix(-of_b @ result.mT) for position in positions]


@dataclass(frozen=True)
class Solve(Solver):
    """The gradient solves the `transposed` system, which can then reuse the LU factors."""

    name = "solve"
    transposed: bool = False

    def evaluate(self, batch: Batch, a: Array, b: Array) -> Array:
        return _or_nan(np.linalg.solve, b.shape, a.swapaxes(-1, -2) if self.transposed else a, b)

    def matrix(self, a: Tensor) -> Tensor:
        return a.mT if self.transposed else a

    def solve_transposed(self, a: Tensor, b: Tensor) -> Tensor:
        return Solve(not self.transposed)(a, b)


@dataclass(frozen=True)
class SolveTriangular(Solver):
    """It reads only one triangle of `a`."""

    name = "solve_triangular"
    lower: bool

    def evaluate(self, batch: Batch, a: Array, b: Array) -> Array:
        if self.lower:
            return _back_substituted(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]
        return _back_substituted(a, b)

    def matrix(self, a: Tensor) -> Tensor:
        return tril(a) if self.lower else triu(a)

    def solve_transposed(self, a: Tensor, b: Tensor) -> Tensor:
        return SolveTriangular(not self.lower)(a.mT, b)


def _back_substituted(a: Array, b: Array) -> Array:
    """NumPy has only the general solver, whose cost is cubic, so it gets just the diagonal blocks.

    It never exchanges the rows of an upper triangle.
    """
    if a.shape[-1] <= _TRIANGULAR_BLOCK:
        return _or_nan(np.linalg.solve, b.shape, np.triu(a), b)
    half = a.shape[-1] // 2
    last = _back_substituted(a[..., half:, half:], b[..., half:, :])
    rest = b[..., :half, :] - np.ascontiguousarray(a[..., :half, half:]) @ last
    return np.concatenate([_back_substituted(a[..., :half, :half], rest), last], -2)


@dataclass(frozen=True)
class Determinant(MatrixOp):
    """Its `form` is the "value", the "sign", or the "log" of the absolute value."""

    name = "determinant"
    form: str

    def infer(self, a: Type, *others: Type) -> Type:
        require(self.form in ("value", "sign", "log"), f"A determinant has no {self.form}.")
        return super().infer(a).with_shape(a.shape[:-2])

    def evaluate(self, batch: Batch, a: Array) -> Any:
        return (
            np.linalg.det(a) if self.form == "value" else np.linalg.slogdet(a)[self.form == "log"]
        )

    def tangent(self, result: Tensor, operands: Operands, tangents: Tangents) -> Derivative:
        return None if self.form == "sign" else (self._slope(*operands) * tangents[0]).sum((-2, -1))

    def cotangent(
        self, result: Tensor, operands: Operands, cotangent: Tensor, position: int
    ) -> Derivative:
        return None if self.form == "sign" else self._slope(*operands) * cotangent[..., None, None]

    def _slope(self, a: Tensor) -> Tensor:
        """Cofactors, unlike the determinant times the inverse, exist for a singular matrix too."""
        if self.form == "log":
            return inverse(a, transposed=True)
        size = a.shape[-1]
        if not isinstance(size, int) or size > _LARGEST_BY_MINORS:
            return Cofactors()(a)
        if size <= 1:
            return leaves.ones_like(a)
        others = np.array([np.delete(np.arange(size), n) for n in range(size)])
        minors = self(a[..., others[:, None, :, None], others[None, :, None, :]])
        return minors * (-1.0) ** np.add.outer(range(size), range(size))


@dataclass(frozen=True)
class Cofactors(MatrixOp):
    """The determinant's gradient. Its own derivative needs an invertible matrix."""

    name = "cofactors"

    def evaluate(self, batch: Batch, a: Array) -> Array:
        def by_singular_values(a: Array) -> Array:
            left, values, right = np.linalg.svd(a)
            others = np.where(np.eye(a.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
            sign = np.linalg.slogdet(left @ right)[0]
            return np.asarray(left * (sign[..., None] * others)[..., None, :] @ right)

        return _or_nan(by_singular_values, a.shape, np.where(np.isfinite(a), a, np.nan))

    def tangent(self, result: Tensor, operands: Operands, tangents: Tangents) -> Derivative:
        assert tangents[0] is not None
        return self.cotangent(result, operands, tangents[0], 0)  # A Hessian is symmetric.

    def cotangent(
        self, result: Tensor, operands: Operands, cotangent: Tensor, position: int
    ) -> Derivative:
        slope = inverse(operands[0], transposed=True)
        along = (slope * cotangent).sum((-2, -1), keepdims=True)
        return along * result - result @ cotangent.mT @ slope


@dataclass(frozen=True)
class Spectrum(MatrixOp):
    """A symmetric matrix's eigenvectors as columns, over a row of its ascending eigenvalues.

    It has no derivative. Each `EigenPart` has its own, since eigenvalues have one even where
    eigenvectors have none.
    """

    name = "spectrum"

    def infer(self, a: Type, *others: Type) -> Type:
        return super().infer(a).with_shape((*a.shape[:-2], a.shape[-1] + 1, a.shape[-1]))

    def evaluate(self, batch: Batch, a: Array) -> Array:
        def packed(a: Array) -> Array:
            values, vectors = np.linalg.eigh(a)
            return np.concatenate([vectors, values[..., None, :]], -2)

        return _or_nan(packed, self.infer(Type(a.dtype.name, a.shape)).shape, a)


@dataclass(frozen=True)
class EigenPart(MatrixOp):
    """(a, its spectrum) -> the eigenvectors, or else the row of eigenvalues."""

    name = "eigen_part"
    vectors: bool

    def infer(self, a: Type, *others: Type) -> Type:
        require(others == (Spectrum().infer(a),), f"{others} isn't the spectrum of a {a}.")
        return a if self.vectors else a.with_shape((*a.shape[:-2], 1, a.shape[-1]))

    def of(self, spectrum: Any) -> Any:
        return spectrum[..., :-1, :] if self.vectors else spectrum[..., -1:, :]

    def evaluate(self, batch: Batch, a: Array, spectrum: Array) -> Any:
        return self.of(spectrum)

    def tangent(self, result: Tensor, operands: Operands, tangents: Tangents) -> Derivative:
        vectors = replace(self, vectors=True)(*operands)
        moved = tangents[0] @ vectors
        if self.vectors:
            return vectors @ self._over_gaps(vectors.mT @ moved, operands)
        return (vectors * moved).sum(-2, keepdims=True)

    def cotangent(
        self, result: Tensor, operands: Operands, cotangent: Tensor, position: int
    ) -> Derivative:
        if position:
            return None
        vectors = replace(self, vectors=True)(*operands)
        if self.vectors:
            return vectors @ self._over_gaps(vectors.mT @ cotangent, operands) @ vectors.mT
        return (vectors * cotangent) @ vectors.mT

    def _over_gaps(self, x: Tensor, operands: Operands) -> Tensor:
        values = replace(self, vectors=False)(*operands)
        gaps = values - values.mT
        valid = (gaps != 0) | (x == 0) | on_diagonal(x)
        message = "eigh: the eigenvectors of a repeated eigenvalue have no derivative"
        return where(gaps == 0, 0, control.check(x, valid, message) / where(gaps == 0, 1, gaps))


@dataclass(frozen=True)
class QR(MatrixOp):
    """A matrix (m, n) with m >= n -> its factors `Q` (m, n) over `R` (n, n)."""

    name = "qr"

    def infer(self, a: Type, *others: Type) -> Type:
        _require_tall(a)
        return a.with_shape((*a.shape[:-2], a.shape[-2] + a.shape[-1], a.shape[-1]))

    def evaluate(self, batch: Batch, a: Array) -> Array:
        return np.concatenate(np.linalg.qr(a), -2)

    @staticmethod
    def factors(packed: Tensor) -> list[Tensor]:
        return shapes.split(packed, [packed.shape[-2] - packed.shape[-1]], -2)

    def tangent(self, result: Tensor, operands: Operands, tangents: Tangents) -> Derivative:
        (q, r), [moved] = self._full_rank(result), tangents
        assert moved is not None
        scaled = SolveTriangular(lower=True)(r.mT, moved.mT).mT
        inner = q.mT @ scaled
        upper = triu(inner) + tril(inner, -1).mT  # What is left of `inner` is a rotation of `Q`.
        return shapes.concatenate([scaled - q @ upper, upper @ r], -2)

    def cotangent(
        self, result: Tensor, operands: Operands, cotangent: Tensor, position: int
    ) -> Derivative:
        (q, r), (of_q, of_r) = self._full_rank(result), self.factors(cotangent)
        inner = r @ of_r.mT - of_q.mT @ q
        pulled = of_q + q @ (tril(inner) + tril(inner, -1).mT)
        return SolveTriangular(lower=False)(r, pulled.mT).mT

    def _full_rank(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        q, r = self.factors(packed)
        return q, invertible_triangle(r, "qr: the derivative needs independent columns")
