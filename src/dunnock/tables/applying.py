"""A trained model on another table."""

from __future__ import annotations

from typing import Any

from dunnock.graph.types import Array
from dunnock.model.loading import load
from dunnock.model.model import Model
from dunnock.system.files import PathLike
from dunnock.tables.reading import opened
from dunnock.tables.schema import Schema, names


def predict(
    model: Model | PathLike, table: Any, *, decimal: str | None = None, encoding: str = "utf-8"
) -> dict[str, Array]:
    """Columns with a value for each row: each target, then its probabilities as "target=label"."""
    model = model if isinstance(model, Model) else load(model)
    schema = Schema.of(model)
    with opened(table, names(schema.inputs), decimal, encoding) as read:
        x = schema.features(read)
    return schema.predictions(model.predict(x))


def evaluate(
    model: Model | PathLike, table: Any, *, decimal: str | None = None, encoding: str = "utf-8"
) -> dict[str, dict[str, float]]:
    """For each target, "accuracy" and "log_loss", or "rmse", "mae" and "r2"."""
    model = model if isinstance(model, Model) else load(model)
    schema = Schema.of(model)
    with opened(table, names(schema.inputs), decimal, encoding) as read:
        truth, x = schema.truth(read), schema.features(read)
    return schema.metrics(model.predict(x), truth)
