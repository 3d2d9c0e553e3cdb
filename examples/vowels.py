"""Tells nine speakers apart by how they say a vowel pair: Japanese Vowels, with a GRU of 64.

With `--transformer`, it is an encoder of two blocks instead.
"""

import data

import dunnock as dn
from dunnock import nn


def encoder():
    blocks = (nn.TransformerBlock(4, 128, rotary=True, dropout=0.1) for _ in range(2))
    return nn.Sequential(nn.Dense(64), *blocks, nn.LayerNorm())


def main():
    options = data.parser(__doc__, epochs=60)
    options.add_argument("--transformer", action="store_true", help="attention in place of the GRU")
    arguments = data.parse(options)
    x, y = (each[: arguments.limit] for each in data.vowels(arguments.data, "train"))
    body, rate = (encoder(), 1e-3) if arguments.transformer else (nn.GRU(64), 3e-3)
    net = nn.Sequential(
        nn.Standardize(x), nn.GaussianNoise(0.5), body, nn.MeanOverTime(), nn.Dense(9)
    )
    model = dn.Model(net, dn.Input(12, sequence=True), seed=arguments.seed)
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam(rate))
    trainer.fit(x, y, epochs=arguments.epochs, batch_size=16, progress=False)
    scores = trainer.evaluate(*data.vowels(arguments.data, "test"), metrics=["accuracy"])
    print(f"Test accuracy: {scores['accuracy']:.2%}")


if __name__ == "__main__":
    main()
