"""The default recipe: what it learns, what it holds out, and where its model can go."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, assert_identical

import dunnock as dn
from dunnock import tables
from dunnock.tables.reading.conventions import Options
from dunnock.tables.reading.table import opened
from dunnock.tables.schema import Schema
from dunnock.tables.splitting import RowSet

pytestmark = pytest.mark.filterwarnings("error::dunnock.tables.TableWarning")

TARGETS = ["price", "large"]


def homes(rows, seed):
    """The price has steps and a ripple, which a plain network is slow to find."""
    rng = np.random.default_rng(seed)
    rank, shop = rng.random(rows), rng.integers(0, 40, rows)
    price = np.sin(20 * rank) + (rank > 0.7) + np.cos(shop) + rng.normal(0, 0.1, rows)
    columns = {
        "size": np.exp(12 * rank),
        "shop": [f"s{n}" for n in shop],
        "noise": rng.random(rows),
    }
    columns["age"] = np.where(rng.random(rows) < 0.1, np.nan, rng.integers(0, 5, rows))
    return pd.DataFrame(columns | {"price": 1e6 + 100 * price, "large": rank > 0.5})


def train(table=None, **options):
    return tables.train(
        homes(800, 0) if table is None else table, TARGETS, progress=False, **options
    )


@pytest.fixture(scope="module")
def model():
    return train(epochs=60)


@pytest.fixture(scope="module")
def features(model):
    with opened(homes(50, 1), [], Options()) as table:
        return Schema.of(model).features(table)


def test_it_beats_the_plain_network_and_does_not_flatter_itself(model):
    test, saved = homes(2000, 1), model.metadata["table"]
    ours, plain = (tables.evaluate(each, test) for each in (model, train(plain=True, epochs=60)))
    assert ours["price"]["rmse"] < min(0.5 * plain["price"]["rmse"], 25)
    assert ours["large"]["accuracy"] > 0.98
    assert saved["validation"]["price"]["rmse"] > 0.95 * ours["price"]["rmse"]
    assert saved["training_rows"] == saved["validation_rows"] == 800


def test_no_member_learns_from_the_rows_that_it_holds_out(rng):
    noise = homes(800, 1).assign(price=rng.random(800), large=rng.random(800) < 0.5)
    found = train(noise, epochs=60).metadata["table"]["validation"]
    assert found["price"]["r2"] < 0.02 and found["large"]["log_loss"] > 0.68


def test_a_given_share_is_kept_from_every_member():
    saved = train(epochs=1, validation=0.25).metadata["table"]
    assert (saved["training_rows"], saved["validation_rows"]) == (600, 200)
    assert not saved["cross_validated"]


def test_folds_share_out_each_class_and_keep_a_lone_one(rng):
    classes = np.repeat([0, 1, 2], [90, 10, 1])
    folds = RowSet(np.arange(101), np.arange(101), [classes], "").folds(5, rng)
    assert np.bincount(folds[classes == 1]).tolist() == [2] * 5 and folds[-1] == -1


def test_values_far_outside_trainings_give_finite_results(model):
    far = homes(4, 1).assign(size=[-1e29, 1e29, 1e20, 0])
    assert all(
        np.isfinite(tables.predict(model, far)[name]).all() for name in ("price", "large=true")
    )


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_the_file_holds_all_of_it(model, features, tmp_path, backend):
    model.save(tmp_path / "m.safetensors")
    loaded = dn.load(tmp_path / "m.safetensors", backend=backend)
    assert_close(loaded.predict(features), model.predict(features), 1e-4)
    assert loaded.metadata == model.metadata


def test_onnx_runtime_agrees(model, features, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model.save(tmp_path / "m.onnx")
    [found] = runtime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": features})
    assert_close(found, model.predict(features), 1e-4)


def test_an_export_has_the_targets_units_and_no_labels(model, features, tmp_path):
    pytest.importorskip("onnx")
    model.save(path := tmp_path / "m.onnx")
    assert b'"s17' not in path.read_bytes()
    expected = tables.predict(model, homes(50, 1))["price"]
    np.testing.assert_allclose(dn.load(path).predict(features)[:, 0], expected, atol=0.5)


def test_an_export_that_float32_would_blur_is_refused(tmp_path):
    far = train(
        homes(50, 0).assign(noise=np.arange(50) / 7 + 1e9), layers=[], ignore="shop", epochs=1
    )
    for write in (
        lambda: far.save(tmp_path / "m.kan"),
        lambda: far.export(tmp_path / "m.o", name="m"),
    ):
        with pytest.raises(ValueError, match="'noise' varies too little"):
            write()


@pytest.mark.slow
def test_each_common_value_of_a_number_can_mean_something(rng, tmp_path):
    amounts, effects = rng.uniform(1, 9000, 100).round(), rng.standard_normal(100)
    which = rng.integers(0, 100, 12_000)
    given = rng.random(12_000) < 0.1
    frame = pd.DataFrame({"gain": amounts[which] * given, "y": effects[which] * given})
    frame["u"] = rng.random(12_000)
    found = tables.train(frame, "y", epochs=8, progress=False)
    assert tables.evaluate(found, frame)["y"]["r2"] > 0.9
    pytest.importorskip("onnx")
    found.save(tmp_path / "m.onnx")
    x = frame[["gain", "u"]].to_numpy()[:200]
    assert_close(dn.load(tmp_path / "m.onnx").predict(x), found.predict(x), 1e-4)


def test_a_format_that_cannot_take_it_names_the_option(model, tmp_path):
    with pytest.raises(ValueError, match="--plain"):
        model.save(tmp_path / "m.kan")
    train(plain=True, ignore="shop", epochs=1).save(tmp_path / "m.kan")


def test_an_interrupted_run_resumes_exactly(tmp_path, monkeypatch):
    options, save = {"epochs": 5, "checkpoint": tmp_path / "run"}, dn.Trainer.checkpoint

    def interrupt(trainer, path):
        save(trainer, path)
        if trainer.history.epochs == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dn.Trainer, "checkpoint", interrupt)
        train(**options)
    assert_identical(train(**options).get_weights(), train(epochs=5).get_weights())
