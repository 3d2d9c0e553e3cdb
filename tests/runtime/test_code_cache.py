"""Object code on disk and in memory: never trusted when damaged, and never without a bound."""

import dataclasses
import gc
import os
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, needs_posix, run_python, sequences

import dunnock as dn
from dunnock import nn
from dunnock.runtime import code_cache
from dunnock.runtime.native import cache, code, llvm
from dunnock.system import resources
from dunnock.system.bounded_cache import BoundedCache


def predict_afresh():
    gc.collect()  # Drops the code that is already loaded.
    return dn.Model(mlp(7, 2), dn.Input(3), seed=0).predict(np.ones((2, 3)))


def kind(entry):
    return entry.name.rpartition("_")[0], entry.stat().st_size


def test_code_is_cached_and_a_damaged_entry_is_replaced(compilations):
    expected = predict_afresh()
    assert_identical(predict_afresh(), expected)
    assert len(compilations) == 1
    damages = [lambda _: b"", lambda x: x[:-9], lambda x: x[:-99] + b"??" + x[-97:]]
    for count, damaged in enumerate(damages, 2):
        for entry, whole in {x: x.read_bytes() for x in cache.directory().iterdir()}.items():
            entry.write_bytes(damaged(whole))
        assert_identical(predict_afresh(), expected)
        assert_identical(predict_afresh(), expected)
        assert len(compilations) == count


@pytest.mark.parametrize("evicted", ["kernel_*", "*_*", "[!_]" * 64 + ".code"])
def test_any_entries_may_be_evicted(evicted, compilations):
    expected = predict_afresh()
    for entry in (entries := list(cache.directory().glob(evicted))):
        entry.unlink()
    assert entries
    assert_identical(predict_afresh(), expected)
    # The functions' object file can be found by any of its names.
    assert len(compilations) == (1 if evicted == "kernel_*" else 2)


@pytest.mark.parametrize("kept_in", ["memory", "the cache"])
def test_a_kernel_is_compiled_once_when_another_layer_changes(kept_in, compilations, rng):
    x = rng.standard_normal((5, 3), np.float32)
    first = dn.Model(mlp(7, 11, 2), dn.Input(3), seed=0)
    first.predict(x)
    if kept_in == "memory":
        shutil.rmtree(cache.directory())
    else:
        del first
        gc.collect()
    second, oracle = (
        dn.Model(mlp(7, 11, 4), dn.Input(3), seed=0, backend=each) for each in ("native", "numpy")
    )
    assert_close(second.predict(x), oracle.predict(x))
    before, after = (re.findall(r"define void @(kernel\w+)", each) for each in compilations)
    assert len(after) == 1 < len(before)


def test_a_cache_that_cant_be_written_only_costs_time(compilations):
    cache.directory().write_text("a file where the folder should be")
    assert_identical(predict_afresh(), predict_afresh())
    assert len(compilations) == 2


def test_the_cache_is_bounded(compilations, monkeypatch):
    monkeypatch.setattr(cache, "MAXIMUM_BYTES", 25_000)
    for key in "abcde":
        cache.write(key, bytes(10_000))
    assert len(list(cache.directory().iterdir())) == 2


def test_new_sizes_rates_and_seeds_compile_nothing(compilations, rng):
    for seed, rate, lengths in [(0, 0.02, [3, 1]), (1, 0.03, [40]), (2, 0.04, [0, 5, 5, 9, 2])]:
        net = nn.Sequential(nn.GRU(4), nn.Dropout(rate * 3), nn.Dense(2))
        model = dn.Model(net, dn.Input(3, sequence=True), seed=seed)
        trainer = dn.Trainer(model, dn.losses.mse, dn.optim.adam(rate))
        for each in (lengths, lengths * 3):
            trainer.step(sequences(rng, each, 3), sequences(rng, each, 2))
    assert len(compilations) == 1


def test_threads_that_want_one_graph_compile_it_once(compilations):
    models = [dn.Model(mlp(7, 2), dn.Input(3)) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda model: model.predict(np.ones((2, 3))), models))
    assert len(compilations) == 1


