"""Draws the README's chart from the tables in docs/performance.md."""

import re

import matplotlib
from matplotlib.figure import Figure

from benchmarks import ROOT
from benchmarks.workloads import FILES, INFERENCE, MEANS, TRAINING

DOCS = ROOT / "docs"
PANELS = {
    "Training small networks": MEANS["training"],
    "Training published models": [each.name for each in TRAINING],
    "Running published models": [each.name for each in INFERENCE],
    "Running other people's ONNX files": [each.name for each in FILES],
}
LABELS = {
    "mlp-small": "Small dense network",
    "mlp-mnist": "Dense network on MNIST",
    "cnn-mnist": "Convolutions on MNIST",
    "lstm-text": "LSTM on text",
    "gru-ragged": "GRU, sequences of any length",
    "normlstm": "Layer-normalised LSTM",
    "bigru-ctc": "Speech GRU with CTC",
    "hvp-gru": "Hessian product of a GRU",
    "gpt-char": "nanoGPT",
    "ds-cnn": "Keyword spotter",
    "mobilenet": "MobileNet",
    "autoencoder": "Autoencoder",
    "tcn": "Temporal convolutions",
    "unet": "U-Net",
    "recommender": "Recommender",
    "resnet-18": "ResNet-18",
    "encoder": "MiniLM-sized text encoder",
    "amp": "Guitar amplifier LSTM",
    "silero_vad": "Silero voice detection",
    "gtcrn_simple": "GTCRN denoising",
    "dtln_1": "DTLN denoising",
    "basic_pitch": "Basic Pitch notes",
    "magika": "Magika file types",
    "face_slim": "Face detection",
    "lander": "Game policy",
}
ROW = re.compile(r"^\| (\S+) \|.*? ([\d.]+)x \(([\d.]+) to ([\d.]+)\)", re.MULTILINE)


def draw(axes, title, rows):
    """A row is the median, the lowest and the highest ratio, and a label."""
    medians, lows, highs, labels = zip(*sorted(rows), strict=True)
    axes.barh(labels, medians, color="#b08d63")
    axes.hlines(labels, lows, highs, color="black", linewidth=1)
    for label, median, high in zip(labels, medians, highs, strict=True):
        axes.text(high, label, f"  {median:.1f}x", va="center")
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_xlim(0, 1.2 * max(highs))
    axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def main():
    page = (DOCS / "performance.md").read_text("utf-8")
    ratios = {name: [*map(float, figures)] for name, *figures in ROW.findall(page)}
    # With a fixed salt, the same tables give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "dunnock", "font.size": 9}):
        figure = Figure(figsize=(9.5, 5.4), layout="constrained")
        for axes, (title, names) in zip(figure.subplots(2, 2).flat, PANELS.items(), strict=True):
            draw(axes, title, [(*ratios[name], LABELS[name.removesuffix("-1")]) for name in names])
        figure.supxlabel(
            "Speed over the fastest peer on one core: the median of three runs, and their range"
        )
        figure.savefig(DOCS / "benchmark.svg", metadata={"Date": None, "Creator": None})
