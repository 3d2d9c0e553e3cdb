"""A small diffusion U-Net that learns to draw the digit it is asked for."""

import data
import matplotlib.pyplot as plt
import numpy as np

import dunnock as dn
from dunnock import nn

WIDTHS = 16, 32, 48
SAMPLING_STEPS = 25


def mixture(time):
    """The shares of image and of noise, from a time of 0 (all image) to 1 (all noise)."""
    angle = time[:, None, None, None] * (np.pi / 2)
    return np.cos(angle), np.sin(angle)


def block(x, condition, width):
    x = nn.GroupNorm(4)(nn.Conv2d(width, 3, padding="same", bias=False)(x))
    return dn.silu(x + nn.Dense(width)(condition)[:, None, None])


def unet(noisy, time, digit):
    """Predicts the velocity of Salimans and Ho (2022), which is well scaled at every time."""
    waves = time[:, None] * np.geomspace(1, 100, 16)
    features = dn.concatenate([dn.sin(waves), dn.cos(waves)], -1)
    condition = dn.silu(nn.Dense(64)(features) + nn.Embedding(10, 64)(digit))
    x, skipped = block(noisy, condition, WIDTHS[0]), []
    for width in WIDTHS[1:]:
        skipped.append(x)
        x = block(nn.AveragePool2d(2)(x), condition, width)
    x = x + block(block(x, condition, WIDTHS[-1]), condition, WIDTHS[-1])
    for skip in reversed(skipped):
        x = nn.ConvTranspose2d(skip.shape[-1], 2, stride=2)(x)
        x = block(x + skip, condition, skip.shape[-1])
    return nn.Conv2d(1, 3, padding="same", init=0.0)(x)


def noised(images, digits, steps, rng):
    for _ in range(steps):
        chosen, time = rng.integers(len(images), size=32), rng.random(32, np.float32)
        clean = images[chosen, ..., None] / np.float32(127.5) - 1
        noise, (image_share, noise_share) = (
            rng.standard_normal(clean.shape, np.float32),
            mixture(time),
        )
        inputs = {"noisy": image_share * clean + noise_share * noise, "time": time}
        yield inputs | {"digit": digits[chosen]}, image_share * noise - noise_share * clean


def draw(model, digits, rng):
    """From pure noise to images, by the deterministic sampler of Song et al. (2021)."""
    x = rng.standard_normal((len(digits), 28, 28, 1))
    for step in range(SAMPLING_STEPS, 0, -1):
        now, then = (np.full(len(digits), n / SAMPLING_STEPS) for n in (step, step - 1))
        velocity = model.predict({"noisy": x, "time": now, "digit": digits})
        (a, b), (image_share, noise_share) = mixture(now), mixture(then)
        clean = (a * x - b * velocity).clip(-1, 1)
        x = image_share * clean + noise_share * (x - a * clean) / b
    return x[..., 0]


def main():
    options = data.parser(__doc__, epochs=None)
    options.add_argument("--steps", type=int, default=10_000)
    arguments = data.parse(options)
    images, digits = (each[: arguments.limit] for each in data.mnist(arguments.data, "train"))

    inputs = {
        "noisy": dn.Input((28, 28, 1)),
        "time": dn.Input(()),
        "digit": dn.Input((), dtype="int32"),
    }
    model = dn.Model(unet, inputs, seed=arguments.seed)
    trainer = dn.Trainer(
        model, dn.losses.mse, dn.optim.adam(dn.optim.cosine_decay(5e-3, arguments.steps))
    )
    history = trainer.fit(lambda rng: noised(images, digits, arguments.steps // 10, rng), epochs=10)
    print(f"Squared error at the end: {history['loss'][-1]:.4f}")

    drawn = draw(model, np.tile(np.arange(10), 6), np.random.default_rng(arguments.seed))
    sheet = drawn.reshape(6, 10, 28, 28).swapaxes(1, 2).reshape(6 * 28, 10 * 28)
    plt.imsave(arguments.output / "digits.png", np.kron(sheet, np.ones((3, 3))), cmap="gray_r")
    print(f"Six rows of the digits 0 to 9 are in {arguments.output / 'digits.png'}")


if __name__ == "__main__":
    main()
