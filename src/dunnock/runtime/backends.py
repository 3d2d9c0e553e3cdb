"""The back ends by name."""

from __future__ import annotations

from dunnock.runtime.cuda import CudaExecutable
from dunnock.runtime.executable import ArrayExecutable, Executable
from dunnock.runtime.native.executable import NativeExecutable

BACKENDS: dict[str, type[Executable]] = {
    "native": NativeExecutable,
    "numpy": ArrayExecutable,
    "cuda": CudaExecutable,
}


def backend_named(name: str) -> type[Executable]:
    """Raises if there is no such back end, or if this machine can't run it."""
    if name not in BACKENDS:
        raise ValueError(f"The back end is one of {', '.join(map(repr, BACKENDS))}, not {name!r}.")
    BACKENDS[name].namespace()
    return BACKENDS[name]
