"""`jit`, `grad`, `jvp` and random draws, as a user calls them."""

import numpy as np
import pytest
from support import assert_close, assert_identical

import dunnock as dn
from dunnock.graph.node import Graph
from dunnock.graph.printing import format_graph
from dunnock.graph.types import Type
from dunnock.graph.verify import verify
from dunnock.ops.leaves import placeholder


def test_nested_arguments_and_results(rng):
    weights = {"w": rng.standard_normal((3, 2)), "b": [np.ones(2), np.zeros(2)]}
    x = rng.standard_normal((4, 3))

    def loss(weights, x, *, power):
        return ((x @ weights["w"] + weights["b"][0]) ** 2).sum() * power

    gradient = dn.grad(loss)(weights, x, power=3)
    residual = 6 * (x @ weights["w"] + 1)
    assert_close(gradient, {"w": x.T @ residual, "b": [residual.sum(0), np.zeros(2)]})


def test_derivatives_nest():
    assert dn.grad(dn.grad(dn.grad(dn.sin)))(0.3) == pytest.approx(-np.cos(0.3))
    assert dn.grad(lambda x: x * dn.grad(lambda y: x * y)(x))(3) == 6  # Not confused: d/dx x * x.
    assert dn.grad(lambda a, b: a * b * b, (0, 1))(2.0, 3.0) == (9, 12)
    assert dn.jvp(lambda x: x * dn.stop_gradient(x), (3.0,), (2.0,)) == (9, 6)


def test_types_follow_the_arrays():
    scale = dn.jit(lambda x, s: x * s + np.ones(2))
    assert scale(np.ones(2, np.float32), 0.1).dtype == np.float32
    assert scale(np.ones(2), 0.1).tolist() == [1.1, 1.1]
    assert scale([1, 2], 2).tolist() == [3, 5]


def test_a_function_is_traced_once_for_each_shape():
    traces = []
    double = dn.jit(lambda x, mode: traces.append(x.shape) or (2 * x if mode == "double" else x))
    assert double(np.ones(3), "double").tolist() == double(np.ones(3), "double").tolist() == [2] * 3
    assert double(np.ones(3), "same").tolist() == [1] * 3
    double(np.ones(4), "double")
    assert traces == [(3,), (3,), (4,)]


def test_results_are_fresh_arrays():
    x = np.ones(3)
    first, second, constant = dn.jit(lambda x: (x, x, np.ones(3)))(x)
    first[:] = constant[:] = 5
    assert x.tolist() == second.tolist() == [1] * 3


def test_numpy_functions_trace(rng):
    def function(x):
        return np.sum(np.exp(x) * np.arange(3), axis=1) + np.concatenate([x, x], axis=1).mean()

    x = rng.standard_normal((2, 3))
    assert_close(dn.jit(function)(x), function(x))
    assert_close(np.asarray(dn.softmax(np.zeros(4))), np.full(4, 0.25, np.float32))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, TypeError, "dn.where"),
        (lambda x: float(x.sum()), TypeError, "no value while it is traced"),
        (lambda x: x + np.ones(4), ValueError, r"\(2, 3\) and \(4,\)"),
        (lambda x: x @ x, ValueError, "can't be multiplied"),
        (lambda x: x.reshape(4, -1), ValueError, "can't be reshaped"),
        (lambda x: x.sum(2), ValueError, "no axis 2"),
        (lambda x: x[np.array([0, 2])], ValueError, "index 2 is not a whole number from -2 to 1"),
        (lambda x: x[None][0, :, [1]], ValueError, "must be adjacent"),
        (dn.grad(lambda x: x), ValueError, "sum or mean"),
    ],
)
def test_mistakes_are_named(function, error, message):
    with pytest.raises(error, match=message):
        dn.jit(function)(np.ones((2, 3)))


def test_the_verifier_refuses_a_leaked_tensor():
    leaked = []
    dn.jit(lambda x: leaked.append(x) or x)(1.0)
    with pytest.raises(ValueError, match="outside the function"):
        dn.jit(lambda y: y + leaked[0])(1.0)


def test_the_verifier_refuses_an_update_of_another_type():
    x = placeholder(Type("float32", (3,)))
    with pytest.raises(ValueError, match="can't be updated"):
        verify(Graph((x.node,), (), ((x.node, x.sum().node),)))


def test_a_graph_prints():
    x = placeholder(Type("float32", (2, 3)))
    assert format_graph(Graph((x.node,), (dn.exp(x).sum(1, keepdims=True).node,))).splitlines() == [
        "graph(%0: float32[2, 3]):",
        "  %1: float32[2, 3] = elementwise(%0, function='exp')",
        "  %2: float32[2, 1] = sum(%1, axes=(1,))",
        "  return %2",
    ]


def draws():
    shape = (400, 250)
    uniform, logits = dn.random.uniform(shape), dn.broadcast_to(np.log([0.2, 0.8]), (50_000, 2))
    return uniform, dn.random.normal(shape), dn.random.uniform(shape), dn.random.categorical(logits)


def test_random_draws_have_their_distributions():
    uniform, normal, other, classes = dn.jit(draws, seed=1)()
    counts = np.histogram(uniform, 20, (0, 1))[0]
    assert ((counts - 5000) ** 2 / 5000).sum() < 50  # Chi-squared with 19 degrees of freedom.
    moments = [normal.mean(), normal.var(), (normal**4).mean() / 3, classes.mean()]
    np.testing.assert_allclose(moments, [0, 1, 1, 0.8], atol=0.03)
    for a, b in [(uniform, other), (uniform[1:], uniform[:-1]), (uniform[:, 1:], uniform[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.015


def test_random_draws_follow_the_seed_and_change_with_each_call():
    function = dn.jit(draws, seed=1)
    first, second = function(), function()
    assert_identical(dn.jit(draws, seed=1)(), first)
    assert_close(dn.jit(draws, seed=1, backend="numpy")(), first)
    assert (first[0] != second[0]).mean() > 0.99
