"""Files that earlier releases wrote open whole, and give what they gave then."""

import json
import shutil
from pathlib import Path

import pytest
from golden import cases, write
from support import assert_agrees

import dunnock as dn
from dunnock.formats import archive, vocabulary
from dunnock.ops.elementwise import DEFINITIONS, Elementwise

FILES = sorted(cases.FOLDER.glob("version-*/*.safetensors"))
PRESENT = cases.FOLDER / f"version-{archive.FORMAT_VERSION}"


@pytest.mark.filterwarnings("error:The checkpoint is from another release")
@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_file_gives_its_stored_results(path, backend, tmp_path):
    actual = cases.results(Path(shutil.copy(path, tmp_path)), backend)
    assert_agrees(actual, json.loads(path.with_suffix(".json").read_text()))


def test_the_present_version_has_every_kind_of_file_and_every_op():
    kinds = {path.stem.partition("-")[0] for path in PRESENT.glob("*.safetensors")}
    assert kinds == set(cases.RESULTS)
    graphs = [
        dn.load(path).internals.blueprint.graph for path in PRESENT.glob("model-*.safetensors")
    ]
    ops = [node.op for graph in graphs for node in graph.nodes]
    assert set(map(type, ops)) == set(vocabulary.OPS)
    assert {op.function for op in ops if isinstance(op, Elementwise)} == set(DEFINITIONS)


def test_the_stored_run_stopped_within_an_epoch_and_ends_as_an_unbroken_one():
    trainer = cases.trainer("numpy")
    trainer.restore(PRESENT / "trainer.safetensors")
    assert (trainer.history.epochs, trainer.updates) == (1, 6)  # An epoch has four batches.
    unbroken = cases.plain(cases.run_results(cases.trainer("numpy", trainer.model.seed), None))
    stored = json.loads((PRESENT / "trainer.json").read_text())
    assert_agrees(unbroken | {"tag": "golden"}, stored)


def test_the_writer_refuses_to_overwrite(tmp_path):
    with pytest.raises(SystemExit, match="exists"):
        write.write(tmp_path)
    assert not list(tmp_path.iterdir())
