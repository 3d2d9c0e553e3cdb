"""The accuracy of the default model of a table, beside gradient boosting's."""

import warnings

import numpy as np
import pandas as pd
from sklearn import datasets, ensemble, metrics
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import dunnock as dn
from benchmarks import ROOT
from benchmarks.timing import print_header, print_row
from benchmarks.workloads import chosen
from dunnock import tables

DATA = ROOT.parent / "shared/data/tables"
# The file or scikit-learn's loader, the target, and whether that is classes.
TABLES = {
    "housing": ("california-housing.csv", "median_house_value", False),
    "white-wine": ("winequality-white.csv", "quality", False),
    "diamonds": ("diamonds.csv", "price", False),
    "phoneme": ("phoneme.csv", "oral", True),
    "adult": ("adult.csv", "income", True),
    "bank": ("bank-additional-full.csv", "y", True),
    "red-wine": ("winequality-red.csv", "quality", False),
    "penguins": ("penguins.csv", "species", True),
    "diabetes": (datasets.load_diabetes, "target", False),
    "breast-cancer": (datasets.load_breast_cancer, "target", True),
    "wine": (datasets.load_wine, "target", True),
    "digits": (datasets.load_digits, "target", True),
}
SLOW = {"learning_rate": 0.03, "max_iter": 3000, "early_stopping": True, "n_iter_no_change": 30}


def read(folder, source):
    if callable(source):
        return source(as_frame=True).frame
    table = pd.read_csv(folder / source, sep=None, engine="python").drop_duplicates()
    return table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))


def errors(table, target, classes, seed):
    """The RMSE or log loss that `train` gives, then ours and boosting's two on a test fifth."""
    strata = table[target] if classes else None
    train, test = train_test_split(table, test_size=0.2, random_state=seed, stratify=strata)
    task = "classification" if classes else "regression"
    model = tables.train(train, target, task=task, seed=seed, progress=False)
    scores = model.metadata["table"]["validation"], tables.evaluate(model, test)
    found = [each[target]["log_loss" if classes else "rmse"] for each in scores]
    booster = getattr(ensemble, f"HistGradientBoosting{'Classifier' if classes else 'Regressor'}")
    (y, x), (y_test, x_test) = ((each.pop(target), each) for each in (train, test))
    for settings in ({}, SLOW):
        fitted = booster(random_state=seed, **settings).fit(x, y)
        if classes:
            found.append(metrics.log_loss(y_test, fitted.predict_proba(x_test)))
        else:
            found.append(metrics.root_mean_squared_error(y_test, fitted.predict(x_test)))
    return found


@threadpool_limits.wrap(1)
def main(*names, data=DATA, splits=1):
    """The default is the six large tables."""
    warnings.simplefilter("ignore", tables.TableWarning)
    dn.set_threads(1)
    print_header("Table", "Printed by train", "dunnock", "Boosting", "Slow boosting", "Ratio")
    ratios = []
    for name in chosen(names or list(TABLES)[:6], TABLES):
        source, target, classes = TABLES[name]
        if not names and not (data / source).exists():
            print_row(name, f"{source} isn't in {data}")
            continue
        table = read(data, source)
        found = np.mean([errors(table, target, classes, n) for n in range(splits)], 0)
        ratios.append(found[1] / found[2:].min())
        print_row(name, *(f"{each:.5g}" for each in found), f"{ratios[-1]:.3f}")
    print_row("Geometric mean", "", "", "", "", f"{np.exp(np.log(ratios).mean()):.3f}")
