"""Object code, linked into C programs and run: on the host, and under emulation."""

import platform
import shutil
import subprocess

import numpy as np
import pytest
from support import ROOT, assert_close, program, run_python

import dunnock as dn
from dunnock import nn

# Reads the input, and writes what predict gives and then, for a stream, what each step gives.
# The scratch is at an odd address and full of NaN, and a byte after it must stay as it was.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "net.h"
static X_TYPE x[ROWS * net_X_SIZE];
static float y[OUTPUTS];
static char *scratch_of(size_t size) { return (char *)memset(malloc(size + 2), 255, size + 2) + 1; }
int main(void) {
    char *scratch = scratch_of(net_scratch_bytes(ROWS));
    if (fread(x, sizeof x, 1, stdin) != 1) return 2;
    if (net_predict(x, y, ROWS, scratch)) return 3;
    if (scratch[net_scratch_bytes(ROWS)] != (char)255) return 4;
    fwrite(y, sizeof y, 1, stdout);
#ifdef STREAM
    void *state = memset(malloc(net_state_bytes()), 255, net_state_bytes());
    scratch = scratch_of(net_step_scratch_bytes());
    net_reset(state);
    for (int t = 0; t < ROWS; t++)
        if (net_step(x + t * net_X_SIZE, y + t * net_Y_SIZE, state, scratch)) return 5;
    fwrite(y, sizeof y, 1, stdout);
#endif
    return 0;
}
"""
# The same predict call with no C library at all, in Linux system calls that the emulator serves.
BARE_DRIVER = """
.syntax unified; .thumb; .eabi_attribute Tag_ABI_VFP_args, 1
.lcomm x, {inputs}; .lcomm y, {outputs}; .lcomm scratch, 1000000
.global _start; .thumb_func
_start: movs r0, 0; ldr r1, =x; ldr r2, ={inputs}; movs r7, 3; svc 0
    ldr r0, =x; ldr r1, =y; ldr r2, ={rows}; ldr r3, =scratch; bl net_predict; mov r4, r0
    movs r0, 1; ldr r1, =y; ldr r2, ={outputs}; movs r7, 4; svc 0
    mov r0, r4; movs r7, 1; svc 0
