"""A file with a correct checksum and wrong contents is refused by name, or works."""

import json
import random

import numpy as np
import pytest
from golden import cases
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close

import dunnock as dn
from dunnock.formats import archive, native
from dunnock.formats.kann.file import INPUT, OUTPUT, VARIABLE, Code, Entry, serialise
from dunnock.ops.sequences import StepWindows
from fuzz import kann, saved
from fuzz.choices import Choices


@pytest.mark.parametrize(
    ("target", "works"),
    [(saved.model, "compared"), (saved.checkpoint, "resumed"), (kann.model, "compared")],
    ids=["model", "checkpoint", "kann"],
)
@pytest.mark.slow
def test_edited_files(target, works, tmp_path):
    outcomes = set()

    # Hypothesis's own bytes are mostly zeros, which would make the same few edits.
    @settings(max_examples=200)
    @given(st.integers(0, 2**32))
    def check(seed):
        outcomes.add(target(Choices(random.Random(seed).randbytes(200)), tmp_path))

    check()
    assert outcomes >= {"refused", works}


def edited(name, old, new, path):
    """A stored file with `old` replaced in its description or, if `new` is an array, its arrays."""
    kind, text, arrays = saved.contents(saved.SEEDS / f"{name}.safetensors")
    if isinstance(new, np.ndarray):
        assert old in arrays
        arrays = arrays | {old: new}
    else:
        assert old in text
        text = text.replace(old, new)
    archive.write_archive(path, kind, json.loads(text), arrays)
    return path


ROWS = '{"is":"samples","count":null}'
UNKNOWN = f'{{"is":"steps","source":"other","samples":{ROWS},"resizes":[]}}'


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"count":null', '"count":4', "can't take"),
        (f'"count","rows":{ROWS}', f'"count","rows":{UNKNOWN}', "No input gives the lengths"),
        (f'"count","rows":{ROWS}', '"count","rows":{"is":"samples","count":9}', "mix batches"),
        (f'"count","rows":{ROWS}', f'"count","rows":{2**70}', "out of range"),
        ('"seed":1', '"seed":-1', "A seed is"),
        ('"outputs":0', '"outputs":0.0', "that are named for it"),
        ('"inputs":null', '"inputs":[]', "that are named for it"),
        ('["head","Dense"]', '["0","Dense"]', "that are named for it"),
        ("head.bias", np.zeros(2, "int32"), "aren't all float32"),
        ("head.bias", np.zeros(2, "float16"), "holds float16"),
    ],
)
def test_an_inconsistent_model_is_refused(old, new, cause, tmp_path):
    with pytest.raises(dn.FileFormatError, match=f"edited.*{cause}"):
        dn.load(edited("model-dense", old, new, tmp_path / "edited.safetensors"))


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("trainer", "run/totals", np.zeros(3), "run is damaged"),
        ("trainer", "run/totals", np.full((2, 2), np.inf), "run is damaged"),
        ("trainer", "run/best/3.bias", np.zeros(3, "float32"), "Expected shape"),
        ("trainer", "optimizer/updates", np.array(-1), "where a count belongs"),
        ("trainer", "weights/3.bias", np.zeros(2, "int32"), "int32"),
        ("trainer", '"epoch_start":4', '"epoch_start":-4', "where a count belongs"),
        ("trainer", '"best_epoch":1', '"best_epoch":"1"', "history is damaged"),
        ("hessian_free", '{"damping":', '{"damping":NaN,"was":', "damping is nan"),
    ],
)
def test_an_inconsistent_checkpoint_is_refused(name, old, new, cause, tmp_path):
    with pytest.raises(dn.FileFormatError, match=f"edited.*{cause}"):
        getattr(cases, name)("numpy").restore(edited(name, old, new, tmp_path / "edited"))


def test_a_boolean_constant_holds_zeros_and_ones(tmp_path):
    record = dn.Model(lambda x: dn.where(np.array([True]), x, 0), dn.Input(1)).internals.record({})
    text = json.dumps(native.describe(record)).replace('"AQ=="', '"Ag=="')
    archive.write_archive(tmp_path / "model.safetensors", "model", json.loads(text), {})
    with pytest.raises(dn.FileFormatError, match="0 or 1"):
        dn.load(tmp_path / "model.safetensors")


def test_deep_nesting_is_neither_written_nor_read(tmp_path, monkeypatch):
    model, path = dn.Model(dn.tanh, dn.Input(1)), tmp_path / "model.safetensors"
    model.metadata = {"deep": json.loads("[" * 600 + "]" * 600)}
    with pytest.raises(ValueError, match="nest less than"):
        model.save(path)
    with monkeypatch.context() as lax:
        lax.setattr(archive, "MAXIMUM_DEPTH", 1000)
        model.save(path)
    with pytest.raises(dn.FileFormatError, match="nest less than"):
        dn.load(path)


def test_an_empty_slice_of_a_kann_weight_is_refused(tmp_path):
    entries = [
        Entry(shape=(1, 2), role=INPUT),
        Entry(shape=(2,), flags=VARIABLE, values=np.ones(2)),
        Entry(Code.SLICE, (1,), aux=(0, 1, 1)),
        Entry(Code.ADD, (0, 2), role=OUTPUT),
    ]
    (tmp_path / "model.kan").write_bytes(serialise(entries))
    with pytest.raises(dn.FileFormatError, match=r"Node 2 .* is empty"):
        dn.load(tmp_path / "model.kan")


def test_windows_that_are_stored_and_multiplied():
    def net(x):
        windows = StepWindows(x.rows, 2, 1, 1, 1, 0)(x)
        return windows, dn.einsum("nic,icf->nf", windows, cases.waves(2, 2, 3))

    models = [dn.Model(net, dn.Input(2, sequence=True), backend=b) for b in ("native", "numpy")]
    assert_close(*(model.predict(cases.batch_for(model.inputs)) for model in models))
