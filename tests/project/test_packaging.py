"""Installed outside the checkout, the package trains and predicts."""

import shutil
import subprocess

import pytest
from support import ROOT, program, run_python

SCRIPT = """
import sys, numpy as np, dunnock as dn
x = np.linspace(-1, 1, 64)[:, None]
model = dn.Model(dn.nn.Dense(1), dn.Input(1))
dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.3)).fit(x, 2 * x + 1, epochs=50, progress=False)
heavy = {"torch", "jax", "scipy", "matplotlib", "pandas", "onnx", "sklearn"} & set(sys.modules)
print(dn.__file__, round(float(model.predict_one([3])[0]), 2), len(heavy))
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_works(source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run_python("-m", "build", "--wheel", "--no-isolation", cwd=project)
        [wanted] = (project / "dist").glob("*.whl")
    else:
        git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            subprocess.run([*git, *command], cwd=project, check=True, capture_output=True)
        wanted = f"git+{project.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run_python("-m", "pip", "install", *offline, "--target", site, wanted, cwd=tmp_path)

    result = run_python("-c", SCRIPT, cwd=tmp_path, PYTHONPATH=site)
    assert result.stdout == f"{site / 'dunnock' / '__init__.py'} 7.0 0\n"
    assert (site / "dunnock/py.typed").exists()
