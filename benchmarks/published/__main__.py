"""Times published models beside PyTorch, ONNX Runtime and OpenVINO, and prints Markdown tables.

Every side starts from the same weights and data, and its first results must be ours.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import timing
from benchmarks.published import cases
from benchmarks.published.prepare import prepared

PEERS = {
    "train_module": {"torch": "PyTorch"},
    "run_file": {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"},
}
IN_OUR_LAYERS = {"ds-cnn", "autoencoder", "tcn"}
ON_TWO_THREADS = {"gpt-char", "mobilenet", "resnet-18-1"}
LARGE = {"resnet-18-1", "encoder-1"}  # Their memory is measured with the code already compiled.


def require_agreement(workload, results):
    """Adam turns rounding into whole steps, so the loss after an update has more room.

    On mobilenet, PyTorch's two memory layouts differ by 0.14% after one, and by 0.9% after two.
    """
    for side, result in results.items():
        pairs = zip(results["dunnock"]["values"], result["values"], strict=True)
        for number, (ours, theirs) in enumerate(pairs):
            tolerance = 2e-3 if workload.task == "run_file" else (1e-4, 1e-2)[number]
            size = np.abs(theirs).max(initial=1e-3)
            if not np.allclose(ours, theirs, rtol=0, atol=tolerance * size):
                raise SystemExit(f"On {workload.name}, {side} has {theirs[:4]}, and we {ours[:4]}.")


def row(workload, peers, count, rounds):
    """The ratio in each of `count` runs, and the cells of a row."""
    sides = timing.installed(peers)
    entrants = [(1, side) for side in sides] + [(1, "layers")] * (workload.name in IN_OUR_LAYERS)
    entrants += [(2, "dunnock")] * (workload.name in ON_TWO_THREADS)
    runs = timing.Runs(timing.take_turns(workload, entrants, rounds) for _ in range(count - 1))
    with tempfile.TemporaryDirectory() as cache:
        runs.append(timing.take_turns(workload, entrants, rounds, cache))
        if workload.name in LARGE:
            [warm] = timing.take_turns(workload, [(1, "dunnock")], 1, cache).values()
    first = {side: runs[0][1, side] for side in sides if (1, side) in runs[0]}
    require_agreement(workload, first)

    notes = []
    if (2, "dunnock") in runs[0]:
        notes.append(f"two threads gain {statistics.median(runs.gains(2)):.2f}x")
    if (1, "layers") in runs[0]:
        notes.append(f"in our own layers {timing.duration(runs.seconds('layers'))}")
    if "torch" in first:
        memory = first["dunnock"]["memory"] / first["torch"]["memory"]
        notes.append(f"memory {memory:.2f} of PyTorch's")
    if workload.name in LARGE and "onnxruntime" in first:
        growth = warm["growth"] / first["onnxruntime"]["growth"]
        notes.append(f"memory grows {growth:.2f} times ONNX Runtime's")
    ratios, cold = runs.ratios(peers), statistics.median(run[1, "dunnock"]["cold"] for run in runs)
    figures = timing.spread(ratios), f"{cold:.1f} s", "; ".join(notes)
    return ratios, [workload.name, *runs.times("dunnock", *peers), *figures]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    tables = ", ".join(cases.groups(0))
    parser.add_argument("names", nargs="*", help=f"tables ({tables}) or rows (default: all)")
    parser.add_argument("--files", type=Path, help=f"a folder of {', '.join(cases.FILES)} (.onnx)")
    parser.add_argument("--runs", type=int, default=1, help="each has new processes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0, help="draws the odd sizes")
    parser.add_argument("--compile", action="store_true", help="try torch.compile too, for minutes")
    arguments = parser.parse_args()
    groups, wanted = cases.groups(arguments.seed), set(arguments.names)
    if unknown := wanted - {*groups, *(w.name for rows in groups.values() for w in rows)}:
        parser.error(f"there is no table or row {unknown.pop()!r}")
    os.environ["BENCHMARK_COMPILE"] = "1" * arguments.compile

    # A child's peak memory starts from its parent's, so PyTorch stays out of this process.
    helper = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with helper, tempfile.TemporaryDirectory() as folder:
        for title, rows in groups.items():
            chosen = [each for each in rows if not wanted or wanted & {title, each.name}]
            if chosen and title == "files" and not arguments.files:
                print("The files need --files.\n")
            elif chosen:
                peers, ratios = PEERS[rows[0].task], []
                columns = "dunnock", *peers.values(), "Ratio", "Cold", "Notes"
                timing.print_header(title.capitalize(), *columns)
                for each in chosen:
                    workload = helper.submit(prepared, each, folder, arguments.files).result()
                    in_runs, cells = row(workload, peers, arguments.runs, arguments.rounds)
                    timing.print_row(*cells)
                    ratios.append(in_runs)
                print(f"\nGeometric mean: {timing.spread(timing.means(ratios))}\n")


if __name__ == "__main__":
    main()
