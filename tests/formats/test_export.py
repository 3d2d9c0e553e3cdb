"""Object code, linked into C programs and run: on the host, and under emulation."""

import re
import shutil

import numpy as np
import pytest
from support import ROOT, assert_close, program, run_python
from toolchains import FLAGS, host_compiler, run, run_c, run_node

import dunnock as dn
from dunnock import nn

# Reads the input, and writes what predict gives and then, for a stream, what each step gives.
# The scratch is at an odd address and full of NaN, and a byte after it must stay as it was.
DRIVER = r"""
#include <stdio.h>
#include <string.h>
#include "net.h"
#ifndef net_Y_ROWS
#define net_Y_ROWS(rows) (rows)
#endif
static X_TYPE x[ROWS * net_X_SIZE];
static float y[net_Y_ROWS(ROWS) * net_Y_SIZE];
static unsigned char scratch[net_SCRATCH_BYTES(ROWS) + 2];

/* Paints the stack below the caller, and tells how deep the last coat had been disturbed. */
static size_t repaint(void) {
    volatile unsigned char below[STACK + 4096], *volatile paint = below;
    size_t untouched = 64; /* This function's own variables may lie beside the array. */
    while (untouched < sizeof below && paint[untouched] == 165) untouched++;
    for (size_t i = 0; i < sizeof below; i++) paint[i] = 165;
    return sizeof below - untouched;
}

int main(void) {
    FILE *in = fopen("x", "rb"), *out = fopen("y", "wb");
    if (fread(x, sizeof x, 1, in) != 1 || net_scratch_bytes(ROWS) != sizeof scratch - 2) return 2;
    memset(scratch, 255, sizeof scratch);
    if (net_predict(x, y, ROWS, scratch + 1)) return 3;
    if (scratch[sizeof scratch - 1] != 255) return 4;
    fwrite(y, sizeof y, 1, out);
    repaint();
    net_predict(x, y, ROWS, scratch + 1);
    if (repaint() > STACK) return 5;
#ifdef STREAM
    static _Alignas(8) char state[net_STATE_BYTES], step_scratch[net_STEP_SCRATCH_BYTES];
    if (net_state_bytes() != sizeof state) return 6;
    if (net_step_scratch_bytes() != sizeof step_scratch) return 6;
    net_reset(memset(state, 255, sizeof state));
    memset(step_scratch, 255, sizeof step_scratch);
    for (int t = 0; t < ROWS; t++)
        if (net_step(x + t * net_X_SIZE, y + t * net_Y_SIZE, state, step_scratch)) return 7;
    fwrite(y, sizeof y, 1, out);
#endif
    return fclose(out);
}
"""


def integrated(x):
    def halved(h):
        return dn.while_loop(lambda h: abs(h).max() > 1, lambda h: h / 2, h)

    return dn.loop(lambda h, dt: (dn.vmap(halved)(h) + dt * dn.sin(h), None), x, np.arange(3.0))[0]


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
    "matrices": (
        lambda: [nn.Dense(25), lambda x: dn.linalg.inv(x.reshape(-1, 5, 5) + 9 * dn.eye(5))],
        dn.Input(3),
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
    "attention": (
        lambda: [nn.TransformerBlock(2, 5, window=4, rotary=True)],
        dn.Input(12, sequence=True),
    ),
    "rows as steps": (lambda: [dn.as_sequences, nn.GRU(5), nn.MeanOverTime()], dn.Input((4, 3))),
    "quotients": (
        lambda: [nn.Dense(10), lambda x: (x / np.arange(1, 11)).sum(1, keepdims=True)],
        dn.Input(3),
    ),
    "loops": (lambda: [nn.Dense(5), integrated], dn.Input(3)),
    "deep stack": (lambda: [nn.Dense(600), nn.Dense(3)], dn.Input(500)),
}


