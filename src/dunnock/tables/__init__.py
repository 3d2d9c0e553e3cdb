"""Models of tables: one call from a CSV file, a Parquet file or a DataFrame."""

import dunnock._namespace  # noqa: F401  The models that it gives must pickle under public paths.
from dunnock.system.pickling import publish
from dunnock.tables.prediction import evaluate, predict
from dunnock.tables.training import train
from dunnock.tables.wording import TableWarning

__all__ = ["TableWarning", "evaluate", "predict", "train"]


publish(__name__, globals())
