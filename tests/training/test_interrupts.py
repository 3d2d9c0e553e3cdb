"""Ctrl-C, a kill and a full disk, and the checkpoints that outlast them."""

import functools
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import (
    interrupted_at,
    mlp,
    needs_posix,
    run_python,
    state,
    updates_at_interrupts,
)

import dunnock as dn
from dunnock import nn
from dunnock.runtime.native import codegen, llvm
from dunnock.system.interrupts import finalize


def make():
    net = nn.Sequential(nn.Dense(9), nn.BatchNorm(), dn.relu, nn.Dropout(0.2), nn.Dense(3))
    optimizer = dn.optim.adam(dn.optim.cosine_decay(0.03, 60))
    return dn.Trainer(dn.Model(net, dn.Input(4), seed=0), dn.losses.cross_entropy, optimizer)


@pytest.fixture
def data(rng):
    return rng.standard_normal((12, 4), np.float32), np.arange(12) % 3


@pytest.mark.slow
def test_fit_resumes_bit_for_bit_wherever_ctrl_c_falls(data, tmp_path):
    trainer = make()
    fit = functools.partial(trainer.fit, *data, epochs=2, batch_size=3, validation=0.25)
    assert updates_at_interrupts(trainer, fit, tmp_path, every=23) == set(range(7))


@pytest.mark.parametrize("change", ["restore", "apply_gradient", "set_flat", "reset"])
def test_ctrl_c_never_leaves_half_a_change(change, data, tmp_path):
    trainer, start, later = make(), tmp_path / "start", tmp_path / "later"
    for path in (start, later):
        trainer.step(*data)
        trainer.checkpoint(path)
    flat = np.ones_like(trainer.model.get_flat())
    call = {
        "restore": lambda: trainer.restore(later),
        "apply_gradient": lambda: trainer.apply_gradient(flat),
        "set_flat": lambda: trainer.model.set_flat(flat),
        "reset": trainer.reset,
    }[change]
    found = set()
    for count in range(0, 10**4, 11 if change == "restore" else 2):
        trainer.restore(start)
        trainer.gradient(*data)
        stopped = interrupted_at(count, call) if count else call() is None
        found.add(b"".join(x.tobytes() for each in state(trainer) for x in each.values()))
        if not stopped:
            break
    assert len(found) == 2


def test_ctrl_c_in_a_finaliser_is_not_lost():
    owner, released = set(), []
    finalize(owner, lambda: released.append(signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        del owner
        for _ in range(1000):
            time.sleep(0.01)
    assert released


def test_long_code_is_the_same_from_a_helper_or_without_one(monkeypatch):
    source = dn.Model(mlp(5, 2), dn.Input(3)).explain("llvm")
    job = str(source), llvm.host()
    expected = llvm.machine_code(*job)
    monkeypatch.setattr(llvm, "_LONGEST_SOURCE_IN_PROCESS", 0)
    with monkeypatch.context() as here:
        here.delattr(codegen, "generate")
        assert llvm.machine_code(*job) == expected
    monkeypatch.setattr(sys, "executable", "/absent/python")
    assert llvm.machine_code(*job) == expected


@needs_posix
def test_ctrl_c_ends_a_long_compilation_and_leaves_the_process_usable(tmp_path):
    endless = tmp_path / "endless.py"
    endless.write_text(
        "import os, signal, sys, time\nsys.stdin.buffer.read()\n"
        "open(__file__ + '.pid', 'w').write(str(os.getpid()))\n"
        "os.kill(os.getppid(), signal.SIGINT)\ntime.sleep(100)"
    )
    script = f"""
import faulthandler, os, signal, dunnock as dn
from dunnock.runtime.native import codegen, llvm
faulthandler.dump_traceback_later(60, exit=True)
llvm._LONGEST_SOURCE_IN_PROCESS, real, codegen.__file__ = 0, codegen.__file__, {str(endless)!r}
model = dn.Model(dn.nn.Dense(1, init=1.0), dn.Input(2))
try:
    model.predict([[1, 2]])
except KeyboardInterrupt:
    codegen.__file__ = real
    if not (child := os.fork()):
        os._exit(int(model.predict([[1, 2]]).item()))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), model.predict([[1, 2]]))
"""
    result = run_python("-W", "ignore", "-c", script, DUNNOCK_CACHE=tmp_path / "cache")
    assert (result.stdout, result.stderr) == ("3 [[3.]]\n", "")
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path(f"{endless}.pid").read_text()), 0)


@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "killed"])
@pytest.mark.parametrize("write", ["model.save", "checkpoint"])
@needs_posix
def test_a_write_that_stops_halfway_leaves_the_previous_file(write, killed, tmp_path):
    path = tmp_path / "file.safetensors"
    path.write_bytes(b"previous")
    script = f"""
import resource, signal, dunnock as dn
trainer = dn.Trainer(dn.Model(dn.nn.Dense(99), dn.Input(99)), dn.losses.mse, dn.optim.adam())
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
trainer.{write}({str(path)!r})
"""
    result = run_python("-B", "-c", script, check=False)
    assert result.returncode == -signal.SIGXFSZ if killed else "File too large" in result.stderr
    assert path.read_bytes() == b"previous"
    left = list(tmp_path.glob(".*.partial"))
    assert len(left) == killed
    for partial in left:
        os.utime(partial, (0, 0))
    make().checkpoint(path)
    assert list(tmp_path.iterdir()) == [path]
