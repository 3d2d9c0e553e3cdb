"""Opening a model file."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.formats.suffixes import read_model
from dunnock.model.model import Model, from_record
from dunnock.network.logits import with_logits
from dunnock.system.files import PathLike


def load(
    path: PathLike,
    *,
    weights: PathLike | None = None,
    scale: PathLike | None = None,
    example: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    train_constants: bool = False,
    logits: bool = False,
    seed: int | None = None,
    dtype: Any = None,
    backend: str = "native",
    precision: str | None = None,
) -> Model:
    """Open a saved model. It runs and trains without the code that defined it.

    `logits=True` drops a final softmax or sigmoid. A Caffe net takes its `weights` from an HDF5
    file, and its `scale` file from beside that unless one is named. Without weights, it is
    initialised by its fillers, from `seed`.

    For an ONNX file, `example` is a feed as ONNX Runtime takes it, which fixes the sizes and the
    settings that can't stay open. `outputs` names the values to keep, inner ones too.
    A stored tensor is trained if the graph uses it as a weight; with `train_constants=True`, every
    float tensor but a scalar is.
    """
    for_onnx = {"example": example, "outputs": outputs, "train_constants": train_constants or None}
    record = read_model(path, weights=weights, scale=scale, seed=seed, **for_onnx)
    if logits:
        record = dataclasses.replace(record, blueprint=with_logits(record.blueprint))
    if dtype is not None and np.dtype(dtype).name != record.blueprint.dtype:
        blueprint = record.blueprint.with_dtype(np.dtype(dtype).name)
        record = dataclasses.replace(record, blueprint=blueprint)
    return from_record(record.with_precision(precision), backend)
