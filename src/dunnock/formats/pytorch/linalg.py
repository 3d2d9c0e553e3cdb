"""PyTorch's linear algebra, on the last two axes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from dunnock.formats.importing.values import Value, aligned, expanded
from dunnock.formats.operators.pairwise import broadcast
from dunnock.formats.pytorch.aten import AtenOp, Converter
from dunnock.formats.rows import with_common_rows
from dunnock.ops import arithmetic, arranging, leaves, linalg
from dunnock.ops.tensor import Tensor


def _of_matrices(
    function: Callable[..., Any], t: AtenOp, a: Value, *given: Any, **named: Any
) -> Any:
    """`function` gives matrices, vectors or numbers for each matrix, or a tuple of those."""
    a = a.axes_last(-2, -1)

    def placed(y: Tensor) -> Value:
        return a.with_tensor(y).without(*range(a.ndim + y.ndim - a.tensor.ndim, a.ndim))

    y = function(a.tensor, *given, **named)
    return placed(y) if isinstance(y, Tensor) else [*map(placed, y)]


def _solved(
    function: Callable[..., Tensor], t: AtenOp, a: Value, b: Value, left: bool = True
) -> Value:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return _solved(function, t, a, b.unsqueezed(b.ndim)).squeezed(-1)
    lead = broadcast(a.shape[:-2], b.shape[:-2])
    a, b = (x.axes_last(-2, -1) for x in aligned(*(expanded(x, (*lead, 1, 1)) for x in (a, b))))
    matrices, sides = with_common_rows(a.tensor, b.tensor)
    return b.with_tensor(function(matrices, sides) if left else function(matrices.mT, sides.mT).mT)


def _solve_triangular(
    t: AtenOp, a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    solve = functools.partial(
        linalg.solve_triangular, lower=upper != left, unit_diagonal=unitriangular
    )
    return _solved(solve, t, a, b.with_rank(a.ndim), left)


def _cholesky_solve(t: AtenOp, b: Value, factor: Value, upper: bool = False) -> Value:
    def solve(factor: Tensor, b: Tensor) -> Tensor:
        # PyTorch's gradient is that of the whole factor, though it reads only the triangle.
        whole = factor.mT if upper else factor
        whole = whole + arithmetic.stop_gradient(arranging.tril(whole) - whole)
        return linalg.solve(whole @ whole.mT, b)

    return _solved(solve, t, factor, b.with_rank(factor.ndim))


def _from_triangle(a: Tensor, upper: bool) -> Tensor:
    """PyTorch reads one triangle, and gives the gradient of a symmetric matrix."""
    lower, mean = a.mT if upper else a, (a + a.mT) / 2
    return mean + arithmetic.stop_gradient(
        arranging.tril(lower) + arranging.tril(lower, -1).mT - mean
    )


def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> Tensor:
    return linalg.cholesky(_from_triangle(a, upper), upper=upper)


def _determinant(a: Tensor) -> Tensor:
    """PyTorch's gradient is the determinant times the inverse, which it takes as 0 if singular."""
    y = linalg.det(a)
    return y if a.shape[-1] == 1 else arithmetic.where(y == 0, 0, y)


def _log_determinant(a: Tensor) -> Tensor:
    sign, logarithm = linalg.slogdet(a)
    return arithmetic.where(sign < 0, float("nan"), logarithm)


def _diagonal(t: AtenOp, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    others = [axis for axis in range(x.ndim) if axis not in (x.axis(dim1), x.axis(dim2))]
    x = x.transposed([*others, x.axis(dim1), x.axis(dim2)])
    y: Value = _of_matrices(arranging.diagonal, t, x, offset, -2, -1)
    return y


def _diag_embed(t: AtenOp, x: Value, offset: int = 0) -> Value:
    x = t("Pad", x, [max(offset, 0), max(-offset, 0)], 0, [-1]).unsqueezed(x.ndim - 1)
    y: Value = t(
        "Where", Value.of(leaves.eye(x.extent(-1), "bool", k=offset)), x, *t.like_result(0)
    )
    return y


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("cholesky", "linalg_cholesky"), _cholesky),
    **dict.fromkeys(("det", "linalg_det"), _determinant),
    **dict.fromkeys(("inverse", "linalg_inv"), linalg.inv),
    **dict.fromkeys(("linalg_slogdet", "slogdet"), linalg.slogdet),
    "linalg_eigh": lambda a, UPLO="L": linalg.eigh(_from_triangle(a, UPLO == "U")),
    "linalg_eigvalsh": lambda a, UPLO="L": linalg.eigh(_from_triangle(a, UPLO == "U"))[0],
    "linalg_qr": linalg.qr,
    "logdet": _log_determinant,
    "trace": arranging.trace,
}
CONVERTERS: dict[str, Converter] = {
    **{name: functools.partial(_of_matrices, function) for name, function in _FUNCTIONS.items()},
    "cholesky_solve": _cholesky_solve,
    "diag": lambda t, x, diagonal=0: (_diag_embed if x.ndim == 1 else _diagonal)(t, x, diagonal),
    "diag_embed": _diag_embed,
    "diagonal": _diagonal,
    "linalg_diagonal": lambda t, x, offset=0, dim1=-2, dim2=-1: _diagonal(t, x, offset, dim1, dim2),
    "linalg_solve": functools.partial(_solved, linalg.solve),
    "linalg_solve_triangular": _solve_triangular,
}
