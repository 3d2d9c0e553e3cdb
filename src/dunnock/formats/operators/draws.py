"""Random draws."""

from __future__ import annotations

from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.element_types import dtype_of
from dunnock.formats.importing.values import Value, expanded
from dunnock.formats.rows import broadcast_rows
from dunnock.ops import random


def _template(call: OpCall) -> tuple[Value, str]:
    """A value of the shape to draw, and the type of the draws."""
    call.get("seed", None)  # The model's own seed takes its place.
    x = call.x if call.has(0) else expanded(Value.constant(0, "float32"), tuple(call.get("shape")))
    call.context.spend(x.tensor.type.row_size)  # Each draw has a counter in a constant table.
    code = call.get("dtype", None)
    # Each sample has its own draws, even if the graph sees only one.
    x = x.with_tensor(broadcast_rows(x.tensor)) if any(y.rows for y in call.context.inputs) else x
    return x, x.dtype if code is None else dtype_of(code)


def _normal(call: OpCall) -> Value:
    (x, dtype), mean, std = _template(call), call.get("mean", 0.0), call.get("scale", 1.0)
    return x.with_tensor(random.normal(x.tensor.shape, mean=mean, std=std, dtype=dtype))


def _uniform(call: OpCall) -> Value:
    (x, dtype), low, high = _template(call), call.get("low", 0.0), call.get("high", 1.0)
    return x.with_tensor(random.uniform(x.tensor.shape, low=low, high=high, dtype=dtype))


def _bernoulli(call: OpCall) -> Value:
    x, dtype = _template(call)
    return x.with_tensor(random.bernoulli(x.tensor).astype(dtype))


def _multinomial(call: OpCall) -> Value:
    count, dtype = call.get("sample_size", 1), dtype_of(call.get("dtype", 6))
    call.context.spend(count * call.x.extent(1))
    logits = expanded(_template(call)[0].unsqueezed(1), (1, count, 1)).axes_last(2)
    return logits.with_tensor(random.categorical(logits.tensor).astype(dtype)).without(2)


CONVERTERS: dict[str, Converter] = {
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
}
