"""Files that earlier releases wrote open whole, and give what they gave then."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors
from golden import cases, write
from support import assert_agrees

import dunnock as dn
from dunnock.formats import serialize
from dunnock.ops.elementwise import DEFINITIONS, Elementwise, Mark

FILES = sorted(cases.FOLDER.glob("version-*/*.safetensors"))
MODELS = [path for path in FILES if path.stem.startswith("model-")]


@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_file_gives_its_stored_results(path, backend, tmp_path):
    actual = cases.results(Path(shutil.copy(path, tmp_path)), backend)
    assert_agrees(actual, json.loads(path.with_suffix(".json").read_text()))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_model_is_saved_in_the_lowest_version_that_has_its_ops(path, tmp_path):
    dn.load(path).save(tmp_path / path.name)
    for each in (path, tmp_path / path.name):
        with safetensors.safe_open(each, "numpy") as file:
            assert f"version-{file.metadata()['version']}" == path.parent.name


def test_every_kind_of_file_and_every_op_is_stored():
    assert {path.stem.partition("-")[0] for path in FILES} == set(cases.RESULTS)
    graphs = [dn.load(path).internals.blueprint.graph for path in MODELS]
    ops = [node.op for graph in graphs for node in graph.nodes]
    assert set(map(type, ops)) == {*serialize.OPS, Mark}
    assert {op.function for op in ops if isinstance(op, Elementwise)} == set(DEFINITIONS)


def test_the_stored_run_stopped_within_an_epoch_and_ends_as_an_unbroken_one():
    trainer = cases.trainer("numpy")
    trainer.restore(cases.FOLDER / "version-1/trainer.safetensors")
    assert (trainer.history.epochs, trainer.updates) == (1, 6)  # An epoch has four batches.
    unbroken = cases.plain(cases.run_results(cases.trainer("numpy", trainer.model.seed), None))
    stored = json.loads((cases.FOLDER / "version-1/trainer.json").read_text())
    assert_agrees(unbroken | {"tag": "golden"}, stored)


def test_the_writer_adds_files_and_overwrites_none(tmp_path):
    (tmp_path / "model-steps.safetensors").write_text("old")
    write.write(tmp_path, write.saving(write.dense, write.steps))
    assert (tmp_path / "model-steps.safetensors").read_text() == "old"
    assert [path.name for path in tmp_path.glob("*.json")] == ["model-dense.json"]
