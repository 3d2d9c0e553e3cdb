"""The examples' downloads, from local files in the formats that the public sources have."""

import importlib
import io
import tarfile
import zipfile

import numpy as np
import pytest
from support import ROOT, assert_identical, run_python, shared


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    module = importlib.import_module("data")
    monkeypatch.setattr(module, "DOWNLOADS", tmp_path / "downloads")
    monkeypatch.setattr(module, "SOURCES", {n: (tmp_path / n).as_uri() for n in module.SOURCES})
    return module


def test_a_download_is_kept_and_a_failure_says_what_to_do(data, tmp_path):
    with pytest.raises(SystemExit, match=r"Can't download .* Give --data"):
        data.shakespeare(None)
    (tmp_path / "text").write_text("To be")
    assert data.shakespeare(None) == "To be"
    (tmp_path / "text").unlink()
    assert data.shakespeare(None) == "To be"


def test_cifar10_as_published(data, tmp_path, rng):
    images, labels = rng.integers(0, 256, (2, 32, 32, 3), np.uint8), np.uint8([7, 1])
    records = b"".join(
        bytes([y]) + x.transpose(2, 0, 1).tobytes() for x, y in zip(images, labels, strict=True)
    )
    with tarfile.open(tmp_path / "cifar10", "w:gz") as archive:
        for name, contents in {
            "data_batch_2.bin": records,
            "batches.meta.txt": b"cat\ndog\n\n",
        }.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    *found, classes = data.cifar10(None, "train-2")
    assert_identical(found, [images, labels])
    assert classes == ["cat", "dog"]


def test_cora_as_published(data, tmp_path):
    files = {"content": b"31\t0\t1\tTheory\n7\t1\t1\tCase_Based\n", "cites": b"7\t31\n31\t7\n"}
    with tarfile.open(tmp_path / "cora", "w:gz") as archive:
        for name, contents in files.items():
            member = tarfile.TarInfo(f"cora/cora.{name}")
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    assert {name: array.tolist() for name, array in data.cora(None).items()} == {
        "words": [[0, 1], [1, 1]],
        "labels": [1, 0],
        "edges": [[0, 1], [1, 0]],
        "train": [1, 0],
        "test": [],
    }


def test_vowels_as_published(data, tmp_path):
    with zipfile.ZipFile(tmp_path / "vowels", "w") as archive:
        archive.writestr("ae.test", "1 2 \n3 4 \n\n5 6 \n7 8 \n9 0 \n\n")
        archive.writestr("size_ae.test", "0 1 0 0 0 0 0 0 1\n")
    x, y = data.vowels(None, "test")
    assert (x.lengths.tolist(), x[1][0].tolist(), y.tolist()) == ([2, 3], [5, 6], [1, 8])


@pytest.mark.slow
def test_diffusion_learns_and_draws(tmp_path):
    options = "--data", shared("data"), "--output", tmp_path, "--steps", 100
    result = run_python(ROOT / "examples" / "diffusion.py", *options)
    assert float(result.stdout.split()[5]) < 0.45  # Predicting zero gives 0.96.
    assert (tmp_path / "digits.png").stat().st_size
