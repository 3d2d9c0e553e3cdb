"""Short forms of the examples that use second derivatives."""

import re

import pytest
from support import peer, run_python, shared

import dunnock as dn
from dunnock import nn

pytestmark = pytest.mark.slow


def test_poisson(tmp_path):
    peer("matplotlib")
    printed = run_python("examples/poisson.py", "--output", tmp_path, "--steps", 25).stdout
    assert float(re.search(r"([\d.]+)%", printed)[1]) < 1
    assert (tmp_path / "poisson.png").exists()


def test_autoencoder(tmp_path):
    peer("matplotlib")
    options = "--data", shared("data"), "--output", tmp_path, "--limit", 100, "--steps", 12
    printed = run_python("examples/autoencoder.py", *options).stdout
    errors = [float(error) for error in re.findall(r"test error ([\d.]+)", printed)]
    assert len(errors) == 2
    assert max(errors) < 80  # An untrained network's is 182, and the mean image's about 50.
    assert (tmp_path / "autoencoder.png").exists()


def test_eigenvalues(tmp_path):
    net = nn.Sequential(nn.MelSpectrogram(8000, window=200, hop=80, bands=26), nn.Dense(11))
    model = dn.Model(net, dn.Input((), sequence=True), seed=0)
    model.save(tmp_path / "speech.safetensors")
    options = "--data", shared("data"), "--output", tmp_path, "--limit", 2, "--count", 1
    printed = run_python("examples/eigenvalues.py", *options).stdout
    # The two matrices are one, since this network is linear in its weights.
    hessian, gauss_newton = map(float, re.findall(r": (\S+) \(relative", printed))
    assert abs(hessian - gauss_newton) < 2e-3 * hessian
