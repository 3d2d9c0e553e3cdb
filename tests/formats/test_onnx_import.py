"""Imports against PyTorch, and against ONNX Runtime for what ONNX's own tests leave out."""

import itertools

import numpy as np
import pytest
from support import assert_close, peer, sequences

import dunnock as dn

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch's exporters have a lot to say.
both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "dynamo"])


def module(forward, **parts):
    nn = peer("torch").nn
    net = type("Net", (nn.Module,), {"forward": lambda self, x: forward(self, x)})()
    for name, part in parts.items():
        net.add_module(name, part)
    return net.eval()


def imported(net, example, path, dynamo=False, dynamic=None, backend="numpy", **options):
    torch = peer("torch")
    if dynamic and dynamo:
        options["dynamic_shapes"] = ({a: torch.export.Dim(name) for a, name in dynamic.items()},)
    elif dynamic:
        options["dynamic_axes"] = {"x": dynamic}
    file, inputs = path / "net.onnx", (torch.as_tensor(example),)
    torch.onnx.export(net, inputs, file, dynamo=dynamo, input_names=["x"], verbose=False, **options)
    return dn.load(file, backend=backend)


def in_torch(net, x):
    return net(peer("torch").as_tensor(x)).detach().numpy()


@pytest.fixture
def nn():
    peer("torch").manual_seed(0)
    return peer("torch").nn


@pytest.fixture
def draw(rng):
    return lambda *shape: rng.standard_normal(shape).astype("float32")


@both_exporters
@pytest.mark.parametrize("batch", [1, 3])
def test_mlp_with_a_fixed_batch_takes_any_and_trains(nn, draw, tmp_path, dynamo, batch):
    layers = nn.Flatten(), nn.Linear(6, 80), nn.GELU(), nn.LayerNorm(80), nn.Linear(80, 3)
    net, x, y = nn.Sequential(*layers).eval(), draw(5, 2, 3), draw(5, 3)
    model = imported(net, draw(batch, 2, 3), tmp_path, dynamo, backend="native")
    assert (tmp_path / "net.onnx.data").exists() == dynamo
    assert_close(model.predict(x), in_torch(net, x))

    torch = peer("torch")
    nn.functional.mse_loss(net(torch.tensor(x)), torch.tensor(y)).backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1, momentum=0)).step(x, y)
    model.save(tmp_path / "net.safetensors")
    assert_close(dn.load(tmp_path / "net.safetensors").predict(x), in_torch(net, x))


def resnet(nn):
    def unit(inputs, outputs, size, stride=1):
        norm = nn.BatchNorm2d(outputs)
        for value in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
            value.uniform_(0.5, 1.5)
        return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm)

    def forward(self, x):
        x = self.stem(x)
        x = (self.first(x) + x).relu()
        return self.head((self.second(x) + self.shortcut(x)).relu())

    return module(
        forward,
        stem=nn.Sequential(unit(3, 8, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        first=nn.Sequential(unit(8, 8, 3), nn.ReLU(), unit(8, 8, 3)),
        second=nn.Sequential(unit(8, 16, 3, 2), nn.ReLU(), unit(16, 16, 3)),
        shortcut=unit(8, 16, 1, 2),
        head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)),
    )


@both_exporters
def test_resnet_has_one_transpose(nn, draw, tmp_path, dynamo):
    net, x = resnet(nn), draw(3, 3, 24, 20)
    model = imported(net, x[:2], tmp_path, dynamo, {0: "batch"}, "native")
    assert_close(model.predict(x), in_torch(net, x))
    nodes = model.internals.blueprint.graph.nodes
    moved = [n.shape[1:] for n in nodes if n.op.name == "transpose" and n.rows]
    assert [shape for shape in moved if sum(n > 1 for n in shape) > 1] == [(24, 20, 3)]


def test_batch_norm_trains_as_in_torch(nn, draw, tmp_path):
    net, x = nn.Sequential(nn.BatchNorm1d(3), nn.Conv1d(3, 2, 2)).eval(), draw(4, 3, 5)
    model = imported(net, x, tmp_path)
    loss = dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1)).step(x, np.zeros((4, 2, 4)))
    assert loss == pytest.approx((in_torch(net.train(), x) ** 2).mean(), rel=1e-5)
    assert_close(model.get_weights()["0.running_var"], net[0].running_var.numpy())


