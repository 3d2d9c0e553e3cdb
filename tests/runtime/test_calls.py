"""Every way of calling takes the native entry once it is warm, and is right without it too."""

import collections
import faulthandler
import signal
import sys
import threading

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, run_python, sequences

import dunnock as dn
from dunnock import nn
from dunnock.graph import tree
from dunnock.runtime.executable import Executable
from dunnock.runtime.native import cpython
from dunnock.system.locks import Access

Pair = collections.namedtuple("Pair", "low high")


def rows(rng, count, width=4, dtype="float32"):
    return rng.standard_normal((count, width)).astype(dtype)


def ragged(rng, count):
    return dn.Ragged(sequences(rng, rng.permutation(count) + 1, 4))


def model(backend, net=None, inputs=None):
    return dn.Model(net or mlp(5, 3), inputs or dn.Input(4), seed=0, backend=backend)


def recurrent(backend):
    return model(backend, nn.GRU(3), dn.Input(4, sequence=True))


def trainer(model, loss=dn.losses.cross_entropy):
    return dn.Trainer(model, loss, dn.optim.sgd(0.1))


def two_of_each(backend):
    net, inputs = mlp(3), {"a": dn.Input(4), "b": dn.Input(4)}
    return model(backend, lambda a, b: {"x": net(a - b), "y": (a.sum(-1), b)}, inputs).predict


def labelled(rng, count):
    return rows(rng, count), rng.integers(0, 3, count)


def labelled_steps(rng, count):
    x = ragged(rng, count)
    return x, dn.Ragged([rng.integers(0, 3, len(each)) for each in x])


def exploring(backend):
    policy = model(backend)
    return lambda x, std: policy.predict_one(x, noise={"0": std})


def jitted(backend):
    return dn.jit(
        lambda p, s, how: Pair(p["x"].min() * s, [getattr(p["x"], how)()]), backend=backend
    )


WAYS = {
    "predict": (lambda b: model(b).predict, lambda r, n: [rows(r, n)]),
    "a cast": (lambda b: model(b).predict, lambda r, n: [rows(r, n, 8, float)[:, ::2]]),
    "ids": (
        lambda b: model(b, nn.Embedding(9, 2), dn.Input((), dtype="int32")).predict,
        lambda r, n: [r.integers(0, 9, n)],
    ),
    "dicts": (two_of_each, lambda r, n: [{"b": rows(r, n), "a": rows(r, n)}]),
    "one": (lambda b: model(b).predict_one, lambda r, n: [rows(r, 1)[0]]),
    "noise": (
        exploring,
        lambda r, n: [rows(r, 1)[0], n / 10],
    ),
    "ragged": (lambda b: recurrent(b).predict, lambda r, n: [ragged(r, n)]),
    "a list": (lambda b: recurrent(b).predict, lambda r, n: [list(ragged(r, n))]),
    "stream": (lambda b: recurrent(b).stream(), lambda r, n: [rows(r, 1)[0]]),
    "blocks": (lambda b: recurrent(b).stream().process, lambda r, n: [rows(r, n)]),
    "strided blocks": (
        lambda b: model(b, nn.Conv1d(2, 3, stride=7), dn.Input(4, sequence=True)).stream().process,
        lambda r, n: [rows(r, n, dtype="int16")],
    ),
    "step": (lambda b: trainer(model(b)).step, labelled),
    "a ragged step": (lambda b: trainer(recurrent(b)).step, labelled_steps),
    "evaluate": (lambda b: trainer(model(b)).evaluate, labelled),
    "objective": (lambda b: dn.Objective(model(b), dn.losses.cross_entropy).gradient, labelled),
    "jit": (jitted, lambda r, n: [{"x": rows(r, n)}, n / 2, "max" if n % 2 else "sum"]),
}


def arrays(result):
    parts = tree.map(lambda x: [x.values, x.lengths] if type(x) is dn.Ragged else x, result)
    # A loss is a Python float, but was computed in float32.
    found = [np.float32(x) if type(x) is float else x for x in tree.leaves(parts)]
    return tree.structure(parts), found


@pytest.fixture
def slow_calls(monkeypatch):
    """A list that grows with each native call that Python makes."""
    made, call = [], Executable.__call__

    def counted(self, *arguments):
        made.extend([1] * hasattr(self, "code"))
        return call(self, *arguments)

    monkeypatch.setattr(Executable, "__call__", counted)
    return made


@pytest.mark.parametrize("fast", [True, False], ids=["entry", "ctypes"])
@pytest.mark.parametrize("way", WAYS)
def test_alternating_batches(way, fast, slow_calls, monkeypatch, rng):
    if not fast:
        monkeypatch.setattr(cpython, "_structs_are_as_assumed", lambda: False)
        monkeypatch.setattr(cpython, "api", cpython.api.__wrapped__)
    make, arguments = WAYS[way]
    ours, oracle = make("native"), make("numpy")
    for number, count in enumerate([5, 2] * 5):
        if number == 4:
            slow_calls.clear()
        given = arguments(rng, count)
        (nesting, found), (expected_nesting, expected) = (
            arrays(ours(*given)),
            arrays(oracle(*given)),
        )
        assert nesting == expected_nesting
        assert_close(found, expected)
    assert len(slow_calls) == (0 if fast else 6)


