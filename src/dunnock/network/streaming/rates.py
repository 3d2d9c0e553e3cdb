"""How many steps a block completes after strides, unpadded windows and upsampling.

A stream has always given just what the whole graph gives for the steps so far. So a layout's part
of a block is its length after the block, less its length before.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from dunnock.graph.lazy import cached_property
from dunnock.graph.types import Steps
from dunnock.ops import arithmetic
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class Rates:
    """The layouts other than the input's.

    Their lengths follow from the stream's *position*: the number of steps that it has taken, less
    any whole periods after the first step of every layout. A position never overflows.
    """

    layouts: Sequence[Steps]

    @cached_property
    def latency(self) -> int:
        """How many steps come before the one that gives every layout its first."""
        return max(map(_shortest_source, self.layouts), default=1) - 1

    @cached_property
    def period(self) -> int:
        """The fewest steps after which every window is in the same phase again."""
        period = 1
        for layout in self.layouts:
            rate = Fraction(1)
            for factor, _, stride in layout.resizes:
                rate *= Fraction(factor, stride)
                period = math.lcm(period, rate.denominator)
        return period

    def counts(self, position: int, steps: int) -> list[int]:
        """Each layout's part of a block of `steps`."""
        return [length(each, position + steps) - length(each, position) for each in self.layouts]

    def advanced(self, position: Tensor, steps: Tensor) -> Tensor:
        periods = arithmetic.maximum(position + steps - (self.latency + 1), 0) // self.period
        return position + steps - periods * self.period


def length(layout: Steps, steps: Any, maximum: Callable[[Any, int], Any] = max) -> Any:
    """A sequence's length in a layout, from that in its source: a number, or a tensor."""
    for factor, offset, stride in layout.resizes:
        steps = maximum(steps * factor + offset, 0) // stride * (steps > 0)
    return steps


def longest_block(layout: Steps) -> Steps:
    """The layout whose length bounds a block's count in `layout`, at any position."""
    resizes = (
        (factor, max(offset, stride - 1), stride) for factor, offset, stride in layout.resizes
    )
    return Steps(layout.source, layout.samples, tuple(resizes))


def _shortest_source(layout: Steps) -> int:
    """The fewest steps that leave one in the layout."""
    steps = 1
    for factor, offset, stride in reversed(layout.resizes):
        steps = max(-((offset - steps * stride) // factor), 1)
    return steps
