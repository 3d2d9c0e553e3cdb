"""Offsets beyond 32 bits, batches beyond memory, and data sets that are never held whole."""

import tracemalloc

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp

import dunnock as dn
from dunnock import nn
from dunnock.data import ragged
from dunnock.runtime import function
from dunnock.system import resources


def untouched(path, shape, dtype):
    """Zeros that take up memory and disk only where they are written."""
    return np.memmap(path, dtype, "w+", shape=shape).view(np.ndarray)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_table_of_more_than_2_to_the_32_elements(dtype, tmp_path):
    table = untouched(tmp_path / "table", (2**22 + 2, 1024), dtype)
    ids = np.array([0, 2**19, 2**21, 2**22 + 1], "int32")
    table[ids] = np.arange(1, 5)[:, None]
    look_up = dn.jit(lambda table, ids: (table[ids], table[-1], table[:: 2**21, -1]))
    assert_identical(look_up(table, ids), (table[ids], table[-1], table[:: 2**21, -1]))


def test_rows_of_a_batch_beyond_2_to_the_32_elements(tmp_path, always_shard):
    dn.set_threads(2)
    x = untouched(tmp_path / "x", (2**11 + 1, 2**21), "float32")
    x[:, -4:] = np.arange(len(x) * 4).reshape(-1, 4) % 97
    y = x[:, -4:].copy()
    wide, narrow = (
        dn.Model(nn.Sequential(lambda x: x[:, -4:], nn.Dense(4)), dn.Input(width), seed=0)
        for width in (2**21, 4)
    )
    assert_close(wide.predict(x), narrow.predict(y))
    ours, expected = (dn.Trainer(m, dn.losses.mse, dn.optim.sgd(0)) for m in (wide, narrow))
    assert_close(ours.gradient(x, y)[1], expected.gradient(y, y)[1])


def test_a_batch_too_large_for_memory_raises_and_changes_nothing(monkeypatch):
    model = dn.Model(mlp(1024, 1024), dn.Input(1))
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.sgd(0.1))
    x, y = np.ones((2**16, 1), np.float32), np.zeros(2**16, "int32")
    expected, wide = trainer.gradient(x[:9], y[:9]), dn.jit(lambda x: x + np.ones(1024, "float32"))
    endless = [np.broadcast_to(each[0], (2**25, *each.shape[1:])) for each in (x, y)]
    # The system would grant all of these, so only asking first can refuse them.
    monkeypatch.setattr(resources, "available_memory", lambda: 10**8)
    for call in (
        lambda: trainer.step(x, y),
        lambda: trainer.step(*endless),
        lambda: model.predict(x),
        lambda: wide(x),
        lambda: dn.Ragged([endless[0]]),
    ):
        for _ in range(2):
            with pytest.raises(MemoryError, match="smaller batch"):
                call()
        assert_identical(trainer.gradient(x[:9], y[:9]), expected)
    monkeypatch.undo()
    with pytest.raises(MemoryError):
        model.predict(np.broadcast_to(x[0], (2**40, 1)))


def test_available_memory_is_the_least_that_the_system_and_the_groups_allow(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
        return resources.available_memory(tmp_path)

    assert write("proc/self/cgroup", "4:memory:/old\n0::/a/b") == np.inf
    assert write("proc/meminfo", "MemAvailable: 90 kB\nSwapFree: 10 kB") == 102_400
    write("sys/fs/cgroup/a/memory.current", 8000)
    assert write("sys/fs/cgroup/a/memory.max", "max") == 102_400
    assert write("sys/fs/cgroup/a/memory.max", 9000) == 1000
    assert write("sys/fs/cgroup/a/memory.stat", "anon 5\ninactive_file 500") == 1500
    write("sys/fs/cgroup/memory/old/memory.usage_in_bytes", 100)
    assert write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", 300) == 200


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(function, "_CHUNK_ELEMENTS", 2**15)
    monkeypatch.setattr(ragged, "LARGE_BYTES", 2**20)


def with_peak(call):
    call()
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("kind", ["mapped", "float64", "fortran", "zero strides"])
def test_predict_and_evaluate_hold_little_but_the_result(
    kind, sequence, small_parts, tmp_path, rng
):
    clean = rng.standard_normal((500, 64, 64) if sequence else (32_000, 64), np.float32)
    np.save(tmp_path / "x.npy", clean.astype(">f8"))
    x = {
        "mapped": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "float64": clean.astype(float),
        "fortran": np.asfortranarray(clean),
        "zero strides": np.broadcast_to(clean[0], clean.shape),
    }[kind]
    model = dn.Model(nn.Dense(64), dn.Input(64, sequence=sequence))
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0))
    expected = x @ model.get_weights()["weight"]
    y, peak = with_peak(lambda: model.predict(x))
    assert_close(y, expected.reshape(-1, 64))
    assert peak < 1.2 * clean.nbytes
    figures, peak = with_peak(lambda: trainer.evaluate(x, x))
    assert figures["loss"] == pytest.approx(((expected - x) ** 2).mean(dtype=float), 1e-5)
    assert peak < 0.2 * clean.nbytes


def test_a_large_list_of_sequences_is_never_joined(small_parts, rng):
    x = [rng.standard_normal((length, 64), np.float32) for length in rng.integers(0, 128, 500)]
    x[:9] = [[]] * 9
    joined, model = dn.Ragged(x), dn.Model(nn.Dense(64), dn.Input(64, sequence=True))
    trainers = [dn.Trainer(m, dn.losses.mse, dn.optim.sgd(0.1)) for m in (model, model.copy())]
    y, peak = with_peak(lambda: model.predict(x))
    assert_identical((y, y.lengths), (model.predict(joined), joined.lengths))
    assert peak < 1.2 * joined.values.nbytes
    figures, peak = with_peak(lambda: trainers[0].evaluate(x, x))
    assert figures == trainers[1].evaluate(joined, joined)
    assert peak < 0.2 * joined.values.nbytes
    ours, expected = (
        (trainer.step(data, data), trainer.fit(data, data, validation=0.1, progress=False))
        for trainer, data in zip(trainers, (x, joined), strict=True)
    )
    assert ours == expected
