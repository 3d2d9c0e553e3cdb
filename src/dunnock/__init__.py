"""Small and medium neural networks on the CPU, through generated SIMD code."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from dunnock._public import *  # noqa: F403
else:
    # NumPy and LLVM load at the first use of a name, so that `dunnock --help` needs neither.
    def __getattr__(name: str) -> Any:
        public = importlib.import_module("dunnock._public")
        globals().update({each: getattr(public, each) for each in ["__all__", *public.__all__]})
        if name not in globals():
            raise AttributeError(f"module 'dunnock' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
