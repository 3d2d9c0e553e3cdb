"""An objective in the forms that SciPy takes: float64 in and out, whatever the model's type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dunnock.graph.types import Array
from dunnock.system.extras import optional

Means = Callable[..., list[Array]]


class ScipyObjective:
    """For `scipy.optimize.minimize(f, f.x0, jac=True, hessp=f.hessp)`.

    `x0` is the model's weights when this was made. The model doesn't change: give the result to
    `model.set_flat`.
    """

    def __init__(self, x0: Array, gradient: Means, hessian: Means, gauss_newton: Means) -> None:
        self.x0 = x0.astype(np.float64)
        self._gradient, self._hessian, self._gauss_newton = gradient, hessian, gauss_newton

    def __call__(self, weights: Any) -> tuple[float, Array]:
        """`(value, gradient)`."""
        value, gradient = self._gradient(weights)
        return float(value), gradient.astype(np.float64)

    def hessp(self, weights: Any, v: Any) -> Array:
        """The Hessian's product with `v`."""
        return self._hessian(weights, v)[0].astype(np.float64)

    def gauss_newton(self, weights: Any, v: Any) -> Array:
        """The Gauss-Newton matrix's product with `v`, which may stand in for `hessp`."""
        return self._gauss_newton(weights, v)[0].astype(np.float64)


def symmetric_operator(size: int, product: Means) -> Any:
    def multiply(v: Array) -> Array:
        return product(np.ravel(v))[0].astype(np.float64)

    linalg = optional("scipy.sparse.linalg", extra="scipy")
    return linalg.LinearOperator((size, size), multiply, multiply, dtype=np.float64)
