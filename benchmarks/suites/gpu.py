"""Training on a GPU: `fit` on NumPy arrays, beside PyTorch and JAX in their best forms.

The peers have their data on the GPU already, keep their default precision, and wait for it once in
16 steps. `step`, which waits every time, is shown beside `fit`. Each form has its own process.
"""

import functools
import importlib
import itertools
import statistics
import sys
import tempfile

import numpy as np

from benchmarks.published.prepare import prepared
from benchmarks.timing import duration, in_own_process, print_header, print_row, take_turns, timed
from benchmarks.workloads import BATCHES, BY_NAME, chosen

TRAINING = [each for each in BY_NAME.values() if each.task.startswith("train")]
STEPS_BETWEEN_WAITS, STEPS_IN_AN_EPOCH = 16, 128
ROUNDS = 7


def trainer_and_batches(workload, backend):
    from benchmarks.sides.dunnock_side import data_of, model_of, trainer_of

    return trainer_of(workload, model_of(workload, backend)), data_of(workload)


# Each `with_` function returns a list of ways to train. A way is a function that makes some steps,
# waits for the GPU, and returns the number of steps and the last loss.
def with_fit(workload, device, steps=STEPS_IN_AN_EPOCH):
    import dunnock as dn

    trainer, batches = trainer_and_batches(workload, device)
    epoch = list(itertools.islice(itertools.cycle(batches), steps))
    x, y = (
        dn.Ragged([one for batch in each for one in batch])
        if workload.steps
        else np.concatenate(each)
        for each in zip(*epoch, strict=True)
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


def with_jax(workload, device, steps=STEPS_BETWEEN_WAITS):
    if workload.model_file:
        return []
    import jax

    from benchmarks.sides import jax_side

    with jax.default_device(jax.devices(device)[0]):
        return [in_rounds(jax_side.stepper(*jax_side.problem(workload), waits=False), steps)]


def torch_side():
    import torch

    torch.backends.cudnn.benchmark = True
    return importlib.import_module("benchmarks.sides.torch_side")


def in_rounds(update, steps):
    return lambda: (steps, float([update(number % BATCHES) for number in range(steps)][-1]))


OURS = {"fit": with_fit, "step": with_step}
with_compiled = functools.partial(with_graph, compiled=True)
PEERS = {"Eager": with_eager, "Graph": with_graph, "Compiled graph": with_compiled, "JAX": with_jax}


def seconds_for_a_step(form, workload):
    """The median round of the form's quickest way, or `None` if it has none."""

    def median_round(way):
        (steps, _), _ = way(), way()  # Two rounds warm it up.
        [seconds] = take_turns([lambda: timed(way)[0]], ROUNDS)
        return seconds / steps

    return min(map(median_round, form(workload, "cuda")), default=None)


def measure(name, form, workload):
    """PyTorch can't capture every step, so a peer's failure is reported and leaves a gap."""
    try:
        return in_own_process(seconds_for_a_step, form, workload)
    except Exception as error:
        if name in OURS:
            raise
        print(f"{name} failed on {workload.name}: {error!r:.200}", file=sys.stderr)
        return None


def main(*workloads):
    names = chosen(workloads, [workload.name for workload in TRAINING])
    print_header("Workload", *OURS, *PEERS, "Fastest peer / fit", "Eager / fit")
    ratios = {"Recurrent": [], "The others": []}
    for workload in map(BY_NAME.get, names):
        with tempfile.TemporaryDirectory() as folder:
            if workload.task == "train_module":
                workload = prepared(workload, folder)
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
