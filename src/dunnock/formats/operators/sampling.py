"""GridSample: reading an image or a volume at coordinates that are data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from dunnock.formats.importing.calls import Converter, OpCall
from dunnock.formats.importing.values import Value, elementwise, part, reshaped
from dunnock.formats.operators.indexing import take
from dunnock.graph.types import require
from dunnock.ops import arithmetic as ops
from dunnock.ops import leaves
from dunnock.ops.tensor import Tensor

_CUBIC = -0.75  # The free parameter of Keys's cubic convolution.


def _taps(place: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The whole coordinates that a sample at `place` reads, each with its weight."""
    if mode == "nearest":
        return [(ops.rint(place), leaves.ones_like(place))]
    left = ops.floor(place)
    t = place - left
    if mode == "linear":
        return [(left, 1 - t), (left + 1, t)]
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [_CUBIC * (((d - 5) * d + 8) * d - 4) for d in (1 + t, 2 - t)]
    return [(left - 1, far[0]), (left, near[0]), (left + 1, near[1]), (left + 2, far[1])]


def _reflected(index: Tensor, extent: int, corners: bool) -> Tensor:
    """Mirrored about the outer pixels' centres if the corners are aligned, or else their edges."""
    period = max(2 * (extent - corners), 1)
    phase = index % period
    return ops.minimum(phase, period - (not corners) - phase)


def _grid_sample(call: OpCall) -> Value:
    (x, grid), corners = call.values, bool(call.get("align_corners", 0))
    mode = call.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic")
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    require(
        3 <= x.ndim == grid.ndim == grid.extent(-1) + 2 <= 5,
        f"A grid of shape {grid.shape} doesn't fit an input of shape {x.shape}.",
    )
    extents = [x.extent(axis) for axis in range(2, x.ndim)]
    require(0 < math.prod(extents) < 2**31, f"It can't sample an input of shape {x.shape}.")
    # The grid lists its coordinates from the last axis to the first.
    columns = [part(grid, -1, n, n + 1).squeezed(-1) for n in reversed(range(len(extents)))]

    def along(axis: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each tap's offset among the pixels, its weight, and whether it reads one."""
        extent, unit = extents[axis], columns[axis].tensor + 1
        place = unit / 2 * (extent - 1) if corners else (unit * extent - 1) / 2
        for index, weight in _taps(place, mode.removeprefix("bi")):
            index = _reflected(index, extent, corners) if padding == "reflection" else index
            clamped = ops.where(index > 0, ops.minimum(index, extent - 1), 0)  # NaN becomes 0.
            offset = clamped.astype("int32") * math.prod(extents[axis + 1 :])
            yield offset, weight, (clamped == index) | (padding != "zeros")

    pixels = reshaped(x, (*x.shape[:2], math.prod(extents))).transposed((0, 2, 1))
    terms = []
    for taps in itertools.product(*map(along, range(len(extents)))):
        offset, weight, inside = (
            columns[0].with_tensor(functools.reduce(combine, parts))
            for combine, parts in zip(
                (ops.add, ops.multiply, ops.logical_and), zip(*taps, strict=True), strict=True
            )
        )
        factors = (each.unsqueezed(each.ndim) for each in (weight, inside))
        terms.append(elementwise(_weighted, take(pixels, offset, 1, 1), *factors))
    y = elementwise(lambda *each: functools.reduce(ops.add, each).astype(x.dtype), *terms)
    return y.transposed((0, y.ndim - 1, *range(1, y.ndim - 1)))


def _weighted(pixel: Tensor, weight: Tensor, inside: Tensor) -> Tensor:
    return ops.where(inside, pixel * weight, 0)


CONVERTERS: dict[str, Converter] = {"GridSample": _grid_sample}
