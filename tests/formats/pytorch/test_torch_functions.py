"""PyTorch's functions one by one, and what `from_torch` promises besides their values."""

import itertools
import math
import pickle

import numpy as np
import pytest
from support import assert_close, peer

import dunnock as dn


@pytest.fixture
def torch():
    peer("torch").manual_seed(0)
    return peer("torch")


def module(forward, **parts):
    net = type("Net", (peer("torch").nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(net, name, part)
    return net


def assigned(x):
    y = x.clone()
    y[:, 1], y[:, :, ::2] = x[:, 0] * 2, 7
    y[x > 1] = 0
    y[:, 2:].mul_(3)
    return y


def without_gradient(torch, x):
    with torch.no_grad():
        scale = x.abs().sum(1, keepdim=True)
    return x / scale


def linear_algebra(torch, x):
    linalg, square = torch.linalg, x[..., :4] + 3 * torch.eye(4)
    positive = x @ x.mT + torch.eye(4)
    factor = linalg.cholesky(positive)
    return (
        linalg.solve(square, x) + torch.cholesky_solve(x, factor) + linalg.qr(x)[1],
        linalg.solve_triangular(square, x.mT, upper=True, left=False),
        linalg.inv(square) + torch.diag_embed(x[:, 0, :3], 1) + linalg.eigh(positive)[1].abs(),
        linalg.solve(square, x[..., 0]) + linalg.eigvalsh(positive) + factor.diagonal(0, 1, 2),
        linalg.det(square) + linalg.slogdet(square)[1] + positive.logdet(),
    )


def functions(torch):
    """Of a tensor of shape (batch, 4, 6)."""
    F, stack = torch.nn.functional, torch.stack
    names = "relu6 elu selu celu gelu silu mish hardswish hardsigmoid hardtanh softplus softsign"
    names += " logsigmoid leaky_relu tanhshrink softshrink hardshrink normalize"
    return {
        "activations": lambda x: stack([getattr(F, name)(4 * x) for name in names.split()], 1),
        "arithmetic": lambda x: (
            (2 - x).div(3, rounding_mode="floor")
            + x.abs().rsqrt() ** 1.5
            + x % 2
            + x.atan().cosh(),
            torch.add(x, x.clamp(-0.5, 0.5), alpha=2) * (x > 0.1) + torch.where(x < 0, 1.0, x),
            x.lerp(x**2, 0.3) + torch.maximum(x, -x[:, :1]) + F.glu(x).repeat(1, 1, 2),
        ),
        "reductions": lambda x: (
            x.var(1) + x.std(1, correction=0) + x.norm(dim=1) + x.logsumexp(1) + x.prod(1),
            x.max(2).values + x.amin(2) + x.argmax(2) + (x > 0).sum(2) + (x > 1).any(2),
            x.cumsum(1) + x.sort(1).values + x.topk(2, largest=False)[0].sum(2, True) - x.mean(),
        ),
        "shapes": lambda x: (
            x.flip(1).roll(2, 2).unfold(2, 3, 2).movedim(1, 3).flatten(1).unflatten(1, (4, -1)),
            stack(x.unbind(1)[1:], -1).repeat_interleave(2, 2).tril(1).narrow(1, 1, 3),
            F.pad(x, (1, 2), "circular")
            + F.pad(x, (2, 1), "replicate")
            + x.new_ones(x.shape[0], 1, 9),
            x.transpose(0, 1).reshape(-1, 6).softmax(1).view(4, -1, 6).transpose(0, 1),
        ),
        "indices": lambda x: (
            x[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)] + x[:, [3, 0], [1, 5]].sum(1, True),
            x.gather(2, x.argsort(2)[..., :2]) * F.one_hot(x[..., :2].argmin(2), 2),
            x.scatter(1, x.argmax(1, True), 5.0) + x.index_select(1, torch.tensor([2])),
        ),
        "products": lambda x: (
            torch.einsum("bik,bjk->bij", x, x) + torch.baddbmm(x[..., :4], x, x.mT, alpha=0.5),
            F.scaled_dot_product_attention(x, x, x, x[..., :4] > 0),
        ),
        "windows": lambda x: (
            F.max_pool1d(x, 3, 2, ceil_mode=True)
            + F.avg_pool1d(x, 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool1d(x, 4) + F.adaptive_max_pool1d(x, 4) + F.instance_norm(x)[..., :4],
            F.pixel_shuffle(x[..., None], 2) + F.rms_norm(x, (4, 6)).view(-1, 1, 12, 2),
            F.interpolate(x, scale_factor=0.7)
            + F.interpolate(x, 4, mode="linear", align_corners=True),
            F.interpolate(x[:, None], (5, 9), mode="bicubic")
            + F.layer_norm(x, (4, 6))[:, :1, :1, None],
        ),
        "distributions": lambda x: (
            torch.distributions.Normal(x, x.exp()).log_prob(2 * x).view(len(x), -1),
            torch.distributions.Categorical(logits=x).entropy(),
        ),
        "matrices": lambda x: linear_algebra(torch, x),
        "spectra": lambda x: (
            torch.fft.irfft(
                torch.fft.rfft(x, norm="ortho") * torch.polar(x[..., :4].abs(), x[..., 2:])
            ),
            torch.view_as_real(torch.fft.ifft(torch.fft.fft(x, 5, 1).conj() + 1j, dim=2)),
            torch.stft(x.flatten(1), 8, 3, 6, torch.hamming_window(6), return_complex=True).abs(),
        ),
        "edges": lambda x: (
            F.pad(x, (-4, 3), "reflect") + x.diff(2, append=x[..., :1]),
            F.interpolate(x[:, None], scale_factor=2.1),
        ),
        "ranges": lambda x: x + torch.arange(0, 1.5, 0.25),
        "writes": lambda x: (assigned(x), without_gradient(torch, x)),
    }


@pytest.mark.slow
def test_values_and_gradients(torch):
    table = functions(torch)
    net = module(lambda self, x: {name: function(x) for name, function in table.items()})
    model = dn.from_torch(net, torch.randn(2, 4, 6), backend="numpy")
    x = torch.randn(3, 4, 6, requires_grad=True)
    outputs, expected = model.predict(x.detach()), net(x)
    for name, theirs in expected.items():
        theirs = theirs if isinstance(theirs, tuple) else (theirs,)
        assert_close(outputs[name], [y.detach().numpy() for y in theirs])
        directions = [torch.randn_like(y) for y in theirs]
        [gradient] = torch.autograd.grad(theirs, x, directions, retain_graph=True)
        dy = tuple(directions) if isinstance(outputs[name], tuple) else directions[0]
        assert_close(model.backward(x.detach(), {name: dy})[0], gradient.numpy(), 1e-4)


def test_gradients_at_zero_which_the_proof_never_meets(torch):
    def forward(self, x):
        norms = sum(x.norm(order, 1) for order in (0.5, 1.5, 2))
        return norms + torch.atan2(x[:, 0], x[:, 1]) + torch.complex(x[:, 1], x[:, 2]).angle()

    net, x = module(forward), torch.tensor([[0.0, 0, 0], [0, 0, 2], [1, 0, 0]], requires_grad=True)
    model = dn.from_torch(net, torch.randn(2, 3), backend="numpy")
    net(x).sum().backward()
    assert_close(model.backward(x.detach(), np.ones(3))[0], x.grad.numpy())


def edge_cases(torch):
    """Functions of a (batch, features) tensor, and inputs that a random batch never has."""
    F, stack, tenth = torch.nn.functional, torch.stack, torch.tensor(0.1, dtype=torch.float64)
    powers = [-2, -1.5, -1, -0.3, 0, 0.3, 0.5, 1, 2]
    return {
        "comparisons": (
            lambda x: (
                x * stack([x.half() == 0.1, x.bfloat16() < 257, x > tenth, tenth == x]).sum(0)
            ),
            [[0.1], [0.09998], [0.1001], [256]],
        ),
        "lerp": (lambda x: torch.lerp(*x.unbind(1)), [[1e8, 1, 1], [1, 1e8, 0], [3, 4, 0.7]]),
        "ties": (
            lambda x: x * (x.max() + 2 * x.amin((0, 1)) + 4 * x.norm(math.inf)),
            [[1, 1, 0], [1, 0, 0], [0.5, 0.5, 0]],
        ),
        "kinks": (lambda x: F.hardswish(x) + F.hardsigmoid(x), [[-3], [3], [2.9999998]]),
        "clamp": (lambda x: torch.clamp(*x.unbind(1)), [*itertools.product(range(3), repeat=3)]),
        "det": (
            lambda x: x.view(-1, 2, 2).det() + x[:, None, 3:].det(),
            [[1, 2, 2, 4], [1, 0, 0, 0], [1, 2, 3, 4]],
        ),
        "powers": (
            lambda x: stack([x[:, 0] ** x[:, 1], x[:, 2] ** -1.5, x[:, 3] ** 0.3], 1),
            [[x, power, x, x] for x in (0, 2) for power in powers],
        ),
    }


@pytest.mark.parametrize("name", ["comparisons", "lerp", "ties", "kinks", "clamp", "det", "powers"])
def test_edge_cases(torch, name):
    function, rows = edge_cases(torch)[name]
    net, x = module(lambda self, x: function(x)), torch.tensor(rows).float().requires_grad_()
    model = dn.from_torch(net, x, backend="numpy", verify=False)
    (y := net(x)).sum().backward()
    np.testing.assert_allclose(model.predict(x.detach()), y.detach(), 1e-5)
    np.testing.assert_allclose(model.backward(x.detach(), np.ones(y.shape))[0], x.grad, 1e-5)


def test_ties_over_time_and_features_share_the_gradient_evenly(torch):
    net = module(lambda self, x: x.amax((1, 2)))
    x = torch.tensor([[[1.0, 1], [1, 0]], [[0, 2], [0, 0]]], requires_grad=True)
    model = dn.from_torch(net, x, time_axis=1, backend="numpy", verify=False)
    net(x).sum().backward()
    assert_close(model.backward(list(x.detach()), np.ones(2))[0], x.grad.flatten(0, 1).numpy())


def test_recurrent_layers_with_time_first(torch):
    nn = torch.nn

    def forward(self, x, h):
        y, last = self.gru(x, h[None])
        y, (_, memory) = self.lstm(self.rnn(y)[0])
        return y, self.cell(last[0], (memory[0], h))[0] + self.plain(h)

    parts = {"gru": nn.GRU(3, 4, bias=False), "rnn": nn.RNN(4, 5, nonlinearity="relu")}
    parts |= {"lstm": nn.LSTM(5, 4, proj_size=2), "cell": nn.LSTMCell(4, 4)}
    net = module(forward, plain=nn.GRUCell(4, 4), **parts).double()
    x, h = torch.randn(5, 3, 3).double(), torch.randn(3, 4).double()
    model = dn.from_torch(net, (x[:2, :1], h[:1]), time_axis=(0, None), backend="numpy")
    y, state = (each.detach().numpy() for each in net(x, h))
    assert_close(
        model.predict((list(x.swapaxes(0, 1)), h)), [y.swapaxes(0, 1).reshape(15, 2), state]
    )


def test_modes_buffers_and_layers(torch, tmp_path):
    nn = torch.nn

    def forward(self, x):
        if self.training:
            self.level.mul_(0.5).add_(x.mean(0).detach(), alpha=0.5)
        return self.drop(self.fixed(x)) + self.drop(self.fixed(x)) + self.level

    net = module(forward, drop=nn.Dropout(0.25), fixed=nn.BatchNorm1d(50).eval())
    net.register_buffer("level", torch.zeros(50))
    model, x = dn.from_torch(net, torch.ones(1, 50), seed=0), np.ones((200, 50))
    assert (net.training, net.fixed.training) == (True, False)
    assert_close(model.predict(x), 2 * x)
    assert list(model.activations(x))[:2] == ["fixed", "drop"]

    _, y = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0)).step(x, x, return_output=True)
    survivors = np.rint((y - 0.5) * 0.75).astype(int).ravel()
    assert np.bincount(survivors) / y.size == pytest.approx([1 / 16, 6 / 16, 9 / 16], abs=0.02)
    model.save(tmp_path / "net.safetensors")
    dn.to_torch(pickle.loads(pickle.dumps(dn.load(tmp_path / "net.safetensors"))), net)
    assert (net.level == 0.5).all()
    assert not net.fixed.running_mean.any()