def test_one_array_under_two_names_teaches_no_wrong_order(rng):
    predict, a, b = two_of_each("native"), rows(rng, 2), rows(rng, 2)
    for _ in range(3):
        predict({"b": a, "a": a})
    assert_identical(predict({"b": b, "a": a})["y"][1], b)
    assert_identical(predict({"a": a, "b": b})["y"][1], b)


def test_a_warm_call_still_refuses_what_a_cold_one_does(rng):
    step, (x, y) = trainer(model("native")).step, labelled(rng, 4)
    steps, (xs, ys) = trainer(recurrent("native")).step, labelled_steps(rng, 4)
    lookup = model("native", nn.Embedding(9, 2), dn.Input((), dtype="int32")).predict
    for _ in range(3):
        step(x, y), steps(xs, ys), lookup(y)
    with pytest.raises(ValueError, match="numbers of samples differ"):
        step(x, y[:3])
    with pytest.raises(ValueError, match="one for each step it is paired with"):
        steps(xs, ys[::-1])
    with pytest.raises(ValueError, match=r"fits int32, in sample 1"):
        lookup(np.array([0, 2**32]))


def test_a_call_keeps_no_reference(rng):
    predict, x = two_of_each("native"), {"a": rows(rng, 2), "b": rows(rng, 2, dtype=float)}
    watched = x, *x.values(), np.dtype("float32")
    for _ in range(3):
        predict(x)
    before = [*map(sys.getrefcount, watched)]
    for _ in range(100):
        predict(x)
    assert [*map(sys.getrefcount, watched)] == before


def test_over_a_thousand_arrays():
    weights = {n: np.full(2, n, "float32") for n in range(520)}
    gradient = dn.grad(lambda w: sum((x * x).sum() for x in w.values()))
    for _ in range(3):
        assert_identical(gradient(weights), {n: 2 * x for n, x in weights.items()})


def test_reshaping_the_values_of_sequences_leaves_them_alone(rng):
    batch, predict = ragged(rng, 3), recurrent("native").predict
    expected = [predict(batch) for _ in range(3)][-1]
    batch.values.shape = (12, 2)
    batch.lengths.shape = (1, 3)
    assert_identical(predict(batch).values, expected.values)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_tables_of_many_sequences(threads, always_shard, rng):
    dn.set_threads(threads)
    net = nn.Sequential(nn.Conv1d(2, 3, stride=2), nn.GRU(2))
    x = dn.Ragged(sequences(rng, rng.integers(0, 12, 300), 4))
    ours, oracle = (model(b, net, dn.Input(4, sequence=True)) for b in ("native", "numpy"))
    assert_close(arrays(ours.predict(x))[1], arrays(oracle.predict(x))[1])


@pytest.mark.parametrize("samples", [2, 600, 40_000], ids=["brief", "long", "in parts"])
def test_readers_never_see_half_an_update(samples):
    """The two layers' weights are always equal, so the output is zero."""
    first, second = nn.Dense(64, init=0.0, name="a"), nn.Dense(64, init=0.0, name="b")
    shared = dn.Model(
        lambda x: {"gap": first(x) - second(x), "sum": first(x) + second(x)}, dn.Input(64)
    )
    learner = dn.Trainer(shared, lambda y, _: y["sum"].mean(-1), dn.optim.sgd(1))
    x, gaps, done = np.ones((samples, 64), np.float32), [], threading.Event()

    def read():
        while not done.is_set():
            y = shared.predict(x)
            gaps.append(abs(y["gap"]).max() + np.ptp(y["sum"]))

    readers = [threading.Thread(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    try:
        while len(gaps) < 40 and all(reader.is_alive() for reader in readers):
            learner.step(x[:600])
            shared.set_flat(shared.get_flat() / 2)
    finally:
        done.set()
    assert len(gaps) >= 40 and not any(gaps)


def test_a_reader_doesnt_keep_another_out(rng, executables):
    shared, x, results = model("native"), rows(rng, 2), []
    shared.predict(x)
    [executable] = executables

    def another_thread_predicts():
        thread = threading.Thread(target=lambda: results.append(shared.predict(x)), daemon=True)
        thread.start()
        thread.join(30)
        return len(results)

    assert executable.access.run(another_thread_predicts) == 1


@pytest.mark.skipif(not hasattr(faulthandler, "register"), reason="needs POSIX signals")
def test_a_handler_below_python_stays():
    script = f"""
import faulthandler, signal, dunnock as dn
signal.signal({signal.SIGINT}, lambda *_: print("Python's too"))
faulthandler.register({signal.SIGINT}, chain=True)
dn.Model(dn.nn.Dense(3), dn.Input(1)).predict([[1]])
signal.raise_signal({signal.SIGINT})
"""
    result = run_python("-c", script)
    assert result.stdout == "Python's too\n" and "most recent call first" in result.stderr


def test_a_warm_step_waits_for_a_reader(rng):
    shared, (x, y) = model("native"), labelled(rng, 2)
    learner = trainer(shared)
    for _ in range(3):
        learner.step(x, y)
    step = threading.Thread(target=learner.step, args=(x, y), daemon=True)

    def updates_while_reading():
        step.start()
        step.join(0.2)
        return learner.updates

    assert Access([], [shared.internals.weights.lock]).run(updates_while_reading) == 3
    step.join()
    assert learner.updates == 4
