"""`dunnock train` under a site's Open MPI, under PMIx alone, and across two hosts."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import assert_close, peer, program, run_python

import dunnock as dn
from dunnock.cli.main import main
from dunnock.runtime.distributed import launchers

# The test environment has MPICH too, which mpi4py would find first.
OPEN_MPI = "--allow-run-as-root", "--oversubscribe", "--timeout", 200, "-n", 2
OPEN_MPI += "-x", "MPI4PY_LIBMPI=libmpi.so.40", "--mca", "pml", "ob1"
ONE_HOST = "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"
PMIX_ONLY = "env", "-u", "OMPI_COMM_WORLD_SIZE", "-u", "OMPI_COMM_WORLD_RANK"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    x, path = np.random.default_rng(0).standard_normal((200, 2)), tmp_path_factory.mktemp("t")
    np.savetxt(path / "t.csv", np.c_[x, x @ [1, 2]], delimiter=",", header="a,b,c", comments="")
    assert main(training(path / "t.csv", path)) == 0
    return path / "t.csv"


def training(table, folder):
    output = str(folder / "model.safetensors")
    return ["train", str(table), "--target", "c", "--epochs", "3", "--output", output]


def assert_trains_one_model(launcher, table, folder):
    command = [*map(str, launcher), sys.executable, "-m", "dunnock", *training(table, folder)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=250)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("held-out rows") == 1
    ours, alone = (dn.load(each / "model.safetensors") for each in (folder, table.parent))
    assert_close(ours.get_flat(), alone.get_flat(), 1e-3)


def test_open_mpi_with_only_what_pmix_tells(table, tmp_path):
    launcher = program("mpirun.openmpi"), *OPEN_MPI, *ONE_HOST, *PMIX_ONLY
    assert_trains_one_model(launcher, table, tmp_path)


@pytest.fixture
def two_hosts():
    """Network namespaces that reach each other and nothing else, by their addresses."""
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("needs root on Linux, to make network namespaces")

    def ip(line):
        return subprocess.check_output([program("ip"), *line.split()])

    hosts = {f"10.77.0.{number}": f"dunnock-{os.getpid()}-{number}" for number in (1, 2)}
    made = []
    try:
        for name in hosts.values():
            ip(f"netns add {name}")
            made.append(name)
        ip("-n {} link add wire type veth peer name wire netns {}".format(*made))
        for address, name in hosts.items():
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield hosts, lambda: json.loads(ip(f"-n {made[0]} -json -statistics link show wire"))[0]
    finally:
        for name in made:
            ip(f"netns delete {name}")


def test_a_job_spans_two_hosts(two_hosts, table, tmp_path):
    hosts, wire = two_hosts
    first, second = hosts.values()
    # In place of `ssh HOST COMMAND`. With a name of its own, MPI takes it for another machine.
    shell = tmp_path / "remote-shell"
    shell.write_text(
        f'#!/bin/sh\nshift\nexec ip netns exec {second} unshare --uts sh -c "hostname far; $*"\n'
    )
    shell.chmod(0o755)
    launcher = "ip", "netns", "exec", first, program("mpirun.openmpi"), *OPEN_MPI
    launcher += "--host", ",".join(hosts), "--mca", "plm_rsh_agent", shell
    assert_trains_one_model([*launcher, "--mca", "btl", "self,tcp"], table, tmp_path)
    weights = dn.load(tmp_path / "model.safetensors").get_flat()
    assert wire()["stats64"]["rx"]["bytes"] > 3 * weights.nbytes  # A gradient for each epoch.


def test_a_library_that_does_not_know_the_launcher_is_refused(table, tmp_path):
    peer("mpi4py")
    job = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 0}
    result = run_python("-m", "dunnock", *training(table, tmp_path), check=False, **job)
    expected = "sees no other rank" if sys.platform != "win32" else "MPI library"
    assert result.returncode == 1 and expected in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, False),
        ({"SLURM_NTASKS": "4"}, False),  # A batch script, before any srun.
        ({"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMIX_RANK": "0"}, True),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "4", "PMI_RANK": "0"}, True),
        ({"PMIX_RANK": "3"}, True),
    ],
)
def test_what_a_launcher_tells(environment, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", environment)
    assert launchers.expect_mpi() == expected


def test_tasks_without_mpi_are_told_that_they_train_alone(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_NUM_TASKS": "4"})
    with pytest.warns(UserWarning, match="each trains alone"):
        assert not launchers.expect_mpi()
