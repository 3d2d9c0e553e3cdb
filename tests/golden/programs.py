"""What programs keep besides our own files: pickles, a stream's state, and the names they call.

`python -m golden.programs`, in tests/, records them for the present release. It never overwrites.
Records of every release go through this code, so add to it but keep what is here.
"""

import contextlib
import inspect
import io
import json
import pickle
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
from golden import cases
from golden.cases import X, Y, waves

import dunnock as dn
import dunnock.onnx
import dunnock.sklearn
import dunnock.tables
from dunnock import nn
from dunnock.cli.main import main

LABELS = np.arange(len(X)) % 3
MODULES = {"dn": dn, "nn": nn, "tables": dunnock.tables, "sklearn": dunnock.sklearn}
MODULES["onnx"] = dunnock.onnx
SOLVER = """base_lr: 0.1 lr_policy: "step" gamma: 0.5 stepsize: 1 momentum: 0.5 weight_decay: 0.1"""
NET = """input: "x" input_shape { dim: 1 dim: 3 }
layer { name: "a" type: "InnerProduct" bottom: "x" top: "a" inner_product_param { num_output: 2 } }
"""


def public_names():
    """Every public function and class, by the name that a program calls it."""
    found, modules = {}, list(MODULES.items())
    for prefix, module in modules:
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.ismodule(value):
                found[f"{prefix}.{name}"] = value
            elif value is not nn:
                modules.append((f"{prefix}.{name}", value))
    return found


def names_in_the_manual():
    """What docs/api.md lists, spelt as in `signatures`. A class has its base's members too."""
    page = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")
    entry = r"^(- )?\*\*`(?:dunnock\.)?([\w.]+).*?`\*\*(?:, a subclass of `(.*)`)?"
    members, bases = {}, {}
    for is_member, name, base in re.findall(entry, page, re.MULTILINE):
        if is_member:
            members[next(reversed(members))].add(name.rpartition(".")[2])
        else:
            members[name], bases[name] = set(), base

    def with_inherited(name):
        return members[name] | with_inherited(bases[name]) if name in members else set()

    return {*members, *(f"{name}.{each}" for name in members for each in with_inherited(name))}


def signatures():
    """For each public callable, the name, the kind and the default of each of its arguments."""

    def ours(value):
        return (getattr(value, "__module__", None) or "").startswith("dunnock")

    def arguments(value):
        if not callable(value) or not ours(value):
            return []
        return [
            [each.name, each.kind.name, None if each.default is each.empty else text(each.default)]
            for each in inspect.signature(value).parameters.values()
        ]

    def text(default):
        return getattr(default, "__name__", None) or repr(default)

    found = {}
    for name, value in public_names().items():
        if not isinstance(value, type):
            found[name] = arguments(value)
            continue
        made_for_you = value in (dn.Stream, dn.Tensor, dn.optim.Step)
        found[name] = [] if made_for_you else arguments(value.__init__)
        for member, each in inspect.getmembers(value):
            public = member == "__call__" or not member.startswith("_")
            if public and ours(each.fget if isinstance(each, property) else each):
                found[f"{name}.{member}"] = arguments(each)
    return found


def _model(seed=0):
    net = nn.Sequential(nn.Dense(4, bias=False), nn.BatchNorm(), nn.Dropout(0.25), nn.Dense(2))
    return dn.Model(net, dn.Input(3), seed=seed)


def _fitted(learner):
    learner.fit(X, Y, epochs=2, batch_size=5, validation=0.25, patience=3, progress=False)
    return learner


def _trainer():
    optim = dn.optim
    rate = optim.warm_up(optim.cosine_decay(0.1, 20), 2)
    optimizers = {"0.*": optim.adamw(rate), "*": optim.sgd(0.1, momentum=0.5).scaled(0.5)}
    loss, penalty = dn.losses.huber(delta=0.5), dn.losses.l2(0.01)
    trainer = dn.Trainer(_model(), loss, optimizers, clip_norm=1.0, penalty=penalty)
    trainer.fit(X, Y, batch_size=5, on_epoch=trainer.inspector(X, Y), progress=False)
    return trainer


def _go_on(learner):
    results = {"history": dict(learner.history), "updates": learner.updates}
    return results | {"loss": learner.step(X, Y), "weights": learner.model.get_weights()}


def _estimators():
    options = {"hidden_layer_sizes": 4, "max_iter": 3, "random_state": 0}
    return [
        dunnock.sklearn.MLPClassifier(**options).fit(X, LABELS),
        dunnock.sklearn.MLPRegressor(solver="sgd", **options).fit(X, Y),
    ]


