"""A function for each command. Results go to standard output, and messages to standard error."""

from __future__ import annotations

import contextlib
import csv
import io
import sys
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dunnock import tables
from dunnock.formats import objects
from dunnock.graph.printing import table as aligned
from dunnock.graph.types import Array
from dunnock.model.loading import load
from dunnock.model.model import Model
from dunnock.runtime.distributed.mpi import group_for, launched_world
from dunnock.system.extras import optional
from dunnock.tables.schema import KEY, Schema

_ROWS_AT_ONCE = 2**14
_METRICS = {
    "accuracy": "accuracy {:.2%}",
    "log_loss": "log loss {:.4f}",
    "rmse": "RMSE {:.6g}",
    "mae": "mean absolute error {:.6g}",
    "r2": "R^2 {:.4f}",
}


def train(table: Any, output: str, quiet: bool, **options: Any) -> None:
    comm = launched_world()
    group = group_for(comm)
    # Only rank 0 prints. The other ranks' errors are raised on it too.
    muted = contextlib.redirect_stderr(io.StringIO()) if group.rank else contextlib.nullcontext()
    try:
        with muted, group.sharing_errors():
            group.broadcast(lambda: _check_output(Path(output)))
            model = tables.train(table, progress=not quiet, comm=comm, **options)
            group.broadcast(lambda: model.save(output))
    except (Exception, KeyboardInterrupt):
        if group.rank == 0:
            raise
        sys.exit(1)
    if group.rank == 0:
        if not quiet:
            print(f"Saved the model as {output}.", file=sys.stderr)
        _report(model)


def _check_output(path: Path) -> None:
    """A mistake in the file's name shouldn't wait for the end of training."""
    if path.suffix.lower() != ".safetensors":
        raise ValueError(f"The model's file name must end in .safetensors, unlike {path}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder for the model {path}.")


def predict(model: str, table: str, **options: Any) -> None:
    columns = tables.predict(model, table, **options)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    for start in range(0, len(next(iter(columns.values()))), _ROWS_AT_ONCE):
        cells = (_cells(values[start : start + _ROWS_AT_ONCE]) for values in columns.values())
        writer.writerows(zip(*cells, strict=True))


def evaluate(model: str, table: str, **options: Any) -> None:
    _print_metrics(tables.evaluate(model, table, **options))


def info(model: str, weights: str | None) -> None:
    opened = _load(model, weights)
    if KEY in opened.metadata:
        print(Schema.of(opened), end="\n\n")
    print(opened.summary(), end="\n\n")
    shapes = [(name, str(values.shape)) for name, values in opened.get_weights().items()]
    print(aligned([("Weight", "Shape"), *shapes], left=2))
    if KEY in opened.metadata:
        print()
        _report(opened)


def convert(
    source: str,
    destination: str,
    weights: str | None,
    name: str | None,
    quantize: str | None,
    keep: list[str],
    **platform: str | None,
) -> None:
    exporting = Path(destination).suffix.lower() in objects.SUFFIXES
    if not exporting and (name or any(platform.values())):
        endings = " or ".join(objects.SUFFIXES)
        raise ValueError(f"--name, --target and --system are for a file that ends in {endings}.")
    if keep and quantize is None:
        raise ValueError("--keep goes with --quantize.")
    model = _load(source, weights)
    if quantize is not None:
        x, original = _calibration_data(quantize), model
        model = original.quantize(x, keep=keep)
        print(original.quantization_report(model, x))
    if exporting:
        print(model.export(destination, name=name or Path(destination).stem, **platform))
    else:
        model.save(destination)
    if KEY in model.metadata and Path(destination).suffix.lower() != ".safetensors":
        warnings.warn(f"{destination} takes a vector of features, not named columns.", stacklevel=1)


def _calibration_data(path: str) -> Any:
    try:
        loaded = np.load(path)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(f"{path} isn't a .npy or .npz file of numbers.") from None
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays


def demo(output: str) -> None:
    optional("pandas", extra="tables")
    digits = optional("sklearn.datasets", extra="sklearn").load_digits(as_frame=True).frame
    print(f"Learning {len(digits):,} handwritten digits, of 8 x 8 pixels each.", file=sys.stderr)
    # The corner pixels are constant, which would draw a warning.
    with warnings.catch_warnings(action="ignore", category=tables.TableWarning):
        digits = digits.rename(columns={"target": "digit"})
        train(digits, output, quiet=True, target="digit", plain=True)
    print(f"Saved the model as {output}. Try `dunnock info {output}`.", file=sys.stderr)


def _load(path: str, weights: str | None) -> Model:
    options: dict[str, Any] = {} if weights is None else {"weights": weights}
    if options and Path(path).suffix.lower() != ".prototxt":
        raise ValueError(f"--weights goes with a .prototxt file, and {path} holds its own.")
    return load(path, **options)


def _report(model: Model) -> None:
    run = model.metadata[KEY]
    scorer = " each by the member that held it out," if run.get("cross_validated") else ""
    print(
        f"On {run['validation_rows']:,} held-out rows,{scorer} "
        f"after epoch {run['best_epoch']} of {run['epochs']}:"
    )
    _print_metrics(run["validation"])


def _print_metrics(metrics: Mapping[str, Mapping[str, float]]) -> None:
    for target, found in metrics.items():
        print(f"{target}: {', '.join(_METRICS[name].format(x) for name, x in found.items())}")


def _cells(values: Array) -> list[str]:
    return list(map(_as_text, values)) if values.dtype == object else values.astype(str).tolist()


def _as_text(label: str) -> str:
    """An apostrophe keeps a spreadsheet from running a label as a formula."""
    return f"'{label}" if label.startswith(("=", "+", "-", "@")) else label
