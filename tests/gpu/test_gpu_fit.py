"""`fit` queues its steps, and must still do just what a step at a time would."""

import functools
import gc

import numpy as np
import pytest
from gpus import Meter
from support import assert_close, assert_identical, mlp, updates_at_interrupts

import dunnock as dn
from dunnock import nn

QUIET = {"progress": False}
ONE_BY_ONE = {"progress": False, "on_step": lambda *_: None}  # A callback needs each step's loss.


def make(backend="cuda", **declared):
    net = nn.Sequential(nn.Dense(4), nn.BatchNorm(), dn.relu, nn.Dropout(0.2), nn.Dense(3))
    model = dn.Model(net, dn.Input(2, **declared), seed=0, dtype="float64", backend=backend)
    return dn.Trainer(
        model, dn.losses.cross_entropy, dn.optim.sgd(dn.optim.cosine_decay(0.1, 150), momentum=0.9)
    )


def state(trainer):
    return trainer.model.get_weights(), trainer.updates


def data(count):
    rng = np.random.default_rng(0)
    return rng.standard_normal((count, 2)), rng.integers(0, 3, count)


def test_it_waits_once_in_many_steps():
    trainer, (x, y) = make(), data(2 * 160)
    trainer.fit(x[:80], y[:80], batch_size=2, **QUIET)

    def waits(count):
        gc.collect()
        meter = Meter()
        trainer.fit(x[: 2 * count], y[: 2 * count], batch_size=2, **QUIET)
        assert meter["launches"] == count
        return meter["waits"]

    assert waits(160) - waits(32) == 128 // 16


@pytest.mark.parametrize("accumulate", [1, 3])
def test_empty_batches_leave_the_schedule_where_it_was(accumulate):
    x, y = ([each[None] for each in column] for column in data(2 * 90))
    for number in (*range(4, 12), 70, 71, 81, *range(100, 174)):
        x[number], y[number] = x[number][:0], y[number][:0]
    results = []
    for backend, options in (("cuda", QUIET), ("cuda", ONE_BY_ONE), ("numpy", QUIET)):
        trainer = make(backend, sequence=True)
        options = options | {"shuffle": False, "batch_size": 2, "accumulate": accumulate}
        results.append([dict(trainer.fit(x, y, epochs=2, **options)), *state(trainer)])
    assert_identical(results[0], results[1])
    assert_close(results[0], results[2], 1e-7)
    assert accumulate > 1 or trainer.updates == 2 * (90 - 4 - 1 - 37)


@pytest.mark.parametrize("batch", [0, 7, 37, 49])
@pytest.mark.parametrize("fault", ["label", "NaN", "fraction"])
def test_a_failure_stops_the_steps_that_were_queued_behind_it(fault, batch):
    (x, y), found = data(100), []
    y = y.astype(float) if fault == "fraction" else y
    x[2 * batch + 1], y[2 * batch + 1] = {"label": (0, 3), "NaN": (np.nan, 0)}.get(fault, (0, 0.5))
    for options in (QUIET, ONE_BY_ONE):
        trainer = make()
        with pytest.raises(
            (ValueError, FloatingPointError), match=f"sample {2 * batch + 1}"
        ) as raised:
            trainer.fit(x, y, batch_size=2, shuffle=False, **options)
        found.append((str(raised.value), state(trainer), trainer.step(*data(2))))
        assert trainer.updates == batch + 1
    assert found[0][0] == found[1][0]
    assert_identical(found[0][1:], found[1][1:])


def test_a_loader_may_reuse_its_arrays_read_the_model_and_fail():
    def run(options, failing):
        trainer, (x, y), buffer = make(), data(80), np.empty((2, 2))

        def batches(_):
            for start in range(0, 80, 2):
                buffer[...] = np.nan if start == 20 and failing == "step" else x[start : start + 2]
                if start == 30:
                    raise OSError("the loader's own trouble")
                yield buffer, trainer.model.predict(x[:2]).argmax(1) if start % 8 else y[:2]

        with pytest.raises(FloatingPointError if failing == "step" else OSError) as raised:
            trainer.fit(batches, **options)
        return str(raised.value), getattr(raised.value, "__notes__", None), state(trainer)

    for failing, updates in (("step", 10), ("loader", 15)):
        ours, theirs = run(QUIET, failing), run(ONE_BY_ONE, failing)
        assert ours[:2] == theirs[:2] and ours[2][1] == updates
        assert_identical(ours[2], theirs[2])


def test_a_failure_halts_batches_that_have_other_code():
    """CTC compiles for each width of lattice."""
    model = dn.Model(nn.Dense(3), dn.Input(2, sequence=True), seed=0, backend="cuda")
    trainer = dn.Trainer(model, dn.losses.ctc, dn.optim.sgd(0.1))
    short, long = ([np.ones((3, 2))], [[1]]), ([np.ones((20, 2))], [[1, 2] * 9])
    batches = [short, long, short, ([np.ones((3, 2))], [[7]]), long, long, short]
    with pytest.raises(ValueError, match="7 is not a whole number"):
        trainer.fit(lambda _: iter(batches), **QUIET)
    assert trainer.updates == 3


@pytest.mark.slow
def test_it_resumes_bit_for_bit_wherever_ctrl_c_falls(tmp_path):
    model = dn.Model(mlp(3), dn.Input(2, sequence=True), seed=0, backend="cuda")
    trainer = dn.Trainer(
        model, dn.losses.cross_entropy, dn.optim.adam(dn.optim.cosine_decay(0.1, 9))
    )
    x, y = ([each[None][: n // 2 != 1] for n, each in enumerate(column)] for column in data(10))
    fit = functools.partial(trainer.fit, x, y, epochs=2, batch_size=2, shuffle=False)
    assert {0, 4, 8} <= updates_at_interrupts(trainer, fit, tmp_path, every=19, state=state)


def test_ctrl_c_skips_the_steps_that_have_not_begun():
    trainer, (x, y), meter = make(), data(2), Meter()

    def batches(_):
        yield from [(x, y)] * 20
        raise KeyboardInterrupt

    trainer.fit(x, y, **QUIET)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(batches, **QUIET)
    # The simulated GPU begins nothing until it is waited for.
    assert meter["launches"] == 21 and trainer.updates < 21
