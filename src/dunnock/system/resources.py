"""The cores and the memory that the system, and any container, allow this process."""

from __future__ import annotations

import contextlib
import gc
import math
from collections.abc import Iterator
from pathlib import Path

# Asking the system about a smaller allocation would cost a noticeable share of filling it.
LARGE_BYTES = 2**26
_BYTES_BETWEEN_COLLECTIONS = 2**27
_uncollected_bytes = 0


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores the process may keep busy."""
    limits = [math.inf]
    for group in _groups(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max" for no limit.
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                limits += [quota / period] if quota > 0 else []
    return min(limits)


def available_memory(root: Path = Path("/")) -> float:
    """The bytes that can be filled before Linux kills a process. Elsewhere there is no bound."""
    system = _counters(root / "proc/meminfo")
    limits = [1024 * (system.get("MemAvailable:", math.inf) + system.get("SwapFree:", 0))]
    for group in _groups(root, "memory"):
        for files in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((group / f"memory.{name}").read_text()) for name in files)
                # Cached files count as used, but are dropped to make room.
                usage, names = _counters(group / "memory.stat"), ("active_file", "inactive_file")
                cached = sum(usage.get(f"total_{name}", usage.get(name, 0)) for name in names)
                limits.append(limit - used + cached)
    return min(limits)


def require_memory(size: int) -> None:
    """Raise unless `size` more bytes fit. Linux would grant them, and kill us as they fill."""
    if size < LARGE_BYTES or size <= available_memory():
        return
    gc.collect()
    if size > (available := available_memory()):
        raise MemoryError(
            f"This needs {size / 2**30:,.2f} GiB of memory, and {available / 2**30:,.2f} GiB is "
            "available. Use a smaller batch, or less data in one call."
        )


def make_room(size: int) -> None:
    """Check that a long-lived array fits, and collect garbage if many have been allocated."""
    global _uncollected_bytes
    # A dropped model is freed by the cycle collector, which counts objects and not their bytes.
    if _uncollected_bytes > _BYTES_BETWEEN_COLLECTIONS and gc.isenabled():
        _uncollected_bytes = 0
        gc.collect()
    require_memory(size)
    _uncollected_bytes += size


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our control group and of all above it, in either version of cgroups."""
    paths = {"": "/", controller: "/"}
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= {name: path for name in controllers.split(",") if name in paths}
    for mount, path in paths.items():
        own = Path(path.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / mount / group for group in (own, *own.parents))


def _counters(path: Path) -> dict[str, int]:
    try:
        lines = map(str.split, path.read_text().splitlines())
        return {name: int(value) for name, value, *_ in lines}
    except (OSError, ValueError):
        return {}
