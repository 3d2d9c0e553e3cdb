"""The project's commands, on any system: `python tasks.py demo`. `make demo` is the same.

Each sets up what it needs in .venv, or in the folder that VENV names. Any further arguments go to
the command's last program.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / os.environ.get("VENV", ".venv")
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
# `install` leaves bytecode to the first import, and the tests start hundreds of interpreters.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def run(program, *arguments):
    if status := subprocess.call([BIN / program, *arguments], cwd=ROOT):
        sys.exit(status)


def install(*extras):
    """Install each extra that hasn't been since pyproject.toml last changed."""
    if not shutil.which("pip", path=BIN):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    for extra in extras:
        stamp = VENV / f"has-{extra}"
        if not stamp.exists() or stamp.stat().st_mtime < (ROOT / "pyproject.toml").stat().st_mtime:
            print(f"Installing dunnock[{extra}] in {VENV.name}.", file=sys.stderr)
            # Bytecode for the modules that are never imported would take time and space.
            run("python", "-m", "pip", "install", "--quiet", "--no-compile", "-e", f".[{extra}]")
            stamp.touch()


def demo(*arguments):
    """Train on scikit-learn's handwritten digits, and save the model."""
    install("demo")
    run("python", "-m", "dunnock", "demo", *arguments)


def test(*arguments):
    """Run the tests, or with `-m slow` the longest. Those that lack a peer or data are skipped."""
    install("test")
    run("python", "-m", "pytest", "-q", "-n", "2", "-m", "not slow", *arguments)


def lint():
    """Run ruff, mypy and import-linter, and build the manual as a site in build/site."""
    install("test", "lint")
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")
    run("lint-imports")
    run("mkdocs", "build")


def docs():
    """Rewrite the API reference from the docstrings."""
    install("all")
    run("python", "docs/reference.py")


def peers():
    """Install PyTorch, JAX, ONNX Runtime and the others that tests and benchmarks compare with."""
    install("test", "peers")


def bench(*arguments):
    """Time dunnock beside its peers. `--help` lists the suites."""
    peers()
    run("python", "-m", "benchmarks", *arguments)


def gpu(*arguments):
    """Test the CUDA back end on a real device, and time it beside PyTorch and JAX."""
    if not (driver := shutil.which("nvidia-smi")) or subprocess.call([driver, "--list-gpus"]):
        sys.exit("This needs an NVIDIA GPU and its driver, and nvidia-smi finds none.")
    install("test-gpu")
    os.environ.pop("SIMULATED_GPU", None)
    try:
        run("python", "-m", "pytest", "-q", "-m", "gpu", "-n", "auto", "--maxprocesses=8")
    finally:  # The timings are worth having after a failed test too.
        run("python", "-m", "benchmarks", "gpu", *arguments)


def clean():
    """Remove the environment, and whatever was built."""
    for folder in (VENV, ROOT / "dist", ROOT / "build"):
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (demo, test, lint, docs, peers, bench, gpu, clean)}
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit("\n".join([__doc__, *(f"{name:8}{task.__doc__}" for name, task in tasks.items())]))
    tasks[sys.argv[1]](*sys.argv[2:])