def _estimates(estimators):
    classifier, regressor = estimators
    found = {"classes": classifier.predict_proba(X), "values": regressor.predict(X)}
    found["classes after an epoch"] = classifier.partial_fit(X, LABELS).predict_proba(X)
    return found | {"values after an epoch": regressor.partial_fit(X, Y).predict(X)}


def _optimizers():
    optim = dn.optim
    found = [
        optim.adagrad(optim.step_decay(0.1, 1), weight_decay=0.1),
        optim.rmsprop(optim.exponential_decay(0.1, 0.5), momentum=0.5, centered=True),
        optim.adam(0.1),
    ]
    with tempfile.TemporaryDirectory() as folder:
        solver, net = Path(folder, "solver.prototxt"), Path(folder, "net.prototxt")
        net.write_text(NET)
        for kind in ("SGD", "AdaDelta", "Adam"):
            solver.write_text(f'{SOLVER} type: "{kind}"')
            found.append(dn.caffe.optimizer(solver, net))
    return found


def _steps(optimizers):
    found = {}
    for number, optimizer in enumerate(optimizers):
        model = dn.Model(nn.Dense(2, init=waves(3, 2), name="a"), dn.Input(3), backend="numpy")
        trainer = dn.Trainer(model, dn.caffe.euclidean_loss, optimizer, penalty=dn.losses.l1(0.1))
        found[str(number)] = [trainer.step(X, Y) for _ in range(3)]
    return found


def _networks():
    init, rows = nn.init, X - 1
    dense = nn.Sequential(
        nn.Standardize(rows),
        nn.Residual(nn.Dense(3, init=init.scaled(init.uniform(0.5), 2)), nn.GaussianNoise(0.1)),
        nn.LayerNorm(),
        _model().as_layer(),
    )
    images = nn.Sequential(
        *(nn.RandomCrop(1), nn.RandomFlip(), nn.ZeroPad2d(1), nn.Upsample2d(2)),
        *(nn.Conv2d(2, 3, init=init.normal(0.3)), nn.MaxPool2d(2), nn.AveragePool2d(2)),
        nn.resnet(8, classes=2, width=2),
    )
    steps = nn.Sequential(
        *(nn.Embedding(3, 2), nn.Conv1d(2, 2, padding="causal"), nn.Upsample1d(2), nn.MaxPool1d(2)),
        nn.Bidirectional(nn.RNN(2, activation="relu"), nn.LSTM(2, layer_norm=True)),
        nn.Final(nn.Reverse(nn.GRU(2, reset_before=True))),
    )
    ids = dn.Input((), dtype="int32", sequence=True)
    return {
        "dense": (dense, dn.Input(3)),
        "images": (images, dn.Input((4, 4, 1))),
        "steps": (steps, ids),
    }


def _outputs(networks):
    return {
        name: dn.Model(net, inputs, seed=0, backend="numpy").predict(cases.batch_for(inputs))
        for name, (net, inputs) in networks.items()
    }


def _later_networks():
    """The layers that 0.2.0 adds."""
    images = nn.Sequential(
        *(nn.ReflectPad2d(1), nn.ConvTranspose2d(4, 2, stride=2), nn.GroupNorm(2)),
        *(nn.AdaptiveAveragePool2d(2), nn.Frozen(nn.Dense(2)), nn.RMSNorm()),
    )
    sound = nn.Sequential(
        nn.MelSpectrogram(8000, window=2, hop=1, bands=2, log=False),
        *(nn.ConvTranspose1d(4, 2), nn.TransformerBlock(2, 3, window=2, rotary=True)),
        *(nn.Attention(1), nn.AdaptiveAveragePool1d(2), nn.ReflectPad1d(1)),
    )
    return {"images": (images, dn.Input((3, 3, 1))), "sound": (sound, dn.Input((), sequence=True))}


def _sparse_trainer():
    net = nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.Dense(2))
    model = dn.Model(net, dn.Input((), dtype="int32"), seed=0, precision="bfloat16")
    trainer = dn.Trainer(model, dn.losses.mse, dn.optim.adam(dn.optim.on_plateau(0.1)))
    trainer.fit(LABELS, Y, epochs=2, batch_size=5, progress=False)
    return trainer


def _ensemble_trainer():
    members = nn.Ensemble(nn.Sequential(nn.Dense(4), dn.gelu, nn.Dropout(0.25), nn.Dense(2)), 3)
    model = dn.Model(nn.Sequential(members, nn.Flatten(), nn.Dense(2)), dn.Input(3), seed=0)
    return _fitted(dn.Trainer(model, dn.losses.mse, dn.optim.adam(0.1)))


