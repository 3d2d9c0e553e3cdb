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
from dunnock.tables.wording import numbered, warn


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

    row_numbers: start with a column "row", which counts from 1 below the header. It counts the
        empty rows of a file too, which get no prediction.

    The other options are those of `train`. The model remembers `decimal`, `missing` and `header`.
    """
    model = model if isinstance(model, Model) else load(model)
    schema = Schema.of(model)
    if row_numbers and "row" in names(schema.targets):
        raise ValueError("The target is named 'row', so the row numbers can't be.")
    options = Options.of(missing, decimal=decimal, encoding=encoding, header=header, sheet=sheet)
    with opened(table, names(schema.inputs), options, schema.conventions) as read:
        x, numbers, skipped = schema.features(read), read.row_numbers, read.skipped
    del read
    if skipped and not row_numbers:
        warn(
            f"There is no prediction for {numbered(skipped)}, whose cells are all empty, so the "
            "later ones move up. To line them up, use `row_numbers=True` or --row-numbers."
        )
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
    """For each target, "accuracy" and "log_loss", or "rmse", "mae" and "r2"."""
    model = model if isinstance(model, Model) else load(model)
    schema = Schema.of(model)
    options = Options.of(missing, decimal=decimal, encoding=encoding, header=header, sheet=sheet)
    with opened(table, names(schema.inputs), options, schema.conventions) as read:
        truth, x = schema.truth(read), schema.features(read)
    del read
    return schema.metrics(model.predict(x), truth)
