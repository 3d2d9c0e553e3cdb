"""Opening a model file."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from dunnock.formats.suffixes import read_model
from dunnock.nn.model import Model
from dunnock.runtime.files import PathLike


def load(path: PathLike, *, dtype: Any = None, backend: str = "native") -> Model:
    """Open a saved model. It runs and trains without the code that defined it."""
    record = read_model(path)
    if dtype is not None and np.dtype(dtype).name != record.blueprint.dtype:
        blueprint = record.blueprint.with_dtype(np.dtype(dtype).name)
        record = dataclasses.replace(record, blueprint=blueprint)
    return Model._from_record(record, backend)
