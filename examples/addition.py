"""An RNN learns to add binary numbers of up to 12 bits, and is tested on 60."""

import numpy as np

import dunnock as dn
from dunnock import nn


def sums(rng, widths):
    """Two numbers' bits side by side, lowest first, and the bits of their sum."""
    x, y = [], []
    for width in widths:
        a, b = rng.integers(0, 2**width, 2)
        bits = np.array([a, b, a + b]) >> np.arange(width + 1)[:, None] & 1
        x.append(bits[:, :2])
        y.append(bits[:, 2:])
    return x, y


def main():
    rng = np.random.default_rng(0)
    model = dn.Model(nn.Sequential(nn.RNN(16), nn.Dense(1)), dn.Input(2, sequence=True), seed=0)
    trainer = dn.Trainer(model, dn.losses.sigmoid_cross_entropy, dn.optim.adam(1e-2))
    trainer.fit(*sums(rng, rng.integers(1, 13, 4000)), epochs=10, progress=False)
    scores = trainer.evaluate(*sums(rng, [60] * 1000), metrics=["sequence_accuracy"])
    print(f"Sums with every bit right: {scores['sequence_accuracy']:.2%}")


if __name__ == "__main__":
    main()
