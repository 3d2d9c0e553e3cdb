"""TopK and ReverseSequence, and the ops that select by value, which only a session can run."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from dunnock.formats.importing.folding import DataDependentError
from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.values import Value, elementwise
from dunnock.formats.operators.indexing import take
from dunnock.graph.types import require
from dunnock.ops import arithmetic, ordering

SELECTIONS = "Compress", "NonMaxSuppression", "NonZero", "Unique"


def _top_k(call: OpCall) -> list[Value]:
    x, [k] = call.x.axes_last(call.get("axis", -1)), call.numbers(1, "k")
    call.get("sorted", 1)  # They always are.
    call.context.spend(x.tensor.shape[-1])
    values, places = ordering.extremes(x.tensor, k, largest=bool(call.get("largest", 1)))
    return [x.with_tensor(values), x.with_tensor(places.astype("int64"))]


def _reverse_each(call: OpCall) -> Value:
    """Each sequence's first `sequence_lens` steps backwards, and the rest as they are."""
    x, time, batch = call.x, call.get("time_axis", 0), call.get("batch_axis", 1)
    require({time, batch} == {0, 1}, "Its time and batch axes must be the first two.")
    steps = call.context.apply("Range", 0, x.shape[time], 1).unsqueezed(batch)
    lengths = call.value(1).unsqueezed(time)
    sources = elementwise(lambda t, n: arithmetic.where(t < n, n - 1 - t, t), steps, lengths)
    order = (batch, time, *range(2, x.ndim))
    return take(x.transposed(order), sources.transposed(order[:2]), 1, 1).transposed(order)


def _non_zero(call: OpCall) -> Value:
    """Only of a constant. Older exporters write `arange(n)` as `nonzero(ones(n))`."""
    known = call.constant(0)
    return _select(call) if known is None else Value.constant(np.argwhere(known).T, "int64")


def _select(call: OpCall) -> NoReturn:
    raise DataDependentError("The shape of its result would depend on the data.")


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(SELECTIONS, _select),
    "NonZero": _non_zero,
    "ReverseSequence": _reverse_each,
    "TopK": _top_k,
}
