"""Chooses how each op of `dn.linalg` runs: unrolled, in the CPU's kernel, or in NumPy's LAPACK."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dunnock.compiler.passes import unrolled
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import nested_nodes
from dunnock.graph.types import Array, Type
from dunnock.ops import aggregates, arithmetic, arranging, leaves, matrices, shapes
from dunnock.ops.arithmetic import where
from dunnock.ops.indexing import ScatterAdd, Take
from dunnock.ops.loop import Iterate
from dunnock.ops.primitive import Stacked
from dunnock.ops.scan_bodies import rebuild_through_scans
from dunnock.ops.tensor import Tensor

# Unrolled code grows with the cube of the size, so it goes further only where there is no kernel.
_LARGEST_UNROLLED, _LARGEST_UNROLLED_WITHOUT_KERNEL = 4, 8
_LARGEST_IN_KERNEL = 256  # Beyond this, LAPACK's cache blocking repays the return to Python.


@dataclass(frozen=True)
class Eliminate(Stacked):
    """Row operations on a copy of the last operand. The `method` is one of:

    "lower", "upper": (a, b) -> the solution for that triangle of `a`.
    "cholesky": a -> the upper factor, with arbitrary values below its diagonal.
    "lu": a -> `L` and `U` in one matrix. Any further columns only follow the exchanges of rows.
    """

    name = "eliminate"
    method: str

    def infer(self, *operands: Type) -> Type:
        return operands[-1]

    def evaluate(self, batch: Batch, a: Array, *others: Array) -> Array:
        if self.method == "cholesky":
            return matrices.Cholesky().evaluate(batch, a).swapaxes(-1, -2)
        if others:
            return matrices.SolveTriangular(self.method == "lower").evaluate(batch, a, *others)
        size = a.shape[-2]
        stack = a.reshape(-1, *a.shape[-2:]).copy()
        each = np.arange(len(stack))
        for i in range(size):
            best = i + abs(stack[:, i:, i]).argmax(-1)
            stack[each, i], stack[each, best] = stack[each, best], stack[each, i]
            pivot, column = stack[:, i, i, None], stack[:, i + 1 :, i]
            column /= np.where(pivot == 0, 1, pivot)
            stack[:, i + 1 :, i + 1 : size] -= column[..., None] * stack[:, None, i, i + 1 : size]
        return stack.reshape(a.shape)


def lower_matrices(graph: Graph, *, has_kernel: bool) -> Graph:
    """Replace the ops that generated code can run. `has_kernel` is whether it has `Eliminate`.

    Before: solve(a, b)
    After:  elementwise work, or upper(factors, lower(factors, b[order])) with factors from lu(a)
    """
    if not any(isinstance(node.op, matrices.MatrixOp) for node in nested_nodes(graph.nodes)):
        return graph
    largest = _LARGEST_UNROLLED if has_kernel else _LARGEST_UNROLLED_WITHOUT_KERNEL

    def build(node: Node, operands: list[Node]) -> Node:
        op, given = node.op, [*map(Tensor, operands)]
        if isinstance(op, Iterate):
            body = lower_matrices(op.body, has_kernel=has_kernel)
            return Node(dataclasses.replace(op, body=body), *operands)
        lowered = None
        if isinstance(op, matrices.EigenPart):
            lowered = op.of(given[1])
        elif isinstance(op, matrices.MatrixOp) and all(map(_has_fixed_size, given)):
            size = given[0].shape[-2]
            iterates = isinstance(op, matrices.Spectrum)
            if size <= (_LARGEST_UNROLLED if iterates else largest):
                lowered = _unrolled(op, *given)
            elif has_kernel and size <= _LARGEST_IN_KERNEL:
                lowered = _by_kernel(op, *given)
        return node.with_inputs(operands) if lowered is None else lowered.node

    return rebuild_through_scans(graph, build)


def _has_fixed_size(x: Tensor) -> bool:
    """False if it is empty, or if its size is that of a batch which isn't known yet."""
    return isinstance(size := x.type.row_size, int) and size > 0


