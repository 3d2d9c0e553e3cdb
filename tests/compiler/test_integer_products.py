"""Products of dequantised bytes, in random shapes and views, against NumPy's exact integers."""

import os

import numpy as np
import pytest
from support import assert_identical

import dunnock as dn
from dunnock.ops.quantization import Dequantize
from dunnock.ops.windows import Windows
from dunnock.runtime.native import llvm

# The letters i and j are the taps of a window over y and x.
EQUATIONS = [
    *("nk,kf->nf", "kn,fk->nf", "nk,kf->fn", "nyk,k->ny", "k,kf->f", "nkc,ckf->nf", "nk,kgf->ngf"),
    *("gnk,gkf->gnf", "nkg,kg->ng", "gnk,gk->gn", "ngk,gk->ng", "n,f->nf"),
    *("nyxijc,ijcf->nyxf", "nyxijg,ijg->nyxg", "nyxijgc,ijcgf->nyxgf", "nxjc,fcj->nfx"),
]
EXTENTS = {"i": (1, 2, 3), "j": (1, 2, 3, 5), "c": (1, 3, 4, 6), "y": (1, 2), "x": (1, 3, 7)}
SEEDS = int(os.environ.get("INTEGER_SEEDS", len(EQUATIONS)))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_product_of_bytes_is_exact(seed):
    rng, equation = np.random.default_rng(seed), EQUATIONS[seed % len(EQUATIONS)]
    left, right = equation.partition("->")[0].split(",")
    sizes = {c: int(rng.choice(EXTENTS.get(c, (1, 2, 5, 8, 17, 36)))) for c in sorted(left + right)}
    slides = [
        (sizes[place], sizes[tap], *map(int, rng.integers(1, 3, 2)))
        for place, tap in ("yi", "xj")
        if tap in left
    ]
    shape = [sizes[c] for c in left if c not in "ij"]
    shape[1 : 1 + len(slides)] = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in slides]
    x, weights = (
        rng.integers(256, size=s, dtype="uint8") for s in (shape, [*map(sizes.get, right)])
    )
    zeros, transposed = rng.choice([0, 128, 77], 2), rng.random() < 0.3

    def product(x, weights):
        x, weights = (
            Dequantize()(levels, dn.asarray(1, "float32"), dn.asarray(zero, "float32"))
            for levels, zero in zip((x.T if transposed else x, weights), zeros, strict=True)
        )
        x = Windows(1, *list(zip(*slides, strict=True))[1:])(x) if slides else x
        return dn.einsum(equation, x, weights)

    centred = x.astype(int) - zeros[0]
    if slides:
        window = Windows(1, *list(zip(*slides, strict=True))[1:])
        centred = dn.jit(window, backend="numpy")(centred)
    expected = np.einsum(equation, centred, weights.astype(int) - zeros[1]).astype("float32")
    for backend in ("numpy", "guarded", "cuda"):
        with llvm.vector_bits(rng.choice([None, 128, 256, 512])):
            ours = dn.jit(product, backend=backend)(x.T.copy() if transposed else x, weights)
        assert_identical(np.asarray(ours), np.asarray(expected))


@pytest.mark.parametrize(("low", "high"), [(-64, 64), (-65, 64), (-64, 65)])
@pytest.mark.parametrize("bits", [128, 256, 512])
def test_only_weights_within_64_are_summed_in_16_bits(low, high, bits):
    """Two products of 255 and 65 would saturate."""
    weights, x = np.tile([low, high, 1], (12, 7)), np.full((5, 12), 255, "uint8")

    def product(x):
        one, levels = dn.asarray(1, "float32"), dn.asarray(weights + 128, "uint8")
        zeros = (dn.asarray(zero, "float32") for zero in (0, 128))
        return Dequantize()(x, one, next(zeros)) @ Dequantize()(levels, one, next(zeros))

    with llvm.vector_bits(bits):
        model = dn.Model(product, dn.Input(12, dtype="uint8"))
        assert_identical(model.predict(x), (x @ weights).astype("float32"))
        assert ("7-bit" in model.explain()) == (high - low == 128)
