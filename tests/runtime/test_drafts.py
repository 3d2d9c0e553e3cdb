"""Code that starts as a draft, and is optimised in the background. CI runs this on other hosts."""

import gc
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import assert_identical, mlp, needs_posix, run_python, sequences, state

import dunnock as dn
from dunnock import nn
from dunnock.runtime.native import codegen, compile_process, linking
from dunnock.runtime.native.background import background


@pytest.fixture
def may_optimise(compilations, monkeypatch):
    """Two threads and an empty cache. No draft is replaced until this event is set."""
    event, generate_each = threading.Event(), compile_process.generate_each

    def held(jobs):
        assert event.wait(100)
        yield from generate_each(jobs)

    monkeypatch.setattr(compile_process, "generate_each", held)
    monkeypatch.setattr(linking, "_DRAFT_PIECE", 1)
    dn.set_threads(2)
    yield event
    event.set()
    dn.finish_compiling()


def has_drafts(executables):
    return any(each.code.functions.has_drafts for each in executables)


def recurrent(rng):
    net = nn.Sequential(nn.GRU(9), nn.Dropout(0.1), nn.Attention(3), nn.Dense(2))
    x, y = (sequences(rng, [5, 0, 3, 7], size) for size in (3, 2))
    return dn.Model(net, dn.Input(3, sequence=True), seed=0), dn.losses.mse, x, y


def convolutional(rng):
    net = nn.Sequential(nn.Conv2d(5, 3), nn.BatchNorm(), dn.gelu, nn.Flatten(), nn.Dense(3))
    x, y = rng.standard_normal((6, 5, 5, 2)), rng.integers(0, 3, 6)
    return dn.Model(net, dn.Input((5, 5, 2)), seed=0), dn.losses.cross_entropy, x, y


@pytest.mark.parametrize("case", [recurrent, convolutional])
def test_a_draft_gives_the_same_bits(case, may_optimise, executables, rng):
    model, loss, x, y = case(rng)
    trainer = dn.Trainer(model, loss, dn.optim.adam(0.01))
    trainer.checkpoint(start := Path(os.environ["DUNNOCK_CACHE"]).with_name("start"))

    def trained():
        trainer.restore(start)
        return [trainer.step(x, y) for _ in range(3)], state(trainer)

    as_draft = trained()
    tables = [each.code.functions.addresses for each in executables]
    before = np.concatenate(tables)
    assert has_drafts(executables)
    may_optimise.set()
    dn.finish_compiling()
    assert not has_drafts(executables) and (np.concatenate(tables) != before).all()
    assert_identical(trained(), as_draft)


def small_model():
    return dn.Model(mlp(7, 2), dn.Input(3), seed=0)


X = np.ones((2, 3), np.float32)


def test_one_thread_compiles_nothing_in_the_background(may_optimise, executables):
    model = small_model()
    model.predict(X)
    assert has_drafts(executables)
    threading.Timer(0.05, may_optimise.set).start()
    dn.set_threads(1)
    assert not has_drafts(executables)
    may_optimise.clear()
    model.predict_one(X[0])
    dn.Model(mlp(5), dn.Input(3)).predict(X)
    assert not has_drafts(executables)
    assert "dunnock-compiler" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_later_program_goes_on_from_a_draft(threads, may_optimise, compilations, monkeypatch):
    with monkeypatch.context() as ended_early:
        ended_early.setattr(background, "submit", lambda owner, task: None)
        expected = small_model().predict(X)
    may_optimise.set()
    dn.set_threads(threads)
    for _ in range(2):
        gc.collect()
        assert not linking._bundles
        assert_identical((model := small_model()).predict(X), expected)
        dn.finish_compiling()
        assert not any(bundle.drafts for bundle in linking._bundles.values())
        del model
    # With one thread it waits for optimised code. With two it uses the draft, and so doesn't.
    assert len(compilations) == (2 if threads == 1 else 1)


def test_nothing_waits_for_a_dropped_model(may_optimise):
    dropped, kept = (dn.Model(mlp(width, 2), dn.Input(3)) for width in (5, 6))
    dropped.predict(X), kept.predict(X)
    bundles = set(linking._bundles.values())
    del dropped
    gc.collect()
    may_optimise.set()
    dn.finish_compiling()
    assert sorted(bool(bundle.drafts) for bundle in bundles) == [False, True]


def test_a_draft_is_optimised_even_without_a_helper(may_optimise, executables, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/absent/python")
    model = small_model()
    expected = model.predict(X)
    may_optimise.set()
    dn.finish_compiling()
    assert not has_drafts(executables)
    assert_identical(model.predict(X), expected)


_START = """
import os, sys, threading, time, dunnock as dn
from dunnock.runtime.native import codegen, linking
linking._DRAFT_PIECE = 1
model = dn.Model(dn.nn.Dense(1, init=1.0), dn.Input(2))
"""


def test_a_thread_may_go_on_compiling_after_the_main_one_ends(tmp_path):
    script = f"""{_START}
source, compiling = linking._source, threading.Event()
def after_the_end(*arguments):
    compiling.set()
    threading.main_thread().join()
    return source(*arguments)
linking._source = after_the_end
threading.Thread(target=lambda: print(model.predict([[1, 2]]))).start()
compiling.wait()
"""
    result = run_python("-c", script, DUNNOCK_CACHE=tmp_path, DUNNOCK_THREADS=2)
    assert (result.stdout, result.stderr) == ("[[3.]]\n", "")


@needs_posix
def test_both_sides_of_a_fork_have_optimised_code(tmp_path):
    script = f"""{_START}
model.predict([[1, 2]])
child = os.fork()
drafts = any(bundle.drafts for bundle in linking._bundles.values())
child and os.waitpid(child, 0)
print(drafts, threading.active_count(), model.predict([[1, 2]]), flush=True)
child or os._exit(0)
"""
    result = run_python("-W", "error", "-c", script, DUNNOCK_CACHE=tmp_path, DUNNOCK_THREADS=2)
    assert (result.stdout, result.stderr) == ("False 1 [[3.]]\n" * 2, "")


@needs_posix
@pytest.mark.parametrize("ending", ["pass", "dn.finish_compiling()"], ids=["exit", "ctrl-c"])
def test_the_helper_ends_with_the_program(ending, tmp_path):
    endless, pid = tmp_path / "endless.py", tmp_path / "pid"
    endless.write_text(
        f"import os, time\nos.symlink(str(os.getpid()), {str(pid)!r})\ntime.sleep(200)"
    )
    script = f"""{_START}
import faulthandler, signal
faulthandler.dump_traceback_later(60, exit=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
codegen.__file__ = {str(endless)!r}
print(model.predict([[1, 2]]))
while not os.path.islink({str(pid)!r}):
    time.sleep(0.01)
(timer := threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])).daemon = True
try:
    timer.start()
    {ending}
    timer.cancel()
except KeyboardInterrupt:
    print(model.predict([[2, 2]]))
"""
    result = run_python("-c", script, DUNNOCK_CACHE=tmp_path / "cache", DUNNOCK_THREADS=2)
    expected = "[[3.]]\n" if ending == "pass" else "[[3.]]\n[[4.]]\n"
    assert (result.stdout, result.stderr) == (expected, "")
    with pytest.raises(ProcessLookupError):
        os.kill(int(os.readlink(pid)), 0)


@needs_posix
def test_the_helper_of_a_killed_program_ends_itself():
    command = [sys.executable, codegen.__file__, str(os.getppid())]  # That isn't its parent.
    with subprocess.Popen(command, stdin=subprocess.PIPE) as helper:
        assert helper.wait(60) == 1