"""

NETS = {
    "dense": (
        lambda: [
            nn.Dense(37),
            dn.gelu,
            nn.LayerNorm(),
            nn.Dense(128),
            dn.sin,
            nn.Dense(7),
            dn.log_softmax,
        ],
        dn.Input(19),
    ),
    "image": (
        lambda: [
            nn.Conv2d(6, 3, padding=1),
            nn.BatchNorm(),
            dn.relu,
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dense(3),
        ],
        dn.Input((6, 8, 3)),
    ),
    "stream": (
        lambda: [
            nn.Embedding(5, 4),
            nn.Conv1d(9, 3, padding="causal"),
            nn.LSTM(10, learn_initial=True),
        ],
        dn.Input((), dtype="int32", sequence=True),
    ),
    "both ways": (
        lambda: [nn.Conv1d(5, 3, stride=2), nn.Bidirectional(nn.GRU(6), nn.RNN(3)), nn.Dense(2)],
        dn.Input(4, sequence=True),
    ),
    "rows as steps": (lambda: [dn.as_sequences, nn.GRU(5), nn.MeanOverTime()], dn.Input((4, 3))),
}


def case(name, rng):
    layers, declared = NETS[name]
    model = dn.Model(nn.Sequential(*layers()), declared)
    model.set_flat(rng.normal(0, 0.3, model.get_flat().size))
    x = rng.uniform(0, 5, (11, *declared.shape)).astype(declared.dtype or "float32")
    return model, x, model.predict_one(x) if declared.sequence else model.predict(x)


def run(*command, folder, given=b"", check=True):
    result = subprocess.run(command, input=given, cwd=folder, capture_output=True, timeout=60)
    assert not check or result.returncode == 0, result.stderr
    return result


def run_in_c(name, target, x, outputs, folder):
    machine = {"x86-64": "x86_64"}.get(target, target or platform.machine())
    native = machine == platform.machine()
    compiler = program("cc" if native else f"{machine}-linux-gnu-gcc")
    (folder / "main.c").write_text(DRIVER)
    defines = [f"-DROWS={len(x)}", f"-DOUTPUTS={outputs}", *["-DSTREAM"] * (name == "stream")]
    defines.append("-DX_TYPE=" + ("float" if x.dtype.kind == "f" else "int32_t"))
    linking = [] if native else ["-static"]
    run(compiler, "-Wall", "-Werror", *defines, *linking, "main.c", "net.o", folder=folder)
    emulator = [] if native else [program(f"qemu-{machine}")]
    return run(*emulator, "./a.out", folder=folder, given=x.tobytes(), check=False)


@pytest.mark.parametrize("target", [None, "x86-64", "aarch64"])
@pytest.mark.parametrize("name", NETS)
def test_c_programs_get_the_models_outputs(name, target, tmp_path, rng):
    model, x, expected = case(name, rng)
    model.export(tmp_path / "net.o", name="net", target=target)
    assert run(program("nm"), "--undefined-only", "net.o", folder=tmp_path).stdout == b""
    result = run_in_c(name, target, x, expected.size, tmp_path)
    assert result.returncode == 0
    outputs = np.frombuffer(result.stdout, np.float32).reshape(-1, *expected.shape)
    assert_close(list(outputs), [expected] * (1 + (name == "stream")))


@pytest.mark.parametrize("name", NETS)
def test_cortex_m4f_code_links_alone_and_runs(name, tmp_path, rng):
    model, x, expected = case(name, rng)
    model.export(tmp_path / "net.o", name="net", target="cortex-m4f")
    driver = BARE_DRIVER.format(inputs=x.nbytes, outputs=expected.nbytes, rows=len(x))
    run(
        program("arm-none-eabi-as"),
        "-mcpu=cortex-m4",
        "-o",
        "main.o",
        folder=tmp_path,
        given=driver.encode(),
    )
    run(program("arm-none-eabi-ld"), "main.o", "net.o", folder=tmp_path)
    result = run(program("qemu-arm"), "./a.out", folder=tmp_path, given=x.tobytes())
    assert_close(np.frombuffer(result.stdout, np.float32).reshape(expected.shape), expected)


def test_a_bad_id_is_reported_to_c(tmp_path, rng):
    model, x, expected = case("stream", rng)
    model.export(tmp_path / "net.o", name="net")
    x[3] = 2**30
    assert run_in_c("stream", None, x, expected.size, tmp_path).returncode == 3


def test_the_example(tmp_path):
    expected = run_python(ROOT / "examples/c/export.py", cwd=tmp_path).stdout.split()
    shutil.copy(ROOT / "examples/c/main.c", tmp_path)
    run(program("cc"), "main.c", "mean.o", "-o", "mean", folder=tmp_path)
    outputs = np.array(run("./mean", folder=tmp_path, given=b"1 0 0 1 1").stdout.split(), float)
    np.testing.assert_allclose(outputs, np.array(expected, float), atol=1e-5)
    np.testing.assert_allclose(outputs, [1, 1 / 2, 1 / 3, 1 / 2, 3 / 5], atol=0.03)


def test_several_inputs_and_outputs_are_numbered(tmp_path):
    inputs = {"*/ a": dn.Input(2), "b": dn.Input((), dtype="int32")}
    model = dn.Model(lambda **x: {"\n": x["*/ a"] * 2, "": x["b"] > 0}, inputs, dtype="float64")
    model.export(tmp_path / "net.o", name="net")
    parameters = "const double *x0, const int32_t *x1, double *y0, uint8_t *y1, size_t rows"
    assert f"int net_predict({parameters}, void *scratch);" in (tmp_path / "net.h").read_text()
    run(program("cc"), "-fsyntax-only", "net.h", folder=tmp_path)


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("net.o", {"name": "my net"}, "C identifier"),
        ("net.h", {"name": "net"}, "ends in .o"),
        ("net.o", {"name": "net", "target": "z80"}, "cortex-m4f"),
        ("net.o", {"name": "net", "target": "cortex-m4f"}, "no float64"),
    ],
)
def test_a_bad_export_is_named_and_writes_nothing(file, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dn.Model(nn.Dense(1), dn.Input(1), dtype="float64").export(tmp_path / file, **options)
    assert not list(tmp_path.iterdir())
