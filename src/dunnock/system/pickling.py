"""The module paths that pickles name.

A pickle finds a class or function by its module, so each one that a pickle can hold is given a
public module as its own. The code can then move without breaking anyone's files.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Module paths in `dunnock` that aren't files, and the module that each imports. Stored pickles
# depend on every row.
ALIASES = {
    # Public modules.
    "caffe": "training.caffe",
    "decoding": "training.metrics.decoding",
    "linalg": "ops.linalg",
    "losses": "training.losses",
    "metrics": "training.metrics",
    "optim": "training.optim",
    "plots": "training.diagnostics.plots",
    "random": "ops.random",
    # Paths in the pickles of 0.1.0.
    "formats.record": "network.blueprint",
    "nn.convolution": "nn",
    "nn.loading": "model.loading",
    "nn.model": "model.model",
    "nn.moments": "data.moments",
    "nn.network": "model.inputs",
    "nn.plain": "nn.basic",
    "nn.pretrained": "model.pretrained",
    "nn.stream": "model.stream",
    "nn.summary": "model.summary",
    "runtime.jit": "runtime.transforms",
    "runtime.pool": "runtime.native.pool",
    "runtime.ragged": "data.ragged",
    "runtime.stored": "data.lazy_rows",
    "tables.applying": "tables.prediction",
    "tables.learning": "tables.training",
    "training.ctc": "training.losses",
    "training.decoding": "training.metrics.decoding",
    "training.derivative_check": "training.diagnostics.derivative_check",
    "training.history": "training.fit.history",
    "training.inspection": "training.diagnostics.inspection",
    "training.jacobian": "model.jacobian",
    "training.plots": "training.diagnostics.plots",
    "training.run": "training.fit.run",
    "training.schedules": "training.optim",
    "training.scoring": "training.losses",
}


def publish(path: str, namespace: Mapping[str, Any], *private: Any) -> None:
    """Set `__module__` to `path` for a namespace's `__all__`, and for some `private` objects.

    Pickles name the private ones too, so their names and attributes can never change.
    """
    for value in [*(namespace[name] for name in namespace.get("__all__", ())), *private]:
        if not isinstance(value, ModuleType):
            value.__module__ = path


class AliasImporter:
    """An import hook for `ALIASES`."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        known = package == "dunnock" and path in ALIASES
        return ModuleSpec(name, self) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        target = ALIASES[module.__name__.removeprefix("dunnock.")]
        sys.modules[module.__name__] = importlib.import_module(f"dunnock.{target}")
