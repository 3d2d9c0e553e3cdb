"""The one way to time: entrants take turns in short rounds, and each one's median round counts.

`medians` times functions in this process, and `compare` times libraries, each in its own.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor

PEERS = {"torch": "PyTorch", "jax": "JAX", "onnxruntime": "ONNX Runtime"}
ROUND_SECONDS = 0.08
SETTLE_SECONDS = 0.05  # Lets one side's spinning threads go to sleep before the next is timed.


def timed(function, *arguments):
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def seconds_per_call(function, calls, pause=0):
    """`calls` holds each call's arguments."""
    time.sleep(pause)
    return timed(deque, itertools.starmap(function, calls), 0)[0] / len(calls)


def take_turns(timers, rounds):
    """The median of each timer's readings. They alternate, to share the machine's load."""
    readings = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*readings, strict=True)]


def finish_compiling():
    """dunnock optimises new code in the background. The peers' processes don't import it."""
    if "dunnock" in sys.modules:
        sys.modules["dunnock"].finish_compiling()


def medians(*calls, rounds=11):
    """The seconds for one call of each function, after a warm-up."""

    def timer(call):
        call()
        finish_compiling()
        count = max(round(ROUND_SECONDS / min(timed(call)[0] for _ in range(3))), 1)
        return functools.partial(seconds_per_call, call, [()] * count, SETTLE_SECONDS)

    return take_turns([timer(call) for call in calls], rounds)


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@contextlib.contextmanager
def worker(side, workload, threads, cache=None):
    """A timer, and a dict of the latest report. The dict is empty if the side has no such task."""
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
        report = json.loads(ready or "{}")

        def one_round():
            time.sleep(SETTLE_SECONDS)
            print(file=child.stdin, flush=True)
            report.update(json.loads(child.stdout.readline()))
            return report["seconds"]

        yield one_round, report


def compare(workload, entrants, rounds, cache=None):
    """The report of each (threads, side), with the seconds of its median round."""
    timers, reports = [], {}
    with contextlib.ExitStack() as stack:
        for threads, side in entrants:
            timer, report = stack.enter_context(worker(side, workload, threads, cache))
            if report:
                timers.append(timer)
                reports[threads, side] = report
        for report, seconds in zip(reports.values(), take_turns(timers, rounds), strict=True):
            report["seconds"] = seconds
    return reports


class Runs(list):
    """The results of `compare`, from several runs with new processes."""

    def seconds(self, side, threads=1):
        return statistics.median(run[threads, side]["seconds"] for run in self)

    def times(self, *sides, threads=1):
        ran = self[0]
        return [duration(self.seconds(s, threads)) if (threads, s) in ran else "" for s in sides]

    def cold(self, side="dunnock", threads=1):
        return f"{statistics.median(run[threads, side]['cold'] for run in self):.2f} s"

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


def spread(ratios):
    """The median, and the range if there are several."""
    if not ratios:
        return ""
    extremes = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}x{extremes}"


def mean_spread(rows):
    """The spread, over the runs, of the geometric mean of the rows' ratios."""
    return spread([statistics.geometric_mean(run) for run in zip(*rows, strict=True)])


def duration(seconds):
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def installed(peers):
    return ["dunnock", *(side for side in peers if importlib.util.find_spec(side))]


def print_header(*cells):
    print(f"| {' | '.join(cells)} |\n|{'---|' * len(cells)}")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