def test_spectral_normalisation_advances_in_training(torch):
    net, x = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(4, 3)), torch.randn(5, 4)
    net.parametrizations.weight.original.data.normal_()
    model = dn.from_torch(net, x, backend="numpy")
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0))
    for _ in range(3):
        assert trainer.step(x, np.zeros((5, 3))) == pytest.approx((net(x) ** 2).mean().item(), 1e-5)


def test_refusals_name_the_cause(torch):
    nn, x = torch.nn, torch.ones(2, 3, 3)
    inner = module(lambda self, x: torch.linalg.pinv(x))
    with pytest.raises(ValueError, match=r"not supported: linalg_pinv, in '1' \(Net\)"):
        dn.from_torch(nn.Sequential(nn.ReLU(), inner), x)
    with pytest.raises(ValueError, match="only for a batch size of 2"):
        dn.from_torch(module(lambda self, x: x.view(2, 9)), x)
    with pytest.raises(ValueError, match="can't trace it"):
        dn.from_torch(module(lambda self, x: x if x.sum() > 0 else -x), x)
    with pytest.raises(ValueError, match="time_axis=0"):
        dn.from_torch(nn.GRU(3, 2), x)
    with pytest.raises(TypeError, match="'input' is a float"):
        dn.from_torch(nn.ReLU(), math.pi)

    model, other = dn.from_torch(nn.Linear(3, 2), x), nn.Linear(3, 4)
    with pytest.raises(ValueError, match=r"'weight' is \(2, 3\) in the model, and \(4, 3\)"):
        dn.to_torch(model, other)
    with pytest.raises(ValueError, match=r"no tensors named \['weight', 'bias'\]"):
        dn.to_torch(model, nn.Sequential(other))


def test_weight_normalisation_of_a_vector_and_a_learned_exponent(torch):
    norm = torch.nn.utils.parametrizations.weight_norm(torch.nn.LayerNorm(4))
    power = torch.nn.Parameter(torch.full((1,), 3.0))
    net = module(lambda self, x: self.norm(x**self.power), norm=norm, power=power)
    x = torch.rand(3, 4)
    model = dn.from_torch(net, x, backend="numpy")
    assert_close(model.predict(x), net(x).detach().numpy(), 1e-4)
    dn.Trainer(model, dn.losses.mse, dn.optim.sgd(1)).step(x, x)
    assert model.get_weights()["power"] != 3
