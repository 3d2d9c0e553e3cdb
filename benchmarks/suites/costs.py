"""Start-up, long sequences, crowded cores and more, as ratios."""

import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc

import numpy as np

import dunnock as dn
from benchmarks.sides.dunnock_side import model_of, train, trainer_of
from benchmarks.timing import medians, take_turns, timed
from benchmarks.workloads import BATCHES, BY_NAME
from dunnock import nn
from dunnock.system.cores import available_cores

rng = np.random.default_rng(0)


def start_up(folder):
    def python(script):
        return lambda: subprocess.run([sys.executable, "-c", script], check=True, cwd=folder)

    model_of(BY_NAME["mlp-mnist"]).save(f"{folder}/model.safetensors")
    predict = python("import dunnock; dunnock.load('model.safetensors').predict([[0.0] * 784])")
    ours, theirs = medians(predict, python("import torch"), rounds=7)
    print(f"A new process loads and predicts in {ours:.2f} s; `import torch` takes {theirs:.2f} s")
    print(f"  ratio: {ours / theirs:.2f}")


def long_sequences():
    memories, calls = [], []
    for length in (1_000, 10_000):
        trainer = trainer_of(BY_NAME["gru-ragged"])
        x = dn.Ragged(rng.standard_normal((1, length, 12), np.float32))
        y = dn.Ragged(rng.integers(0, 9, (1, length)))
        trainer.step([x[0][:1]], [y[0][:1]])
        tracemalloc.start()
        trainer.step(x, y)
        memories.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        calls.append(functools.partial(trainer.step, x, y))
    short, long = medians(*calls)
    print(f"A step on one sequence of 1,000, through a GRU of 64, takes {short * 1e3:.1f} ms")
    print(f"  10,000 over 1,000: time {long / short:.1f}, memory {memories[1] / memories[0]:.1f}")


def augmentation():
    workload, calls = BY_NAME["resnet-20"], []
    x, y = next(workload.batches())
    for rest in (nn.resnet(20), nn.Sequential(nn.GlobalAveragePool2d(), nn.Dense(10))):
        net = nn.Sequential(nn.RandomCrop(4), nn.RandomFlip(), rest)
        trainer = trainer_of(workload, dn.Model(net, dn.Input(x.shape[1:])))
        calls.append(functools.partial(trainer.step, x, y))
    whole, augmenting = medians(*calls)
    print(f"Random crop and flip take at most {augmenting / whole:.1%} of a ResNet-20 step")


def denormals():
    workload = BY_NAME["mlp-mnist"]
    x, y = next(workload.batches())

    def timed_step(x, moments=None):
        trainer = trainer_of(workload)
        state = trainer._stepper.updater.state.arrays

        def step():
            for name in ("0.weight/mean", "0.weight/mean_square"):
                state[name].fill(moments or 1e-3)
            return timed(trainer.step, x, y)[0]

        return step

    calls = timed_step(x), timed_step(x * np.float32(1e-41)), timed_step(x * 0, 1e-41)
    plain, inputs, moments = take_turns(calls, 300)
    print(f"A step takes {inputs / plain:.2f} times as long on denormal inputs,")
    print(f"  and {moments / plain:.2f} times as long with denormal moments")


def steps_per_second(name, threads, start):
    """Over the two seconds after `start`."""
    dn.set_threads(threads)
    step = train(BY_NAME[name])["step"]
    step(0)
    time.sleep(max(start - time.time(), 0))
    steps = 0
    while time.time() < start + 2:
        step(steps % BATCHES)
        steps += 1
    return steps / 2


def crowding():
    cores, context = available_cores(), multiprocessing.get_context("spawn")

    def rate(name, processes, threads):
        with context.Pool(processes) as pool:
            jobs = [(name, threads, time.time() + 2 * processes / cores + 1)] * processes
            return sum(pool.starmap(steps_per_second, jobs, chunksize=1))

    print(f"Speed on {cores} cores, against one thread in each process:")
    for name in ("mlp-mnist", "gru-ragged"):
        for processes, threads in ((1, 4 * cores), (1, 32 * cores), (2 * cores, 2 * cores)):
            ratio = rate(name, processes, threads) / rate(name, processes, 1)
            print(f"  {name}, {processes} x {threads} threads: {ratio:.2f}")


def main():
    dn.set_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["DUNNOCK_CACHE"] = temporary
        start_up(temporary)
        long_sequences()
        augmentation()
        denormals()
        crowding()
