"""Loops, hand-written gradients and compositions of the transforms, against JAX."""

import dataclasses
import functools
import itertools
import types
from typing import NamedTuple

import numpy as np
import pytest
from support import assert_close, assert_matches_oracle, needs_posix, peer, run_python, sequences

import dunnock as dn
from dunnock import nn
from dunnock.compiler.passes.iteration import as_native_loops
from dunnock.graph.node import Graph
from dunnock.graph.rewrite import nested_nodes
from dunnock.graph.types import Type
from dunnock.ops import leaves, scope

BACKENDS = ["numpy", "native", "cuda"]


@pytest.fixture
def jax():
    jax = peer("jax")
    names = ["vmap", "grad", "jvp", "vjp", "jacobian", "hessian", "custom_vjp"]
    with jax.enable_x64(True):
        yield types.SimpleNamespace(
            **{name: getattr(jax, name) for name in names},
            **{name: getattr(jax.numpy, name) for name in ("tanh", "sin", "stack", "where")},
            loop=jax.lax.scan,
            while_loop=lambda condition, body, carry, max_steps: jax.lax.scan(
                lambda c, _: (
                    jax.tree.map(lambda a, b: jax.numpy.where(condition(c), a, b), body(c), c),
                    None,
                ),
                carry,
                length=max_steps,
            )[0],
        )


def reversed_gradient(m, f):
    flipped = m.custom_vjp(lambda x: x)
    flipped.defvjp(lambda x: (x, m.tanh(x)), lambda t, d: (-d * (1 + t * t),))
    return lambda x, w: f(flipped(x), w)


def until_large(m, f):
    def run(x, w):
        body = lambda c: (c[0] + 0.7 + c[1][0] ** 2, m.tanh(f(c[1], w)))  # noqa: E731
        return m.while_loop(lambda c: c[0] < 2, body, (x[0] ** 2, x), max_steps=3)[1]

    return run


def looped(m, f, reverse=False):
    def run(x, w):
        last, ys = m.loop(lambda h, row: (f(h + row, w), h[0]), x, w, reverse=reverse)
        return last + ys

    return run


# Each makes one function of a vector and a matrix from another, and gives a vector.
TRANSFORMS = {
    "vmap": lambda m, f: lambda x, w: m.vmap(f, (0, None))(m.stack([x, m.sin(x)]), w).sum(0),
    "ensemble": lambda m, f: lambda x, w: m.vmap(f, (None, 2), 1)(x, m.stack([w, w.T], 2))[:, 1],
    "grad": lambda m, f: m.grad(lambda x, w: m.sin(f(x, w)).sum()),
    "weights' grad": lambda m, f: lambda x, w: m.grad(lambda w: f(x, w)[0])(w) @ x,
    "jvp": lambda m, f: lambda x, w: m.jvp(f, (x, w), (w[0], w.T))[1],
    "vjp": lambda m, f: lambda x, w: m.vjp(f, x, w)[1](m.sin(x))[0],
    "jacobian": lambda m, f: lambda x, w: m.jacobian(f)(x, w) @ x,
    "loop": looped,
    "reverse loop": lambda m, f: looped(m, f, True),
    "while": until_large,
    "custom": reversed_gradient,
}


def compositions(count):
    every = [*itertools.product(TRANSFORMS, repeat=3)]
    chosen = (every[n] for n in np.random.default_rng(0).permutation(len(every)))
    # JAX has no forward mode for a hand-written gradient.
    return [*itertools.islice((x for x in chosen if not {"custom", "jvp"} <= set(x)), count)]


@pytest.mark.parametrize(
    ("names", "backend"),
    [
        pytest.param(x, "cuda" if n % 10 == 4 else "native", marks=[pytest.mark.slow] * (n > 5))
        for n, x in enumerate(compositions(40))
    ],
    ids=str,
)
def test_compositions_agree_with_jax(names, backend, jax, rng):
    def composed(m):
        function = lambda x, w: m.tanh(x @ w)  # noqa: E731
        for name in names:
            function = TRANSFORMS[name](m, function)
        return lambda x, w: (function(x, w), m.grad(lambda w: m.sin(function(x, w)).sum())(w))

    x, w = rng.standard_normal(3), rng.standard_normal((3, 3)) / 2
    expected = composed(jax)(*(peer("jax").numpy.asarray(each) for each in (x, w)))
    for each in ("numpy", backend):
        assert_close(dn.jit(composed(dn), backend=each)(x, w), expected, 1e-9)