WITHOUT_FPU, SOFT_FLOAT_HELPER = (
    ("cortex-m0plus", "riscv32"),
    re.compile(rb"__aeabi_\w+|__\w+sf\w*"),
)
SMALL_TARGETS = "cortex-m0plus", "cortex-m7", "cortex-m33", "riscv32", "riscv64"


def case(name, rng):
    layers, declared = NETS[name]
    model = dn.Model(nn.Sequential(*layers()), declared)
    model.set_flat(rng.normal(0, 0.3, model.get_flat().size))
    x = rng.uniform(0, 5, (11, *declared.shape)).astype(declared.dtype or "float32")
    return model, x, model.predict_one(x) if declared.sequence else model.predict(x)


def run_in_c(name, x, report, folder, **platform):
    (folder / "main.c").write_text(DRIVER)
    x.tofile(folder / "x")
    defines = [f"-DROWS={len(x)}", f"-DSTACK={report.stack_bytes}"]
    defines += ["-DX_TYPE=" + ("float" if x.dtype.kind == "f" else "int32_t")]
    defines += ["-DSTREAM"] * (name in ("stream", "attention"))
    return run_c(*defines, "main.c", "net.o", folder=folder, check=False, **platform)


@pytest.mark.parametrize(
    ("name", "target", "system"),
    [(name, target, None) for name in NETS for target in (None, "x86-64", "aarch64", "cortex-m4f")]
    + [(name, "armv7", None) for name in ("dense", "image", "stream", "quotients")]
    + [
        pytest.param(name, target, None, marks=[] if name == "stream" else pytest.mark.slow)
        for name in NETS
        for target in SMALL_TARGETS
    ]
    + [("stream", "x86-64-v3", "linux"), ("image", "x86-64-v4", None)]
    + [
        pytest.param(name, target, "windows", marks=pytest.mark.slow)  # Wine is slow to start.
        for name, target in [("stream", "x86-64"), ("deep stack", "x86-64-v3")]
    ],
)
def test_c_programs_get_the_models_outputs(name, target, system, tmp_path, rng):
    model, x, expected = case(name, rng)
    report = model.export(tmp_path / "net.o", name="net", target=target, system=system)
    result = run_in_c(name, x, report, tmp_path, target=target, system=system)
    assert result.returncode == 0, result.stderr
    needed = run(program("nm"), "--undefined-only", "-j", "net.o", folder=tmp_path).stdout.split()
    assert all(target in WITHOUT_FPU and SOFT_FLOAT_HELPER.fullmatch(each) for each in needed)
    outputs = np.fromfile(tmp_path / "y", np.float32).reshape(-1, *expected.shape)
    assert_close(list(outputs), [expected] * (1 + (name in ("stream", "attention"))))


FREESTANDING = """
#include "net.h"
static float x[net_X_SIZE], y[net_Y_SIZE];
static char scratch[net_SCRATCH_BYTES(1)];
int main(void) { return net_predict(x, y, 1, scratch); }
"""
CLANG_TARGETS = {
    ("aarch64", "macos"): ["--target=arm64-apple-macos11", "-Wl,-fatal_warnings"],
    ("x86-64", "macos"): ["--target=x86_64-apple-macos11", "-Wl,-fatal_warnings"],
    ("x86-64", "windows"): ["--target=x86_64-pc-windows-msvc", "-Wl,-entry:main,-WX"],
    ("aarch64", "windows"): ["--target=aarch64-pc-windows-msvc", "-Wl,-entry:main,-WX"],
    ("x86-64", None): ["--target=x86_64-unknown-freebsd", "-static", "-Wl,-e,main"],
    ("armv7", None): ["--target=armv7-linux-gnueabihf", "-static", "-Wl,-e,main"],
    ("cortex-m4f", None): ["--target=arm-none-eabi", *FLAGS["cortex-m4f"], "-Wl,-e,main"],
}


