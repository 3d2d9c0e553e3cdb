"""Times `fit` beside scikit-learn's at equal settings on the housing table, as a Markdown table."""

import functools
import os
import tempfile
import warnings

import pandas as pd
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

import dunnock as dn
import dunnock.sklearn
from benchmarks import ROOT
from benchmarks.timing import print_header, print_row, take_turns, timed
from benchmarks.workloads import chosen

TABLE = ROOT.parent / "shared/data/tables/california-housing.csv"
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
    firsts, scores = {}, {}

    def fit(side):
        seconds, fitted = timed(getattr(side, estimator)(**settings).fit, x, y)
        scores[side] = f"{fitted.score(x_test, y_test):.4f}"
        firsts.setdefault(side, f"{seconds:.2f} s")
        return seconds

    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["DUNNOCK_CACHE"] = empty_cache
        timers = [functools.partial(fit, side) for side in (dunnock.sklearn, neural_network)]
        ours, theirs = take_turns(timers, rounds)
    figures = f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}x", firsts[dunnock.sklearn]
    return [name, *figures, " / ".join(scores.values())]


def main(*cases, table=TABLE, epochs=200, rounds=3, threads=1):
    warnings.simplefilter("ignore", ConvergenceWarning)
    dn.set_threads(threads)
    print_header("Fit", "dunnock", "scikit-learn", "Ratio", "Ours, with compiling", "Test scores")
    with threadpool_limits(threads):
        for name in chosen(cases, CASES):
            print_row(*row(name, table, epochs, rounds))