class Pair(NamedTuple):
    a: object
    b: object


@dataclasses.dataclass(frozen=True)
class State:
    pair: Pair
    count: object


def test_trees_and_aux(jax, rng):
    x = rng.standard_normal(3)
    step = lambda s, x: (State(Pair(s.pair.b, s.pair.a + x), s.count + 1), {"x": 2 * x})  # noqa: E731
    final, ys = dn.loop(step, State(Pair(0.0, 1.0), 0), x)
    assert_close((*final.pair, final.count, ys["x"]), (1 + x[1], x[0] + x[2], np.array(3), 2 * x))
    assert dn.tree_map(
        lambda a, b: a + b, State(Pair(1, 2), None), State(Pair(3, 4), None)
    ) == State(Pair(4, 6), None)

    def results(m):
        function = lambda p: (m.sin(p["x"] * p["x"][0]).sum(), p["x"] + 1)  # noqa: E731
        y, pullback, aux = m.vjp(function, {"x": x}, has_aux=True)
        derivatives = (f(function, has_aux=True)({"x": x}) for f in (m.grad, m.jacobian, m.hessian))
        return (
            y,
            pullback(2.0),
            aux,
            *derivatives,
            m.jvp(function, ({"x": x},), ({"x": x},), has_aux=True),
        )

    assert_close(results(dn), results(jax))
    with pytest.raises(dn.ShapeError, match="give has_aux=True"):
        dn.grad(lambda x: (x.sum(), x))(x)


def test_a_loop_may_have_no_passes_and_its_code_is_the_same_for_any_length():
    step = lambda c, x: (c + x, dn.stack([c, x]))  # noqa: E731
    assert_close(dn.loop(step, 1.0, np.zeros(0)), (np.array(1.0), np.zeros((0, 2))))
    assert dn.loop(step, 0.0, np.ones(300_000))[0] == 300_000
    with pytest.raises(dn.ShapeError, match=r"enters a pass as int64.*leaves as float64"):
        dn.loop(step, 0, np.ones(3))


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_member_of_a_while_loop_stops_at_its_own_time(backend):
    table = np.arange(1.0, 21)

    def total(n, max_steps=None):
        body = lambda c: (c[0] + 1, c[1] + dn.asarray(table)[c[0]])  # noqa: E731
        return dn.while_loop(lambda c: c[0] < 20, body, (n, 0.0), max_steps=max_steps)[1]

    starts = np.array([0, 19, 20, 7])  # A pass past the end would read outside the table.
    expected = [table[n:].sum() for n in starts]
    for bound in (None, 20):
        found = dn.jit(dn.vmap(lambda n, bound=bound: total(n, bound)), backend=backend)(starts)
        assert found.tolist() == expected
    with pytest.raises(ValueError, match="didn't end within max_steps=19"):
        dn.jit(dn.vmap(lambda n: total(n, 19)), backend=backend)(starts)


def test_derivatives_of_a_while_loop():
    def root(a, max_steps=None):
        improve = lambda x: x - (x * x - a) ** 2 / (2 * x * (x * x - a))  # noqa: E731
        return dn.while_loop(lambda x: abs(x * x - a) > 1e-13, improve, a, max_steps=max_steps)

    assert dn.jvp(root, (4.0,), (1.0,))[1] == pytest.approx(0.25)
    # A pass from the final state would divide 0 by 0.
    slopes = dn.grad(lambda a: dn.vmap(lambda a: root(a, 30))(a).sum())(np.array([4.0, 64.0]))
    assert slopes == pytest.approx([1 / 4, 1 / 16])
    with pytest.raises(ValueError, match="needs max_steps"):
        dn.grad(root)(4.0)
    with pytest.raises(ValueError, match="within max_steps=2"):
        dn.grad(lambda a: root(a, 2))(4.0)


# The later calls are made by a call plan, with no Python before the loop.
INTERRUPTED = """
import os, signal, threading, dunnock as dn
signal.signal(signal.SIGINT, signal.default_int_handler)
count = dn.jit(lambda x, end: dn.while_loop(lambda x: x < end, lambda x: x + 1, x))
count(0.0, 1.0)
for _ in range(3):
    try:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        count(0.0, float("inf"))
    except KeyboardInterrupt:
        print("stopped", count(0.0, 3.0))
"""


