"""Streams at blocks of 64, beside ONNX Runtime and in C."""

import shutil
import subprocess
import tempfile
from collections import deque
from pathlib import Path

import numpy as np

import dunnock as dn
from benchmarks.sides import onnxruntime_side
from benchmarks.timing import duration, medians, print_header, print_row
from dunnock import nn

BLOCK, HIDDEN, CHANNELS = 64, 32, 16
DILATIONS = [2**layer for layer in range(10)]


class WaveNet(nn.Layer):
    """Gated causal convolutions with residual connections, and a head on the sum of their gates."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Dense(CHANNELS), nn.Dense(1)
        self.gates = [nn.Conv1d(2 * CHANNELS, 2, dilation=d, padding="causal") for d in DILATIONS]
        self.mixes = [nn.Dense(CHANNELS) for _ in DILATIONS[1:]]

    def forward(self, x):
        x, skips = self.first(x), 0
        for number, gate in enumerate(self.gates):
            a, b = dn.split(gate(x), 2, axis=-1)
            z = dn.tanh(a) * dn.sigmoid(b)
            skips += z
            x = x + self.mixes[number](z) if number < len(self.mixes) else None
        return self.head(skips)


class BlockModel(onnxruntime_side.GraphBuilder):
    """An ONNX graph for one block, whose state is passed in and out."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.nexts, self.state = shape, [], {}

    def carried(self, *shape):
        self.state[name := f"state{len(self.state)}"] = np.zeros(shape, np.float32)
        return name

    def processor(self, output):
        shapes = {"x": self.shape} | {name: array.shape for name, array in self.state.items()}
        run = onnxruntime_side.session(self.model(shapes, dict.fromkeys([output, *self.nexts]))).run
        names, feed = list(self.state), dict(self.state)

        def process(block):
            feed["x"] = block
            y, *state = run(None, feed)
            feed.update(zip(names, state, strict=True))
            return y

        return process


def lstm_in_onnx(weights):
    def gates(name):  # ONNX's order is input, output, forget, candidate.
        parts = np.split(weights[f"0.cell.{name}"].T, 4)
        return np.concatenate([parts[n] for n in (0, 3, 1, 2)])[None]

    op = BlockModel((BLOCK, 1, 1))
    bias = np.pad(gates("from_input.bias"), [(0, 0), (0, 4 * HIDDEN)])
    operands = gates("from_input.weight"), gates("from_state.weight"), bias, ""
    state = [op.carried(1, 1, HIDDEN) for _ in "hc"]
    y, *op.nexts = op("LSTM", "x", *operands, *state, results=3, hidden_size=HIDDEN)
    y = op("Gemm", op("Reshape", y, [BLOCK, HIDDEN]), weights["1.weight"], weights["1.bias"])
    return op.processor(y), op.shape


def wavenet_in_onnx(weights):
    def convolve(name, x, dilation=1):
        kernel = weights[f"{name}.weight"]
        kernel = kernel.reshape(-1, *kernel.shape[-2:]).T
        return op("Conv", x, kernel, weights[f"{name}.bias"], dilations=[dilation])

    op = BlockModel((1, 1, BLOCK))
    x, skips = convolve("first", "x"), None
    for number, dilation in enumerate(DILATIONS):
        recent = op("Concat", op.carried(1, CHANNELS, dilation), x, axis=2)
        op.nexts.append(op("Slice", recent, [BLOCK], [BLOCK + dilation], [2]))
        a, b = op("Split", convolve(f"gates.{number}", recent, dilation), results=2, axis=1)
        z = op("Mul", op("Tanh", a), op("Sigmoid", b))
        skips = op("Add", skips, z) if skips else z
        x = op("Add", x, convolve(f"mixes.{number}", z)) if dilation != DILATIONS[-1] else None
    return op.processor(convolve("head", skips)), op.shape


MODELS = {
    "LSTM of 32": (nn.Sequential(nn.LSTM(HIDDEN), nn.Dense(1)), lstm_in_onnx),
    "WaveNet, 10 layers of 16": (WaveNet(), wavenet_in_onnx),
}


def both_sides(name):
    """The model and, for us and for ONNX Runtime, `(process, blocks)`. Their outputs must agree."""
    net, in_onnx = MODELS[name]
    model, rng = dn.Model(net, dn.Input(1, sequence=True), seed=0), np.random.default_rng(0)
    model.set_flat(rng.normal(0, 0.2, model.get_flat().size))
    blocks = rng.standard_normal((100, BLOCK, 1), np.float32)
    theirs, shape = in_onnx(model.get_weights())
    sides = [(model.stream().process, list(blocks)), (theirs, list(blocks.reshape(-1, *shape)))]
    np.testing.assert_allclose(*(np.ravel([*map(*side)]) for side in sides), atol=1e-4)
    return model, sides


def median_times(sides):
    """The time for one call of each `(function, inputs)`."""
    passes = (lambda side=side: deque(map(*side), maxlen=0) for side in sides)
    return [seconds / len(sides[0][1]) for seconds in medians(*passes)]


TIMER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "net.h"
static float x[BLOCK], y[BLOCK], seconds[100000];
static _Alignas(64) char state[net_STATE_BYTES], scratch[net_PROCESS_SCRATCH_BYTES(BLOCK)];

int main(void) {
    net_reset(state);
    for (size_t n = 0; n < sizeof seconds / sizeof *seconds; n++) {
        struct timespec start, end;
        for (int t = 0; t < BLOCK; t++) x[t] = 2.0f * rand() / RAND_MAX - 1;
        clock_gettime(CLOCK_MONOTONIC, &start);
        if (net_process(x, y, BLOCK, NULL, state, scratch)) return 1;
        clock_gettime(CLOCK_MONOTONIC, &end);
        seconds[n] = (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) * 1e-9;
    }
    return fwrite(seconds, sizeof seconds, 1, fopen("seconds", "wb")) != 1;
}
"""


def times_in_c(model):
    """The median and the 99.9th percentile of a block's time by the wall clock."""
    if not shutil.which("cc"):
        return ["no compiler"] * 2
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.export(folder / "net.o", name="net")
        (folder / "main.c").write_text(TIMER)
        build = ["cc", "-O2", f"-DBLOCK={BLOCK}", "main.c", "net.o", "-o", "main"]
        for command in build, [folder / "main"]:
            subprocess.run(command, cwd=folder, check=True)
        return map(duration, np.percentile(np.fromfile(folder / "seconds", np.float32), [50, 99.9]))


def main():
    dn.set_threads(1)
    onnxruntime_side.set_threads(1)  # More only slow so small a model down.
    print_header("A block of 64", "dunnock", "ONNX Runtime", "Ratio", "C, median", "C, 99.9%")
    for name in MODELS:
        model, sides = both_sides(name)
        ours, theirs = median_times(sides)
        times = duration(ours), duration(theirs), f"{theirs / ours:.1f}x"
        print_row(name, *times, *times_in_c(model))

    steps = list(np.random.default_rng(0).standard_normal((5000, CHANNELS), np.float32))
    layers = (nn.Conv1d(CHANNELS, 2, dilation=d, padding="causal") for d in (1, 2048))
    streams = (dn.Model(layer, dn.Input(CHANNELS, sequence=True)).stream() for layer in layers)
    near, far = median_times([(stream, steps) for stream in streams])
    print(f"\nA step at dilation 1: {duration(near)}; at 2,048: {duration(far)}, {far / near:.2f}x")
