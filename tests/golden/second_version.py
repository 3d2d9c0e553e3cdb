"""Models that between them have every op that version 2 of the file format adds."""

import numpy as np

import dunnock as dn
from dunnock import nn

MODELS = []


def golden(build):
    MODELS.append(build)
    return build


@golden
def attention():
    def net(steps, grid):
        block = nn.TransformerBlock(2, 3, window=2, rotary=True, dropout=0.25)
        return block(steps), nn.Attention(1)(grid, steps)

    inputs = {"steps": dn.Input(4, sequence=True), "grid": dn.Input((2, 2))}
    return dn.Model(net, inputs, seed=18, dtype="float64")


@golden
def quantized():
    net = nn.Sequential(nn.Conv2d(4, 3, padding=1), nn.GlobalAveragePool2d(), nn.Dense(3))
    model = dn.Model(net, dn.Input((5, 5, 2)), seed=0)
    return model.quantize(np.random.default_rng(0).standard_normal((16, 5, 5, 2)))


@golden
def sixteen_bit_samples():
    net = nn.Sequential(nn.MelSpectrogram(8000, window=2, hop=1, bands=2), nn.Dense(2))
    return dn.Model(net, dn.Input((), dtype="int16", sequence=True), seed=23, dtype="float64")


@golden
def sparse_and_across_the_batch():
    def net(ids):
        z = nn.Embedding(9, 2, sparse=True)(ids)
        return dn.softmax(z @ z.T) @ z + z[::-1]

    return dn.Model(net, dn.Input((), dtype="int32"), seed=0, dtype="float64")
