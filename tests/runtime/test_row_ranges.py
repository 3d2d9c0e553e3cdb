"""Threads share a batch that has fewer samples than there are threads."""

import numpy as np
import pytest
from support import assert_close, assert_identical, sequences

import dunnock as dn
from dunnock import nn
from dunnock.compiler.canonical import Canonical
from dunnock.compiler.cpu import row_ranges
from dunnock.compiler.cpu.frame import Word
from dunnock.compiler.cpu.pipeline import compile_graph
from dunnock.runtime.native import llvm

pytestmark = pytest.mark.usefixtures("always_shard")


def messages(x):
    h = nn.Dense(64)(x)
    others = (dn.times(x) * 37) % 700 - 3  # A few are past the ends.
    return nn.Dense(3)(dn.tanh(dn.take_steps(h, others) * x[:, :1] + h))


def transformer(x):
    h = nn.Dense(12)(x)
    return h + nn.Attention(3, causal=True)(nn.LayerNorm()(h))


NETS = {
    "messages": messages,
    "blocks": nn.Sequential(nn.Dense(160), dn.tanh, nn.Dense(96), dn.tanh, nn.Dense(3)),
    "windows": nn.Sequential(nn.Dense(24), nn.Conv1d(24, 5, dilation=2), nn.Conv1d(3, 3, stride=2)),
    "attention": transformer,
    "recurrent": nn.Sequential(nn.GRU(5), nn.BatchNorm(), dn.mean_steps),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("messages", "native"),
        *(pytest.param(name, "guarded", marks=pytest.mark.slow) for name in NETS),
        *(pytest.param(name, "native", marks=pytest.mark.slow) for name in ("blocks", "windows")),
    ],
)
def test_one_long_sequence_uses_every_thread(name, backend, rng, executables):
    model = dn.Model(
        NETS[name], dn.Input(4, sequence=True), seed=0, dtype="float64", backend=backend
    )
    for lengths in ([1100 if name == "attention" else 5000], [2], [300, 0]):
        x = sequences(rng, lengths, 4)
        dn.set_threads(1)
        y = model.predict(x)
        expected = y, model.backward(x, y)
        dn.set_threads(3)
        found = [(model.predict(x), model.backward(x, y)) for _ in range(2)]
        assert_close(found[0], expected)
        assert_identical(found[1], found[0])
        frame = executables[-1].idle[-1].frame
        assert (frame[Word.BY_ROWS], frame[Word.SHARDS]) == (1, 3) or name == "recurrent"


@pytest.mark.parametrize("name", ["messages", "windows"])
def test_scatters_are_shared_too(name, rng, executables):
    model = dn.Model(NETS[name], dn.Input(4, sequence=True), backend="numpy")
    x = sequences(rng, [20], 4)
    model.backward(x, model.predict(x))
    graph = Canonical(executables[-1].graph).graph()
    stages = compile_graph(graph, target=llvm.host()).program.schedule.stages
    sharded = [stage for stage in stages if stage.mode.name == "SHARDED"]
    kinds = {row_ranges.sharing_of(task) for stage in sharded for task in stage.tasks}
    assert row_ranges.Sharing.OWNERS in kinds


def test_a_short_sequence_stays_on_one_thread(monkeypatch):
    monkeypatch.undo()  # Of `always_shard`.
    dn.set_threads(3)
    model = dn.Model(nn.Dense(64), dn.Input(64, sequence=True))
    for length, threads in ((10, 1), (20_000, 3)):
        model.predict([np.ones((length, 64))])
        [[variant]] = model.internals.inference.batch._variants.values()
        assert variant.executable.idle[-1].frame[Word.SHARDS] == threads
