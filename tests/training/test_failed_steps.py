"""A step never writes a value that isn't finite, and its error says where the value began."""

import itertools

import numpy as np
import pytest
from support import assert_close, assert_identical, sequences, state

import dunnock as dn
from dunnock import nn
from dunnock.ops import leaves
from dunnock.optim import Optimizer, adagrad, adam, adamw, rmsprop, sgd
from dunnock.training.optim.intervals import Interval, intervals


def linear(optimizer, **options):
    """A trainer whose gradient is its target."""
    model = dn.Model(nn.Dense(3, bias=False), dn.Input(1), seed=0, **options)
    return dn.Trainer(model, lambda y, t: ((y - dn.stop_gradient(y)) * t).sum(-1), optimizer)


def growing(direction, step):
    step.update("hidden", 1e10 * step.state("hidden", initial=1.0))
    return direction


def lion(direction, step):
    mean = step.state("mean")
    step.update("mean", 0.99 * mean + 0.01 * direction)
    return dn.sign(0.9 * mean + 0.1 * direction) / (1 - 0.9**step.count)


ONE = np.ones((1, 1), np.float32)
FAILURES = {
    "the weight overflows": (sgd(1e3), [1e36, 1, 1]),
    "momentum builds up": (sgd(1e-30, momentum=0.99), [1e37, 1, 1]),
    "the square overflows": (adam(), [1e25, 1, 1]),
    "zero over zero": (adagrad(epsilon=0), [0, 1, 1]),
    "decay overshoots": (adamw(1.0, weight_decay=1e6), [1, 1, 1]),
    "a rule's root": (Optimizer(0.1, lambda g, step: dn.sqrt(g)), [1, -1, 1]),
    "a rule's state": (Optimizer(0.1, growing), [1, 1, 1]),
    "a rule with no bound": (Optimizer(0.1, lambda g, step: dn.sin(g / 0)), [1, 1, 1]),
}


@pytest.mark.parametrize("name", FAILURES)
def test_an_update_that_is_not_finite_changes_nothing(name):
    trainer, gradient = linear(FAILURES[name][0]), np.float32([FAILURES[name][1]])
    with pytest.raises(FloatingPointError, match=r"update is not finite.*'weight"):
        for _ in range(100):
            before = state(trainer)
            trainer.step(ONE, gradient)
    assert_identical(state(trainer), before)
    assert all(np.isfinite(x).all() for part in before for x in part.values())
    if name == "the weight overflows":
        with pytest.raises(FloatingPointError):
            trainer.apply_gradient(gradient[0])
        assert_identical(state(trainer), before)


def test_a_huge_but_sound_update_is_made():
    ours, oracle = (linear(sgd(1.0, momentum=0.5), backend=name) for name in ("native", "numpy"))
    y, step_code = np.float32([[1, -2, 3]]), []
    for sizes in ([1], [1e37, -1e37], [1] * 300):
        for size, trainer in itertools.product(sizes, (ours, oracle)):
            trainer.step(ONE, size * y)
        step_code.append(ours.explain(ONE, y))
    assert ours.updates == oracle.updates == 303
    assert_close(state(ours), state(oracle))
    # The huge steps switch to testing each value, and later ones switch back.
    assert step_code[0] == step_code[2] != step_code[1]


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_a_bias_that_masks_a_class_is_no_failure(backend):
    model = dn.Model(nn.Dense(3, bias_init=np.array([0, -np.inf, 0])), dn.Input(1), backend=backend)
    dn.Trainer(model, dn.losses.cross_entropy, adam()).step(ONE, [2])
    assert np.sign(model.get_weights()["bias"]).tolist() == [-1, -1, 1]


def test_a_restored_state_is_measured_again(tmp_path):
    first, second = (linear(sgd(1e-30, momentum=0.99)) for _ in range(2))
    first.step(ONE, np.float32([[3e38, 0, 0]]) * np.float32(1e-3))
    first.checkpoint(tmp_path / "c")
    second.step(ONE, np.ones((1, 3)))
    second.restore(tmp_path / "c")
    second.optimizer.rate = 1e4
    with pytest.raises(FloatingPointError):
        second.step(ONE, np.ones((1, 3)))


