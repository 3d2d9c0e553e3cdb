"""PyTorch: fused Adam, channels-last, its built-in LSTM and GRU, and both padding and packing."""

import os

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

from benchmarks.published.modules import module_of, resnet20
from benchmarks.workloads import SQUARED_ERROR

IGNORED = -100


def set_threads(threads):
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)


class NormLSTM(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden = hidden
        self.from_input = nn.Sequential(
            nn.Linear(inputs, 4 * hidden, False), nn.LayerNorm(4 * hidden)
        )
        self.from_state = nn.Sequential(
            nn.Linear(hidden, 4 * hidden, False), nn.LayerNorm(4 * hidden, bias=False)
        )
        self.norm = nn.LayerNorm(hidden)

    def forward(self, xs):
        h = c = xs.new_zeros(xs.shape[1], self.hidden)
        outputs = []
        for x in self.from_input(xs).unbind():
            admit, keep, candidate, reveal = (x + self.from_state(h)).chunk(4, -1)
            c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
            h = reveal.sigmoid() * self.norm(c).tanh()
            outputs.append(h)
        return torch.stack(outputs), h


class Minimal(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.from_input = nn.Linear(inputs, 2 * hidden)
        self.from_state = nn.Linear(hidden, 2 * hidden, False)

    def forward(self, xs):
        h = xs.new_zeros(xs.shape[1], self.from_state.in_features)
        outputs = []
        for x in self.from_input(xs).unbind():
            gate, candidate = torch.addmm(x, h, self.from_state.weight.T).chunk(2, -1)
            h = torch.lerp(h, candidate.tanh(), gate.sigmoid())
            outputs.append(h)
        return torch.stack(outputs), h


class PaddedBiGRU(nn.Module):
    """Exact on padded input: the second GRU reads each sequence reversed within its own length."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.forwards, self.backwards = nn.GRU(inputs, hidden), nn.GRU(inputs, hidden)

    def forward(self, xs, lengths):
        mirror = (
            (lengths - 1 - torch.arange(len(xs), device=xs.device)[:, None]) % len(xs),
            torch.arange(len(lengths), device=xs.device),
        )
        return torch.cat([self.forwards(xs)[0], self.backwards(xs[mirror])[0][mirror]], -1)


def feedforward(workload):
    if workload.network == "resnet":
        return resnet20().to(memory_format=torch.channels_last)
    if workload.network == "cnn":
        layers = [nn.Conv2d(1, 32, 3), nn.ReLU(True), nn.Conv2d(32, 32, 3), nn.ReLU(True)]
        layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4608, 128), nn.ReLU(True)]
        return nn.Sequential(*layers, nn.Linear(128, 10)).to(memory_format=torch.channels_last)
    linear = map(nn.Linear, workload.sizes, workload.sizes[1:])
    return nn.Sequential(*[layer for each in linear for layer in (each, nn.ReLU(True))][:-1])


def recurrent_loss(workload, packed, device="cpu"):
    """The modules, and their loss as a function of a batch's number."""
    inputs, hidden, outputs = workload.sizes
    cell = {"lstm": nn.LSTM, "gru": nn.GRU, "normlstm": NormLSTM, "minimal": Minimal}
    if workload.uses_ctc:
        core = nn.GRU(inputs, hidden, bidirectional=True) if packed else PaddedBiGRU(inputs, hidden)
    else:
        core = cell[workload.network](inputs, hidden)
    head = nn.Linear(hidden * (1 + workload.uses_ctc), outputs)
    data = []
    for x, y in workload.batches():
        x, y = [torch.from_numpy(each) for each in x], [torch.from_numpy(each) for each in y]
        lengths = torch.tensor([len(each) for each in x]), torch.tensor([len(each) for each in y])
        x = rnn.pack_sequence(x, enforce_sorted=False) if packed else rnn.pad_sequence(x)
        if packed and not workload.uses_ctc:
            y = rnn.pack_sequence(y, enforce_sorted=False).data
        else:
            y = torch.cat(y) if workload.uses_ctc else rnn.pad_sequence(y, padding_value=IGNORED)
        data.append((x.to(device), y.to(device), lengths[0].to(device), *lengths))

    def loss(number):
        x, y, ends, steps, labels = data[number]
        if workload.uses_ctc:
            states = rnn.pad_packed_sequence(core(x)[0])[0] if packed else core(x, ends)
            log_p = head(states).log_softmax(-1)
            return functional.ctc_loss(log_p, y, steps, labels, reduction="sum") / len(steps)
        states = core(x)[0].data if packed else core(x)[0].flatten(0, 1)
        return functional.cross_entropy(head(states), y.flatten(), ignore_index=IGNORED)

    return nn.ModuleList([core, head]).to(device), loss


def updater(module, loss, capturable=False):
    """A step on a batch of some number, which gives its loss as a tensor."""
    sparse = [each.weight for each in module.modules() if getattr(each, "sparse", False)]
    dense = [each for each in module.parameters() if all(each is not table for table in sparse)]
    optimizers = [torch.optim.Adam(dense, 1e-3, fused=True, capturable=capturable)]
    optimizers += [torch.optim.SparseAdam(sparse, 1e-3)] if sparse else []

    def update(number):
        for optimizer in optimizers:
            optimizer.zero_grad()
        value = loss(number)
        value.backward()
        for optimizer in optimizers:
            optimizer.step()
        return value.detach()

    return update


def stepper(module, loss):
    update = updater(module, loss)
    return lambda number: update(number).item()


def problems(workload, device="cpu"):
    """For each way to train a workload: the module, and its loss on a batch of some number."""
    if workload.model_file:
        return {"eager": module_loss(workload, device)}
    if workload.steps:
        packs = workload.network in ("gru", "bigru")
        forms = {"padded": False, "packed": True} if packs else {"padded": False}
        return {name: recurrent_loss(workload, packed, device) for name, packed in forms.items()}
    net = feedforward(workload).to(device)
    data = [[torch.from_numpy(each).to(device) for each in pair] for pair in workload.batches()]
    data = [(x.permute(0, 3, 1, 2) if x.ndim == 4 else x, y) for x, y in data]
    return {"eager": (net, lambda n: functional.cross_entropy(net(data[n][0]), data[n][1]))}


def train(workload):
    return {name: stepper(*problem) for name, problem in problems(workload).items()}


def act(workload):
    net = feedforward(workload).requires_grad_(False)
    samples = [torch.from_numpy(x) for x, _ in workload.batches()]
    return {"eager": lambda n: net(samples[n])}


def act_and_update(workload):
    net, loss = problems(workload)["eager"]
    step, samples = stepper(net, loss), [torch.from_numpy(x[:1]) for x, _ in workload.batches()]

    def both(number):
        with torch.inference_mode():
            action = net(samples[number])
        return action, step(number)

    return {"eager": both}


def stream(workload):
    inputs, hidden, outputs = workload.sizes
    cell, head = nn.GRUCell(inputs, hidden), nn.Linear(hidden, outputs)
    nn.ModuleList([cell, head]).requires_grad_(False)
    samples, state = [torch.from_numpy(x) for x, _ in workload.batches()], [torch.zeros(1, hidden)]

    def step(number):
        state[0] = cell(samples[number], state[0])
        return head(state[0])

    return {"eager": step}


def hvp(workload):
    """A gradient and a Hessian-vector product, by double backward."""

    def form(module, loss):
        weights = list(module.parameters())
        v = [each.detach().clone() for each in weights]

        def product(number):
            gradient = torch.autograd.grad(loss(number), weights, create_graph=True)
            return gradient, torch.autograd.grad(gradient, weights, v)

        return product

    return {name: form(*problem) for name, problem in problems(workload).items()}


def module_loss(workload, device="cpu", wrap=lambda module: module):
    arrays = np.load(workload.data_file)
    x, y = (list(torch.from_numpy(arrays[name]).to(device)) for name in "xy")
    if x[0].ndim == 4:
        x = [each.contiguous(memory_format=torch.channels_last) for each in x]
    module = module_of(workload).to(device, memory_format=torch.channels_last)
    net = wrap(module)
    if workload.network in SQUARED_ERROR:
        return module, lambda n: functional.mse_loss(net(x[n]), y[n])
    return module, lambda n: functional.cross_entropy(net(x[n]).flatten(0, -2), y[n].flatten())


def train_module(workload):
    forms = train(workload)
    if os.environ.get("BENCHMARK_COMPILE"):
        forms["compiled"] = stepper(*module_loss(workload, wrap=torch.compile))
    return forms
