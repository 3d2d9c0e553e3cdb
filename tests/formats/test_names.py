"""Names are data: any text survives every file, and none reaches generated code."""

import pickle

import numpy as np
import pytest
from support import assert_close, assert_identical, peer

import dunnock as dn
from dunnock import nn

ODD = [
    "\"double\" 'single'",
    "new\nline\r\ttab",
    "nul\0after",
    "back\\slash\\",
    "*/ #error /* ??/",
    "%0 %s @llvm.trap() {} {0} $x ;",
    "../a/b/",
    "best/run/weights/",
    ".a.b..0.",
    "[a-z]*?",
    "🐦 表 שלום e\u0301\u2028",
    " ",
]
EVERYTHING = "".join(ODD)
STEPS = [np.sin(np.arange(2 * length)).reshape(length, 2) for length in (3, 1, 2)]
CONTEXT = np.cos(np.arange(6)).reshape(3, 2)


class Gain(nn.Layer):
    def forward(self, x):
        return x * self.weight(self.name, x.shape[1:], 1.5)


def named_model(name, *, sequence=True, backend="numpy"):
    """A model in which everything that can have a name has one made from `name`."""
    a, b = name, name + "2"
    first = nn.RNN(2, name=a) if sequence else nn.Dense(2, name=a)
    norm, gain = nn.BatchNorm(name=name + "3"), Gain(name=b)

    def net(**inputs):
        hidden = first(inputs[a])
        return {a: hidden, b: gain(norm(dn.last_step(hidden) if sequence else hidden)) + inputs[b]}

    inputs = {a: dn.Input(2, sequence=sequence), b: dn.Input(2)}
    model = dn.Model(net, inputs, seed=0, backend=backend)
    model.set_scaling(input={b: (1, 2)}, output={b: (3, 0.5)})
    model.metadata = {name: [name, {name: name}]}
    return model, {a: STEPS if sequence else CONTEXT[::-1], b: CONTEXT}


def assert_same_names(other, model, x):
    assert (other.inputs, other.metadata) == (model.inputs, model.metadata)
    assert list(other.predict(x)) == list(model.predict(x))
    assert_close(other.predict(x), model.predict(x))
    assert other.get_weights().keys() == model.get_weights().keys()


@pytest.mark.parametrize("name", ODD)
def test_names_survive_saving(name, tmp_path):
    model, x = named_model(name)
    model.save(tmp_path / "model.safetensors")
    loaded = dn.load(tmp_path / "model.safetensors", backend="numpy")
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        assert_same_names(other, model, x)
        assert list(other.activations(x)) == list(model.activations(x))
        assert_identical(other.get_scaling(), model.get_scaling())


@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize("second_order", [False, True])
def test_names_survive_checkpoints(name, second_order, tmp_path):
    def fitted(*epochs, checkpoint=None):
        for count in epochs:
            model, x = named_model(name, sequence=False)
            loss = lambda output, y: dn.losses.mse(output[name + "2"], y)  # noqa: E731
            learner = (
                dn.HessianFree(model, loss, cg_iterations=2)
                if second_order
                else dn.Trainer(model, loss, dn.optim.adam(0.1))
            )
            options = {"patience": 2, "tag": name, "progress": False}
            history = learner.fit(x, CONTEXT, epochs=count, checkpoint=checkpoint, **options)
        assert history.tag == name
        return model.get_weights()

    assert_identical(fitted(1, 2, checkpoint=tmp_path / "run.safetensors"), fitted(2))


@pytest.mark.parametrize("name", [*ODD, "input", "output", "add", "lengths"])
@pytest.mark.parametrize("sequence", [False, True])
def test_names_survive_onnx(name, sequence, tmp_path):
    model, x = named_model(name, sequence=sequence)
    model.save(tmp_path / "model.onnx")
    peer("onnx").checker.check_model(str(tmp_path / "model.onnx"), full_check=True)
    assert_same_names(dn.load(tmp_path / "model.onnx", backend="numpy"), model, x)


