"""An import is faithful to habits that a trace loses, or is refused by name."""

import random

import numpy as np
import pytest
from support import assert_close, peer

import dunnock as dn

slow = pytest.mark.slow


@pytest.fixture
def torch():
    peer("torch").manual_seed(0)
    return peer("torch")


@pytest.fixture
def habits(torch):
    return peer("fuzz.modules")


def around(habits, function):
    nn = peer("torch").nn
    return nn.Sequential(nn.Linear(6, 6), habits.Part(function), nn.Linear(6, 6))


def imported(module, shape=(2, 5, 6), **options):
    return dn.from_torch(module, peer("torch").randn(shape), backend="numpy", **options)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=slow) for n in range(2, 8))])
def test_generated_modules_follow_pytorch(habits, seed):
    assert habits.outcome(*habits.recipe(seed), seed) == "follows"


@slow
def test_every_habit_follows_pytorch(habits):
    names = list(habits.HABITS)
    for start in range(5):
        assert habits.outcome(names[start::5], True, start) == "follows"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("python_counter", r"'1' \(Part\) changes '1.calls'"),
        ("hooked_backward", r"gradients first differ in '1' \(Linear\)"),
    ],
)
def test_what_a_trace_loses_is_refused_by_name(torch, habits, name, message):
    module = torch.nn.Sequential(torch.nn.Linear(6, 6), habits.RARE[name](), torch.nn.Linear(6, 6))
    with pytest.raises(ValueError, match=message):
        imported(module)
    assert imported(module, verify=False).predict(np.ones((1, 5, 6))).shape == (1, 5, 6)


@slow
def test_hidden_state_is_refused(habits):
    def remembers(self, x):
        before, self.last = getattr(self, "last", 0), x.detach().mean((0, 1))
        return x + before

    def counts_in_evaluation(self, x):
        self.steps += 1
        return x * self.steps

    for function, message in (
        (remembers, r"in training: the first result to differ is that of '1' \(Part\)"),
        (counts_in_evaluation, r"in evaluation: the first result to differ is that of '1'"),
        (lambda self, x: x * random.random(), "generator of Python or NumPy"),
    ):
        with pytest.raises(ValueError, match=message):
            imported(around(habits, function))


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda x: dn.tanh(x) * 1.01, r"first result to differ is that of '1' \(Part\)"),
        (lambda x: x + dn.stop_gradient(dn.tanh(x) - x), r"gradients first differ in '1' \(Part\)"),
    ],
)
def test_a_broken_converter_is_caught_despite_an_earlier_proof(
    habits, monkeypatch, broken, message
):
    from dunnock.formats.pytorch.conversion import CONVERTERS

    module, x = around(habits, lambda self, x: x.tanh()), np.ones((2, 5, 6), "float32")
    dn.from_torch(module, x)
    monkeypatch.setitem(CONVERTERS, "tanh", lambda t, x: x.with_tensor(broken(x.tensor)))
    with pytest.raises(ValueError, match=message):
        dn.from_torch(module, x)


def test_a_proof_is_remembered_until_the_module_changes(torch):
    module, x, real = torch.nn.Linear(3, 3), torch.ones(2, 3), []
    module.register_forward_hook(lambda _, given, y: real.append(type(y) is torch.Tensor))

    dn.from_torch(module, x)
    assert any(real)
    real.clear()
    dn.from_torch(module, x)
    assert not any(real)
    module.register_full_backward_hook(lambda _, shares, __: (-shares[0],))
    with pytest.raises(ValueError, match="gradient of 'input input' differs"):
        dn.from_torch(module, x)


def test_the_module_and_the_generator_are_left_as_they_were(torch, habits):
    def stashes(self, x):
        self.seen.append(x)
        return habits.warm_up(self, habits.assigned_buffer(self, torch.dropout(x, 0.5, True)))

    module = around(habits, stashes).append(torch.nn.BatchNorm1d(5)).eval()
    module[1].seen, x = [], torch.randn(2, 5, 6)
    tensors = module.state_dict(keep_vars=True)
    before = {name: (y.data_ptr(), y.detach().clone()) for name, y in tensors.items()}
    state = torch.get_rng_state()
    dn.from_torch(module, x)
    assert torch.equal(state, torch.get_rng_state())
    assert (module.training, module[1].seen, x.requires_grad) == (False, [], False)
    for name, y in module.state_dict(keep_vars=True).items():
        assert (y is tensors[name], y.data_ptr(), y.grad) == (True, before[name][0], None)
        assert torch.equal(y, before[name][1])


