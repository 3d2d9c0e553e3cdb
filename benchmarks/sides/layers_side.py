"""Three of the published models in our own layers, to show that importing them costs nothing."""

import numpy as np

import dunnock as dn
from benchmarks.sides import dunnock_side
from dunnock import nn

set_threads = dunnock_side.set_threads


def ds_cnn(width, _):
    def normalised(kernel, **options):
        return nn.Conv2d(width, kernel, bias=False, **options), nn.BatchNorm(), dn.relu

    layers = normalised((10, 4), stride=2, padding=(5, 1))
    for _ in range(4):
        layers += normalised(3, padding=1, groups=width) + normalised(1)
    return nn.Sequential(*layers, nn.GlobalAveragePool2d(), nn.Dense(12))


def autoencoder(width, features):
    widths = *[width] * 4, 8, *[width] * 4
    layers = (nn.Sequential(nn.Dense(n), nn.BatchNorm(), dn.relu) for n in widths)
    return nn.Sequential(*layers, nn.Dense(features))


def tcn(width, _):
    def network(x):
        x = nn.Conv1d(width, 1)(x)
        for n in range(6):
            x = x + dn.relu(nn.Conv1d(width, 3, dilation=2**n, padding="causal")(x))
        return nn.Dense(10)(x.mean(1))

    return network


NETWORKS = {"ds-cnn": ds_cnn, "autoencoder": autoencoder, "tcn": tcn}


def train_module(workload):
    data = np.load(workload.data_file)
    x = np.ascontiguousarray(np.moveaxis(data["x"], 2, -1))
    model = dn.Model(NETWORKS[workload.name](*workload.sizes), dn.Input(x.shape[2:]), seed=0)
    trainer, batches = dunnock_side.trainer_of(workload, model), [*zip(x, data["y"], strict=True)]
    return {"step": lambda n: trainer.step(*batches[n])}
