"""Small and medium neural networks on the CPU, through generated SIMD code."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from dunnock.system.pickling import AliasImporter
from dunnock.system.version import VERSION

__version__ = VERSION

sys.meta_path.append(AliasImporter())

if TYPE_CHECKING:
    from dunnock._public import *  # noqa: F403
else:
    # NumPy and LLVM load at the first use of a name, so that `dunnock --help` needs neither.
    def __getattr__(name: str) -> Any:
        namespace = importlib.import_module("dunnock._namespace")
        globals().update(namespace.NAMES)
        found = globals() if name in globals() else namespace.PRIVATE_NAMES
        if name not in found:
            raise AttributeError(f"module 'dunnock' has no attribute {name!r}")
        return found[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
