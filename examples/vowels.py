"""Tells nine speakers apart by how they say a vowel pair: Japanese Vowels, with a GRU of 64."""

import data
import numpy as np

import dunnock as dn
from dunnock import nn


def main():
    arguments = data.parse(data.parser(__doc__, epochs=60))
    arrays = np.load(arguments.data / "sequences" / "japanese_vowels.npz")

    def split(name):
        x = dn.Ragged.from_values(arrays[f"{name}_values"], arrays[f"{name}_lengths"])
        return x, arrays[f"{name}_labels"] - 1

    x, y = (each[: arguments.limit] for each in split("train"))
    net = nn.Sequential(
        nn.Standardize(x), nn.GaussianNoise(0.5), nn.GRU(64), nn.MeanOverTime(), nn.Dense(9)
    )
    model = dn.Model(net, dn.Input(12, sequence=True), seed=arguments.seed)
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam(3e-3))
    trainer.fit(x, y, epochs=arguments.epochs, batch_size=16, progress=False)
    print(
        f"Test accuracy: {trainer.evaluate(*split('test'), metrics=['accuracy'])['accuracy']:.2%}"
    )


if __name__ == "__main__":
    main()
