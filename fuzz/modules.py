"""python -m fuzz.modules [COUNT [FIRST SEED [BACKEND]]]

Seeded PyTorch modules that mix ordinary layers with habits that a trace loses. Each must follow
PyTorch for three steps, or be refused by name. It needs the `torch` extra.
"""

import sys
from collections import Counter

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import dunnock as dn

WIDTH = 6  # Every part maps (batch, time, WIDTH) to the same, but perhaps for its length.


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + 2 * ctx.saved_tensors[0].abs()) ** 2


class LearnedStep(torch.autograd.Function):
    """It has a weight for an argument, a separate `setup_context`, and two results."""

    @staticmethod
    def forward(x, step):
        return (x / step).round() * step, x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, first, second):
        [x] = ctx.saved_tensors
        share = first.clone()
        share[x.abs() > 1] = 0
        return share + second, 0.1 * (first * x).sum((0, 1))


spike = Spike.apply


class Part(nn.Module):
    """A linear layer and some state, for a function of `(self, x)` to use."""

    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.calls = function, nn.Linear(WIDTH, WIDTH), 0
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.register_buffer("level", torch.zeros(WIDTH))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        return self.function(self, self.linear(x) * self.gain)


def hooked_result(self, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        x.register_hook(lambda gradient: gradient * 3)
    return x.tanh()


def unseen_clamp(self, x):
    with torch.no_grad():
        x.clamp_(-0.5, 0.5)
    return x


def write_to_data(self, x):
    x.data[..., :2].mul_(0.5)
    return x


def assigned_data(self, x):
    x.data = x.data.sign()
    return x


def teacher(self, x):
    with torch.inference_mode():
        target = self.linear(x)
    return x + target.clone()


def assigned_buffer(self, x):
    if self.training:
        self.level = 0.5 * self.level + 0.5 * x.detach().mean((0, 1))
    return x - self.level


def assigned_buffer_data(self, x):
    if self.training:
        self.level.data = 0.8 * self.level + 0.2 * x.abs().mean((0, 1))
    return x + self.level


def warm_up(self, x):
    if self.training:
        self.steps += 1
    return x * (self.steps / 4).clamp(0.25, 1)


def transposed_view(self, x):
    view = x.unflatten(-1, (2, 3))
    view.transpose_(-1, -2)
    return x + view.flatten(-2)


def size_branch(self, x):
    return x.tanh() if x.shape[1] < 64 else x


def shared_noise(self, x):
    """The noise cancels only if every step of every sample has the same."""
    noisy = x + torch.randn(WIDTH)
    return noisy - noisy.mean((0, 1)).detach()


def attending(allowed):
    def attend(self, x):
        heads = x.unflatten(-1, (2, 3)).transpose(1, 2)
        step = torch.arange(x.shape[1])
        mask = allowed(self, x, step[:, None] - step)
        y = F.scaled_dot_product_attention(heads, heads.tanh(), heads, mask)
        return x + y.transpose(1, 2).flatten(2)

    return attend


def spectrum(self, x):
    frames = torch.stft(x.flatten(0, 1), 4, 2, window=torch.hann_window(4), return_complex=True)
    return x + 0.2 * frames.abs().flatten(1)[:, :WIDTH].reshape(x.shape)


def solved(self, x):
    matrix = self.linear.weight @ self.linear.weight.T + torch.eye(WIDTH)
    return torch.linalg.solve(matrix, x[..., None])[..., 0] + torch.logdet(matrix) / WIDTH


def python_counter(self, x):
    self.calls += 1
    return x * (2 if self.calls > 2 else 1)


def clipped_weight(self, x):
    self.gain.data.clamp_(0.8, 1.2)
    return x


def hooked_weight():
    part = Part(lambda self, x: x)
    part.linear.weight.register_hook(lambda gradient: gradient * torch.eye(WIDTH))
    return part


def hooked_layer():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.register_forward_hook(lambda _, given, y: y + given[0])
    return layer


def hooked_backward():
    layer = nn.Linear(WIDTH, WIDTH)
    layer.register_full_backward_hook(lambda _, shares, __: (shares[0] * 0.5,))
    return layer


class AlongTime(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mT).mT


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class Keywords(nn.Sequential):
    def forward(self, **given):
        return super().forward(given["x"]).mean(1) * given["scale"]


def part(function):
    return lambda: Part(function)


ORDINARY = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "gelu": nn.GELU,
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "convolution": lambda: AlongTime(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "batch norm": lambda: AlongTime(nn.BatchNorm1d(WIDTH)),
    "gru": lambda: Recurrent(WIDTH, WIDTH, batch_first=True),
}
HABITS = {
    "reversal": part(lambda self, x: Reversal.apply(x, 0.7)),
    "spike": part(lambda self, x: spike(x)),
    "learned step": part(lambda self, x: sum(LearnedStep.apply(x, self.gain))),
    "literal": part(lambda self, x: x * torch.tensor([2.0, 0.5, 1, -1, 0.1, 1])),
    "index_add": part(lambda self, x: x.index_add(2, torch.tensor([0, 3, 0]), x[..., 3:], alpha=2)),
    "diff": part(lambda self, x: torch.diff(x, dim=1, prepend=x[:, :1] / 2)),
    "window": part(attending(lambda self, x, age: (age >= 0) & (age < 3))),
    "learned alibi": part(attending(lambda self, x, age: -self.gain[:2, None, None] * age.abs())),
    "left padding": part(attending(lambda self, x, age: (age >= 0) & (x[:, None, None, :, 0] > 0))),
    "max pool": lambda: AlongTime(nn.MaxPool1d(2, ceil_mode=True)),
    "average pool": lambda: AlongTime(nn.AvgPool1d(3, 2, 1, ceil_mode=True)),
    **{each.__name__: each for each in (hooked_weight, hooked_layer)},
    **{
        each.__name__: part(each)
        for each in (
            *(hooked_result, unseen_clamp, write_to_data, assigned_data, teacher),
            *(assigned_buffer, assigned_buffer_data, warm_up, transposed_view, size_branch),
            *(shared_noise, spectrum, solved),
        )
    },
}
# Those that the importer doesn't take. One module in 30 has one.
RARE = {
    "python_counter": part(python_counter),
    "clipped_weight": part(clipped_weight),
    "hooked_backward": hooked_backward,
}
PARTS = ORDINARY | HABITS | RARE


def recipe(seed):
    rng = np.random.default_rng(seed)
    counts = {"ordinary": rng.integers(1, 3), "habits": rng.integers(1, 4), "rare": seed % 30 == 29}
    tables = zip((ORDINARY, HABITS, RARE), counts.values(), strict=True)
    names = [str(name) for table, count in tables for name in rng.choice([*table], int(count))]
    return [*map(str, rng.permutation(names))], bool(rng.integers(2))


def outcome(names, ragged, seed=0, backend="numpy"):
    """ "follows" or "refused". A wrong model, or a refusal that names no part, raises."""
    torch.manual_seed(seed)
    module = Keywords(nn.Linear(WIDTH, WIDTH), *(PARTS[name]() for name in names)).double()

    def batch(size, length):
        x = torch.randn(size, length if ragged else 9, WIDTH, dtype=torch.float64)
        return {"x": x, "scale": torch.rand(size, 1, dtype=torch.float64)}

    def fed(given):
        return {"x": list(given["x"].numpy()) if ragged else given["x"], "scale": given["scale"]}

    try:
        axes = (1, None) if ragged else None
        model = dn.from_torch(module, batch(2, 9), time_axis=axes, backend=backend)
    except ValueError as error:
        if not any(f"'{number}" in str(error) for number in range(1, len(module))):
            raise
        return f"refused: {error}"
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.05))
    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    for size, length in ((4, 12), (3, 7), (5, 10)):
        given, target = batch(size, length), torch.randn(size, WIDTH, dtype=torch.float64)
        optimizer.zero_grad()
        (loss := F.mse_loss(module(**given), target)).backward()
        optimizer.step()
        np.testing.assert_allclose(trainer.step(fed(given), target), loss.item(), rtol=1e-5)
    given = batch(3, 8)
    expected = module.eval()(**given).detach()
    np.testing.assert_allclose(model.predict(fed(given)), expected, rtol=1e-5, atol=1e-6)
    trained = {name: x.clone() for name, x in module.state_dict().items()}
    for name, x in dn.to_torch(model, module).state_dict().items():
        np.testing.assert_allclose(x, trained[name], rtol=1e-5, atol=1e-6, err_msg=name)
    return "follows"


def main(count="300", first="0", backend="numpy"):
    outcomes = Counter()
    for seed in range(int(first), int(first) + int(count)):
        try:
            found = outcome(*recipe(seed), seed, backend)
        except Exception as error:
            found = f"wrong: {error!r}"
        if found != "follows":
            print(seed, *recipe(seed), found)
        outcomes[found.partition(":")[0]] += 1
    print(dict(outcomes))
    return bool(outcomes["wrong"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
