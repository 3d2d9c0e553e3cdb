"""What calling and compiling cost, as ratios: `python -m benchmarks.calls`."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import dunnock as dn
from dunnock import nn

rng = np.random.default_rng(0)
RUNS = 3


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def in_a_new_process(call, cache=None):
    """The numbers that a function of this file gives, with an empty code cache by default."""
    script = f"from benchmarks.calls import *; dn.set_threads(1); print(*np.ravel({call}))"
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"DUNNOCK_CACHE": cache or empty}
        printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
    return np.array(printed.split(), float)


def medians(*calls, cache=None):
    return np.median([[in_a_new_process(c, cache) for c in calls] for _ in range(RUNS)], axis=0)


def policy():
    return nn.Sequential(nn.Dense(128), dn.tanh, nn.Dense(128), dn.tanh, nn.Dense(12))


def ways_of_calling():
    x = rng.standard_normal((1, 48), np.float32)
    plain, net = dn.Model(policy(), dn.Input(48)), policy()
    two = dn.Model(
        lambda x: dict(zip("ab", dn.split(net(x), 2, axis=-1), strict=True)), dn.Input(48)
    )
    named = dn.Model(lambda a, b: {"y": net(a + b)}, {"a": dn.Input(48), "b": dn.Input(48)})
    steps = dn.Model(policy(), dn.Input(48, sequence=True))
    calls = {
        "plain": (plain.predict, x),
        "float64 data": (plain.predict, x.astype(float)),
        "two outputs": (two.predict, x),
        "dicts": (named.predict, {"a": x, "b": x.copy()}),
        "a ragged batch": (steps.predict, dn.Ragged([x])),
        "dn.jit": (dn.jit(lambda x: plain(x)), x),
    }
    bound = [functools.partial(*call) for call in calls.values()]
    pair = np.concatenate([x, x])
    bound.append(lambda: (plain.predict(x), plain.predict(pair)))
    times = np.median([[timeit.timeit(f, number=2000) for f in bound] for _ in range(31)], axis=0)
    times[-1] /= 2
    print(f"A plain predict of one sample on 48-128-128-12 takes {times[0] * 500:.2f} us")
    for name, each in zip([*calls, "batches of 1 and 2 in turn"][1:], times[1:], strict=True):
        print(f"  {name}: {each / times[0]:.2f}")


def sweep_settings():
    x, y = rng.standard_normal((3000, 30), np.float32), rng.integers(0, 2, 3000)
    for run in range(40):
        betas = rng.uniform(0.8, 0.95), rng.uniform(0.99, 0.999)
        yield x, y, 16 << run % 4, 10 ** rng.uniform(-4, -2), rng.uniform(0.05, 0.5), betas


def new_trainer(width, rate, dropout, betas):
    net = nn.Sequential(nn.Dense(width), dn.relu, nn.Dropout(dropout), nn.Dense(2))
    optimizer = dn.optim.adam(rate, betas=betas)
    return dn.Trainer(dn.Model(net, dn.Input(30)), dn.losses.cross_entropy, optimizer)


def our_sweep():
    start = time.perf_counter()
    for x, y, *settings in sweep_settings():
        trainer = new_trainer(*settings)
        trainer.fit(x, y, epochs=5, progress=False)
        trainer.model.predict(x)
    return time.perf_counter() - start


def torch_sweep():
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.optim.Adam([torch.ones(1)], fused=True)  # The first optimizer imports a great deal.
    start = time.perf_counter()
    for x, y, width, rate, dropout, betas in sweep_settings():
        x, y = torch.from_numpy(x), torch.from_numpy(y)
        net = nn.Sequential(
            nn.Linear(30, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 2)
        )
        optimizer = torch.optim.Adam(net.parameters(), rate, betas, fused=True)
        for batch in (each for _ in range(5) for each in torch.randperm(len(x)).split(32)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            net.eval()(x)
    return time.perf_counter() - start


def first_and_second_model():
    def ready(x, y, _, *settings):
        new_trainer(64, *settings).step(x[:32], y[:32])

    settings = sweep_settings()
    return [seconds(ready, *next(settings)) for _ in range(2)]


def resnet_18():
    def unit(filters, kernel, stride):
        convolution = nn.Conv2d(filters, kernel, stride=stride, padding=kernel // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm())

    def net(x):
        x = nn.MaxPool2d(3, stride=2, padding=1)(dn.relu(unit(64, 7, 2)(x)))
        for filters in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = filters // x.shape[-1]
            y = unit(filters, 3, 1)(dn.relu(unit(filters, 3, stride)(x)))
            x = dn.relu(y + (x if stride == 1 else unit(filters, 1, stride)(x)))
        return nn.Dense(1000)(x.mean((1, 2)))

    return dn.Model(net, dn.Input((224, 224, 3)))


def our_load(path):
    return seconds(lambda: dn.load(path).predict(np.ones((1, 224, 224, 3), np.float32)))


def onnxruntime_load(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1

    def load_and_run():
        session = onnxruntime.InferenceSession(path, options)
        [x] = session.get_inputs()
        session.run(None, {x.name: np.ones((1, *x.shape[1:]), np.float32)})

    return seconds(load_and_run)


def loading():
    with tempfile.TemporaryDirectory() as folder:
        paths, model = (
            [f"{folder}/model.{suffix}" for suffix in ("safetensors", "onnx")],
            resnet_18(),
        )
        for path in paths:
            model.save(path)
        calls = f"our_load({paths[0]!r})", f"onnxruntime_load({paths[1]!r})"
        in_a_new_process(calls[0], folder)
        [ours], [theirs] = medians(*calls, cache=folder)
    print(f"ResNet-18 loads and predicts in {ours:.2f} s, and in ONNX Runtime {theirs:.2f} s")
    print(f"  ratio: {ours / theirs:.2f}")


def shared_model():
    model, x = dn.Model(policy(), dn.Input(48)), rng.standard_normal((256, 48), np.float32)

    def work(_):
        for _ in range(2000):
            model.predict(x)

    with ThreadPoolExecutor(2) as threads:
        times = [[seconds(list, threads.map(work, range(n))) for n in (1, 2)] for _ in range(9)]
    gain = statistics.median(2 * one / two for one, two in times)
    print(f"Two threads on one model predict {gain:.2f} times as many batches of 256 as one")


def columns(count):
    def joined(x):
        return dn.tanh(dn.stack([x[:, n] * (n + 1) for n in range(count)], 1)).sum()

    dn.grad(joined)(np.ones((8, count), np.float32))


def unrolled(count):
    def last_state(weight, x):
        steps = (x[:, n] for n in range(count))
        return functools.reduce(lambda h, x: dn.tanh(h @ weight + x), steps).sum()

    dn.grad(last_state, (0, 1))(np.ones((16, 16), np.float32), np.ones((8, count, 16), np.float32))


def chain(count):
    last = lambda x: functools.reduce(lambda x, _: x + 0.1 * dn.sin(x), range(count), x)  # noqa: E731
    dn.grad(lambda x: last(x).sum())(np.ones((8, 5), np.float32))


def depth(count):
    net = nn.Sequential(*(each for _ in range(count) for each in (nn.Dense(16), dn.tanh)))
    trainer = dn.Trainer(dn.Model(net, dn.Input(16)), dn.losses.mse, dn.optim.adam())
    trainer.step(np.ones((8, 16)), np.ones((8, 16)))


def main():
    dn.set_threads(1)
    ways_of_calling()
    shared_model()
    [ours], [theirs] = medians("our_sweep()", "torch_sweep()")
    print(f"Forty short runs take {ours:.2f} s from an empty cache, and in PyTorch {theirs:.2f} s")
    print(f"  ratio: {ours / theirs:.2f}")
    [[first, second]] = medians("first_and_second_model()")
    print(f"A second model steps in {second / first:.1%} of the first's {first:.2f} s")
    loading()
    print("Compiling ten times the nodes:")
    for kind in ("columns", "unrolled", "chain", "depth"):
        [small], [large] = medians(*(f"seconds({kind}, {count})" for count in (30, 300)))
        print(f"  {kind}: {large / small:.1f} times as long, {large:.1f} s")


if __name__ == "__main__":
    main()