def test_a_read_only_cache_is_still_read(compilations, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError  # Permission bits don't stop the root user.

    expected = predict_afresh()
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(cache, "write_atomically", refuse)
    assert_identical(predict_afresh(), expected)
    assert len(compilations) == 1
    dn.Model(mlp(6, 2), dn.Input(3)).predict(np.ones((2, 3)))
    assert len(compilations) == 2


@pytest.mark.parametrize("other", ["version", "processor"])
def test_code_from_another_version_or_processor_is_never_loaded(other, compilations, monkeypatch):
    with monkeypatch.context() as elsewhere:
        if other == "version":
            elsewhere.setattr(llvm.llvmlite, "__version__", "0.1")
        else:
            target = dataclasses.replace(llvm.host(), cpu="generic")
            elsewhere.setattr(llvm, "host", lambda: target)
        expected = predict_afresh()
    foreign = set(cache.directory().iterdir())
    assert_identical(predict_afresh(), expected)
    own = set(cache.directory().iterdir()) - foreign
    for theirs, ours in zip(sorted(foreign, key=kind), sorted(own, key=kind), strict=True):
        theirs.replace(ours)
    assert_identical(predict_afresh(), expected)
    assert len(compilations) == 3


def test_four_cold_processes_share_one_folder(tmp_path):
    script = """
import dunnock as dn
print(dn.Model(dn.nn.Dense(2), dn.Input(3), seed=0).predict([[1, 2, 3]]).tolist())
"""
    folder = tmp_path / "not" / "yet"
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda _: run_python("-c", script, DUNNOCK_CACHE=folder), range(4))
    expected = dn.Model(nn.Dense(2), dn.Input(3), seed=0).predict([[1, 2, 3]]).tolist()
    assert {(each.stdout, each.stderr) for each in results} == {(f"{expected}\n", "")}
    assert {entry.suffix for entry in folder.iterdir()} == {".code"}


def test_only_what_a_killed_writer_left_is_swept_up(compilations, monkeypatch):
    cache.directory().mkdir()
    names = [".a.code.0123456789ab.partial", "notes.partial", ".b.code.0123456789ab.partial"]
    paths = abandoned, unrelated, _ = [cache.directory() / name for name in names]
    for path in paths:
        path.touch()
    for path in (abandoned, unrelated):
        os.utime(path, (0, 0))
    monkeypatch.setattr(cache, "MAXIMUM_BYTES", 100)  # So small a cache is swept at every write.
    cache.write("key", b"code")
    assert [path.exists() for path in paths] == [False, True, True]


@needs_posix
def test_eviction_passes_over_an_entry_that_has_gone(compilations, monkeypatch):
    monkeypatch.setattr(cache, "MAXIMUM_BYTES", 25_000)
    cache.directory().mkdir()
    (cache.directory() / "gone.code").symlink_to("nowhere")
    for key in "abcde":
        cache.write(key, bytes(10_000))
    assert sum(path.exists() for path in cache.directory().iterdir()) == 2


def test_a_dropped_model_leaves_no_code_graph_or_weights(compilations, tmp_path):
    def use_and_drop():
        model, x = dn.Model(mlp(3, 2), dn.Input(2)), np.ones((2, 2), np.float32)
        trainer = dn.Trainer(model, dn.losses.mse, dn.optim.adam())
        trainer.fit(x, x, checkpoint=tmp_path / "run", progress=False)
        model.predict(x), model.predict_one(x[0]), trainer.evaluate(x, x)
        parts = (
            model.internals.blueprint.graph,
            *model.internals.weights.arrays.values(),
            *code_cache._loaded.values(),
        )
        return list(map(weakref.ref, parts))

    references = use_and_drop()
    gc.collect()
    assert len(references) > 5 and not any(each() is not None for each in references)


