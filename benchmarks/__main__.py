"""Times the workloads beside PyTorch, JAX and ONNX Runtime, and prints a Markdown table."""

import argparse
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.peak import peak_flops
from benchmarks.workloads import BY_NAME

PEERS = {"torch": "PyTorch", "jax": "JAX", "onnxruntime": "ONNX Runtime"}
SHARE_THAT_MEETS_ANY_FLOOR = 0.7
SETTLE_SECONDS = 0.05  # Lets one side's spinning threads go to sleep before the next is timed.


@contextlib.contextmanager
def worker(side, workload, threads):
    """A function that times one more round, or `None` if the side has no such task."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    command = [sys.executable, "-m", "benchmarks.worker", side, workload.name, str(threads)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as empty_cache,
        subprocess.Popen(
            command, env=environment | {"DUNNOCK_CACHE": empty_cache}, **pipes
        ) as child,
    ):
        ready = child.stdout.readline()
        if not ready and child.wait():
            raise SystemExit(f"{side} failed on {workload.name}.")

        def one_round():
            time.sleep(SETTLE_SECONDS)
            print(file=child.stdin, flush=True)
            return json.loads(ready) | json.loads(child.stdout.readline())

        yield one_round if ready else None


def measure(workload, threads, sides, rounds):
    """Each side's best round. The sides take turns, so that they share the machine's moods."""
    with contextlib.ExitStack() as stack:
        workers = {side: stack.enter_context(worker(side, workload, threads)) for side in sides}
        timed = [{side: run() for side, run in workers.items() if run} for _ in range(rounds)]
    best = {side: min(each[side]["seconds"] for each in timed) for side in timed[0]}
    return {side: timed[-1][side] | {"seconds": seconds} for side, seconds in best.items()}


def duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"


def row(workload, threads, results, peak):
    ours = results["dunnock"]
    peers = [results[side]["seconds"] for side in PEERS if side in results]
    ratio = min(peers) / ours["seconds"] if peers else None
    share = workload.flops() / ours["seconds"] / (peak * threads)
    floor = ""
    if ratio and threads == 1:
        met = "met" if ratio >= workload.floor else "MISSED"
        met = "met by peak" if met != "met" and share >= SHARE_THAT_MEETS_ANY_FLOOR else met
        floor = f"{workload.floor}x {met}"
    times = [duration(results[s]["seconds"]) if s in results else "" for s in ("dunnock", *PEERS)]
    memory = f"{ours['memory'] / results['torch']['memory']:.2f}" if "torch" in results else ""
    figures = [f"{ratio:.2f}x" if ratio else "", floor, f"{share:.0%}", f"{ours['cold']:.2f} s"]
    return [workload.name, str(threads), *times, *figures, memory]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(BY_NAME)} (default: all)")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(BY_NAME):
        parser.error(f"there is no workload {unknown.pop()!r}")
    peers = [] if arguments.alone else [side for side in PEERS if importlib.util.find_spec(side)]

    peak = peak_flops()
    print(f"Multiply-add peak of one core: {peak / 1e9:.0f} GFLOP/s\n")
    header = ["Workload", "Threads", "dunnock", *PEERS.values(), "Ratio", "Floor", "Of peak"]
    header += ["Cold", "Memory / PyTorch's"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for threads in arguments.threads:
        for name in arguments.workloads or BY_NAME:
            results = measure(BY_NAME[name], threads, ["dunnock", *peers], arguments.rounds)
            print(f"| {' | '.join(row(BY_NAME[name], threads, results, peak))} |", flush=True)


if __name__ == "__main__":
    main()
