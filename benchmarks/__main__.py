"""Times the workloads beside PyTorch, JAX and ONNX Runtime, and prints a Markdown table."""

import argparse
import os
import statistics

from benchmarks import timing
from benchmarks.peak import peak_flops
from benchmarks.workloads import BY_NAME, MEANS
from dunnock.runtime.native import llvm

# ONNX Runtime has no such switch, so it keeps whatever the processor offers.
AVX2 = {
    "BENCHMARK_VECTOR_BITS": "256",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def row(workload, runs, threads, peak):
    share = workload.flops() / runs.seconds("dunnock") / peak
    several = [runs.ratios(threads=threads), runs.gains(threads)] if threads > 1 else []
    cold = statistics.median(run[1, "dunnock"]["cold"] for run in runs)
    ours, theirs = runs[0][1, "dunnock"], runs[0].get((1, "torch"))
    memory = f"{ours['memory'] / theirs['memory']:.2f}" if theirs else ""
    ratios = map(timing.spread, [runs.ratios(), *several])
    times = runs.times("dunnock", *timing.PEERS)
    return [workload.name, *times, *ratios, f"{share:.0%}", f"{cold:.1f} s", memory]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(BY_NAME)} (default: all)")
    parser.add_argument("--threads", type=int, default=2, help="to time beside one thread")
    parser.add_argument("--runs", type=int, default=1, help="each has new processes")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--avx2", action="store_true", help="hold the libraries to 256-bit vectors")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(BY_NAME):
        parser.error(f"there is no workload {unknown.pop()!r}")
    os.environ.update(AVX2 if arguments.avx2 else {})

    with llvm.vector_bits(256 if arguments.avx2 else None):
        peak = peak_flops()
    print(f"Multiply-add peak of one core: {peak / 1e9:.0f} GFLOP/s\n")
    threads, sides = arguments.threads, timing.installed(() if arguments.alone else timing.PEERS)
    several = [f"Ratio on {threads} threads", "Our gain from them"] if threads > 1 else []
    figures = "Ratio", *several, "Of peak", "Cold", "Memory / PyTorch's"
    timing.print_header("Workload", "dunnock", *timing.PEERS.values(), *figures)
    entrants, ratios = [(n, side) for n in sorted({1, threads}) for side in sides], {}
    for workload in map(BY_NAME.get, arguments.workloads or BY_NAME):
        runs = timing.Runs(
            timing.take_turns(workload, entrants, arguments.rounds) for _ in range(arguments.runs)
        )
        timing.print_row(*row(workload, runs, threads, peak))
        ratios[workload.name] = runs.ratios()
    for kind, names in MEANS.items():
        if all(map(ratios.get, names)):
            print(
                f"\nGeometric mean of {kind}: {timing.spread(timing.means(map(ratios.get, names)))}"
            )


if __name__ == "__main__":
    main()
