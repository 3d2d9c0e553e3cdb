"""The estimators, against scikit-learn's own."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import datasets, neural_network
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import assert_close, assert_identical, run_python, shared

import dunnock as dn
from dunnock.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).standard_normal((150, 4))
WEIGHTS = np.random.default_rng(1).uniform(0, 3, 150)
TARGETS = {
    "classes": np.array(["low", "mid", "high"])[np.digitize(X[:, 0] + X[:, 1], [-0.5, 0.5])],
    "binary": X[:, 0] * X[:, 1] > 0,
    "labels": (X[:, :3] > 0).astype(int),
    "number": X[:, 0] * X[:, 1] + 1,
    "numbers": X[:, :2] ** 2,
    "counts": np.floor(np.exp(X[:, 0])),
}
SETTINGS = {"hidden_layer_sizes": 7, "batch_size": 32, "max_iter": 12, "random_state": 3}


def both(target, **settings):
    ours = MLPClassifier if target in ("classes", "binary", "labels") else MLPRegressor
    theirs = getattr(neural_network, ours.__name__)
    return [each(**SETTINGS | {"alpha": 0.1} | settings) for each in (ours, theirs)]


def assert_same_fit(ours, theirs, tolerance=1e-9):
    assert_close(ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, tolerance)
    assert_close(ours.predict(X), theirs.predict(X), tolerance)
    assert (ours.n_iter_, ours.t_) == (theirs.n_iter_, theirs.t_)


SGD = {"solver": "sgd", "learning_rate_init": 0.02}
STALLING = {"max_iter": 200, "tol": 0.02, "n_iter_no_change": 2}


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("classes", {}),
        ("classes", {"beta_1": 0.0, "beta_2": 0.0}),
        ("classes", STALLING | {"learning_rate_init": 0.02}),
        ("classes", STALLING | {"early_stopping": True, "learning_rate_init": 0.02}),
        ("classes", {"solver": "lbfgs", "max_iter": 5}),
        ("binary", STALLING | {"early_stopping": True, "activation": "tanh"}),
        ("labels", {"activation": "logistic", "hidden_layer_sizes": (5, 6)}),
        ("number", {"shuffle": False, "batch_size": "auto", "beta_1": 0.5, "epsilon": 0.01}),
        ("number", SGD | STALLING | {"learning_rate": "adaptive"}),
        ("number", SGD | {"learning_rate": "invscaling", "nesterovs_momentum": False}),
        ("numbers", STALLING | {"hidden_layer_sizes": ()}),
        ("counts", {"loss": "poisson"}),
    ],
)
def test_takes_the_steps_that_scikit_learn_takes(target, settings):
    ours, theirs = (e.fit(X, TARGETS[target], WEIGHTS) for e in both(target, **settings))
    assert_same_fit(ours, theirs)
    assert ours.loss_ == pytest.approx(theirs.loss_)


def test_labels_that_are_sparse_or_signed():
    tags = sparse.csr_matrix(TARGETS["labels"])
    ours, theirs = (e.fit(X, tags, WEIGHTS) for e in both("labels"))
    assert type(ours.predict(X)) is type(theirs.predict(X))
    assert_close(ours.predict_proba(X), theirs.predict_proba(X), 1e-9)
    ours, theirs = both("labels")
    assert_same_fit(ours.fit(X, 2 * TARGETS["labels"] - 1), theirs.fit(X, TARGETS["labels"]))


def test_float32_stays_float32():
    ours, theirs = (e.fit(X.astype("float32"), TARGETS["number"]) for e in both("number"))
    assert ours.coefs_[0].dtype == np.float32
    assert_same_fit(ours, theirs, 1e-5)


def test_sparse_rows_and_warm_starts():
    ours, theirs = both("classes", warm_start=True)
    for _ in range(2):
        for each in (ours, theirs):
            each.fit(sparse.csc_matrix(X * (X > 0)), TARGETS["classes"])
    assert_same_fit(ours, theirs)


def test_partial_fit_carries_on_through_a_pickle():
    (ours, theirs), y = both("classes"), TARGETS["classes"]
    for rows in (y == "low", slice(0, 70), slice(70, None)):
        ours = pickle.loads(pickle.dumps(ours))
        both("classes")[0].fit(X, y)  # Another estimator has the same trainer meanwhile.
        for each in (ours, theirs):
            each.partial_fit(X[rows], y[rows], classes=np.unique(y))
    assert_same_fit(ours, theirs)
    with pytest.raises(ValueError, match="has the classes"):
        ours.partial_fit(X[:1], ["other"])
    with pytest.raises(ValueError, match="classes must be passed"):
        MLPClassifier().partial_fit(X, y)
    assert not hasattr(MLPClassifier(solver="lbfgs"), "partial_fit")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator", [MLPClassifier, MLPRegressor])
@pytest.mark.slow
def test_check_estimator(estimator):
    check_estimator(estimator(hidden_layer_sizes=8, learning_rate_init=0.03, max_iter=30))


@pytest.mark.slow
def test_grid_search_in_two_processes():
    x, y = datasets.load_iris(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(**SETTINGS))
    grid = {"mlpclassifier__learning_rate_init": [1e-5, 0.05]}
    search = GridSearchCV(pipeline, grid, cv=3, n_jobs=2, error_score="raise").fit(x, y)
    assert search.best_params_ == {"mlpclassifier__learning_rate_init": 0.05}
    assert search.best_score_ > 0.9


def test_threads_fit_side_by_side():
    def fitted(seed):
        return both("classes", random_state=seed)[0].fit(X, TARGETS["classes"]).coefs_

    with ThreadPoolExecutor(2) as pool:
        assert_identical(list(pool.map(fitted, range(4))), list(map(fitted, range(4))))


def test_other_folds_rates_and_seeds_need_no_new_code(compilations):
    grid = {"learning_rate_init": [0.01, 1.0], "alpha": [0, 0.3], "random_state": [0, 1]}
    estimator = MLPRegressor(hidden_layer_sizes=11, max_iter=2)
    GridSearchCV(estimator, grid, cv=2, error_score="raise").fit(X[:149], TARGETS["number"][:149])
    assert len(compilations) == 1


def test_data_frames_with_early_stopping(recwarn):
    frame = pd.DataFrame(X, columns=list("abcd"))
    fitted = MLPClassifier(**SETTINGS, early_stopping=True).fit(frame, TARGETS["classes"])
    assert list(fitted.feature_names_in_) == list("abcd")
    assert not [each for each in recwarn if "feature names" in str(each.message)]


def test_becomes_a_model(tmp_path):
    fitted = MLPClassifier(**SETTINGS).fit(X, TARGETS["classes"])
    fitted.to_model().save(tmp_path / "model.safetensors")
    assert_close(dn.load(tmp_path / "model.safetensors").predict(X), fitted.predict_proba(X))


def test_divergence_is_a_value_error():
    with pytest.raises(ValueError, match="non-finite"):
        MLPRegressor(**SETTINGS).fit(X * 1e200, TARGETS["number"])


@pytest.mark.slow
def test_the_benchmark_runs():
    table = shared("data/tables/california-housing.csv")
    arguments = "estimators", "regressor", "--epochs", 1, "--rounds", 1, "--table", table
    assert "| regressor" in run_python("-m", "benchmarks", *arguments).stdout
