"""What is computed from each stored file. The writer records it, and the test repeats it.

Files of every format version go through this code, so add to it but keep what is here.
"""

from pathlib import Path

import numpy as np

import dunnock as dn
from dunnock import nn, tables
from dunnock.graph import tree
from dunnock.graph.types import Steps

FOLDER = Path(__file__).parent
LENGTHS = (3, 0, 5, 1)


def waves(*shape, phase=0):
    """Irregular numbers that don't depend on NumPy's generators."""
    return np.sin(np.arange(np.prod(shape, dtype=int)) * 1.7 + phase + 0.3).reshape(shape)


def batch_for(inputs):
    """Four samples for a model's `.inputs`. Ids are 0 to 2."""

    def values(declared, *leading, phase):
        x = waves(*leading, *declared.shape, phase=phase)
        return (x + 1).round().astype(declared.dtype) if declared.dtype else x

    def batch(declared):
        if declared.sequence:
            return [values(declared, length, phase=length) for length in LENGTHS]
        return values(declared, len(LENGTHS), phase=0)

    return tree.map(batch, inputs)


def plain(results):
    """Results as JSON gives them back."""

    def listed(y):
        if isinstance(y, dn.Ragged):
            return {"values": y.values.tolist(), "lengths": y.lengths.tolist()}
        return np.asarray(y).tolist()

    return tree.map(listed, results)


def _any_loss(output, _):
    per_sample = (dn.sum_steps(y) if isinstance(y.rows, Steps) else y for y in tree.leaves(output))
    return sum(dn.sin(y.reshape(y.rows, -1) + 1).mean(-1) for y in per_sample)


def model_results(path, backend):
    model = dn.load(path, backend=backend)
    x = batch_for(model.inputs)
    results = {
        "seed": model.seed,
        "metadata": model.metadata,
        "weights": model.get_weights(),
        "scaling": model.get_scaling(),
        "outputs": model.predict(x),
        "activations": model.activations(x),
    }
    if model.internals.blueprint.is_quantized:
        return results
    loss = dn.Trainer(model, _any_loss, dn.optim.sgd(0.1)).step(x)
    return results | {"training loss": loss, "weights after a step": model.get_weights()}


TABLE = {
    "size": [1.5, np.nan, -2.0],
    "colour": ["red", "grün", "blue"],
    "day": ["2020-01-05", "2021-06-30", "2020-11-11"],
}


def table_results(path, backend):
    import pandas

    return tables.predict(dn.load(path, backend=backend), pandas.DataFrame(TABLE))


X, Y = waves(20, 3), waves(20, 2, phase=1)


def trainer(backend, seed=None):
    net = nn.Sequential(nn.Dense(4, bias=False), nn.BatchNorm(), nn.Dropout(0.25), nn.Dense(2))
    model = dn.Model(net, dn.Input(3), seed=seed, backend=backend)
    return dn.Trainer(model, dn.losses.mse, dn.optim.adam(lambda updates: 0.05 / (1 + updates)))


def hessian_free(backend, seed=None):
    net = nn.Sequential(nn.Dense(3), dn.tanh, nn.Dense(2))
    model = dn.Model(net, dn.Input(3), seed=seed, dtype="float64", backend=backend)
    return dn.HessianFree(model, dn.losses.mse, cg_iterations=3)


def fit(learner, checkpoint, epochs=3, **options):
    options |= {"batch_size": 4, "validation": 0.2, "patience": 5, "progress": False}
    return learner.fit(X, Y, epochs=epochs, checkpoint=checkpoint, **options)


def run_results(learner, checkpoint):
    """The end of the run that `checkpoint` holds, which is overwritten."""
    history = fit(learner, checkpoint)
    return {
        "history": dict(history),
        "best epoch": history.best_epoch,
        "tag": history.tag,
        "updates": learner.updates,
        "weights": learner.model.get_weights(),
    }


RESULTS = {
    "model": model_results,
    "table": table_results,
    "trainer": lambda path, backend: run_results(trainer(backend), path),
    "hessian_free": lambda path, backend: run_results(hessian_free(backend), path),
}


def results(path, backend):
    """A file's name begins with its kind. A checkpoint is overwritten, so pass a copy."""
    return plain(RESULTS[path.stem.partition("-")[0]](path, backend))
