"""tasks.py and the GPU benchmark, as far as they go without installing anything or a GPU."""

import dataclasses

import pytest
from support import peer, run_python

from benchmarks import gpu
from benchmarks.workloads import BY_NAME


def test_without_a_gpu_the_task_says_so_before_it_installs(tmp_path):
    result = run_python("tasks.py", "gpu", check=False, PATH=tmp_path, VENV=tmp_path / "venv")
    assert result.returncode == 1 and "needs an NVIDIA GPU" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", gpu.NAMES)
def test_both_sides_of_the_gpu_benchmark_learn(name):
    peer("torch")
    workload = BY_NAME[name]
    workload = dataclasses.replace(workload, batch=2, steps=workload.steps and (4, 4))
    for step in (gpu.with_dunnock(workload, "cuda"), gpu.with_torch(workload, "cpu")):
        first, _, third = (step(0) for _ in range(3))
        assert third < first
