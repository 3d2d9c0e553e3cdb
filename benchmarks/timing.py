"""Timing libraries in turns, each in a process of its own, or functions in this one."""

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

from benchmarks.worker import ROUND_SECONDS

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


class Runs(list):
    """The results of `take_turns`, from several runs with new processes."""

    def seconds(self, side, threads=1):
        return statistics.median(run[threads, side]["seconds"] for run in self)

    def times(self, *sides):
        return [duration(self.seconds(s)) if (1, s) in self[0] else "" for s in sides]

    def ratios(self, peers=PEERS, threads=1):
        """In each run, the fastest peer's time over ours."""
        ran = [side for side in peers if (threads, side) in self[0]]
        return [
            min(run[threads, side]["seconds"] for side in ran) / run[threads, "dunnock"]["seconds"]
            for run in self
            if ran
        ]

    def gains(self, threads):
        """In each run, our time on one thread over our time on several."""
        return [run[1, "dunnock"]["seconds"] / run[threads, "dunnock"]["seconds"] for run in self]


def medians(*calls, rounds=11):
    """Each function's time for a call in its median round. They take turns, after a warm-up."""

    def seconds(call, count):
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    def one_round(call, count):
        time.sleep(SETTLE_SECONDS)
        return seconds(call, count)

    warmed = (min(seconds(call, 1) for _ in range(3)) for call in calls)
    counts = [max(round(ROUND_SECONDS / each), 1) for each in warmed]
    timed = [list(map(one_round, calls, counts)) for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*timed, strict=True)]


def spread(ratios):
    """The median, and the range if there are several."""
    if not ratios:
        return ""
    extremes = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}x{extremes}"


def means(rows):
    """For each run, the geometric mean of the rows' ratios."""
    return [statistics.geometric_mean(run) for run in zip(*rows, strict=True)]


def duration(seconds):
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def installed(peers):
    return ["dunnock", *(side for side in peers if importlib.util.find_spec(side))]


def print_header(*cells):
    print(f"| {' | '.join(cells)} |\n|{'---|' * len(cells)}")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
