"""How many steps a block completes after strides, unpadded windows and upsampling.

A stream's output so far always equals the whole graph's output on the input so far. So the number
of steps that a block adds to a layout is its length after the block, minus its length before.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from dunnock.graph.lazy import cached_property
from dunnock.graph.types import Steps
from dunnock.ops import arithmetic
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class Rates:
    """The layouts whose frame rate or delay differs from the input's.

    Their lengths follow from the stream's *position*: the number of input steps so far. Once past
    the latency, it is kept modulo the period, so that it never overflows.
    """

    layouts: Sequence[Steps]

    @cached_property
    def latency(self) -> int:
        """How many input steps can pass before every layout has produced a step."""
        return max(map(Steps.shortest_source, self.layouts), default=1) - 1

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
        """How many steps each layout gains from a block of `steps` input steps."""
        return [each.length(position + steps) - each.length(position) for each in self.layouts]

    def advanced(self, position: Tensor, steps: Tensor) -> Tensor:
        periods = arithmetic.maximum(position + steps - (self.latency + 1), 0) // self.period
        return position + steps - periods * self.period


def longest_block(layout: Steps) -> Steps:
    """The layout whose length bounds a block's count in `layout`, at any position."""
    resizes = (
        (factor, max(offset, stride - 1), stride) for factor, offset, stride in layout.resizes
    )
    return Steps(layout.source, layout.samples, tuple(resizes))
