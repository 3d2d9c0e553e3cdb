"""A network that samples in evaluation mode draws anew at each call, and as its seed says."""

import numpy as np
import pytest
from support import assert_close, assert_identical
from toolchains import run_c, run_node

import dunnock as dn
from dunnock import nn

X = np.zeros((400, 2), "float32")


def noisy(x):
    return x + dn.random.normal(x.shape)


def policy(seed=0, **options):
    return dn.Model(
        nn.Sequential(nn.Dense(2), nn.Sequential(noisy)), dn.Input(2), seed=seed, **options
    )


def walker(seed=0, **options):
    """Its first value is drawn once for a sequence, and its second at each step."""

    def net(x):
        once = dn.random.normal((x.rows.samples, 1))
        return x + dn.concatenate([dn.spread(once, x), dn.random.normal((x.shape[0], 1))], 1)

    return dn.Model(net, dn.Input(2, sequence=True), seed=seed, **options)


def assert_independent(a, b):
    assert abs(np.corrcoef(np.ravel(a), np.ravel(b))[0, 1]) < 0.2


CALLS = {
    "predict": lambda model: model.predict(X),
    "predict_one": lambda model: [model.predict_one(x) for x in X],
    "activations": lambda model: model.activations(X)["1"],
}


@pytest.mark.parametrize("backend", ["numpy", "native", "cuda"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_call_is_new_and_the_seed_repeats_them(call, backend):
    model, twin = policy(backend=backend), policy()
    first, second = call(model), call(model)
    assert_independent(first, second)
    assert 0.85 < np.std(first) < 1.15
    assert_close([first, second], [call(twin), call(twin)])
    assert_independent(first, call(policy(1)))


def test_backward_has_the_draws_of_the_last_prediction():
    model = dn.Model(lambda x: x * dn.random.normal(x.shape), dn.Input(2))
    for _ in range(2):
        y = model.predict(X + 1)
        assert_close(model.backward(X + 1, X + 1)[0], y)


def test_evaluation_is_new_at_each_call_but_an_objective_is_one_function():
    trainer = dn.Trainer(policy(), dn.losses.mse, dn.optim.sgd(0.1))
    assert trainer.evaluate(X, X) != trainer.evaluate(X, X)
    assert trainer.evaluate([(X, X)] * 2) != trainer.evaluate([(X, X)])
    objective = dn.Objective(trainer.model, dn.losses.mse)
    assert objective.value(X, X) == objective.value(X, X)


def test_validation_and_a_callbacks_draws_resume(tmp_path):
    def run(epochs, path=None):
        model, seen = policy(), []
        history = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.0)).fit(
            X, X, epochs=epochs, validation=(X, X), checkpoint=path, progress=False,
            on_epoch=lambda *_: seen.append(model.predict(X)),
        )  # fmt: skip
        return history["validation_loss"], seen[-1]

    run(2, tmp_path / "run")
    losses, last = run(4, tmp_path / "run")
    assert len(set(losses)) == 4
    assert_identical((losses, last), run(4))


@pytest.mark.parametrize("backend", ["numpy", "native", "cuda"])
def test_a_stream_draws_anew_but_keeps_what_its_sequence_drew(backend):
    model = walker(backend=backend)
    stream = model.stream()
    first = np.array([*stream.process(X[:300]), *map(stream, X[300:])])
    assert_close(first, walker().predict_one(X))
    state = stream.get_state()
    ahead = stream.process(X)
    stream.set_state(state)
    again = stream.process(X)
    assert len({*first[:, 0], *ahead[:, 0], *again[:, 0]}) == 1
    assert_independent(ahead[:, 1], again[:, 1])
    stream.reset()
    for other in (stream.process(X), model.stream().process(X)):
        assert other[0, 0] != first[0, 0]
        assert_independent(other[:, 1], first[:, 1])


PROGRAM = r"""
#include <stdio.h>
#include "net.h"
static float x[800], y[5][800];
static char scratch[net_SCRATCH_BYTES(400) + net_PROCESS_SCRATCH_BYTES(400)];
static _Alignas(8) char state[net_STATE_BYTES];

int main(void) {
    for (int n = 0; n < 3; n++) net_predict(x, y[n], 400, scratch, n % 2);
    net_reset(state);
    net_process(x, y[3], 400, 0, state, scratch, 0);
    for (int t = 0; t < 400; t++) net_step(x, y[4] + 2 * t, state, scratch, t);
    FILE *out = fopen("y", "wb");
    fwrite(y, sizeof y, 1, out);
    return fclose(out);
}
"""


@pytest.mark.parametrize("target", [None, "cortex-m4f"])
def test_c_functions_take_a_seed_and_keep_no_state(target, tmp_path):
    walker().export(tmp_path / "net.o", name="net", target=target)
    (tmp_path / "main.c").write_text(PROGRAM)
    run_c("main.c", "net.o", folder=tmp_path, target=target)
    first, other, same, block, steps = np.fromfile(tmp_path / "y", "float32").reshape(5, 400, 2)
    assert_identical(first, same)
    assert_close(block, first)
    assert set(steps[:, 0]) == {first[0, 0]} != {other[0, 0]}
    for y in (other, steps):
        assert_independent(y[:, 1], first[:, 1])
        assert 0.85 < y[:, 1].std() < 1.15


def test_javascript_advances_its_own_seed(tmp_path):
    policy().export(tmp_path / "net.wasm", name="net")
    script = """
        import { load } from "./net.mjs";
        const found = [];
        for (const options of [{ seed: 1 }, { seed: 1 }, {}]) {
            const net = await load(read("net.wasm"), options);
            for (const _ of [1, 2]) found.push(...net.predict(new Float32Array(800)));
        }
        write("y", new Float32Array(found));
    """
    run_node(script, folder=tmp_path)
    seeded, again, fresh = np.fromfile(tmp_path / "y", "float32").reshape(3, 2, 800)
    assert_identical(seeded, again)
    assert_independent(*seeded)
    assert_independent(seeded, fresh)
