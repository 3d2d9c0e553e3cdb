"""An ONNX file's messages and arrays. Each declared size is checked against the bytes present."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.formats.importing.element_types import dtype_of
from dunnock.graph.types import MAXIMUM_RANK, Array, require
from dunnock.system.extras import optional

onnx = optional("onnx", extra="onnx")

MAXIMUM_FILE_BYTES = 2**31 - 1  # The limit of a protobuf message.
# The key in a file's metadata under which an export says what ONNX can't.
NOTES = "dunnock"


class NotOnnxError(ValueError):
    """Data that isn't an ONNX model's message."""


def parse(source: Path | bytes) -> Any:
    size = len(source) if isinstance(source, bytes) else source.stat().st_size
    require(size <= MAXIMUM_FILE_BYTES, "It is over ONNX's limit of 2 GiB.")
    try:
        data = source if isinstance(source, bytes) else source.read_bytes()
        model = onnx.ModelProto.FromString(data)
    except optional("google.protobuf.message", extra="onnx").DecodeError:
        raise NotOnnxError("It is truncated, damaged or not an ONNX file.") from None
    if not model.graph.output:
        raise NotOnnxError("It has no graph with outputs, so it may be truncated.")
    return model


def numpy_type(code: int) -> np.dtype[Any]:
    """The element type as the file has it, which may be narrower than the one we compute in."""
    dtype_of(code)
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    # Pip checks an extra's lower bound only if it installs that extra.
    require(
        code != onnx.TensorProto.BFLOAT16 or dtype.name == "bfloat16",
        f"onnx {onnx.__version__} misreads bfloat16. Upgrade it.",
    )
    return dtype


def can_be_pinned(x: Any) -> bool:
    """Whether an input is small enough to be compiled in as a constant."""
    return math.prod(x.shape) <= (16 if np.dtype(x.dtype).kind == "f" else 256)


class Arrays:
    """Reads tensors, from the model's file or from others in its folder."""

    def __init__(self, model: Path | None) -> None:
        self._folder = model and model.parent.resolve()
        # Hugging Face's cache has a folder of links, which lead to files that lie side by side.
        self._homes = [model.parent.resolve(), model.resolve().parent] if model else []
        self._unclaimed: dict[tuple[int, int], int] = {}  # Bytes, by device and inode.

    def read(self, tensor: Any) -> Array:
        try:
            dtype, shape = numpy_type(tensor.data_type), tuple(tensor.dims)
            require(len(shape) <= MAXIMUM_RANK and min(shape, default=0) >= 0, "Its shape is bad.")
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                array = onnx.numpy_helper.to_array(tensor)
            else:
                data = self._external(tensor, math.prod(shape) * dtype.itemsize)
                array = np.frombuffer(data, dtype.newbyteorder("<")).reshape(shape)
            if dtype.kind == "b":
                return np.asarray(array != 0)
            return array.astype(dtype_of(tensor.data_type), copy=False)
        except (ValueError, OSError) as error:
            raise ValueError(f"The tensor {tensor.name!r} can't be read: {error}") from None

    def _external(self, tensor: Any, size: int) -> bytes:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = fields.get("location", ""), int(fields.get("offset", 0))
        if self._folder is None:
            raise ValueError(f"It is in the file {location!r}, so give the model by its path.")
        named = Path(os.path.normpath(self._folder / location))
        path = named.resolve()  # This follows links, which may lead out too.
        require(
            named.is_relative_to(self._folder)
            and (path.is_relative_to(self._folder) or path.parent in self._homes),
            f"{location!r} is outside the model's folder.",
        )
        require(path.is_file(), f"There is no file {location!r} in the model's folder.")
        status = path.stat()
        # Tensors may overlap in a file, so the total is bounded by the file's size.
        identity = status.st_dev, status.st_ino
        self._unclaimed[identity] = self._unclaimed.get(identity, status.st_size) - size
        require(
            int(fields.get("length", size)) == size
            and 0 <= offset <= status.st_size - size
            and self._unclaimed[identity] >= 0,
            f"{location!r} doesn't hold its {size} bytes.",
        )
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
