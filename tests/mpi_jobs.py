"""What the ranks run: `mpiexec -n 3 python mpi_jobs.py JOB [ARGUMENT]...`.

Each rank can work out for itself what one process would get, so the jobs do their own asserting.
"""

import copy
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from support import assert_close, assert_identical, mlp, sequences

import dunnock as dn
from dunnock import nn
from dunnock.runtime import function
from dunnock.runtime.backends import backend_named
from dunnock.runtime.native import workspace
from dunnock.system.cores import available_cores

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
# Where the second and third ranks' samples begin, among nine: uneven, and with each rank empty.
CUTS = [(2, 7), (0, 4), (5, 5), (9, 9), (1, 8)]


def own(data, cuts):
    edges = [0, *cuts[: SIZE - 1], len(data)]
    return data[edges[RANK] : edges[RANK + 1]]


def pair(net, declared, loss, backend="native", **options):
    """A trainer on all the ranks, each of which starts with other weights, and one on its own."""
    models = (dn.Model(net, declared, seed=n, dtype="float64", backend=backend) for n in (RANK, 0))
    return [
        dn.Trainer(model, loss, dn.optim.sgd(0.05, momentum=0.9), comm=comm, **options)
        for model, comm in zip(models, (WORLD, None), strict=True)
    ]


def assert_same_weights(shared, alone):
    assert_close(shared.model.get_weights(), alone.model.get_weights(), 1e-9)
    assert len(set(WORLD.allgather(shared.model.get_flat().tobytes()))) == 1


def assert_steps_alike(shared, alone, x, y):
    for cuts in CUTS:
        loss, output = shared.step(own(x, cuts), own(y, cuts), return_output=True)
        expected, outputs = alone.step(x, y, return_output=True)
        assert_close([loss, output], [expected, own(outputs, cuts)], 1e-9)
    assert_close(shared.gradient(own(x, CUTS[0]), own(y, CUTS[0])), alone.gradient(x, y), 1e-9)
    assert_same_weights(shared, alone)


def images():
    rng = np.random.default_rng(0)
    net = nn.Sequential(
        nn.Conv2d(3, 3), nn.BatchNorm(), dn.relu, nn.Dropout(0.3), nn.Flatten(), nn.Dense(4)
    )
    return net, dn.Input((5, 5, 2)), rng.standard_normal((90, 5, 5, 2)), rng.integers(0, 4, 90)