@pytest.mark.parametrize(
    "optimizer",
    [
        sgd(0.1, momentum=0.9, nesterov=True, weight_decay=0.1).scaled([1, 2, 3]),
        adam(weight_decay=0.1),
        adamw(),
        adagrad(),
        rmsprop(1e-6, centered=True, alpha=0.9, momentum=0.5),
        Optimizer(0.1, lion),
    ],
)
def test_ordinary_steps_need_no_second_pass(optimizer, executables):
    """The step that tests each value is compiled only when the proof first fails."""
    trainer = linear(optimizer)
    for _ in range(300):
        trainer.step(ONE, np.float32([[0.3, 0.7, 1e3]]))
    assert len(executables) == 1
    with pytest.raises(FloatingPointError):
        trainer.step(ONE, np.float32([[np.inf, 0, 0]]))
    assert len([each for each in executables if each.graph.updates]) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * b - a * a + abs(b),
        lambda a, b: a / (dn.exp(b) + 0.1) + b / (-1 - a * a),
        lambda a, b: dn.where(a > b, dn.tanh(a), -b).sum() * (a > 0) + dn.maximum(a, b).max(),
        lambda a, b: dn.concatenate([a[:9], dn.sqrt(a[9:] + 2)]) / b,
    ],
)
def test_an_interval_holds_every_element(function, rng):
    def bounds(a, b):
        holes = [leaves.placeholder(x.type) for x in (a, b)]
        given = {h.node: Interval(x.min(), x.max()) for h, x in zip(holes, (a, b), strict=True)}
        root = function(*holes).node
        return function(a, b), *intervals([root], given)[root]

    compiled = dn.jit(bounds, backend="numpy")
    for low in rng.uniform(-2, 2, (50, 2, 1)):
        values, least, most = compiled(*(low + rng.random((2, 20))))
        assert not np.isfinite([least, most]).all() or least <= values.min() <= values.max() <= most


def net():
    mask = np.array([0, -np.inf, 0])
    root = nn.Sequential(dn.abs, dn.sqrt, name="root")
    return nn.Sequential(
        nn.Dense(3, name="first"), root, nn.Sequential(dn.exp, name="up"), lambda z: z + mask
    )


@pytest.mark.parametrize("backend", ["native", "numpy", "cuda"])
def test_the_error_says_where_it_began(backend, rng):
    model = dn.Model(net(), dn.Input(2), seed=0, backend=backend)
    trainer, y = dn.Trainer(model, dn.losses.cross_entropy, sgd(0)), np.zeros(50, int)
    for value, message in [
        (np.nan, "There is NaN in the input, in sample 37"),
        (1e9, "forward pass, where `exp` gave an infinity in the Sequential layer 'up'.*sample 37"),
        (0, "backward pass.* layer 'root'.*sample 37"),
    ]:
        x = rng.standard_normal((50, 2))
        x[37] = value
        with pytest.raises(FloatingPointError, match=message):
            trainer.step(x, y)
        with pytest.raises(FloatingPointError, match=message):
            trainer.fit(x, y, batch_size=8, accumulate=1 + (backend == "numpy"), progress=False)
    model.set_weights({"first.bias": [0, np.inf, 0]})
    with pytest.raises(FloatingPointError, match=r"an infinity in the weight 'first\.bias'\."):
        trainer.gradient(x, y)


def test_the_error_names_the_step_and_passes_over_a_masked_target(rng):
    def loss(output, target):
        return dn.losses.Masked(dn.losses.mse(output, target), ~dn.isnan(target[:, 0]))

    model = dn.Model(nn.GRU(2), dn.Input(3, sequence=True), backend="numpy")
    x, y = sequences(rng, [2, 5, 4], 3), sequences(rng, [2, 5, 4], 2)
    y[0][1], y[2][3, 1] = np.nan, np.nan
    with pytest.raises(FloatingPointError, match="NaN in the target, in sample 2 at step 3"):
        dn.Trainer(model, loss, sgd(0.1)).step(x, y)
