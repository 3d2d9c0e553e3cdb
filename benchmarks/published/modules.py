"""Each model, written once, as a PyTorch module. The other libraries get it from these."""

import itertools

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import RESNET_STAGES

TOKENS, WORDS = 65, 30_522


class Block(nn.Module):
    """A transformer's: pre-norm and causal as in GPT, or post-norm as in BERT."""

    def __init__(self, width, heads, causal):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def attend(self, x):
        parts = (
            y.unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1)
        )
        y = functional.scaled_dot_product_attention(*parts, is_causal=self.causal)
        return self.output(y.transpose(1, 2).flatten(2))

    def forward(self, x):
        if self.causal:
            x = x + self.attend(self.norm1(x))
            return x + self.mlp(self.norm2(x))
        x = self.norm1(x + self.attend(x))
        return self.norm2(x + self.mlp(x))


class Positions(nn.Module):
    def __init__(self, steps, width):
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(steps, width))

    def forward(self, x):
        return x + self.weight


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def gpt(width, steps):
    blocks = (Block(width, 4, causal=True) for _ in range(4))
    first = nn.Embedding(TOKENS, width), Positions(steps, width)
    return nn.Sequential(*first, *blocks, nn.LayerNorm(width), nn.Linear(width, TOKENS))


def encoder(width, steps):
    first = nn.Embedding(WORDS, width), Positions(steps, width), nn.LayerNorm(width)
    return nn.Sequential(*first, *(Block(width, 12, causal=False) for _ in range(6)))


def normalised(inputs, filters, *shape, **options):
    convolution = nn.Conv2d(inputs, filters, *shape, bias=False, **options)
    return convolution, nn.BatchNorm2d(filters), nn.ReLU(True)


def separable(inputs, filters, stride=1):
    depthwise = normalised(inputs, inputs, 3, stride, 1, groups=inputs)
    return nn.Sequential(*depthwise, *normalised(inputs, filters, 1))


def head(width, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)


def ds_cnn(width, _):
    blocks = (separable(width, width) for _ in range(4))
    return nn.Sequential(*normalised(1, width, (10, 4), 2, (5, 1)), *blocks, *head(width, 12))


def mobilenet(width, _):
    widths = [width * n for n in (1, 2, 4, 4, 8, 8, *[16] * 6, 32, 32)]
    blocks = map(separable, widths, widths[1:], (1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1))
    return nn.Sequential(*normalised(3, width, 3, 2, 1), *blocks, *head(widths[-1], 2))


def autoencoder(width, features):
    def layer(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(True))

    widths = [features, *[width] * 4, 8, *[width] * 4]
    return nn.Sequential(*map(layer, widths, widths[1:]), nn.Linear(width, features))


def tcn(width, _):
    def block(gap):
        causal = nn.ConstantPad1d((2 * gap, 0), 0), nn.Conv1d(width, width, 3, dilation=gap)
        return Residual(*causal, nn.ReLU(True))

    last = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 10)
    return nn.Sequential(nn.Conv1d(8, width, 1), *(block(2**n) for n in range(6)), *last)


class UNet(nn.Module):
    def __init__(self, width, _):
        def layer(inputs, filters):
            convolution = nn.Conv2d(inputs, filters, 3, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(4, filters), nn.SiLU(True))

        super().__init__()
        self.down = nn.ModuleList(map(layer, (1, width, 2 * width), (width, 2 * width, 4 * width)))
        self.up = nn.ModuleList([layer(6 * width, 2 * width), layer(3 * width, width)])
        self.output = nn.Conv2d(width, 1, 1)

    def forward(self, x):
        maps = [self.down[0](x)]
        for layer in self.down[1:]:
            maps.append(layer(functional.max_pool2d(maps[-1], 2)))
        x = maps.pop()
        for layer in self.up:
            x = layer(torch.cat([functional.interpolate(x, scale_factor=2), maps.pop()], 1))
        return self.output(x)


class Recommender(nn.Module):
    def __init__(self, width, rows):
        super().__init__()
        self.users, self.items = (nn.Embedding(rows, width, sparse=True) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(2 * width, 64), nn.ReLU(True), nn.Linear(64, 1))

    def forward(self, ids):
        return self.mlp(torch.cat([self.users(ids[:, 0]), self.items(ids[:, 1])], 1))


class BasicBlock(nn.Module):
    """Where it widens, the shortcut is a projection, or else is strided and padded with zeros."""

    def __init__(self, inputs, filters, projects):
        super().__init__()
        self.added, self.projection = filters - inputs, None
        first = normalised(inputs, filters, 3, filters // inputs, 1)
        self.body = nn.Sequential(*first, *normalised(filters, filters, 3, 1, 1)[:2])
        if self.added and projects:
            self.projection = nn.Sequential(*normalised(inputs, filters, 1, 2)[:2])

    def forward(self, x):
        y = self.body(x)
        if self.projection:
            x = self.projection(x)
        elif self.added:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added // 2, self.added // 2))
        return y.add_(x).relu_()


def resnet18(width, _):
    widths = [width * n for n in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = *normalised(3, width, 7, 2, 3), nn.MaxPool2d(3, 2, 1)
    blocks = (BasicBlock(*pair, projects=True) for pair in itertools.pairwise(widths))
    return nn.Sequential(*stem, *blocks, *head(widths[-1], 1000))


def resnet20():
    widths = [RESNET_STAGES[0], *(width for width in RESNET_STAGES for _ in range(3))]
    blocks = (BasicBlock(*pair, projects=False) for pair in itertools.pairwise(widths))
    return nn.Sequential(*normalised(3, widths[0], 3, 1, 1), *blocks, *head(widths[-1], 10))


class Amplifier(nn.Module):
    def __init__(self, width, _):
        super().__init__()
        self.lstm, self.output = nn.LSTM(1, width, batch_first=True), nn.Linear(width, 1)

    def forward(self, x):
        return self.output(self.lstm(x)[0])


# For each network: its module, and for a size, a sample's shape and the range of its ids.
NETWORKS = {
    "gpt-char": (gpt, lambda n: ((n,), TOKENS)),
    "ds-cnn": (ds_cnn, lambda n: ((1, n, 10), None)),
    "mobilenet": (mobilenet, lambda n: ((3, n, n), None)),
    "autoencoder": (autoencoder, lambda n: ((n,), None)),
    "tcn": (tcn, lambda n: ((8, n), None)),
    "unet": (UNet, lambda n: ((1, n, n), None)),
    "recommender": (Recommender, lambda n: ((2,), n)),
    "resnet-18": (resnet18, lambda n: ((3, n, n), None)),
    "encoder": (encoder, lambda n: ((n,), WORDS)),
    "amp": (Amplifier, lambda n: ((n, 1), None)),
}


def module_of(workload):
    """The same initial weights in every process."""
    torch.manual_seed(0)
    return NETWORKS[workload.network][0](*workload.sizes)


def inputs_of(workload, count):
    """`count` batches, as one array."""
    shape, ids = NETWORKS[workload.network][1](workload.sizes[1])
    rng, shape = np.random.default_rng(0), (count, workload.batch, *shape)
    return rng.integers(0, ids, shape) if ids else rng.standard_normal(shape, np.float32)
