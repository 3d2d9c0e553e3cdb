"""`precision="bfloat16"`, against NumPy on operands that were rounded beforehand."""

import pickle

import numpy as np
import pytest
from support import assert_close, assert_identical, sequences

import dunnock as dn
from dunnock import nn
from dunnock.compiler.cpu.low_precision import instructions
from dunnock.ops.products import RoundedContract
from dunnock.runtime import code_cache
from dunnock.runtime.native import llvm

HAS_INSTRUCTIONS = instructions.for_bfloat16(llvm.host()) is not None


def rounded(x):
    bits = np.asarray(x, "float32").view("uint32")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("float32")


@pytest.fixture(params=[None, 256])
def rounding(request, monkeypatch):
    """The processor's instructions, and the portable form of them on narrower vectors."""
    if not request.param and not HAS_INSTRUCTIONS:
        pytest.skip("needs a processor with AVX-512 BF16")
    if request.param:
        monkeypatch.setattr(instructions, "for_bfloat16", lambda _: instructions.PORTABLE_BFLOAT16)
        monkeypatch.setattr(code_cache, "source_digest", lambda: "portable bfloat16")
    with llvm.vector_bits(request.param):
        yield


@pytest.fixture
def numpy_rounds(monkeypatch):
    exact = RoundedContract.evaluate

    def evaluate(op, batch, left, right):
        return exact(op, batch, rounded(left).astype(float), rounded(right).astype(float))

    monkeypatch.setattr(RoundedContract, "evaluate", evaluate)


LAYERS = {
    "odd": (lambda: nn.Dense(37), dn.Input(51), 29),
    "long sums": (lambda: nn.Dense(18), dn.Input(601), 301),
    "image": (lambda: nn.Conv2d(20, 3, stride=(1, 2), padding=1), dn.Input((5, 9, 17)), 7),
    "time": (lambda: nn.Conv1d(16, 3, dilation=2, padding="same"), dn.Input(19, sequence=True), 0),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.usefixtures("rounding", "numpy_rounds")
def test_a_product_and_both_its_gradients_round_their_operands(name, rng):
    layer, declared, rows = LAYERS[name]
    x = rng.standard_normal((rows, *declared.shape)) if rows else sequences(rng, [9, 1, 23], 19)
    ours, oracle, exact = (
        dn.Model(layer(), declared, seed=0, backend=backend, precision=precision)
        for backend, precision in [("guarded", "bfloat16"), ("numpy", "bfloat16"), ("numpy", None)]
    )
    dy = exact.predict(x)
    assert_close(ours.predict(x), oracle.predict(x))
    assert_close(ours.backward(x, dy), oracle.backward(x, dy))
    with pytest.raises(AssertionError):
        assert_close(ours.predict(x), dy)


@pytest.mark.usefixtures("rounding")
def test_a_scan_rounds_and_explain_and_profile_show_where(rng):
    net = nn.Sequential(nn.RNN(32), nn.Dense(2))
    declared, x = dn.Input(3, sequence=True), sequences(rng, [6, 9, 2, 7, 7, 8, 3], 3)
    model = dn.Model(net, declared, seed=0, precision="bfloat16")
    assert_close(
        model.predict(x), dn.Model(net, declared, seed=0, backend="numpy").predict(x), 0.02
    )
    products = [line for line in model.explain().splitlines() if "matmul" in line]
    assert ["bfloat16" in line for line in products] == [False, True, False]
    assert "bfloat16" in str(model.profile(x, seconds=0.01))


def test_without_the_instructions_it_changes_nothing(rng):
    x = rng.standard_normal((40, 32))
    with llvm.vector_bits(256):
        ours, exact = (
            dn.Model(nn.Dense(32), dn.Input(32), seed=0, precision=precision).predict(x)
            for precision in ("bfloat16", "float32")
        )
    assert_identical(ours, exact)


def test_it_is_copied_and_pickled_but_not_saved(tmp_path):
    model = dn.Model(nn.Dense(3), dn.Input(2), precision="bfloat16")
    assert model.copy().precision == pickle.loads(pickle.dumps(model)).precision == "bfloat16"
    dn.Model(lambda x: model(x), dn.Input(2)).save(path := tmp_path / "model.safetensors")
    assert (dn.load(path).precision, model.dtype) == ("float32", "float32")
    assert dn.load(path, precision="bfloat16").precision == "bfloat16"
    with pytest.raises(ValueError, match="'bfloat16' or 'float32', not 'float16'"):
        dn.load(path, precision="float16")
    with pytest.raises(ValueError, match="float64 model is 'float64', not 'bfloat16'"):
        dn.load(path, dtype="float64", precision="bfloat16")
