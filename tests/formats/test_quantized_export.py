"""Quantised models in C and WebAssembly. Every micro-kernel must give the very same floats."""

import dataclasses

import numpy as np
import pytest
from support import assert_identical, program
from toolchains import run, run_c, run_node

import dunnock as dn
from dunnock import nn
from dunnock.formats.objects import targets
from dunnock.runtime.native import llvm

DRIVER = r"""
#include <stdio.h>
#include "net.h"
static float x[ROWS * net_X_SIZE], y[ROWS * net_Y_SIZE];
static char scratch[net_SCRATCH_BYTES(ROWS)];

int main(void) {
    FILE *in = fopen("x", "rb"), *out = fopen("y", "wb");
    if (fread(x, sizeof x, 1, in) != 1) return 2;
#ifdef COUNT
    volatile unsigned *systick = (unsigned *)0xE000E010; /* Control, reload and count. */
    systick[1] = 0xFFFFFF, systick[2] = 0, systick[0] = 5;
#endif
    if (net_predict(x, y, ROWS, scratch)) return 3;
#ifdef COUNT
    printf("%u\n", 0xFFFFFF - systick[2]);
#endif
    fwrite(y, sizeof y, 1, out);
    return fclose(out);
}
"""


@pytest.fixture(scope="module")
def case():
    """A model with every kind of integer kernel, its input, and what the evaluator gives."""
    layers = nn.Conv2d(20, 3, padding=1), dn.relu, nn.Conv2d(20, 3, groups=20), nn.MaxPool2d(2)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Dense(7))
    x = np.random.default_rng(0).standard_normal((3, 6, 8, 3), "float32")
    model = dn.Model(net, dn.Input(x.shape[1:]), seed=0, backend="numpy").quantize(x[:1])
    return model, x, model.predict(x)


def outputs_in_c(model, x, folder, *flags, target, **board):
    report = model.export(folder / "net.o", name="net", target=target)
    (folder / "main.c").write_text(DRIVER)
    x.tofile(folder / "x")
    run_c(f"-DROWS={len(x)}", *flags, "main.c", "net.o", folder=folder, target=target, **board)
    return np.fromfile(folder / "y", "float32").reshape(len(x), -1), report


@pytest.mark.parametrize(
    ("target", "extension", "instruction"),
    [
        ("x86-64", "", "pmaddwd"),
        ("x86-64-v3", "", "vpmaddubsw"),
        ("x86-64-v3", ",+avxvnni", "vpdpbusd"),
        ("x86-64-v4", "", "vpmaddubsw"),
        ("x86-64-v4", ",+avx512vnni", "vpdpbusd"),
        ("aarch64", "", "mla"),
        ("aarch64", ",+dotprod", "sdot"),
        ("aarch64", ",+dotprod,+i8mm", "usdot"),
        ("armv7", "", "vmla"),
        ("cortex-m4f", "", "smlad"),
        *(
            pytest.param(target, "", instruction, marks=pytest.mark.slow)
            for target, instruction in [
                ("cortex-m0plus", "muls"),
                ("cortex-m7", "smlad"),
                ("cortex-m33", "smlad"),
                ("riscv32", "mul"),
                ("riscv64", "mul"),
            ]
        ),
    ],
)
def test_each_target_uses_its_instruction(
    target, extension, instruction, case, monkeypatch, tmp_path
):
    (model, x, expected), plain, listings = case, targets.TARGETS[target], []
    extended = dataclasses.replace(plain, features=plain.features + extension)
    monkeypatch.setitem(targets.TARGETS, target, extended)
    compile_ = llvm.object_file

    def recording(module):
        listings.append(llvm.machine_code(str(module), module.target, assembly=True))
        return compile_(module)

    monkeypatch.setattr(llvm, "object_file", recording)
    if extension == ",+avxvnni" and not llvm.host().has("avxvnni"):  # Nor has QEMU.
        model.export(tmp_path / "net.o", name="net", target=target)
    else:
        assert_identical(outputs_in_c(model, x, tmp_path, target=target)[0], expected)
    assert f"\t{instruction}" in listings[0]


def test_webassembly_gives_the_same(case, tmp_path):
    model, x, expected = case
    model.export(tmp_path / "net.wasm", name="net")
    x.tofile(tmp_path / "x")
    script = """
        import { load } from "./net.mjs";
        write("y", (await load(read("net.wasm"))).predict(read("x", Float32Array), 3));
    """
    run_node(script, folder=tmp_path)
    assert_identical(np.fromfile(tmp_path / "y", "float32").reshape(3, -1), expected)


def keyword_spotter():
    """MLPerf Tiny's ds-cnn."""

    def normalised(kernel, **options):
        return nn.Conv2d(64, kernel, bias=False, **options), nn.BatchNorm(), dn.relu

    layers = normalised((10, 4), stride=2, padding=(5, 1))
    for _ in range(4):
        layers += normalised(3, padding=1, groups=64) + normalised(1)
    return nn.Sequential(*layers, nn.GlobalAveragePool2d(), nn.Dense(12))


def test_the_keyword_spotter_fits_a_small_microcontroller(tmp_path, rng):
    model = dn.Model(keyword_spotter(), dn.Input((49, 10, 1)), seed=0, backend="numpy")
    weights = model.get_weights().items()
    model.set_weights({n: w + rng.uniform(-0.1, 0.1, w.shape) for n, w in weights if w.ndim == 1})
    x = rng.standard_normal((4, 49, 10, 1), "float32")
    quantized = model.quantize(x)
    y, report = outputs_in_c(quantized, x[:1], tmp_path, "-DCOUNT", target="cortex-m4f")
    assert_identical(y, quantized.predict(x[:1]))
    # An instruction now takes a nanosecond, and the board's timer ticks every 40.
    board = "-M", "mps2-an386", "-nodefaults", "-display", "none", "-semihosting", "-icount", "0"
    counted = run(program("qemu-system-arm"), *board, "-kernel", "main.exe", folder=tmp_path)
    instructions = 40 * int(counted.stdout)
    print(report, f"{instructions:,} instructions")
    assert report.flash_bytes <= 54_000
    assert report.scratch_bytes + report.stack_bytes <= 24_000
    assert 1e6 < instructions <= 9.2e6 * 2 / 3
