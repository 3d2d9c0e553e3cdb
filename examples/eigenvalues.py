"""The largest eigenvalues of the speech model's Hessian, through the CTC loss and both GRUs.

It reads the model that speech.py saved.
"""

from pathlib import Path

import data
import numpy as np
import speech
from scipy.sparse.linalg import eigsh

import dunnock as dn


def main():
    options = data.parser(__doc__, epochs=None)
    options.add_argument("--model", type=Path, help="default: speech.safetensors in --output")
    options.add_argument("--count", type=int, default=5, help="how many eigenvalues")
    options.set_defaults(limit=128)
    arguments = data.parse(options)
    path = arguments.model or arguments.output / "speech.safetensors"
    if not path.exists():
        options.error(f"there is no model {path}; run speech.py first, or give --model")

    model, rng = dn.load(path), np.random.default_rng(arguments.seed)
    strings = speech.strings(speech.recordings(arguments.data)[0], rng)
    x, y = (each[: arguments.limit] for each in strings)
    objective = dn.Objective(model, dn.losses.ctc)
    print(f"{model} on {len(x)} training strings: the loss is {objective.value(x, y):.4f}")

    operators = {
        "Hessian": objective.hessian_operator,
        "Gauss-Newton": objective.gauss_newton_operator,
    }
    for name, operator in operators.items():
        matrix = operator(x, y)
        start = rng.standard_normal(matrix.shape[0])
        values, vectors = eigsh(matrix, arguments.count, which="LA", v0=start, tol=1e-3)
        residuals = np.linalg.norm(matrix @ vectors - values * vectors, axis=0) / abs(values)
        listed = ", ".join(f"{value:.4g}" for value in values[::-1])
        print(f"{name}: {listed} (relative residuals up to {residuals.max():.1e})")


if __name__ == "__main__":
    main()
