"""`fit` takes up a checkpoint only if it then uses all that it was given."""

import numpy as np
import pytest
from support import assert_identical

import dunnock as dn
from dunnock import nn

X = np.random.default_rng(0).standard_normal((100, 2))
Y = X[:, :1]
ONE_CELL = np.where(np.arange(100)[:, None] == 3, 9, Y)


def make(rate=0.1, seed=0, dropout=0.1, loss=dn.losses.mse, **options):
    model = dn.Model(nn.Sequential(nn.Dropout(dropout), nn.Dense(1)), dn.Input(2), seed=seed)
    return dn.Trainer(model, loss, dn.optim.sgd(rate), **options)


def fit(trainer, path, x=X, y=Y, epochs=2, **options):
    return trainer.fit(x, y, epochs=epochs, checkpoint=path, progress=False, **options)


def assert_refused(trainer, path, message, **options):
    before, contents = trainer.model.get_weights(), path.read_bytes()
    with pytest.raises(ValueError, match=message):
        fit(trainer, path, **options)
    assert_identical(trainer.model.get_weights(), before)
    assert path.read_bytes() == contents


def drawn(scale):
    return lambda rng: [(x := rng.standard_normal((8, 2)), scale * x[:, :1])]


OTHER_DATA = {
    "fewer rows": ({}, {"x": X[:50], "y": Y[:50]}),
    "one cell": ({}, {"y": ONE_CELL}),
    "weights": ({}, {"sample_weight": np.arange(100)}),
    "split": ({"validation": 0.1}, {"validation": 0.2}),
    "validation": ({"validation": (X, Y)}, {"validation": (X, ONE_CELL)}),
    "list": ({"x": [(X, Y)], "y": None}, {"x": [(X, ONE_CELL)], "y": None}),
    "function": ({"x": drawn(1), "y": None}, {"x": drawn(2), "y": None}),
}


@pytest.mark.parametrize(("first", "second"), OTHER_DATA.values(), ids=OTHER_DATA)
def test_other_data_is_refused_and_nothing_changes(first, second, tmp_path):
    fit(make(), tmp_path / "run", **first)
    assert_refused(make(), tmp_path / "run", "from other data", epochs=3, **second)
    assert fit(make(), tmp_path / "run", epochs=3, **first).epochs == 3


def test_the_same_values_in_another_form_are_the_same_data(tmp_path):
    fit(make(), tmp_path / "run")
    assert fit(make(), tmp_path / "run", np.asfortranarray(X, "float32"), Y.tolist(), 3).epochs == 3


def test_a_checkpoint_that_is_written_after_a_run_knows_its_data(tmp_path):
    fit(trainer := make(), None)
    trainer.checkpoint(tmp_path / "run")
    assert_refused(make(), tmp_path / "run", "from other data", y=-Y)


SETTINGS = {
    "optimizer": ({"rate": 0.01}, {}),
    "loss": ({"loss": dn.losses.huber}, {}),
    "clip_norm": ({"clip_norm": 1}, {}),
    "constants": ({"dropout": 0.3}, {}),
    "batch_size": ({}, {"batch_size": 8}),
    "accumulate": ({}, {"accumulate": 2}),
    "metrics": ({}, {"metrics": "mse"}),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_new_setting_is_refused_unless_there_are_epochs_to_use_it_in(name, tmp_path):
    made, given = SETTINGS[name]
    fit(make(), tmp_path / "run")
    assert_refused(make(**made), tmp_path / "run", f"{name}.*would be ignored", **given)
    assert fit(make(**made), tmp_path / "run", epochs=3, **given).epochs == 3


def test_fewer_epochs_and_another_seed_are_refused(tmp_path):
    fit(make(), tmp_path / "run")
    assert_refused(make(), tmp_path / "run", "epochs 2, so 1 would be ignored", epochs=1)
    assert_refused(make(seed=1), tmp_path / "run", "seed 0, so 1 would be ignored", epochs=3)
    assert fit(make(seed=None), tmp_path / "run", epochs=3).epochs == 3


@pytest.mark.parametrize("stop", [1, 2, 3, 4, 5, None])
def test_a_program_in_stages_that_sets_rates_can_be_started_again(stop, tmp_path):
    def program(path, stop=None):
        trainer = make()

        def each_step(updates, _):
            if updates in (3, 11):
                trainer.optimizer.rate /= 7
            if stop and updates == 4 * stop - 2:
                raise KeyboardInterrupt

        fit(trainer, path, on_step=each_step)
        trainer.optimizer.rate = 0.05
        fit(trainer, path, epochs=5, on_step=each_step)
        return trainer.model.get_weights()

    if stop:
        with pytest.raises(KeyboardInterrupt):
            program(tmp_path / "run", stop)
    else:
        program(tmp_path / "run")
    assert_identical(program(tmp_path / "run"), program(tmp_path / "unbroken"))


def test_restore_takes_the_rate_that_was_set_unless_the_trainer_has_its_own(tmp_path):
    trainer, path = make(), tmp_path / "run"
    trainer.optimizer.rate = 0.003
    trainer.checkpoint(path)
    for given, expected in ((0.1, 0.003), (0.5, 0.5)):
        (other := make(given)).restore(path)
        assert other.optimizer.rate == expected
    trainer.optimizer.rate = schedule = dn.optim.cosine_decay(0.1, 9)
    trainer.checkpoint(path)
    with pytest.raises(ValueError, match="set to the schedule cosine_decay"):
        make().restore(path)
    (other := make()).optimizer.rate = schedule
    other.restore(path)


def test_reset_forgets_a_gradient_that_was_never_applied():
    model = dn.Model(nn.Sequential(nn.BatchNorm(), nn.Dropout(0.5), nn.Dense(1)), dn.Input(2))
    trainer, before = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1)), model.get_weights()
    _, first = trainer.gradient(X + 9, Y)
    trainer.reset()
    assert_identical(trainer.gradient(X + 9, Y)[1], first)
    trainer.reset()
    trainer.apply_gradient(0 * first)
    assert_identical(model.get_weights(), before)
