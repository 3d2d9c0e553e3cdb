"""A training step on the CUDA back end, beside PyTorch on the same GPU and dunnock on the CPU.

Each side takes its batch from the host's memory, and gives its loss back to Python.
"""

import itertools
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dunnock as dn
from benchmarks.sides import dunnock_side
from benchmarks.timing import duration, print_header, print_row
from benchmarks.workloads import BATCHES, BY_NAME

NAMES = "mlp-mnist", "cnn-mnist", "lstm-text"
SECONDS = 2


def with_dunnock(workload, backend):
    with tempfile.TemporaryDirectory() as folder:
        dunnock_side.model_of(workload).save(path := Path(folder) / "model.safetensors")
        model = dn.load(path, backend=backend)
    trainer = dn.Trainer(model, dunnock_side.loss_of(workload), dn.optim.adam(1e-3))
    data = dunnock_side.data_of(workload)
    return lambda number: trainer.step(*data[number])


def with_torch(workload, device):
    import numpy as np
    import torch

    from benchmarks.sides import torch_side

    torch.backends.cudnn.benchmark = True
    data = [[torch.from_numpy(np.array(each)) for each in batch] for batch in workload.batches()]
    if workload.steps:
        inputs, hidden, outputs = workload.sizes
        lstm = torch.nn.LSTM(inputs, hidden, batch_first=True)
        net = torch.nn.ModuleList([lstm, head := torch.nn.Linear(hidden, outputs)])
    else:
        net = torch_side.feedforward(workload)

    def loss(number):
        x, y = (each.to(device) for each in data[number])
        if workload.steps:
            return torch.nn.functional.cross_entropy(head(lstm(x)[0]).flatten(0, 1), y.flatten())
        return torch.nn.functional.cross_entropy(
            net(x.permute(0, 3, 1, 2) if x.ndim == 4 else x), y
        )

    return torch_side.stepper(net.to(device), loss)


def median_seconds(side, where, workload):
    step, timed = side(workload, where), []
    for number in range(3):
        step(number)
    for number in itertools.cycle(range(BATCHES)):
        start = time.perf_counter()
        step(number)
        timed.append(time.perf_counter() - start)
        if len(timed) % BATCHES == 0 and sum(timed) > SECONDS:
            break
    return statistics.median(timed)


def main():
    columns = []
    for side in ((with_dunnock, "cuda"), (with_torch, "cuda"), (with_dunnock, "native")):
        # A process for each, since CuPy and PyTorch may bring different versions of CUDA.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            jobs = [process.submit(median_seconds, *side, BY_NAME[name]) for name in NAMES]
            columns.append([job.result() for job in jobs])
    print_header("Workload", "dunnock, CUDA", "PyTorch, CUDA", "dunnock, CPU", "PyTorch / CUDA")
    for name, *seconds in zip(NAMES, *columns, strict=True):
        print_row(name, *map(duration, seconds), f"{seconds[1] / seconds[0]:.2f}x")


if __name__ == "__main__":
    main()
