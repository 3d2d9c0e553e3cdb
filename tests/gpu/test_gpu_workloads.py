"""The benchmark's workloads: their results, their launches, and what NVIDIA's assembler says."""

import dataclasses
import re
import shutil
import subprocess

import numpy as np
import pytest
from gpus import H100, RTX_4060, T4, require_driver
from support import assert_close, assert_identical, missing, optimizer_state, peer

from benchmarks.published.prepare import prepared
from benchmarks.sides import dunnock_side
from benchmarks.suites.gpu import TRAINING, trainer_and_batches
from benchmarks.workloads import BY_NAME
from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cuda.program import compile_graph
from dunnock.runtime.backends import BACKENDS
from dunnock.runtime.cuda.code import ptx_of
from dunnock.runtime.native.backend import HostBackend

pytestmark = pytest.mark.slow

# What a launch for each level of dependence takes, with no chains or tails; for resnet-20, 150.
MOST_LAUNCHES = {
    "mlp-small": 16,
    "mlp-mnist": 14,
    "lstm-text": 16,
    "gru-ragged": 16,
    "own-cell": 16,
    "normlstm": 22,
    "cnn-mnist": 22,
    "resnet-20": 150,
    "ds-cnn": 106,
    "mobilenet": 293,
    "unet": 129,
    "tcn": 40,
    "autoencoder": 106,
}
ARCHITECTURES = {T4: ["sm_75"], RTX_4060: ["sm_89"], H100: ["sm_80", "sm_90", "sm_120"]}


@pytest.fixture(params=TRAINING, ids=lambda workload: workload.name)
def workload(request, tmp_path):
    """At a small batch, though with enough rows for batch normalisation to be well conditioned."""
    small = dataclasses.replace(
        request.param, batch=8 if request.param.name == "autoencoder" else 2
    )
    if small.task != "train_module":
        return small
    peer("torch")
    return prepared(small, tmp_path)


def test_two_steps_follow_the_evaluator_and_repeat_exactly(workload):
    """The first compares gradients. In the second, Adam has magnified those that were noise."""

    def run(backend):
        trainer, batches = trainer_and_batches(workload, backend)
        first = trainer.step(*batches[0])
        state = optimizer_state(trainer)
        gradient = np.concatenate(
            [x.ravel() for name, x in state.items() if name.endswith("/mean")]
        )
        return np.float32(first), gradient, np.float32(trainer.step(*batches[1]))

    ours, expected = run("cuda"), run("numpy")
    assert_close(ours[0], expected[0])
    assert np.linalg.norm(ours[1] - expected[1]) < 2e-4 * np.linalg.norm(expected[1])
    assert_close(ours[2], expected[2], 1e-3)
    assert_identical(run("cuda"), ours)


@pytest.mark.parametrize("name", ["hvp-gru", "act-policy", "act-and-update", "stream-gru"])
def test_the_other_calls_follow_the_evaluator(name, monkeypatch):
    require_driver()
    workload, model_of, results = (
        dataclasses.replace(BY_NAME[name], batch=2),
        dunnock_side.model_of,
        [],
    )
    for backend in ("numpy", "cuda", "cuda"):
        monkeypatch.setattr(dunnock_side, "model_of", lambda w, on=backend: model_of(w, on))
        call = next(iter(getattr(dunnock_side, workload.task)(workload).values()))
        results.append([call(0), call(1)])
    assert_close(results[1], results[0], 1e-4)
    assert_identical(results[2], results[1])


class Traced(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Tracer(HostBackend):
    """Traces as a GPU's back end does, and then gives up the graph."""

    queues_calls = True


def step_graph(workload, monkeypatch):
    def give_up(graph):
        raise Traced(graph)

    monkeypatch.setitem(BACKENDS, "tracer", Tracer(give_up, proves_updates=False))
    trainer, batches = trainer_and_batches(workload, "tracer")
    with pytest.raises(Traced) as raised:
        trainer.step(*batches[0])
    return Canonical(raised.value.args[0]).graph()


def test_the_launches_are_few_and_their_kernels_stay_in_registers(workload, tmp_path, monkeypatch):
    ptxas = shutil.which("ptxas") or shutil.which("ptxas", path="/usr/local/cuda/bin")
    graph = step_graph(workload, monkeypatch)
    for gpu, architectures in ARCHITECTURES.items():
        compiled = compile_graph(graph, gpu)
        [segment] = compiled.program.segments
        assert len(segment.launches) == len(segment.items) <= MOST_LAUNCHES.get(workload.name, 100)
        assert max(launch.shared_bytes for launch in segment.launches) <= gpu.shared_bytes
        (path := tmp_path / "step.ptx").write_text(ptx := ptx_of(compiled))
        assert not re.search(r"\b(atom|red)\.\S*f(32|64)", ptx)
        for architecture in architectures:
            command = [ptxas or missing("NVIDIA's ptxas"), "-v", f"-arch={architecture}", path]
            result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
            assert result.returncode == 0, result.stderr
            assert max(map(int, re.findall(r"(\d+) bytes stack frame", result.stderr))) <= 128
