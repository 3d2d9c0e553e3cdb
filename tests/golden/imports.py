"""Checkpoints of models that 0.2.0 imported from ONNX, which had other ideas of what a weight is.

With that release on the path, `cd tests && python -m golden.imports` wrote the files.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from golden import cases

import dunnock as dn
from dunnock import nn

FOLDER = cases.FOLDER / "imports-0.2.0"
_HEAD = "t = Tanh(h) y = Gemm(t, head, bias)"
PLAIN = f"h = MatMul(x, w) {_HEAD}"
# It trained `mean` and `deviation`, and not the kernel and the shift in Constant nodes.
MIXED = f"""c = Sub(x, mean) z = Div(c, deviation)
    kernel = Constant<value = float[3, 2] {{0.3, -0.7, 0.2, 0.9, -0.4, 0.6}}>()
    shift = Constant<value = float[2] {{0.1, -0.2}}>()
    p = MatMul(z, kernel) h = Add(p, shift) {_HEAD}"""
_STORED = {
    "mean": cases.waves(3) / 4,
    "deviation": cases.waves(3, phase=1) / 4 + 1,
    "w": cases.waves(3, 2, phase=2),
    "head": cases.waves(2, 2, phase=3),
    "bias": cases.waves(2, phase=4),
}


def imported(body):
    import onnx

    header = '<ir_version: 8, opset_import: ["" : 18]> g (float[n, 3] x) => (float[n, 2] y)'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    read = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x.astype("float32"), name)
        for name, x in _STORED.items()
        if name in read
    )
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        return dn.load(path, backend="numpy")


def with_a_new_head():
    net = nn.Sequential(imported(MIXED).as_layer(name="base"), nn.Dense(2))
    return dn.Model(net, dn.Input(3), seed=0, backend="numpy")


def adam(model):
    return dn.Trainer(model, dn.losses.mse, dn.optim.adam(0.05))


TRAINERS = {
    "plain": lambda: adam(imported(PLAIN)),
    "mixed": lambda: adam(imported(MIXED)),
    "new_head": lambda: adam(with_a_new_head()),
    "hessian_free": lambda: dn.HessianFree(imported(MIXED), dn.losses.mse),
}


def fit(trainer, path, epochs):
    data = cases.X, cases.Y
    options = {"batch_size": 5, "validation": data, "patience": 9, "progress": False}
    return trainer.fit(*data, epochs=epochs, checkpoint=path, **options)


if __name__ == "__main__":
    FOLDER.mkdir()
    for name, make in TRAINERS.items():
        fit(make(), path := FOLDER / f"{name}.checkpoint", 2)
        (trainer := make()).restore(path)
        results = {"outputs": trainer.model.predict(cases.X), "updates": trainer.updates}
        with tempfile.TemporaryDirectory() as copies:
            results["losses"] = np.array(fit(make(), shutil.copy(path, copies), 4)["loss"])
        path.with_suffix(".json").write_text(json.dumps(cases.plain(results)) + "\n")
