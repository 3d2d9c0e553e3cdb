"""`x.at`, diagonals and `put_steps`, beside NumPy's assignments."""

import numpy as np
import pytest
from support import assert_close, assert_derivatives, assert_identical, sequences

import dunnock as dn

KEYS = [
    np.s_[1],
    np.s_[-1, 2, -4],
    np.s_[..., 1:3],
    np.s_[::-2, None, 1:, 0],
    np.s_[2:2],
    np.s_[...],
    np.s_[[2, 0, 2, -1]],
    np.s_[1:, [[1, 1], [4, 0]]],
    np.s_[:, [0, 3, 3], [1, -1, 3]],
    np.s_[[0, 0], 2, ::3],
    np.s_[:, np.array(-2)],
]


def changed(x, key, values):
    copies = [x.copy() for _ in range(3)]
    copies[0][key] = values
    for ufunc, copy in zip((np.add, np.maximum), copies[1:], strict=True):
        places = np.arange(x.size).reshape(x.shape)[key]
        ufunc.at(copy.reshape(-1), places, values)
    return copies


def all_three(x, key, values):
    return [x.at[key].set(values), x.at[key].add(values), x.at[key].max(values)]


@pytest.mark.parametrize("backend", ["numpy", pytest.param("guarded", marks=pytest.mark.slow)])
@pytest.mark.parametrize("key", KEYS, ids=str)
def test_at(key, backend, rng):
    x = rng.standard_normal((3, 5, 4))
    values = rng.standard_normal(x[key].shape)
    ours = dn.jit(lambda x, v: all_three(x, key, v) + all_three(x, key, 0.5), backend=backend)
    assert_close(ours(x, values), changed(x, key, values) + changed(x, key, 0.5))
    if backend == "numpy" and values.size:
        assert_derivatives(lambda x, v: all_three(x, key, v), x, values)


def test_at_with_ids_that_are_data_and_under_vmap(rng):
    x, values = rng.standard_normal((2, 3, 4, 2))
    ids = rng.integers(-4, 4, (3, 4))
    expected = [changed(*each) for each in zip(x, ids, values, strict=True)]
    assert_close(dn.vmap(all_three)(x, ids, values), [*np.stack(expected, 1)])
    with pytest.raises(ValueError, match="index 4"):
        dn.vmap(all_three)(x, np.full_like(ids, 4), values)


def test_at_in_a_loop():
    def step(table, n):
        return table.at[n].set(table[n - 1] + table[n - 2]), None

    table, _ = dn.loop(step, np.ones(8, "int64"), np.arange(2, 8))
    assert table.tolist() == [1, 1, 2, 3, 5, 8, 13, 21]


def test_at_keeps_the_type():
    def flags(x):
        return x.at[[0, 2]].set(True), x.astype("uint8").at[1:].add(2)

    assert_identical(dn.jit(flags)(np.zeros(3, bool)), [np.bool_([1, 0, 1]), np.uint8([0, 2, 2])])
    with pytest.raises(dn.ShapeError, match="astype"):
        dn.arange(3).at[0].set(0.5)
    with pytest.raises(TypeError, match=r"x\.at\[index\]"):
        dn.zeros(3)[0] = 1


@pytest.mark.usefixtures("always_shard")
def test_at_on_the_rows_of_a_batch(rng):
    def results(change, arange, x, labels, table):
        return (
            *change(x, np.s_[:, 1], x[:, 0]),
            *change(x, (arange(x.shape[0]), labels), 0.5),
            *(y[labels] for y in change(table, labels, x)),
        )

    def net(x, labels):
        return results(all_three, dn.arange, x, labels, dn.eye(3))

    given = rng.standard_normal((9, 3)), rng.integers(0, 3, 9)
    inputs = {"x": dn.Input(3), "labels": dn.Input((), dtype="int32")}
    dn.set_threads(2)
    ours = dn.Model(net, inputs, dtype="float64").predict(dict(zip(inputs, given, strict=True)))
    assert_close(ours, results(changed, np.arange, *given, np.eye(3)))


def test_diagonals(rng):
    def diagonals(library, x):
        return [
            *(library.diag(y, k) for y in (x[0], x[0, 0]) for k in (-1, 0, 2)),
            *(library.diagonal(x, k, *axes) for k in (-1, 0, 7) for axes in ((0, 1), (-1, 0))),
            library.trace(x),
            library.trace(x, 1, -2, -1),
        ]

    x = rng.standard_normal((2, 3, 4))
    assert_close(dn.jit(lambda x: diagonals(dn, x))(x), diagonals(np, x))
    assert_derivatives(lambda x: diagonals(dn, x), x)


COMBINES = {"add": np.sum, "mean": np.mean, "max": np.max}


def graphs(rng):
    nodes, messages = sequences(rng, (4, 0, 3), 1), sequences(rng, (6, 0, 2), 2)
    targets = [np.array(each, int) for each in ([3, 0, 3, 3, 1, 0], [], [2, 2])]
    return [*map(dn.Ragged, (messages, targets, nodes))]


@pytest.mark.parametrize("combine", COMBINES)
def test_put_steps(combine, rng):
    def put(messages, targets, nodes):
        return dn.put_steps(messages, targets, nodes, combine=combine)

    def expected(messages, targets, nodes):
        arrived = (messages[targets == node] for node in range(len(nodes)))
        rows = [COMBINES[combine](x, 0) if len(x) else [0.0, 0.0] for x in arrived]
        return np.reshape(rows, (-1, 2))

    given = graphs(rng)
    for backend in ("numpy", "guarded"):
        assert_close([*dn.jit(put, backend=backend)(*given)], [*map(expected, *given)])


@pytest.mark.parametrize("combine", COMBINES)
def test_put_steps_derivatives_and_vmap(combine, rng):
    def put(x, shift=0):
        return dn.put_steps(x, (dn.times(x) + shift) // 3, x, combine=combine)

    def mapped(x):
        both = dn.vmap(put, (None, 0), 1)(x, dn.arange(2))
        return both, dn.stack([put(x, 0), put(x, 1)], 1)

    x = graphs(rng)[0]
    assert_derivatives(put, x)
    assert_close(*dn.jit(mapped, backend="numpy")(x))


@pytest.mark.parametrize("time", [-1, 3, 2**32, 0.5])
def test_put_steps_refuses_a_time_outside_its_own_sequence(time, rng):
    messages, targets, nodes = graphs(rng)
    targets = dn.Ragged.from_values(np.append(targets.values[:-1], time), targets.lengths)
    gradient = dn.grad(lambda *given: dn.put_steps(*given).sum())
    for function in (dn.jit(dn.put_steps), gradient):
        with pytest.raises(ValueError, match=rf"time {time} .* in sample 2 at step 1"):
            function(messages, targets, nodes)
