"""Data sets in HDF5, as Caffe has them: `data` and `label`, each (samples, 1, 1, features)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dunnock.data.lazy_rows import LazyRows, as_rows
from dunnock.formats.errors import reading
from dunnock.graph.types import ShapeError
from dunnock.system.extras import optional
from dunnock.system.files import PathLike, replacing

_ELEMENTS_AT_ONCE = 2**22


def read_hdf5(path: PathLike) -> tuple[Any, Any]:
    """A file's `(data, label)`, which stay in it until rows are indexed. No label gives `None`.

    Rows of shape (1, 1, features) come as (features,), and any others as they are.
    """
    h5py = optional("h5py", extra="hdf5")
    with reading(path, "a data set", damage=(OSError,)):
        file = h5py.File(path, "r")
        found = {name: file.get(name) for name in ("data", "label") if name in file}
        if "data" not in found:
            raise ValueError(f"It has no 'data', only {list(file)}.")
        for name, dataset in found.items():
            if not isinstance(dataset, h5py.Dataset) or not dataset.shape:
                raise ValueError(f"Its {name!r} is not an array with a row for each sample.")
            as_rows(dataset, repr(name))
        _require_equal_lengths(found)
        stored = {name: _stored(dataset) for name, dataset in found.items()}
    return stored["data"], stored.get("label")


def write_hdf5(path: PathLike, x: Any, y: Any = None) -> None:
    """Write `x` as `data` and `y` as `label`, in float32, a part at a time and atomically."""
    h5py = optional("h5py", extra="hdf5")
    given = {"data": x} if y is None else {"data": x, "label": y}
    arrays = {name: as_rows(value, repr(name)) for name, value in given.items()}
    if not all(array.ndim for array in arrays.values()):
        raise ShapeError("A data set has a row for each sample, and can't be one number.")
    _require_equal_lengths(arrays)
    with replacing(path) as temporary, h5py.File(temporary, "w-") as file:
        for name, array in arrays.items():
            size = math.prod(array.shape[1:])
            row_shape = (1, 1, size) if array.ndim < 3 else array.shape[1:]
            dataset = file.create_dataset(name, (len(array), *row_shape), "float32")
            rows = max(1, _ELEMENTS_AT_ONCE // max(size, 1))
            for start in range(0, len(array), rows):
                part = _as_float32(array[start : start + rows], name)
                dataset[start : start + rows] = part.reshape(len(part), *row_shape)


def _as_float32(values: Any, name: str) -> Any:
    with np.errstate(over="ignore"):
        rounded = values.astype("float32")
    # A measurement may be rounded, but a rounded id is another id.
    lost = np.isinf(rounded) & ~np.isinf(values) if values.dtype.kind == "f" else rounded != values
    if lost.any():
        raise ValueError(f"The file holds float32, and {values[lost][0]} in {name!r} doesn't fit.")
    return rounded


def _require_equal_lengths(arrays: dict[str, Any]) -> None:
    if len({len(array) for array in arrays.values()}) > 1:
        found = " but ".join(f"{len(array)} in {name!r}" for name, array in arrays.items())
        raise ShapeError(f"The numbers of samples differ: {found}.")


def _stored(dataset: Any) -> LazyRows:
    shape, offset = dataset.shape, dataset.id.get_offset()
    row_shape = shape[3:] if len(shape) == 4 and shape[1:3] == (1, 1) else shape[1:]
    # A memory map gathers scattered rows far faster than HDF5, if the data is stored contiguously.
    usual = optional("h5py", extra="hdf5").h5t.py_create(dataset.dtype)
    if offset is not None and dataset.id.get_storage_size() and dataset.id.get_type() == usual:
        dataset = np.asarray(np.memmap(dataset.file.filename, dataset.dtype, "r", offset, shape))
    return LazyRows(dataset, row_shape=row_shape)
