"""Exported objects and their platforms' ABIs, judged by real compilers, linkers and unwinders."""

import re

import numpy as np
import pytest
from support import assert_identical, program
from toolchains import FLAGS, run, run_c

import dunnock as dn
from dunnock import nn


def export(folder, target, system=None, layer=dn.relu, shape=4):
    model = dn.Model(layer, dn.Input(shape), backend="numpy")
    model.export(folder / "net.o", name="net", target=target, system=system)


def test_aarch64_code_leaves_the_platform_register_alone(tmp_path):
    net = nn.Sequential(nn.Conv2d(16, 3), nn.Flatten(), nn.Dense(10))  # It fills the others.
    export(tmp_path, "aarch64", layer=net, shape=(12, 12, 3))
    objdump = program("aarch64-linux-gnu-objdump")
    listing = run(objdump, "-d", "net.o", folder=tmp_path).stdout.decode()
    used = set(re.findall(r"\b[xw](\d+)\b", listing))
    assert {"17", "19"} <= used and "18" not in used


# Crashes inside a kernel, and succeeds if the stack can be walked from there back to main.
CRASH = r"""
#include <stdlib.h>
#include "net.h"
static void *in_main;

#ifdef _WIN32
#include <windows.h>
static LONG handler(EXCEPTION_POINTERS *crash) {
    CONTEXT at = *crash->ContextRecord;
    while ((void *)at.Rip != in_main) {
        DWORD64 base, frame;
        void *data, *entry = RtlLookupFunctionEntry(at.Rip, &base, NULL);
        if (!entry) _Exit(2);
        RtlVirtualUnwind(UNW_FLAG_NHANDLER, base, at.Rip, entry, &at, &data, &frame, NULL);
    }
    _Exit(0);
}
#define install() AddVectoredExceptionHandler(1, handler)
#else
#include <execinfo.h>
#include <signal.h>
static void handler(int number) {
    void *frames[64];
    for (int n = backtrace(frames, 64); n--;)
        if (frames[n] == in_main) _Exit(0);
    _Exit(2);
}
#define install() signal(SIGSEGV, handler)
#endif

static void crash(void) {
    static float y[40 * net_Y_SIZE];
    static char scratch[net_SCRATCH_BYTES(40)];
    in_main = __builtin_return_address(0);
    net_predict(NULL, y, 40, scratch);
}

int main(void) {
    install();
    crash();
    return 3;
}
"""


@pytest.mark.parametrize(
    ("target", "system"),
    [
        *((target, "linux") for target in ("x86-64", "aarch64", "riscv64")),
        pytest.param("x86-64", "windows", marks=pytest.mark.slow),
    ],
)
def test_the_stack_can_be_walked_from_inside_a_kernel(target, system, tmp_path):
    export(tmp_path, target, system, layer=nn.Dense(9), shape=20)
    (tmp_path / "main.c").write_text(CRASH)
    flags = "-fasynchronous-unwind-tables", "main.c", "net.o"
    assert run_c(*flags, folder=tmp_path, target=target, system=system, check=False).returncode == 0


@pytest.mark.parametrize(
    ("target", "demand", "landing_pad"),
    [("x86-64", "cet-report=error", "f30f1efa"), ("aarch64", "force-bti", "5f2403d5")],
)
def test_an_object_keeps_a_programs_control_flow_protection(target, demand, landing_pad, tmp_path):
    export(tmp_path, target)
    run(program("ld.lld"), "-shared", "--fatal-warnings", "-z", demand, "net.o", folder=tmp_path)
    assert (tmp_path / "net.o").read_bytes().count(bytes.fromhex(landing_pad)) >= 2


def cortex(core, floats="hard"):
    return f"--target=arm-none-eabi -mcpu=cortex-{core} -mfloat-abi={floats}"


def riscv(instructions, abi):
    return f"--target=riscv{instructions[:2]} -march=rv{instructions} -mabi={abi}"


