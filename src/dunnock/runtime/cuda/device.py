"""One GPU: its stream of work, its memory, and the things of the driver's that live on it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import weakref
from typing import Any

import numpy as np

from dunnock.compiler.cuda.gpu import OLDEST_CAPABILITY, Gpu
from dunnock.graph.types import Array
from dunnock.runtime.cuda.driver import driver
from dunnock.system.resources import require_memory

# The driver's numbers for a device's attributes.
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97
_NON_BLOCKING = 1  # The stream doesn't wait for other libraries' work.


class Owned:
    """A handle or an address, which is given back to the driver when this is dropped."""

    def __init__(self, device: Device, value: int, release: str) -> None:
        self.value = value
        weakref.finalize(self, device.release, release, value).atexit = False


class Device:
    """All its work is on one stream, so whatever is queued sees the effects of all before it.

    The driver's calls need its context, which is a thread's while that is inside `with device`.
    It is the primary context, which other libraries in the process share.
    """

    def __init__(self, number: int) -> None:
        self.driver = cuda = driver()
        handle = cuda.made("cuDeviceGet", number, kind=ctypes.c_int)
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), handle)
        self.name = name.value.decode(errors="replace")
        major, minor, multiprocessors, shared_bytes = (
            cuda.made("cuDeviceGetAttribute", attribute, handle, kind=ctypes.c_int)
            for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_BYTES)
        )
        self.gpu = Gpu(10 * major + minor, multiprocessors, shared_bytes)
        if self.gpu.capability < OLDEST_CAPABILITY:
            raise RuntimeError(
                f"This GPU, {self.name}, is too old: its compute capability is {major}.{minor}. "
                "Use one of 7.5 or later, such as a T4 or an RTX 20, or use backend='native'."
            )
        self._context = cuda.made("cuDevicePrimaryCtxRetain", handle)
        with self:
            self.stream = cuda.made("cuStreamCreate", _NON_BLOCKING)

    def __enter__(self) -> None:
        self.driver.cuCtxPushCurrent_v2(self._context)

    def __exit__(self, *_: object) -> None:
        self.driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def owned(self, make: str, release: str, *arguments: Any) -> Owned:
        with self:
            return Owned(self, self.driver.made(make, *arguments), release)

    def release(self, function: str, value: int) -> None:
        """Queued work may still use it. After a fork or a crash there is nothing to release."""
        with contextlib.suppress(RuntimeError), self:
            self.driver.cuStreamSynchronize(self.stream)
            getattr(self.driver, function)(value)

    def allocate(self, size: int) -> Owned:
        for collected in (False, True):
            with contextlib.suppress(MemoryError):
                return self.owned("cuMemAlloc_v2", "cuMemFree_v2", max(size, 1))
            if not collected:
                gc.collect()  # Models that were dropped may hold memory, through their cycles.
        with self:
            total = ctypes.c_size_t()
            free = self.driver.made("cuMemGetInfo_v2", ctypes.byref(total), kind=ctypes.c_size_t)
        raise MemoryError(
            f"This needs {size / 2**30:,.2f} GiB more on the GPU, which has {free / 2**30:,.2f} "
            f"free of {total.value / 2**30:,.2f}. Use a smaller batch or model."
        )

    def pinned(self, size: int) -> Array:
        """Bytes of the host's that the GPU can copy while Python goes on."""
        require_memory(size)
        memory = self.owned("cuMemHostAlloc", "cuMemFreeHost", size, 0)
        buffer: Any = (ctypes.c_uint8 * size).from_address(memory.value)
        buffer.memory = memory  # It lives as long as any view of it.
        return np.frombuffer(buffer, np.uint8)

    def upload(self, address: int, array: Array) -> None:
        """The driver has taken its copy of an ordinary array by the time that this returns."""
        if array.size:
            with self:
                self.driver.cuMemcpyHtoDAsync_v2(
                    address, array.ctypes.data, array.nbytes, self.stream
                )

    def download(self, array: Array, address: int) -> Array:
        """Waits for all that is queued."""
        if array.size:
            with self:
                self.driver.cuMemcpyDtoHAsync_v2(
                    array.ctypes.data, address, array.nbytes, self.stream
                )
                self.driver.cuStreamSynchronize(self.stream)
        return array


class DeviceArray:
    """A variable's values on a GPU. `np.asarray` reads them, and `array[...] = x` writes them."""

    def __init__(self, device: Device, values: Array) -> None:
        self.device, self.shape, self.dtype = device, values.shape, values.dtype
        self.size, self._bytes = values.size, values.nbytes
        self._memory = device.allocate(values.nbytes)
        self.address = self._memory.value
        self[...] = values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(
            self.device.download(np.empty(self.shape, self.dtype), self.address), dtype
        )

    def __setitem__(self, _: Any, values: Any) -> None:
        device = self.device
        if isinstance(values, DeviceArray) and (values.device, values.dtype) == (
            device,
            self.dtype,
        ):
            if self.size and values is not self:
                with device:
                    copy = device.driver.cuMemcpyDtoDAsync_v2
                    copy(self.address, values.address, self._bytes, device.stream)
            return
        array = np.empty(self.shape, self.dtype)
        array[...] = values
        device.upload(self.address, array)
