"""Models from PyTorch's modules, and their weights back again."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from dunnock.model.model import Model, from_record
from dunnock.ops.random import random_seed

Module = TypeVar("Module")


def from_torch(
    module: Any,
    example: Any,
    *,
    time_axis: int | Sequence[int | None] | None = None,
    seed: int | None = None,
    backend: str = "native",
    precision: str | None = None,
    verify: bool = True,
) -> Model:
    """A model that computes and trains as a `torch.nn.Module` does, at any batch size.

    `example` is a batch that the module takes: a tensor, a tuple of them, or a dict of keywords.
    With `time_axis`, the inputs are sequences of any lengths; a tuple gives each input's axis, or
    `None`. Weights go by their names in the `state_dict`. The module is left as it was.

    The import is tested against the module, on outputs, gradients and buffers, and raises
    `ValueError` if they differ. `verify=False` skips that.
    """
    from dunnock.formats.pytorch.model import read  # It imports PyTorch.

    record = read(module, example, time_axis, verify).with_precision(precision)
    return from_record(dataclasses.replace(record, seed=random_seed(seed)), backend)


def to_torch(model: Model, module: Module) -> Module:
    """Write the weights and running statistics of a model from `from_torch` back to its module."""
    from dunnock.formats.pytorch.model import write

    if not isinstance(model, Model):
        raise TypeError(
            f"to_torch takes a dn.Model and then a module, not a {type(model).__name__}."
        )
    model.internals.blueprint.require_float("go back to its module")
    write(model.get_weights(), model.metadata, module)
    return module