@pytest.mark.parametrize(("target", "system"), CLANG_TARGETS)
def test_an_object_links_alone_for_its_own_platform_only(target, system, tmp_path):
    program("ld.lld")
    dn.Model(nn.Dense(3), dn.Input(8)).export(
        tmp_path / "net.o", name="net", target=target, system=system
    )
    (tmp_path / "main.c").write_text(FREESTANDING)
    clang = program("clang"), "-ffreestanding", "-fno-exceptions", "main.c"
    own = CLANG_TARGETS[target, system]
    run(*clang, *own, "-nostdlib", "-fuse-ld=lld", "net.o", folder=tmp_path)
    for other in CLANG_TARGETS.values():
        if other is not own:
            refused = run(*clang, *other, "-fsyntax-only", folder=tmp_path, check=False)
            assert b"This model is for another" in refused.stderr


def test_the_cortex_m4f_has_hard_floats_and_its_multiply_add(tmp_path):
    model = dn.Model(nn.Dense(8), dn.Input(8))
    report = model.export(tmp_path / "net.o", name="net", target="cortex-m4f")

    def ask(tool, *flags):
        return run(program(f"arm-none-eabi-{tool}"), *flags, "net.o", folder=tmp_path).stdout

    assert b"Tag_ABI_VFP_args: VFP registers" in ask("readelf", "-A")
    assert b"vfma.f32" in ask("objdump", "-d")
    assert report.flash_bytes == int(ask("size").splitlines()[1].split()[0])


def test_a_bad_id_is_reported_to_c(tmp_path, rng):
    model, x, _ = case("stream", rng)
    report = model.export(tmp_path / "net.o", name="net")
    x[3] = 2**30
    assert run_in_c("stream", x, report, tmp_path).returncode == 3
    header = (tmp_path / "net.h").read_text()
    assert f"#define net_STATE_BYTES {report.state_bytes}\n" in header
    assert report.why_no_streaming is None


def test_the_report_says_why_a_model_does_not_stream(tmp_path):
    model = dn.Model(nn.Bidirectional(nn.RNN(2), nn.RNN(2)), dn.Input(1, sequence=True))
    report = model.export(tmp_path / "net.obj", name="net", target="x86-64", system="windows")
    assert report.state_bytes == 0
    assert "backwards" in report.why_no_streaming
    assert report.why_no_streaming in str(report)
    assert report.why_no_streaming in (tmp_path / "net.h").read_text()


@pytest.mark.parametrize("name", NETS)
def test_javascript_gets_the_models_outputs(name, tmp_path, rng):
    model, x, expected = case(name, rng)
    model.export(tmp_path / "net.wasm", name="net")
    x.tofile(tmp_path / "x")
    script = f"""
        import {{ load }} from "./net.mjs";
        const net = await load(read("net.wasm")), x = read("x", {x.dtype.name.title()}Array);
        write("y", net.predict(x, 11));
    """
    if name == "stream":  # Two streams, a step apart, and a call that makes the memory grow.
        script += """
            const ahead = net.stream(), behind = net.stream(), y = [];
            ahead.step(4);
            ahead.reset();
            for (let t = 0; t < 11; t++) {
                y.push(...ahead.step(x.subarray(t, t + 1)));
                behind.step(t % 5);
                net.predict(new Int32Array(500 * t));
            }
            write("y", Float32Array.from(y), { flag: "a" });
        """
    run_node(script, folder=tmp_path)
    outputs = np.fromfile(tmp_path / "y", np.float32).reshape(-1, *expected.shape)
    assert_close(list(outputs), [expected] * (1 + (name == "stream")))


