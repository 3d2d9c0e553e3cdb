"""Compiling, memory, threads and processes, and the errors of a machine that can't run it."""

import gc
import multiprocessing
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpus import Meter, environment, is_real, launches, require_driver, simulated
from support import assert_close, assert_identical, mlp, needs_posix, run_python, sequences

import dunnock as dn
from dunnock import nn
from dunnock.runtime import code_cache
from dunnock.runtime.cuda import code, workspace
from dunnock.runtime.cuda.device import Device

MAKE = "import dunnock as dn; model = dn.Model(dn.nn.Dense(2), dn.Input(3), backend='cuda')"


def test_a_step_is_one_launch_and_one_wait(rng):
    model = dn.Model(mlp(30, 3), dn.Input(5), backend="cuda")
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam())
    x, y = rng.standard_normal((16, 5), np.float32), rng.integers(0, 3, 16)
    trainer.step(x, y)
    gc.collect()
    meter = Meter()
    trainer.step(x, y)
    assert [meter[name] for name in (*Meter.NAMES, "bytes")] == [0, 0, 1, 1, 0]


def test_new_sizes_compile_nothing_and_give_the_same_bits(rng):
    net = nn.Sequential(nn.Conv1d(4, 2), nn.GRU(5), nn.MeanOverTime(), nn.Dense(2))
    model = dn.Model(net, dn.Input(3, sequence=True), backend="cuda")
    objective = dn.Objective(model, dn.losses.mse)
    batches = [sequences(rng, rng.integers(0, 2 * n, n), 3) for n in (*range(1, 12), 3, 2)]
    batches = [(x, rng.random((len(x), 2))) for x in batches]
    objective.gradient(*batches[0])
    meter = Meter()
    found = [objective.gradient(*batch) for batch in batches]
    assert meter["modules"] == 0 and meter["graphs"] <= 8
    # Each now meets a graph that was made for a larger batch.
    assert_identical([objective.gradient(*batch) for batch in batches], found)


def test_memory_is_reused_and_freed(rng):
    def use():
        model = dn.Model(mlp(64, 64, 64, 64, 64, 3), dn.Input(5), backend="cuda")
        for rows in (512, 3, 400, 17, 512):
            model.predict(np.zeros((rows, 5)))
        return meter["bytes"]

    gc.collect()
    meter = Meter()
    weights, layer = 4 * 64 * 64 * 4, 512 * 64 * 4
    assert weights < use() < weights + 6 * layer
    gc.collect()
    assert meter["bytes"] == 0


def test_code_comes_from_the_disk_in_another_process(tmp_path):
    script = f"""{MAKE}
import sys, dunnock.runtime.cuda.code as code
if sys.argv[1] == "warm":
    code.compile_graph = None
print(model.predict([[1, 2, 3]]).shape)"""
    for state in ("cold", "warm"):
        result = run_python("-c", script, state, DUNNOCK_CACHE=tmp_path, **environment())
        assert result.stdout == "(1, 2)\n"


def test_a_long_load_is_ended_by_ctrl_c(monkeypatch):
    require_driver()
    monkeypatch.setattr(code_cache, "_loaded", {})

    def interrupt(*_):
        raise KeyboardInterrupt

    model = dn.Model(nn.Dense(2), dn.Input(3), seed=0, backend="cuda")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(code.threading.Thread, "is_alive", interrupt)
        model.predict(np.ones((1, 3)))
    assert_close(model.predict(np.ones((1, 3))), model.get_weights()["weight"].sum(0)[None])


def test_any_thread_may_call_and_none_sees_half_a_step():
    """Each step adds one to every weight, so a whole model gives equal outputs."""
    model = dn.Model(nn.Dense(40), dn.Input(3), backend="cuda")
    model.set_flat(np.zeros(160))
    trainer = dn.Trainer(model, lambda y, _: -y.sum(1), dn.optim.sgd(1.0))

    def work(number):
        x = np.ones((1 + number % 5, 3))
        return trainer.step(x) if number % 3 == 0 else model.predict(x)

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(work, range(60)))
    for outputs in (each for each in found if np.ndim(each)):
        assert (
            outputs.min() == outputs.max()
            and abs(outputs.max() / 4 - round(outputs.max() / 4)) < 1e-5
        )
    np.testing.assert_allclose(model.get_flat(), 20, rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"SIMULATED_GPU": "none"}, "found no GPU. Check that nvidia-smi lists one"),
        ({"SIMULATED_GPU": "gtx1080"}, "capability is 6.1. Use one of 7.5 or later"),
        ({"SIMULATED_GPU_DRIVER": "10020"}, "CUDA 10.2, which is too old. Install release 470"),
    ],
)
def test_a_machine_that_cant_run_it_is_told_what_to_do(settings, message):
    error = run_python("-c", MAKE, check=False, **simulated(**settings)).stderr.splitlines()[-1]
    assert error.startswith("RuntimeError") and message in error and "backend='native'" in error