def test_onnx_runtime_runs_a_model_with_odd_names(tmp_path):
    model, x = named_model(EVERYTHING, sequence=False)
    model.save(tmp_path / "model.onnx")
    session = peer("onnxruntime").InferenceSession(str(tmp_path / "model.onnx"))
    feed = {name: value.astype("float32") for name, value in x.items()}
    assert_close(session.run(None, feed), model.predict(x))


@pytest.mark.parametrize("sequence", [False, True])
def test_names_change_no_code_header_or_kann_file(sequence, tmp_path):
    def generated(name, folder):
        model, x = named_model(name, sequence=sequence, backend="native")
        folder.mkdir()
        model.export(folder / "net.o", name="net")
        if not sequence:
            model.save(folder / "net.kan")  # It has no place for names.
        trainer = dn.Trainer(model, lambda y, _: y[name + "2"].sum(-1), dn.optim.adam())
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        return files, model.explain("llvm"), trainer.explain(x, form="llvm")

    assert generated(EVERYTHING, tmp_path / "odd") == generated("plain", tmp_path / "plain")


def test_onnx_keeps_inputs_with_like_names_apart(tmp_path):
    def net(**inputs):
        return sum(map(dn.sum_steps, inputs.values()))

    model = dn.Model(
        net, dict.fromkeys(["a b", "a_b"], dn.Input(2, sequence=True)), backend="numpy"
    )
    model.save(tmp_path / "model.onnx")
    x = {"a b": STEPS, "a_b": STEPS[::-1]}
    assert_close(dn.load(tmp_path / "model.onnx", backend="numpy").predict(x), model.predict(x))


def test_onnx_keeps_a_weight_frozen_that_is_named_as_an_input(tmp_path):
    class Shift(nn.Layer):
        def forward(self, x):
            return {"y": x + self.weight("x", 2, 1.0, trainable=False), "nothing": None}

    dn.Model(Shift(), {"x": dn.Input(2)}).save(tmp_path / "model.onnx")
    loaded = dn.load(tmp_path / "model.onnx")
    assert (len(loaded.get_weights()), loaded.get_flat().size) == (1, 0)


@pytest.mark.parametrize("name", [*ODD, "conv/3x3", "/top", "a/./b"])
def test_caffe_weights_keep_a_name_or_refuse_it(name, tmp_path):
    escaped = "".join(f"\\{byte:03o}" for byte in name.encode())
    net, weights = tmp_path / "net.prototxt", tmp_path / "weights.h5"
    net.write_text(
        f"""input: "x" input_shape {{ dim: 1 dim: 2 }}
        layer {{ name: "{escaped}" type: "InnerProduct" bottom: "x" top: "y"
                 inner_product_param {{ num_output: 1 weight_filler {{ type: "xavier" }} }} }}"""
    )
    model = dn.load(net)
    if "\0" in name or "/" in name:
        with pytest.raises(ValueError, match="as another path"):
            model.save(weights)
    else:
        model.save(weights)
        loaded = dn.load(net, weights=weights).get_weights()
        assert_identical(loaded[name + ".weight"], model.get_weights()[name + ".weight"])


def test_dots_never_make_two_things_one():
    class Shift(nn.Layer):
        def forward(self, x, weight):
            return x + self.weight(weight, 2)

    with pytest.raises(ValueError, match=r"Two different layers have a weight named 'a\.b\.c'"):
        dn.Model(lambda x: Shift(name="a")(x, "b.c") + Shift(name="a.b")(x, "c"), dn.Input(2))
    model = dn.Model(lambda x: {"a.b": x, "a": {"b": -x}}, dn.Input(2))
    with pytest.raises(ValueError, match=r"Two outputs go by 'a\.b'"):
        model.set_scaling(output={"a.b": (0, 2)})


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx"])
def test_a_name_that_is_not_unicode_is_refused(suffix, tmp_path):
    with pytest.raises(ValueError, match="surrogate"):
        named_model("half \ud83d")[0].save(tmp_path / f"model{suffix}")
    assert not list(tmp_path.iterdir())
