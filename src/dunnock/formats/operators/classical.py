"""The ops of `ai.onnx.ml` that scikit-learn's converter puts round a network."""

from __future__ import annotations

import numpy as np

from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.values import Value, elementwise, reshaped
from dunnock.formats.operators.indexing import take
from dunnock.graph.types import require
from dunnock.ops import arithmetic


def _floats(call: OpCall) -> Value:
    x = call.x
    return x if x.tensor.is_float else x.with_tensor(x.tensor.astype("float32"))


def _scale(call: OpCall) -> Value:
    x = _floats(call)
    offset, scale = (
        Value.constant(call.get(*each), x.dtype) for each in (("offset", [0]), ("scale", [1]))
    )
    y = elementwise(lambda x, offset, scale: (x - offset) * scale, x, offset, scale)
    return y.with_tensor(y.tensor.astype("float32"))


def _impute(call: OpCall) -> Value:
    x = call.x
    kind = "float" if x.tensor.is_float else "int64"
    missing = {each: call.get(f"replaced_value_{each}", 0) for each in ("float", "int64")}[kind]
    values = Value.constant(call.get(f"imputed_value_{kind}s"), x.dtype)
    absent = x.with_tensor(arithmetic.isnan(x.tensor) if np.isnan(missing) else x.tensor == missing)
    return elementwise(arithmetic.where, absent, values, x)


def _normalize(call: OpCall) -> Value:
    x, kind = _floats(call), call.choice("norm", "MAX", "L1", "L2")
    norm = call.context.apply("ReduceMax" if kind == "MAX" else f"Reduce{kind}", x, [-1])
    return elementwise(lambda x, n: (x / arithmetic.where(n == 0, 1, n)).astype("float32"), x, norm)


def _extract(call: OpCall) -> Value:
    x, ids = call.setting(0), reshaped(call.value(1), (-1,))
    y = take(x, ids, -1)
    return y.unsqueezed(0) if x.ndim == 1 else y


def _zip_map(call: OpCall) -> Value:
    """The probabilities as they are, in the order of the labels. A session makes the dicts."""
    labels = call.get("classlabels_int64s", []) or call.get("classlabels_strings", [])
    require(len(labels) == call.x.extent(-1), "It needs a label for each column.")
    return call.x


CONVERTERS: dict[str, Converter] = {
    "ArrayFeatureExtractor": _extract,
    "Imputer": _impute,
    "Normalizer": _normalize,
    "Scaler": _scale,
    "ZipMap": _zip_map,
}
