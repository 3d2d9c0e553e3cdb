"""Trains a small network on MNIST, and writes a web page on which one draws a digit for it."""

import shutil
import sys
from pathlib import Path

import dunnock as dn
from dunnock import nn

sys.path.append(str(Path(__file__).parents[1]))
import data


def main():
    arguments = data.parse(data.parser(__doc__, epochs=4))
    (x, y), test = (data.mnist(arguments.data, split) for split in ("train", "t10k"))
    net = nn.Sequential(
        nn.Rescale(0, 1 / 255), lambda x: x[..., None],
        nn.Conv2d(16, 5), dn.relu, nn.MaxPool2d(2),
        nn.Conv2d(32, 3), dn.relu, nn.MaxPool2d(2),
        nn.Flatten(), nn.Dropout(0.2), nn.Dense(10),
    )  # fmt: skip
    model = dn.Model(net, dn.Input((28, 28)), seed=arguments.seed)
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam(3e-3))
    trainer.fit(x[: arguments.limit], y[: arguments.limit], epochs=arguments.epochs, batch_size=64)
    print(f"Test accuracy: {trainer.evaluate(*test, metrics=['accuracy'])['accuracy']:.2%}")

    site = arguments.output / "web"
    site.mkdir(parents=True, exist_ok=True)
    print(model.export(site / "digits.wasm", name="digits"))
    shutil.copy(Path(__file__).with_name("index.html"), site)
    print(
        f"Run `python -m http.server -b 127.0.0.1 -d {site}`, and open the address that it shows."
    )


if __name__ == "__main__":
    main()
