"""Declaring a model's inputs, and matching what callers pass to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.graph.types import DTYPES, Samples, ShapeError, Steps, Type
from dunnock.network.blueprint import Blueprint
from dunnock.ops import leaves, shapes
from dunnock.ops.tensor import Tensor


class Input:
    """The shape of one sample or, with `sequence=True`, of one step of a sequence.

    Without a `dtype` it has the model's float type. `Input((), dtype="int32")` is an id.
    """

    def __init__(self, shape: Any, *, dtype: Any = None, sequence: bool = False) -> None:
        try:
            self.shape = shapes.as_shape(shape)
        except TypeError:
            self.shape = (-1,)
        if not all(isinstance(extent, int) and extent > 0 for extent in self.shape):
            raise ValueError(
                f"An input's shape is positive sizes with no batch axis, not {shape!r}."
            )
        self.dtype = None if dtype is None else np.dtype(dtype).name
        if self.dtype not in (None, *DTYPES):
            raise ValueError(f"An input's dtype is one of {', '.join(DTYPES)}, not {self.dtype}.")
        self.sequence = bool(sequence)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Input) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"Input({self.shape}, dtype={self.dtype!r}, sequence={self.sequence})"


def input_type(declared: Input, name: str | None, float_type: str) -> Type:
    is_float = declared.dtype is None or declared.dtype.startswith("float")
    rows = Steps("input" if name is None else f"input {name}") if declared.sequence else Samples()
    return Type(float_type if is_float else str(declared.dtype), (rows, *declared.shape))


def declared_inputs(blueprint: Blueprint) -> dict[str | None, Input]:
    names = blueprint.input_names
    return {
        name: Input(
            node.type.row_shape,
            dtype=None if node.dtype == blueprint.dtype else node.dtype,
            sequence=isinstance(node.rows, Steps),
        )
        for name, node in zip(names, blueprint.input_nodes, strict=True)
    }


def given_tensors(
    blueprint: Blueprint, inputs: Sequence[Any], named: Mapping[str, Any]
) -> list[Tensor]:
    """The arguments of a model that is called in traced code: by position, by name, or a dict."""
    names = blueprint.input_names
    if len(inputs) == 1 and not named and isinstance(inputs[0], Mapping):
        return given_tensors(blueprint, [], inputs[0])
    if set(names[len(inputs) :]) != set(named) or len(inputs) > len(names):
        wanted = f"the inputs {list(names)}" if blueprint.inputs else "one input, with no name"
        raise ShapeError(
            f"The model takes {wanted}, but got {len(inputs)} by position and {list(named)}."
        )
    given = [*inputs, *(named[str(name)] for name in names[len(inputs) :])]
    return [leaves.as_tensor(x, blueprint.dtype) for x in given]


def in_order(x: Any, names: Sequence[str | None]) -> list[Any]:
    """The value for each input. One needn't be named, and several may be a tuple."""
    if len(names) == 1 and (names[0] is None or not isinstance(x, Mapping)):
        return [x]
    if isinstance(x, tuple) and len(x) == len(names):
        return list(x)
    if not isinstance(x, Mapping) or set(x) != set(names):
        found = f"the keys {list(x)}" if isinstance(x, Mapping) else type(x).__name__
        raise ShapeError(f"Expected a dict with the inputs {list(names)}, got {found}.")
    return [x[name] for name in names]
