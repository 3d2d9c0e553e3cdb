"""Times the workloads beside PyTorch, JAX and ONNX Runtime, and prints a Markdown table."""

import argparse
import os
import statistics

from benchmarks import timing
from benchmarks.peak import peak_flops
from benchmarks.workloads import BY_NAME, CORE
from dunnock.runtime.native import llvm

SHARE_THAT_MEETS_ANY_FLOOR = 0.7
# ONNX Runtime has no such switch, so it keeps whatever the processor offers.
AVX2 = {
    "BENCHMARK_VECTOR_BITS": "256",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def row(workload, threads, results, peak):
    ours, ratio = results["dunnock"], timing.ratio(results)
    share = workload.flops() / ours["seconds"] / (peak * threads)
    floor = ""
    if ratio and threads == 1:
        met = "met" if ratio >= workload.floor else "MISSED"
        met = "met by peak" if met != "met" and share >= SHARE_THAT_MEETS_ANY_FLOOR else met
        floor = f"{workload.floor}x {met}"
    memory = f"{ours['memory'] / results['torch']['memory']:.2f}" if "torch" in results else ""
    figures = [f"{ratio:.2f}x" if ratio else "", floor, f"{share:.0%}", f"{ours['cold']:.2f} s"]
    return [workload.name, str(threads), *timing.times(results), *figures, memory]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(BY_NAME)} (default: all)")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--avx2", action="store_true", help="hold the libraries to 256-bit vectors")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(BY_NAME):
        parser.error(f"there is no workload {unknown.pop()!r}")
    os.environ.update(AVX2 if arguments.avx2 else {})

    with llvm.vector_bits(256 if arguments.avx2 else None):
        peak = peak_flops()
    print(f"Multiply-add peak of one core: {peak / 1e9:.0f} GFLOP/s\n")
    figures = "Ratio", "Floor", "Of peak", "Cold", "Memory / PyTorch's"
    timing.print_header("Workload", "Threads", "dunnock", *timing.PEERS.values(), *figures)
    ratios, sides = {}, timing.sides(arguments.alone)
    for name in arguments.workloads or BY_NAME:
        found = timing.measure(BY_NAME[name], arguments.threads, sides, arguments.rounds)
        for threads, results in found.items():
            timing.print_row(*row(BY_NAME[name], threads, results, peak))
        if name in CORE and 1 in found and timing.ratio(found[1]):
            ratios[name] = timing.ratio(found[1])
    if ratios.keys() == CORE:
        mean = statistics.geometric_mean(ratios.values())
        print(f"\nGeometric mean of the ten core workloads, on one thread: {mean:.2f}x")


if __name__ == "__main__":
    main()
