"""Models that between them have every op that version 2 of the file format adds."""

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
