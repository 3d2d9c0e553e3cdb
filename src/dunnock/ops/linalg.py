"""Linear algebra on the last two axes, for matrices of size up to 1,024.

Leading axes are a stack of matrices. A matrix that has no such factor or inverse raises.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dunnock.graph.types import FLOATS, require
from dunnock.ops import aggregates, arithmetic, arranging, matrices, shapes
from dunnock.ops.arithmetic import where
from dunnock.ops.tensor import Axes, Operand, Tensor
from dunnock.system.pickling import publish

__all__ = ["cholesky", "det", "eigh", "inv", "norm", "qr", "slogdet", "solve", "solve_triangular"]


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


def _matrices(a: Operand) -> Tensor:
    [a] = arithmetic.promote(a, accepts=FLOATS)
    require(a.ndim >= 2, f"Expected a matrix or a stack of them, not a shape of {a.shape}.")
    return shapes.with_fixed(a, a.ndim - 2, "be a matrix's rows")


def _square(a: Operand) -> Tensor:
    a = _matrices(a)
    matrices.MatrixOp().infer(a.type)
    return a


def _symmetric(a: Operand, *, mean: bool, upper: bool) -> Tensor:
    a = _square(a)
    if mean:
        return 0.5 * a + 0.5 * a.mT
    return where(arranging.diagonal_numbers(a) > 0, *((a, a.mT) if upper else (a.mT, a)))


def cholesky(a: Operand, *, upper: bool = False, symmetrize_input: bool = True) -> Tensor:
    """The lower triangle `L` with `L @ L.mT == a`, or with `upper` its transpose.

    `a` must be positive definite. It is averaged with its transpose, unless `symmetrize_input` is
    false: then only the triangle that the result has is read.
    """
    a = _symmetric(a, mean=symmetrize_input, upper=upper)
    factor = matrices.positive_definite(matrices.Cholesky()(a))
    return factor.mT if upper else factor


def _solved(op: matrices.Solver, a: Tensor, b: Tensor, *, vector: bool) -> Tensor:
    given, b = b, b[..., None] if vector else b
    require(b.ndim >= 2, "The right-hand side must be a vector or a matrix, not a scalar.")
    b = shapes.with_fixed(b, b.ndim - 2, "be a matrix's rows")
    require(
        a.shape[-1] == b.shape[-2],
        f"Matrices of shape {a.shape} don't fit a right-hand side of shape {given.shape}. For a "
        "stack of vectors, give b[..., None].",
    )
    stack = shapes.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    b = shapes.broadcast_to(b, stack + b.shape[-2:])
    if a.ndim == 2 and not b.rows:
        x = op.with_one_matrix(a, b)
    else:
        x = op(shapes.broadcast_to(a, stack + a.shape[-2:]), b)
    return shapes.with_leading(x[..., 0] if vector else x, None if stack else given.rows)


def solve(a: Operand, b: Operand) -> Tensor:
    """The `x` with `a @ x == b`, by LU with partial pivoting. A `b` of one axis is a vector."""
    a, b = arithmetic.promote(a, b, accepts=FLOATS)
    return _solved(matrices.Solve(), matrices.invertible(_square(a)), b, vector=b.ndim == 1)


def solve_triangular(
    a: Operand,
    b: Operand,
    *,
    lower: bool = False,
    trans: int | str = 0,
    unit_diagonal: bool = False,
) -> Tensor:
    """As `solve`, reading only the upper or the `lower` triangle of `a`.

    With `trans=1` or `"T"` it solves `a.mT @ x == b`. A `b` with one axis fewer than `a` is a stack
    of vectors.
    """
    require(trans in (0, 1, 2, "N", "T", "C"), f"trans is 0 or 1, 'N' or 'T'; not {trans!r}.")
    a, b = arithmetic.promote(a, b, accepts=FLOATS)
    a = _square(a)
    if unit_diagonal:
        a = where(arranging.on_diagonal(a), 1, a)
    a = matrices.invertible_triangle(a, "The triangular matrix is singular: its diagonal has a 0")
    if trans not in (0, "N"):
        a, lower = a.mT, not lower
    return _solved(matrices.SolveTriangular(bool(lower)), a, b, vector=b.ndim in (1, a.ndim - 1))


def inv(a: Operand) -> Tensor:
    """The inverse."""
    return matrices.inverse(_square(a))


def det(a: Operand) -> Tensor:
    """The determinant. That of a singular matrix is 0, and still has a gradient."""
    return matrices.Determinant("value")(_square(a))


def slogdet(a: Operand) -> SlogdetResult:
    """`(sign, logabsdet)` of the determinant, which can't overflow; `(0, -inf)` if it is 0."""
    a = _square(a)
    return SlogdetResult(matrices.Determinant("sign")(a), matrices.Determinant("log")(a))


def eigh(a: Operand, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """`(eigenvalues, eigenvectors)` of a symmetric matrix: ascending, and as columns.

    `a` is averaged with its transpose, unless `symmetrize_input` is false: then only its triangle
    `UPLO`, "L" or "U", is read. A derivative that moves a repeated eigenvalue's vectors raises.
    """
    require(UPLO in (None, "L", "U"), f"UPLO is 'L' or 'U', not {UPLO!r}.")
    a = _symmetric(a, mean=symmetrize_input, upper=UPLO == "U")
    spectrum = matrices.Spectrum()(arithmetic.stop_gradient(a))
    values, vectors = (matrices.EigenPart(each)(a, spectrum) for each in (False, True))
    # Each algorithm gives its own signs. An irregular direction settles them for all back ends.
    direction = np.cos(np.arange(a.shape[-1]) ** 2)[:, None]
    side = (vectors * direction).sum(-2, keepdims=True)
    return EighResult(values[..., 0, :], where(side < 0, -vectors, vectors))


def qr(a: Operand, mode: str = "reduced") -> QRResult | Tensor:
    """`(Q, R)`, with orthonormal columns and upper triangular, as `np.linalg.qr` gives them.

    The mode "complete" makes `Q` square, and "r" gives only `R`.
    """
    modes = "reduced", "complete", "r"
    require(mode in modes, f"The mode is one of {', '.join(modes)}; not {mode!r}.")
    a = _matrices(a)
    height, width = a.shape[-2:]
    missing = max(height - width, 0) if mode == "complete" else 0
    tall = shapes.pad_axis(a[..., :height], a.ndim - 1, 0, missing)
    q, r = matrices.QR.factors(matrices.QR()(tall))
    r = shapes.concatenate([r, q.mT @ a[..., height:]], -1) if width > height else r[..., :width]
    return r if mode == "r" else QRResult(q, r)


def norm(x: Operand, ord: Operand = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """As `np.linalg.norm`, for the norms of vectors and the Frobenius norm."""
    return aggregates.linalg_norm(x, ord, axis, keepdims)


# What `np.linalg`'s functions do to a tensor, where their defaults differ from their namesakes'.


def linalg_cholesky(a: Operand, *, upper: bool = False) -> Tensor:
    return cholesky(a, upper=upper, symmetrize_input=False)


def linalg_eigh(a: Operand, UPLO: str = "L") -> EighResult:
    return eigh(a, UPLO, symmetrize_input=False)


def linalg_diagonal(x: Operand, *, offset: int = 0) -> Tensor:
    return arranging.diagonal(x, offset, -2, -1)


def linalg_trace(x: Operand, *, offset: int = 0) -> Tensor:
    return arranging.trace(x, offset, -2, -1)


publish("dunnock.linalg", globals(), SlogdetResult, EighResult, QRResult)
