"""Adding up the cotangents that a value's users send it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from dunnock.ops import leaves
from dunnock.ops.primitive import Derivative, total
from dunnock.ops.shapes import Concatenate, Slice, replaced
from dunnock.ops.tensor import Tensor


class Accumulator:
    """The cotangents of slices are joined side by side, not each padded with zeros and added.

    A tensor that is cut into n columns then has a gradient of size n, and not n squared.
    """

    def __init__(self) -> None:
        self._sum: Derivative = None
        self._slices: dict[tuple[int, int], list[tuple[Slice, Tensor]]] = defaultdict(list)

    def add(self, cotangent: Derivative) -> None:
        self._sum = total([self._sum, cotangent])

    def add_slice(self, cut: Slice, extent: int, cotangent: Tensor) -> None:
        self._slices[cut.axis, extent].append((cut, cotangent))

    def total(self) -> Derivative:
        while self._slices:
            (axis, extent), slices = self._slices.popitem()
            for disjoint in _without_overlaps(slices):
                self.add(Concatenate(axis)(*_with_gaps_filled(disjoint, extent)))
        return self._sum


def _without_overlaps(slices: list[tuple[Slice, Tensor]]) -> list[list[tuple[Slice, Tensor]]]:
    layers: list[list[tuple[Slice, Tensor]]] = []
    for cut, cotangent in sorted(slices, key=lambda each: (each[0].start, each[0].stop)):
        layer = next((layer for layer in layers if layer[-1][0].stop <= cut.start), None)
        if layer is None:
            layers.append(layer := [])
        layer.append((cut, cotangent))
    return layers


def _with_gaps_filled(slices: list[tuple[Slice, Tensor]], extent: int) -> Iterator[Tensor]:
    def zeros(width: int) -> list[Tensor]:
        cut, like = slices[0]
        return [leaves.zeros(replaced(like.shape, cut.axis, width), like.dtype)] if width else []

    end = 0
    for cut, cotangent in slices:
        yield from zeros(cut.start - end)
        yield cotangent
        end = cut.stop
    yield from zeros(extent - end)
