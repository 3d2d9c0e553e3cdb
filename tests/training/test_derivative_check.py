"""The public checker passes what is right, and names what is made wrong on purpose."""

import dataclasses

import numpy as np
import pytest

import dunnock as dn
from dunnock import nn
from dunnock.ops import elementwise


def check(net, inputs=None, **options):
    return dn.check_derivatives(net, inputs or dn.Input(3), backend="numpy", **options)


class Scaled(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return x * self.function(self.weight("gain", 3, 0.0))


def test_a_cell_passes_in_generated_code():
    assert 0 < dn.check_derivatives(nn.RNNCell(4), dn.Input(3, sequence=True)) < 1e-7


def test_layers_with_modes_ids_and_kinks_pass():
    inputs = {"x": dn.Input((5, 5, 2)), "id": dn.Input((), dtype="int32")}
    body = nn.Sequential(nn.Conv2d(3, 2), nn.BatchNorm(), dn.relu, nn.Dropout(0.3), nn.Flatten())
    table = nn.Embedding(2, 3)
    assert check(lambda x, id: {"a": body(x), "b": table(id)}, inputs) < 1e-6


def test_a_wrong_first_derivative_names_the_weight():
    net = Scaled(lambda w: w + 1e-4 * dn.stop_gradient(w))
    with pytest.raises(AssertionError, match=r"evaluation, the first derivative.*weight 'gain'"):
        check(net)


def test_a_mistake_in_training_alone_is_found():
    with pytest.raises(AssertionError, match=r"In training.*the input"):
        check(lambda x: dn.by_mode(x * dn.stop_gradient(x), x))


def test_a_wrong_second_derivative_is_found(monkeypatch):
    slopes = (lambda d, y, x: d * (1 - y * dn.stop_gradient(y)),)
    wrong = dataclasses.replace(elementwise.DEFINITIONS["tanh"], derivatives=slopes)
    monkeypatch.setitem(elementwise.DEFINITIONS, "tanh", wrong)
    assert check(dn.tanh, order=1) < 1e-6
    with pytest.raises(AssertionError, match="second derivative"):
        check(dn.tanh)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_derivative_that_is_not_finite_on_given_data():
    def norm(x):
        return dn.sqrt((x * x).sum(-1))

    assert check(norm) < 1e-6
    with pytest.raises(AssertionError, match="not finite"):
        check(norm, x=np.zeros((2, 3)))
