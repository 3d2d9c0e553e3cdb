"""A transposed convolution and a sparse embedding: `python -m benchmarks.layers`."""

import itertools
import tracemalloc

import numpy as np
import torch

import dunnock as dn
from benchmarks.timing import medians
from dunnock import nn

rng = np.random.default_rng(0)


def transposed_convolution():
    x, y = (rng.standard_normal((32, n, n, c), np.float32) for n, c in ((16, 64), (32, 32)))
    net = nn.Sequential(nn.Conv2d(64, 1), nn.ConvTranspose2d(32, 4, stride=2, padding=1))
    trainer = dn.Trainer(dn.Model(net, dn.Input(x.shape[1:])), dn.losses.mse, dn.optim.adam())

    # The layer before it makes both sides find the input's gradient too.
    module = torch.nn.Sequential(
        torch.nn.Conv2d(64, 64, 1), torch.nn.ConvTranspose2d(64, 32, 4, 2, 1)
    )
    module = module.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    images, targets = (torch.from_numpy(each).permute(0, 3, 1, 2) for each in (x, y))

    def their_step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(module(images), targets).backward()
        optimizer.step()

    functions = (lambda: trainer.step(x, y)), their_step, (lambda: trainer.model.predict(x))
    times = medians(*functions, torch.no_grad()(lambda: module(images)))
    print("A 4x4 transposed convolution at stride 2, PyTorch's time over ours:")
    print(f"  a step {times[1] / times[0]:.2f}, a prediction {times[3] / times[2]:.2f}")


def sparse_step(count):
    """A step on new ids each time, and the memory that the first takes."""
    net = nn.Sequential(nn.Embedding(count, 32, sparse=True), nn.Dense(64), dn.relu, nn.Dense(1))
    model = dn.Model(net, dn.Input((), dtype="int32"))
    trainer, twin = (dn.Trainer(model, dn.losses.mse, dn.optim.adam()) for _ in range(2))
    batches = itertools.cycle(rng.integers(0, count, (20_000, 256), np.int32))
    y = rng.standard_normal((256, 1), np.float32)
    twin.step(next(batches), y)  # Compiles, which is not a step's memory.
    tracemalloc.start()
    trainer.step(next(batches), y)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return (lambda: trainer.step(next(batches), y)), kept


def sparse_embedding():
    (small, small_bytes), (large, large_bytes) = map(sparse_step, (20_000, 2_000_000))
    few, many = medians(small, large)
    print(f"A sparse step takes {few * 1e6:.0f} us with 20,000 rows. With 2,000,000:")
    print(
        f"  time {many / few:.2f}, memory beyond weights and state {large_bytes / small_bytes:.2f}"
    )


if __name__ == "__main__":
    dn.set_threads(1)
    torch.set_num_threads(1)
    transposed_convolution()
    sparse_embedding()