@needs_posix
def test_ctrl_c_ends_a_loop_that_doesnt():
    assert run_python("-c", INTERRUPTED).stdout.split() == ["stopped", "3.0"] * 3


@dn.custom_vjp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defvjp(lambda x: ((x > 0).astype(x.dtype), x), lambda x, d: (d / (1 + x * x),))


def smooth_spike(x):
    return dn.stop_gradient((x > 0) - dn.atan(x)) + dn.atan(x)


def trained(net, declared, x, backend, folder):
    dn.Model(net, declared, seed=0, dtype="float64").save(folder / "m.safetensors")
    model = dn.load(folder / "m.safetensors", backend=backend)
    loss = lambda y, _: dn.sin(y).sum(-1)  # noqa: E731
    product = dn.Objective(model, loss).hvp(x, None, np.ones(len(model.get_flat())))
    history = dn.Trainer(model, loss, dn.optim.sgd(0.1)).fit(x, batch_size=3, progress=False)
    return product[0], history["loss"], model.get_flat(), model.predict(x)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hand_written_gradient_trains_in_a_cell_after_saving(backend, rng, tmp_path):
    def net(fire):
        def run(x):
            step = lambda v, x: (0.5 * v + x - fire(v + x), fire(v + x))  # noqa: E731
            return dn.scan(step, dn.zeros(3), nn.Dense(3)(x))[1]

        return run

    x, declared = [rng.standard_normal((n, 2)) for n in (4, 1, 6)], dn.Input(2, sequence=True)
    assert_close(*(trained(net(f), declared, x, backend, tmp_path) for f in (spike, smooth_spike)))


