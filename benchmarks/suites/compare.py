"""Times the workloads beside PyTorch, JAX, ONNX Runtime and OpenVINO, as Markdown tables."""

import os
import statistics
import tempfile

import numpy as np

from benchmarks import timing
from benchmarks.published.prepare import prepared
from benchmarks.workloads import MEANS, chosen, tables

# ONNX Runtime has no such switch, so it keeps whatever the processor offers.
AVX2 = {
    "BENCHMARK_VECTOR_BITS": "256",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
PUBLISHED_PEERS = {
    "train_module": {"torch": "PyTorch"},
    "run_file": {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"},
}
EXTRA_ENTRANTS = {name: [(1, "layers")] for name in ("ds-cnn", "autoencoder", "tcn")}
EXTRA_ENTRANTS |= {name: [(2, "dunnock")] for name in ("gpt-char", "mobilenet", "resnet-18-1")}
LARGE = {"resnet-18-1", "encoder-1"}  # Their memory is measured with the code already compiled.


def core_peak(bits):
    from benchmarks.peak import peak_flops
    from dunnock.runtime.native import llvm

    with llvm.vector_bits(bits):
        return peak_flops()


def small_table(rows, peers, count, rounds, threads, peak):
    print(f"Multiply-add peak of one core: {peak / 1e9:.0f} GFLOP/s\n")
    several = [f"Ratio on {threads} threads", "Our gain from them"] if threads > 1 else []
    figures = "Ratio", *several, "Of peak", "Cold", "Memory / PyTorch's"
    timing.print_header("Workload", "dunnock", *timing.PEERS.values(), *figures)
    entrants = [(n, side) for n in sorted({1, threads}) for side in timing.installed(peers)]
    ratios = {}
    for workload in rows:
        runs = timing.Runs(timing.compare(workload, entrants, rounds) for _ in range(count))
        ratios[workload.name] = runs.ratios()
        several = [runs.ratios(threads=threads), runs.gains(threads)] if threads > 1 else []
        share = workload.flops() / runs.seconds("dunnock") / peak
        ours, theirs = runs[0][1, "dunnock"], runs[0].get((1, "torch"))
        memory = f"{ours['memory'] / theirs['memory']:.2f}" if theirs else ""
        spreads = map(timing.spread, [runs.ratios(), *several])
        times = runs.times("dunnock", *timing.PEERS)
        timing.print_row(workload.name, *times, *spreads, f"{share:.0%}", runs.cold(), memory)
    for kind, names in MEANS.items():
        if all(map(ratios.get, names)):
            print(f"\nGeometric mean of {kind}: {timing.mean_spread(map(ratios.get, names))}")


def require_agreement(workload, results):
    """Every side starts from the same weights and data, so its first results must be ours.

    Adam magnifies rounding errors, so the loss after an update has a wider tolerance. On mobilenet,
    PyTorch's two memory layouts differ by 0.14% after one update, and by 0.9% after two.
    """
    for side, result in results.items():
        pairs = zip(results["dunnock"]["values"], result["values"], strict=True)
        for number, (ours, theirs) in enumerate(pairs):
            tolerance = (1e-4, 1e-2)[number] if workload.task == "train_module" else 2e-3
            size = np.abs(theirs).max(initial=1e-3)
            if not np.allclose(ours, theirs, rtol=0, atol=tolerance * size):
                raise SystemExit(f"On {workload.name}, {side} has {theirs[:4]}, and we {ours[:4]}.")


def published_row(workload, peers, count, rounds):
    """The results of `count` runs, and the row's notes."""
    sides = timing.installed(peers)
    entrants = [(1, side) for side in sides] + EXTRA_ENTRANTS.get(workload.name, [])
    runs = timing.Runs(timing.compare(workload, entrants, rounds) for _ in range(count - 1))
    with tempfile.TemporaryDirectory() as cache:
        runs.append(timing.compare(workload, entrants, rounds, cache))
        if workload.name in LARGE:
            [warm] = timing.compare(workload, [(1, "dunnock")], 1, cache).values()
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
    return runs, "; ".join(notes)


def published_table(title, rows, alone, count, rounds, files):
    peers, ratios = {} if alone else PUBLISHED_PEERS[rows[0].task], []
    timing.print_header(title.capitalize(), "dunnock", *peers.values(), "Ratio", "Cold", "Notes")
    for each in rows:
        with tempfile.TemporaryDirectory() as folder:
            workload = timing.in_own_process(prepared, each, folder, files)
            runs, notes = published_row(workload, peers, count, rounds)
        ratios.append(runs.ratios(peers))
        cells = *runs.times("dunnock", *peers), timing.spread(ratios[-1]), runs.cold(), notes
        timing.print_row(workload.name, *cells)
    print(f"\nGeometric mean: {timing.mean_spread(ratios)}\n")


def main(
    *names, threads=2, runs=1, rounds=7, seed=0, files=None, alone=False, avx2=False, compile=False
):
    """A name is a workload's or a table's. The default is `small`, and `published` is the others.

    --threads is timed beside one thread in `small`. --runs each have new processes.
    --seed draws the odd sizes. --files is the folder of other people's ONNX files.
    --alone leaves the peers out. --avx2 holds the libraries to 256-bit vectors.
    --compile tries torch.compile on the published models too, which takes minutes.
    """
    titled = tables(seed)
    known = [*titled, "published", *(each.name for rows in titled.values() for each in rows)]
    wanted = set(chosen(names or ["small"], known))
    if "published" in wanted:
        wanted |= set(titled) - {"small"}
    os.environ.update(AVX2 if avx2 else {}, BENCHMARK_COMPILE="1" if compile else "")

    # A child's peak memory starts from its parent's, so this process imports no library.
    for title, rows in titled.items():
        if not (rows := [each for each in rows if wanted & {title, each.name}]):
            continue
        if title == "small":
            peak = timing.in_own_process(core_peak, 256 if avx2 else None)
            small_table(rows, () if alone else timing.PEERS, runs, rounds, threads, peak)
        elif title == "files" and not files:
            print("The files need --files.\n")
        else:
            published_table(title, rows, alone, runs, rounds, files)
