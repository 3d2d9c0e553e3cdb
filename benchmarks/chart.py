"""Draws the README's chart from the table in docs/performance.md: `python -m benchmarks.chart`."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def one_thread_rows():
    """(workload, our time, ratio) for each row of the table of steps."""
    page = (DOCS / "performance.md").read_text("utf-8")
    rows = (line.split("|")[1:-1] for line in page.splitlines())
    cells = ([cell.strip() for cell in row] for row in rows if len(row) == 11)
    return [(row[0], row[2], float(row[6][:-1])) for row in cells if row[1] == "1"]


def main():
    names, times, ratios = zip(*sorted(one_thread_rows(), key=lambda row: row[2]), strict=True)
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    labels = [
        f"{ratio:.1f}x  ({time.replace('us', 'µs')})"
        for ratio, time in zip(ratios, times, strict=True)
    ]
    axes.bar_label(axes.barh(names, ratios, color="#7a5c3e"), labels, padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.25 * max(ratios)), ylim=(-0.6, len(names) - 0.4))
    axes.set_xlabel("Speed over the best of PyTorch, JAX and ONNX Runtime, on one core")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "dunnock"}):  # The same table gives the same file.
        figure.savefig(DOCS / "benchmark.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