def _values():
    trainer = _trainer()
    return {
        "ragged": dn.Ragged([waves(n, 2) for n in cases.LENGTHS]),
        "moments": dn.Moments(X),
        "history": trainer.history,
        "profile": trainer.model.profile(X, seconds=0),
        "summary": trainer.model.summary(),
        "metric": dn.metrics.OnArrays(dn.decoding.edit_distance),
        "errors": [dn.ShapeError("shape"), dn.FileFormatError("file")],
    }


def _contents(values):
    return {
        "ragged": values["ragged"][::-1],
        "moments": values["moments"].scaling(),
        "history": dict(values["history"]),
        "inspection": values["history"].inspections[1]["0"]["weights"].variance,
        "profile": len(values["profile"].kernels),
        "summary": str(values["summary"]),
        "metric": values["metric"].count("abc", "ab"),
        "errors": [str(error) for error in values["errors"]],
    }


def _same_objects(names):
    present = public_names()
    return {name: value is present[name] for name, value in names.items()}


# What to pickle, and what to compute from it once it is unpickled.
PICKLES = {
    "model": (lambda: _trainer().model, lambda model: model.predict(X)),
    "trainer": (_trainer, _go_on),
    "hessian_free": (lambda: _fitted(cases.hessian_free("native", seed=0)), _go_on),
    "objective": (
        lambda: dn.Objective(_model(), dn.losses.mse, penalty=dn.losses.l1(0.1)),
        lambda objective: objective.gradient(X, Y),
    ),
    "estimators": (_estimators, _estimates),
    "optimizers": (_optimizers, _steps),
    "networks": (_networks, _outputs),
    "values": (_values, _contents),
    "names": (public_names, _same_objects),
    "later_networks": (_later_networks, _outputs),
    "sparse_trainer": (_sparse_trainer, lambda each: [each.step(LABELS, Y) for _ in range(2)]),
    "quantized": (lambda: _model().quantize(X), lambda model: model.predict(X)),
    "ensemble_trainer": (_ensemble_trainer, _go_on),
    "byte_input": (
        lambda: _model().quantize(X).with_byte_input(-128, 1 / 128),
        lambda model: model.predict(np.arange(0, 240, 20, dtype=np.uint8).reshape(4, 3)),
    ),
    "table_estimator": (
        lambda: dunnock.sklearn.TableClassifier(epochs=2).fit(X, LABELS),
        lambda estimator: estimator.predict_proba(X),
    ),
}


def unpickled_results(path):
    return cases.plain(PICKLES[path.stem][1](pickle.loads(path.read_bytes())))


def stream_model():
    net = nn.Sequential(nn.Conv1d(2, 3, dilation=2, padding="causal"), nn.LSTM(3), nn.GRU(2))
    return dn.Model(lambda x: dn.mean_steps(net(x)), dn.Input(3, sequence=True), seed=0)


def train_on_table(folder):
    """`dunnock train` with its default settings and a checkpoint, and its predictions."""
    size = waves(60) * 3
    rows = (f"{x:.3f},{'abc'[n % 3]},{100 + 10 * x + n % 3:.3f}" for n, x in enumerate(size))
    (folder / "table.csv").write_text("\n".join(["size,kind,price", *rows]))
    files = {"--output": "model.safetensors", "--checkpoint": "table.checkpoint"}
    arguments = [each for flag, name in files.items() for each in (flag, str(folder / name))]
    with contextlib.redirect_stdout(io.StringIO()):
        status = main(
            ["train", str(folder / "table.csv"), "--target", "price", "--quiet", *arguments]
        )
    return status or dunnock.tables.predict(folder / "model.safetensors", folder / "table.csv")


def _interrupted_table_run(folder):
    """Ctrl-C falls after the third checkpoint. Gives the predictions of the resumed run."""
    with tempfile.TemporaryDirectory() as temporary:
        save = dn.Trainer.checkpoint

        def interrupted(trainer, path):
            save(trainer, path)
            if trainer.history.epochs == 3:
                raise KeyboardInterrupt

        with mock.patch.object(dn.Trainer, "checkpoint", interrupted):
            assert train_on_table(Path(temporary)) == 130
        shutil.copy(Path(temporary, "table.checkpoint"), folder)
        return train_on_table(Path(temporary))


def write(folder):
    folder.mkdir()

    def record(name, results):
        (folder / f"{name}.json").write_text(json.dumps(cases.plain(results)) + "\n")

    for name, (make, _) in PICKLES.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(make()))
        record(name, unpickled_results(folder / f"{name}.pickle"))
    stream = stream_model().stream()
    for x in X[:6]:
        stream(x)
    record("stream", {"state": stream.get_state(), "next": np.array([stream(x) for x in X[6:9]])})
    record("table", _interrupted_table_run(folder))
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in signatures().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write(cases.FOLDER / f"release-{dn.__version__}")
