"""Which checkpoints a trainer takes: its own network's, however written, and no other's."""

import tracemalloc

import pytest
from support import assert_identical

import dunnock as dn
from dunnock import nn
from dunnock.formats.archive import read_archive, write_archive


def around(middle, sequence=False):
    first, last = nn.Dense(4, name="first"), nn.Dense(4, name="last")
    return dn.Model(lambda x: last(middle(first(x))), dn.Input(4, sequence=sequence))


def first_order(model):
    return dn.Trainer(model, dn.losses.mse, dn.optim.adam())


CRITIC = around(dn.tanh)
PAIRS = {
    "activation": lambda: (around(dn.relu), around(dn.tanh)),
    "slope": lambda: (around(dn.relu), around(dn.leaky_relu)),
    "ceiling": lambda: (around(dn.relu), around(lambda x: dn.clip(x, 0, 6))),
    "residual": lambda: (around(dn.tanh), around(lambda x: x + dn.tanh(x))),
    "epsilon": lambda: (around(nn.LayerNorm()), around(nn.LayerNorm(epsilon=1e-3))),
    "sequence": lambda: (around(dn.relu), around(dn.relu, True)),
    "gates": lambda: (around(nn.GRU(4), True), around(nn.GRU(4, reset_before=True), True)),
    "wide window": lambda: [
        around(nn.Sequential(nn.Conv1d(4, 9), f), True) for f in (dn.relu, dn.tanh)
    ],
    "pooled away": lambda: [
        around(nn.Sequential(nn.MaxPool1d(8), nn.MaxPool1d(8), f), True) for f in (dn.relu, dn.tanh)
    ],
    "dilation": lambda: [
        around(nn.Conv1d(4, 2, dilation=n, padding="causal"), True) for n in (64, 128)
    ],
    "sampling": lambda: [
        around(lambda x, f=f: f(x + dn.random.normal(x.shape))) for f in (dn.relu, dn.tanh)
    ],
    "inner model": lambda: [around(lambda x, f=f: f(CRITIC(x))) for f in (dn.relu, dn.tanh)],
    "ids": lambda: [
        dn.Model(nn.Sequential(nn.Embedding(5, 4), f), dn.Input((), dtype="int32"))
        for f in (dn.relu, dn.tanh)
    ],
}


@pytest.mark.parametrize("learner", [first_order, lambda m: dn.HessianFree(m, dn.losses.mse)])
@pytest.mark.parametrize("difference", PAIRS)
def test_a_checkpoint_of_the_same_shapes_but_another_network_is_refused(
    difference, learner, tmp_path
):
    ours, theirs = PAIRS[difference]()
    before = ours.get_weights()
    learner(theirs).checkpoint(tmp_path / "run")
    with pytest.raises(ValueError, match="from another model"):
        learner(ours).restore(tmp_path / "run")
    assert_identical(ours.get_weights(), before)


def test_a_checkpoint_fits_the_same_network_however_it_is_written(tmp_path):
    path, critic = tmp_path / "run", around(dn.tanh)
    for written, read in [(dn.silu, lambda x: x / (1 + dn.exp(-x))), (critic, critic)]:
        theirs, ours = around(written), around(read)
        first_order(theirs).checkpoint(path)
        critic.set_flat(critic.get_flat() + 1)
        first_order(ours).restore(path)
        assert_identical(ours.get_weights(), theirs.get_weights())


def test_a_checkpoint_with_only_an_outline_still_opens(tmp_path):
    theirs, ours, path = around(dn.relu), around(dn.relu), tmp_path / "run"
    first_order(theirs).checkpoint(path)
    with read_archive(path, "checkpoint") as (description, arrays):
        del description["model"]["response"], description["model"]["sequence inputs"]
    write_archive(path, "checkpoint", description, arrays)
    first_order(ours).restore(path)
    assert_identical(ours.get_weights(), theirs.get_weights())


def test_renaming_a_layers_class_changes_nothing(tmp_path):
    theirs, ours = around(nn.LayerNorm()), around(type("Renamed", (nn.LayerNorm,), {})())
    first_order(theirs).checkpoint(tmp_path / "run")
    first_order(ours).restore(tmp_path / "run")
    assert_identical(ours.get_weights(), theirs.get_weights())


def test_another_releases_checkpoint_is_held_to_the_same_test(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("dunnock.training.checkpoints.identity.VERSION", "0.0.1")
        first_order(around(dn.relu)).checkpoint(tmp_path / "run")
    first_order(around(dn.relu)).restore(tmp_path / "run")
    with pytest.raises(ValueError, match=r"another model.*'last' gives other values"):
        first_order(around(dn.tanh)).restore(tmp_path / "run")


def test_dropout_before_a_draw_changes_nothing(tmp_path):
    def sampling(rate):
        return around(nn.Sequential(nn.Dropout(rate), lambda x: x + dn.random.normal(x.shape)))

    first_order(sampling(0.5)).checkpoint(tmp_path / "run")
    first_order(ours := sampling(0)).restore(tmp_path / "run")
    assert ours.predict([[0] * 4]).shape == (1, 4)


def test_a_large_table_is_checkpointed_without_a_copy(tmp_path):
    model = dn.Model(nn.Embedding(2**17, 32), dn.Input((), dtype="int32"))
    trainer = first_order(model)
    tracemalloc.start()
    trainer.checkpoint(tmp_path / "run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.get_flat().nbytes / 8