@slow
@pytest.mark.parametrize(
    ("function", "taken", "refused"),
    [
        (lambda self, x: x if x.shape[1] <= 8 else -x, [(1, 1), (3, 8)], [(1, 9)]),
        (lambda self, x: x if x.shape[1] % 2 else -x, [(2, 1), (1, 7)], [(1, 4)]),
        (lambda self, x: x if x.shape[1] != 5000 else -x, [(1, 4999)], [(1, 5000)]),
        (lambda self, x: x if x.shape[0] > 1 else -x, [(2, 1)], [(1, 3)]),
        (lambda self, x: x.softmax(1) if x.shape[1] > 1 else x * 0 + 1, [(1, 1), (2, 9)], []),
    ],
)
def test_a_branch_on_a_size_becomes_a_check(torch, habits, function, taken, refused):
    module = around(habits, function)
    model = imported(module, time_axis=1)
    for sizes in taken:
        x = torch.randn(*sizes, 6)
        assert_close(model.predict(list(x.numpy())), module(x).detach().flatten(0, 1).numpy())
    for sizes in refused:
        with pytest.raises(ValueError, match="traced on the condition"):
            model.predict(list(np.ones((*sizes, 6))))


def padded(x):
    return peer("torch").nn.functional.pad(x, (0, 0, 1, 0))


@pytest.mark.parametrize(
    ("function", "taken", "refused"),
    [
        (lambda self, x: x * x[:, 2:-2].shape[1], [4, 9], [1, 3]),
        (lambda self, x: x * x[:, :3].shape[1] + x[:, :8].tanh().size(1), [3, 7], [2, 9]),
        (lambda self, x: padded(x[:, 1:] - x[:, :-1]), [2, 9], [1]),
        (lambda self, x: x + x[:, 2:-2].sum(1, True), [1, 3, 9], []),
        (lambda self, x: [x, x[:, -8:]][0], [1, 9], []),
    ],
)
def test_a_slice_is_checked_where_its_traced_size_is_used(torch, habits, function, taken, refused):
    module = around(habits, function)
    model = imported(module, (2, 6, 6), time_axis=1)
    for x in (torch.randn(1, length, 6) for length in taken):
        assert_close(model.predict(list(x.numpy())), module(x)[0].detach().numpy())
    for length in refused:
        with pytest.raises(ValueError, match="traced on the condition"):
            model.predict([np.ones((length, 6))])


@slow
def test_draws_are_shared_and_always_made_as_in_pytorch(torch, habits):
    attend = torch.nn.functional.scaled_dot_product_attention
    x = np.ones((4, 5, 6)) * np.arange(5)[:, None]
    model = imported(around(habits, lambda self, x: x + torch.randn_like(self.gain)))
    first, second = model.predict(x), model.predict(x)
    assert np.ptp(first, axis=0).max() == 0 < np.abs(first - second).min()
    for mask in (None, torch.ones(5, 5)):
        model = imported(around(habits, lambda self, x, mask=mask: attend(x, x, x, mask, 0.5)))
        assert not np.array_equal(model.predict(x), model.predict(x))


@slow
@pytest.mark.parametrize("kind", ["Spiking", "DomainAdversarial"])
def test_fifty_steps_with_hand_written_gradients(torch, kind):
    module = getattr(peer("torch_modules"), kind)().double()
    model = dn.from_torch(module, torch.randn(2, 8))

    def total(outputs, targets):
        return sum(dn.losses.cross_entropy(outputs[name], targets[name]) for name in outputs)

    trainer = dn.Trainer(model, total, dn.optim.adam(0.02))
    optimizer, losses = torch.optim.Adam(module.parameters(), 0.02), []
    for _ in range(50):
        x = torch.randn(32, 8, dtype=torch.float64)
        targets = {"label": x[:, :3].argmax(1), "domain": (x[:, 7] > 0).long()}
        outputs = module(x)
        targets = {name: targets[name] for name in outputs}
        loss = sum(torch.nn.functional.cross_entropy(outputs[n], targets[n]) for n in outputs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(trainer.step(x, targets))
        assert losses[-1] == pytest.approx(loss.item(), 1e-6)
    assert np.mean(losses[-5:]) < 0.8 * losses[0]
