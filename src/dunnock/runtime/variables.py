"""Named arrays that compiled code reads and updates in place."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.data.arrays import aligned_copy, as_numbers
from dunnock.graph.node import Node
from dunnock.graph.types import Array, ShapeError
from dunnock.ops.leaves import Storage, Variable
from dunnock.ops.tensor import Tensor
from dunnock.system.locks import Lock

Allocate = Callable[[Array], Array]


class Variables:
    """Arrays under one lock. `tensors` stand for their live values in traced code.

    Arrays that compiled code writes need their back end's `allocate`, and may then be on a GPU.
    `get` and `set` always pass host arrays. Compiled code caches work on `versioned` arrays, such
    as packed weights, so Python must write those through `set` or `write`.
    """

    def __init__(
        self, lock: Any, allocate: Allocate = np.asarray, *, versioned: bool = False
    ) -> None:
        self.lock, self.allocate = lock, allocate
        self._version = Storage(np.zeros((), "int64"), lock) if versioned else None
        self.arrays: dict[str, Array] = {}
        self.tensors: dict[str, Tensor] = {}

    def add(self, name: str, value: Any, dtype: str) -> Tensor:
        """The tensor `name`, which starts as `value` if it is new."""
        with self.lock:
            if name not in self.arrays:
                self.arrays[name] = self.allocate(aligned_copy(np.asarray(value), dtype))
                storage = Storage(self.arrays[name], self.lock, self._version)
                self.tensors[name] = Variable(storage)()
        return self.tensors[name]

    @property
    def version(self) -> int:
        """A number that rises whenever `versioned` arrays are written."""
        return int(self._version.array) if self._version else 0

    def get(self) -> dict[str, Array]:
        with self.lock:
            return {name: np.array(array) for name, array in self.arrays.items()}

    def set(self, values: Mapping[str, Any]) -> None:
        """Write all of `values` or, if one doesn't fit, none."""
        self.write(self.checked(values))

    def write(self, checked: Mapping[str, Array]) -> None:
        """As `set`, for arrays that are known to fit. They may be on the device."""
        with self.lock:
            self.lock.wait_for_readers()
            if self._version:
                self._version.array[...] += 1
            try:
                self._write(checked)
            except KeyboardInterrupt:  # Redo the write: cheaper than deferring Ctrl-C every time.
                self._write(checked)
                raise

    def _write(self, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            self.arrays[name][...] = value

    def require_shapes(self, values: Mapping[str, Array | Tensor]) -> None:
        """Raise unless each value has the name and the shape of one of these."""
        if unknown := [name for name in values if name not in self.arrays]:
            close = difflib.get_close_matches(str(unknown[0]), self.arrays, 5, 0)
            names = ", ".join(map(repr, unknown))
            raise ValueError(f"There is no weight {names}. The nearest names are {close}.")
        if wrong := [
            f"{self.arrays[name].shape} for {name!r}, got {value.shape}"
            for name, value in values.items()
            if value.shape != self.arrays[name].shape
        ]:
            raise ShapeError(f"Expected shape {'; '.join(wrong)}.")

    def checked(self, values: Mapping[str, Any]) -> dict[str, Array]:
        checked = {name: as_numbers(value, repr(name)) for name, value in values.items()}
        self.require_shapes(checked)
        for name in checked:
            # Code is also compiled for the range of a model's bytes, so they must never change.
            if self._version and self.arrays[name].dtype == np.uint8:
                raise ValueError(
                    f"{name!r} is quantised: it holds uint8, which means nothing without this "
                    "model's scales. Set the weights of the float model, and quantise that again."
                )
        return checked

    def size(self, names: Iterable[str]) -> int:
        return sum(self.arrays[name].size for name in names)

    def split(self, flat: Any, names: Sequence[str]) -> dict[str, Any]:
        """A flat array or tensor, cut into the shapes of `names`."""
        if flat.shape != (self.size(names),):
            raise ShapeError(f"Expected a vector of {self.size(names)} values, got {flat.shape}.")
        parts, start = {}, 0
        for name in names:
            array = self.arrays[name]
            parts[name] = flat[start : start + array.size].reshape(array.shape)
            start += array.size
        return parts


def versions_of(nodes: Iterable[Node]) -> list[Storage]:
    """The versions of the variables among some nodes, each once."""
    versions = (node.op.storage.version for node in nodes if isinstance(node.op, Variable))
    return list(dict.fromkeys(filter(None, versions)))


def locks_of(nodes: Iterable[Node]) -> list[Lock]:
    """The locks of the variables among some nodes."""
    return [node.op.storage.lock for node in nodes if isinstance(node.op, Variable)]
