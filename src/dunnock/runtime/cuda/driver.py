"""NVIDIA's driver, through ctypes."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_OLDEST_VERSION, _OLDEST_RELEASE = 11_040, 470  # The first that has all the functions below.
_OUT_OF_MEMORY, _NOT_INITIALISED, _NO_DEVICE = 2, 3, 100
_OTHERWISE = "or use backend='native'."
_FORKED = (
    "CUDA can't be used in a process that was forked after its parent had begun to use it. Start "
    "processes with multiprocessing.get_context('spawn'), or fork before making a model."
)

# A handle and an address on the host are both pointers. An address on the device is a number.
_POINTER, _ADDRESS = c_void_p, c_uint64
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDeviceGetCount": (_POINTER,),
    "cuDeviceGet": (_POINTER, c_int),
    "cuDeviceGetName": (_POINTER, c_int, c_int),
    "cuDeviceGetAttribute": (_POINTER, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_POINTER, c_int),
    "cuCtxPushCurrent_v2": (_POINTER,),
    "cuCtxPopCurrent_v2": (_POINTER,),
    "cuModuleLoadData": (_POINTER, c_char_p),
    "cuModuleUnload": (_POINTER,),
    "cuModuleGetFunction": (_POINTER, _POINTER, c_char_p),
    "cuFuncSetAttribute": (_POINTER, c_int, c_int),
    "cuMemGetInfo_v2": (_POINTER, _POINTER),
    "cuMemAlloc_v2": (_POINTER, c_size_t),
    "cuMemFree_v2": (_ADDRESS,),
    "cuMemHostAlloc": (_POINTER, c_size_t, c_uint),
    "cuMemFreeHost": (_POINTER,),
    "cuMemcpyHtoDAsync_v2": (_ADDRESS, _POINTER, c_size_t, _POINTER),
    "cuMemcpyDtoHAsync_v2": (_POINTER, _ADDRESS, c_size_t, _POINTER),
    "cuMemcpyDtoDAsync_v2": (_ADDRESS, _ADDRESS, c_size_t, _POINTER),
    "cuStreamCreate": (_POINTER, c_uint),
    "cuStreamSynchronize": (_POINTER,),
    "cuEventCreate": (_POINTER, c_uint),
    "cuEventDestroy_v2": (_POINTER,),
    "cuEventRecord": (_POINTER, _POINTER),
    "cuEventSynchronize": (_POINTER,),
    "cuEventElapsedTime": (_POINTER, _POINTER, _POINTER),
    "cuLaunchKernel": (_POINTER, *[c_uint] * 7, _POINTER, _POINTER, _POINTER),
    "cuGraphCreate": (_POINTER, c_uint),
    "cuGraphDestroy": (_POINTER,),
    "cuGraphAddKernelNode": (_POINTER, _POINTER, _POINTER, c_size_t, _POINTER),
    "cuGraphInstantiateWithFlags": (_POINTER, _POINTER, c_uint64),
    "cuGraphExecDestroy": (_POINTER,),
    "cuGraphLaunch": (_POINTER, _POINTER),
}


class KernelNode(ctypes.Structure):
    """`CUDA_KERNEL_NODE_PARAMS_v1`, which `cuGraphAddKernelNode` takes in every driver."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", ctypes.POINTER(c_void_p)),
        ("extra", c_void_p),
    )


class Driver:
    """Its attributes are the driver's functions, which raise if they fail."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise RuntimeError(
                f"backend='cuda' needs NVIDIA's driver, and {LIBRARY} wasn't found. Install the "
                f"driver (in a container, run it with --gpus all), {_OTHERWISE}"
            ) from error
        version = c_int()
        self._library.cuDriverGetVersion(ctypes.byref(version))
        if 0 < version.value < _OLDEST_VERSION:
            raise RuntimeError(
                f"NVIDIA's driver here is for CUDA {version.value // 1000}."
                f"{version.value % 1000 // 10}, which is too old. Install release "
                f"{_OLDEST_RELEASE} or later, {_OTHERWISE}"
            )
        self._process = os.getpid()
        self.cuInit(0)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in _FUNCTIONS:
            raise AttributeError(name)
        function = self._library[name]
        function.argtypes = _FUNCTIONS[name]

        def checked(*arguments: Any) -> None:
            if self.is_forked:
                raise RuntimeError(_FORKED)
            if code := function(*arguments):
                raise self._error(name, code)

        setattr(self, name, checked)
        return checked

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def result_of(self, name: str, *arguments: Any, kind: Any = c_void_p) -> int:
        """Call a function whose first parameter is an output, and give that output."""
        result = kind()
        getattr(self, name)(ctypes.byref(result), *arguments)
        return result.value

    def _error(self, name: str, code: int) -> Exception:
        text = c_char_p()
        self._library.cuGetErrorName(code, ctypes.byref(text))
        cause = text.value.decode() if text.value else f"error {code}"
        if code == _OUT_OF_MEMORY:
            return MemoryError("The GPU is out of memory. Use a smaller batch or model.")
        if code == _NOT_INITIALISED:
            return RuntimeError(_FORKED)
        if code == _NO_DEVICE:
            return RuntimeError(
                "backend='cuda' found no GPU. Check that nvidia-smi lists one, and that "
                f"CUDA_VISIBLE_DEVICES doesn't hide it, {_OTHERWISE}"
            )
        if name == "cuInit":
            return RuntimeError(
                f"NVIDIA's driver can't start ({cause}). Check that nvidia-smi runs, which after "
                f"an upgrade may take a reboot, {_OTHERWISE}"
            )
        return RuntimeError(
            f"The GPU failed in {name} ({cause}). This process may need restarting."
        )


@functools.cache
def driver() -> Driver:
    return Driver()
