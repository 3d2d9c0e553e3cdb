"""The estimators for tables, and every estimator's way out through skl2onnx."""

import functools
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import assert_close

import dunnock as dn
from dunnock import tables
from dunnock.sklearn import MLPClassifier, MLPRegressor, TableClassifier, TableRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": np.where(np.arange(300) % 9, RNG.random(300), np.nan),
        "region": RNG.choice(["EU", "NA", None], 300),
        "shop": RNG.integers(0, 40, 300),
    }
)
PRICE = (FRAME["size"].fillna(2) + (FRAME.region == "NA")).rename("price")
GRADE = np.array(["10", "9", "NA"])[np.digitize(PRICE, [0.7, 1.5])]


@pytest.fixture(scope="module")
def classifier():
    return TableClassifier(categorical=2, epochs=30).fit(FRAME, GRADE)


def test_the_regressor_is_the_recipe_for_tables():
    fitted = TableRegressor(categorical="shop", epochs=30).fit(FRAME, PRICE)
    model = tables.train(FRAME.join(PRICE), "price", categorical="shop", epochs=30, progress=False)
    assert not fitted.to_model().compare(model)
    assert_close(fitted.predict(FRAME), tables.predict(model, FRAME)["price"].astype(float))
    assert fitted.score(FRAME, PRICE) > 0.9
    assert list(FRAME) == ["size", "region", "shop"]


def test_the_classifier_keeps_its_labels(classifier):
    again = pickle.loads(pickle.dumps(classifier))
    assert again.classes_.tolist() == ["10", "9", "NA"] and again.score(FRAME, GRADE) > 0.9
    by_name = tables.predict(again.to_model(), FRAME)
    assert_close(again.predict_proba(FRAME)[:, 1], by_name["y=9"].astype(float), 1e-5)
    numbered = clone(classifier).fit(FRAME, np.where(GRADE == "NA", "11", GRADE))
    assert numbered.score(FRAME, np.where(GRADE == "NA", "11", GRADE)) > 0.9  # "9" sorts last.
    with pytest.raises(ValueError, match="differ only in"):
        TableClassifier(plain=True, epochs=1).fit(FRAME, ["a", "a ", "b"] * 100)


def test_groups_may_be_an_array():
    with pytest.raises(ValueError, match="too few groups"):
        TableRegressor().fit(FRAME, PRICE, groups=np.zeros(300))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [TableClassifier, TableRegressor])
def test_check_estimator(estimator, monkeypatch):
    # The checks have tables of many shapes, each of which would be compiled for.
    evaluated = functools.partial(dn.Model, backend="numpy")
    monkeypatch.setattr("dunnock.tables.recipes.perceptron.Model", evaluated)
    check_estimator(estimator(plain=True, epochs=4, rate=0.01), legacy=False)


def through_onnx(fitted, example, feed, **options):
    runtime, skl2onnx = map(pytest.importorskip, ["onnxruntime", "skl2onnx"])
    converted = skl2onnx.to_onnx(fitted, example, **options).SerializeToString()
    return runtime.InferenceSession(converted).run(None, feed)


@pytest.mark.parametrize(
    "estimator",
    [
        MLPRegressor(hidden_layer_sizes=4, max_iter=3),
        MLPClassifier(hidden_layer_sizes=4, max_iter=3),
        TableRegressor(epochs=2),
        TableClassifier(epochs=2),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_pipeline_converts_to_onnx(estimator):
    x, classes = RNG.standard_normal((60, 3), "float32"), hasattr(estimator, "predict_proba")
    fitted = make_pipeline(StandardScaler(), estimator).fit(
        x, x.argmax(1) * 5 if classes else x[:, 0]
    )
    found, *shares = through_onnx(fitted, x[:1], {"X": x})
    np.testing.assert_allclose(found.ravel(), fitted.predict(x), atol=1e-5)
    if classes:
        np.testing.assert_allclose(pd.DataFrame(shares[0]), fitted.predict_proba(x), atol=1e-5)


@pytest.mark.filterwarnings("ignore::dunnock.tables.TableWarning")
def test_a_frame_with_text_and_gaps_converts_to_onnx(classifier):
    new = pd.concat([FRAME[:30], FRAME[:2].assign(region="AS", shop=99)])
    feed = {name: new[[name]].to_numpy() for name in new}
    feed["region"] = new[["region"]].fillna("").to_numpy(object)
    example = new.astype({"region": object})[:1]
    found, shares = through_onnx(classifier, example, feed, options={"zipmap": False})
    assert found.tolist() == classifier.predict(new).tolist()
    np.testing.assert_allclose(shares, classifier.predict_proba(new), atol=1e-5)


def test_a_poisson_regression_converts_to_onnx(rng):
    x = rng.random((60, 3), "float32")
    fitted = MLPRegressor(loss="poisson", hidden_layer_sizes=4, max_iter=3).fit(x, x[:, 0])
    assert_close(through_onnx(fitted, x[:1], {"X": x})[0].ravel(), fitted.predict(x), 1e-5)


def test_a_numpy_seed_is_a_seed_and_a_mask_is_refused(rng):
    x, y = rng.standard_normal((40, 2)), rng.standard_normal(40)
    fitted = (TableRegressor(epochs=1, random_state=n).fit(x, y) for n in (3, np.int64(3)))
    assert_close(*(each.predict(x) for each in fitted))
    with pytest.raises(ValueError, match="not by a mask"):
        TableRegressor(ignore=[True, False]).fit(x, y)
