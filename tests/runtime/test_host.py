"""What differs between systems and processors. CI runs this under Wine and QEMU as well."""

import _thread
import ctypes
import multiprocessing
import os
import platform
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, needs_posix, run_python, sequences

import dunnock as dn
from dunnock import nn
from dunnock.runtime.native import cache, codegen, compile_process, cpython, llvm
from dunnock.runtime.native.executable import NativeExecutable
from dunnock.system import cores, files

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="is about Windows")
on_arm_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "aarch64"), reason="is about Arm Linux"
)


def recurrent(rng):
    layers = nn.Conv1d(6, 2, padding="causal"), nn.GRU(9), nn.Dense(2)
    lengths = [5, 0, 3, 7]
    x, y = sequences(rng, lengths, 3), sequences(rng, lengths, 2)
    return layers, dn.Input(3, sequence=True), dn.losses.mse, x, y


def convolutional(rng):
    layers = nn.Conv2d(5, 3, bias=False), nn.BatchNorm(), dn.gelu, nn.Flatten(), nn.Dense(3)
    x, y = rng.standard_normal((6, 5, 5, 2)), rng.integers(0, 3, 6)
    return layers, dn.Input((5, 5, 2)), dn.losses.cross_entropy, x, y


def wide(rng):
    """Its panels take many pages of stack, which Windows must be given in order."""
    x, y = rng.standard_normal((40, 600)), rng.standard_normal((40, 500))
    return [nn.Dense(500)], dn.Input(600), dn.losses.mse, x, y


@pytest.mark.parametrize("case", [recurrent, convolutional, wide])
def test_training_on_threads_and_saving_agree_with_numpy(case, always_shard, tmp_path):
    def trained(backend):
        layers, declared, loss, x, y = case(np.random.default_rng(0))
        model = dn.Model(nn.Sequential(*layers), declared, seed=0, backend=backend)
        trainer = dn.Trainer(model, loss, dn.optim.sgd(0.1, momentum=0.9))
        losses = np.float32([trainer.step(x, y) for _ in range(3)])
        model.save(tmp_path / "modèle.safetensors")
        loaded = dn.load(tmp_path / "modèle.safetensors", backend=backend)
        return losses, loaded.get_flat(), loaded.predict(x)

    dn.set_threads(3)
    assert_close(trained("native"), trained("numpy"))


def test_a_stream_agrees_with_numpy(rng):
    layers, declared, _, x, _ = recurrent(rng)
    model, oracle = (
        dn.Model(nn.Sequential(*layers), declared, seed=0, backend=each)
        for each in ("native", "numpy")
    )
    stream = model.stream()
    assert_close(np.stack([stream(step) for step in x[3]]), oracle.predict_one(x[3]))


def test_the_profile_has_a_clock(rng):
    model = dn.Model(nn.Dense(64), dn.Input(64))
    profile = model.profile(rng.standard_normal((200, 64)), seconds=0)
    assert sum(kernel.flops for kernel in profile.kernels) == 2 * 200 * 64 * 64
    assert sum(kernel.seconds for kernel in profile.kernels) > 0


@pytest.mark.parametrize("rows", [1, 50_000], ids=["keeping the GIL", "releasing it"])
def test_a_repeated_call_goes_straight_to_native_code(rows, monkeypatch, rng):
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        pytest.skip("needs a GIL")
    assert cpython.api() is not None
    model, x = dn.Model(mlp(5, 2), dn.Input(3)), rng.standard_normal((rows, 3), np.float32)
    expected = [model.predict(x) for _ in range(3)]
    monkeypatch.setattr(NativeExecutable, "__call__", None)
    assert_identical([model.predict(x) for _ in range(3)], expected)


def test_a_spawned_process_takes_its_code_from_the_cache(compilations, rng):
    def entries():
        return {path: path.stat().st_ino for path in cache.directory().iterdir()}

    model, x = dn.Model(mlp(13, 7, 2), dn.Input(3)), rng.standard_normal((5, 3))
    expected, before = model.predict(x), entries()
    with multiprocessing.get_context("spawn").Pool(1) as processes:
        assert_identical(processes.apply_async(model.predict, [x]).get(200), expected)
    assert compilations and entries() == before


def test_ctrl_c_ends_the_helper_process(monkeypatch, tmp_path):
    script, started = tmp_path / "endless.py", tmp_path / "started"
    script.write_text(f"import time; open({str(started)!r}, 'w'); time.sleep(1000)", "utf-8")
    monkeypatch.setattr(codegen, "__file__", str(script))

    def interrupt():
        for _ in range(2000):
            if started.exists():
                return _thread.interrupt_main()
            time.sleep(0.05)
        return None

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        compile_process.generate(())


def test_saving_waits_for_a_reader_of_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        writer = threading.Thread(target=files.write_atomically, args=[path, b"new"])
        writer.start()
        writer.join(0.2)
        assert reader.read() == b"old"
    writer.join()
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"new"]


