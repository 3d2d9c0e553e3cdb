"""Ops that depend on the order along an axis."""

from __future__ import annotations

from dunnock.formats.importing.calls import Call, Converter
from dunnock.formats.importing.values import Value
from dunnock.ops import aggregates, indexing, ordering, shapes


def _top_k(call: Call) -> list[Value]:
    x, [k] = call.x.ending(call.get("axis", -1)), call.numbers(1, "k")
    call.get("sorted", 1)  # They always are.
    call.context.spend(x.tensor.shape[-1])
    if call.get("largest", 1):
        values, places = ordering.top_k(x.tensor, k)
    else:  # This reverses the order of whole numbers too, without overflow.
        _, places = ordering.top_k(-x.tensor if x.tensor.is_float else -1 - x.tensor, k)
        values = indexing.take_along_axis(x.tensor, places)
    return [x.holding(values), x.holding(places.astype("int64"))]


def _running_product(call: Call) -> Value:
    x, [axis] = call.x, call.numbers(1)
    position = x.position(axis)
    flipped = [position] * bool(call.get("reverse", 0))
    tensor = shapes.flip(x.tensor, flipped)
    if call.get("exclusive", 0):
        tensor = shapes.Slice(position, 0, x.extent(axis))(
            shapes.pad_axis(tensor, position, 1, 0, 1)
        )
    return x.holding(shapes.flip(aggregates.cumprod(tensor, position), flipped).astype(x.dtype))


CONVERTERS: dict[str, Converter] = {"CumProd": _running_product, "TopK": _top_k}
