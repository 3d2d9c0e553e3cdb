"""The code cache, the thread pool, and what a call leaves behind."""

import gc
import multiprocessing
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, run_python, sequences

import dunnock as dn
from dunnock import nn
from dunnock.runtime import cache, machine
from dunnock.runtime.pool import available_cores


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """An empty code cache, and a list that grows with each compilation."""
    monkeypatch.setenv("DUNNOCK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(machine, "_loaded", type(machine._loaded)())
    made, compile_ = [], machine.machine_code
    monkeypatch.setattr(machine, "machine_code", lambda *given: made.append(1) or compile_(*given))
    return made


def predict_afresh():
    gc.collect()  # Drops the code that is already loaded.
    return dn.Model(mlp(7, 2), dn.Input(3), seed=0).predict(np.ones((2, 3)))


def test_code_is_cached_and_a_damaged_entry_is_replaced(compilations):
    expected = predict_afresh()
    assert_identical(predict_afresh(), expected)
    assert len(compilations) == 1
    [entry] = cache.directory().iterdir()
    whole = entry.read_bytes()
    for count, damaged in enumerate([b"", whole[:-9], whole[:99] + b"??" + whole[101:]], 2):
        entry.write_bytes(damaged)
        assert_identical(predict_afresh(), expected)
        assert len(compilations) == count


def test_a_cache_that_cant_be_written_only_costs_time(compilations):
    cache.directory().write_text("a file where the folder should be")
    assert_identical(predict_afresh(), predict_afresh())
    assert len(compilations) == 2


def test_the_cache_is_bounded(compilations, monkeypatch):
    monkeypatch.setattr(cache, "MAXIMUM_BYTES", 2500)
    for key in "abcde":
        cache.write(key, bytes(1000))
    assert len(list(cache.directory().iterdir())) == 2


def test_new_sizes_rates_and_seeds_compile_nothing(compilations, rng):
    for seed, rate, lengths in [(0, 0.02, [3, 1]), (1, 0.03, [40]), (2, 0.04, [0, 5, 5, 9, 2])]:
        net = nn.Sequential(nn.GRU(4), nn.Dropout(rate * 3), nn.Dense(2))
        model = dn.Model(net, dn.Input(3, sequence=True), seed=seed)
        trainer = dn.Trainer(model, dn.losses.mse, dn.optim.adam(rate))
        for each in (lengths, lengths * 3):
            trainer.step(sequences(rng, each, 3), sequences(rng, each, 2))
    assert len(compilations) == 1


def test_identical_kernels_are_compiled_once():
    deep, shallow = (dn.Model(mlp(*[8] * depth), dn.Input(8)).explain("llvm") for depth in (12, 2))
    assert deep.count("define internal void @kernel") == shallow.count(
        "define internal void @kernel"
    )


def test_a_warm_step_allocates_nothing_that_grows(rng):
    trainer = dn.Trainer(
        dn.Model(mlp(300, 3), dn.Input(50)), dn.losses.cross_entropy, dn.optim.adam()
    )
    x, y = rng.standard_normal((64, 50), np.float32), rng.integers(0, 3, 64)
    trainer.step(x, y)
    tracemalloc.start()
    for _ in range(1000):
        trainer.step(x, y)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 4096 and peak < 8192  # One hidden layer's output would be 76,800 bytes.


def test_denormals_are_flushed_inside_and_not_outside():
    tiny = np.full(9, 1e-40, np.float32)
    assert not dn.jit(lambda x: x * 3)(tiny).any()
    assert (tiny * 3).all()


def test_many_python_threads_share_models_and_the_pool(always_shard, rng):
    dn.set_threads(3)
    model, x = dn.Model(mlp(40, 3), dn.Input(20)), rng.standard_normal((60, 20))
    models, expected = [model, model.copy()], model.predict(x)

    def work(number):
        rows = 1 + number % 60
        assert_close(models[number % 2].predict(x[:rows]), expected[:rows])
        assert_close(models[number % 2].predict_one(x[rows - 1]), expected[rows - 1])

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(1500)))


def test_threads_give_the_same_result_every_time(always_shard, rng):
    dn.set_threads(8)
    trainer = dn.Trainer(dn.Model(mlp(9, 2), dn.Input(5)), dn.losses.mse, dn.optim.sgd(0))
    x, y = rng.standard_normal((99, 5), np.float32), rng.standard_normal((99, 2), np.float32)
    assert len({trainer.gradient(x, y)[1].tobytes() for _ in range(3000)}) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_after_the_pool_has_run(always_shard, rng):
    dn.set_threads(2)
    model, x = dn.Model(mlp(40, 3), dn.Input(20)), rng.standard_normal((50, 20))
    expected, context = model.predict(x), multiprocessing.get_context("fork")
    child = context.Process(
        target=lambda: assert_identical(model.predict(x), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_workers_sleep_when_idle_and_the_process_exits():
    script = """
import threading, time, numpy as np, dunnock as dn
dn.Model(dn.nn.Dense(300), dn.Input(300)).predict(np.ones((500, 300), np.float32))
time.sleep(0.5)
before = time.process_time()
time.sleep(0.5)
print(threading.active_count(), time.process_time() - before < 0.1)
"""
    result = run_python("-c", script, DUNNOCK_THREADS=3, OPENBLAS_NUM_THREADS=1)
    assert (result.stdout, result.stderr) == ("3 True\n", "")


def test_the_default_thread_count_respects_a_quota(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert available_cores(tmp_path) == available_cores(tmp_path / "absent")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert available_cores(tmp_path) == 1


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="from 1 to 256, not 0"):
        dn.set_threads(0)
    with pytest.raises(ValueError, match="not 'llvm'"):
        dn.Model(mlp(1), dn.Input(1), backend="llvm")
    result = run_python(
        "-c", "import dunnock; dunnock.get_threads()", check=False, DUNNOCK_THREADS="x"
    )
    assert "DUNNOCK_THREADS must be" in result.stderr


def test_a_forced_width_is_the_one_emitted(vector_bits):
    code = dn.Model(nn.Dense(64), dn.Input(8)).explain("llvm")
    assert f"declare <{vector_bits // 32} x float> @llvm.fmuladd" in code
