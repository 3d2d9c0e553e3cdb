"""Two models with the same weights' names and shapes: copying, blending and comparing."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from dunnock.data.fields import Field
from dunnock.graph.types import Array, ShapeError, Type
from dunnock.network.names import places, require_same_order
from dunnock.ops.arithmetic import where
from dunnock.ops.tensor import Tensor
from dunnock.runtime.function import Function
from dunnock.runtime.variables import Variables
from dunnock.runtime.variant import Signature, Traced
from dunnock.system.locks import all_of


def require_alike(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> None:
    wrong = []
    for name in {**ours, **theirs}:
        here, there = (each[name].shape if name in each else "missing" for each in (ours, theirs))
        if here != there:
            wrong.append(f"{name!r} is {here} in this one, and {there} in the other")
    if wrong:
        raise ShapeError(f"The models don't match: {'; '.join(wrong)}.")
    require_same_layers(ours, theirs)


def require_same_layers(ours: Mapping[str, Array], theirs: Iterable[str]) -> None:
    if made := places(theirs):
        require_same_order({name: array.shape for name, array in ours.items()}, made)


def copy_weights(ours: Variables, theirs: Variables) -> None:
    with all_of([ours.lock, theirs.lock]):
        require_alike(ours.arrays, theirs.arrays)
        ours.write(theirs.arrays)


def differences(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> dict[str, float]:
    require_alike(ours, theirs)
    found = {}
    for name, a in ours.items():
        b = theirs[name]
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        if differs.any():
            found[name] = float(abs(a[differs].astype(float) - b[differs]).max())
    return found


def blender(ours: Variables, theirs: Variables, dtype: str, backend: str) -> Callable[[Any], None]:
    """A function of the amount, which moves all of `ours` towards `theirs` in one pass."""
    require_alike(ours.arrays, theirs.arrays)
    pairs = [(old, theirs.tensors[name]) for name, old in ours.tensors.items()]
    signature = Signature((Field("the amount", Type(dtype, ())),))

    def body(_: None, amount: Tensor) -> Traced:
        # Interpolating from the nearer end is exact at 0 and 1, and leaves equal weights equal.
        near = amount < 0.5
        step = where(near, amount, amount - 1)
        ends = ((old, other.astype(dtype)) for old, other in pairs)
        return Traced((), [(a, where(near, a, b) + step * (b - a)) for a, b in ends])

    function = Function(lambda amount: (signature, [amount]), body, dtype, backend)

    def blend(amount: Any) -> None:
        if not isinstance(amount, float | numbers.Real) or not 0 <= float(amount) <= 1:
            raise ValueError(f"The amount to blend is a number from 0 to 1, not {amount!r}.")
        function.call(float(amount))

    return blend
