"""Times `fit` beside scikit-learn's at equal settings on the housing table, as a Markdown table."""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import pandas as pd
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

import dunnock as dn
import dunnock.sklearn
from benchmarks.timing import print_header, print_row

TABLE = Path(__file__).parents[2] / "shared/data/tables/california-housing.csv"
# The estimator, its settings beyond the defaults, and the type that both sides compute in.
CASES = {
    "regressor": ("MLPRegressor", {}, "float64"),
    "regressor-float32": ("MLPRegressor", {}, "float32"),
    "regressor-64-64": ("MLPRegressor", {"hidden_layer_sizes": (64, 64)}, "float64"),
    "classifier": ("MLPClassifier", {}, "float64"),
}


def housing(path, estimator, dtype):
    """The standardised numeric columns, and the price or the nearness to the ocean, split 4:1."""
    table = pd.read_csv(path).dropna()
    price, ocean = table.pop("median_house_value"), table.pop("ocean_proximity")
    y = scale(price).astype(dtype) if estimator == "MLPRegressor" else ocean.to_numpy(str)
    return train_test_split(scale(table).astype(dtype), y, test_size=0.2, random_state=0)


def row(name, path, epochs, rounds):
    estimator, settings, dtype = CASES[name]
    x, x_test, y, y_test = housing(path, estimator, dtype)
    # Neither side may stop early, so both make the same number of updates.
    settings = settings | {"max_iter": epochs, "n_iter_no_change": epochs, "random_state": 0}
    times, scores = {dunnock.sklearn: [], neural_network: []}, {}
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["DUNNOCK_CACHE"] = empty_cache
        for _ in range(rounds):
            for side in times:
                start = time.perf_counter()
                fitted = getattr(side, estimator)(**settings).fit(x, y)
                times[side].append(time.perf_counter() - start)
                scores[side] = fitted.score(x_test, y_test)
    ours, theirs = map(statistics.median, times.values())
    first, ratio = times[dunnock.sklearn][0], theirs / ours
    figures = [f"{ours:.2f} s", f"{theirs:.2f} s", f"{ratio:.1f}x", f"{first:.2f} s"]
    return [name, *figures, " / ".join(f"{score:.4f}" for score in scores.values())]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimators", description=__doc__)
    parser.add_argument("--table", default=TABLE)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--epochs", type=int, default=200, help="(default: max_iter's, 200)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    dn.set_threads(arguments.threads)

    print_header("Fit", "dunnock", "scikit-learn", "Ratio", "Ours, with compiling", "Test scores")
    with threadpool_limits(arguments.threads):
        for name in arguments.only:
            print_row(*row(name, arguments.table, arguments.epochs, arguments.rounds))


if __name__ == "__main__":
    main()
