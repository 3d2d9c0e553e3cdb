"""The two gradients of a convolution three wide, in half the multiplications.

Along the width, Winograd's F(4, 3) gets four outputs from six products, not twelve (Lavin and Gray,
2016): `y = OUTPUT @ ((KERNEL @ w) * (INPUT @ x))`. The gradients are its transposes.

The convolution itself stays direct. The transform leaves rounding errors where a result is exactly
zero or two are equal, and those would decide which way a ReLU or a maximum goes.
"""

from __future__ import annotations

import numpy as np

from dunnock.graph.types import Array, Shape
from dunnock.ops import shapes
from dunnock.ops.products import Contract
from dunnock.ops.tensor import Tensor
from dunnock.ops.windows import Fold, Sliding, Windows

# Polynomials are multiplied through their values at 0, 1, -1, 2, -2 and infinity.
_POINTS = np.array([0, 1, -1, 2, -2])
_OUTPUT = np.vstack([np.vander(_POINTS, 4, increasing=True), [0, 0, 0, 1]]).T
_KERNEL = np.vstack([np.vander(_POINTS, 3, increasing=True), [0, 0, 1]])
_KERNEL = _KERNEL / np.array([4, -6, -6, 24, 24, 1])[:, None]
_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_TILE = 4
_FEWEST_CHANNELS = 16

# The letters below are the rows n, the points p, the tiles t, the height y and the kernel's i, the
# channels c and the filters f.


def weight_gradient(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """contract(windows(image), dy) -> KERNEL' @ contract(INPUT @ image, OUTPUT' @ dy)"""
    op = x.node.op
    if not isinstance(op, Contract) or not isinstance(window := operands[0].node.op, Windows):
        return None
    image, dy = Tensor(operands[0].node.inputs[0]), operands[1]
    if not _pays(window, op.left, op.result, op.right, image.shape, dy.shape):
        return None
    points = _dy_points(dy)
    width = points.shape[3] * _TILE + 2
    padded = shapes.pad_axis(image, 2, 0, width - image.shape[2])
    tiles = Windows(2, (6,), (_TILE,), (1,))(padded).transpose(0, 3, 1, 2, 4)
    taps = Windows(2, *_vertical(window))(_combined(_INPUT, tiles, 1))
    summed = Contract("npyitc", "npytf", "picf")(taps, points)
    return _combined(_KERNEL.T, summed.transpose(1, 0, 2, 3), 1)


def input_gradient(x: Tensor, operands: list[Tensor]) -> Tensor | None:
    """fold(contract(dy, w)) -> INPUT' @ fold(contract(OUTPUT' @ dy, KERNEL @ w))"""
    window = x.node.op
    if not isinstance(window, Fold) or not isinstance(op := operands[0].node.op, Contract):
        return None
    dy, weight = map(Tensor, operands[0].node.inputs)
    if not _pays(window, op.result, op.right, op.left, x.shape, dy.shape):
        return None
    points, (rows, height, width, channels) = _dy_points(dy), x.shape
    kernel = _combined(_KERNEL, weight.transpose(1, 3, 0, 2), 0)
    taps = Contract("npytf", "pfic", "npyitc")(points, kernel)
    tiles = Fold(2, *_vertical(window), (rows, 6, height, points.shape[3], channels))(taps)
    # A tile's last two columns are the next one's first two.
    tiles = shapes.pad_axis(tiles, 3, 1, 1).transpose(0, 2, 3, 1, 4)
    both = [*shapes.split(tiles[:, :, 1:], 6, 3), *shapes.split(tiles[:, :, :-1], 6, 3)]
    matrix = np.hstack([_INPUT.T[:_TILE], np.pad(_INPUT.T[_TILE:], [(0, 2), (0, 0)])])
    columns = shapes.concatenate([_weighted(row, both) for row in matrix], 3)
    return columns.reshape(rows, height, -1, channels)[:, :, :width]


def _pays(window: Sliding, windows: str, kernel: str, result: str, image: Shape, dy: Shape) -> bool:
    """Whether the terms are a plain convolution's, with enough channels to repay the transforms."""
    plain = len(image) == len(dy) == 4 and window.axis == 1 and window.axes[1:] == [(3, 1, 1)]
    if not plain or (kernel, result) != (windows[3:] + result[3], windows[:3] + result[3]):
        return False
    width = dy[2]
    return (
        min(image[3], dy[3]) >= _FEWEST_CHANNELS and width >= 0.8 * -(-width // _TILE) * _TILE > 0
    )


def _vertical(window: Sliding) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    return window.sizes[:1], window.strides[:1], window.dilations[:1]


def _dy_points(dy: Tensor) -> Tensor:
    """(n, y, width, f) -> (n, p, y, t, f)"""
    padded = shapes.pad_axis(dy, 2, 0, -dy.shape[2] % _TILE)
    tiles = padded.reshape(*dy.shape[:2], -1, _TILE, dy.shape[3])
    return _combined(_OUTPUT.T, tiles.transpose(0, 3, 1, 2, 4), 1)


def _combined(matrix: Array, x: Tensor, axis: int) -> Tensor:
    """A small matrix applied along an axis, written out so that it is one elementwise kernel."""
    pieces = shapes.split(x, x.shape[axis], axis)
    return shapes.concatenate([_weighted(row, pieces) for row in matrix], axis)


def _weighted(factors: Array, pieces: list[Tensor]) -> Tensor:
    (first, x), *rest = ((f, x) for f, x in zip(factors.tolist(), pieces, strict=True) if f)
    result = x * first
    for factor, x in rest:
        result = result + x * factor if factor > 0 else result - x * -factor
    return result