@on_windows
def test_a_file_that_stays_open_is_kept_and_so_is_the_new_one(monkeypatch, tmp_path):
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0.1)
    model, path = dn.Model(mlp(2), dn.Input(3)), tmp_path / "model.safetensors"
    path.write_bytes(b"old")
    with path.open("rb"), pytest.raises(PermissionError, match="has it open") as raised:
        model.save(path)
    [spare] = set(tmp_path.iterdir()) - {path}
    assert path.read_bytes() == b"old" and spare.name in str(raised.value)
    assert_identical(dn.load(spare).get_weights(), model.get_weights())


@on_windows
def test_the_pool_respects_an_affinity_on_windows():
    script = """
import ctypes, dunnock as dn
ctypes.windll.kernel32.SetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.c_size_t(1))
print(dn.get_threads())
"""
    assert run_python("-c", script, DUNNOCK_THREADS="").stdout == "1\n"


@pytest.mark.parametrize(("known", "expected"), [({b"hw.perflevel0.logicalcpu": 6}, 6), ({}, 10)])
def test_a_mac_counts_its_performance_cores(known, expected, monkeypatch):
    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int), *[ctypes.c_void_p] * 2)
    def sysctl(name, value, *_):
        value[0] = known.get(name, value[0])

    system = SimpleNamespace(sysctlbyname=lambda *arguments: sysctl(*arguments[:4]))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: system)
    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    assert len(cores.allowed_cores()) == expected


def pretend_host(monkeypatch, triple, cpu="generic"):
    """An Arm host, of which LLVM knows no features."""

    def unknown():
        raise RuntimeError

    monkeypatch.setattr(llvm.binding, "get_host_cpu_features", unknown)
    monkeypatch.setattr(llvm.binding, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm.binding, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(llvm, "_host", llvm._host.__wrapped__)


def test_a_mac_whose_features_llvm_does_not_know_gets_code(monkeypatch):
    pretend_host(monkeypatch, "arm64-apple-darwin24.0.0", "apple-m2")
    assert "fmla.4s" in dn.Model(nn.Dense(8), dn.Input(8)).explain("assembly")


def quantized(backend):
    x = np.random.default_rng(0).random((16, 64), "float32")
    return dn.Model(nn.Dense(32), dn.Input(64), seed=0, backend=backend).quantize(x), x


def dot_products(model):
    return {"sdot", "usdot"} & set(model.explain("assembly").split())


@pytest.mark.skipif(sys.platform != "linux", reason="is about Linux")
@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [({}, set()), ({16: 1 << 20}, {"sdot"}), ({16: 1 << 20, 26: 1 << 13}, {"usdot"})],
)
def test_linux_tells_which_dot_products_to_use(capabilities, expected, monkeypatch):
    model, _ = quantized("numpy")
    pretend_host(monkeypatch, "aarch64-unknown-linux-gnu")
    libc = SimpleNamespace(getauxval=lambda entry: capabilities.get(entry.value, 0))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: libc)
    assert dot_products(model) == expected


@on_arm_linux
def test_an_arm_host_uses_the_dot_products_that_numpy_finds():
    (model, x), (oracle, _) = quantized("native"), quantized("numpy")
    assert bool(dot_products(model)) == np._core._multiarray_umath.__cpu_features__["ASIMDDP"]
    assert_identical(model.predict(x), oracle.predict(x))


def test_windows_on_arm_gets_arm_code_that_calls_no_library(monkeypatch, rng):
    layers, declared, loss, x, y = wide(rng)
    trainer = dn.Trainer(dn.Model(*layers, declared, backend="numpy"), loss, dn.optim.sgd(0.1))
    pretend_host(monkeypatch, "aarch64-pc-windows-msvc")
    assembly = trainer.explain(x, y, form="assembly")
    assert "fmla" in assembly and "str\txzr, [sp]" in assembly  # The stack's pages, in order.
    assert "x18" not in assembly and "chkstk" not in assembly


@on_arm_linux
def test_the_code_for_windows_on_arm_runs_with_its_loader(always_shard, monkeypatch, tmp_path):
    pretend_host(monkeypatch, "aarch64-pc-windows-msvc")
    llvm._engine(0)  # It initialises LLVM.
    engine = llvm.binding.create_lljit_compiler(use_jit_link=False)
    monkeypatch.setattr(llvm, "_engine", lambda _: engine)
    test_training_on_threads_and_saving_agree_with_numpy(wide, always_shard, tmp_path)


@needs_posix
def test_a_fork_meets_no_worker_and_the_pool_then_runs_again():
    script = """
import os, threading, numpy as np, dunnock as dn
model, x = dn.Model(dn.nn.Dense(300), dn.Input(300)), np.ones((200, 300), np.float32)
expected = model.predict(x)
for _ in range(3):
    if not (child := os.fork()):
        os._exit(not np.array_equal(model.predict(x), expected))
    print(os.waitpid(child, 0)[1], threading.active_count(), end=" ")
    assert np.array_equal(model.predict(x), expected)
    print(threading.active_count())
"""
    result = run_python("-W", "always", "-c", script, DUNNOCK_THREADS=3, OPENBLAS_NUM_THREADS=1)
    assert (result.stdout, result.stderr) == ("0 1 3\n" * 3, "")
