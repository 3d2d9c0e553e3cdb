"""One library on one workload, in a process of its own. It times a round for each line it reads."""

import importlib
import json
import os
import sys
import time

from benchmarks.timing import ROUND_SECONDS, finish_compiling, seconds_per_call


def peak_memory():
    import resource  # Windows lacks it, and the tests import this module there.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def sampled(results):
    """Up to 200 values of each result, for the sides to compare."""
    import numpy as np

    from benchmarks.functions import in_order

    flat = (np.ravel(each).astype(float) for each in in_order(results))
    return [x[:: x.size // 200 + 1].tolist() for x in flat]


def main(side, described, threads):
    if hasattr(os, "sched_setaffinity"):  # Before any library sizes its pool.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
    from benchmarks.workloads import BATCHES, Workload, rotation

    module = importlib.import_module(f"benchmarks.sides.{side}_side")
    workload = Workload(**json.loads(described))
    if not hasattr(module, workload.task):
        return
    module.set_threads(int(threads))
    for name in getattr(module, "IMPORTS", {}).get(workload.task, ()):
        importlib.import_module(name)
    start, imported = time.perf_counter(), peak_memory()
    if not (forms := getattr(module, workload.task)(workload)):
        return
    first, *_ = [form(0) for form in forms.values()]
    ready = {"cold": time.perf_counter() - start}
    finish_compiling()
    if workload.task == "train_module":  # The second loss shows that the updates agree too.
        first = [first, next(iter(forms.values()))(0)]
    ready["values"] = sampled(first) if workload.model_file or workload.task == "call" else []

    def calls_in_a_round(form):
        """Whole rotations of the batches, unless they are all alike and a call is slow."""
        ragged = workload.steps and workload.steps[0] < workload.steps[1]
        each = min(seconds_per_call(form, rotation(BATCHES if ragged else 2)) for _ in range(2))
        count = max(round(ROUND_SECONDS / each), 1)
        return rotation(-(-count // BATCHES) * BATCHES if ragged or count > BATCHES else count)

    rounds = {form: calls_in_a_round(form) for form in forms.values()}
    print(json.dumps(ready), flush=True)
    for _ in sys.stdin:
        seconds = min(seconds_per_call(form, calls) for form, calls in rounds.items())
        memory = {"memory": peak_memory(), "growth": peak_memory() - imported}
        print(json.dumps({"seconds": seconds} | memory), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
