"""Timing one workload on several libraries, each in a process of its own."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

PEERS = {"torch": "PyTorch", "jax": "JAX", "onnxruntime": "ONNX Runtime"}
SETTLE_SECONDS = 0.05  # Lets one side's spinning threads go to sleep before the next is timed.


@contextlib.contextmanager
def worker(side, workload, threads, cache=None):
    """A function that times one more round, or `None` if the side has no such task."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    described = json.dumps(dataclasses.asdict(workload))
    command = [sys.executable, "-m", "benchmarks.worker", side, described, str(threads)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as empty_cache,
        subprocess.Popen(
            command, env=environment | {"DUNNOCK_CACHE": cache or empty_cache}, **pipes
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


def take_turns(workload, entrants, rounds, cache=None):
    """The median round of each (threads, side). They alternate, to share the machine's load."""
    with contextlib.ExitStack() as stack:
        workers = {
            (n, side): stack.enter_context(worker(side, workload, n, cache)) for n, side in entrants
        }
        timed = [{each: run() for each, run in workers.items() if run} for _ in range(rounds)]
    return {
        entrant: last | {"seconds": statistics.median(each[entrant]["seconds"] for each in timed)}
        for entrant, last in timed[-1].items()
    }


def measure(workload, thread_counts, sides, rounds):
    """For each number of threads, each side's results."""
    found = take_turns(workload, [(n, side) for n in thread_counts for side in sides], rounds)
    return {
        n: {side: found[n, side] for side in sides if (n, side) in found} for n in thread_counts
    }


def duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"


def sides(alone):
    return ["dunnock", *(side for side in PEERS if not alone and importlib.util.find_spec(side))]


def ratio(results):
    """The fastest peer's time over ours, or `None` if no peer ran."""
    peers = [results[side]["seconds"] for side in results if side != "dunnock"]
    return min(peers) / results["dunnock"]["seconds"] if peers else None


def times(results):
    return [duration(results[s]["seconds"]) if s in results else "" for s in ("dunnock", *PEERS)]


def print_header(*cells):
    print(f"| {' | '.join(cells)} |\n|{'---|' * len(cells)}")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
