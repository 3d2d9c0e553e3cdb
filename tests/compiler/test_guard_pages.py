"""The guards themselves, and whole networks between them. Generated graphs run there too."""

import signal

import numpy as np
import pytest
from support import ROOT, assert_close, needs_posix, run_python, sequences

import dunnock as dn
from dunnock import nn

STRAY = """
import sys, numpy as np, dunnock as dn, guarded
from dunnock.compiler.cpu.stage_writer import StageWriter
from dunnock.compiler.llvm.builder import BYTE
from dunnock.runtime.backends import BACKENDS
from dunnock.runtime.native.backend import HostBackend

BACKENDS["guarded"] = HostBackend(guarded.GuardedExecutable)
home, shift = sys.argv[1], int(sys.argv[2])
exact = StageWriter._buffer

def stray(self, buffer):
    pointer = exact(self, buffer)
    wrong = buffer.home.value == home and buffer.type.row_size == 35
    return (pointer.to(BYTE) + shift * wrong).to(pointer.element)

StageWriter._buffer = stray
dn.jit(lambda x: (x @ x.T @ x).sum(), backend="guarded")(np.ones((5, 7), np.float32))
"""


@pytest.mark.parametrize(
    ("home", "shift"), [("scratch", 0), ("scratch", 1), ("scratch", -1), ("external", 1)]
)
@needs_posix
def test_one_stray_byte_kills_the_process(home, shift):
    result = run_python("-c", STRAY, home, shift, cwd=ROOT / "tests", check=False)
    faults = [-signal.SIGSEGV, -signal.SIGBUS]  # The second is macOS's.
    assert result.returncode in (faults if shift else [0]), result.stderr


def images(rng):
    net = nn.Sequential(
        nn.Conv2d(19, 3, padding="same"), nn.BatchNorm(), dn.relu, nn.Conv2d(17, 3),
        nn.MaxPool2d(2), nn.Conv2d(6, 2, stride=2, padding=1), nn.Flatten(), nn.Dense(5),
    )  # fmt: skip
    x = rng.standard_normal((5, 11, 9, 3))
    return net, dn.Input(x.shape[1:]), dn.losses.cross_entropy, x, rng.integers(0, 5, 5)


def speech(rng):
    net = nn.Sequential(
        nn.Conv1d(9, 3, stride=2, padding="same"),
        nn.Bidirectional(nn.GRU(13), nn.LSTM(7, layer_norm=True)),
        nn.Dense(5),
    )
    x = sequences(rng, [9, 0, 1, 14, 6], 3)
    return net, dn.Input(3, sequence=True), dn.losses.ctc, x, [[1, 1], [], [2], [4, 3, 2], []]


def wide(rng):
    net = nn.Sequential(nn.Embedding(11, 701), nn.Dense(515), dn.tanh, nn.Dense(1024), nn.Dense(3))
    x = rng.integers(0, 11, 131)
    return net, dn.Input((), dtype="int32"), dn.losses.mse, x, rng.standard_normal((131, 3))


@pytest.mark.parametrize("case", [images, speech, wide])
def test_networks_stay_within_their_buffers(case, vector_bits, always_shard, rng):
    dn.set_threads(2)
    net, declared, loss, x, y = case(rng)
    results = []
    for backend in ("guarded", "numpy"):
        model = dn.Model(net, declared, seed=0, backend=backend)
        trainer = dn.Trainer(model, loss, dn.optim.sgd(1e-3, momentum=0.9))
        losses = [trainer.step(x[:count], y[:count]) for count in (1, len(x))]
        results.append((np.float32(losses), model.get_flat(), model.predict(x)))
    assert_close(*results)
