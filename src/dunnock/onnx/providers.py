"""ONNX Runtime's execution providers, as names for our back ends."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from dunnock.onnx.errors import InvalidArgument
from dunnock.runtime.backends import backend_named

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def get_all_providers() -> list[str]:
    """The providers that there are, whether or not this machine can run them."""
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    """The CPU's provider, after CUDA's if `backend="cuda"` can run here."""
    return [CPU] if _obstacle("cuda") else [CUDA, CPU]


def get_device() -> str:
    """Either "GPU", if CUDA's provider is available, or "CPU"."""
    return "CPU" if _obstacle("cuda") else "GPU"


def _obstacle(backend: str) -> str | None:
    try:
        backend_named(backend)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


def backend_for(providers: Any, options: Sequence[Mapping[str, Any]] | None) -> str:
    """The back end of the first provider that can run here. Each one before it gets a warning."""
    if isinstance(providers, str) or (options and len(options) != len(providers or ())):
        raise InvalidArgument("`providers` is a list, and `provider_options` has a dict for each.")
    for number, provider in enumerate(providers or ()):
        name, own = (provider, {}) if isinstance(provider, str) else provider
        if name == CPU:
            break
        device = (options[number] if options else own).get("device_id")
        backend = "cuda" if device is None else f"cuda:{device}"
        obstacle = _obstacle(backend) if name == CUDA else f"There are only {CUDA} and {CPU}."
        if not obstacle:
            return backend
        warnings.warn(f"The provider {name} is passed over. {obstacle}", stacklevel=3)
    return "native"
