"""Threads, forks, other processes, copies and the exit."""

import copy
import math
import multiprocessing
import pickle
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import arrays, assert_close, assert_identical, mlp, needs_posix, run_python

import dunnock as dn
from dunnock import nn
from dunnock.system.cores import available_cores
from dunnock.system.resources import cpu_quota

# A hang ends with every thread's stack.
PRELUDE = """
import faulthandler, os, signal, threading, time, numpy as np, dunnock as dn
faulthandler.dump_traceback_later(60, exit=True)
x = np.ones((256, 64), np.float32)

def trainer(width=64, loss=dn.losses.mse):
    net = dn.nn.Sequential(dn.nn.Dense(width), dn.nn.Dense(64))
    return dn.Trainer(dn.Model(net, dn.Input(64)), loss, dn.optim.sgd(1e-3))

def keep_calling(call):
    started = threading.Event()
    def work():
        for _ in range(10**7):
            call()
            started.set()
    threading.Thread(target=work, daemon=True).start()
    started.wait()

def in_a_fork(call):
    if not (child := os.fork()):
        signal.alarm(30)
        call()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def run_script(script, **environment):
    source = PRELUDE + textwrap.dedent(script)
    result = run_python("-W", "ignore::DeprecationWarning", "-c", source, **environment)
    assert result.stderr == ""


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


def test_many_threads_make_a_models_first_call(rng):
    model, x = dn.Model(mlp(11, 3), dn.Input(20)), rng.standard_normal((9, 20))
    with ThreadPoolExecutor(6) as threads:
        found = list(threads.map(lambda rows: model.predict(x[:rows]), range(6)))
    assert_close(found, [model.predict(x[:rows]) for rows in range(6)])


@pytest.mark.filterwarnings("ignore:.*fork")
@needs_posix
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


def test_spawn_after_the_pool_has_run(always_shard, rng):
    dn.set_threads(2)
    model, x = dn.Model(mlp(40, 3), dn.Input(20)), rng.standard_normal((50, 20))
    expected = model.predict(x)
    with multiprocessing.get_context("spawn").Pool(1) as processes:
        assert_close(processes.apply_async(model.predict, [x]).get(60), expected)


@needs_posix
def test_fork_while_other_threads_train():
    script = """
        trainers = [trainer() for _ in range(4)]
        for each in trainers:
            keep_calling(lambda each=each: each.step(x, x))
        for _ in range(3):
            in_a_fork(lambda: [each.step(x, x) for each in trainers])
    """
    run_script(script, DUNNOCK_THREADS=2)


@needs_posix
@pytest.mark.parametrize("threads", [1, 2])
def test_fork_and_exit_while_another_thread_compiles(threads, tmp_path):
    script = """
        from dunnock.runtime.native import executable as native
        code_for, inside, forked = native.code_for, *map(threading.Semaphore, (0, 0))
        def paused(canonical):
            native.code_for = code_for
            inside.release(), forked.acquire()
            return code_for(canonical)
        native.code_for = paused
        threading.Thread(target=trainer(1).model.predict_one, args=[x[0]], daemon=True).start()
        inside.acquire()
        in_a_fork(lambda: trainer(1).model.predict(x))
        forked.release()

        widths = iter(range(2, 10**6))
        keep_calling(lambda: trainer(next(widths)).step(x, x))
        time.sleep(0.05)
        in_a_fork(lambda: trainer(1).model.predict(x))
    """
    run_script(script, DUNNOCK_CACHE=tmp_path, DUNNOCK_THREADS=threads)


def test_exit_while_daemon_threads_are_in_mid_call():
    script = """
        one, other, many = trainer(), trainer().model, x.repeat(50, 0)
        keep_calling(lambda: one.step(many, many))
        keep_calling(lambda: other.predict(many))
    """
    run_script(script, DUNNOCK_THREADS=3)


def test_two_models_that_read_each_other_never_deadlock():
    script = """
        a, b = (trainer().model for _ in range(2))
        x, at, threads = x[:4], a.get_flat(), []
        for model, other in ((a, b), (b, a)):
            loss = lambda y, t, other=other: dn.losses.mse(other(y), t)
            objective, newton = dn.Objective(model, loss), dn.HessianFree(model, loss)
            learner = dn.Trainer(model, loss, dn.optim.sgd(1e-3))
            def work(objective=objective, learner=learner, newton=newton):
                for _ in range(60):
                    objective.value(x, x), objective.value(x, x, at=at)
                    learner.step(x, x), learner.inspect(x, x)
                newton.step(x, x)
            threads.append(threading.Thread(target=work))
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    run_script(script)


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


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "300000 100000"}, 1),
        ("0::/not/mounted", {"cpu.max": "100000 100000"}, 1),
        ("0::/a", {"b/cpu.max": "100000 100000"}, math.inf),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "2", "cpu/a/cpu.cfs_period_us": "4"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "4"}, math.inf),
    ],
)
def test_the_default_thread_count_respects_a_quota(groups, files, quota, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == quota
    assert available_cores(tmp_path) == (1 if quota <= 1 else available_cores(tmp_path / "absent"))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_trainer_copied_in_mid_step_goes_on_alike_and_alone(duplicate, rng):
    net = nn.Sequential(nn.Dense(9), nn.BatchNorm(), nn.Dropout(0.2), nn.Dense(3))
    optimizer = dn.optim.adam(dn.optim.warm_up(0.1, 9))
    loss = dn.losses.cross_entropy(label_smoothing=0.1)
    trainer = dn.Trainer(dn.Model(net, dn.Input(4)), loss, optimizer, clip_norm=1)
    x, y = rng.standard_normal((8, 4)), np.arange(8) % 3
    trainer.step(x, y)
    flat = trainer.gradient(x, y)[1]
    twin, halfway = duplicate(trainer), duplicate(trainer)

    def go_on(trainer):
        trainer.apply_gradient(flat)
        return arrays([trainer.step(x, y), trainer.model.get_weights()])

    second = trainer.gradient(x, y)
    assert_identical(twin.gradient(x, y), second)
    expected = go_on(trainer)
    assert_identical(go_on(twin), expected)
    halfway.gradient(x, y)
    assert_identical(go_on(halfway), expected)
