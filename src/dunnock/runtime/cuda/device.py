"""One GPU: its context, its stream, its memory, and the lifetimes of driver objects."""

from __future__ import annotations

import contextlib
import ctypes
import gc
from typing import Any

import numpy as np

from dunnock.compiler.cuda.gpu import OLDEST_CAPABILITY, Gpu
from dunnock.graph.types import Array
from dunnock.runtime.cuda.driver import driver
from dunnock.system.interrupts import finalize
from dunnock.system.resources import require_memory

# Values of CUdevice_attribute.
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES = 16, 75, 76, 97
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: don't wait for other libraries' default stream.
_NO_TIMING = 2  # CU_EVENT_DISABLE_TIMING, which makes an event cheaper.


class Handle:
    """A driver handle or an allocation, which is released when this is garbage-collected."""

    def __init__(self, device: Device, value: int, release: str) -> None:
        self.value = value
        finalize(self, device.release, release, value)


class Device:
    """All its work goes on one stream, so it runs in order.

    `with device` makes its context current, which driver calls need. That is the primary context,
    which other libraries in the process share.
    """

    def __init__(self, number: int) -> None:
        self.driver = cuda = driver()
        handle = cuda.result_of("cuDeviceGet", number, kind=ctypes.c_int)
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), handle)
        self.name = name.value.decode(errors="replace")
        major, minor, multiprocessors, shared_bytes = (
            cuda.result_of("cuDeviceGetAttribute", attribute, handle, kind=ctypes.c_int)
            for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS, _SHARED_BYTES)
        )
        self.gpu = Gpu(10 * major + minor, multiprocessors, shared_bytes)
        if self.gpu.capability < OLDEST_CAPABILITY:
            raise RuntimeError(
                f"This GPU, {self.name}, is too old: its compute capability is {major}.{minor}. "
                "Use one of 7.5 or later, such as a T4 or an RTX 20, or use backend='native'."
            )
        self._context = cuda.result_of("cuDevicePrimaryCtxRetain", handle)
        with self:
            self.stream = cuda.result_of("cuStreamCreate", _NON_BLOCKING)

    def __enter__(self) -> None:
        self.driver.cuCtxPushCurrent_v2(self._context)

    def __exit__(self, *_: object) -> None:
        self.driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def create(self, make: str, release: str, *arguments: Any) -> Handle:
        with self:
            return Handle(self, self.driver.result_of(make, *arguments), release)

    def release(self, function: str, value: int) -> None:
        """Wait, since queued work may use it. After a fork or a crash, nothing needs release."""
        with contextlib.suppress(RuntimeError), self:
            self.driver.cuStreamSynchronize(self.stream)
            getattr(self.driver, function)(value)

    def allocate(self, size: int) -> Handle:
        for is_retry in (False, True):
            if is_retry:
                gc.collect()  # Models that were dropped may hold memory, through their cycles.
            with contextlib.suppress(MemoryError):
                return self.create("cuMemAlloc_v2", "cuMemFree_v2", max(size, 1))
        with self:
            total = ctypes.c_size_t()
            free = self.driver.result_of(
                "cuMemGetInfo_v2", ctypes.byref(total), kind=ctypes.c_size_t
            )
        raise MemoryError(
            f"This needs {size / 2**30:,.2f} GiB more on the GPU, which has {free / 2**30:,.2f} "
            f"free of {total.value / 2**30:,.2f}. Use a smaller batch or model."
        )

    def event(self, *, timed: bool) -> Handle:
        return self.create("cuEventCreate", "cuEventDestroy_v2", 0 if timed else _NO_TIMING)

    def pinned(self, size: int) -> Array:
        """Page-locked host memory, for asynchronous copies."""
        require_memory(size)
        try:
            memory = self.create("cuMemHostAlloc", "cuMemFreeHost", size, 0)
        except MemoryError:
            raise MemoryError(
                f"The host can't page-lock {size / 2**20:,.1f} MiB more of its memory for copies "
                "to and from the GPU. Use a smaller batch."
            ) from None
        buffer: Any = (ctypes.c_uint8 * size).from_address(memory.value)
        buffer.memory = memory  # It lives as long as any view of it.
        return np.frombuffer(buffer, np.uint8)

    def upload(self, address: int, array: Array) -> None:
        """Waits, since the driver doesn't promise to have read the array when its call returns."""
        if array.size:
            with self:
                self.driver.cuMemcpyHtoDAsync_v2(
                    address, array.ctypes.data, array.nbytes, self.stream
                )
                self.driver.cuStreamSynchronize(self.stream)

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
        values = self.device.download(np.empty(self.shape, self.dtype), self.address)
        return np.asarray(values, dtype)

    def __setitem__(self, _: Any, values: Any) -> None:
        device = self.device
        is_here = isinstance(values, DeviceArray) and values.device is device
        if is_here and values.dtype == self.dtype:
            if self.size and values is not self:
                with device:
                    copy = device.driver.cuMemcpyDtoDAsync_v2
                    copy(self.address, values.address, self._bytes, device.stream)
            return
        array = np.empty(self.shape, self.dtype)
        array[...] = values
        device.upload(self.address, array)
