"""Generated code, the thread pool, and what a call leaves behind."""

import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, run_python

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
    for _ in range(2):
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


def test_a_repeated_call_notices_every_change_of_argument(rng):
    model, x = dn.Model(mlp(6, 2), dn.Input(4), seed=0), rng.standard_normal((8, 4), np.float32)
    oracle = dn.Model(mlp(6, 2), dn.Input(4), seed=0, backend="numpy")
    unaligned = np.frombuffer(b" " + x.tobytes(), x.dtype, offset=1).reshape(8, 4)
    others = [x[:5], x[::-1], x.T.copy().T, x.astype(">f4"), x.view("int32") % 3, x.tolist()]
    for other in [
        *others,
        pickle.loads(pickle.dumps(x)),
        unaligned,
        x.astype(float),
        x.view(np.matrix),
    ]:
        for each in (x, x, x, other, other, other, other):
            assert_close(model.predict(each), oracle.predict(each))
    for wrong in (x.ravel(), x.reshape(8, 4, 1), x.reshape(4, 8), None):
        kept = [model.predict(x) for _ in range(3)]
        with pytest.raises(ValueError, match="Expected"):
            model.predict(wrong)
    assert not np.shares_memory(*kept[1:])
    assert sys.getrefcount(kept[2]) == sys.getrefcount(kept[0])


def test_a_repeated_step_that_fails_changes_nothing(rng):
    model = dn.Model(mlp(3), dn.Input(4))
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.sgd(0.1))
    x, y = rng.standard_normal((2, 4), np.float32), np.array([0, 1])
    for _ in range(4):
        trainer.step(x, y)
    before = model.get_flat()
    with pytest.raises(ValueError, match=r"label 3 .* in sample 1"):
        trainer.step(x, y * 3)
    assert_identical((model.get_flat(), trainer.updates), (before, 4))


def test_a_repeated_call_still_gives_sequences():
    model = dn.Model(dn.as_sequences, dn.Input((5, 3)))
    for _ in range(5):
        assert model.predict(np.ones((2, 5, 3), np.float32)).lengths.tolist() == [5, 5]
