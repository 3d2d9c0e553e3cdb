"""The back ends by name."""

from __future__ import annotations

import re

from dunnock.runtime.backend import Backend
from dunnock.runtime.executable import ArrayExecutable
from dunnock.runtime.native.backend import HostBackend, ReferenceBackend
from dunnock.runtime.native.executable import NativeExecutable

BACKENDS: dict[str, Backend] = {
    "native": HostBackend(NativeExecutable),
    "numpy": ReferenceBackend(ArrayExecutable, proves_updates=False),
}


def backend_named(name: str) -> Backend:
    """Raises if there is no such back end, or if this machine can't run it."""
    if name in BACKENDS:
        return BACKENDS[name]
    if isinstance(name, str) and (gpu := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        from dunnock.runtime.cuda.backend import cuda_backend  # Most programs never need it.

        return cuda_backend(int(gpu[1]) if gpu[1] else None)
    raise ValueError(
        f"The back end is 'native', 'numpy', 'cuda', or a GPU such as 'cuda:1'; not {name!r}."
    )