@both_exporters
@pytest.mark.slow
def test_two_bidirectional_lstm_layers(nn, rng, draw, tmp_path, dynamo):
    lstm = nn.LSTM(5, 6, 2, bidirectional=True, batch_first=True)
    net = module(lambda s, x: s.head(s.lstm(x)[0]), lstm=lstm, head=nn.Linear(12, 3))
    model = imported(net, draw(2, 4, 5), tmp_path, dynamo, {0: "batch", 1: "time"}, "native")
    x = [each.astype("float32") for each in sequences(rng, [6, 1, 3], 5)]
    assert_close(model.predict(x), np.concatenate([in_torch(net, each[None])[0] for each in x]))


@pytest.mark.parametrize("dynamic", [None, {0: "time"}, {1: "batch"}, {0: "time", 1: "batch"}])
def test_time_major_input_gets_its_samples_first(nn, draw, tmp_path, dynamic):
    net = module(lambda s, x: s.gru(x)[1].transpose(0, 1), gru=nn.GRU(5, 6, 2, bidirectional=True))
    model, x = imported(net, draw(7, 1, 5), tmp_path, dynamic=dynamic), draw(7, 3, 5)
    assert_close(model.predict(list(x.swapaxes(0, 1))), in_torch(net, x))


def test_a_text_model_works_along_dynamic_time(nn, rng, tmp_path):
    def forward(self, x):
        y, h = self.rnn(self.convolution(self.table(x).transpose(1, 2)).transpose(1, 2))
        attended = (self.score(y).softmax(1).transpose(1, 2) @ y)[:, 0]
        return y[:, -1] + h[-1] + y[:, 1:].mean(1) + y.sum(1) / x.shape[1] + attended

    parts = {"table": nn.Embedding(9, 4), "convolution": nn.Conv1d(4, 5, 3, 2, 1)}
    net = module(forward, rnn=nn.RNN(5, 6, batch_first=True), score=nn.Linear(6, 1), **parts)
    x = [rng.integers(9, size=length) for length in (8, 3, 5)]
    model = imported(net, np.ones((2, 6), "int64"), tmp_path, dynamic={0: "batch", 1: "time"})
    assert_close(model.predict(x), np.concatenate([in_torch(net, each[None]) for each in x]))


@pytest.mark.parametrize("dynamic", [None, {0: "batch"}, {0: "batch", 1: "time"}])
def test_steps_may_be_merged_with_the_batch(nn, draw, tmp_path, dynamic):
    def forward(self, x):
        return self.head(self.rnn(x)[0].reshape(-1, 6)).view(x.size(0), x.size(1), -1).mean(1)

    net = module(forward, rnn=nn.GRU(3, 6, batch_first=True), head=nn.Linear(6, 2))
    model, x = imported(net, draw(2, 5, 3), tmp_path, dynamic=dynamic), draw(3, 5, 3)
    assert_close(model.predict(x), in_torch(net, x))


def test_a_spectrogram_has_time_first_in_each_sequence(nn, draw, tmp_path):
    def forward(self, x):
        return self.pool(self.convolution(x).flatten(1, 2)).transpose(1, 2)

    pool = nn.AvgPool1d(3, 1, 1, count_include_pad=False)
    net = module(forward, convolution=nn.Conv2d(1, 4, (2, 3), 2, 1), pool=pool)
    model = imported(net, draw(2, 1, 6, 7), tmp_path, dynamic={0: "batch", 3: "time"})
    x = draw(3, 1, 6, 9)
    assert_close(model.predict(np.moveaxis(x, 3, 1)), np.concatenate(in_torch(net, x)))


def test_an_import_can_be_streamed_and_inspected(nn, draw, tmp_path):
    parts = {"rnn": nn.LSTM(3, 4, batch_first=True), "head": nn.Linear(4, 2)}
    net, x = module(lambda self, x: self.head(self.rnn(x)[0]), **parts), draw(1, 5, 3)
    model = imported(net, x, tmp_path, dynamic={0: "batch", 1: "time"})
    stream = model.stream()
    assert_close(np.stack([stream(step) for step in x[0]]), in_torch(net, x)[0])
    assert_close(model.activations(x)["head"], in_torch(net, x)[0])


