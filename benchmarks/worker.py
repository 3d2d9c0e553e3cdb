"""One library on one workload, in a process of its own. It times a round for each line it reads."""

import importlib
import json
import os
import resource
import sys
import time

ROUND_SECONDS = 0.08


def seconds_per_call(form, calls):
    from benchmarks.workloads import BATCHES

    numbers = [call % BATCHES for call in range(calls)]
    start = time.perf_counter()
    for number in numbers:
        form(number)
    return (time.perf_counter() - start) / calls


def main(side, described, threads):
    if hasattr(os, "sched_setaffinity"):  # Before any library sizes its pool.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
    from benchmarks.workloads import BATCHES, Workload

    module = importlib.import_module(f"benchmarks.sides.{side}_side")
    workload = Workload(**json.loads(described))
    if not hasattr(module, workload.task):
        return
    module.set_threads(int(threads))
    start = time.perf_counter()
    forms = getattr(module, workload.task)(workload)
    for form in forms.values():
        form(0)
    cold = time.perf_counter() - start

    def round_length(form):
        """Whole rotations of the batches, unless they are all alike and a call is slow."""
        ragged = workload.steps and workload.steps[0] < workload.steps[1]
        each = min(seconds_per_call(form, BATCHES if ragged else 2) for _ in range(2))
        calls = max(round(ROUND_SECONDS / each), 1)
        return -(-calls // BATCHES) * BATCHES if ragged or calls > BATCHES else calls

    lengths = {form: round_length(form) for form in forms.values()}
    print(json.dumps({"cold": cold}), flush=True)
    for _ in sys.stdin:
        seconds = min(seconds_per_call(form, calls) for form, calls in lengths.items())
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"seconds": seconds, "memory": memory}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
