"""Saving and loading models."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
from support import assert_close, assert_identical, mlp, run_python, sequences

import dunnock as dn
from dunnock import nn
from dunnock.formats import native, serialize
from dunnock.ops.primitive import Primitive


def varied_model(**options):
    net = nn.Sequential(
        nn.Embedding(7, 5, name='"ids"\n表'),
        nn.Conv1d(6, 2, padding="same"),
        nn.BatchNorm(),
        nn.Dropout(0.3),
        nn.Bidirectional(nn.LSTM(3, learn_initial=True), nn.GRU(3)),
        nn.MaxOverTime(),
        nn.Dense(2),
    )
    return dn.Model(net, dn.Input((), dtype="int32", sequence=True), seed=5, **options)


IDS, LABELS = [[1, 2, 6], [], [0]], [0, 1, 1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_a_loaded_model_predicts_and_trains_alike(path):
    model = varied_model()
    model.metadata = {"classes": ["yes", "nein ✓"], "version": 2}
    model.save(path)
    loaded = dn.load(path)
    assert (loaded.metadata, loaded.inputs, loaded.summary()) == (
        model.metadata,
        model.inputs,
        model.summary(),
    )
    for each in (model, loaded):
        dn.Trainer(each, dn.losses.cross_entropy, dn.optim.adam()).step(IDS, LABELS)
    assert_identical(loaded.get_weights(), model.get_weights())
    assert_identical(loaded.predict(IDS), model.predict(IDS))


def test_loading_in_another_type_and_back_end(path):
    model = varied_model()
    model.save(path)
    wide = dn.load(path, dtype="float64", backend="numpy")
    assert wide.predict(IDS).dtype == np.float64
    assert_close(wide.predict(IDS), model.predict(IDS))


def test_the_weights_are_plain_safetensors(path):
    model = dn.Model(mlp(3, 2), dn.Input(4))
    model.save(path)
    found = safetensors.numpy.load_file(path)
    assert_identical({name: found[name] for name in model.get_weights()}, model.get_weights())


def test_a_new_process_needs_none_of_the_code(path, rng):
    class Odd(nn.Layer):
        def forward(self, a, b):
            return {"y": (dn.sin(a * self.weight("w", 3, "glorot")), dn.sum_steps(b) + a)}

    model = dn.Model(Odd(), {"a": dn.Input(3), "b": dn.Input(3, sequence=True)})
    model.save(path)
    x = {"a": np.ones((2, 3)).tolist(), "b": [each.tolist() for each in sequences(rng, [2, 1], 3)]}
    outputs = f"dunnock.load({str(path)!r}).predict({x})['y']"
    script = f"import dunnock; print([y.tolist() for y in {outputs}])"
    assert json.loads(run_python("-c", script).stdout) == [
        y.tolist() for y in model.predict(x)["y"]
    ]


def test_another_models_live_weights_are_saved_as_they_are(path):
    inner = dn.Model(mlp(3), dn.Input(2))
    outer = dn.Model(nn.Sequential(inner, nn.Dense(1)), dn.Input(2))
    outer.save(path)
    expected = outer.predict([[1, 2]])
    inner.set_flat(inner.get_flat() + 1)
    assert_identical(dn.load(path).predict([[1, 2]]), expected)
    assert outer.predict([[1, 2]]) != expected


def test_every_primitive_is_in_the_vocabulary():
    def leaves(op):
        return {op, *(found for child in op.__subclasses__() for found in leaves(child))}

    public = {op for op in leaves(Primitive) if "name" in vars(op) and ".ops." in op.__module__}
    # A variable is saved as a constant, a mark as a copy, and a rounded product as a plain one. The
    # others appear only later: in a trainer's step, or on the way to a back end.
    unsaved = {"variable", "mark", "rounded_contract", "first_places"}
    unsaved |= {"integer_contract", "round_to_byte", "flip_bits", "largest_byte"}
    assert {op.name for op in public - set(serialize.OPS)} == unsaved


def test_any_damage_is_noticed(path, rng):
    dn.Model(mlp(3, 2), dn.Input(4), seed=0).save(path)
    whole = path.read_bytes()
    damaged = [whole[:size] for size in (0, 7, 100, len(whole) - 1)] + [whole + b"\0"]
    for place in rng.choice(len(whole), 300, replace=False):
        damaged.append(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
    for contents in damaged:
        path.write_bytes(contents)
        with pytest.raises(dn.FileFormatError, match=path.name):
            dn.load(path)


def test_other_files_are_named_for_what_they_are(path, monkeypatch):
    with pytest.raises(FileNotFoundError):
        dn.load(path)
    safetensors.numpy.save_file({"w": np.ones(2)}, path)
    with pytest.raises(ValueError, match="dunnock didn't write it"):
        dn.load(path)
    with monkeypatch.context() as later:
        later.setattr(native, "version_needed", lambda *_: 99)
        varied_model().save(path)
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        dn.load(path)
    with pytest.raises(ValueError, match=r"ends in .*\.safetensors"):
        varied_model().save(path.with_suffix(".pt"))


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    model = varied_model()
    model.save(path)
    before = path.read_bytes()
    model.metadata["array"] = np.ones(2)
    with pytest.raises(ValueError, match="JSON"):
        model.save(path)
    model.metadata = {"new": True}
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
