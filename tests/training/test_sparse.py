"""Sparse embeddings, against PyTorch's sparse optimizers."""

import numpy as np
import pytest
from support import assert_close, assert_identical, mpiexec, peer

import dunnock as dn
from dunnock import nn

OPTIMIZERS = {"sgd": "SGD", "adagrad": "Adagrad", "adam": "SparseAdam"}


def trainer_of(optimizer, inputs, *, count=50, backend="native", **options):
    table = nn.Embedding(count, 3, sparse=True, name="table")
    model = dn.Model(table, inputs, seed=0, dtype="float64", backend=backend)
    return dn.Trainer(model, dn.losses.mse, getattr(dn.optim, optimizer)(0.1), **options)


@pytest.mark.parametrize(
    ("optimizer", "backend"),
    [
        *((each, "native") for each in OPTIMIZERS),
        ("sgd", "guarded"),
        ("adam", "numpy"),
        ("adam", "cuda"),
    ],
)
def test_steps_equal_pytorchs(optimizer, backend, always_shard, rng):
    torch = peer("torch")
    dn.set_threads(2)
    trainer = trainer_of(optimizer, dn.Input(2, dtype="int32"), backend=backend)
    weight = torch.tensor(trainer.model.get_weights()["table.weight"], requires_grad=True)
    theirs = getattr(torch.optim, OPTIMIZERS[optimizer])([weight], 0.1)
    for samples in (9, 9, 9, 300, 1):
        ids, y = rng.integers(0, 50, (samples, 2)), rng.standard_normal((samples, 2, 3))
        trainer.step(ids, y)
        theirs.zero_grad()
        rows = torch.nn.functional.embedding(torch.tensor(ids), weight, sparse=True)
        torch.nn.functional.mse_loss(rows, torch.tensor(y)).backward()
        theirs.step()
    assert_close(trainer.model.get_flat(), weight.detach().numpy().ravel())


def test_every_way_to_update_leaves_the_other_rows_alone(rng):
    ids = dn.Ragged([rng.integers(0, 9, n) for n in (4, 0, 7, 2)])
    y = dn.Ragged.from_values(rng.standard_normal((13, 3)), ids.lengths)
    ways = (
        lambda t: t.step(ids, y),
        lambda t: t.apply_gradient(t.gradient(ids, y)[1]),
        lambda t: t.fit(ids, y, batch_size=2, accumulate=2, progress=False),
    )
    results = []
    for way in ways:
        trainer = trainer_of("adamw", dn.Input((), dtype="int32", sequence=True), clip_norm=0.1)
        trainer.step([[30]], dn.Ragged([np.ones((1, 3))]))
        before = trainer.model.get_weights()["table.weight"]
        way(trainer)
        results.append(trainer.model.get_weights()["table.weight"])
        assert_identical(results[-1][9:], before[9:])
        assert (results[-1][ids.values] != before[ids.values]).all()
    assert_close(results[1:], results[:1] * 2)


@pytest.mark.parametrize("tied", [False, True])
def test_a_table_that_is_read_twice_has_the_dense_gradient(tied, tmp_path, rng):
    results = []
    for sparse in (False, True):
        table = nn.Embedding(7, 7, sparse=sparse)

        def net(ids, table=table):
            x = table(ids[:, 0]) * table(ids).sum(1) + table(dn.arange(2)).sum(0)
            return table.attend(x) if tied else x

        dn.Model(net, dn.Input(2, dtype="int32"), seed=0).save(tmp_path / "m.safetensors")
        model = dn.load(tmp_path / "m.safetensors")
        dn.Trainer(model, dn.losses.cross_entropy, dn.optim.sgd(0.1)).step([[1, 2], [2, 2]], [0, 5])
        results.append(model.get_flat())
    assert_close(*results)


def test_the_scratch_doesnt_grow_with_the_table(executables):
    sizes, batch = set(), (np.zeros(8, int), np.zeros((8, 3)))
    for count in (1000, 100_000):
        trainer = trainer_of("adam", dn.Input((), dtype="int32"), count=count)
        trainer.step(*batch)
        manifest = executables[-1].code.manifest
        merged = sum(
            span.stop - span.start
            for part in manifest.segments
            for x in part.values()
            for span in x
        )
        sizes.add((manifest.scratch_bytes, manifest.row_bytes, merged))
    assert len(sizes) == 1


def test_a_failed_step_changes_no_row():
    trainer = trainer_of("adam", dn.Input((), dtype="int32"))
    before = trainer.model.get_flat()
    with pytest.raises(FloatingPointError):
        trainer.step([1, 2], [[0, 0, 0], [0, np.nan, 0]])
    assert_identical(trainer.model.get_flat(), before)


def test_ranks_share_their_rows_and_their_samples(tmp_path):
    script = """
import numpy as np, dunnock as dn
from mpi4py import MPI

def train(comm, own):
    table = dn.nn.Embedding(20, 4, sparse=True)
    model = dn.Model(lambda ids: table(ids) + table(ids)[::-1], dn.Input((), dtype="int32"), seed=0)
    loss = lambda z, _: dn.losses.cross_entropy(z @ z.T / 9, dn.arange(z.shape[0]))
    trainer = dn.Trainer(model, loss, dn.optim.adagrad(0.1), comm=comm)
    for ids in np.random.default_rng(0).integers(0, 9, (3, 7)):
        trainer.step(ids[own])
    return model.get_flat()

world = MPI.COMM_WORLD
together = train(world, slice(4, 7) if world.rank else slice(4))
np.testing.assert_allclose(together, train(None, slice(7)), atol=1e-5)
"""
    (tmp_path / "job.py").write_text(script)
    result = mpiexec(2, tmp_path / "job.py")
    assert result.returncode == 0, result.stderr
