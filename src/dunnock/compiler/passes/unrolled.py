"""Factorisations of small matrices, written out element by element.

Each element is a tensor over the whole stack, so a factorisation fuses into a kernel whose vector
lanes, or GPU threads, each hold one matrix. A choice of pivot is a `where`, not a branch.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable

import numpy as np

from dunnock.ops import leaves, shapes
from dunnock.ops.arithmetic import maximum, sqrt, where
from dunnock.ops.tensor import Tensor

Grid = list[list[Tensor]]  # Rows of blocks that are one element high.

# Jacobi's method converges quadratically. These sweeps, by size, reach the rounding error.
_SWEEPS = {"float32": (0, 0, 1, 4, 5), "float64": (0, 0, 1, 5, 7)}


def _rows(a: Tensor) -> list[Tensor]:
    return shapes.split(a, a.shape[-2], -2)


def _elements(a: Tensor) -> Grid:
    return [shapes.split(row, a.shape[-1], -1) for row in _rows(a)]


def _joined(grid: Grid) -> Tensor:
    return shapes.concatenate([shapes.concatenate(row, -1) for row in grid], -2)


def _identity(height: int, width: int, like: Tensor) -> Grid:
    return [[leaves.full_like(like, int(i == j)) for j in range(width)] for i in range(height)]


def _less_products(start: Tensor, left: Iterable[Tensor], right: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.sub, map(operator.mul, left, right), start)


def _exchange_if(condition: Tensor, grid: Grid, first: int, second: int) -> None:
    pairs = [*zip(grid[first], grid[second], strict=True)]
    grid[first] = [where(condition, b, a) for a, b in pairs]
    grid[second] = [where(condition, a, b) for a, b in pairs]


def _scale(elements: Iterable[Tensor]) -> Tensor:
    """What to divide by, so that the squares neither overflow nor vanish."""
    largest = functools.reduce(maximum, map(abs, elements))
    return where(largest == 0, 1, largest)


def cholesky(a: Tensor) -> Tensor:
    grid = _elements(a)
    for i, row in enumerate(grid):
        for j in range(i + 1):
            rest = _less_products(row[j], row[:j], grid[j][:j])
            row[j] = sqrt(rest) if i == j else rest / grid[j][j]
        row[i + 1 :] = map(leaves.zeros_like, row[i + 1 :])
    return _joined(grid)


def solve_triangular(a: Tensor, b: Tensor, *, lower: bool) -> Tensor:
    return _substituted(_elements(a), _rows(b), lower=lower)


def _substituted(triangle: Grid, rows: list[Tensor], *, lower: bool) -> Tensor:
    known: dict[int, Tensor] = {}
    for i in range(len(rows))[:: 1 if lower else -1]:
        rest = _less_products(rows[i], (triangle[i][j] for j in known), known.values())
        known[i] = rest / triangle[i][i]
    return shapes.concatenate([known[i] for i in range(len(rows))], -2)


def _eliminate(grid: Grid) -> Tensor:
    """Gaussian elimination with partial pivoting, in place. It gives the permutation's sign."""
    sign = leaves.ones_like(grid[0][0])
    for i in range(len(grid)):
        for below in range(i + 1, len(grid)):
            larger = abs(grid[below][i]) > abs(grid[i][i])
            _exchange_if(larger, grid, i, below)
            sign = where(larger, -sign, sign)
        pivot = where(grid[i][i] == 0, 1, grid[i][i])
        for row in grid[i + 1 :]:
            multiple = row[i] / pivot
            row[i + 1 :] = (row[j] - multiple * grid[i][j] for j in range(i + 1, len(row)))
    return sign


def solve(a: Tensor, b: Tensor) -> Tensor:
    grid = [[*row, right] for row, right in zip(_elements(a), _rows(b), strict=True)]
    _eliminate(grid)
    return _substituted(grid, [row[-1] for row in grid], lower=False)


def pivots(a: Tensor) -> list[Tensor]:
    """Numbers whose product is the determinant."""
    sign = _eliminate(grid := _elements(a))
    return [sign * grid[0][0], *(grid[i][i] for i in range(1, len(grid)))]


def spectrum(a: Tensor) -> Tensor:
    """The cyclic Jacobi method, with Rutishauser's formulas for a rotation."""
    grid, size = _elements(a), a.shape[-1]
    scale = _scale(itertools.chain(*grid))
    grid = [[x / scale for x in row] for row in grid]
    vectors, zero = _identity(size, size, scale), leaves.zeros_like(scale)
    pairs = [*itertools.combinations(range(size), 2)]
    for p, q in pairs * _SWEEPS[a.dtype][size]:
        off, half = grid[p][q], 0.5 * (grid[q][q] - grid[p][p])
        radius = sqrt(half * half + off * off + float(np.finfo(a.dtype).tiny))
        tangent = off / where(half < 0, half - radius, half + radius)
        cosine = 1 / sqrt(1 + tangent * tangent)
        sine, shift = tangent * cosine, tangent * off
        diagonal = grid[p][p] - shift, grid[q][q] + shift
        for rows in (grid, vectors):
            columns = [*zip(rows[p], rows[q], strict=True)]
            rows[p] = [cosine * x - sine * y for x, y in columns]
            rows[q] = [sine * x + cosine * y for x, y in columns]
        for n, row in enumerate(grid):
            row[p], row[q] = grid[p][n], grid[q][n]
        (grid[p][p], grid[q][q]), grid[p][q], grid[q][p] = diagonal, zero, zero
    found = [[*vector, grid[n][n] * scale] for n, vector in enumerate(vectors)]
    for p, q in pairs:
        _exchange_if(found[q][-1] < found[p][-1], found, p, q)
    return _joined([[*column] for column in zip(*found, strict=True)])


def qr(a: Tensor) -> Tensor:
    """Householder's reflections, with LAPACK's signs."""
    r, (height, width) = _elements(a), a.shape[-2:]
    q, reflections = _identity(height, width, r[0][0]), []
    for j in range(min(width, height - 1)):
        scale = _scale(row[j] for row in r[j:])
        first, *rest = (row[j] / scale for row in r[j:])
        below = functools.reduce(operator.add, (x * x for x in rest))
        length = sqrt(first * first + below)
        lead = first + (signed := where(first < 0, -length, length))
        weight = where(below == 0, 0, 1 / (lead * signed))
        reflections.append(([lead, *rest], weight))
        _reflect(r, *reflections[-1])
        for row in r[j + 1 :]:
            row[j] = leaves.zeros_like(first)
    for reflection in reversed(reflections):
        _reflect(q, *reflection)
    return _joined(q + r[:width])


def _reflect(grid: Grid, normal: list[Tensor], weight: Tensor) -> None:
    """Subtract `weight * outer(normal, normal)` times the trailing block that `normal` spans."""
    first = len(grid) - len(normal)
    for j in range(first, len(grid[0])):
        terms = (x * row[j] for x, row in zip(normal, grid[first:], strict=True))
        along = weight * functools.reduce(operator.add, terms)
        for x, row in zip(normal, grid[first:], strict=True):
            row[j] = row[j] - along * x
