"""A trained model on another table."""

from __future__ import annotations

from typing import Any

from dunnock.graph.types import Array
from dunnock.model.loading import load
from dunnock.model.model import Model
from dunnock.system.files import PathLike
from dunnock.tables.matching import Names
from dunnock.tables.reading.conventions import Options
from dunnock.tables.reading.table import opened
from dunnock.tables.schema import Schema, names


def predict(
    model: Model | PathLike,
    table: Any,
    *,
    row_numbers: bool = False,
    decimal: str | None = None,
    encoding: str = "utf-8",
    missing: Names | None = None,
    header: bool | None = None,
    sheet: str | None = None,
) -> dict[str, Array]:
    """Columns with a value for each row: each target, then its probabilities as "target=label".

    row_numbers: start with a column "row", which counts from 1 below the header, blank lines too.

    The other options are those of `train`. The model remembers `decimal`, `missing` and `header`.
    """
    model = model if isinstance(model, Model) else load(model)
    schema = Schema.of(model)
    if row_numbers and "row" in names(schema.targets):
        raise ValueError("The target is named 'row', so the row numbers can't be.")
    options = Options.of(missing, decimal=decimal, encoding=encoding, header=header, sheet=sheet)
    with opened(table, names(schema.inputs), options, schema.conventions, every_row=True) as read:
        x, numbers = schema.features(read), read.row_numbers
    del read
    return ({"row": numbers} if row_numbers else {}) | schema.predictions(model.predict(x))


def evaluate(
    model: Model | PathLike,
    table: Any,
    *,
    decimal: str | None = None,
    encoding: str = "utf-8",
    missing: Names | None = None,
    header: bool | None = None,
    sheet: str | None = None,
) -> dict[str, dict[str, float]]:
    """For each target, its metrics by name.

    Those of classes are "accuracy", "balanced_accuracy", "log_loss" and, for two, "roc_auc". Those
    of numbers are "rmse", "mae" and "r2". With "baseline_" before it, each is the score of always
    guessing training's commonest class, or its mean.
    """
    model = model if isinstance(model, Model) else load(model)
    schema = Schema.of(model)
    options = Options.of(missing, decimal=decimal, encoding=encoding, header=header, sheet=sheet)
    with opened(table, names(schema.inputs), options, schema.conventions) as read:
        truth, x = schema.truth(read), schema.features(read)
    del read
    return schema.metrics(model.predict(x), truth)
