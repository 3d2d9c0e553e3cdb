"""The wait for a first training step, and a search over widths, each from an empty code cache."""

import functools
import importlib
import os
import statistics
import tempfile

import numpy as np

from benchmarks import timing
from benchmarks.published.prepare import prepared
from benchmarks.workloads import BY_NAME, SMALL, TRAINING, chosen

WORKLOADS = [each.name for each in (*SMALL, *TRAINING) if each.task.startswith(("train", "hvp"))]
WIDTHS = range(16, 256, 8)
INPUTS, ROWS, BATCH, EPOCHS = 30, 3_000, 32, 5


def cold_start(workload, threads):
    with timing.worker("dunnock", workload, threads) as (_, report):
        return report["cold"]


def first_steps(names, threads, runs):
    timing.print_header("Workload", "Cold start")
    seconds = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            workload = BY_NAME[name]
            if workload in TRAINING:
                workload = timing.in_own_process(prepared, workload, folder, None)
            seconds.append(statistics.median(cold_start(workload, threads) for _ in range(runs)))
        timing.print_row(name, f"{seconds[-1]:.2f} s")
    print(f"\nGeometric mean: {statistics.geometric_mean(seconds):.2f} s\n")


def fit_dunnock(width, x, y):
    import dunnock as dn

    model = dn.Model(
        dn.nn.Sequential(dn.nn.Dense(width), dn.relu, dn.nn.Dense(2)), dn.Input(INPUTS)
    )
    trainer = dn.Trainer(model, dn.losses.cross_entropy, dn.optim.adam())
    trainer.fit(x, y, epochs=EPOCHS, batch_size=BATCH, progress=False)


def fit_torch(width, x, y, fused):
    import torch
    from torch import nn

    torch.set_num_threads(1)  # Steps this small are quickest on one.
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    model = nn.Sequential(nn.Linear(INPUTS, width), nn.ReLU(), nn.Linear(width, 2))
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    for _ in range(EPOCHS):
        order = torch.randperm(ROWS)
        for inputs, labels in zip(x[order].split(BATCH), y[order].split(BATCH), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()


SEARCHERS = {
    "dunnock": ("dunnock.nn", fit_dunnock),
    "PyTorch, its default Adam": ("torch", functools.partial(fit_torch, fused=None)),
    "PyTorch, fused Adam": ("torch", functools.partial(fit_torch, fused=True)),
}


def search(searcher):
    """The seconds that each width takes, in a process that has only imported the library."""
    module, fit = SEARCHERS[searcher]
    importlib.import_module(module)
    x = np.random.default_rng(0).standard_normal((ROWS, INPUTS), np.float32)
    y = (x[:, 0] * x[:, 1] > 0).astype(np.int64)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["DUNNOCK_CACHE"] = cache
        return [timing.timed(fit, width, x, y)[0] for width in WIDTHS]


def searches(runs):
    found = [{name: timing.in_own_process(search, name) for name in SEARCHERS} for _ in range(runs)]
    timing.print_header(
        f"{len(WIDTHS)} widths", "In all", "The first", "A later one", "Ours over it"
    )
    for name in SEARCHERS:
        summaries = ((sum(x), x[0], statistics.median(x[1:])) for x in (run[name] for run in found))
        times = (timing.duration(statistics.median(x)) for x in zip(*summaries, strict=True))
        ratios = [sum(run["dunnock"]) / sum(run[name]) for run in found]
        timing.print_row(name, *times, timing.spread(ratios))


def main(*names, threads=2, runs=3):
    """A name is a training workload's, or `search`. The default is all of them."""
    names = chosen(names, [*WORKLOADS, "search"])
    if workloads := [name for name in names if name != "search"]:
        first_steps(workloads, threads, runs)
    if "search" in names:
        searches(runs)
