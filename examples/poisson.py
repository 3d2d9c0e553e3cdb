"""A physics-informed network that solves Poisson's equation on the unit square.

It is told the Laplacian inside and the value on the edge, and never the solution inside.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import dunnock as dn
from dunnock import nn

EDGE_WEIGHT = 1000.0  # The Laplacian is about fifty times the size of the solution.


def solution(points):
    x, y = points.T
    return np.sin(np.pi * x) * np.sin(2 * np.pi * y) + x * y


def laplacian(points):
    x, y = points.T
    return -5 * np.pi**2 * np.sin(np.pi * x) * np.sin(2 * np.pi * y)


class Field(nn.Layer):
    """A function of the plane, and its Laplacian."""

    def __init__(self):
        super().__init__()
        hidden = nn.Dense(32), dn.tanh, nn.Dense(32), dn.tanh
        self.u = nn.Sequential(nn.Rescale(-0.5, 2.0), *hidden, nn.Dense(1))

    def forward(self, points):
        def curvature(axis):
            def slope(at):
                return dn.jvp(self.u, (at,), (axis,))[1]

            return dn.jvp(slope, (points,), (axis,))[1]

        return {"u": self.u(points)[:, 0], "laplacian": sum(map(curvature, np.eye(2)))[:, 0]}


def loss(output, given):
    on_edge = EDGE_WEIGHT * (output["u"] - given["value"]) ** 2
    return dn.where(given["on_edge"], on_edge, (output["laplacian"] - given["value"]) ** 2)


def conditions(rng, inside=800, edge=200):
    points, on_edge = rng.uniform(size=(inside + edge, 2)), np.arange(inside + edge) < edge
    points[on_edge, rng.integers(0, 2, edge)] = rng.integers(0, 2, edge)
    values = np.where(on_edge, solution(points), laplacian(points))
    return points, {"on_edge": on_edge, "value": values}


def plot(found, exact, path):
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = {"The network": found, "Its error": found - exact}
    for axes, (title, values) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        reach = np.abs(values).max()
        image = axes.imshow(
            values, "RdBu_r", vmin=-reach, vmax=reach, origin="lower", extent=[0, 1] * 2
        )
        axes.set(title=title, xlabel="x", ylabel="y")
        figure.colorbar(image)
    figure.savefig(path, dpi=120)


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--output", type=Path, default=Path("runs"), help="a folder to write in")
    options.add_argument("--steps", type=int, default=60)
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)

    model = dn.Model(Field(), dn.Input(2), seed=arguments.seed)
    data = conditions(np.random.default_rng(arguments.seed))
    dn.HessianFree(model, loss, damping=100).fit(lambda rng: [data] * arguments.steps)

    side = np.linspace(0, 1, 101)
    grid = np.stack(np.meshgrid(side, side), -1).reshape(-1, 2)
    found, exact = model.predict(grid)["u"], solution(grid)
    error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
    print(f"Relative error on a 101 x 101 grid: {error:.3%}")
    plot(found.reshape(101, 101), exact.reshape(101, 101), arguments.output / "poisson.png")


if __name__ == "__main__":
    main()
