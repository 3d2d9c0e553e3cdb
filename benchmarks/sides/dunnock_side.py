"""dunnock, through its public interface."""

import os

import numpy as np

import dunnock as dn
from benchmarks.published.cases import SQUARED_ERROR
from benchmarks.sides.hvp import with_dunnock
from dunnock import nn
from dunnock.runtime.native import llvm

IMPORTS = {"run_file": ["onnx", "dunnock.onnx"]}  # Before the clock starts, as the peers' are.


def set_threads(threads):
    dn.set_threads(threads)
    if bits := os.environ.get("BENCHMARK_VECTOR_BITS"):
        llvm._forced_bits = int(bits)


class Minimal(nn.Cell):
    """A cell that the library has never heard of."""

    def __init__(self, hidden):
        super().__init__(state_size=hidden)
        self.from_input, self.from_state = nn.Dense(2 * hidden), nn.Dense(2 * hidden, bias=False)

    def step(self, h, x):
        gate, candidate = dn.split(self.from_input(x) + self.from_state(h), 2, axis=-1)
        h = h + dn.sigmoid(gate) * (dn.tanh(candidate) - h)
        return h, h


RECURRENT = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "normlstm": lambda hidden: nn.LSTM(hidden, layer_norm=True),
    "minimal": lambda hidden: nn.Recurrent(Minimal(hidden)),
    "bigru": lambda hidden: nn.Bidirectional(nn.GRU(hidden), nn.GRU(hidden)),
}


def model_of(workload, backend="native"):
    *hidden, outputs = workload.sizes[1:] or workload.sizes
    if workload.network == "resnet":
        return dn.Model(nn.resnet(20), dn.Input(workload.input_shape), seed=0, backend=backend)
    if workload.network == "cnn":
        layers = [nn.Conv2d(32, 3), dn.relu, nn.Conv2d(32, 3), dn.relu, nn.MaxPool2d(2)]
        layers += [nn.Flatten(), nn.Dense(128), dn.relu]
    elif workload.network == "mlp":
        layers = [layer for units in hidden for layer in (nn.Dense(units), dn.relu)]
    else:
        layers = [RECURRENT[workload.network](*hidden)]
    inputs = dn.Input(workload.input_shape, sequence=workload.network in RECURRENT)
    return dn.Model(nn.Sequential(*layers, nn.Dense(outputs)), inputs, seed=0, backend=backend)


def data_of(workload):
    if workload.steps is None:
        return list(workload.batches())
    return [(dn.Ragged(x), dn.Ragged(y)) for x, y in workload.batches()]


def loss_of(workload):
    return dn.losses.ctc if workload.uses_ctc else dn.losses.cross_entropy


def train(workload):
    trainer = dn.Trainer(model_of(workload), loss_of(workload), dn.optim.adam(1e-3))
    data = data_of(workload)
    return {"step": lambda n: trainer.step(*data[n])}


def act(workload):
    model, samples = model_of(workload), [x[0] for x, _ in workload.batches()]
    return {"predict_one": lambda n: model.predict_one(samples[n])}


def act_and_update(workload):
    model, data = model_of(workload), data_of(workload)
    trainer = dn.Trainer(model, loss_of(workload), dn.optim.adam(1e-3))
    samples = [x[0] for x, _ in data]
    return {"both": lambda n: (model.predict_one(samples[n]), trainer.step(*data[n]))}


def stream(workload):
    step, samples = model_of(workload).stream(), [x[0] for x, _ in workload.batches()]
    return {"stream": lambda n: step(samples[n])}


def hvp(workload):
    return with_dunnock(dn.Objective(model_of(workload), loss_of(workload)), data_of(workload))


def trainer_of(workload, model):
    loss = dn.losses.mse if workload.network in SQUARED_ERROR else dn.losses.cross_entropy
    return dn.Trainer(model, loss, dn.optim.adam(1e-3))


def stepping(workload, model, x, y):
    trainer, data = trainer_of(workload, model), list(zip(x, y, strict=True))
    return {"step": lambda n: trainer.step(*data[n])}


def train_module(workload):
    return stepping(workload, dn.load(workload.model_file), **np.load(workload.data_file))


def run_file(workload):
    from dunnock.onnx import InferenceSession

    run, feed = InferenceSession(workload.model_file).run, dict(np.load(workload.data_file))
    return {"session": lambda n: run(None, feed)}
