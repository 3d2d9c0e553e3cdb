"""What more ranks gain and what they cost: `mpiexec -n 2 python -m benchmarks ranks`."""

import dataclasses
import functools

import numpy as np
from mpi4py import MPI

import dunnock as dn
from benchmarks import timing
from benchmarks.sides.dunnock_side import data_of, loss_of, model_of
from benchmarks.workloads import BY_NAME, rotation
from dunnock.runtime.distributed.mpi import group_for

WORLD = MPI.COMM_WORLD
GROUP = group_for(WORLD)
CASES = [("cnn-mnist", 128), ("lstm-text", 32), ("mlp-mnist", 64), ("mlp-mnist", 512)]
CASES += [("mlp-small", 32), ("mlp-small", 1024)]


def seconds(function, calls):
    """For each call, as the slowest rank sees it. A rank that waits here sleeps."""
    GROUP.all_gather(0)
    return max(GROUP.all_gather_objects(timing.seconds_per_call(function, rotation(calls))))


def medians(functions, rounds=9):
    """As `timing.medians`, but every rank must make the same number of calls."""

    def timer(function):
        calls = max(round(0.2 / min(seconds(function, 1) for _ in range(3))), 2)
        return functools.partial(seconds, function, calls)

    return timing.take_turns([timer(function) for function in functions], rounds)


def speed_up(name, batch):
    workload = dataclasses.replace(BY_NAME[name], batch=batch)
    whole, share = data_of(workload), GROUP.share(batch)
    own = [(x[share], y[share]) for x, y in whole]
    alone, shared = (
        dn.Trainer(model_of(workload), loss_of(workload), dn.optim.adam(), comm=comm)
        for comm in (None, WORLD)
    )
    one, all_ = medians(
        [lambda n: WORLD.rank or alone.step(*whole[n]), lambda n: shared.step(*own[n])]
    )
    sizes = name, f"{alone.model.get_flat().size:,}", batch
    return *sizes, timing.duration(one), timing.duration(all_), f"{one / all_:.2f}x"


def all_reduce(values):
    add_up = functools.partial(GROUP.all_reduce, [np.zeros(values, "float32")], "add")
    return f"{values:,}", timing.duration(*medians([lambda _: add_up()], rounds=5))


def main():
    dn.set_threads(1)
    steps = [speed_up(*each) for each in CASES]
    sums = [all_reduce(10**power) for power in (0, 4, 5, 6, 7)]
    if WORLD.rank == 0:
        timing.print_header("Workload", "Weights", "Batch", "1 rank", f"{WORLD.size} ranks", "Gain")
        for row in steps:
            timing.print_row(*row)
        print()
        timing.print_header("Values", "All-reduce")
        for row in sums:
            timing.print_row(*row)