def _unrolled(op: matrices.MatrixOp, a: Tensor, *others: Tensor) -> Tensor | None:
    match op:
        case matrices.Cholesky():
            return unrolled.cholesky(a)
        case matrices.SolveTriangular(lower):
            return unrolled.solve_triangular(a, *others, lower=lower)
        case matrices.Solve():
            return unrolled.solve(op.matrix(a), *others)
        case matrices.Determinant(form):
            pivots = unrolled.pivots(a)
            sign = functools.reduce(operator.mul, map(arithmetic.sign, pivots))
            log = functools.reduce(operator.add, (arithmetic.log(abs(x)) for x in pivots))
            product = functools.reduce(operator.mul, pivots)
            return _determinant(form, sign, log, product).reshape(a.shape[:-2])
        case matrices.Spectrum():
            return unrolled.spectrum(a)
        case matrices.QR():
            return unrolled.qr(a)
    return None


def _by_kernel(op: matrices.MatrixOp, a: Tensor, *others: Tensor) -> Tensor | None:
    match op:
        case matrices.Cholesky():
            return arranging.triu(Eliminate("cholesky")(a)).mT
        case matrices.SolveTriangular(lower):
            return Eliminate("lower" if lower else "upper")(a, *others)
        case matrices.Solve(transposed):
            [b], (factors, unit, order) = others, _once_for_each_matrix(_lu, a)
            solve_lower, solve_upper = Eliminate("lower"), Eliminate("upper")
            if transposed:
                permuted = solve_upper(unit.mT, solve_lower(factors.mT, b))
                return ScatterAdd(a.ndim - 2, b.shape)(permuted, order)
            return solve_upper(factors, solve_lower(unit, Take(a.ndim - 2)(b, order)))
        case matrices.Determinant(form):
            factors, _, order = _once_for_each_matrix(_lu, a)
            pivots = arranging.diagonal(factors, 0, -2, -1)
            inversions = arranging.triu(order[..., None] > order[..., None, :]).sum((-2, -1))
            parity = _alternating(inversions, a.dtype)
            sign = parity * _alternating((pivots < 0).sum(-1), a.dtype)
            sign *= arithmetic.sign(abs(pivots).min(-1))
            log = arithmetic.log(abs(pivots)).sum(-1)
            return _determinant(form, sign, log, parity * aggregates.prod(pivots, -1))
    return None


def _alternating(count: Tensor, dtype: str) -> Tensor:
    """`(-1) ** count`."""
    return 1 - 2 * (count.astype("int32") % 2).astype(dtype)


def _lu(a: Tensor) -> list[Tensor]:
    """Both factors in one matrix; that matrix with `L`'s diagonal of ones; the rows' order."""
    numbers = leaves.iota(a.shape[-1], dtype=a.dtype)[:, None]
    packed = shapes.concatenate([a, shapes.broadcast_to(numbers, (*a.shape[:-1], 1))], -1)
    packed = Eliminate("lu")(packed)
    factors = packed[..., :-1]
    unit = where(arranging.on_diagonal(a), 1, factors)
    return [factors, unit, packed[..., -1].astype("int32")]


def _once_for_each_matrix(function: Callable[[Tensor], list[Tensor]], a: Tensor) -> list[Tensor]:
    """`function(a)`, without repeating the work where a stack is a broadcast."""
    base = Tensor(shapes.unbroadcast(a.node))
    if base.shape[-2:] != a.shape[-2:]:
        return function(a)
    stacked = base.ndim - 2
    return [shapes.broadcast_to(y, a.shape[:-2] + y.shape[stacked:]) for y in function(base)]


def _determinant(form: str, sign: Tensor, log: Tensor, product: Tensor) -> Tensor:
    """The pivots' product is the more accurate, unless it left the range of floats on the way."""
    in_range = (product != 0) & (abs(product) < math.inf)
    value = where(in_range, product, sign * arithmetic.exp(log))
    return {"value": value, "sign": sign, "log": log}[form]
