"""A variational autoencoder (Kingma and Welling, 2014) on MNIST.

It shows a network with random draws and several outputs, and a loss written for them.
"""

import data
import numpy as np
from matplotlib.image import imsave

import dunnock as dn
from dunnock import nn

PIXELS, HIDDEN, LATENT = 784, 400, 20
SIDE = 10  # The pictures are grids of this many digits squared.


class Autoencoder(nn.Layer):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Dense(HIDDEN), dn.relu, nn.Dense(2 * LATENT))
        self.code = nn.Sequential()  # Naming the code lets predict() replace it.
        self.decoder = nn.Sequential(nn.Dense(HIDDEN), dn.relu, nn.Dense(PIXELS))

    def forward(self, x):
        mean, log_variance = dn.split(self.encoder(x), 2, axis=-1)
        # Drawn in evaluation mode too: at the mean alone, the loss would not be a bound.
        z = self.code(mean + dn.exp(log_variance / 2) * dn.random.normal(mean.shape))
        return {"logits": self.decoder(z), "mean": mean, "log_variance": log_variance}


def divergence(output, _):
    """The Kullback-Leibler divergence of the code's distribution from a standard normal."""
    mean, log_variance = output["mean"], output["log_variance"]
    return 0.5 * (mean**2 + dn.exp(log_variance) - 1 - log_variance).sum(-1)


def negative_lower_bound(output, x):
    return PIXELS * dn.losses.sigmoid_cross_entropy(output["logits"], x) + divergence(output, x)


def save_grid(path, logits):
    digits = (1 + np.tanh(logits / 2)).reshape(SIDE, SIDE, 28, 28) / 2
    imsave(path, digits.swapaxes(1, 2).reshape(SIDE * 28, -1), cmap="gray", vmin=0, vmax=1)


def main():
    arguments = data.parse(data.parser(__doc__, epochs=10))
    x, test = (
        data.mnist(arguments.data, split)[0].reshape(-1, PIXELS) / np.float32(255)
        for split in ("train", "t10k")
    )
    x = x[: arguments.limit]

    model = dn.Model(Autoencoder(), dn.Input(PIXELS), seed=arguments.seed)
    trainer = dn.Trainer(model, negative_lower_bound, dn.optim.adam(1e-3))
    trainer.fit(x, x, epochs=arguments.epochs, batch_size=128)
    scores = trainer.evaluate(test, test, metrics=[divergence])
    print(f"Test loss: {scores['loss']:.1f} nats, {scores['divergence']:.1f} of them divergence")

    shown = test[: SIDE**2]
    codes = np.random.default_rng(arguments.seed).standard_normal((len(shown), LATENT))
    save_grid(arguments.output / "vae-reconstructions.png", model.predict(shown)["logits"])
    imagined = model.predict(shown, replace={"code": codes})["logits"]
    save_grid(arguments.output / "vae-samples.png", imagined)
    model.save(arguments.output / "vae.safetensors")


if __name__ == "__main__":
    main()
