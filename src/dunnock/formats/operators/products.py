"""Matrix products, as sums over named axes."""

from __future__ import annotations

import string
from collections.abc import Sequence

from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.values import Value, common_factors, elementwise, only
from dunnock.formats.operators.reductions import total
from dunnock.formats.rows import broadcast_rows, common_rows
from dunnock.graph.types import require
from dunnock.ops import arithmetic, leaves, products

_ROW = "Z"
_STACKED = string.ascii_uppercase[:-1]


def _contract(terms: Sequence[str], result: str, values: Sequence[Value]) -> Value:
    """An einsum in which axes of 1 broadcast."""
    pairs = list(zip(terms, values, strict=True))
    for term, x in pairs:
        require(len(term) == x.ndim, f"{term!r} doesn't fit a tensor of shape {x.shape}.")
        require(len(set(term)) == len(term), "Diagonals are not supported.")
    batch = only([term[x.batch] for term, x in pairs if x.batch is not None], "batch")
    time = only([term[x.time] for term, x in pairs if x.time is not None], "time")
    require(batch is None or batch != time, "It would pair the batch axis with the time axis.")
    wide = {c for term, x in pairs for c, extent in zip(term, x.shape, strict=True) if extent != 1}
    rows = common_rows([x.tensor for x in values])

    factors = common_factors(values)
    varying = {batch, time} - {term[x.batch] for term, x in pairs if x.batch in x.fixed}

    letters, tensors = [], []
    for term, x in pairs:
        narrow = [a for a in x.fixed if term[a] in wide and x.shape[a] == 1]
        summed = [term[a] for a in narrow if term[a] not in result]
        require(not summed, f"Shapes {[v.shape for v in values]} disagree on a summed axis.")
        x = x.squeezed(*narrow)
        term = "".join(c for axis, c in enumerate(term) if axis not in narrow)
        met = {batch, time} & {term[a] for a in x.fixed if a != x.batch}
        require(not met, "A fixed axis meets the rows.")
        held = "".join(term[axis] for axis in x.fixed)
        letters.append(_ROW + held if x.tensor.rows else held)
        tensors.append(broadcast_rows(x.tensor, rows) if x.tensor.rows else x.tensor)

    # The rows are kept through the product, and summed after it if the result lacks them.
    full = result + "".join(c for c in (batch, time) if c and c not in result)
    fixed = "".join(c for c in full if c not in varying)
    tensor = products.einsum(f"{','.join(letters)}->{_ROW if rows else ''}{fixed}", *tensors)
    places = [None if c is None else full.index(c) for c in (batch, time)]
    y = Value(tensor, tuple(map(full.index, fixed)), places[0], places[1], factors)
    extra = range(len(result), len(full))
    y = total(y, extra).squeezed(*extra)
    return y if y.tensor.is_float else y.with_tensor(y.tensor.astype(values[0].dtype))


def _matmul(call: OpCall) -> Value:
    a, b = call.values
    require(a.ndim and b.ndim, "It takes no scalars.")
    stacked = _STACKED[: max(a.ndim, b.ndim, 2) - 2]
    row = "m" if a.ndim > 1 else ""
    column = "n" if b.ndim > 1 else ""
    left, right = (stacked + row + "k")[-a.ndim :], (stacked + "k" + column)[-b.ndim :]
    return _contract([left, right], stacked + row + column, [a, b])


def _gemm(call: OpCall) -> Value:
    flipped, alpha, beta = call.get("transB", 0), call.get("alpha", 1.0), call.get("beta", 1.0)
    require(call.x.ndim, "It takes no scalars.")
    stacked = _STACKED[: max(call.x.ndim - 2, 0)]
    rows = "m" if call.x.ndim > 1 else ""
    left = stacked + (f"k{rows}" if call.get("transA", 0) else f"{rows}k")
    operands = [call.x, call.value(1, (1, 0) if flipped else None)]
    y = _contract([left, "nk" if flipped else "kn"], f"{stacked}{rows}n", operands)
    y = _scaled(y, alpha)
    if not call.has(2):
        return y
    return elementwise(arithmetic.add, y, _scaled(call.value(2), beta))


def _scaled(x: Value, factor: float) -> Value:
    """A factor of 0 gives zeros even for NaN, as in BLAS, and a whole one keeps integers exact."""
    if factor in (0, 1):
        return x if factor else x.with_tensor(leaves.zeros_like(x.tensor))
    return x.with_tensor((x.tensor * (int(factor) if factor % 1 == 0 else factor)).astype(x.dtype))


def _einsum(call: OpCall) -> Value:
    equation, values = call.get("equation").replace(" ", ""), call.values
    given, arrow, result = equation.partition("->")
    terms, named = given.split(","), sorted(set(equation) & set(string.ascii_letters))
    if not arrow:
        result = "..." + "".join(c for c in named if given.count(c) == 1)
    renamed = dict(zip(map(ord, named), string.ascii_lowercase, strict=False))
    require(len(renamed) == len(named), "Its equation has too many axes.")
    counts = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, values, strict=True)]
    stacked = _STACKED[: max(counts)]
    terms = [
        term.translate(renamed).replace("...", stacked[len(stacked) - count :])
        for term, count in zip(terms, counts, strict=True)
    ]
    return _contract(terms, result.translate(renamed).replace("...", stacked), values)


CONVERTERS: dict[str, Converter] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
