"""A physics-informed network for Burgers' equation (Raissi et al., 2019), trained in one call.

It solves u_t + u u_x = (0.01 / pi) u_xx from u(0, x) = -sin(pi x), with u = 0 at x = -1 and 1.
"""

import argparse

import numpy as np

import dunnock as dn
from dunnock import nn

VISCOSITY = 0.01 / np.pi
INSIDE, EDGE, EDGE_WEIGHT = 500, 64, 10.0


def exact(t, x):
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    angles = np.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t[..., None]) * nodes)
    terms = weights * np.exp(-np.cos(angles) / (2 * np.pi * VISCOSITY))
    return -(np.sin(angles) * terms).sum(-1) / terms.sum(-1)


def train(model, steps):
    def u(weights, t, x):
        return model.apply(weights, dn.stack([t, x])[None])[0, 0]

    u_t, u_x = dn.grad(u, 1), dn.grad(u, 2)
    u_xx = dn.grad(u_x, 2)

    def residual(*at):
        return u_t(*at) + u(*at) * u_x(*at) - VISCOSITY * u_xx(*at)

    def loss(weights):
        def at_points(f, t, x):
            return dn.vmap(f, (None, 0, 0))(weights, t, x)

        t, x = dn.random.uniform(INSIDE), dn.random.uniform(INSIDE, low=-1)
        edge_t, edge_x = dn.random.uniform(EDGE), dn.random.uniform(EDGE, low=-1)
        start = at_points(u, 0 * edge_t, edge_x) + dn.sin(np.pi * edge_x)
        walls = at_points(u, edge_t, dn.sign(edge_x))
        return (at_points(residual, t, x) ** 2).mean() + EDGE_WEIGHT * (start**2 + walls**2).mean()

    optimizer = dn.optim.adam(dn.optim.cosine_decay(5e-3, steps), betas=(0.95, 0.99))

    def step(carry, _):
        weights, state = carry
        return optimizer.update(weights, dn.grad(loss)(weights), state), None

    def run(weights):
        return dn.loop(step, (weights, optimizer.init(weights)), length=steps)[0][0]

    return run


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--steps", type=int, default=20_000)
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()

    hidden = (layer for _ in range(4) for layer in (nn.Dense(24), dn.tanh))
    model = dn.Model(nn.Sequential(*hidden, nn.Dense(1)), dn.Input(2), seed=arguments.seed)
    run = dn.jit(train(model, arguments.steps), seed=arguments.seed)
    model.set_weights(run(model.get_weights()))

    t, x = np.meshgrid(np.linspace(0, 0.99, 100), np.linspace(-1, 1, 256))
    found, truth = model.predict(np.stack([t.ravel(), x.ravel()], 1))[:, 0], exact(t, x).ravel()
    error = np.linalg.norm(found - truth) / np.linalg.norm(truth)
    print(f"Relative error on a 100 x 256 grid: {error:.3%}")


if __name__ == "__main__":
    main()
