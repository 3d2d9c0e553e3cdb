"""The score that `train` gives is one that new rows will bear out."""

import numpy as np
import pandas as pd
import pytest
from sklearn import dummy, metrics

from dunnock import tables
from dunnock.tables import training
from dunnock.tables.reporting import report
from dunnock.tables.targets import Classes, Quantity

pytestmark = pytest.mark.filterwarnings("ignore::dunnock.tables.TableWarning")


def noise(rng, rows):
    frame = pd.DataFrame(rng.standard_normal((rows, 3)), columns=list("uvw"))
    return frame.assign(y=rng.permutation(["a", "b"] * (rows // 2)))


def numbered(rng):
    return noise(rng, 600).sort_values("y").assign(n=np.arange(600) + 1001)


def repeated(rng):
    return pd.concat([noise(rng, 150)] * 4).sample(frac=1, random_state=0)


def patients(rng):
    frame = repeated(rng)
    frame[["u", "v", "w"]] += rng.normal(0, 0.01, (600, 3))
    return frame.assign(who=[f"p{n}" for n in frame.index])


def spells(rng):
    """The class changes at random every four days."""
    days = pd.date_range("2020-01-01", periods=600)
    return pd.DataFrame(np.repeat(noise(rng, 150), 4, axis=0), columns=list("uvwy")).assign(
        day=days
    )


def shops(rng):
    shop, day = np.repeat(np.arange(30), 20), np.tile(pd.date_range("2024-01-01", periods=20), 30)
    sales = 10 * rng.standard_normal(30)[shop] + rng.standard_normal(600)
    return pd.DataFrame({"shop": [f"s{n}" for n in shop], "day": day, "y": sales})


@pytest.fixture
def plan(monkeypatch):
    """What `train` would do, with no training."""
    make = training.plan_for

    def stop(*arguments):
        raise StopIteration(make(*arguments))

    def planned(frame, **options):
        with pytest.raises(StopIteration) as stopped:
            tables.train(frame, "y", **options)
        return stopped.value.value

    monkeypatch.setattr(training, "plan_for", stop)
    return planned


def inputs(plan):
    return [each.name for each in plan.final.schema.inputs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "leaky", "independent"),
    [
        (numbered, {"keep": "n"}, 600),
        (repeated, {"split": "random"}, 150),
        (patients, {"split": "random"}, 30),
        (spells, {"split": "random"}, 30),
    ],
)
def test_noise_scores_as_chance_does(rng, make, leaky, independent):
    frame = make(rng)
    honest, flattered = (
        tables.train(frame, "y", epochs=100, progress=False, **options).metadata["table"]
        for options in ({}, leaky)
    )
    assert abs(honest["validation"]["y"]["accuracy"] - 0.5) < 2.5 * 0.5 / independent**0.5
    assert flattered["validation"]["y"]["accuracy"] > 0.75


@pytest.mark.slow
def test_a_model_that_needs_its_groups_is_the_same_as_ever(rng):
    frame = shops(rng).drop(columns="day")
    model, before = (
        tables.train(frame, "y", epochs=40, split=split, progress=False)
        for split in ("auto", "random")
    )
    saved = model.metadata["table"]
    assert not model.compare(before) and saved["training_rows"] == 600
    assert saved["validation"]["y"]["r2"] < 0.2 and saved["seen_groups"]["y"]["r2"] > 0.95
    lines = list(report(saved))
    assert lines[0].startswith("On 120 held-out rows, of new groups in 'shop'")
    assert lines[2].startswith("  always guessing the mean: RMSE") and "has seen" in lines[3]


@pytest.mark.parametrize(
    ("name", "values", "kept"),
    [
        ("n", lambda rng: rng.permutation(100) + 1, False),
        ("Unnamed: 0", lambda rng: np.sort(rng.permutation(130)[:100]), False),
        ("order_id", lambda rng: rng.permutation(10**5)[:100], False),
        ("email", lambda rng: [f"{n // 2}@example.com" for n in range(100)], False),
        ("area", lambda rng: np.sort(rng.permutation(10**5)[:100]), True),
        ("year", lambda rng: np.arange(1920, 2020), True),
    ],
)
def test_what_only_tells_the_rows_apart_is_no_input(plan, rng, name, values, kept):
    frame = noise(rng, 100).assign(**{name: values(rng)})
    assert (name in inputs(plan(frame))) == kept
    assert name in inputs(plan(frame, keep=name))


def test_repeated_rows_share_a_fold_unless_the_inputs_have_few_combinations(plan, rng):
    frame = repeated(rng)
    found = plan(frame.assign(id=np.arange(600)))
    assert pd.Series(found.final.folds).groupby(frame.index).nunique().max() == 1
    assert found.split == {"repeated_rows": 450, "group": None, "time": None}
    few = noise(rng, 600).assign(**{name: rng.choice(list("pqr"), 600) for name in "uvw"})
    assert plan(few).split["repeated_rows"] == 0


@pytest.mark.parametrize(
    ("name", "column", "suspect"),
    [
        ("PatientID", lambda frame: np.arange(600) % 50, True),
        ("take", lambda frame: frame.index, True),
        ("file", lambda frame: frame.who, True),
        ("age", lambda frame: np.arange(600) % 25 + 25 * (frame.y == "a"), False),
        ("town", lambda frame: [f"t{n % 50}" for n in range(600)], False),
        ("row_id", lambda frame: np.arange(600), False),
    ],
)
def test_what_looks_like_a_group(plan, rng, name, column, suspect):
    frame = patients(rng)
    found = plan(frame[["u", "y"]].assign(**{name: column(frame)}), ignore=name)
    assert found.split["group"] == (name if suspect else None)


def test_the_latest_rows_are_scored_in_whatever_order_they_come(plan, rng):
    days = pd.date_range("2020-01-01", periods=100)
    walk = pd.DataFrame({"day": days, "y": rng.standard_normal(100).cumsum()})
    for frame in (walk, walk[::-1], walk.sample(frac=1, random_state=0)):
        found = plan(frame)
        [(_, truth)] = found.trial.tests
        assert sorted(truth[:, 0]) == sorted(walk.y[80:])
        assert (len(found.trial.data[0]), len(found.final.data[0])) == (80, 100)
    births = walk.assign(day=rng.permutation(days))
    assert plan(births).trial is None and plan(births, time="day").split["time"] == "day"
    assert plan(walk, split="random").trial is None


def test_with_groups_and_dates_both_tests_are_of_the_latest_rows(plan, rng):
    found = plan(shops(rng))
    assert [len(y) for _, y in found.trial.tests] == [6 * 4, 24 * 4]
    assert len(found.trial.data[0]) == 24 * 16 and inputs(found) == ["day", "shop"]


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_the_metrics_and_their_baselines_are_those_of_scikit_learn(rng):
    truth, logits = (rng.random(200) < 0.1) * 1.0, rng.integers(0, 4, (200, 2)) * [1.0, 0.7]
    found = Classes("y", ["a", "b"], [0.8, 0.2]).metrics(logits, truth)
    chances = np.exp(logits[:, 1] - np.logaddexp(*logits.T))
    for prefix, p in {"": chances.round(12), "baseline_": np.full(200, 0.2)}.items():
        expected = {
            "accuracy": metrics.accuracy_score(truth, p > 0.5),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, p > 0.5),
            "roc_auc": metrics.roc_auc_score(truth, p),
            "log_loss": metrics.log_loss(truth, p),
        }
        assert {name: found[prefix + name] for name in expected} == pytest.approx(expected)
    guess = dummy.DummyRegressor().fit([[0]], [3.0]).predict(logits)
    found = Quantity("y", 0, 3.0, 1).metrics(logits, truth)
    assert found["baseline_rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, guess))
