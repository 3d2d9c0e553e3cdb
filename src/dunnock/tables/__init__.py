"""Models of tables: one call from a CSV file, a Parquet file or a DataFrame."""

from dunnock.tables.applying import evaluate, predict
from dunnock.tables.learning import train
from dunnock.tables.wording import TableWarning

__all__ = ["TableWarning", "evaluate", "predict", "train"]