def test_javascript_names_its_arrays_and_its_callers_mistakes(tmp_path):
    inputs = {"x`${": dn.Input(2), "ids": dn.Input((), dtype="int64")}
    table = nn.Embedding(3, 2)
    model = dn.Model(lambda **x: {"sum": x["x`${"] + table(x["ids"]), "odd": x["ids"] > 0}, inputs)
    model.set_flat(np.arange(6))
    model.export(tmp_path / "a net.wasm", name="net")
    script = """
        import assert from "node:assert/strict";
        import { load } from "./a%20net.mjs";
        const net = await load(read("a net.wasm"));
        const run = (x, ids) => net.predict({ "x`${": x, ids });
        const expected = { sum: Float32Array.of(14, 25, 30, 41), odd: Uint8Array.of(1, 0) };
        assert.deepEqual(run([10, 20, 30, 40], [2, 0]), expected);
        assert.throws(() => run([1, 2], [3]), /id is out of range/);
        assert.throws(() => run([1, 2, 3], [0]), /whole rows of 2/);
        assert.throws(() => run([1, 2], [0, 1]), /ids must have 1 values, not 2/);
        assert.throws(() => run([[1, 2]], [0]), /flat array/);
        assert.throws(() => run([1, 2]), /ids must be/);
        assert.throws(() => net.stream(), /sequence input/);
        await assert.rejects(load(new Uint8Array(9)), /aren't the bytes/);
    """
    run_node(script, folder=tmp_path)


def test_the_example(tmp_path):
    expected = run_python(ROOT / "examples/c/export.py", cwd=tmp_path).stdout.split()
    shutil.copy(ROOT / "examples/c/main.c", tmp_path)
    run(host_compiler(), "main.c", "mean.o", "-o", "mean.exe", folder=tmp_path)
    printed = run(tmp_path / "mean.exe", folder=tmp_path, given=b"1 0 0 1 1").stdout
    outputs = np.array(printed.split(), float)
    np.testing.assert_allclose(outputs, np.array(expected, float), atol=1e-5)
    np.testing.assert_allclose(outputs, [1, 1 / 2, 1 / 3, 1 / 2, 3 / 5], atol=0.03)


def test_arguments_take_the_names_that_are_safe_in_c(tmp_path):
    names = ["*/ a", "image", "class", "x0", "rows", "EOF", "Twin", "twin", "größe"]
    inputs = {name: dn.Input(2) for name in names} | {"ids": dn.Input((), dtype="int32")}
    model = dn.Model(
        lambda **x: {"\n": x["*/ a"] * 2, "odd": x["ids"] > 0}, inputs, dtype="float64"
    )
    model.export(tmp_path / "net.o", name="net")
    header = (tmp_path / "net.h").read_text()
    doubles = ["x0", "image", "x2", "x3", "x4", "x5", "x6", "x7", "x8"]
    parameters = "".join(f"const double *{name}, " for name in doubles)
    parameters += "const int32_t *ids, double *y0, uint8_t *odd, size_t rows, void *scratch"
    assert f"int net_predict({parameters});" in header
    assert "#define net_X1_SIZE 2 " in header
    assert "#define net_IMAGE_SIZE 2 " in header
    for language in ("c", "c++"):
        flags = "-fsyntax-only", "-include", "stdio.h", "-x", language
        run(host_compiler(), *flags, "net.h", folder=tmp_path)


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("net.o", {"name": "my net"}, "C identifier"),
        ("net.h", {"name": "net"}, "ends in .o"),
        ("net.o", {"name": "net", "target": "z80"}, "cortex-m4f"),
        ("net.o", {"name": "net", "target": "cortex-m4f"}, "no float64"),
        ("net.o", {"name": "net", "system": "dos"}, "linux, windows, macos"),
        ("net.o", {"name": "net", "target": "armv7", "system": "macos"}, "for linux, not macos"),
        ("net.o", {"name": "net", "target": "cortex-m4f", "system": "linux"}, "no system"),
        ("net.wasm", {"name": "net", "target": "x86-64"}, "no target"),
    ],
)
def test_a_bad_export_is_named_and_writes_nothing(file, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dn.Model(nn.Dense(1), dn.Input(1), dtype="float64").export(tmp_path / file, **options)
    assert not list(tmp_path.iterdir())
