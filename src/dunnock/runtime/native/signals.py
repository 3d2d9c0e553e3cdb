"""How a long native loop learns of Ctrl-C, which Python handles only between bytecodes."""

from __future__ import annotations

import ctypes

import numpy as np

# The first takes Python's note of a SIGINT, and the second puts it back for Python to handle. As a
# callback, the first holds the GIL, and runs no bytecode in which the handler could raise.
_FUNCTIONS = (
    ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.pythonapi["PyOS_InterruptOccurred"]),
    ctypes.pythonapi["PyErr_SetInterrupt"],
)
INTERRUPT_TABLE = np.array([ctypes.cast(f, ctypes.c_void_p).value for f in _FUNCTIONS], "uint64")
