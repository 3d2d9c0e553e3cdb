"""An ONNX file's messages and arrays. Each declared size is checked against the bytes present."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.graph.types import DTYPES, MAXIMUM_RANK, Array, require
from dunnock.system.extras import optional

onnx = optional("onnx", extra="onnx")

MAXIMUM_FILE_BYTES = 2**31 - 1  # The limit of a protobuf message.
# The key in a file's metadata under which an export says what ONNX can't.
NOTES = "dunnock"

_DTYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): name for name in DTYPES}


def parse(path: Path) -> Any:
    require(path.stat().st_size <= MAXIMUM_FILE_BYTES, "It is over ONNX's limit of 2 GiB.")
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except optional("google.protobuf.message", extra="onnx").DecodeError:
        raise ValueError("It is truncated, damaged or not an ONNX file.") from None
    require(model.graph.output, "It has no graph with outputs, so it may be truncated.")
    return model


def dtype_of(code: int) -> str:
    if code not in _DTYPES:
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        raise ValueError(f"The element type {names.get(code, code)} is not supported.")
    return _DTYPES[code]


class Arrays:
    """Reads tensors, from the model's file or from others in its folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._unclaimed: dict[tuple[int, int], int] = {}  # Bytes, by device and inode.

    def read(self, tensor: Any) -> Array:
        try:
            dtype, shape = np.dtype(dtype_of(tensor.data_type)), tuple(tensor.dims)
            require(len(shape) <= MAXIMUM_RANK and min(shape, default=0) >= 0, "Its shape is bad.")
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                array = onnx.numpy_helper.to_array(tensor)
                return array != 0 if dtype.kind == "b" else array
            data = self._external(tensor, math.prod(shape) * dtype.itemsize)
            return np.frombuffer(data, dtype.newbyteorder("<")).reshape(shape)
        except (ValueError, OSError) as error:
            raise ValueError(f"The tensor {tensor.name!r} can't be read: {error}") from None

    def _external(self, tensor: Any, size: int) -> bytes:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = fields.get("location", ""), int(fields.get("offset", 0))
        path = (self._folder / location).resolve()  # This follows links, which may lead out too.
        require(path.is_relative_to(self._folder), f"{location!r} is outside the model's folder.")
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
