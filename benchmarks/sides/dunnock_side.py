"""dunnock, through its public interface."""

import os

import numpy as np

import dunnock as dn
from benchmarks import functions
from benchmarks.workloads import SQUARED_ERROR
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
    if workload.model_file:
        return dn.load(workload.model_file, backend=backend)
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
    if workload.data_file:
        arrays = np.load(workload.data_file)
        return list(zip(arrays["x"], arrays["y"], strict=True))
    if workload.steps is None:
        return list(workload.batches())
    return [(dn.Ragged(x), dn.Ragged(y)) for x, y in workload.batches()]


def loss_of(workload):
    if workload.network in SQUARED_ERROR:
        return dn.losses.mse
    return dn.losses.ctc if workload.uses_ctc else dn.losses.cross_entropy


def trainer_of(workload, model=None):
    return dn.Trainer(model or model_of(workload), loss_of(workload), dn.optim.adam(1e-3))


def train(workload):
    trainer, data = trainer_of(workload), data_of(workload)
    return {"step": lambda n: trainer.step(*data[n])}


train_module = train


def act(workload):
    model, samples = model_of(workload), [x[0] for x, _ in workload.batches()]
    return {"predict_one": lambda n: model.predict_one(samples[n])}


def act_and_update(workload):
    trainer, data = trainer_of(workload), data_of(workload)
    model, samples = trainer.model, [x[0] for x, _ in data]
    return {"both": lambda n: (model.predict_one(samples[n]), trainer.step(*data[n]))}


def stream(workload):
    step, samples = model_of(workload).stream(), [x[0] for x, _ in workload.batches()]
    return {"stream": lambda n: step(samples[n])}


def hvp(workload):
    objective, data = dn.Objective(model_of(workload), loss_of(workload)), data_of(workload)
    v = objective.model.get_flat()
    return {"hvp": lambda n: objective.hvp(*data[n], v)}


def run_file(workload):
    from dunnock.onnx import InferenceSession

    run, feed = InferenceSession(workload.model_file).run, dict(np.load(workload.data_file))
    return {"session": lambda n: run(None, feed)}


def call(workload):
    xp = functions.Library(dn, solve_triangular=dn.linalg.solve_triangular)
    function, arguments = functions.build(workload, xp)
    compiled = dn.jit(function)
    return {"jit": lambda _: compiled(*arguments)}
