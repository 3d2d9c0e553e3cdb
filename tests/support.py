"""What the tests share: their data, their peers, and the two checkers."""

import functools
import gc
import importlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import hypothesis
import numpy as np
import pytest

import dunnock as dn
from dunnock import nn
from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cpu.pipeline import compile_graph
from dunnock.formats.archive import read_archive
from dunnock.graph import tree
from dunnock.runtime.native import llvm

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX: fork, signals or links")


def missing(what):
    """`.ci/run` installs everything, so there a missing piece is a failure and not a skip."""
    (pytest.fail if os.environ.get("DUNNOCK_SKIP_NOTHING") else pytest.skip)(f"needs {what}")


def on_examples(count, *strategies):
    """As Hypothesis's `given`. The slow tests draw `count` examples, and the others half."""

    def decorate(check):
        @pytest.mark.parametrize("count", [count // 2, pytest.param(count, marks=pytest.mark.slow)])
        def test(count):
            hypothesis.settings(max_examples=count)(hypothesis.given(*strategies)(check))()

        return test

    return decorate


def shared(path):
    if not (SHARED / path).exists():
        missing(f"../shared/{path}")
    return SHARED / path


def peer(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        missing(f"{module}, from the `peers` extra")


def program(name):
    return shutil.which(name) or missing(f"the program {name}")


def run_python(*arguments, check=True, cwd=ROOT, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=280,
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def mpiexec(ranks, *arguments, **settings):
    """The launcher's own time limit ends every rank, so a hang fails and leaves nothing behind."""
    if not (launcher := Path(sys.executable).with_name("mpiexec")).exists():
        missing("MPICH, from the `mpich` extra")
    command = [launcher, "-n", ranks, sys.executable, *arguments]
    environment = os.environ | {"MPIEXEC_TIMEOUT": "240", "OPENBLAS_NUM_THREADS": "1"} | settings
    environment.pop("DUNNOCK_THREADS", None)
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environment)
    assert "TIMED OUT" not in result.stdout + result.stderr
    return result


def interrupted_at(count, call):
    """Send Ctrl-C at the `count`th line that `call` runs in dunnock. Was there such a line?"""
    lines, package = itertools.count(), str(Path(dn.__file__).parent)

    def each_line(frame, event, _):
        # Python itself never raises between the end of a `with` block and releasing its lock.
        leaving = frame.f_lineno < last.get(frame, 0)
        last[frame] = frame.f_lineno
        if event == "line" and not leaving and next(lines) == count:
            signal.raise_signal(signal.SIGINT)
        return each_line if frame.f_code.co_filename.startswith(package) else None

    before, last = sys.gettrace(), {}
    gc.disable()  # Other tests' garbage would add its finalisers' lines to those of `call`.
    sys.settrace(each_line)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
        gc.enable()
    assert next(lines) <= count, "The interrupt was lost."
    return False


def mlp(*widths):
    hidden = (layer for width in widths[:-1] for layer in (nn.Dense(width), dn.tanh))
    return nn.Sequential(*hidden, nn.Dense(widths[-1], name="head"))


def sequences(rng, lengths, *step):
    return [rng.standard_normal((length, *step)) for length in lengths]


def optimizer_state(trainer):
    """The optimizer's arrays, as a checkpoint holds them."""
    with tempfile.TemporaryDirectory() as folder:
        trainer.checkpoint(path := Path(folder, "run"))
        with read_archive(path, "checkpoint") as (_, saved):
            return {name: np.array(saved[name]) for name in saved if name.startswith("optimizer/")}


def state(trainer):
    return trainer.model.get_weights(), optimizer_state(trainer)


def updates_at_interrupts(trainer, fit, folder, *, every, state=state):
    """Interrupt `fit` at `every` so many lines, and check that each run resumes bit for bit."""
    start, path = folder / "start", folder / "run"
    trainer.checkpoint(start)
    fit = functools.partial(fit, checkpoint=path, progress=False)
    history, expected, updates = fit(), state(trainer), set()
    for count in range(0, 10**5, every):
        path.unlink()
        trainer.restore(start)
        if not interrupted_at(count, fit):
            break
        updates.add(trainer.updates)
        trainer.restore(start)
        assert fit() == history
        assert_identical(state(trainer), expected)
    return updates


def lowered_nodes(executable):
    """Its graph's nodes, once the compiler's passes for this processor have run."""
    compiled = compile_graph(Canonical(executable.graph).graph(), target=llvm.host())
    return compiled.lowered.nodes


def arrays(result):
    return [np.asarray(x.values if isinstance(x, dn.Ragged) else x) for x in tree.leaves(result)]


def assert_close(actual, expected, tolerance=None):
    """Equal in shape, and in value relative to the largest: 2e-5 in float32, 1e-11 in float64."""
    for ours, theirs in zip(arrays(actual), arrays(expected), strict=True):
        assert ours.shape == theirs.shape
        if ours.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
            continue
        relative = tolerance or (2e-5 if "float32" in (ours.dtype, theirs.dtype) else 1e-11)
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-3)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=relative * size)


def assert_identical(actual, expected):
    for ours, theirs in zip(arrays(actual), arrays(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def assert_matches_oracle(function, *arguments):
    oracle = dn.jit(function, backend="numpy", seed=0)(*arguments)
    for backend in ("guarded", "native"):
        ours = dn.jit(function, backend=backend, seed=0)(*arguments)
        assert [x.dtype for x in arrays(ours)] == [x.dtype for x in arrays(oracle)]
        assert_close(ours, oracle)


def with_derivatives(function):
    """A function of `(arguments, directions)` that gives `function`'s value and, for a scalar made
    from it, the gradient, the directional derivative, and the Hessian's product both ways."""

    def scalar(arguments):
        return sum(dn.sin(0.5 * y + 1).sum() for y in tree.leaves(function(*arguments)))

    def derivatives(arguments, directions):
        def slope(at):
            return dn.jvp(scalar, (at,), (directions,))[1]

        value, gradient = dn.value_and_grad(scalar)(arguments)
        return {
            "result": function(*arguments),
            "scalar": value,
            "gradient": gradient,
            "slope": slope(arguments),
            "forward over reverse": dn.jvp(dn.grad(scalar), (arguments,), (directions,))[1],
            "reverse over forward": dn.grad(slope)(arguments),
        }

    return derivatives


def _like(x, values):
    return dn.Ragged.from_values(values, x.lengths) if isinstance(x, dn.Ragged) else values


def assert_derivatives(function, *arguments, backend="numpy"):
    """Both modes, to the second order, against central differences. Arguments are float64."""
    rng, step = np.random.default_rng(1), 1e-6
    values = arrays(arguments)
    moves = [rng.standard_normal(x.shape) for x in values]
    directions = tuple(map(_like, arguments, moves))
    compiled = dn.jit(with_derivatives(function), backend=backend)

    def at(distance):
        moved = (x + distance * move for x, move in zip(values, moves, strict=True))
        return compiled(tuple(map(_like, arguments, moved)), directions)

    here, ahead, behind = at(0), at(step), at(-step)
    slope = (ahead["scalar"] - behind["scalar"]) / (2 * step)
    along = sum((g * move).sum() for g, move in zip(arrays(here["gradient"]), moves, strict=True))
    np.testing.assert_allclose([here["slope"], along], slope, rtol=1e-6, atol=1e-7)
    pairs = zip(arrays(ahead["gradient"]), arrays(behind["gradient"]), strict=True)
    curvature = [(a - b) / (2 * step) for a, b in pairs]
    for way in ("forward over reverse", "reverse over forward"):
        for ours, expected in zip(arrays(here[way]), curvature, strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-6)


def assert_agrees(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_agrees(actual[key], expected[key])
    elif isinstance(expected, tuple | list) and isinstance(actual, tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_agrees(ours, theirs)
    elif np.asarray(expected).dtype.kind == "f":
        assert_close(np.array(actual), np.array(expected, np.float32))
    else:
        assert actual == expected
