"""Exported WebAssembly beside onnxruntime-web, in Node on one thread: time, and download size.

It installs onnxruntime-web in build/web if that isn't there.
"""

import gzip
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx

import dunnock as dn
from benchmarks import ROOT
from benchmarks.sides import dunnock_side
from benchmarks.sides.onnxruntime_side import GraphBuilder, gru_step, weight
from benchmarks.timing import duration, print_header, print_row
from benchmarks.workloads import BY_NAME

FOLDER = ROOT / "build/web"
RUNTIME = FOLDER / "node_modules/onnxruntime-web"
# The least that a page needs of onnxruntime-web: its build with only the WebAssembly back end.
RUNTIME_FILES = "dist/ort.wasm.bundle.min.mjs", "dist/ort-wasm-simd-threaded.wasm"


def ds_cnn():
    """MLPerf Tiny's keyword spotter, with batch norm folded in. Both sides get this one file."""
    op = GraphBuilder()

    def convolution(x, *shape, **settings):
        return op("Relu", op("Conv", x, weight(*shape), weight(64), **settings))

    x = convolution("x", 64, 1, 10, 4, strides=[2, 2], pads=[4, 1, 5, 1])
    for _ in range(4):
        x = convolution(convolution(x, 64, 1, 3, 3, group=64, pads=[1] * 4), 64, 64, 1, 1)
    op("Gemm", op("Flatten", op("GlobalAveragePool", x)), weight(64, 12), weight(12), names=["y"])
    onnx.save(op.model({"x": (1, 1, 49, 10)}, {"y": (1, 12)}), FOLDER / "cnn.onnx")
    dn.load(FOLDER / "cnn.onnx").export(FOLDER / "cnn.wasm", name="cnn")


def gru():
    workload = BY_NAME["stream-gru"]
    onnx.save(gru_step(workload), FOLDER / "gru.onnx")
    dunnock_side.model_of(workload).export(FOLDER / "gru.wasm", name="gru")


def download(*paths):
    """Bytes as they are, and as a server compresses them."""
    files = [path.read_bytes() for path in paths]
    return np.array([sum(map(len, files)), sum(len(gzip.compress(each, 6)) for each in files)])


def main():
    if not RUNTIME.exists():
        npm = shutil.which("npm") or "npm"
        subprocess.run([npm, "install", "--prefix", FOLDER, "onnxruntime-web"], check=True)
    ds_cnn()
    gru()
    script = shutil.copy(Path(__file__).with_suffix(".mjs"), FOLDER)
    timed = json.loads(subprocess.check_output(["node", script], cwd=FOLDER))
    runtime = download(*(RUNTIME / name for name in RUNTIME_FILES))

    print(f"onnxruntime-web {json.loads((RUNTIME / 'package.json').read_bytes())['version']}\n")
    sizes = "Download (gzipped)", "Theirs", "Share"
    print_header("Model", "dunnock", "onnxruntime-web", "Ratio", *sizes)
    for name, label in {"cnn": "ds-cnn", "gru": "GRU stream"}.items():
        ours, theirs = np.median(timed[name], axis=0)
        small = download(FOLDER / f"{name}.wasm", FOLDER / f"{name}.mjs")
        large = runtime + download(FOLDER / f"{name}.onnx")
        shown = ["{:,.0f} kB ({:,.0f} kB)".format(*each / 1000) for each in (small, large)]
        share = "{:.1%} ({:.1%})".format(*small / large)
        print_row(label, duration(ours), duration(theirs), f"{theirs / ours:.2f}x", *shown, share)
