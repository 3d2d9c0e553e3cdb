"""What a function remembers of its calls, so that arguments like earlier ones skip the checks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dunnock.data.arrays import cast
from dunnock.data.ragged import Ragged
from dunnock.graph.batch import Batch
from dunnock.graph.types import Array
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variant import Variant


class Given(NamedTuple):
    """A call's arguments, taken apart. Calls with the same `key` pass the same checks."""

    key: tuple[Hashable, ...]
    arrays: list[Array]
    lengths: list[Array]
    named: bool  # Whether any came in a dict.


def taken_apart(arguments: Sequence[Any]) -> Given:
    kinds: list[Hashable] = []
    arrays, lengths, named = [], [], False
    for x in arguments:
        if type(x) is np.ndarray:
            kinds.append((x.shape, x.dtype, x.flags.num))
            arrays.append(x)
        elif type(x) is Ragged:
            arrays.append(values := x.values)
            lengths.append(x.lengths)
            kinds.append((len(lengths[-1]), values.shape[1:], values.dtype, values.flags.num))
        elif type(x) is dict and all(type(each) is np.ndarray for each in x.values()):
            kinds.append(tuple([(k, v.shape, v.dtype, v.flags.num) for k, v in x.items()]))
            arrays += x.values()
            named = True
        else:
            kinds.append(x is None)
    return Given(tuple(kinds), arrays, lengths, named)


@dataclass
class AsTheyAre:
    """The arguments need no conversion."""

    variant: Variant
    batch: Batch
    repeater: Callable[..., Any] | None = None

    @property
    def can_repeat(self) -> bool:
        """Whether the result is one plain array."""
        variant = self.variant
        return type(variant.trace.returned.results) is Tensor and not variant.gives_sequences


@dataclass(frozen=True)
class AfterCasts:
    """The arguments need a cast that can't fail, or a contiguous copy, and then nothing more."""

    dtypes: Sequence[str | None]

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        pairs = zip(arguments, self.dtypes, strict=True)
        return [dtype and cast(x, dtype, "an argument") for x, dtype in pairs]


def shortcut_for(
    given: Given, fed: Sequence[Array], variant: Variant, batch: Batch
) -> AsTheyAre | AfterCasts | None:
    """What later calls like this one can do, now that its arguments have been `fed`."""
    arrays = given.arrays
    # One array under two names would hide that a dict isn't in the order of the fields.
    ambiguous = given.named and len({x.ctypes.data for x in arrays}) < len(arrays)
    if False in given.key or ambiguous or [x.shape for x in arrays] != [x.shape for x in fed]:
        return None
    if all(
        x is y or x.__array_interface__ == y.__array_interface__
        for x, y in zip(arrays, fed, strict=True)
    ):
        return AsTheyAre(variant, batch)
    if given.named or given.lengths or not all(map(_always_converts, arrays, fed)):
        return None
    dtypes = (x.dtype.name for x in fed)
    return AfterCasts([None if kind is True else next(dtypes) for kind in given.key])


def _always_converts(given: Array, fed: Array) -> bool:
    safe = fed.dtype.kind == "f" or np.can_cast(given.dtype, fed.dtype)
    return safe and given.dtype.kind in "biuf"
