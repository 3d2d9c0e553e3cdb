"""Steps, runs and checkpoints."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, state

import dunnock as dn
from dunnock import nn
from dunnock.runtime import function


def make(seed=0, rate=None, **options):
    """A trainer with every kind of state: moments, a schedule, dropout and running statistics."""
    net = nn.Sequential(nn.Dense(9), nn.BatchNorm(), dn.relu, nn.Dropout(0.2), nn.Dense(3))
    model = dn.Model(net, dn.Input(4), seed=seed, **options)
    return dn.Trainer(
        model, dn.losses.cross_entropy, dn.optim.adam(rate or dn.optim.cosine_decay(0.03, 60))
    )


@pytest.fixture
def data(rng):
    x = rng.standard_normal((101, 4)).astype(np.float32)
    return x, x[:, :3].argmax(1)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_training_follows_the_evaluator(threads, vector_bits, always_shard, data):
    dn.set_threads(threads)
    native, oracle = make(dtype="float64"), make(dtype="float64", backend="numpy")
    for rows in (25, 1, 2, 101):
        batch = [each[:rows] for each in data]
        assert native.step(*batch) == pytest.approx(oracle.step(*batch), rel=1e-7)
    assert_close(native.model.predict(data[0]), oracle.model.predict(data[0]), 1e-6)


def test_gradient_and_apply_gradient_make_a_step(data):
    whole, halves = make(), make()
    for _ in range(3):
        before = state(halves)
        loss, flat = halves.gradient(*data)
        assert_identical(state(halves), before)
        halves.apply_gradient(flat)
        assert whole.step(*data) == loss
    assert_identical(state(halves), state(whole))


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda t, x, y: t.step(x[:, :3], y), ValueError, "shape"),
        (lambda t, x, y: t.step(x, y + 3 * (np.arange(101) == 40)), ValueError, "sample 40"),
        (lambda t, x, y: t.step(x[:0], y[:0]), ValueError, "no samples"),
        (lambda t, x, y: t.step(x * np.nan, y), FloatingPointError, "not finite"),
        (lambda t, x, y: t.step(x * 1e30, y), FloatingPointError, "not finite"),
        (
            lambda t, x, y: t.apply_gradient(t.model.get_flat() * np.nan),
            FloatingPointError,
            "gradient",
        ),
    ],
)
def test_a_failed_step_changes_nothing(spoil, error, message, backend, data):
    trainer = make(backend=backend)
    trainer.step(*data)
    before = state(trainer)
    with pytest.raises(error, match=message):
        spoil(trainer, *data)
    assert_identical(state(trainer), before)
    assert np.isfinite(trainer.step(*data))


def test_a_finite_loss_with_an_infinite_gradient_is_refused():
    model = dn.Model(nn.Dense(1, init=0), dn.Input(1))
    trainer = dn.Trainer(model, lambda output, _: dn.sqrt(output), dn.optim.sgd(1))
    with pytest.raises(FloatingPointError, match="gradient"):
        trainer.step([[1.0]])
    assert model.get_flat().tolist() == [0, 0]


def test_fit_learns_and_records(data, capsys):
    trainer, seen = make(), []
    history = trainer.fit(
        *data, epochs=12, batch_size=16, validation=0.2, metrics=["accuracy"],
        on_epoch=lambda *report: seen.append(report),
    )  # fmt: skip
    assert list(history) == ["loss", "accuracy", "validation_loss", "validation_accuracy"]
    assert trainer.evaluate(*data, metrics="accuracy")["accuracy"] > 0.8 > history["accuracy"][0]
    assert seen[-1] == (12, {name: values[-1] for name, values in history.items()})
    assert trainer.updates == 12 * 6  # 81 samples: five full batches and one of a single sample.
    assert "Epoch 12/12" in capsys.readouterr().err
    trainer.fit(*data, progress=False)
    assert capsys.readouterr() == ("", "")


def test_an_epoch_visits_each_sample_once_in_a_new_order(updates):
    model = dn.Model(mlp(1), dn.Input(1), seed=0, backend="numpy")
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0))
    x = np.arange(50.0)[:, None]
    history = trainer.fit(x, x, epochs=2, batch_size=8, progress=False)
    first, second = np.concatenate([inputs for _, inputs, *_ in updates]).reshape(2, 50)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first.tolist() not in (second.tolist(), list(range(50)))
    assert history["loss"][0] == pytest.approx(trainer.evaluate(x, x)["loss"])


def test_patience_restores_the_best_weights(data):
    x, y = data
    trainer, misleading = make(rate=0.03), (x, np.where(np.arange(101) % 2, y, (y + 1) % 3))
    history = trainer.fit(x, y, epochs=None, validation=misleading, patience=3, progress=False)
    losses = history["validation_loss"]
    assert history.best_epoch == np.argmin(losses) + 1 == history.epochs - 3
    assert trainer.evaluate(*misleading)["loss"] == min(losses)


def test_a_callback_or_an_interrupt_ends_an_endless_run(data):
    def interrupt(epoch, figures):
        if epoch == 2:
            raise KeyboardInterrupt

    options = {"epochs": None, "progress": False}
    assert make().fit(*data, on_epoch=lambda epoch, _: epoch == 3, **options).epochs == 3
    assert make().fit(*data, on_epoch=interrupt, **options).epochs == 2


def test_fit_names_the_sample_in_the_data_set(data):
    x, y = data
    y[77] = 9
    with pytest.raises(ValueError, match=r"label 9 .* sample 77"):
        make().fit(x, y, progress=False)


@pytest.mark.parametrize("from_function", [False, True])
@pytest.mark.parametrize("stop_at", [0, 9, 12])
def test_a_run_resumes_bit_for_bit(stop_at, from_function, data, tmp_path):
    def batches(rng):
        return ((data[0][rows], data[1][rows]) for rows in np.array_split(rng.permutation(101), 6))

    def interrupting(updates):
        if updates == stop_at:
            raise KeyboardInterrupt
        return dn.optim.cosine_decay(0.03, 60)(updates)

    def fit(trainer, **options):
        given, validation = ([batches], data) if from_function else (data, 0.2)
        return trainer.fit(
            *given, epochs=4, batch_size=None if from_function else 16,
            validation=validation, patience=9,
            metrics="accuracy", tag="first", progress=False, **options,
        )  # fmt: skip

    whole, resumed, path = make(), make(seed=None), tmp_path / "run.checkpoint"
    history = fit(whole)
    with pytest.raises(KeyboardInterrupt):
        fit(make(rate=interrupting), checkpoint=path)
    for _ in range(2):  # The second call finds the run finished.
        again = fit(resumed, checkpoint=path)
        assert (again, again.tag) == (history, "first")
        assert_identical(state(resumed), state(whole))


def test_checkpoint_and_restore(data, tmp_path):
    trainer, other, path = make(), make(seed=1), tmp_path / "steps.checkpoint"
    trainer.step(*data)
    trainer.checkpoint(path)
    other.restore(path)
    assert trainer.step(*data) == other.step(*data)
    assert_identical(state(other), state(trainer))


def test_a_checkpoint_of_something_else_is_refused(data, tmp_path):
    path = tmp_path / "other.safetensors"
    trainer = make()
    before = state(trainer)
    for other in (dn.Model(mlp(9, 3), dn.Input(4)), make(seed=1).model):
        dn.Trainer(other, dn.losses.cross_entropy, dn.optim.sgd(1)).checkpoint(path)
        with pytest.raises(ValueError, match="from another model"):
            trainer.restore(path)
    trainer.model.save(path)
    with pytest.raises(ValueError, match="It is a dunnock model"):
        trainer.fit(*data, checkpoint=path)
    assert_identical(state(trainer), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copied_trainer_learns_alike_and_shares_nothing(duplicate, data):
    trainer = make()
    trainer.step(*data)
    model, twin = duplicate((trainer.model, trainer))
    assert twin.model is model is not trainer.model
    assert [trainer.step(*data) for _ in range(3)] == [twin.step(*data) for _ in range(3)]


def test_objective(data, rng, monkeypatch):
    model = make(dtype="float64").model
    objective, weights = dn.Objective(model, dn.losses.cross_entropy), model.get_flat()
    at, direction = rng.standard_normal((2, weights.size))
    value, gradient = objective.gradient(*data, at=at)
    ahead, behind = (objective.value(*data, at=at + step * direction) for step in (1e-7, -1e-7))
    assert gradient @ direction == pytest.approx((ahead - behind) / 2e-7, rel=1e-6)
    assert_identical(model.get_flat(), weights)
    model.set_flat(at)
    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 2000)
    assert_close(objective.gradient(*data), (value, gradient))


def test_inspection(data, tmp_path):
    x, y = data
    model = dn.Model(mlp(6, 3), dn.Input(4), seed=0)
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam(0.01))
    found = trainer.inspect(x, y)
    head = {"weights": model.get_flat()[-21:], "gradients": trainer.gradient(x, y)[1][-21:]}
    for name, values in (head | {"outputs": model.predict(x)}).items():
        low, high = np.percentile(values, [5, 95])
        assert found["head"][name] == pytest.approx(
            (low, values.mean(), high, values.var()), abs=1e-6
        )
    assert "head   gradients" in str(found)

    options = {"on_epoch": trainer.inspector(x, y, layers="h*"), "checkpoint": tmp_path / "run"}
    trainer.fit(x, y, epochs=2, tag="$cost_{a$", progress=False, **options)
    history = trainer.fit(x, y, epochs=3, validation=data, progress=False, **options)
    assert list(history.inspections) == [1, 2, 3]
    assert history.inspections[3] == trainer.inspect(x, y, layers=["head"])
    history.save(tmp_path / "history.json")
    loaded = dn.History.load(tmp_path / "history.json")
    assert (loaded.tag, loaded.inspections, loaded["loss"]) == (
        history.tag,
        history.inspections,
        history["loss"],
    )

    curves = history.plot(tmp_path / "history.png").axes[0].lines
    assert curves[0].get_ydata().tolist() == history["loss"]
    means = dn.plots.layers(history, tmp_path / "layers.svg").axes[0].lines[0].get_ydata()
    assert means[-1] == history.inspections[3]["head"]["weights"].mean
    dn.plots.confusion([[3, 1], [0, 2]], tmp_path / "confusion.png", classes=["$a^$", "_b"])
    assert (tmp_path / "confusion.png").read_bytes().startswith(b"\x89PNG")


def test_other_steps_and_other_results_of_a_callback_leave_a_run_alone(data):
    trainer = make()
    trainer.fit(*data, epochs=3, on_epoch=lambda *_: trainer.step(*data), progress=False)
    assert trainer.updates == 3 * (4 + 1)


def test_restoring_forgets_a_gradients_running_statistics(data, tmp_path):
    trainer = make()
    trainer.checkpoint(tmp_path / "start")
    _, flat = trainer.gradient(*data)
    trainer.restore(tmp_path / "start")
    trainer.apply_gradient(flat)
    assert not trainer.model.get_weights()["1.running_mean"].any()
