"""Scientific programs, each written once for dunnock and for JAX.

A builder takes `xp`, which has NumPy's functions and the transforms under dunnock's names, and the
workload's batch and sizes. It gives a function and its arguments.
"""

import itertools
import math

import numpy as np

rng = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def layers(sizes, *members):
    pairs = itertools.pairwise(sizes)
    return [
        (normal(*members, a, b, scale=a**-0.5), normal(*members, b, scale=0.1)) for a, b in pairs
    ]


def mlp(xp, weights, x):
    for weight, bias in weights[:-1]:
        x = xp.tanh(x @ weight + bias)
    return x @ weights[-1][0] + weights[-1][1]


def squared_error(xp):
    return lambda weights, x, y: ((mlp(xp, weights, x) - y) ** 2).mean()


def descended(xp, weights, gradient, rate):
    return xp.tree_map(lambda w, g: w - rate * g, weights, gradient)


def pinn(xp, points, sizes):
    """The gradient of the squared residual of Burgers' equation."""

    def u(weights, t, x):
        return mlp(xp, weights, xp.stack([t, x]))[0]

    u_t, u_x = xp.grad(u, 1), xp.grad(u, 2)
    u_xx = xp.grad(u_x, 2)

    def residual(*at):
        return u_t(*at) + u(*at) * u_x(*at) - 0.01 / math.pi * u_xx(*at)

    def loss(weights, t, x):
        return (xp.vmap(residual, (None, 0, 0))(weights, t, x) ** 2).mean()

    return xp.grad(loss), (layers(sizes), normal(points), normal(points))


def ode(xp, states, sizes, steps=40, h=0.025):
    """The gradient through the steps of a Runge-Kutta solver."""

    def loss(weights, start, target):
        def step(y, _):
            k1 = mlp(xp, weights, y)
            k2 = mlp(xp, weights, y + h / 2 * k1)
            k3 = mlp(xp, weights, y + h / 2 * k2)
            k4 = mlp(xp, weights, y + h * k3)
            return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

        return ((xp.loop(step, start, None, length=steps)[0] - target) ** 2).mean()

    return xp.grad(loss), (layers(sizes), normal(states, sizes[0]), normal(states, sizes[0]))


def population(xp, members, sizes, samples=32):
    """A step of each of many networks, at its own rate and on its own samples."""

    def step(weights, rate, x, y):
        return descended(xp, weights, xp.grad(squared_error(xp))(weights, x, y), rate)

    rates = np.geomspace(1e-3, 0.3, members, dtype=np.float32)
    data = normal(members, samples, sizes[0]), normal(members, samples, sizes[-1])
    return xp.vmap(step), (layers(sizes, members), rates, *data)


def maml(xp, tasks, sizes, shots=10):
    """The second-order gradient of the loss after one step on each task."""
    error = squared_error(xp)

    def adapted_error(weights, x, y, test_x, test_y):
        return error(descended(xp, weights, xp.grad(error)(weights, x, y), 0.01), test_x, test_y)

    def loss(weights, *data):
        return xp.vmap(adapted_error, (None, 0, 0, 0, 0))(weights, *data).mean()

    data = [normal(tasks, shots, size) for size in (sizes[0], sizes[-1]) * 2]
    return xp.grad(loss), (layers(sizes), *data)


def process(xp, points, sizes):
    """The gradient of a Gaussian process's log likelihood."""

    def loss(logs, x, y):
        scaled = x * xp.exp(-logs["lengths"])
        distances = ((scaled[:, None] - scaled) ** 2).sum(-1)
        kernel = xp.exp(logs["variance"] - 0.5 * distances) + xp.exp(logs["noise"]) * xp.eye(points)
        factor = xp.linalg.cholesky(kernel)
        whitened = xp.solve_triangular(factor, y, lower=True)
        return 0.5 * whitened @ whitened + xp.log(xp.diagonal(factor)).sum()

    logs = {"lengths": normal(*sizes, scale=0.1), "variance": np.zeros((), "f")}
    return xp.grad(loss), (
        logs | {"noise": np.full((), -2, "f")},
        normal(points, *sizes),
        normal(points),
    )


def kalman(xp, series, sizes):
    """The gradient of a Kalman filter's log likelihood."""
    hidden, observed, steps = sizes

    def likelihood(model, ys):
        a, c = model["transition"], model["observation"]
        q, r = (xp.diag(xp.exp(model[name])) for name in ("drift", "noise"))

        def step(belief, y):
            mean, covariance = a @ belief[0], a @ belief[1] @ a.T + q
            error, spread = y - c @ mean, c @ covariance @ c.T + r
            gain = xp.linalg.solve(spread, c @ covariance).T
            surprise = error @ xp.linalg.solve(spread, error) + xp.linalg.slogdet(spread)[1]
            return (mean + gain @ error, covariance - gain @ spread @ gain.T), 0.5 * surprise

        return xp.loop(step, (xp.zeros(hidden), xp.eye(hidden)), ys)[1].sum()

    def loss(model, ys):
        return xp.vmap(likelihood, (None, 0))(model, ys).mean()

    model = {
        "transition": normal(hidden, hidden, scale=0.5 * hidden**-0.5),
        "drift": normal(hidden),
    }
    model |= {"observation": normal(observed, hidden), "noise": normal(observed)}
    return xp.grad(loss), (model, normal(series, steps, observed))


def adaptive(xp, trajectories, sizes, end=2.0, tolerance=1e-3):
    """Heun's method with step control, in which each trajectory takes its own steps."""

    def solve(weights, start):
        def attempt(state):
            t, h, y = state
            h = xp.minimum(h, end - t)
            k1 = mlp(xp, weights, y)
            k2 = mlp(xp, weights, y + h * k1)
            error = xp.abs(0.5 * h * (k2 - k1)).max() / tolerance
            good = error <= 1
            following = h * xp.clip(0.9 / xp.sqrt(error + 1e-9), 0.2, 5.0)
            return xp.where(good, t + h, t), following, xp.where(good, y + 0.5 * h * (k1 + k2), y)

        return xp.while_loop(lambda state: state[0] < end, attempt, (0.0, 0.01, start))[2]

    return xp.vmap(solve, (None, 0)), (layers(sizes), normal(trajectories, sizes[0]))


def private(xp, samples, sizes):
    """The mean of the samples' gradients, each clipped to a norm of 1."""

    def clipped(weights, x, label):
        def loss(weights):
            logits = mlp(xp, weights, x)
            return xp.logsumexp(logits) - logits[label]

        gradient = xp.grad(loss)(weights)
        norm = xp.sqrt(sum((each**2).sum() for layer in gradient for each in layer))
        return xp.tree_map(lambda each: each / xp.maximum(norm, 1.0), gradient)

    def mean(weights, x, labels):
        return xp.tree_map(lambda g: g.mean(0), xp.vmap(clipped, (None, 0, 0))(weights, x, labels))

    labels = rng.integers(0, sizes[-1], samples, dtype=np.int32)
    return mean, (layers(sizes), normal(samples, sizes[0]), labels)


def in_order(results):
    """The arrays of a tree, in JAX's order, which sorts a dict by its keys."""
    if isinstance(results, dict):
        results = [results[key] for key in sorted(results)]
    is_tree = isinstance(results, list | tuple)
    return [x for each in results for x in in_order(each)] if is_tree else [results]


class Library:
    """A module, with some names added."""

    def __init__(self, module, **added):
        self._module = module
        vars(self).update(added)

    def __getattr__(self, name):
        return getattr(self._module, name)


def build(workload, xp):
    return globals()[workload.network](xp, workload.batch, workload.sizes)
