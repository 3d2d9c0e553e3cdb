"""Random draws in traced code.

A number is a hash of the call's key, the place in the code, the sample, the time step and the
position in the row. So it doesn't depend on threads, on the back end, or on the other samples.
"""

from __future__ import annotations

import hashlib
import math
import numbers
import os
from contextlib import AbstractContextManager
from typing import Any

from dunnock.graph.types import Rows, Shape, Steps, require
from dunnock.ops import arithmetic, control, leaves, ordering, scope, sequences, shapes
from dunnock.ops.tensor import Operand, Tensor
from dunnock.system.pickling import publish

__all__ = ["bernoulli", "categorical", "normal", "permutation", "uniform"]

_FRACTION_BITS = 23


def random_seed(seed: int | None) -> int:
    """The seed, or a fresh one for `None`."""
    if seed is None:
        return int.from_bytes(os.urandom(4), "little")
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**64:
        raise ValueError(f"A seed is a whole number from 0 to 2**64 - 1, not {seed!r}.")
    return int(seed)


def require_dropout(rate: float) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"A dropout rate is at least 0 and below 1, not {rate}.")


def key_from(seed: int) -> int:
    return int.from_bytes(hashlib.sha256(b"%d" % seed).digest()[:4], "little", signed=True)


def mix(key: Operand, number: Operand) -> Tensor:
    """A new key from a key and a counter."""
    return arithmetic.apply("mix", key, number)


def site_key() -> Tensor:
    """A key for this call site alone and, in an ensemble, for this member alone."""
    member = scope.current().member
    return mix(_next_site(), Tensor(member)) if member else _next_site()


def _next_site() -> Tensor:
    active = scope.current()
    active.random_sites += 1
    return mix(_key(), active.random_sites)


def _key() -> Tensor:
    inner = scope.current().key
    return Tensor(inner) if inner else control.Key()()


def varying_with(number: Tensor) -> AbstractContextManager[None]:
    """Make the draws in here differ with `number`: a loop's pass, or a member of a `vmap`."""
    # Sites are numbered from 1, so stream 0 is free for this.
    return scope.overriding(key=mix(mix(_key(), 0), number).node)


def for_member(number: Tensor, count: int) -> AbstractContextManager[None]:
    """Make each draw in here one of `count` parts of a wider row, which has one key for all."""
    outer = scope.current().member
    return scope.overriding(member=(Tensor(outer) * count + number if outer else number).node)


def bits(shape: Shape) -> Tensor:
    """32 random bits in each element."""
    key, member = _next_site(), scope.current().member
    if shape and isinstance(rows := shape[0], Rows):
        if isinstance(rows, Steps):
            key = sequences.Spread(rows)(mix(key, leaves.iota(rows.samples)))
            key = mix(key, leaves.Times(rows)())
        else:
            key = mix(key, leaves.iota(rows))
        shape = shape[1:]
        key = key.reshape(rows, *(1,) * len(shape))
    places = leaves.iota(size := math.prod(shape)).reshape(shape)
    return mix(key, (places + Tensor(member) * size).astype("int32") if member else places)


def uniform(shape: Any, *, low: Operand = 0.0, high: Operand = 1.0, dtype: Any = None) -> Tensor:
    """Draws between `low` and `high`. The shape may be another tensor's."""
    cells = 2**_FRACTION_BITS
    # The middle of a cell is never 0 or 1, so its logarithm is safe.
    cell = bits(shapes.as_shape(shape)) // (2**32 // cells) + cells // 2
    return (cell.astype(dtype) + 0.5) * (1 / cells) * (high - low) + low


def normal(shape: Any, *, mean: Operand = 0.0, std: Operand = 1.0, dtype: Any = None) -> Tensor:
    """Gaussian draws, by the Box-Muller transform."""
    radius = arithmetic.sqrt(-2 * arithmetic.log(uniform(shape, dtype=dtype)))
    return radius * arithmetic.cos(uniform(shape, high=2 * math.pi, dtype=dtype)) * std + mean


def bernoulli(probability: Operand, shape: Any = None) -> Tensor:
    """Booleans that are true with `probability`."""
    return uniform(leaves.as_tensor(probability).shape if shape is None else shape) < probability


def permutation(count: Any) -> Tensor:
    """The numbers below `count`, in a random order. It may be a batch's `x.shape[0]`."""
    require(not isinstance(count, Steps), "The steps of sequences can't be shuffled together.")
    keys = bits(shapes.as_shape(count))  # The hash of distinct numbers is distinct.
    if isinstance(count, numbers.Integral):
        return ordering.argsort(keys)
    return (keys[None] < keys[:, None]).sum(-1).astype("int32")


def categorical(logits: Operand) -> Tensor:
    """A class id for each row of logits, drawn from their softmax."""
    logits = leaves.as_tensor(logits)
    gumbel = -arithmetic.log(-arithmetic.log(uniform(logits.shape, dtype=logits.dtype)))
    return (logits + gumbel).argmax(-1)


publish("dunnock.random", globals())
