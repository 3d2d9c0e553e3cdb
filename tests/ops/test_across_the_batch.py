"""Networks and losses in which samples meet, against NumPy and PyTorch."""

import numpy as np
import pytest
from support import assert_close, mlp, peer, sequences

import dunnock as dn
from dunnock import nn

WAYS = {
    "similarities": lambda m, x: x @ x.T,
    "attending": lambda m, x: m.tanh(x @ x.T) @ x / 9,
    "reversed": lambda m, x: 0.3 * x + x[::-1],
    "rolled": lambda m, x: m.roll(x, 2, 0) - x,
    "distances": lambda m, x: ((x[:, None] - x[None]) ** 2).sum(-1).mean(1),
    "joined": lambda m, x: m.concatenate([x, 2 * x]),
    "joined and split": lambda m, x: m.subtract(*m.split(m.tanh(m.concatenate([x, 2 * x])), 2)),
    "off the diagonal": lambda m, x: m.einsum("id,jd->ij", x, x) * (1 - m.eye(x.shape[0])),
    "covariance": lambda m, x: x.T @ x,
}


@pytest.mark.parametrize("way", WAYS)
def test_in_a_network_at_any_batch_size(way, always_shard, tmp_path, rng):
    dn.set_threads(2)
    dn.Model(lambda x: WAYS[way](dn, x), dn.Input(3)).save(tmp_path / "model.safetensors")
    model = dn.load(tmp_path / "model.safetensors")
    for samples in (4, 4, 4, 3, 1, 4):
        x = rng.standard_normal((samples, 3), np.float32)
        assert_close(model.predict(x), WAYS[way](np, x))


def test_a_shuffled_batch_is_a_new_permutation_at_each_step():
    def mixup(x):
        return nn.Dense(1, init=1.0)(dn.by_mode(x[dn.random.permutation(x.shape[0])], x))

    trainer = dn.Trainer(dn.Model(mixup, dn.Input(1), seed=0), dn.losses.mse, dn.optim.sgd(0))
    x = np.arange(9.0)[:, None]
    orders = {tuple(trainer.step(x, x, return_output=True)[1][:, 0]) for _ in range(4)}
    assert len(orders) == 4 and all(sorted(order) == list(range(9)) for order in orders)
    assert_close(trainer.model.predict(x), x)
    assert sorted(dn.jit(lambda: dn.random.permutation(21))()) == list(range(21))


def contrastive(z, _):
    z = z / dn.norm(z, -1, keepdims=True)
    a, b = dn.split(z, 2, axis=1)
    return dn.losses.cross_entropy(a @ b.T / 0.2, dn.arange(z.shape[0]))


@pytest.mark.parametrize("backend", ["native", "numpy", "cuda"])
def test_a_contrastive_loss_has_pytorchs_gradient(backend, always_shard, rng):
    torch = peer("torch")
    dn.set_threads(2)
    model = dn.Model(nn.Dense(6, bias=False), dn.Input(4), backend=backend)
    trainer = dn.Trainer(model, contrastive, dn.optim.sgd(0.1))
    for samples in (5, 5, 5, 8):
        x = rng.standard_normal((samples, 4), np.float32)
        weight = torch.tensor(model.get_flat().reshape(4, 6), requires_grad=True)
        a, b = torch.nn.functional.normalize(torch.tensor(x) @ weight).chunk(2, 1)
        loss = torch.nn.functional.cross_entropy(a @ b.T / 0.2, torch.arange(samples))
        loss.backward()
        assert_close(np.float32(trainer.step(x)), loss.detach().numpy())
        assert_close(model.get_flat(), (weight - 0.1 * weight.grad).detach().numpy().ravel())


def test_each_batch_of_a_data_set_numbers_its_own_rows(tmp_path, rng):
    net = nn.Sequential(nn.GRU(4), nn.Last(), lambda z: z + z[::-1] / 2, mlp(6))
    trainer = dn.Trainer(dn.Model(net, dn.Input(2, sequence=True)), contrastive, dn.optim.adam())
    x = sequences(rng, [3, 1, 4, 1, 5, 2, 6, 5], 2)
    trainer.fit(x, batch_size=4, progress=False, checkpoint=tmp_path / "run")
    halves = [trainer.evaluate(part)["loss"] for part in (x[:4], x[4:])]
    assert trainer.evaluate(x, batch_size=4)["loss"] == pytest.approx(np.mean(halves))


def test_what_needs_the_batchs_size_says_so(tmp_path):
    with pytest.raises(dn.ShapeError, match="size as a number"):
        dn.Model(lambda x: dn.sort(x, 0), dn.Input(3))
    with pytest.raises(dn.ShapeError, match="holds the rows of the batch"):
        dn.Model(lambda x: x[0], dn.Input(3))
    model = dn.Model(lambda x: x[::-1], dn.Input(3))
    for refused in (
        model.explain,
        lambda: model.export(tmp_path / "m.o", name="m"),
        lambda: model.save(tmp_path / "m.onnx"),
    ):
        with pytest.raises(ValueError, match="across"):
            refused()
