"""Work on the weights alone is kept between calls, and never outlives the weights."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close

import dunnock as dn
from dunnock import nn
from dunnock.compiler.cpu.pipeline import compile_graph


class Normalised(nn.Layer):
    """Weight normalisation, which is all work on the weights."""

    def forward(self, x):
        weight = self.weight("weight", (x.shape[-1], 40), nn.init.normal(1.0))
        return x @ (weight / dn.sqrt((weight**2).sum(0)))


def model(seed=0, backend="native"):
    net = nn.Sequential(Normalised(), nn.BatchNorm(), dn.tanh, nn.Dense(3))
    return dn.Model(net, dn.Input(20), seed=seed, backend=backend)


def expected(ours, x):
    oracle = model(backend="numpy")
    oracle.copy_from(ours)
    return oracle.predict(x)


def test_only_the_prologue_works_on_the_weights():
    prologue, calls = model().explain("schedule").split("on ", 1)
    assert "sqrt" in prologue
    assert "sqrt" not in calls


def stepping(ours, x):
    trainer = dn.Trainer(ours, dn.losses.mse, dn.optim.sgd(0.5))
    return lambda seed: trainer.step(x, x[:, :3])


WRITERS = {
    "step": stepping,
    "set_flat": lambda ours, x: lambda seed: ours.set_flat(model(seed).get_flat()),
    "copy_from": lambda ours, x: lambda seed: ours.copy_from(model(seed)),
    "blend": lambda ours, x: lambda seed: ours.blend(model(1), 0.5),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer_is_seen(writer, rng):
    ours, x = model(), rng.standard_normal((8, 20), np.float32)
    write, before = WRITERS[writer](ours, x), ours.predict(x)
    for seed in range(1, 5):  # The later calls follow plans.
        write(seed)
        after = ours.predict(x)
        assert_close(after, expected(ours, x))
        assert not np.allclose(before, after)
        before = after


def test_another_models_weights_are_followed(rng):
    teacher, x = model(), rng.standard_normal((8, 20), np.float32)
    function = dn.jit(lambda x: teacher(x))
    for seed in range(4):
        teacher.copy_from(model(seed))
        assert_close(function(x), expected(teacher, x))


def test_threads_that_find_it_stale_together_agree(rng):
    ours, x = model(), rng.standard_normal((2000, 20), np.float32)
    with ThreadPoolExecutor(4) as threads:
        for seed in range(5):
            ours.copy_from(model(seed))
            assert_close(list(threads.map(ours.predict, [x] * 4)), [expected(ours, x)] * 4)


def test_exported_code_has_it_done_already():
    schedule = compile_graph(model().internals.inference.graph).program.schedule
    assert not schedule.prologue.tasks
    assert "sqrt" not in str(schedule)
