"""A function for each command. Results go to standard output, and messages to standard error."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from dunnock import tables
from dunnock.formats import objects
from dunnock.formats.table_models import KEY
from dunnock.graph.printing import table as aligned
from dunnock.graph.types import Array
from dunnock.model.loading import load
from dunnock.model.model import Model
from dunnock.runtime.distributed.mpi import group_for, launched_world
from dunnock.system.extras import optional
from dunnock.tables.reading.numbers import exact_value
from dunnock.tables.reporting import report, scores
from dunnock.tables.schema import Schema

_ROWS_AT_ONCE = 2**14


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
    print(*scores(tables.evaluate(model, table, **options)), sep="\n")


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
    print(*report(model.metadata[KEY]), sep="\n")


def _cells(values: Array) -> list[str]:
    if values.dtype == object:
        return list(map(_as_text, values))
    text = values.astype(str)
    return (np.strings.lower(text) if values.dtype == bool else text).tolist()


@functools.lru_cache(maxsize=2**14)
def _as_text(label: str) -> str:
    """An apostrophe keeps a spreadsheet from running a label as a formula. A number isn't one."""
    is_formula = label.startswith(("=", "+", "-", "@")) and exact_value(label) is None
    return f"'{label}" if is_formula else label
