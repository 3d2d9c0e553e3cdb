import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, assert_identical, mlp, run_python

import dunnock as dn
from dunnock import nn


def trainer_of(model, optimizer=None):
    return dn.Trainer(model, dn.losses.mse, optimizer or dn.optim.adam(0.01))


def small():
    return dn.Model(mlp(8, 2), dn.Input(3), seed=0)


@pytest.fixture
def data(rng):
    x = rng.standard_normal((32, 3), np.float32)
    return x, np.tanh(x[:, :2] - x[:, 1:])


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_accumulated_gradients_from_another_model_make_the_same_step(data):
    (x, y), whole, shared = data, trainer_of(small()), trainer_of(small())
    worker = trainer_of(shared.model.copy())
    for _ in range(3):
        whole.step(x, y)
        worker.model.copy_from(shared.model)
        shared.apply_gradient(sum(worker.gradient(x[n::4], y[n::4])[1] for n in range(4)) / 4)
    assert_close(shared.model.get_flat(), whole.model.get_flat())
    assert (shared.updates, worker.updates) == (3, 0)


def test_each_gradient_has_its_own_draws_and_the_first_has_a_steps(data):
    net = nn.Sequential(nn.Dense(8), nn.Dropout(0.5), nn.Dense(2))
    halves, whole = (trainer_of(dn.Model(net, dn.Input(3), seed=0)) for _ in range(2))
    for _ in range(2):
        found = [halves.gradient(*data) for _ in range(3)]
        assert len({loss for loss, _ in found}) == 3
        halves.apply_gradient(found[0][1])
        assert whole.step(*data) == pytest.approx(found[0][0], rel=1e-5)


def test_reset_gives_a_fresh_optimizer(data):
    used = trainer_of(small())
    used.step(*data)
    used.reset()
    fresh = trainer_of(used.model.copy())
    used.step(*data), fresh.step(*data)
    assert_identical(used.model.get_flat(), fresh.model.get_flat())


def test_a_bad_gradient_changes_nothing():
    trainer = trainer_of(small())
    flat = trainer.model.get_flat()
    with pytest.raises(FloatingPointError):
        trainer.apply_gradient(np.append(flat[1:], np.nan))
    with pytest.raises(ValueError, match="the gradient"):
        trainer.apply_gradient(flat[1:])
    assert_identical(trainer.model.get_flat(), flat)
    assert trainer.updates == 0


@pytest.mark.usefixtures("eager_switching")
def test_no_update_is_lost_and_none_is_seen_in_half():
    """Every update adds 1 to every weight, so a whole model has only one value in it."""

    def net(x):
        return dn.concatenate([nn.Dense(256, init=0.0, bias=False)(x) for _ in range(4)], axis=-1)

    shared, workers, updates = dn.Model(net, dn.Input(64)), 3, 150
    trainer, target = trainer_of(shared, dn.optim.sgd(1.0)), shared.copy()
    ones, finished = np.ones((2, 64), np.float32), threading.Event()

    def learn():
        own = dn.Trainer(shared.copy(), lambda output, _: -output.sum(-1), dn.optim.sgd(0.0))
        for _ in range(updates):
            own.model.copy_from(shared)
            assert np.ptp(own.model.get_flat()) == 0
            trainer.apply_gradient(own.gradient(ones)[1])

    def watch(look):
        seen = set()
        while not finished.is_set():
            values = look()
            assert np.ptp(values) == 0
            seen.add(values.flat[0])
            time.sleep(0)
        return seen

    def blended():
        target.blend(shared, 1.0)
        return target.predict_one(ones[0])

    looks = [lambda: shared.predict_one(ones[0]), lambda: shared.predict(ones), blended]
    for look in looks:
        look()
    with ThreadPoolExecutor(workers + len(looks)) as pool:
        watchers = [pool.submit(watch, look) for look in looks]
        try:
            for learner in [pool.submit(learn) for _ in range(workers)]:
                learner.result()
        finally:
            finished.set()
        assert all(len(watcher.result()) > 5 for watcher in watchers)
    assert trainer.updates == workers * updates
    assert (shared.get_flat() == workers * updates).all()


def test_workers_train_one_shared_model(data):
    shared = trainer_of(small())
    before = shared.evaluate(*data)["loss"]

    def work(seed):
        own = trainer_of(shared.model.copy(seed=seed))
        for _ in range(200):
            own.model.copy_from(shared.model)
            shared.apply_gradient(own.gradient(*data)[1])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert shared.evaluate(*data)["loss"] < before / 20


def test_a_gradient_is_computed_outside_the_gil():
    trainer = trainer_of(dn.Model(mlp(512, 512, 2), dn.Input(512), seed=0))
    x, y = np.ones((4096, 512), np.float32), np.ones((4096, 2), np.float32)
    trainer.gradient(x, y), trainer.gradient(x, y)
    interval, ticks = sys.getswitchinterval(), 0
    sys.setswitchinterval(100)  # Now this thread runs only when the other lets go of the GIL.
    try:
        worker = threading.Thread(target=trainer.gradient, args=(x, y))
        worker.start()
        while worker.is_alive():
            ticks += 1
            time.sleep(1e-4)
    finally:
        sys.setswitchinterval(interval)
    assert ticks > 5


def test_two_models_that_read_each_other_train_in_two_threads():
    """In a process of its own, since a deadlock would leave threads that can't be ended."""
    script = """
import threading, numpy as np, dunnock as dn
a, b = (dn.Model(dn.nn.Dense(3), dn.Input(3), backend="numpy") for _ in range(2))
x = np.ones((4, 3), "float32")
def train(model, other):
    trainer = dn.Trainer(model, lambda y, x: (y - other(x)) ** 2, dn.optim.sgd(0.01))
    for _ in range(100):
        trainer.step(x, x)
        trainer.apply_gradient(trainer.gradient(x, x)[1])
    finished.append(trainer.updates)
finished = []
threads = [threading.Thread(target=train, args=pair, daemon=True) for pair in [(a, b), (b, a)]]
[thread.start() for thread in threads]
[thread.join(20) for thread in threads]
print(finished)
"""
    assert run_python("-c", script).stdout.strip() == "[200, 200]"
