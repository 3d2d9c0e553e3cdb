"""Times programs of `vmap`, loops and linear algebra beside `jax.jit`, as Markdown tables."""

from benchmarks import timing
from benchmarks.suites.compare import require_agreement
from benchmarks.workloads import FUNCTIONS, OTHER_FUNCTIONS, chosen

TABLES = {"functions": FUNCTIONS, "other-sizes": OTHER_FUNCTIONS}


def main(*names, threads=1, runs=1, rounds=7):
    """A name is a workload's or a table's. Both libraries get --threads."""
    known = [*TABLES, *(each.name for rows in TABLES.values() for each in rows)]
    wanted, sides = set(chosen(names, known)), timing.installed(["jax"])
    for title, rows in TABLES.items():
        if not (rows := [each for each in rows if wanted & {title, each.name}]):
            continue
        timing.print_header(title.capitalize(), "dunnock", "JAX", "Ratio", "Cold", "JAX's")
        entrants, ratios = [(threads, side) for side in sides], []
        for workload in rows:
            found = timing.Runs(timing.compare(workload, entrants, rounds) for _ in range(runs))
            require_agreement(workload, {side: found[0][threads, side] for side in sides})
            ratios.append(found.ratios(threads=threads))
            times = found.times("dunnock", "jax", threads=threads)
            colds = [found.cold(side, threads) for side in sides]
            timing.print_row(workload.name, *times, timing.spread(ratios[-1]), *colds)
        print(f"\nGeometric mean: {timing.mean_spread(ratios)}\n")
