"""Random changes to images, made inside the training step. Evaluation passes images unchanged."""

from __future__ import annotations

from typing import Any

from dunnock.graph.types import positive, require
from dunnock.nn.layer import Layer
from dunnock.ops import arithmetic, control, leaves, random, shapes
from dunnock.ops.indexing import Take
from dunnock.ops.tensor import Tensor


def _require_images(x: Tensor, layer: Layer) -> None:
    message = (
        f"{type(layer).__name__} takes images of (height, width, channels), but got {x.shape}."
    )
    require(x.ndim == 4, message)


class RandomCrop(Layer):
    """Pads each image with `padding` zeros on every side, and cuts out one of the original size."""

    def __init__(self, padding: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.padding = positive(padding, "The padding")

    def forward(self, x: Tensor) -> Any:
        _require_images(x, self)
        moved = x
        for axis in (1, 2):
            draw = random.uniform((x.shape[0], *(1,) * axis), high=2 * self.padding + 1)
            ids = leaves.iota(x.shape[axis]) + (draw.astype("int32") - self.padding)
            # An id outside the image reads zeros, which is the padding.
            moved = Take(axis)(moved, shapes.broadcast_to(ids, x.shape[: axis + 1]))
        return control.by_mode(moved, x)


class RandomFlip(Layer):
    """Mirrors half of the images from left to right."""

    def forward(self, x: Tensor) -> Any:
        _require_images(x, self)
        mirrored = random.bernoulli(0.5, (x.shape[0], 1, 1, 1))
        return control.by_mode(arithmetic.where(mirrored, x[:, :, ::-1], x), x)