# A compiler's settings, and the targets whose code is right for them.
BUILDS = {
    cortex("m0plus", "soft"): {"cortex-m0plus"},
    cortex("m3", "soft"): {"cortex-m0plus"},
    cortex("m4", "softfp"): {"cortex-m0plus"},
    cortex("m4"): {"cortex-m4f"},
    cortex("m4") + " -mbig-endian": set(),
    cortex("m7"): {"cortex-m4f", "cortex-m7"},
    cortex("m7") + " -mfpu=fpv5-sp-d16": {"cortex-m4f"},
    cortex("m33"): {"cortex-m4f", "cortex-m33"},
    cortex("m33+nodsp"): set(),
    cortex("m55+nofp"): set(),
    riscv("32imc", "ilp32"): {"riscv32"},
    riscv("32imafc", "ilp32f"): set(),
    riscv("32ic", "ilp32"): set(),
    riscv("64gc", "lp64d"): {"riscv64"},
    riscv("64imac", "lp64"): set(),
    "--target=aarch64-linux-android": {"aarch64"},
    "--target=aarch64_be-linux-gnu": set(),
    "--target=x86_64-linux-gnu": {"x86-64"},
    "--target=x86_64-linux-gnux32": set(),
}


def test_a_header_admits_only_the_builds_that_can_run_its_code(tmp_path):
    targets = *FLAGS, "riscv64", "aarch64", "x86-64"
    for target in targets:
        export(tmp_path, target)
        (tmp_path / "net.h").rename(tmp_path / f"{target}.h")
    includes = (f'#include "{target}.h"\n#undef DUNNOCK_net_H\n' for target in targets)
    (tmp_path / "all.c").write_text("".join(includes))
    for build, expected in BUILDS.items():
        command = program("clang"), *build.split(), "-ffreestanding", "-w", "-E", "all.c"
        errors = run(*command, folder=tmp_path, check=False).stderr.decode()
        refused = re.findall(r"([\w-]+)\.h:[\d:]+ error: .*This model is for another", errors)
        assert set(targets) - set(refused) == expected, build


ONE_CALL = r"""
#include <stdio.h>
#include "net.h"
static float x[net_X_SIZE], y[net_Y_SIZE];
static char scratch[net_SCRATCH_BYTES(1)];

int main(void) {
    FILE *in = fopen("x", "rb"), *out = fopen("y", "wb");
    if (fread(x, sizeof x, 1, in) != 1 || net_predict(x, y, 1, scratch)) return 2;
    fwrite(y, sizeof y, 1, out);
    return fclose(out);
}
"""
SPECIAL = np.float32([0, -0.0, -1, -1e-40, 1e-45, 1e-40, 1, 2, 4, np.inf, -np.inf, np.nan])


def computed(function, x, target, folder):
    export(folder, target, layer=function, shape=len(x))
    x.tofile(folder / "x")
    (folder / "main.c").write_text(ONE_CALL)
    run_c("main.c", "net.o", folder=folder, target=target)
    return np.fromfile(folder / "y", "float32")


@pytest.mark.parametrize("target", ["cortex-m0plus", "riscv32"])
def test_square_roots_are_correctly_rounded_with_no_fpu_and_no_libm(target, tmp_path, rng):
    powers = np.arange(1, 256, dtype="int32") << 23
    bits = np.concatenate([powers - 1, powers, rng.integers(0, powers[-1], 50_000, "int32")])
    x = np.concatenate([SPECIAL, bits.view("float32")])
    with np.errstate(invalid="ignore"):
        assert_identical(computed(dn.sqrt, x, target, tmp_path), np.sqrt(x))


def test_a_processor_that_keeps_denormals_gives_the_same_logarithms(tmp_path):
    expected = dn.jit(dn.log)(SPECIAL)
    np.testing.assert_allclose(computed(dn.log, SPECIAL, "riscv64", tmp_path), expected, rtol=1e-6)