def test_a_hand_written_gradient_of_several_results_sees_them_together(rng):
    def function(x, w):
        @functools.partial(dn.custom_vjp, nondiff_argnums=(0,))
        def clipped(_, pair, unused):
            raise AssertionError

        def backward(name, _, d):
            return {name: (d[0] + d[1][0]) / dn.sqrt((d[0] ** 2).sum() + (d[1] ** 2).sum())}, None

        clipped.defvjp(
            lambda name, pair, unused: ((pair[name] * w, pair[name][None]), None), backward
        )
        a, b = clipped("x", {"x": x}, x)
        return 3 * a.sum() + 4 * b.sum()

    x = rng.standard_normal(4)
    assert_close(dn.grad(function, (0, 1))(x, 2.0), (np.full(4, 0.7), np.array(3 * x.sum())))
    assert dn.jvp(spike, (2.0,), (5.0,)) == (1, 1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loop_in_a_network_is_its_unrolled_form(backend, rng, tmp_path):
    def net(unrolled):
        field = nn.Sequential(nn.Dense(4), dn.tanh, nn.Dense(2))

        def run(x):
            times = np.array([0.1, 0.2, 0.4])
            if unrolled:
                return functools.reduce(lambda h, dt: h + dt * field(h), times, x)
            return dn.loop(lambda h, dt: (h + dt * field(h), None), x, times)[0]

        return run

    x = rng.standard_normal((5, 2))
    assert_close(*(trained(net(each), dn.Input(2), x, backend, tmp_path) for each in (False, True)))


@pytest.mark.parametrize("name", ["m.onnx", "m.kan"])
def test_a_format_that_has_no_such_loop_refuses_it_by_name(name, tmp_path):
    model = dn.Model(
        lambda x: dn.loop(lambda h, _: (dn.tanh(h), None), x, length=2)[0], dn.Input(2)
    )
    with pytest.raises(ValueError, match=r"loop|iterate"):
        model.save(tmp_path / name)


def swapping(xs, w):
    """Its carries trade places, one has rows, and each pass sums over them and runs a scan."""

    def step(carry, row):
        a, b, h = carry
        final, h = dn.scan(lambda s, x: (dn.tanh(s @ w + x + a),) * 2, dn.zeros(3), h)
        return (b + final.mean(0), a * row, h - h.mean(0)), (a, final)

    (a, b, h), (each_a, finals) = dn.loop(step, (w[0], w[1], xs), w, reverse=True)
    return a.sum() + (b * each_a).sum() + (h**2).sum() + dn.sin(finals).sum()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_loop_over_a_batch_shares_its_threads(threads, rng, always_shard):
    dn.set_threads(threads)
    xs, w = dn.Ragged(sequences(rng, [4, 0, 2, 7], 3)), rng.standard_normal((3, 3)) / 2
    assert_matches_oracle(dn.value_and_grad(swapping, 1), xs, w)


def test_a_check_in_a_nested_loop_names_its_value():
    def total(table, ids):
        def row(carry, ids):
            return dn.loop(lambda c, n: (c + table[n], None), carry, ids)

        return dn.loop(row, 0.0, ids)[0]

    table, total = np.arange(4.0), dn.jit(total)
    assert total(table, np.array([[1, 2], [3, 3]])) == 9
    with pytest.raises((IndexError, ValueError), match="17"):
        total(table, np.array([[1, 2], [17, 3]]))


@pytest.mark.parametrize("starts", [[0.0, 3.0, 0.0, 5.0], [0.0, 0.0]])
def test_a_member_that_never_starts_adds_nothing_to_a_gradient(starts):
    def shrunk(w, x):
        return dn.while_loop(lambda x: x > 1, lambda x: w * x * (x / x), x, max_steps=4)

    def mapped(w, xs):
        return dn.vmap(shrunk, (None, 0))(w, xs).sum()

    xs, passes = np.array(starts), np.array([{0: 0, 3: 2, 5: 3}[x] for x in starts])
    expected = passes * 0.5 ** (passes - 1.0) * xs, 0.5**passes
    assert_close(dn.jit(dn.grad(mapped, (0, 1)))(0.5, xs), (expected[0].sum(), expected[1]))
    assert_close(dn.vmap(dn.grad(shrunk, (0, 1)), (None, 0))(0.5, xs), expected)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_what_a_member_that_never_starts_captures_stays_out_of_a_gradient(shape):
    def shrunk(w, x, c):
        return dn.while_loop(lambda x: x > 1, lambda x: (x * w) @ w / c, x, max_steps=4)

    mapped = shrunk
    for _ in shape:
        mapped = dn.vmap(mapped, (None, 0, 0))

    # The weight is as long as the axis of members, and still isn't one of theirs.
    w = np.linspace(0.5, 1, shape[0])
    xs, cs = np.reshape([0.5, 0.25, 3, 5], shape), np.reshape([0, 0, 2, 2], shape) * (w @ w)
    found = dn.grad(lambda *given: mapped(*given).sum(), (0, 1, 2))(w, xs, cs)
    passes = np.array([0, 0, 2, 3]).reshape(shape)  # Each halves x, as it scales by w @ w / c.
    logarithmic = passes * 0.5**passes * xs
    assert_close(found, (logarithmic.sum() * 2 * w / (w @ w), 0.5**passes, -logarithmic / cs.max()))


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_work_that_ignores_the_carry_has_no_gradient_if_a_while_loop_never_starts(backend):
    def shrunk(w, x, c):
        return dn.while_loop(lambda x: x > 1, lambda x: x * (1 / (w * c)), x, max_steps=4)

    def derivatives(w, xs, cs):
        total = lambda *given: dn.vmap(shrunk, (None, 0, 0))(*given).sum()  # noqa: E731
        each = dn.vmap(dn.grad(shrunk, (0, 1, 2)), (None, 0, 0))
        return dn.grad(total, (0, 1, 2))(w, xs, cs), each(w, xs, cs), dn.hessian(total)(w, xs, cs)

    derivatives = dn.jit(derivatives, backend=backend)
    xs, cs, passes = np.array([0.5, 3, 5]), np.array([0.0, 1, 1]), np.array([0, 2, 3])
    slopes = -passes * 0.5**passes * xs  # With respect to log(w * c).
    each, curvature = (slopes / 2, 0.5**passes, slopes), (-(passes + 1) * slopes / 4).sum()
    assert_close(derivatives(2.0, xs, cs), ((each[0].sum(), *each[1:]), each, curvature))
    zero, each = np.array(0.0), (np.zeros(3), np.ones(3), np.zeros(3))
    assert_close(derivatives(0.0, xs / 10, cs), ((zero, *each[1:]), each, zero))


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_check_that_ignores_the_carry_fires_only_if_its_while_loop_starts(backend):
    def grown(a, x, n, before):
        first = a[0, before]
        body = lambda x: x + first + dn.linalg.cholesky(a)[n, n]  # noqa: E731
        return dn.while_loop(lambda x: x < 5, body, x, max_steps=5)

    def total(a, xs, ns, before):
        return dn.vmap(grown, (None, 0, 0, None))(a, xs, ns, before).sum()

    run, a = dn.jit(dn.value_and_grad(total), backend=backend), np.diag([4.0, 9])
    assert run(a, [0.0, 7.0], [1, 17], 1)[0] == 6 + 7
    assert_close(run(-a, [6.0, 7.0], [17, 17], 1), (np.array(13.0), 0 * a))
    with pytest.raises(ValueError, match="17"):
        run(a, [0.0, 7.0], [17, 1], 1)
    with pytest.raises(ValueError, match="positive definite"):
        run(-a, [0.0, 7.0], [1, 1], 1)
    with pytest.raises(ValueError, match="17"):  # This one was made before the loop.
        run(a, [6.0, 7.0], [1, 1], 17)


def counted(table, n):
    return dn.loop(lambda c, _: ((c[0] + 1, c[1] + table[c[0]]), None), (n, 0.0), length=2)[0][1]


def searched(table, n, max_steps=None):
    """It ends on finding the second item after `n`, so from outside the table it never would."""
    step = lambda c: (c[0] + 1, c[1] + table[c[0]])  # noqa: E731
    return dn.while_loop(lambda c: table[c[0]] != n + 2, step, (n, 0.0), max_steps=max_steps)[1]


def scanned(table, n):
    def step(state, _):
        return (state[0] + 1, state[1] + table[state[0]]), None

    return dn.scan(step, (n, 0.0), dn.zeros((1, 2, 1)))[0][1].sum()


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize(
    "pair", [counted, searched, functools.partial(searched, max_steps=2), scanned]
)
def test_checks_in_a_nested_loop_pass_over_members_that_arent_running(pair, backend):
    def total(table, n, end):
        body = lambda c: (c[0] + 1, c[1] + pair(table, c[0]))  # noqa: E731
        return dn.while_loop(lambda c: c[0] < end, body, (n, 0.0))[1]

    run, table = dn.jit(dn.vmap(total, (None, 0, 0)), backend=backend), np.arange(6.0)
    starts = np.array([0, 3, 17], "int32")
    expected = [sum(table[n] + table[n + 1] for n in range(start, 4)) for start in starts]
    assert run(table, starts, np.array([4, 4, 4])).tolist() == expected
    with pytest.raises(ValueError, match="17"):
        run(table, starts, np.array([4, 4, 18]))


def test_a_member_that_has_stopped_makes_no_new_draws_to_fail_a_check():
    def last_item(table, start, passes):
        def body(carry):
            draw = (dn.random.uniform(()) * 2).astype("int32")
            return carry[0] + 1, dn.loop(lambda n, _: (table[n], None), start + draw, length=1)[0]

        return dn.while_loop(lambda c: c[0] < passes, body, (0, start))[1]

    def outcome(seed, passes):
        run = dn.jit(dn.vmap(last_item, (None, 0, 0)), backend="numpy", seed=seed)
        try:  # The first member reads outside the table whenever it draws 1.
            return run(np.array([5, 7]), np.array([1, 0]), np.array([1, passes]))[0]
        except ValueError:
            return None

    alone = [outcome(seed, 1) for seed in range(4)]
    assert 7 in alone and [outcome(seed, 20) for seed in range(4)] == alone


def test_the_condition_of_a_member_that_never_starts_fails_no_check():
    def skipped(table, n, offset):
        return dn.while_loop(lambda n: table[n + offset] > 0, lambda n: n + 1, n, max_steps=3)

    # The second member's n, with the offset of the first, is outside the table.
    found = dn.vmap(skipped, (None, 0, 0))(np.array([0, 0, 1, 0]), [0, 9], [2, -9])
    assert found.tolist() == [1, 9]


def test_a_while_loop_repeats_no_work_that_ignores_the_carry():
    def solved(a, x):
        return dn.while_loop(lambda x: x.sum() > 1, lambda x: dn.linalg.inv(a) @ x, x, max_steps=9)

    def total(a, xs):
        return dn.vmap(solved, (None, 0))(a, xs).sum()

    a, xs = (leaves.placeholder(Type("float64", shape)) for shape in [(2, 2), (3, 2)])
    with scope.entered(scope.Scope("float64")):
        graph = as_native_loops(Graph((a.node, xs.node), (dn.grad(total)(a, xs).node,)))
    solves = [x for x in nested_nodes(graph.nodes) if x.op.name == "solve"]
    assert solves and all(x in graph.nodes and x.shape == (2, 2) for x in solves)
