"""Classifies MNIST with a 784-128-10 network or, with --cnn, a convolutional one."""

import data

import dunnock as dn
from dunnock import nn


def network(convolutional):
    features = []
    if convolutional:
        features = [lambda x: x[..., None], nn.Conv2d(32, 3), dn.relu, nn.Conv2d(32, 3), dn.relu]
        features.append(nn.MaxPool2d(2))
    classifier = [nn.Flatten(), nn.Dense(128), dn.relu, nn.Dense(10, name="head")]
    return nn.Sequential(nn.Rescale(0, 1 / 255), *features, *classifier)


def main():
    options = data.parser(__doc__, epochs=5)
    options.add_argument("--cnn", action="store_true")
    arguments = data.parse(options)
    x, y = (each[: arguments.limit] for each in data.mnist(arguments.data, "train"))

    model = dn.Model(network(arguments.cnn), dn.Input((28, 28)), seed=arguments.seed)
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam(1e-3))
    trainer.fit(x, y, epochs=arguments.epochs, batch_size=64)

    scores = trainer.evaluate(*data.mnist(arguments.data, "t10k"), metrics=["accuracy"])
    print(f"Test accuracy: {scores['accuracy']:.2%}")
    model.save(arguments.output / "mnist.safetensors")


if __name__ == "__main__":
    main()
