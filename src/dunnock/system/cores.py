"""How many cores to run threads on, and what they have, on Linux, Windows and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import sys
from pathlib import Path

from dunnock.system.resources import cpu_quota

_AT_HWCAP, _AT_HWCAP2 = 16, 26  # Where Linux tells a process which features it may use.


def allowed_cores() -> set[int]:
    """The numbers of the cores that this process may run on."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    if sys.platform == "win32":
        kernel, ours, all_ = ctypes.windll.kernel32, ctypes.c_size_t(), ctypes.c_size_t()
        this_process = ctypes.c_void_p(-1)
        kernel.GetProcessAffinityMask(this_process, ctypes.byref(ours), ctypes.byref(all_))
        if ours.value:  # It is 0 for a process that spans several groups of 64 cores.
            return {core for core in range(64) if ours.value >> core & 1}
    # A stage ends with its slowest shard, so Apple's efficiency cores would hold up the others.
    fast = _sysctl(b"hw.perflevel0.logicalcpu") if sys.platform == "darwin" else 0
    return set(range(fast or os.cpu_count() or 1))


def available_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, and that its container may keep busy."""
    return math.ceil(min(len(allowed_cores()), cpu_quota(root)))


def cache_bytes(root: Path = Path("/")) -> int | None:
    """The size of a core's L2 cache, if the system says. Apple's is shared by four cores."""
    if sys.platform == "darwin":
        return _sysctl(b"hw.perflevel0.l2cachesize") // 4 or None
    with contextlib.suppress(OSError, ValueError):
        size = (root / "sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return 1024 * int(size.strip().removesuffix("K")) or None
    return None


def arm_dot_products() -> dict[str, bool]:
    """Whether every core of a 64-bit Arm processor has SDOT, and USDOT, by LLVM's names."""
    if sys.platform == "darwin":
        return {"dotprod": True, "i8mm": bool(_sysctl(b"hw.optional.arm.FEAT_I8MM"))}
    if sys.platform == "win32":
        present = ctypes.windll.kernel32.IsProcessorFeaturePresent  # Of PF_ARM_V82_DP and _I8MM.
        return {"dotprod": bool(present(43)), "i8mm": bool(present(66))}
    return {"dotprod": _capability(_AT_HWCAP, 20), "i8mm": _capability(_AT_HWCAP2, 13)}


def _capability(entry: int, bit: int) -> bool:
    read = getattr(ctypes.CDLL(None), "getauxval", None)  # The BSDs have none.
    return read is not None and bool(read(ctypes.c_ulong(entry)) >> bit & 1)


def _sysctl(name: bytes) -> int:
    """A number from macOS's kernel, or 0 if it has no such name."""
    value, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    nothing_to_set = None, ctypes.c_size_t(0)
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), *nothing_to_set)
    return value.value
