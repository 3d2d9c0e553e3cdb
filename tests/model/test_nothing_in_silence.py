"""What could be swapped, overwritten, stale or torn is right, or is refused."""

import copy
import functools
import itertools
import pickle
import threading
import types

import numpy as np
import pytest
from support import assert_close, assert_identical, interrupted_at

import dunnock as dn
from dunnock import nn


def flow(backwards, named=False):
    block = nn.Dense(2)
    layers = [nn.Dense(2, name=n) for n in "ab"] if named else [block, copy.deepcopy(block)]
    order = layers[::-1] if backwards else layers
    return dn.Model(lambda x: functools.reduce(lambda h, f: f(h), order, x), dn.Input(2))


def trainer(model):
    return dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1))


def through_a_file(ours, theirs, folder):
    theirs.save(folder / "m.safetensors")
    ours.set_weights(dn.load(folder / "m.safetensors").get_weights())


def through_a_checkpoint(ours, theirs, folder):
    trainer(theirs).checkpoint(folder / "run")
    trainer(ours).restore(folder / "run")


TRANSFERS = {
    "dict": lambda a, b, _: a.set_weights({name: x + 0 for name, x in b.get_weights().items()}),
    "pickle": lambda a, b, _: a.set_weights(pickle.loads(pickle.dumps(b.get_weights()))),
    "copy_from": lambda a, b, _: a.copy_from(b),
    "blend": lambda a, b, _: a.blend(b, 1),
    "file": through_a_file,
    "checkpoint": through_a_checkpoint,
}


@pytest.mark.parametrize("transfer", TRANSFERS.values(), ids=TRANSFERS)
def test_unnamed_layers_in_another_order_are_refused(transfer, tmp_path):
    with pytest.raises(ValueError, match=r"different orders.*Give each layer a name"):
        transfer(flow(True), flow(False), tmp_path)
    ours, theirs = flow(True), flow(True)
    transfer(ours, theirs, tmp_path)
    assert not ours.compare(theirs)


def test_named_layers_keep_their_weights_in_any_order():
    inverse, forward = flow(True, named=True), flow(False, named=True)
    inverse.copy_from(forward)
    assert_identical(inverse.get_weights()["a.weight"], forward.get_weights()["a.weight"])


@pytest.mark.parametrize(("path", "beside"), [("net.o", "net.h"), ("net.wasm", "net.mjs")])
def test_an_export_replaces_only_its_own_files(path, beside, tmp_path):
    model = flow(False)
    for _ in range(2):
        model.export(tmp_path / path, name="net")
    (tmp_path / path).unlink()
    (tmp_path / beside).write_text("mine")
    with pytest.raises(FileExistsError, match=beside):
        model.export(tmp_path / path, name="net")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def test_an_export_that_would_sum_over_one_sample_at_a_time_is_refused(tmp_path):
    model = dn.Model(lambda x: dn.sum_steps(dn.as_sequences(x)) - x.mean((0, 1)), dn.Input((3, 2)))
    with pytest.raises(ValueError, match="combines the samples"):
        model.export(tmp_path / "net.o", name="net")


class Scaled:
    def __call__(self, x):
        return self.scale * x


def test_jit_sees_a_change_inside_an_argument():
    held, model = Scaled(), dn.Model(nn.Dense(1, bias=False), dn.Input(1))
    traces = []

    def apply(function, x):
        traces.append(None)
        return function(x)

    compiled, x = dn.jit(apply), np.ones((1, 1))
    for function in (
        held,
        held.__call__,
        lambda x: held(x),
        functools.partial(Scaled.__call__, held),
    ):
        held.scale = np.zeros(1)
        for scale in (1, 1, 1, 5):
            held.scale[0] = scale
            assert compiled(function, x) == scale
    for scale in (2, 3):
        model.set_flat([scale])
        assert compiled(model, x) == scale
    assert len(traces) == 9
    with pytest.raises(TypeError, match="can't tell when its argument"):
        compiled(types.SimpleNamespace(lock=threading.Lock()), x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_feature_is_constant_by_the_models_own_precision(dtype, rng):
    x = np.c_[rng.normal(51.5, 2e-5, 3000), np.full(3000, 0.1)]
    fitted = dn.Model(lambda x: x + 0, dn.Input(2), dtype=dtype)
    fitted.fit_scaling(x)
    for model in (fitted, dn.Model(nn.Standardize(x), dn.Input(2), dtype=dtype)):
        spread = model.predict(x).std(0)
        assert spread == pytest.approx([float(dtype == "float64"), 0], abs=1e-3)


@pytest.mark.parametrize("action", ["step", "block", "reset", "set_state"])
def test_ctrl_c_leaves_a_stream_before_or_after_a_whole_step(action, rng):
    net = nn.Sequential(nn.GRU(4), nn.Attention(1, causal=True, rotary=True))
    stream, x = dn.Model(net, dn.Input(4, sequence=True)).stream(), rng.standard_normal((9, 4))
    stream.process(x[:1])
    earlier = stream.get_state()
    stream.process(x[1:3])
    start = stream.get_state()
    act = {
        "step": lambda: stream(x[3]),
        "block": lambda: stream.process(x[3:5]),
        "reset": stream.reset,
        "set_state": lambda: stream.set_state(earlier),
    }[action]
    whole = [stream.process(x[5:])]
    for _ in range(3):
        stream.set_state(start)
        act()
    whole.append(stream.process(x[5:]))
    for count in itertools.count():
        stream.set_state(start)
        if not interrupted_at(count, act):
            break
        y = stream.process(x[5:])
        assert_close(y, min(whole, key=lambda each, y=y: abs(each - y).max()))
    assert count > 10
