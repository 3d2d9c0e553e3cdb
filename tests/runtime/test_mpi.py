"""Training on ranks that `mpiexec` really starts. The ranks' side is in mpi_jobs.py."""

import sys

import gpus
import numpy as np
import pytest
from support import ROOT, assert_close, mlp, mpiexec

import dunnock as dn
from dunnock.formats.archive import read_archive


def run(ranks, *jobs, check=True, **settings):
    result = mpiexec(ranks, ROOT / "tests/mpi_jobs.py", *jobs, **settings)
    assert not check or result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "backend"), [(2, "native"), (3, "native"), (3, "numpy")])
def test_steps_equal_one_process_and_errors_reach_every_rank(ranks, backend):
    run(ranks, "threads", f"steps,{backend}", f"errors,{backend}")


@pytest.mark.gpu
@pytest.mark.slow
def test_steps_on_gpus_equal_one_process():
    run(2, "steps,cuda", "errors,cuda", "fit_on_gpus", **gpus.environment())


@pytest.mark.gpu
def test_each_rank_takes_its_own_gpu():
    run(3, "own_gpu,2", **gpus.simulated(SIMULATED_GPU_COUNT="2"))


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_fit_evaluate_and_curvature_equal_one_process(ranks):
    jobs = "fit_and_evaluate", "accumulation", "curvature", "targets_as_they_come"
    result = run(ranks, *jobs, "interrupt_everywhere")
    assert result.stderr.count("Epoch 1/2 [") == 1  # Only one rank shows progress.


@pytest.mark.parametrize(
    ("how", "message"),
    [("raise", "the last rank's own trouble"), ("exit", "Rank 1 ended"), ("finalize", "1 ended")],
)
def test_a_rank_that_leaves_ends_the_job(how, message):
    result = run(2, f"desert,{how}", check=False)
    assert result.returncode and message in result.stderr


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    run(1, f"long_run,{folder}")
    return dn.load(folder / "model.safetensors").get_weights()


@pytest.mark.parametrize(
    ("signal", "ranks", "later_ranks", "updates"),
    [("SIGKILL", 2, 3, 18), pytest.param("SIGINT", 3, 2, 21, marks=pytest.mark.slow)],
)
def test_a_stopped_run_resumes_on_other_ranks(
    undisturbed, tmp_path, signal, ranks, later_ranks, updates
):
    assert run(ranks, f"long_run,{tmp_path},{signal}", check=False).returncode
    assert [path.name for path in tmp_path.iterdir()] == ["0.run"]
    with read_archive(tmp_path / "0.run", "checkpoint") as (_, arrays):
        assert arrays["optimizer/updates"] == updates
    shown = run(later_ranks, f"long_run,{tmp_path}").stderr
    assert "Epoch 4/5" in shown and "Epoch 3/5" not in shown
    assert_close(dn.load(tmp_path / "model.safetensors").get_weights(), undisturbed, 1e-9)


def test_the_command_trains_on_two_ranks(tmp_path, rng):
    x, table = rng.standard_normal((200, 2)), tmp_path / "table.csv"
    np.savetxt(table, np.c_[x, x @ [1, 2]], delimiter=",", header="a,b,c", comments="")
    command = ["-m", "dunnock", "train", table, "--epochs", "3", "--output"]
    for ranks in (1, 2):
        result = mpiexec(ranks, *command, tmp_path / f"{ranks}.safetensors", "--target", "c")
        assert result.returncode == 0, result.stderr
        assert (
            result.stdout.count("held-out rows") == result.stderr.count("Training an ensemble") == 1
        )
    assert_close(*(dn.load(tmp_path / f"{n}.safetensors").get_flat() for n in (1, 2)), 1e-3)
    result = mpiexec(2, *command, tmp_path / "3.safetensors", "--target", "d")
    assert result.returncode and result.stderr.count("dunnock: error:") == 1


def test_comm_must_be_a_communicator():
    script = "import dunnock as dn; dn.Objective(dn.Model(abs, dn.Input(1)), abs, comm=2)"
    assert "comm is an mpi4py communicator" in mpiexec(1, "-c", script).stderr


def test_a_missing_mpi4py_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(ImportError, match="`mpi` extra"):
        dn.Trainer(dn.Model(mlp(1), dn.Input(1)), dn.losses.mse, dn.optim.sgd(1), comm=object())
