"""Training on a GPU: `fit` on NumPy arrays, beside PyTorch and JAX in their best forms.

The peers have their data on the GPU already, keep their default precision, and wait for it once in
16 steps. `step`, which waits every time, is shown beside `fit`. Each form has its own process.
"""

import argparse
import importlib
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.published.cases import groups
from benchmarks.published.prepare import prepared
from benchmarks.timing import duration, print_header, print_row
from benchmarks.workloads import BATCHES, WORKLOADS

TRAINING = [w for w in (*WORKLOADS, *groups(0)["training"]) if w.task.startswith("train")]
STEPS_BETWEEN_WAITS, STEPS_IN_AN_EPOCH = 16, 128
ROUNDS = 7


def trainer_and_batches(workload, backend):
    import dunnock as dn
    from benchmarks.sides import dunnock_side as side

    if workload.model_file:
        data = np.load(workload.data_file)
        model = dn.load(workload.model_file, backend=backend)
        return side.trainer_of(workload, model), list(zip(data["x"], data["y"], strict=True))
    model = side.model_of(workload, backend)
    return dn.Trainer(model, side.loss_of(workload), dn.optim.adam(1e-3)), side.data_of(workload)


# Each form gives the ways that it has to train. One makes some steps, waits, and gives their number
# and the last loss.
def with_fit(workload, device, steps=STEPS_IN_AN_EPOCH):
    import dunnock as dn

    trainer, batches = trainer_and_batches(workload, device)
    chosen = list(itertools.islice(itertools.cycle(batches), steps))
    x, y = (
        dn.Ragged([one for batch in each for one in batch])
        if workload.steps
        else np.concatenate(each)
        for each in zip(*chosen, strict=True)
    )
    options = {"batch_size": workload.batch, "progress": False}
    return [lambda: (steps, trainer.fit(x, y, **options)["loss"][-1])]


def with_step(workload, device, steps=STEPS_BETWEEN_WAITS):
    trainer, batches = trainer_and_batches(workload, device)
    return [in_rounds(lambda number: trainer.step(*batches[number]), steps)]


def with_eager(workload, device, steps=STEPS_BETWEEN_WAITS):
    side = torch_side()
    problems = side.problems(workload, device).values()
    return [in_rounds(side.updater(*problem), steps) for problem in problems]


def with_graph(workload, device, steps=STEPS_BETWEEN_WAITS, compiled=False):
    """The whole step in a CUDA graph, of which there is one for each batch."""
    import torch

    def captured(module, loss):
        update = torch_side().updater(module, torch.compile(loss) if compiled else loss, True)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for number in [*range(BATCHES)] * 2:
                update(number)
        torch.cuda.current_stream().wait_stream(stream)
        graphs, losses = [torch.cuda.CUDAGraph() for _ in range(BATCHES)], []
        for number, graph in enumerate(graphs):
            with torch.cuda.graph(graph):
                losses.append(update(number))
        return in_rounds(lambda number: graphs[number].replay() or losses[number], steps)

    problems = torch_side().problems(workload, device)
    # Packing reads the lengths on the host, which a graph can't.
    return [captured(*problem) for name, problem in problems.items() if name != "packed"]


def with_compiled(workload, device):
    return with_graph(workload, device, compiled=True)


def with_jax(workload, device, steps=STEPS_BETWEEN_WAITS):
    if workload.model_file:
        return []
    import jax

    side = importlib.import_module("benchmarks.sides.jax_side")
    with jax.default_device(jax.devices(device)[0]):
        return [in_rounds(side.stepper(*side.problem(workload), waits=False), steps)]


def torch_side():
    import torch

    torch.backends.cudnn.benchmark = True
    return importlib.import_module("benchmarks.sides.torch_side")


def in_rounds(update, steps):
    return lambda: (steps, float([update(number % BATCHES) for number in range(steps)][-1]))


OURS = {"fit": with_fit, "step": with_step}
PEERS = {"Eager": with_eager, "Graph": with_graph, "Compiled graph": with_compiled, "JAX": with_jax}


def seconds_for_a_step(form, workload):
    """The median round of the form's quickest way, or `None` if it has none."""

    def timed(way):
        start = time.perf_counter()
        steps, _ = way()
        return (time.perf_counter() - start) / steps

    rounds = ([timed(way) for _ in range(ROUNDS + 2)][2:] for way in form(workload, "cuda"))
    return min(map(statistics.median, rounds), default=None)


def measure(name, form, workload):
    """PyTorch can't capture every step, so a peer's failure is reported and leaves a gap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        job = process.submit(seconds_for_a_step, form, workload)
        if name in PEERS and (error := job.exception()):
            print(f"{name} failed on {workload.name}: {error!r:.200}", file=sys.stderr)
            return None
        return job.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the workloads to time; by default, all")
    names = parser.parse_args().names
    if unknown := set(names) - {workload.name for workload in TRAINING}:
        parser.error(f"there is no training workload {min(unknown)}")
    print_header("Workload", *OURS, *PEERS, "Fastest peer / fit", "Eager / fit")
    ratios = {"Recurrent": [], "The others": []}
    for workload in (each for each in TRAINING if each.name in names or not names):
        with tempfile.TemporaryDirectory() as folder:
            if workload.task == "train_module":
                workload = prepared(workload, folder, None)
            times = {name: measure(name, form, workload) for name, form in (OURS | PEERS).items()}
        if not times["Eager"]:
            sys.exit("PyTorch must be able to use the GPU.")
        fastest = min(filter(None, map(times.get, PEERS)))
        pair = fastest / times["fit"], times["Eager"] / times["fit"]
        ratios["Recurrent" if workload.steps else "The others"].append(pair)
        cells = (duration(each) if each else "" for each in times.values())
        print_row(workload.name, *cells, *(f"{ratio:.2f}x" for ratio in pair))
    for title, pairs in ratios.items():
        means = [f"{statistics.geometric_mean(each):.2f}x" for each in zip(*pairs, strict=True)]
        if means:
            print_row(f"{title}: geometric mean", *[""] * len(OURS | PEERS), *means)


if __name__ == "__main__":
    main()
