"""Whole models on the CUDA back end, beside the evaluator."""

import pickle

import numpy as np
import pytest
from gpus import require_driver
from support import assert_close, assert_identical, sequences

import dunnock as dn
from dunnock import nn


def images(rng):
    net = nn.Sequential(
        nn.Conv2d(4, 3, padding="same"), nn.BatchNorm(), dn.gelu, nn.MaxPool2d(2), nn.Flatten(),
        nn.Dropout(0.2), nn.Dense(3),
    )  # fmt: skip
    x, y = rng.standard_normal((20, 6, 6, 2)), rng.integers(0, 3, 20)
    return net, dn.Input((6, 6, 2)), dn.losses.cross_entropy, x, y


def speech(rng):
    net = nn.Sequential(
        nn.Conv1d(5, 3, padding="same"), nn.Bidirectional(nn.GRU(4), nn.LSTM(3)), nn.Dense(4)
    )
    x = sequences(rng, rng.integers(0, 9, 20), 3)
    return net, dn.Input(3, sequence=True), dn.losses.ctc, x, [[1, 3][: len(s) // 3] for s in x]


def words(rng):
    net = nn.Sequential(nn.Embedding(9, 4), nn.RNN(5), nn.MaxOverTime(), nn.Dense(2))
    x = [rng.integers(0, 9, n) for n in rng.integers(0, 6, 20)]
    return net, dn.Input((), dtype="int32", sequence=True), dn.losses.mse, x, rng.random((20, 2))


@pytest.mark.parametrize("case", [images, pytest.param(speech, marks=pytest.mark.slow), words])
def test_training_follows_the_evaluator(case, rng):
    net, declared, loss, x, y = case(rng)
    results = []
    for backend in ("cuda", "numpy"):
        model = dn.Model(net, declared, seed=0, dtype="float64", backend=backend)
        optimizer = dn.optim.sgd(dn.optim.cosine_decay(0.05, 20), momentum=0.9)
        trainer = dn.Trainer(model, loss, optimizer, clip_norm=1.0)
        history = trainer.fit(
            x, y, epochs=2, batch_size=6, validation=0.2, patience=1, progress=False
        )
        trainer.apply_gradient(trainer.gradient(x, y)[1])
        product = dn.Objective(model, loss).hvp(x, y, model.get_flat())
        trainer.reset()
        outputs = model.predict(x), model.predict(x[:0]), model.predict_one(x[1])
        results.append([dict(history), trainer.step(x, y), product, outputs, model.get_weights()])
    assert_close(*results, 1e-8)


def test_a_model_and_its_checkpoint_move_between_back_ends(tmp_path, rng):
    require_driver()
    net, declared, loss, x, y = images(rng)
    model = dn.Model(net, declared, seed=0, backend="cuda")
    there = dn.Trainer(model, loss, dn.optim.rmsprop(1e-3))
    there.step(x, y)
    there.model.save(tmp_path / "model.safetensors")
    there.checkpoint(tmp_path / "run")
    here = dn.Trainer(dn.load(tmp_path / "model.safetensors"), loss, dn.optim.rmsprop(1e-3))
    assert_identical(here.model.get_weights(), there.model.get_weights())
    here.restore(tmp_path / "run")
    assert_close(np.float32(here.step(x, y)), pickle.loads(pickle.dumps(there)).step(x, y))
    here.model.save(tmp_path / "model.safetensors")
    back = dn.load(tmp_path / "model.safetensors", backend="cuda")
    assert back.backend == "cuda"
    assert_close(back.predict(x), here.model.predict(x))
    there.model.copy_from(here.model)
    assert there.model.compare(back) == {}
    with pytest.raises(ValueError, match="weights are on the GPU"):
        here.model.blend(back, 0.5)


def test_a_checkpoint_has_the_weights_that_a_callback_wrote_on_the_gpu(tmp_path):
    require_driver()
    model, other = (dn.Model(nn.Dense(1), dn.Input(2), seed=n, backend="cuda") for n in (0, 1))
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1))
    options = {"epochs": 1, "checkpoint": tmp_path / "run", "progress": False}
    trainer.fit(np.eye(2), np.ones((2, 1)), on_epoch=lambda *_: model.blend(other, 1.0), **options)
    trainer.restore(tmp_path / "run")
    assert_close(model.get_weights(), other.get_weights())


def test_a_failed_step_names_its_cause_and_changes_nothing(rng):
    net, declared, loss, x, y = images(rng)
    trainer = dn.Trainer(dn.Model(net, declared, backend="cuda"), loss, dn.optim.adam())
    before = trainer.model.get_weights()
    with pytest.raises(ValueError, match=r"label 3 .* in sample 19"):
        trainer.step(x, np.append(y[:19], 3))
    with pytest.raises(FloatingPointError):
        trainer.step(x * np.nan, y)
    assert_identical(trainer.model.get_weights(), before)
    assert trainer.updates == 0


def test_a_maximum_over_time_keeps_nan():
    peaks = dn.jit(dn.max_steps, backend="cuda")(dn.Ragged([[1.0, np.nan, 2.0], [-3.0]]))
    assert_identical(peaks, np.array([np.nan, -3]))
