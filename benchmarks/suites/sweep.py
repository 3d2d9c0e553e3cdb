"""Training steps of seeded random sizes, on one thread, beside the peers."""

import dataclasses
import statistics

import numpy as np

from benchmarks import timing
from benchmarks.workloads import Workload

NETWORKS = ("mlp", "gru", "mlp", "lstm", "minimal", "mlp", "normlstm")
MOST_FLOPS = 4e9  # A larger recurrent case gets shorter sequences, so that a sweep takes minutes.


def case(seed, number):
    """Widths from 8 to 1024 and a batch from 1 to 512, each uniform in its logarithm."""
    rng, network = np.random.default_rng([seed, number]), NETWORKS[number % len(NETWORKS)]

    def between(low, high):
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    sizes = tuple(between(8, 1024) for _ in range(rng.integers(3, 6) if network == "mlp" else 3))
    workload = Workload(f"{network} {'-'.join(map(str, sizes))}", "train", network, sizes, 1)
    workload = dataclasses.replace(workload, batch=between(1, 512))
    if network == "mlp":
        return workload
    longest = max(min(between(8, 64), int(MOST_FLOPS / workload.flops())), 4)
    return dataclasses.replace(workload, steps=(longest // rng.choice([1, 2]).item(), longest))


def main(*numbers, seed=0, rounds=10):
    """The cases are numbered, by default from 0 to 34."""
    entrants, ratios = [(1, side) for side in timing.installed(["torch", "jax"])], {}
    timing.print_header("Case", "Network", "Batch", "Steps", "dunnock", "PyTorch", "JAX", "Ratio")
    for number in map(int, numbers or range(35)):
        workload = case(seed, number)
        runs = timing.Runs([timing.compare(workload, entrants, rounds)])
        [ratios[number]] = runs.ratios()
        steps = " to ".join(map(str, sorted(set(workload.steps or ()))))
        cells = number, workload.name, workload.batch, steps
        timing.print_row(*cells, *runs.times("dunnock", "torch", "jax"), f"{ratios[number]:.2f}x")
    worst = min(ratios, key=ratios.get)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}x")
    print(f"Worst: {ratios[worst]:.2f}x, on case {worst}")
