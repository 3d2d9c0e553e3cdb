"""A stream's blocks in exported code: in C, on the host and under emulation, and in JavaScript."""

import itertools

import numpy as np
import pytest
from support import assert_close, program
from toolchains import run, run_c, run_node

import dunnock as dn
from dunnock import nn

SIZES = [0, 1, 1, 2, 23, 0, 5, 23, 23, 3, 17, 1, 1, 1, 22, *[23] * 8]

# Every buffer is as small as the header allows for the largest block, and has a byte after it that
# must stay as it was. The state and the scratch begin full of NaN.
DRIVER = r"""
#include <stdio.h>
#include <string.h>
#include "net.h"
static const size_t sizes[] = {SIZES};
static struct {
    float x[MOST * net_X_SIZE], fast[net_PROCESS_FAST_ROWS(MOST) * net_FAST_SIZE], after_fast;
    float mean[net_MEAN_SIZE], slow[net_PROCESS_SLOW_ROWS(MOST) * net_SLOW_SIZE], after_slow;
    _Alignas(8) unsigned char state[net_STATE_BYTES], after_state;
    unsigned char scratch[net_PROCESS_SCRATCH_BYTES(MOST)], after_scratch;
} m;

int main(void) {
    FILE *in = fopen("x", "rb"), *out = fopen("y", "wb");
    if (net_process_scratch_bytes(MOST) != sizeof m.scratch || net_latency() != LATENCY) return 2;
    memset(&m, 255, sizeof m);
    m.after_fast = m.after_slow = 7;
    net_reset(m.state);
    if (net_process(m.x, m.fast, m.mean, m.slow, 9, NULL, m.state, m.scratch)) return 3;
    net_reset(m.state);
    for (size_t n = 0; n < sizeof sizes / sizeof *sizes; n++) {
        size_t written[2], rows = fread(m.x, sizeof(float) * net_X_SIZE, sizes[n], in);
        if (net_process(m.x, m.fast, m.mean, m.slow, rows, written, m.state, m.scratch)) return 3;
        fwrite(m.fast, sizeof(float) * net_FAST_SIZE, written[0], out);
        fwrite(m.mean, sizeof m.mean, 1, out);
        fwrite(m.slow, sizeof(float) * net_SLOW_SIZE, written[1], out);
    }
    if (m.after_fast != 7 || m.after_slow != 7) return 4;
    return m.after_state != 255 || m.after_scratch != 255 ? 5 : fclose(out);
}
"""


def several_rates(stride):
    conv, gru = nn.Conv1d(3, 2, dilation=130, padding="causal"), nn.GRU(2)
    down = nn.Conv1d(2, 2 * stride - 1, stride=stride)

    def net(x):
        slow = gru(down(conv(x)))
        return {"fast": nn.Upsample1d(stride)(slow), "mean": dn.mean_steps(slow), "slow": slow}

    return net


@pytest.fixture(params=[4])
def case(request, tmp_path, rng):
    """A model of the given stride, and the values that each block adds to `predict`'s outputs."""
    net, declared = several_rates(request.param), dn.Input(2, sequence=True)
    model = dn.Model(net, declared, backend="numpy")
    x = rng.standard_normal((sum(SIZES), 2), np.float32)
    x.tofile(tmp_path / "x")
    so_far = [model.predict_one(x[:stop]) for stop in itertools.accumulate(SIZES, initial=0)]
    added = [
        (new["fast"][len(old["fast"]) :], new["mean"], new["slow"][len(old["slow"]) :])
        for old, new in itertools.pairwise(so_far)
    ]
    return model, np.concatenate([y.ravel() for block in added for y in block])


@pytest.mark.parametrize(("case", "target"), [(1, None), (4, "cortex-m4f")], indirect=["case"])
def test_c_programs_process_blocks(target, case, tmp_path):
    model, expected = case
    model.export(tmp_path / "net.o", name="net", target=target)
    # With no symbol from outside, it can't allocate, lock or call the system.
    assert run(program("nm"), "--undefined-only", "net.o", folder=tmp_path).stdout == b""
    (tmp_path / "main.c").write_text(DRIVER)
    defines = {"SIZES": str(SIZES)[1:-1], "MOST": max(SIZES), "LATENCY": model.stream().latency}
    flags = (f"-D{name}={value}" for name, value in defines.items())
    run_c(*flags, "main.c", "net.o", folder=tmp_path, target=target)
    assert_close(np.fromfile(tmp_path / "y", np.float32), expected)


def test_javascript_processes_blocks(case, tmp_path):
    model, expected = case
    model.export(tmp_path / "net.wasm", name="net")
    script = f"""
        import assert from "node:assert/strict";
        import {{ load }} from "./net.mjs";
        const net = await load(read("net.wasm")), x = read("x", Float32Array), y = [];
        const stream = net.stream(), other = net.stream();
        assert.equal(stream.latency, {model.stream().latency});
        if (stream.latency) assert.throws(() => stream.step([1, 2]), /Use process/);
        assert.throws(() => stream.process([1, 2, 3]), /whole rows of 2/);
        let start = 0;
        for (const size of {SIZES}) {{
            const {{ fast, mean, slow }} = stream.process(x.subarray(start, (start += 2 * size)));
            y.push(...fast, ...mean, ...slow);
            other.process(new Float32Array(20 * start));
        }}
        write("y", Float32Array.from(y));
    """
    run_node(script, folder=tmp_path)
    assert_close(np.fromfile(tmp_path / "y", np.float32), expected)
