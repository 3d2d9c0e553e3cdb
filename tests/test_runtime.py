"""Generated code, the thread pool, and what a call leaves behind."""

import tracemalloc

import numpy as np
import pytest
from support import mlp, run_python

import dunnock as dn
from dunnock import nn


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


def test_threads_give_the_same_result_every_time(always_shard, rng):
    dn.set_threads(8)
    trainer = dn.Trainer(dn.Model(mlp(9, 2), dn.Input(5)), dn.losses.mse, dn.optim.sgd(0))
    x, y = rng.standard_normal((99, 5), np.float32), rng.standard_normal((99, 2), np.float32)
    assert len({trainer.gradient(x, y)[1].tobytes() for _ in range(3000)}) == 1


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