def test_without_a_driver_the_error_says_what_to_install():
    script = "from dunnock.runtime.cuda import driver; driver.LIBRARY = 'no such library';" + MAKE
    assert "Install the driver" in run_python("-c", script, check=False).stderr.splitlines()[-1]


def test_each_gpu_has_a_name_and_reads_the_others_models():
    script = f"""{MAKE}
other = dn.Model(dn.nn.Dense(2), dn.Input(3), backend="cuda:1")
other.blend(model, 1.0)
assert other.backend == "cuda:1" and other.compare(model) == {{}}
dn.Model(dn.nn.Dense(2), dn.Input(3), backend="cuda:2")"""
    result = run_python("-c", script, check=False, **simulated(SIMULATED_GPU_COUNT="2"))
    assert "There is no 'cuda:2': this process sees 2" in result.stderr.splitlines()[-1]
    with pytest.raises(ValueError, match="such as 'cuda:1'; not 'cuda:x'"):
        dn.jit(dn.exp, backend="cuda:x")


def test_running_out_of_pinned_memory_blames_the_host():
    def refuse(*_):
        raise MemoryError("The GPU is out of memory.")  # The driver has one code for both.

    with pytest.raises(MemoryError, match=r"host can't page-lock 2\.0 MiB"):
        Device.pinned(types.SimpleNamespace(create=refuse), 2**21)


def test_a_batch_that_doesnt_fit_changes_nothing():
    require_driver()

    def wide(x):
        parts = [dn.exp(x[:, :, None] * np.ones(n)) for n in range(2**15, 2**15 + 40)]
        total = sum(part.sum() for part in parts)  # They are all kept until this is known.
        return sum((part * total).max((1, 2))[:, None] for part in parts)

    model = dn.Model(nn.Sequential(nn.Dense(1), wide), dn.Input(1), backend="cuda")
    trainer, before = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1)), model.get_flat()
    with pytest.raises(MemoryError, match=r"GiB more on the GPU.*smaller batch"):
        trainer.step(np.zeros((60_000, 1)), np.zeros((60_000, 1)))
    with pytest.raises(MemoryError, match="takes at most 2,000,000,000 values"):
        trainer.step(np.zeros((70_000, 1)), np.zeros((70_000, 1)))
    assert_identical(model.get_flat(), before)


def test_a_large_batch_takes_little_more_than_it_needs(monkeypatch):
    monkeypatch.setattr(workspace, "_LARGE_BYTES", 2**16)
    model = dn.Model(dn.exp, dn.Input(64), backend="cuda")
    gc.collect()
    meter = Meter()
    model.predict(np.zeros((1025, 64)))
    assert meter["bytes"] < 1.15 * 4 * 1025 * 64 * 4  # Both ways, and on both sides.


def _child(model, errors):
    for call in (model.get_flat, lambda: dn.jit(dn.exp, backend="cuda")):
        with pytest.raises(RuntimeError) as raised:
            call()
        errors.put(str(raised.value))
    del model
    gc.collect()


@needs_posix
def test_a_forked_process_is_told_to_spawn_and_the_parent_goes_on():
    require_driver()
    model = dn.Model(nn.Dense(2), dn.Input(3), backend="cuda")
    before, context = model.predict(np.ones((1, 3))), multiprocessing.get_context("fork")
    child = context.Process(target=_child, args=(model, errors := context.SimpleQueue()))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert all("get_context('spawn')" in errors.get() for _ in range(2))
    assert_identical(model.predict(np.ones((1, 3))), before)


def test_explain_and_profile_are_about_the_gpus_code(rng):
    require_driver()
    model = dn.Model(
        nn.Sequential(nn.GRU(4), nn.Dense(2)), dn.Input(3, sequence=True), backend="cuda"
    )
    trainer, x = dn.Trainer(model, dn.losses.mse, dn.optim.adam()), sequences(rng, [4, 2], 3)
    y, before = [each[:, :2] for each in x], model.get_flat()
    assert "ptx_kernel" in trainer.explain(x, y, form="llvm") and ".entry" in model.explain(
        "assembly"
    )
    profile = trainer.profile(x, y, seconds=0)
    assert len(profile.kernels) == launches(trainer.explain(x, y))
    assert sum(each.looped for each in profile.kernels) == 2 and "GFLOP/s" in repr(profile)
    assert all(each.seconds > 0 for each in profile.kernels) or is_real()
    assert sum(each.flops for each in model.profile(x, seconds=0).kernels) == 2 * 6 * (7 * 12 + 8)
    assert_identical(model.get_flat(), before)
    assert trainer.updates == 0
