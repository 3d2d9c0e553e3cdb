"""`vmap` of every kind of op agrees with a Python loop over the members."""

import numpy as np
import pytest
from support import arrays, assert_close

import dunnock as dn
from dunnock import nn
from dunnock.graph import tree
from dunnock.ops.windows import Windows

MEMBERS = 3


def recurrence(x, w):
    return dn.scan(lambda h, x: (dn.tanh(h @ w + x), h), dn.zeros(4), dn.stack([x, -x]))


def attention(x, w, **options):
    q, k = x.reshape(1, 5, 2, 2), (x @ w).reshape(1, 5, 2, 2)
    return dn.attention(q, k, dn.sin(q), **options)


def ids(x):
    return (abs(x[:, 0]) * 7).astype("int32") % 4


def sequences(x):
    return dn.as_sequences(dn.stack([x, 2 * x]))


# Functions of x, of shape (5, 4), and w, of shape (4, 4).
FUNCTIONS = {
    "elementwise": lambda x, w: dn.where(x > w[0], dn.tanh(x), w[1] * 2),
    "products": lambda x, w: (x @ w, dn.einsum("ni,nj->ij", x, x @ w.T), w[0] @ x[1]),
    "reductions": lambda x, w: (x.sum(), (x * w[0]).max(0), dn.softmax(x @ w), x.argmax(1)),
    "views": lambda x, w: dn.concatenate([x[::-2].T, w, dn.pad(w[1:], 1)[:4]], 1).reshape(-1),
    "windows": lambda x, w: Windows(0, (2,), (2,), (1,))(x * w[0]) ** 2,
    "gathers": lambda x, w: (w[ids(x)], dn.take_along_axis(x @ w, ids(x)[:, None]), dn.sort(x)),
    "scatters": lambda x, w: dn.segment_sum(x @ w, ids(x), 4),
    "scan": recurrence,
    "over time": lambda x, w: dn.max_steps(dn.reverse_steps(sequences(x)) @ w + sequences(x)),
    "own times": lambda x, w: dn.take_steps(sequences(x @ w), ids(dn.last_step(sequences(x)))),
    "ids over time": lambda x, w: dn.sum_steps(w[ids(sequences(x))]),
    "attention": attention,
    "causal attention": lambda x, w: attention(x, w, causal=True),
    "loop": lambda x, w: dn.loop(lambda h, x: (dn.tanh(h @ w + x), h.sum()), w[0], x),
    "while": lambda x, w: dn.while_loop(
        lambda h: h.sum() < 9, lambda h: h + abs(h @ w) / 4 + 0.5, x[0], max_steps=50
    ),
}


def with_gradient(function):
    def scalar(x, w):
        return sum(dn.sin(y).sum() for y in tree.leaves(function(x, w)) if y.is_float)

    return lambda x, w: (function(x, w), dn.grad(scalar, (0, 1))(x, w))


@pytest.mark.parametrize(
    "backend", ["numpy", "native", pytest.param("cuda", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_is_a_loop_over_the_members(name, backend, rng):
    xs, ws = rng.standard_normal((MEMBERS, 5, 4)), rng.standard_normal((MEMBERS, 4, 4))
    function, choices = with_gradient(FUNCTIONS[name]), [(0, None), (None, 0), (0, 0)]
    one = dn.jit(function, backend="numpy")
    for axes in choices if backend == "numpy" else choices[-1:]:
        given = [x if axis == 0 else x[0] for x, axis in zip((xs, ws), axes, strict=True)]
        each = [one(xs[n * (axes[0] == 0)], ws[n * (axes[1] == 0)]) for n in range(MEMBERS)]
        found = dn.jit(dn.vmap(function, axes), backend=backend)(*given)
        assert_close(found, [np.stack(x) for x in zip(*map(arrays, each), strict=True)], 1e-9)


def test_axes_may_be_anywhere_and_nested(rng):
    a, b, c = rng.standard_normal((2, 3)), rng.standard_normal((3, 2)), rng.standard_normal(2)

    def function(pair, shared, scale):
        return {"sum": pair["a"] + pair["b"] * shared * scale, "same": 2 * shared}

    mapped = dn.vmap(function, ({"a": -1, "b": 0}, None), {"sum": 1, "same": None})
    found = mapped({"a": a, "b": b}, c, scale=np.arange(3.0))
    assert_close(found, {"sum": a + (b * c).T * np.arange(3), "same": 2 * c})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_axes": (0, 1)}, r"mapped axes of one size, not of \[2, 3\]"),
        ({"in_axes": None}, "mapped axes of one size"),
        ({"in_axes": (0,)}, "in_axes has"),
        ({"out_axes": None}, "differs among the members"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dn.vmap(lambda a, b: a.sum() + b.sum(), **options)(np.ones((2, 3)), np.ones((2, 3)))


def test_each_member_and_each_pass_has_its_own_draws():
    def draws(x):
        shared = dn.random.normal(())
        step = lambda c, _: (c, dn.stack([shared, dn.random.normal(())]))  # noqa: E731
        return dn.vmap(lambda x: dn.vmap(lambda x: dn.loop(step, x, length=4)[1])(x))(x)

    found = dn.jit(draws)(np.zeros((2, 3)))
    assert [len(np.unique(found[..., n])) for n in range(2)] == [1, 24]


@pytest.mark.usefixtures("always_shard")
@pytest.mark.parametrize("backend", ["numpy", "native", "cuda"])
def test_it_maps_over_the_rows_of_a_network(backend, rng, tmp_path):
    body = nn.Sequential(nn.Dense(5), dn.tanh, nn.Dense(1))

    def mapped(x):
        return dn.vmap(lambda x: dn.hessian(lambda x: body(x).sum())(x)[0])(x)

    def by_hand(x):
        return dn.grad(lambda x: dn.grad(lambda x: body(x).sum())(x)[:, 0].sum())(x)

    dn.set_threads(2)
    x, results = rng.standard_normal((7, 2)), []
    for net in (mapped, by_hand):
        dn.Model(net, dn.Input(2), seed=0, dtype="float64").save(tmp_path / "m.safetensors")
        model = dn.load(tmp_path / "m.safetensors", backend=backend)
        loss = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1)).step(x, x)
        results.append((loss, model.predict(x[:3]), model.get_flat()))
    assert_close(*results)
