"""Short forms of the examples, and the code in the manual."""

import re
import subprocess
import sys
import time

import numpy as np
import pytest
from gpus import environment
from support import ROOT, assert_close, assert_identical, mpiexec, peer, run_python, shared

import dunnock as dn


def example(name, folder, *options):
    return [
        ROOT / "examples" / f"{name}.py",
        "--data",
        shared("data"),
        "--output",
        folder,
        *options,
    ]


def figure(result, label):
    return float(re.search(label + r"[^:]*: ([\d.]+)", result.stdout)[1])


@pytest.mark.slow
def test_mnist(tmp_path):
    assert figure(run_python(*example("mnist", tmp_path)), "Test accuracy") >= 97.2
    assert dn.load(tmp_path / "mnist.safetensors").predict(np.zeros((1, 28, 28))).shape == (1, 10)


@pytest.mark.slow
def test_mnist_with_convolutions(tmp_path):
    result = run_python(*example("mnist", tmp_path, "--cnn", "--limit", 4000, "--epochs", 1))
    assert figure(result, "Test accuracy") >= 88


@pytest.mark.slow
def test_vowels(tmp_path):
    assert figure(run_python(*example("vowels", tmp_path)), "Test accuracy") >= 94


@pytest.mark.slow
def test_vowels_with_a_transformer(tmp_path):
    result = run_python(*example("vowels", tmp_path, "--transformer", "--epochs", 10))
    assert figure(result, "Test accuracy") >= 92


@pytest.mark.slow
def test_cora(tmp_path):
    assert abs(figure(run_python(*example("cora", tmp_path)), "Test accuracy") - 81.5) <= 1.5


@pytest.mark.slow
def test_gpt(tmp_path):
    result = run_python(*example("gpt", tmp_path, "--steps", 40, "--limit", 5000))
    assert figure(result, "Loss on the last tenth") < 3.7  # An untrained model gives 4.2.
    assert len(result.stdout.partition("ROMEO:")[2]) > 390


@pytest.mark.slow
def test_finetune(tmp_path):
    hub = peer("huggingface_hub")
    if not hub.try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"):
        pytest.skip("needs timm/resnet18.a1_in1k, which examples/finetune.py downloads")
    run_python(*example("finetune", tmp_path, "--limit", 20, "--size", 32), HF_HUB_OFFLINE=1)
    ours, theirs = (
        peer("torch").load(tmp_path / f"resnet18-{n}.pt") for n in ("dunnock", "pytorch")
    )
    for name in ("fc.bias", "layer4.1.bn2.running_var"):
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_addition():
    assert figure(run_python(ROOT / "examples/addition.py"), "Sums") >= 99


@pytest.mark.slow
def test_text(tmp_path):
    result = run_python(*example("text", tmp_path, "--limit", 300_000, "--epochs", 1))
    assert figure(result, "Loss on the last 5%") < 2.8  # The letters' frequencies alone give 3.3.
    assert len(result.stdout.partition("ROMEO:")[2]) > 400


@pytest.mark.slow
def test_speech(tmp_path):
    result = run_python(*example("speech", tmp_path, "--epochs", 5))
    assert figure(result, "Label error rate") < 40
    heard = run_python(*example("speech", tmp_path, "--transcribe", tmp_path / "spoken.wav")).stdout
    assert heard.strip() == result.stdout.partition("heard")[2].strip() != ""


@pytest.mark.slow
def test_resnet_is_killed_and_resumes(tmp_path):
    def command(folder):
        return example("resnet", tmp_path / folder, "--depth", 8, "--limit", 192, "--epochs", 4)

    run_python(*command("whole"))
    with subprocess.Popen([sys.executable, *map(str, command("killed"))]) as child:
        while child.poll() is None and not (tmp_path / "killed/resnet-8.checkpoint").exists():
            time.sleep(0.01)
        child.kill()
    assert not (tmp_path / "killed/resnet-8.safetensors").exists()
    assert "Epoch 1/4" not in run_python(*command("killed")).stderr
    whole, resumed = (
        dn.load(tmp_path / name / "resnet-8.safetensors") for name in ("whole", "killed")
    )
    assert_identical(resumed.get_weights(), whole.get_weights())
    assert len(list((tmp_path / "killed").glob("*.png"))) == 3


@pytest.mark.gpu
@pytest.mark.slow
def test_resnet_on_a_gpu_follows_the_cpu(tmp_path):
    options = "--depth", 8, "--limit", 4, "--epochs", 1
    run_python(*example("resnet", tmp_path / "cpu", *options))
    run_python(*example("resnet", tmp_path / "gpu", *options, "--backend", "cuda"), **environment())
    ours, theirs = (dn.load(tmp_path / name / "resnet-8.safetensors") for name in ("gpu", "cpu"))
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-3)
    assert len(list((tmp_path / "gpu").glob("*.png"))) == 3


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual(page, tmp_path, monkeypatch):
    """Its Python runs, and its links lead somewhere."""
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "manual"}
    if "\nimport torch\n" in text:
        peer("torch")
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if "mpi4py" in block:
            result = mpiexec(2, "-c", block)
            assert result.returncode == 0, result.stderr
            continue
        exec(compile(block, page.name, "exec"), namespace)
    prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
