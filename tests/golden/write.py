"""Write the missing files and their results: `cd tests && python -m golden.write`.

It never overwrites. Until a version is released, delete a file of it to write that anew.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from golden import cases, second_version, third_version

import dunnock as dn
from dunnock import nn, tables


def dense():
    first = nn.Dense(4, bias_init=0.5)  # Its gradient is only rounding, which zeros would show.
    net = nn.Sequential(first, nn.BatchNorm(), nn.Dropout(0.3), nn.Dense(2, name="head"))
    model = dn.Model(net, dn.Input(3), seed=1)
    model.set_scaling(input=([1, 0, -1], 0.5), output=(-3, [2, 0.25]))
    model.metadata = {"classes": ["yes", "nein ✓"], "threshold": 0.5, "nested": {"none": None}}
    return model


def functions():
    def net(x):
        a, b = dn.split(nn.Dense(4)(x), 2, axis=-1)
        smooth = (dn.exp, dn.expm1, dn.sin, dn.cos, dn.tanh, dn.erf, dn.sigmoid, dn.softplus)
        others = (dn.relu, dn.floor, dn.rint, dn.negative, dn.stop_gradient)
        size = abs(b) + 1
        masks = ((a < b) & (a <= 0), ~(a == b) | (b < 0))
        return (
            *(function(a) for function in smooth + others),
            *(function(size) for function in (dn.sqrt, dn.log, dn.log1p)),
            dn.maximum(a, b) * dn.minimum(a, b) - a / size,
            *(dn.where(mask, a, b) for mask in masks),
        )

    return dn.Model(net, dn.Input(2), seed=2, dtype="float64")


def images():
    def net(image, ids):
        features = nn.MaxPool2d(2)(nn.Conv2d(2, 2, padding="same")(image))[:, ::-1]
        table = nn.Flatten()(features)
        # Gradients bring in the ops that no layer's forward pass has.
        folded = dn.grad(lambda x: dn.sin(x[:, ::2]).sum())(image)
        scattered = dn.grad(lambda x: dn.sin(dn.take_along_axis(x, ids)).sum())(table)
        return {"table": table, "slopes": (dn.swapaxes(folded, 1, 2), scattered)}

    inputs = {"image": dn.Input((4, 4, 1)), "ids": dn.Input(2, dtype="int64")}
    return dn.Model(net, inputs, seed=3)


def recurrent():
    net = nn.Sequential(nn.Embedding(3, 2), nn.Bidirectional(nn.RNN(2), nn.LSTM(2)))
    return dn.Model(net, dn.Input((), dtype="int32", sequence=True), seed=4)


def steps():
    def net(frames, context):
        convolution = nn.Conv1d(2, 2, stride=2, padding=1)
        x = frames + dn.spread(context[:, 0], frames)
        return {
            "resized": convolution(x),
            "slope": dn.grad(lambda x: dn.sin(convolution(x)).sum())(x),
            "peak": dn.max_steps(x) + dn.sum_steps(dn.as_sequences(context)),
            "reversed": dn.reverse_steps(x),
        }

    inputs = {"frames": dn.Input(2, sequence=True), "context": dn.Input((3, 2))}
    return dn.Model(net, inputs, seed=5)


def table():
    import pandas

    size = cases.waves(60) * 3
    columns = {
        "size": np.where(np.arange(60) % 11, size, np.nan),
        "colour": ["red", "grün", "blue"] * 20,
        "day": [f"{2020 + n % 2}-{n % 12 + 1:02}-{n % 28 + 1:02}" for n in range(60)],
        "kind": np.where(size > 0, "large", "small"),
        "price": 100 + 10 * size,
    }
    frame = pandas.DataFrame(columns)
    return tables.train(frame, ["kind", "price"], layers=[3], epochs=3, progress=False)


def write_interrupted_run(path):
    """Ctrl-C falls two batches into the second epoch."""
    trainer = cases.trainer("native", seed=6)
    run = trainer._stepper.run

    def interrupted(*arguments):
        if trainer.updates == 6:
            raise KeyboardInterrupt
        return run(*arguments)

    trainer._stepper.run = interrupted
    with contextlib.suppress(KeyboardInterrupt):
        cases.fit(trainer, path, tag="golden")
    assert trainer.updates == 6


def write_hessian_free_run(path):
    cases.fit(cases.hessian_free("native", seed=7), path, epochs=2, tag="golden")


def saving(*builders):
    return {f"model-{each.__name__}": lambda path, b=each: b().save(path) for each in builders}


WRITERS = {
    "version-1": {
        **saving(dense, functions, images, recurrent, steps),
        "table": lambda path: table().save(path),
        "trainer": write_interrupted_run,
        "hessian_free": write_hessian_free_run,
    },
    "version-2": saving(*second_version.MODELS),
    "version-3": saving(*third_version.MODELS),
}


def write(folder, writers):
    for name, writer in writers.items():
        path = folder / f"{name}.safetensors"
        if path.exists():
            continue  # Later releases must open it as it is.
        folder.mkdir(exist_ok=True)
        writer(path)
        with tempfile.TemporaryDirectory() as copies:
            results = cases.results(Path(shutil.copy(path, copies)), "native")
        path.with_suffix(".json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    for version, writers in WRITERS.items():
        write(cases.FOLDER / version, writers)
