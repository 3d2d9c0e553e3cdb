"""The profile's accounts: its layers, its arithmetic, and that it leaves no trace."""

import copy

import numpy as np
import pytest
from support import assert_identical, mlp, sequences

import dunnock as dn
from dunnock import nn


def flops_by_layer(profile):
    layers = {kernel.layer for kernel in profile.kernels if kernel.flops}
    return {name: sum(k.flops for k in profile.kernels if k.layer == name) for name in layers}


@pytest.mark.parametrize("threads", [1, 2])
def test_each_product_is_counted_under_its_layer(threads, always_shard, tmp_path, rng):
    dn.set_threads(threads)
    dn.Model(mlp(16, 3), dn.Input(5)).save(tmp_path / "model.safetensors")
    model = dn.load(tmp_path / "model.safetensors")
    x, y = rng.standard_normal((7, 5)), rng.integers(0, 3, 7)
    first, head = 2 * 7 * 5 * 16, 2 * 7 * 16 * 3
    assert flops_by_layer(model.profile(x, seconds=0)) == {"0": first, "head": head}
    step = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam()).profile(x, y, seconds=0)
    expected = {"0": first, "head": head, "0, gradient": first, "head, gradient": 2 * head}
    assert flops_by_layer(step) == expected
    assert {"loss", "update"} <= {kernel.layer for kernel in step.kernels}
    assert sum(kernel.seconds for kernel in step.kernels) > 0
    assert all(word in repr(step) for word in ("GFLOP/s", "head, gradient", "The whole call"))
    product = dn.Objective(model, dn.losses.cross_entropy).profile(
        x, y, model.get_flat(), seconds=0
    )
    assert "head, gradient, tangent" in flops_by_layer(product)


def test_a_time_loop_is_summed_over_its_steps_and_nothing_changes(rng):
    net = nn.Sequential(nn.RNN(8, name="rnn"), nn.BatchNorm(), nn.Dropout(0.5))
    trainer = dn.Trainer(dn.Model(net, dn.Input(3, sequence=True)), dn.losses.mse, dn.optim.adam())
    x, y = sequences(rng, [4, 0, 9], 3), sequences(rng, [4, 0, 9], 8)
    twin = copy.deepcopy(trainer)
    looped = [k for k in trainer.profile(x, y, seconds=0).kernels if k.looped and k.flops]
    assert [(k.layer, k.flops) for k in looped] == [("rnn", 13 * 128), ("rnn, gradient", 13 * 128)]
    assert trainer.step(x, y) == twin.step(x, y)
    assert_identical(trainer.model.get_weights(), twin.model.get_weights())
    with pytest.raises(ValueError, match="Expected 4 steps"):
        trainer.profile(x, [np.zeros((2, 8))] * 3)
