"""`OrtValue` and `IOBinding`. Their arrays are in host memory, whichever device they name."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock.formats.importing.element_types import name_of
from dunnock.formats.onnx import files
from dunnock.graph.types import Array
from dunnock.onnx import errors
from dunnock.onnx.providers import get_device


class OrtValue:
    """An array as ONNX Runtime wraps it. One for "cuda" is copied to the GPU at each run."""

    def __init__(self, value: Any, device_type: str = "cpu") -> None:
        self.value, self._device = value, _checked_device(device_type)

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """A value that shares the array's memory, or for another device has a copy."""
        shares = device_type.lower() == "cpu"
        return cls(np.array(numpy_obj, order="C", copy=None if shares else True), device_type)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Zeros of a NumPy type, or of an ONNX element type's number."""
        return cls(np.zeros(shape, _dtype(element_type)), device_type)

    def numpy(self) -> Array:
        """The array. It shares the value's memory, unless that is for another device."""
        return np.array(self.value, copy=None if self._device == "cpu" else True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype, copy=copy)

    def update_inplace(self, np_arr: Any) -> None:
        """Overwrite the contents with an array of the same type and shape."""
        new, old = np.asarray(np_arr), self.value
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise errors.InvalidArgument(
                f"A value {old.shape} of {old.dtype} can't hold {new.shape} of {new.dtype}."
            )
        old[...] = new

    def shape(self) -> list[int]:
        """The extents."""
        return list(self.value.shape)

    def element_type(self) -> int:
        """ONNX's number for the element type."""
        return int(files.onnx.helper.np_dtype_to_tensor_dtype(self.value.dtype))

    def data_type(self) -> str:
        """The type as `NodeArg` spells it, such as "tensor(float)"."""
        return f"tensor({name_of(self.element_type())})"

    def device_name(self) -> str:
        """Either "cpu" or "cuda"."""
        return self._device

    def data_ptr(self) -> int:
        """The address of the first element, for a value on the CPU."""
        _require_host(self._device)
        return int(self.value.ctypes.data)

    def is_tensor(self) -> bool:
        """False for an output that is a sequence of tensors or of dicts."""
        return isinstance(self.value, np.ndarray)

    def has_value(self) -> bool:
        """Always true."""
        return True


class IOBinding:
    """The inputs and outputs for `run_with_iobinding`. Each run reads the inputs anew."""

    def __init__(self, session: Any) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, OrtValue | str] = {}  # A device's name if each run allocates it.
        self.results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Take an input from an array."""
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Take an input from a value."""
        self.inputs[name] = ortvalue.value

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Take an input from host memory, which must outlive the binding."""
        self.inputs[name] = _array_at(buffer_ptr, device_type, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for an output: in the host memory given, or else in a new value at each run."""
        if buffer_ptr is None:
            self.outputs[name] = _checked_device(device_type)
        elif element_type is None or shape is None:
            raise errors.InvalidArgument("A buffer needs its element_type and its shape.")
        else:
            self.outputs[name] = OrtValue(_array_at(buffer_ptr, device_type, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have an output written into a value."""
        self.outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The latest run's outputs, in the order in which they were bound."""
        return list(self.results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of the latest run's outputs."""
        return [y.value.copy() for y in self.results]

    def clear_binding_inputs(self) -> None:
        """Forget the inputs."""
        self.inputs = {}

    def clear_binding_outputs(self) -> None:
        """Forget the outputs."""
        self.outputs, self.results = {}, []

    def synchronize_inputs(self) -> None:
        """Does nothing: every copy is synchronous."""

    synchronize_outputs = synchronize_inputs


def _dtype(element_type: Any) -> np.dtype[Any]:
    is_code = isinstance(element_type, int)
    return files.numpy_type(element_type) if is_code else np.dtype(element_type)


def _checked_device(device_type: str) -> str:
    name = device_type.lower()
    if name != "cpu" and (name != "cuda" or get_device() != "GPU"):
        raise errors.InvalidArgument(f"The device {device_type!r} is not available.")
    return name


def _require_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise errors.NotImplemented("Only host memory can be shared by address. Bind an OrtValue.")


def _array_at(address: int, device_type: str, element_type: Any, shape: Sequence[int]) -> Array:
    _require_host(device_type)
    dtype, count = _dtype(element_type), math.prod(shape)
    if min(shape, default=0) < 0 or (count and not address):
        raise errors.InvalidArgument(f"There is no array of shape {shape} at address {address}.")
    memory: Any = (ctypes.c_char * (count * dtype.itemsize)).from_address(address or 0)
    return np.frombuffer(memory, dtype).reshape(shape) if count else np.zeros(shape, dtype)
