"""The default model of a table beside gradient boosting, and its cost beside a plain network."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets, ensemble, metrics
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import dunnock as dn
from dunnock import tables

DATA = Path(__file__).parents[2] / "shared/data/tables"
# The file or scikit-learn's loader, the target, and whether that is classes.
TABLES = {
    "housing": ("california-housing.csv", "median_house_value", False),
    "white-wine": ("winequality-white.csv", "quality", False),
    "diamonds": ("diamonds.csv", "price", False),
    "phoneme": ("phoneme.csv", "oral", True),
    "red-wine": ("winequality-red.csv", "quality", False),
    "penguins": ("penguins.csv", "species", True),
    "diabetes": (datasets.load_diabetes, "target", False),
    "breast-cancer": (datasets.load_breast_cancer, "target", True),
    "wine": (datasets.load_wine, "target", True),
    "digits": (datasets.load_digits, "target", True),
}
SLOW = {"learning_rate": 0.03, "max_iter": 3000, "early_stopping": True, "n_iter_no_change": 30}
# In a process of its own. The first release has no `plain`, and trains that network by default.
ONE_RUN = """
import json, resource, sys, time
from dunnock import tables
start = time.process_time()
tables.train(sys.argv[1], sys.argv[2], progress=False, **json.loads(sys.argv[3]))
seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(seconds, peak / (1e6 if sys.platform == "darwin" else 1e3))
"""


def read(folder, source):
    if callable(source):
        return source(as_frame=True).frame
    table = pd.read_csv(folder / source, sep=None, engine="python").drop_duplicates()
    return table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))


def errors(table, target, classes, seed):
    """Our RMSE or log loss on a fifth of the rows, then boosting's at its two settings."""
    strata = table[target] if classes else None
    train, test = train_test_split(table, test_size=0.2, random_state=seed, stratify=strata)
    task = "classification" if classes else "regression"
    model = tables.train(train, target, task=task, seed=seed, progress=False)
    found = [tables.evaluate(model, test)[target]["log_loss" if classes else "rmse"]]
    booster = getattr(ensemble, f"HistGradientBoosting{'Classifier' if classes else 'Regressor'}")
    (y, x), (y_test, x_test) = ((each.pop(target), each) for each in (train, test))
    for settings in ({}, SLOW):
        fitted = booster(random_state=seed, **settings).fit(x, y)
        if classes:
            found.append(metrics.log_loss(y_test, fitted.predict_proba(x_test)))
        else:
            found.append(metrics.root_mean_squared_error(y_test, fitted.predict(x_test)))
    return found


def accuracy(arguments):
    print("| Table | dunnock | Boosting | Slow boosting | Ratio |\n|---|---|---|---|---|")
    ratios = []
    for name in arguments.tables:
        source, target, classes = TABLES[name]
        table = read(arguments.data, source)
        found = np.mean([errors(table, target, classes, n) for n in range(arguments.splits)], 0)
        ratios.append(found[0] / found[1:].min())
        cells = " | ".join(f"{each:.5g}" for each in found)
        print(f"| {name} | {cells} | {ratios[-1]:.3f} |", flush=True)
    print(f"| Geometric mean | | | | {np.exp(np.log(ratios).mean()):.3f} |")


def cost(arguments):
    def both(path, target, **options):
        """CPU seconds and peak megabytes: ours, then the baseline's."""
        old = {"PYTHONPATH": arguments.baseline} if arguments.baseline else {}
        for changes, plain in (({}, {}), (old, {} if old else {"plain": True})):
            command = [sys.executable, "-c", ONE_RUN, path, target, json.dumps(options | plain)]
            environment = os.environ | {"DUNNOCK_THREADS": "1", "DUNNOCK_CACHE": folder} | changes
            yield list(map(float, subprocess.check_output(command, env=environment).split()))

    print("| Cost | Default | Baseline | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        file, target, _ = TABLES["housing"]
        (ours, _), (theirs, _) = both(arguments.data / file, target)
        print(f"| Housing | {ours:.1f} s | {theirs:.1f} s | {ours / theirs:.2f} |", flush=True)
        header, *rows = (arguments.data / file).read_text(encoding="utf-8").splitlines()
        rows = [row for row in rows if ",," not in row]  # 0.1.0 refuses a large file with gaps.
        with open(path := Path(folder, "large.csv"), "w", encoding="utf-8") as large:
            large.write(f"{header}\n")
            large.writelines(f"{rows[n % len(rows)]}\n" for n in range(arguments.rows))
        (_, ours), (_, theirs) = both(path, target, epochs=1)
        figures = f"{ours:.0f} MB | {theirs:.0f} MB | {ours / theirs:.2f}"
        print(f"| {arguments.rows:,} rows of it, one epoch | {figures} |")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("part", choices=["accuracy", "cost"])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES)[:4])
    parser.add_argument("--splits", type=int, default=1)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--baseline", metavar="SRC", help="0.1.0's source (default: --plain)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", tables.TableWarning)
    dn.set_threads(1)
    with threadpool_limits(1):
        {"accuracy": accuracy, "cost": cost}[arguments.part](arguments)


if __name__ == "__main__":
    main()