@pytest.mark.parametrize("ending", ["Softmax", "Sigmoid"])
def test_logits(nn, draw, tmp_path, ending):
    net, x = nn.Sequential(nn.Linear(3, 4), getattr(nn, ending)()), draw(2, 3)
    imported(net, x, tmp_path)
    model = dn.load(tmp_path / "net.onnx", logits=True, backend="numpy")
    assert_close(model.predict(x), in_torch(net[0], x))


def test_a_first_axis_that_is_no_batch_stays_in_the_sample(draw, tmp_path):
    net, x = module(lambda self, x: x.T @ x), draw(2, 4, 3)
    model = imported(net, x[0], tmp_path)
    assert_close(model.predict_one(x[0]), in_torch(net, x[0]))
    assert_close(model.predict(x)[1], in_torch(net, x[1]))


RECURRENT = [
    ("RNN", 1, {"clip": 0.5}),
    ("GRU", 3, {"linear_before_reset": 0}),
    ("GRU", 3, {"linear_before_reset": 1}),
    ("LSTM", 4, {}),
    ("LSTM", 4, {"input_forget": 1, "clip": 0.7}),
]


@pytest.mark.parametrize(
    ("kind", "direction", "time"),
    [*itertools.product(RECURRENT, ["forward", "reverse", "bidirectional"], ["time", 5])],
    ids=str,
)
def test_unequal_lengths_match_onnx_runtime(kind, direction, time, draw, tmp_path):
    onnx, (op, gates, attributes) = peer("onnx"), kind
    count, declare = 1 + (direction == "bidirectional"), onnx.helper.make_tensor_value_info
    shapes = {"w": (gates * 3, 4), "r": (gates * 3, 3), "b": (gates * 6,)}
    extra = ["h", "p"] if op == "LSTM" else []  # The initial memory, and the peepholes.
    stored = {name: draw(count, *shape) for name, shape in shapes.items()}
    outputs = ["y", "last", "memory"][: 2 + bool(extra)]
    names = ["x", *stored, "lengths", "h", *extra]
    stored |= {"p": draw(count, 9)} if extra else {}
    node = onnx.helper.make_node(
        op, names, outputs, hidden_size=3, direction=direction, **attributes
    )
    inputs = [
        declare("x", 1, [time, "n", 4]),
        declare("lengths", 6, ["n"]),
        declare("h", 1, [count, "n", 3]),
    ]
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in stored.items()]
    graph = onnx.helper.make_graph(
        [node], "g", inputs, [declare(y, 1, None) for y in outputs], weights
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "m.onnx"
    )

    x = {"x": draw(5, 4, 4), "lengths": np.int32([3, 5, 0, 1]), "h": draw(count, 4, 3)}
    y, *states = peer("onnxruntime").InferenceSession(tmp_path / "m.onnx").run(None, x)
    model = dn.load(tmp_path / "m.onnx", backend="native" if count == 2 and time != 5 else "numpy")
    ours = model.predict(x | {name: list(x[name].swapaxes(0, 1)) for name in "xh"})
    y = y.transpose(2, 0, 1, 3)
    assert_close(ours["y"], y if time == 5 else y.reshape(20, count, 3))
    assert_close([ours[name] for name in outputs[1:]], [h.swapaxes(0, 1) for h in states])


@pytest.mark.parametrize("kind", ["GPT", "TemporalConvolutions"])
def test_causal_models_over_dynamic_time_stream(nn, rng, draw, tmp_path, kind):
    net, text = getattr(peer("formats.pytorch.torch_modules"), kind)().eval(), kind == "GPT"
    x, axis = (rng.integers(11, size=(2, 9)), 1) if text else (draw(2, 3, 9), 2)
    model = imported(net, x.take(range(6), axis), tmp_path, dynamic={0: "batch", axis: "time"})
    steps, expected = (np.moveaxis(each, axis, 1) for each in (x, in_torch(net, x)))
    assert_close(model.predict(steps), np.concatenate(expected))
    stream = model.stream()
    assert_close(np.stack([stream(step) for step in steps[0]]), expected[0])


def test_heads_may_be_merged_with_a_dynamic_batch(nn, rng, tmp_path):
    net, x = peer("formats.pytorch.torch_modules").Encoder().eval(), rng.integers(3, size=(3, 6))
    assert_close(imported(net, x[:2], tmp_path, dynamic={0: "batch"}).predict(x), in_torch(net, x))
