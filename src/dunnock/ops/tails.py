"""The polynomial from which generated code, and an exported file, compute `erfc`.

For `x >= 0`, `erfc(x) = exp(-x * x) * p(u) / (x + CENTRE)`, where `u = (x - CENTRE) / (x + CENTRE)`
(Shepherd and Laframboise, 1981).
"""

from __future__ import annotations

import functools
import math

import numpy as np

CENTRE = 3.0
REACH = {"float32": 9.5, "float64": 26.75}  # Beyond this, the result underflows.
_TERMS = {"float32": 9, "float64": 23}


@functools.cache
def coefficients(dtype: str) -> list[float]:
    """Those of `p`, lowest first."""
    terms, end = _TERMS[dtype], min(REACH[dtype], 26.5)
    last = (end - CENTRE) / (end + CENTRE)
    nodes = -1 + (last + 1) * np.sin(np.linspace(0, np.pi / 2, 16 * terms)) ** 2
    x = (CENTRE * (1 + nodes) / (1 - nodes)).astype("float32").astype(float)  # Squares are exact.
    values = np.array([math.erfc(each) * math.exp(each * each) for each in x]) * (x + CENTRE)
    u, fit = (x - CENTRE) / (x + CENTRE), np.zeros(terms)
    for _ in range(3):  # Later rounds remove the solver's own error.
        fit += np.polyfit(u, values - np.polyval(fit, u), terms - 1, rcond=1e-17, w=1 / values)
    return fit[::-1].tolist()
