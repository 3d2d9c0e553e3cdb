"""Trains ResNet-20 on a fifth of CIFAR-10, and draws its plots.

Stop it however you like: run again, it resumes from its checkpoint.
"""

import math

import data

import dunnock as dn
from dunnock import nn

BATCH = 64


def main():
    options = data.parser(__doc__, epochs=20)
    options.add_argument("--depth", type=int, default=20)
    options.add_argument("--backend", default="native", help="cuda, to train on a GPU")
    arguments = data.parse(options)
    x, y, classes = data.cifar10(arguments.data, "train-1", "train-2")
    x_test, y_test, _ = data.cifar10(arguments.data, "test")
    x, y, x_test, y_test = (each[: arguments.limit] for each in (x, y, x_test, y_test))

    net = nn.Sequential(
        nn.RandomCrop(4), nn.RandomFlip(), nn.Standardize(x), nn.resnet(arguments.depth)
    )
    model = dn.Model(net, dn.Input((32, 32, 3)), seed=arguments.seed, backend=arguments.backend)
    per_epoch = math.ceil(len(x) / BATCH)
    rate = dn.optim.step_decay(0.1, [13 * per_epoch, 17 * per_epoch])
    optimizer = dn.optim.sgd(rate, momentum=0.9, nesterov=True, weight_decay=5e-4)
    trainer = dn.Trainer(model, dn.losses.cross_entropy, optimizer)

    tag = f"resnet-{arguments.depth}"
    watched = ["stem", "stage?", "head"]
    history = trainer.fit(
        x,
        y,
        epochs=arguments.epochs,
        batch_size=BATCH,
        validation=(x_test, y_test),  # Only for the plots: nothing is chosen by it.
        metrics=["accuracy"],
        on_epoch=trainer.inspector(x[:BATCH], y[:BATCH], layers=watched),
        checkpoint=arguments.output / f"{tag}.checkpoint",
        tag=tag,
    )

    print(trainer.inspect(x[:BATCH], y[:BATCH], layers=watched))
    scores = trainer.evaluate(x_test, y_test, metrics=["accuracy", "top5"])
    print(f"Test accuracy: {scores['accuracy']:.2%}, top five: {scores['top5']:.2%}")
    model.save(arguments.output / f"{tag}.safetensors")
    history.plot(arguments.output / f"{tag}-history.png")
    dn.plots.layers(history, arguments.output / f"{tag}-layers.png")
    matrix = dn.metrics.confusion_matrix(model.predict(x_test), y_test)
    dn.plots.confusion(
        matrix, arguments.output / f"{tag}-confusion.png", classes=classes, title=tag
    )


if __name__ == "__main__":
    main()