def steps(backend):
    net, declared, x, y = images()
    trainers = pair(net, declared, dn.losses.cross_entropy, backend, clip_norm=0.5)
    assert_steps_alike(*trainers, x[:9], y[:9])
    workspace.THREAD_WORK = workspace._MERGE_WORK = 0
    dn.set_threads(2)
    assert_steps_alike(*trainers, list(x[:9]), y[:9].tolist())  # An empty list has no type.

    rng = np.random.default_rng(1)
    x = sequences(rng, [3, 45, 0, 7, 1, 6, 2, 0, 5], 3)
    net = nn.Sequential(nn.GRU(4), nn.BatchNorm(), nn.Dropout(0.2), nn.Dense(3))
    declared = dn.Input(3, sequence=True)
    y = [rng.integers(0, 3, len(each)) for each in x]
    assert_steps_alike(*pair(net, declared, dn.losses.cross_entropy, backend), x, y)
    attending = nn.TransformerBlock(1, 4, causal=True, dropout=0.2)
    assert_steps_alike(*pair(attending, declared, dn.losses.cross_entropy, backend), x, y)
    y = [[1, 2] * (len(each) // 5) for each in x]  # One is long enough for a wider lattice.
    assert_steps_alike(*pair(net, declared, dn.losses.ctc, backend), x, y)

    def by_extremes(output, target):
        place = output[:, 0].argmax() / 50
        return dn.losses.cross_entropy(output - output.max(0), target) * place

    y = [rng.integers(0, 3, len(each)) for each in x]
    assert_steps_alike(*pair(net, declared, by_extremes, backend), x, y)


def own_gpu(count):
    assert backend_named("cuda") is backend_named(f"cuda:{RANK % int(count)}")


def fit_on_gpus():
    net, declared, x, y = images()
    results = [
        [dict(trainer.fit(x[:20], y[:20], batch_size=8, progress=False)), trainer.model.get_flat()]
        for trainer in pair(net, declared, dn.losses.cross_entropy, "cuda")
    ]
    assert_close(*results, 1e-9)
    mixed, _ = pair(net, declared, dn.losses.cross_entropy, "cuda" if RANK else "native")
    with pytest.raises(ValueError, match="differs from rank 0 in its"):
        mixed.step(x[:2], y[:2])


def fit_and_evaluate():
    net, declared, x, y = images()
    counted = dn.metrics.OnArrays(lambda output, target: (target.sum(), len(target)))
    options = {"epochs": 2, "metrics": {"accuracy": "accuracy", "label": counted}}
    shared, alone = trainers = pair(net, declared, dn.losses.cross_entropy)
    quiet = [{}, {"progress": False}]
    histories = [
        dict(trainer.fit(x, y, batch_size=71, validation=0.2, patience=1, **options, **each))
        for trainer, each in zip(trainers, quiet, strict=True)
    ]
    assert_close(*histories, 1e-9)

    def batches(rng):
        return ((x[chosen], y[chosen]) for chosen in rng.integers(0, 90, (3, 7)))

    for trainer in trainers:
        assert trainer.fit(batches, epochs=2, progress=False).epochs == 2
    assert_same_weights(shared, alone)
    assert shared.fit(x, y, epochs=9, progress=False, on_epoch=lambda *_: RANK == 1).epochs == 1
    alone.fit(x, y, progress=False)
    function._CHUNK_ELEMENTS = 2000
    for size in (None, 1, 13):
        found = (
            each.evaluate(x, y, metrics=options["metrics"], batch_size=size) for each in trainers
        )
        assert_close(*found, 1e-9)
    twin = copy.deepcopy(shared)
    assert twin.step(own(x, (3, 50)), own(y, (3, 50))) == pytest.approx(alone.step(x, y), 1e-9)


def accumulation():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((20, 3)), rng.integers(-1, 2, 20)

    def loss(output, target):
        known = dn.losses.Masked(dn.losses.cross_entropy(output, target), target >= 0)
        return {"known": known, "size": output**2}

    shared, alone = trainers = pair(mlp(4, 2), dn.Input(3), loss)
    options = {"batch_size": 9, "accumulate": 2, "metrics": "auc", "progress": False}
    options |= {"validation": [(x[:1], abs(y[:1])), (x[1:], abs(y[1:]))], "epochs": 2}
    assert_close(*(dict(each.fit(x, y, **options)) for each in trainers), 1e-9)
    assert_same_weights(shared, alone)
    x[8, 1] = np.nan
    for cuts in CUTS:
        with pytest.raises(FloatingPointError, match="NaN in the input, in sample 8"):
            shared.step(own(x[:9], cuts), own(y[:9], cuts))


def curvature():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((9, 3)), rng.standard_normal((9, 2))
    models = [dn.Model(mlp(5, 2), dn.Input(3), seed=n, dtype="float64") for n in (RANK, 0)]
    teams, v = list(zip(models, (WORLD, None), strict=True)), rng.standard_normal(32)
    for loss in (dn.losses.mse, lambda a, b: dn.losses.mse(a - a.mean(0), b)):
        shared, alone = (dn.Objective(m, loss, penalty=dn.losses.l2(0.1), comm=c) for m, c in teams)
        for function._CHUNK_ELEMENTS, cuts in zip([2**23, 1, 1, 300, 300], CUTS, strict=True):
            ours = own(x, cuts).tolist(), own(y, cuts).tolist()
            assert_close(shared.hvp(*ours, v), alone.hvp(x, y, v), 1e-9)
            assert_close(shared.gauss_newton(*ours, v), alone.gauss_newton(x, y, v), 1e-9)
            assert_close(shared.value(*ours), alone.value(x, y), 1e-9)
    shared, alone = (dn.Objective(model, dn.losses.mse, comm=comm) for model, comm in teams)
    if RANK == 0:
        assert_close(shared.per_sample_gradients(x, y), alone.per_sample_gradients(x, y))

    shared, alone = (
        dn.HessianFree(model, dn.losses.mse, cg_iterations=3, curvature_samples=4, comm=comm)
        for model, comm in teams
    )
    assert_close(shared.step(own(x, (0, 4)), own(y, (0, 4))), alone.step(x, y), 1e-9)
    histories = (
        each.fit(x, y, epochs=2, metrics="mse", progress=False) for each in (shared, alone)
    )
    assert_close(*map(dict, histories), 1e-9)
    assert_same_weights(shared, alone)


def errors(backend):
    """Each is raised on every rank, changes nothing, and leaves the ranks able to go on."""
    net, declared, x, y = images()
    shared, alone = pair(net, declared, dn.losses.cross_entropy, backend)
    before, last = shared.model.get_weights(), RANK == SIZE - 1
    ours, labels = x[3 * RANK :][:3], y[3 * RANK :][:3]
    with pytest.raises(ValueError, match=f"label 7 .* in sample {3 * SIZE - 2}"):
        shared.step(ours, labels + last * np.array([0, 7 - labels[1], 0]))
    with pytest.raises(ValueError, match=rf"(?s)Expected shape.*on rank {SIZE - 1} of"):
        shared.step(ours[..., :1] if last else ours, labels)
    with pytest.raises(FloatingPointError):
        shared.step(ours * (np.nan if last else 1), labels)
    with pytest.raises(ValueError, match="no samples"):
        shared.step(ours[:0], labels[:0])
    with pytest.raises(ValueError, match="the sample weights"):
        shared.step(ours, labels, sample_weight=np.ones(3) if last else None)
    for call in (shared.fit, shared.evaluate):
        with pytest.raises(ValueError, match="must pass all of it"):
            call(x[: 9 + RANK], y[: 9 + RANK])
    with pytest.raises(ValueError, match="in sample 61"):
        shared.fit(x, np.where(np.arange(90) == 61, 9, y), batch_size=90, progress=False)
    with pytest.raises(RuntimeError, match="out of step"):
        shared.restore("absent") if last else shared.step(ours, labels)
    with pytest.raises(FileNotFoundError):
        shared.restore("absent")
    with pytest.raises(ValueError, match="epochs must be"):
        shared.fit(x, y, epochs=-1 if last else 1)
    with pytest.raises(ValueError, match="in the options of fit"):
        shared.fit(x, y, batch_size=4 + last)
    with pytest.raises(ValueError, match="in the gradient that it applies"):
        shared.apply_gradient(shared.model.get_flat() * (np.nan if last else 1))
    assert_identical(shared.model.get_weights(), before)
    with pytest.raises(ZeroDivisionError):
        shared.fit(x, y, epochs=2, progress=False, on_epoch=lambda *_: 1 / (not last))
    alone.fit(x, y, progress=False)
    assert_steps_alike(shared, alone, x[:9], y[:9])
    with pytest.raises(ValueError, match="don't match"):
        dn.Trainer(dn.Model(mlp(2 + last), dn.Input(2)), dn.losses.mse, dn.optim.sgd(1), comm=WORLD)
    unlike, _ = pair(
        nn.Sequential(nn.Dense(2), [dn.tanh, dn.relu][last]), dn.Input(2), dn.losses.mse
    )
    with pytest.raises(ValueError, match="in its network"):
        unlike.step([[1, 2]], [[3, 4]])
    with pytest.raises(ValueError, match="in its learning rate"):
        dn.Trainer(shared.model, dn.losses.mse, dn.optim.sgd(1 + last), comm=WORLD)


def targets_as_they_come():
    def loss(output, target):
        return dn.losses.mse(output, target["a"]) + dn.losses.mse(output, 2 * target["b"])

    shared, alone = pair(mlp(1), dn.Input(1), loss)
    x, a, b = [[1], [2], [3]], [1, 2, 0.5], [4, 5, 6]
    ours = {"a": own(a, (2, 3)), "b": own(b, (2, 3))}
    found = shared.step(own(x, (2, 3)), dict(reversed(ours.items())) if RANK else ours)
    assert found == pytest.approx(alone.step(x, {"a": a, "b": b}), 1e-9)


def interrupt_everywhere():
    """Ctrl-C reaches the other ranks late, and must not stop them a second time."""

    def rate(updates):
        if updates == 5 and RANK == 0:
            signal.raise_signal(signal.SIGINT)
        return 0.1

    model, x = dn.Model(mlp(1), dn.Input(1)), np.ones((20, 1))
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(rate), comm=WORLD)

    def batches(rng):
        try:
            yield from [(x, x)] * 9
        finally:  # The epoch is being abandoned.
            signal.raise_signal(signal.SIGINT)

    trainer.fit(batches, epochs=None, progress=False)
    assert trainer.updates == 5


def threads():
    pair(mlp(2), dn.Input(2), dn.losses.mse)
    assert dn.get_threads() == max(available_cores() // SIZE, 1)
    dn.set_threads(5)
    assert dn.get_threads() == 5


def desert(how):
    """The last rank leaves, while the others go on to a step or to a barrier of their own."""
    trainer, _ = pair(mlp(2), dn.Input(2), dn.losses.mse)
    if RANK == SIZE - 1:
        if how == "raise":
            raise KeyError("the last rank's own trouble")
        MPI.Finalize() if how == "finalize" else sys.exit(0)
    else:
        WORLD.Barrier() if how == "raise" else trainer.step(np.ones((1, 2)), np.ones((1, 2)))


def long_run(folder, signal_name=None):
    """Five epochs of 6 updates. The last rank gets the signal in the middle of the fourth."""

    def rate(updates):
        if signal_name and updates == 21 and RANK == SIZE - 1:
            os.kill(os.getpid(), getattr(signal, signal_name))
        return 0.05 / (1 + updates)

    net, declared, x, y = images()
    model = dn.Model(net, declared, seed=RANK, dtype="float64")
    optimizer = dn.optim.sgd(rate, momentum=0.9)
    trainer = dn.Trainer(model, dn.losses.cross_entropy, optimizer, comm=WORLD)
    # A path for each rank shows that only the first is used.
    trainer.fit(x, y, epochs=5, batch_size=16, checkpoint=Path(folder, f"{RANK}.run"))
    if RANK == 0:
        model.save(Path(folder, "model.safetensors"))


if __name__ == "__main__":
    for job in sys.argv[1:]:
        name, *arguments = job.split(",")
        globals()[name](*arguments)
