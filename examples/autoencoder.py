"""A deep autoencoder on MNIST, trained Hessian-free and with Adam for the same wall time."""

import time

import data
import numpy as np
from matplotlib.figure import Figure

import dunnock as dn
from dunnock import nn

WIDTHS = (256, 128, 64)
CODE = 30
MEASUREMENTS = 40


def autoencoder(seed):
    def hidden(widths):
        return [layer for width in widths for layer in (nn.Dense(width), dn.tanh)]

    net = nn.Sequential(*hidden(WIDTHS), nn.Dense(CODE), *hidden(WIDTHS[::-1]), nn.Dense(784))
    return dn.Model(net, dn.Input(784), seed=seed)


def loss(logits, pixels):
    """The cross-entropy of a whole image."""
    return 784 * dn.losses.sigmoid_cross_entropy(logits, pixels)


def squared_error(logits, pixels):
    return ((dn.sigmoid(logits) - pixels) ** 2).sum(-1)


def batches(images, size, rng):
    while True:
        for chosen in np.array_split(rng.permutation(len(images)), max(len(images) // size, 1)):
            yield images[chosen]


def race(trainer, batches, test, seconds, steps):
    """(seconds of training, test error) pairs. Compiling counts as training; measuring doesn't."""
    error, spent, curve = dn.Objective(trainer.model, squared_error), 0.0, []
    while trainer.updates < steps if steps else spent < seconds:
        start = time.perf_counter()
        for x in batches:
            trainer.step(x, x)
            if time.perf_counter() - start > seconds / MEASUREMENTS or trainer.updates == steps:
                break
        spent += time.perf_counter() - start
        curve.append((spent, error.value(test, test)))
    return curve


def plot(curves, pictures, path):
    figure = Figure(figsize=(8, 6.6), layout="constrained")
    above, below = figure.subplots(2, height_ratios=(2, 1))
    for name, curve in curves.items():
        above.semilogy(*zip(*curve, strict=True), ".-", label=name)
    above.set(xlabel="Seconds of training", ylabel="Squared error of a test image", xlim=0)
    above.yaxis.set_major_formatter("{x:g}")
    above.yaxis.set_minor_formatter("{x:g}")
    above.grid(which="both", alpha=0.3)
    above.legend()
    sheet = np.block([list(row.reshape(-1, 28, 28)) for row in pictures.values()])
    below.imshow(sheet, "gray_r", aspect="auto")
    below.set_yticks(14 + 28 * np.arange(len(pictures)), pictures)
    below.set_xticks([])
    figure.savefig(path, dpi=120)


def main():
    options = data.parser(__doc__, epochs=None)
    options.add_argument("--seconds", type=float, default=60, help="for each optimizer")
    options.add_argument("--steps", type=int, help="for each optimizer, in place of a time")
    arguments = data.parse(options)
    train, test = (
        data.mnist(arguments.data, split)[0][: arguments.limit].reshape(-1, 784) / np.float32(255)
        for split in ("train", "t10k")
    )
    newton = dn.HessianFree(
        autoencoder(arguments.seed), loss, damping=10, cg_iterations=15, curvature_samples=250
    )
    adam = dn.Trainer(autoencoder(arguments.seed), loss, dn.optim.adam(1e-3))
    curves, pictures = {}, {"Test images": test[:10]}
    for name, trainer, size in [("Hessian-free", newton, 2000), ("Adam", adam, 128)]:
        stream = batches(train, size, np.random.default_rng(arguments.seed))
        curves[name] = race(trainer, stream, test, arguments.seconds, arguments.steps)
        pictures[name] = dn.jit(dn.sigmoid)(trainer.model.predict(test[:10]))
        seconds, error = curves[name][-1]
        print(f"{name}: test error {error:.2f} after {trainer.updates} steps in {seconds:.0f} s")
    plot(curves, pictures, arguments.output / "autoencoder.png")


if __name__ == "__main__":
    main()
