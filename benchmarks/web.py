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
from onnx import helper

import dunnock as dn
from benchmarks.sides import dunnock_side, onnxruntime_side
from benchmarks.timing import duration, print_header, print_row
from benchmarks.workloads import BY_NAME

FOLDER = Path(__file__).parents[1] / "build/web"
RUNTIME = FOLDER / "node_modules/onnxruntime-web"
# The least that a page needs of onnxruntime-web: its build with only the WebAssembly back end.
RUNTIME_FILES = "dist/ort.wasm.bundle.min.mjs", "dist/ort-wasm-simd-threaded.wasm"


def ds_cnn():
    """MLPerf Tiny's keyword spotter, with batch norm folded in. Both sides get this one file."""
    first = (64, 1, 10, 4), {"strides": [2, 2], "pads": [4, 1, 5, 1]}
    depthwise, pointwise = ((64, 1, 3, 3), {"group": 64, "pads": [1] * 4}), ((64, 64, 1, 1), {})
    nodes, weights, last = [], {"w": (64, 12), "b": (12,)}, "x"
    for n, (shape, settings) in enumerate([first, *[depthwise, pointwise] * 4]):
        weights |= {f"w{n}": shape, f"b{n}": (64,)}
        nodes.append(helper.make_node("Conv", [last, f"w{n}", f"b{n}"], [f"c{n}"], **settings))
        nodes.append(helper.make_node("Relu", [f"c{n}"], [last := f"r{n}"]))
    nodes.append(helper.make_node("GlobalAveragePool", [last], ["mean"]))
    nodes.append(helper.make_node("Flatten", ["mean"], ["flat"]))
    nodes.append(helper.make_node("Gemm", ["flat", "w", "b"], ["y"]))
    model = onnxruntime_side.model_of(nodes, {"x": (1, 1, 49, 10)}, {"y": (1, 12)}, weights)
    onnx.save(model, FOLDER / "cnn.onnx")
    dn.load(FOLDER / "cnn.onnx").export(FOLDER / "cnn.wasm", name="cnn")


def gru():
    workload = BY_NAME["stream-gru"]
    onnx.save(onnxruntime_side.gru_step(workload), FOLDER / "gru.onnx")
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


if __name__ == "__main__":
    main()
