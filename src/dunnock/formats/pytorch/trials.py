"""The batches on which an import is compared with its module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dunnock.formats.pytorch.capture import ModuleCall
from dunnock.formats.pytorch.conditions import BATCH, Condition
from dunnock.formats.pytorch.state import in_mode, preserved, torch

_LONGEST = 20  # A longer example is cut to this, if the module takes that.


def trial_sizes(call: ModuleCall, conditions: Sequence[Condition]) -> list[dict[str, int]]:
    """Two small batches that the module takes: of different sizes and lengths, if it allows."""
    example = call.sizes
    lengths = {name: n for name, n in example.items() if name != BATCH}

    def fits(sizes: Mapping[str, int]) -> bool:
        if not all(each.holds(sizes) for each in conditions):
            return False
        if lengths.items() <= sizes.items():
            return True
        try:  # Only a run shows whether the user's code takes another length.
            with preserved(call.module, torch.float32), in_mode(call.module, True):
                call(resized(call, sizes, torch.float32, torch.Generator()))
        except Exception:
            return False
        return True

    def first_fitting(samples: int, options: Sequence[Mapping[str, int]]) -> dict[str, int]:
        batches = ({BATCH: n, **each} for n in (samples, example[BATCH]) for each in options)
        return next(filter(fits, batches), example)

    first = first_fitting(2, [{name: min(n, _LONGEST) for name, n in lengths.items()}, lengths])
    changed = [{name: first[name] + more for name in lengths} for more in (1, 2, -1, 4, 8, 0)]
    return [first, first_fitting(3, changed)]


def resized(call: ModuleCall, sizes: Mapping[str, int], dtype: Any, generator: Any) -> list[Any]:
    """The example, repeated or cut to these sizes, with its floats varied a little."""
    inputs = []
    for argument, length in zip(call.arguments, call.lengths, strict=True):
        x = argument.example.cpu()
        for axis, name in zip(argument.dynamic_axes, (BATCH, length), strict=False):
            x = x.index_select(axis, torch.arange(sizes[str(name)]) % x.shape[axis])
        if x.is_floating_point():
            x, noise = x.to(dtype), torch.rand(x.shape, generator=generator).to(dtype)
            if x.min() == x.max():  # Equal values would tie in every maximum.
                x = x * (1 - noise / 2) if x.any() else noise
            elif (x != x.round()).any():  # Whole numbers may be ids or a mask.
                x = x * (1 - noise / 8)
        inputs.append(x)
    return inputs
