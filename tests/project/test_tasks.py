"""tasks.py and the GPU benchmark, as far as they go without installing anything or a GPU."""

import dataclasses

import pytest
from support import peer, run_python

from benchmarks.suites import gpu
from benchmarks.workloads import BY_NAME


def test_without_a_gpu_the_task_says_so_before_it_installs(tmp_path):
    result = run_python("tasks.py", "gpu", check=False, PATH=tmp_path, VENV=tmp_path / "venv")
    assert result.returncode == 1 and "needs an NVIDIA GPU" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp-odd", "gru-ragged"])
def test_each_side_of_the_gpu_benchmark_learns(name):
    """The peers run on the CPU here, which leaves out the forms that need a CUDA graph."""
    peer("torch"), peer("jax")
    workload = BY_NAME[name]
    workload = dataclasses.replace(workload, batch=2, steps=workload.steps and (2, 4))
    ways = [way for form in gpu.OURS.values() for way in form(workload, "cuda", steps=2)]
    ways += gpu.with_eager(workload, "cpu", steps=2) + gpu.with_jax(workload, "cpu", steps=2)
    for way in ways:
        (steps, first), _, (_, third) = (way() for _ in range(3))
        assert steps == 2 and third < first
