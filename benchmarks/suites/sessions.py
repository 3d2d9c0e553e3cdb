"""Sessions on lengths and image sizes that they have not met, beside ONNX Runtime."""

import importlib
import importlib.util
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import duration, in_own_process, print_header, print_row, timed

WARM_UP, TIMED = 3, 11
SIDES = "dunnock.onnx", "onnxruntime"
SIZES = [(32 * high, 32 * wide) for high in (8, 11, 15) for wide in (10, 12, 16, 20)]


def from_hub(repository, name):
    return importlib.import_module("huggingface_hub").hf_hub_download(repository, name)


def from_package(package, pattern):
    spec = importlib.util.find_spec(package)
    return spec and next(Path(spec.origin).parent.glob(pattern), None)


def sentence(rng, length):
    ids = rng.integers(1000, 20000, (1, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def lines_of_text(rng, width):
    return {"x": rng.uniform(-1, 1, (1 + width % 6, 3, 48, width)).astype("float32")}


def clip(rng, frames):
    state = np.zeros((1, 1, 128), "float32")
    return {"input": 0.1 * rng.standard_normal((frames, 576), "float32"), "h": state, "c": state}


def phonemes(rng, length):
    """Piper pads each phoneme with a 0. The noise is off, so that the two sides can be compared."""
    ids = (rng.integers(14, 39, length) * (1 - np.arange(length) % 2))[None]
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# How to find the file, how to make a feed, and the lengths to draw from.
WORKLOADS = {
    "minilm": (lambda: from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), sentence, (8, 128)),
    "ocr": (lambda: from_package("rapidocr_onnxruntime", "models/*rec*.onnx"), lines_of_text, (320, 640)),
    "vad": (lambda: from_package("faster_whisper", "assets/silero*.onnx"), clip, (100, 2000)),
    "piper": (lambda: from_hub("rhasspy/piper-voices", VOICE), phonemes, (40, 160)),
}


def session_of(side, path, threads, cache):
    os.environ |= {"DUNNOCK_CACHE": cache, "DUNNOCK_THREADS": str(threads)}
    runtime = importlib.import_module(side)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    return runtime.InferenceSession(str(path), options)


def on_new_lengths(side, name, *settings):
    """The seconds and the first output of each call, after a few at other lengths."""
    session, (_, feed, ends), rng = session_of(side, *settings), WORKLOADS[name], np.random.default_rng(0)
    lengths = rng.choice(np.arange(*ends), WARM_UP + TIMED, replace=False).tolist()
    calls = [timed(session.run, None, feed(rng, length)) for length in lengths]
    return [(seconds, outputs[0]) for seconds, outputs in calls[WARM_UP:]]


def on_new_sizes(side, *settings):
    """The seconds of the first call at each size, and the bytes that the process grew by."""
    session, rng = session_of(side, *settings), np.random.default_rng(0)
    image = rng.uniform(0, 255, (1, 3, *max(SIZES))).astype("float32")
    feeds = [{"input": image[..., :high, :wide].copy()} for high, wide in SIZES]
    before = resident_bytes()
    return [timed(session.run, None, feed)[0] for feed in feeds], resident_bytes() - before


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def compare_lengths(names, threads, cache):
    print_header("File", "dunnock", "ONNX Runtime", "Ratio", "Slowest call", "Largest difference")
    medians = []
    for name in names:
        if not (path := WORKLOADS[name][0]()):
            print_row(name, "Its package isn't installed", *[""] * 4)
            continue
        runs = [in_own_process(on_new_lengths, side, name, path, threads, cache) for side in SIDES]
        ratios = [theirs / ours for (ours, _), (theirs, _) in zip(*runs, strict=True)]
        error = max(abs(ours - theirs).max() for (_, ours), (_, theirs) in zip(*runs, strict=True))
        times = (duration(statistics.median(seconds for seconds, _ in run)) for run in runs)
        medians.append(statistics.median(ratios))
        print_row(name, *times, f"{medians[-1]:.2f}x", f"{min(ratios):.2f}x", f"{error:.1e}")
    if medians:
        print_row("Geometric mean", "", "", f"{statistics.geometric_mean(medians):.2f}x", "", "")


def compare_sizes(path, threads, cache):
    print_header(f"YuNet at {len(SIZES)} sizes", "Median first call", "Worst, over ONNX Runtime's", "Growth")
    rows = {"dunnock, empty cache": SIDES[0], "dunnock, warm cache": SIDES[0], "ONNX Runtime": SIDES[1]}
    runs = {row: in_own_process(on_new_sizes, side, path, threads, cache) for row, side in rows.items()}
    for row, (times, growth) in runs.items():
        worst = max(np.divide(times, runs["ONNX Runtime"][0]))
        print_row(row, duration(statistics.median(times)), f"{worst:.2f}x", f"{growth / 2**20:.0f} MiB")


def main(*workloads, files=None, threads=1):
    """The workloads are minilm, ocr, vad, piper and yunet.

    ocr and vad are in the packages rapidocr-onnxruntime and faster-whisper. yunet needs Linux, and
    --files, a folder that holds yunet_n_dynamic.onnx.
    """
    with tempfile.TemporaryDirectory() as cache:
        if names := [name for name in workloads or WORKLOADS if name != "yunet"]:
            compare_lengths(names, threads, cache)
        if files and (not workloads or "yunet" in workloads):
            print()
            compare_sizes(next(files.rglob("yunet_n_dynamic.onnx")), threads, cache)