def test_an_engine_goes_with_the_last_of_its_code(compilations, monkeypatch):
    monkeypatch.setattr(llvm, "_LIBRARIES_PER_ENGINE", 1)
    engines, create = [], llvm.binding.create_lljit_compiler

    def noted(**options):
        engines.append(weakref.ref(engine := create(**options)))
        return engine

    monkeypatch.setattr(llvm.binding, "create_lljit_compiler", noted)
    llvm._engine.cache_clear()
    kept, x = dn.Model(mlp(1), dn.Input(3)), np.ones((2, 3))
    expected = kept.predict(x)
    for _ in range(3):
        predict_afresh()
    gc.collect()
    assert [engine() is not None for engine in engines] == [True, False, False, True]
    assert_identical(kept.predict(x), expected)


def test_dropped_models_dont_wait_for_pythons_own_collections(monkeypatch):
    monkeypatch.setattr(resources, "_BYTES_BETWEEN_COLLECTIONS", 2**22)
    thresholds, weights = gc.get_threshold(), []
    gc.set_threshold(10**9)  # In a large program, a full collection is about this rare.
    try:
        for _ in range(12):
            model = dn.Model(nn.Dense(512, name="only"), dn.Input(512), backend="numpy")
            model.predict(np.ones((1, 512)))
            weights.append(weakref.ref(model.internals.weights.arrays["only.weight"]))
        assert sum(each() is not None for each in weights) <= 6
    finally:
        gc.set_threshold(*thresholds)


@pytest.fixture
def lowerings(compilations, monkeypatch):
    monkeypatch.setattr(code_cache, "_recent", BoundedCache())
    made, lower = [], code.compile_graph
    monkeypatch.setattr(code, "compile_graph", lambda *a, **k: made.append(1) or lower(*a, **k))
    return made


def test_no_hyperparameter_makes_a_new_graph(lowerings, rng):
    x, y = rng.standard_normal((8, 3), np.float32), rng.standard_normal((8, 2), np.float32)
    # Some of these equal each other, or one, or a constant inside the random draws.
    for rate, dropout, beta, clip in [(0.02, 0.3, 0.8, 5), (1, 0.1, 0.9, 1), (0.5, 0.5, 0.5, 0.5)]:
        results = []
        for backend in ("native", "numpy"):
            net = nn.Sequential(nn.Dense(5), nn.Dropout(dropout), nn.Dense(2))
            model = dn.Model(net, dn.Input(3), seed=int(10 * beta), backend=backend).copy()
            optimizer = dn.optim.adam(rate, betas=(beta, 0.99))
            trainer = dn.Trainer(model, dn.losses.mse, optimizer, clip_norm=clip)
            trainer.step(x, y)
            trainer.fit(x, y, batch_size=3, progress=False)
            results.append(model.get_flat())
        assert_close(*results)
    assert len(lowerings) == 1


def test_streams_and_copies_share_their_code_and_not_their_arrays(lowerings):
    model, x = dn.Model(nn.GRU(4), dn.Input(3, sequence=True)), np.ones(3)
    twin, first = model.copy(), model.stream()(x)
    twin.set_flat(twin.get_flat() * 0)
    assert not twin.stream()(x).any() and first.any()
    assert_identical(model.stream()(x), first)
    assert len(lowerings) == 1


def test_a_warm_cache_skips_lowering(lowerings):
    expected = predict_afresh()
    code_cache._recent.clear()
    gc.collect()
    assert not code_cache._loaded
    assert_identical(predict_afresh(), expected)
    assert len(lowerings) == 1


def test_graphs_that_print_alike_keep_their_own_code():
    for count in (2, 3):
        batch = dn.Ragged([np.ones((2, 1))] * count)
        assert len(dn.jit(dn.last_step)(batch)) == count
    for table in np.eye(2, 40, dtype=int):
        assert_identical(dn.jit(lambda x, table=table: x + table)(np.zeros(40, int)), table)


def test_evaluate_keeps_only_its_recent_metrics():
    trainer = dn.Trainer(dn.Model(mlp(2), dn.Input(3)), dn.losses.mse, dn.optim.sgd(0.1))
    kept = weakref.WeakSet()
    for _ in range(20):
        kept.add(metric := lambda output, target: output.max(-1))
        trainer.evaluate(np.ones((2, 3)), np.ones((2, 2)), metrics={"peak": metric})
    gc.collect()
    assert len(kept) <= 8
