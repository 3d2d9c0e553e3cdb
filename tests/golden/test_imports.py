"""Checkpoints of the models that 0.2.0 imported from ONNX go on training."""

import json
import shutil

import numpy as np
import pytest
from golden import cases, imports
from support import assert_close, peer


@pytest.fixture(autouse=True)
def needs_onnx():
    peer("onnx")


@pytest.mark.parametrize("name", imports.TRAINERS)
def test_a_checkpoint_of_an_import_resumes(name, tmp_path):
    path = shutil.copy(imports.FOLDER / f"{name}.checkpoint", tmp_path)
    stored = json.loads((imports.FOLDER / f"{name}.json").read_text())
    (restored := imports.TRAINERS[name]()).restore(path)
    assert_close(restored.model.predict(cases.X), np.float32(stored["outputs"]))
    assert restored.updates == stored["updates"]

    trainer = imports.TRAINERS[name]()
    losses = np.array(imports.fit(trainer, path, 4)["loss"])
    same = 4 if name == "plain" else 2  # The others now train other tensors.
    assert_close(losses[:same], np.array(stored["losses"][:same]), 1e-5)
    assert len(losses) == 4
    changed = {each.removeprefix("base.") for each in trainer.model.compare(restored.model)}
    if name == "hessian_free":  # Its best epoch is the first, whose weights come back.
        assert changed == {"mean", "deviation", "head", "bias"}
    elif name != "plain":
        assert {"kernel", "shift"} <= changed and "mean" not in changed
    imports.TRAINERS[name]().restore(path)


@pytest.mark.parametrize("edit", [("Tanh", "Sigmoid"), ("0.3, -0.7", "0.4, -0.7")])
def test_a_checkpoint_of_another_file_is_refused(edit):
    trainer = imports.adam(imports.imported(imports.MIXED.replace(*edit)))
    with pytest.raises(ValueError, match="another model"):
        trainer.restore(imports.FOLDER / "mixed.checkpoint")
