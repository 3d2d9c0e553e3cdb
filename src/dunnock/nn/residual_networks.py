"""Residual networks for small images (He et al., 2016, section 4.2)."""

from __future__ import annotations

from dunnock.graph.types import positive
from dunnock.nn import init
from dunnock.nn.basic import Dense, Sequential
from dunnock.nn.convolutions import Conv2d
from dunnock.nn.layer import Layer
from dunnock.nn.normalization import BatchNorm
from dunnock.nn.pooling import GlobalAveragePool2d
from dunnock.ops.activations import relu
from dunnock.ops.shapes import pad_axis
from dunnock.ops.tensor import Tensor


def _convolution(filters: int, stride: int = 1) -> Conv2d:
    return Conv2d(filters, 3, stride=stride, padding=1, bias=False, init=init.he)


class Block(Layer):
    """The basic block. Its shortcut subsamples and pads the channels with zeros (option A)."""

    def __init__(self, filters: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.conv1, self.norm1 = _convolution(filters, stride), BatchNorm()
        self.conv2, self.norm2 = _convolution(filters), BatchNorm()

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm2(self.conv2(relu(self.norm1(self.conv1(x)))))
        added = y.shape[-1] - x.shape[-1]
        shortcut = pad_axis(x[:, :: self.stride, :: self.stride], 3, added // 2, added - added // 2)
        return relu(y + shortcut)


def resnet(depth: int = 20, *, classes: int = 10, width: int = 16) -> Sequential:
    """The CIFAR ResNet of `depth` 6n + 2 (20, 32, 56, 110), giving logits.

    Its parts are named "stem", "stage1" to "stage3" and "head". The stages have `width`, twice and
    four times as many filters.
    """
    blocks, rest = divmod(positive(depth, "The depth") - 2, 6)
    if rest or blocks < 1:
        raise ValueError(f"A ResNet's depth is 6n + 2, such as 20, 32, 56 or 110; not {depth}.")
    stages = (
        Sequential(
            *(Block(width << stage, 2 if stage and not block else 1) for block in range(blocks)),
            name=f"stage{stage + 1}",
        )
        for stage in range(3)
    )
    stem = Sequential(_convolution(width), BatchNorm(), relu, name="stem")
    return Sequential(stem, *stages, GlobalAveragePool2d(), Dense(classes, name="head"))
