"""Changes to layers' outputs for one call: replacing them, and adding noise to explore."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.data.fields import Field
from dunnock.data.ragged import Ragged
from dunnock.graph.types import Steps, Type
from dunnock.network.blueprint import Blueprint
from dunnock.ops import arithmetic, control, random, shapes
from dunnock.ops.tensor import Tensor

ByLayer = Mapping[str, Any] | None


class Edits(NamedTuple):
    """The layers to edit. Their values are arguments, so that new ones compile nothing."""

    replaced: tuple[str, ...] = ()
    noisy: tuple[str, ...] = ()

    def fields(self, blueprint: Blueprint, values: Sequence[Any]) -> tuple[Field, ...]:
        kinds = [_replacement] * len(self.replaced) + [_noise] * len(self.noisy)
        fields = []
        for kind, name, value in zip(kinds, self.replaced + self.noisy, values, strict=True):
            fields.append(kind(name, blueprint.layer(name).type, value))
        return tuple(fields)

    def functions(self, values: Sequence[Tensor]) -> dict[str, Callable[[Tensor], Tensor]]:
        """What `apply_network` takes. Noise comes after a replacement of the same layer."""
        new = dict(zip(self.replaced, values, strict=False))
        stds = dict(zip(self.noisy, values[len(new) :], strict=True))

        def edited(name: str, y: Tensor) -> Tensor:
            if name in new:
                y = shapes.broadcast_arrays(y, new[name])[1]
            if name in stds:
                valid = (stds[name] >= 0) & arithmetic.isfinite(stds[name])
                std = control.check(stds[name], valid, "The noise's standard deviation can't be {}")
                y = y + std * random.normal(y.shape)
            return y

        return {name: functools.partial(edited, name) for name in new | stds}


def parse_edits(replace: ByLayer, noise: ByLayer) -> tuple[Edits, list[Any]]:
    replace, noise = {} if replace is None else replace, {} if noise is None else noise
    if not isinstance(replace, Mapping) or not isinstance(noise, Mapping):
        raise ValueError("replace= and noise= are dicts, keyed by the names of layers.")
    return Edits(tuple(replace), tuple(noise)), [*replace.values(), *noise.values()]


def _is_one_row(value: Any, type: Type) -> bool:
    """Whether a replacement is for every sample and step alike."""
    if isinstance(value, Ragged) or (isinstance(value, list) and isinstance(type.rows, Steps)):
        return False
    shape = value.shape if hasattr(value, "shape") else as_numbers(value, "a replacement").shape
    return shape == type.row_shape


def _replacement(name: str, type: Type, value: Any) -> Field:
    what = f"the replacement for {name!r}"
    if _is_one_row(value, type):
        return Field(what, type.with_shape(type.row_shape))
    return Field.like(what, type)


def _noise(name: str, type: Type, std: Any) -> Field:
    if not type.dtype.startswith("float"):
        raise ValueError(f"Noise can't be added to {name!r}, which is {type.dtype}.")
    what = f"the noise's standard deviation at {name!r}"
    return Field(what, type.with_shape(type.row_shape if np.ndim(std) else ()))
