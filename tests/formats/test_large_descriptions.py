"""A graph too large for the header of a safetensors file, and weights that don't fit a model."""

import pytest
import safetensors
from support import assert_identical, mlp

import dunnock as dn
from dunnock import nn


@pytest.mark.parametrize(("limit", "version"), [(5000, "2"), (10**6, "1")])
def test_a_large_constant_is_saved(limit, version, monkeypatch, tmp_path, rng):
    monkeypatch.setattr("dunnock.formats.archive._LARGEST_IN_HEADER", limit)
    table, x, path = rng.random((50, 40)), rng.random((2, 50)), tmp_path / "m.safetensors"
    model = dn.Model(nn.Sequential(lambda x: x @ table, nn.Dense(2)), dn.Input(50), backend="numpy")
    model.save(path)
    assert_identical(dn.load(path, backend="numpy").predict(x), model.predict(x))
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == version and len(str(file.metadata())) < limit


def test_every_weight_that_does_not_fit_is_named():
    small, deep, wide = (dn.Model(mlp(*n), dn.Input(2)) for n in ((3, 1), (3, 3, 3, 1), (4, 1)))
    for other, names in (
        (deep, ["2.weight", "2.bias", "4.bias"]),
        (wide, ["0.bias", "head.weight"]),
    ):
        for call, given in ((small.set_weights, other.get_weights()), (small.copy_from, other)):
            with pytest.raises(ValueError) as caught:
                call(given)
            assert all(repr(name) in str(caught.value) for name in names)
