import json
import math
import pickle
import shutil

import numpy as np
import pytest
from support import assert_close, assert_identical, lowered_nodes, peer, shared

import dunnock as dn
from dunnock import nn
from dunnock.ops.shapes import Transpose

GOLDEN = ["biped_llc_actor", "biped_soccer_actor", "synthetic_biped_terrain", "synthetic_dog_mace3"]


def golden(name, net="net.prototxt", **options):
    folder = shared(f"data/caffe/{name}")
    model = dn.load(folder / net, weights=folder / "model.h5", **options)
    return folder, model, dict(np.load(folder / "reference.npz"))


def stored(path):
    with peer("h5py").File(path) as file:
        return {
            f"{name}/{n}": x[()] for name, group in file["data"].items() for n, x in group.items()
        }


def layer(name, kind, bottoms, settings="", tops=None):
    ends = [f'bottom: "{each}"' for each in bottoms.split()]
    ends += [f'top: "{each}"' for each in (tops or name).split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(ends)} {settings} }}\n'


def dense(name, bottom, units, settings="", blocks=""):
    fillers = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" }'
    settings = f"{blocks} inner_product_param {{ num_output: {units} {settings or fillers} }}"
    return layer(name, "InnerProduct", bottom, settings)


@pytest.fixture
def write(tmp_path):
    def write(shape, *layers):
        dims = " ".join(f"dim: {n}" for n in (1, *shape))
        text = f'input: "x" input_shape {{ {dims} }}\n' + "".join(layers)
        (tmp_path / "net.prototxt").write_text(text)
        return tmp_path / "net.prototxt"

    return write


@pytest.mark.parametrize(
    ("name", "net"), [*((name, "net.prototxt") for name in GOLDEN), (GOLDEN[3], "train.prototxt")]
)
def test_golden_outputs(name, net):
    folder, model, data = golden(name, net)
    scale = np.array(json.loads((folder / "model_scale.txt").read_text())["OutputScale"])
    y = model.predict(data["x"])
    assert y.shape == data["y"].shape
    assert (abs(y - data["y"]) * scale).max() < 1e-4


@pytest.mark.parametrize("name", GOLDEN)
def test_weights_and_scales_are_written_back(name, tmp_path):
    dtype = "float64" if "dog" in name else "float32"
    folder, model, data = golden(name, dtype=dtype, backend="numpy")
    model.save(tmp_path / "model.safetensors")
    for suffix in ("h5", "prototxt"):
        dn.load(tmp_path / "model.safetensors").save(tmp_path / f"new.{suffix}")
    original, written = stored(folder / "model.h5"), stored(tmp_path / "new.h5")
    assert original.keys() == written.keys()
    assert_identical(written, original)
    scales = (
        json.loads(p.read_text()) for p in (folder / "model_scale.txt", tmp_path / "new_scale.txt")
    )
    for before, after in zip(*(each.values() for each in scales), strict=True):
        np.testing.assert_allclose(after, before, rtol=1e-7 * (dtype == "float32"))
    again = dn.load(
        tmp_path / "new.prototxt", weights=tmp_path / "new.h5", dtype=dtype, backend="numpy"
    )
    assert_close(again.predict(data["x"]), model.predict(data["x"]))


def test_scale_files_are_optional(tmp_path):
    folder, model, data = golden(GOLDEN[2], backend="numpy")
    net, weights = folder / "net.prototxt", shutil.copy(folder / "model.h5", tmp_path)
    scales = {
        k: np.array(v) for k, v in json.loads((folder / "model_scale.txt").read_text()).items()
    }
    normalised = (data["x"] + scales["InputOffset"]) * scales["InputScale"]
    bare = dn.load(net, weights=weights, backend="numpy").predict(normalised)
    assert_close(bare / scales["OutputScale"] - scales["OutputOffset"], data["y"], 1e-4)
    (tmp_path / "part.txt").write_text(json.dumps({"OutputOffset": [1] * 5}))
    shifted = dn.load(net, weights=weights, scale=tmp_path / "part.txt", backend="numpy")
    assert_close(shifted.predict(normalised), bare - 1)
    assert model.activations(data["x"])["terr_conv0"].shape == (16, 16, 8, 9)
    assert model.get_weights()["ip0.weight"].shape == (31, 48)


def test_image_layers_match_pytorch(write, rng, tmp_path, executables):
    torch = peer("torch")
    functional = torch.nn.functional
    fill = 'weight_filler { type: "msra" } bias_filler { type: "uniform" }'
    pool = "pooling_param {{ pool: {} kernel_size: 3 stride: 2 pad: {} }}".format
    net = write(
        (2, 14, 15),
        layer("a", "Convolution", "x", f"""convolution_param {{ num_output: 4
            kernel_size: 3 pad: 1 {fill} }}"""),
        layer("leaky", "ReLU", "a", "relu_param { negative_slope: 0.1 }", tops="a"),
        layer("b", "Pooling", "a", pool("MAX", 0)),
        layer("c", "Convolution", "b", f"""convolution_param {{ num_output: 6 group: 2 dilation: 2
            kernel_h: 2 kernel_w: 3 pad_h: 1 pad_w: 3 stride_h: 1 stride_w: 2 {fill} }}"""),
        layer("d", "TanH", "c"),
        layer("e", "Sigmoid", "c"),
        layer("f", "Eltwise", "d e", "eltwise_param { coeff: 2 coeff: -1 }"),
        layer("g", "Eltwise", "f d", "eltwise_param { operation: MAX }"),
        layer("h", "Concat", "g e"),
        layer("drop", "Dropout", "h", "include { phase: TRAIN }", tops="h"),
        layer("i", "Pooling", "h", pool("AVE", 1)),
        layer("map", "Softmax", "i"),
        layer("j", "Pooling", "i", "pooling_param { pool: AVE global_pooling: true }"),
        dense("k", "j", 3, f"transpose: true {fill}"),
        layer("classes", "Softmax", "k"),
    )  # fmt: skip
    model, x = dn.load(net, seed=0), rng.normal(size=(3, 2, 14, 15)).astype("float32")
    model.save(tmp_path / "model.h5")
    w = {k: torch.tensor(v) for k, v in stored(tmp_path / "model.h5").items()}
    a = functional.leaky_relu(
        functional.conv2d(torch.tensor(x), w["a/0"], w["a/1"], padding=1), 0.1
    )
    b = functional.max_pool2d(a, 3, 2, ceil_mode=True)
    c = functional.conv2d(b, w["c/0"], w["c/1"], (1, 2), (1, 3), 2, 2)
    h = torch.cat([torch.maximum(2 * c.tanh() - c.sigmoid(), c.tanh()), c.sigmoid()], 1)
    i = functional.avg_pool2d(h, 3, 2, 1, ceil_mode=True)
    logits = {"map": i, "classes": i.mean((2, 3)) @ w["k/0"] + w["k/1"]}
    assert_close(model.predict(x), [y.softmax(1).numpy() for y in logits.values()])
    again = dn.load(net, weights=tmp_path / "model.h5", logits=True, backend="numpy")
    assert_close(again.predict(x), [y.numpy() for y in logits.values()])
    # Only the input, the map and the flattened means change their layout.
    assert sum(isinstance(node.op, Transpose) for node in lowered_nodes(executables[0])) <= 3


@pytest.mark.parametrize("pool", ["MAX", "AVE"])
@pytest.mark.parametrize(("size", "stride", "pad"), [(3, 2, 0), (3, 2, 1), (2, 2, 1), (3, 3, 2)])
def test_pooling_rounds_up(pool, size, stride, pad, write, rng):
    settings = f"pooling_param {{ pool: {pool} kernel_size: {size} stride: {stride} pad: {pad} }}"
    x = rng.normal(size=(2, 2, 5, 6))
    y = dn.load(write(x.shape[1:], layer("y", "Pooling", "x", settings)), backend="numpy").predict(
        x
    )
    starts = [
        [s for s in range(-pad, n + pad - size + stride, stride) if s < n] for n in x.shape[2:]
    ]
    assert y.shape[2:] == tuple(map(len, starts))
    for (i, top), (j, left) in ((a, b) for a in enumerate(starts[0]) for b in enumerate(starts[1])):
        window = x[:, :, max(top, 0) : top + size, max(left, 0) : left + size]
        area = min(size, 5 + pad - top) * min(size, 6 + pad - left)
        assert_close(
            y[:, :, i, j], window.max((2, 3)) if pool == "MAX" else window.sum((2, 3)) / area
        )


def test_shapes_and_repeated_names(write, rng):
    net = write(
        (2, 3, 4),
        layer("a", "Reshape", "x", "reshape_param { shape { dim: 1 dim: 4 dim: 3 dim: 2 } }"),
        layer("a", "Slice", "a", tops="b c"),
        layer("d", "Reshape", "c", "reshape_param { axis: -3 shape { dim: -1 dim: 0 } }"),
        layer("d", "Tile", "d", "tile_param { axis: 2 tiles: 2 }", tops="e"),
        layer("output", "Flatten", "e", "flatten_param { end_axis: 2 }"),
    )
    x = rng.normal(size=(5, 2, 3, 4))
    expected = np.tile(x.reshape(5, 4, 3, 2)[:, 2:], (1, 1, 2, 1)).reshape(5, 12, 2)
    assert_close(dn.load(net, backend="numpy").predict(x), expected)


def test_dropout_acts_in_training(write):
    identity = "bias_term: false weight_filler { value: 1 }"
    drop = layer("y", "Dropout", "a", "dropout_param { dropout_ratio: 0.2 }")
    model, x = dn.load(write((1,), dense("a", "x", 500, identity), drop), seed=0), np.ones((8, 1))
    assert (model.predict(x) == 1).all()
    y = dn.Trainer(model, lambda y, _: y, dn.optim.sgd(0)).step(x, return_output=True)[1]
    assert list(np.unique(y)) == [0, 1.25]
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.03)


def test_fillers():
    net = shared(f"data/caffe/{GOLDEN[2]}/net.prototxt")
    weights = dn.load(net, seed=3).get_weights()
    assert_identical(dn.load(net, seed=3).get_weights(), weights)
    assert (dn.load(net).get_weights()["ip0.weight"] != weights["ip0.weight"]).any()
    bounds = {"terr_conv1": math.sqrt(3 / (16 * 4 * 4)), "ip0": math.sqrt(3 / 31), "output": 0.01}
    for name, bound in bounds.items():
        assert 0.9 * bound < abs(weights[f"{name}.weight"]).max() <= bound
        assert not weights[f"{name}.bias"].any()


def test_named_parameters_are_shared(write):
    blocks = 'param { name: "w" } param { name: "b" }'
    net = write((3,), dense("a", "x", 3, blocks=blocks), dense("y", "a", 3, blocks=blocks))
    model = dn.load(net, backend="numpy")
    w, b = model.get_weights().values()
    assert_close(model.predict(np.eye(3)), (w + b) @ w + b)


POLICIES = {
    "fixed": lambda i: 1,
    "step": lambda i: 0.5 ** (i // 2),
    "multistep": lambda i: 0.5 ** ((i >= 1) + (i >= 4)),
    "exp": lambda i: 0.5**i,
    "inv": lambda i: (1 + 0.5 * i) ** -0.75,
    "poly": lambda i: (1 - i / 5) ** 0.75,
    "sigmoid": lambda i: 1 / (1 + math.exp(-0.5 * (i - 2))),
}


def caffe_move(method, state, g, rate, count):
    v, u = state
    if method in ("SGD", "NESTEROV"):
        v[...] = 0.9 * v + rate * g
        return v if method == "SGD" else 0.9 * v + rate * g
    keep = {"ADAGRAD": 1, "RMSPROP": 0.99, "ADADELTA": 0.9, "ADAM": 0.999}[method]
    v[...] = keep * v + (1 - keep or 1) * g * g
    if method == "ADADELTA":
        move = g * np.sqrt((u + 1e-3) / (v + 1e-3))
        u[...] = 0.9 * u + 0.1 * move**2
        return rate * move
    if method == "ADAM":
        u[...] = 0.9 * u + 0.1 * g
        g = u * math.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    return rate * g / (np.sqrt(v) + 1e-3)


@pytest.mark.parametrize(
    ("method", "policy"),
    [("SGD", policy) for policy in POLICIES]
    + [(method, "inv") for method in ("NESTEROV", "ADAGRAD", "RMSPROP", "ADADELTA", "ADAM")],
)
def test_solvers_take_caffes_steps(method, policy, write, rng, tmp_path):
    blocks = "param { decay_mult: 3 } param { lr_mult: 2 decay_mult: 0 }"
    net = write((4,), dense("y", "x", 3, blocks=blocks))
    absolute = policy == "exp"
    spelled = 'type: "Nesterov"' if method == "NESTEROV" else f"solver_type: {method}"
    (tmp_path / "solver.prototxt").write_text(
        f"""{spelled} base_lr: 0.1 weight_decay: 0.01 lr_policy: "{policy}" gamma: 0.5 power: 0.75
        momentum: {0.9 * (method not in ("ADAGRAD", "RMSPROP"))} delta: 1e-3
        stepsize: 2 stepvalue: 1 stepvalue: 4 max_iter: 5
        regularization_type: "{"L1" if absolute else "L2"}" """
    )
    model = dn.load(net, dtype="float64", backend="native" if policy == "poly" else "numpy")
    optimizer = pickle.loads(pickle.dumps(dn.caffe.optimizer(tmp_path / "solver.prototxt", model)))
    trainer = dn.Trainer(model, dn.caffe.euclidean_loss, optimizer)
    w, b = model.get_weights().values()
    states = np.zeros((2, *w.shape)), np.zeros((2, *b.shape))
    for i in range(6):  # The last is at poly's rate of 0, where the velocity still counts.
        x, y, rate = rng.normal(size=(8, 4)), rng.normal(size=(8, 3)), 0.1 * POLICIES[policy](i)
        error = x @ w + b - y
        assert trainer.step(x, y) == pytest.approx((error**2).sum() / 16)
        pull = 0.03 * (np.sign(w) if absolute else w)
        w = w - caffe_move(method, states[0], x.T @ error / 8 + pull, rate, i + 1)
        b = b - caffe_move(method, states[1], error.mean(0), 2 * rate, i + 1)
        assert_close(model.get_weights(), (w, b))


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_solvers(name):
    folder, model, data = golden(name, dtype="float64", backend="numpy")
    lines = (line.split(":") for line in (folder / "solver.prototxt").read_text().splitlines())
    given = {key: float(rest[0]) for key, *rest in lines if key in ("base_lr", "weight_decay")}
    optimizer = dn.caffe.optimizer(folder / "solver.prototxt", folder / "net.prototxt")
    trainer = dn.Trainer(model, dn.caffe.euclidean_loss, optimizer)
    before, target = model.get_weights(), data["y"] + 1 / model.get_scaling()["output"][1]
    loss, flat = trainer.gradient(data["x"], target)
    assert loss == pytest.approx(target.shape[1] / 2, rel=1e-3)  # An error of 1, once normalised.
    trainer.apply_gradient(flat)
    for key, after in model.get_weights().items():
        gradient, flat = flat[: after.size], flat[after.size :]
        if not key.startswith("scaling"):
            decay = given["weight_decay"] * ("weight" in key or "conv" in key)
            move = (
                given["base_lr"] * (1 + ("bias" in key)) * (gradient + decay * before[key].ravel())
            )
            assert_close(after.ravel(), before[key].ravel() - move)


@pytest.mark.parametrize(
    "extra",
    [
        'test_state { stage: "train" } test_state: { phase: TEST level: 1 stage: "test" }',
        'train_state { stage: "train" }',
        'weights: "first.caffemodel" weights: "second.h5"',
        f"net_param {{ {dense('y', 'x', 1)} }}",
        f"train_net_param {{ {dense('y', 'x', 1)} }} test_net_param {{ }} test_net_param {{ }}",
    ],
    ids=lambda text: text.split()[0],
)
def test_settings_for_running_a_solver_change_no_step(extra, write, tmp_path):
    solver = tmp_path / "solver.prototxt"
    solver.write_text(f'base_lr: 0.25 lr_policy: "fixed" {extra}', encoding="utf-8-sig")
    model = dn.load(write((1,), dense("y", "x", 1, "bias_term: false")), backend="numpy")
    dn.Trainer(model, dn.caffe.euclidean_loss, dn.caffe.optimizer(solver, model)).step([[2]], [[3]])
    assert list(model.get_flat()) == [1.5]


def test_harmless_settings_of_a_net(write):
    settings = "num_output: 1 kernel_size: 2 force_nd_im2col: true weight_filler { value: 2 }"
    block = 'param { name: "w" share_mode: PERMISSIVE }'
    net = write(
        (1, 2, 2),
        "state { phase: TEST level: 0 }",
        layer("y", "Convolution", "x", f"{block} convolution_param {{ {settings} }}"),
        layer("loss", "EuclideanLoss", "y y", "loss_weight: 1"),
    )
    assert dn.load(net, backend="numpy").predict(np.ones((1, 1, 2, 2))).item() == 8


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (dense("fc/reduce", "x", 2), "'fc/reduce' as another path"),
        (dense("y", "x", 2) + layer("y", "ReLU", "y"), "'y' to a later layer"),
    ],
    ids=["slash", "repeated"],
)
def test_weights_that_caffe_would_not_find_are_not_written(layers, cause, write, tmp_path):
    model = dn.load(write((3,), layers))
    with pytest.raises(ValueError, match=cause):
        model.save(tmp_path / "model.h5")
    assert [path.name for path in tmp_path.iterdir()] == ["net.prototxt"]


def test_nested_groups_load_and_move_to_a_renamed_net(write, tmp_path):
    with peer("h5py").File(tmp_path / "old.h5", "w") as file:
        file["data/fc/a/0"], file["data/fc/a/1"] = [[1.0, 2.0]], [3.0]
    model = dn.load(write((2,), dense("fc/a", "x", 1)), weights=tmp_path / "old.h5")
    renamed = dn.load(write((2,), dense("fc_a", "x", 1), layer("fc/relu", "ReLU", "fc_a")))
    renamed.set_flat(model.get_flat())
    renamed.save(tmp_path / "new.h5")
    written = {name: x.tolist() for name, x in stored(tmp_path / "new.h5").items()}
    assert written == {"fc_a/0": [[1, 2]], "fc_a/1": [3]}


@pytest.mark.parametrize("name", ["new.h5", "new.prototxt"])
def test_a_quantised_model_is_refused(name, write, rng, tmp_path):
    model = dn.load(write((3,), dense("y", "x", 2)), backend="numpy")
    with pytest.raises(ValueError, match="Caffe can't express a quantised model"):
        model.quantize(rng.normal(size=(9, 3))).save(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('lr_policy: "cosine"', "not 'cosine'"),
        ('lr_policy: "step"', "needs a stepsize"),
        ('lr_policy: "fixed" type: "Lion"', "not 'Lion'"),
        ('lr_policy: "fixed" type: "AdaGrad" momentum: 0.9', "takes no momentum"),
        ('lr_policy: "fixed" clip_gradients: 5', "clip_norm"),
        ('lr_policy: "fixed" iter_size: 2', "iter_size"),
        ('lr_policy: "fixed" weight_decay: nan', "weight_decay"),
        ("warm_up: 3", "warm_up"),
    ],
)
def test_bad_solvers(text, cause, write, tmp_path):
    (tmp_path / "solver.prototxt").write_text(f"base_lr: 0.1 {text}")
    with pytest.raises(dn.FileFormatError, match=cause):
        dn.caffe.optimizer(tmp_path / "solver.prototxt", write((2,), dense("y", "x", 2)))


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (layer("y", "LRN", "x"), r"Layer 'y' \(LRN\): That type"),
        (layer("y", "ReLU", "x", "relu_param { ceiling: 6 }"), "ceiling"),
        (layer("y", "ReLU", "x", "tile_param { tiles: 2 }"), "no tile_param"),
        (layer("a", "ReLU", "b") + layer("b", "ReLU", "a"), "'b', which no earlier layer gives"),
        (layer("y", "ReLU", "x") * 2, "given twice"),
        (layer("y", "ReLU", "x", "loss_weight: 1"), "loss_weight"),
        (layer("y", "ReLU", "x", 'include { stage: "deploy" }'), "stage"),
        (layer("y", "ReLU", "x x"), "2 bottoms"),
        (layer("y", "ReLU", "x")[:-3], "malformed"),
        (layer("y", "ReLU", "x", "include { phase: TRAIN }"), "in place"),
        (layer("y", "Concat", "x x", "concat_param { axis: 0 }"), "batch axis"),
        (layer("y", "Slice", "x", "slice_param { slice_point: 9 }", tops="a b"), "slice points"),
        (layer("y", "Tile", "x", "tile_param { tiles: 2000000000 }"), "A sample has"),
        (layer("y", "Reshape", "x", "reshape_param { shape { dim: 0 dim: 5 } }"), "reshaped"),
        (layer("y", "Convolution", "x", "convolution_param { num_output: 1 kernel_size: 4 }"),
         "doesn't fit"),
        (layer("y", "Pooling", "x", "pooling_param { kernel_size: 40000 pad: 39999 }"),
         "A sample has"),
        (dense("a", "x", 10**6) + dense("y", "a", 10**6), "the most is"),
        (dense("a", "x", 2) + dense("output", "x", 2), r"\['a.weight', 'a.bias'\] don't reach"),
        (dense("y", "x", 2, 'weight_filler { type: "bilinear" }'), "bilinear"),
        ("", "no layer"),
        ("#" * 2**20, "longer than"),
    ],
    ids=lambda text: text[:30],
)  # fmt: skip
def test_bad_nets(layers, cause, write):
    with pytest.raises(dn.FileFormatError, match=cause):
        dn.load(write((2, 3, 3), layers))


def replace(file, name, **options):
    del file[name]
    file.create_dataset(name, **options)


def link_elsewhere(file):
    del file["data/y"]
    file["data/y"] = peer("h5py").ExternalLink("other.h5", "/data/y")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: f.pop("data/y/1"), r"lacks the weights y.bias"),
        (lambda f: f.pop("data"), "no group /data"),
        (lambda f: f.create_dataset("data/old/0", data=[1.0]), "no use for /data/old/0"),
        (lambda f: replace(f, "data/y/0", data=np.ones((3, 2))), r"needs \(2, 3\)"),
        (lambda f: replace(f, "data/y/0", shape=(2**20, 2**20), dtype="f4", chunks=True), "needs"),
        (lambda f: replace(f, "data/y/0", shape=(2, 3), dtype="f4"), "aren't in the file"),
        (lambda f: replace(f, "data/y/1", data=[b"a", b"b"]), "not floats"),
        (lambda f: replace(f, "data/y/1", shape=2, dtype="f4", external="raw"), "in the file"),
        (link_elsewhere, "lacks the weights"),
    ],
)  # fmt: skip
def test_bad_weights(damage, cause, write, tmp_path):
    net = write((3,), dense("y", "x", 2))
    for name in ("model.h5", "other.h5"):
        dn.load(net).save(tmp_path / name)
    with peer("h5py").File(tmp_path / "model.h5", "a") as file:
        file["data/loop"] = file["data"]
        damage(file)
    with pytest.raises(dn.FileFormatError, match=cause):
        dn.load(net, weights=tmp_path / "model.h5")


def test_weights_that_claim_more_than_their_file(write, tmp_path):
    net = write((2**17,), dense("y", "x", 2**17, "bias_term: false"))
    with peer("h5py").File(tmp_path / "model.h5", "w") as file:
        file.create_dataset("data/y/0", (2**17, 2**17), "f4", chunks=(8, 8))[0, 0] = 1
    with pytest.raises(dn.FileFormatError, match="It claims 68,719,476,736 bytes"):
        dn.load(net, weights=tmp_path / "model.h5")


def test_truncated_weights(tmp_path):
    folder = shared(f"data/caffe/{GOLDEN[2]}")
    contents = (folder / "model.h5").read_bytes()
    for length in (0, 5, 100, 3000, len(contents) - 1):
        (tmp_path / "model.h5").write_bytes(contents[:length])
        with pytest.raises(dn.FileFormatError, match="damaged"):
            dn.load(folder / "net.prototxt", weights=tmp_path / "model.h5")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"InputScale": [1, 2', "Expecting"),
        ('{"InputScale": [1, 2]}', "has 2 numbers, but the net needs 3"),
        ('{"InputScale": [1, 2, "3"]}', "list of numbers"),
        ('{"InputOffset": [1, 2, NaN]}', "finite"),
        ('{"OutputScale": [1, 0]}', "can be 0"),
        ('{"InputMean": []}', "InputMean"),
        ("[" * 10**5, "too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_scale_files(text, cause, write, tmp_path):
    (tmp_path / "scale.txt").write_text(text)
    with pytest.raises(dn.FileFormatError, match=cause):
        dn.load(write((3,), dense("y", "x", 2)), scale=tmp_path / "scale.txt")


def test_misuse(write, tmp_path):
    ours = dn.Model(nn.Dense(2), dn.Input(3))
    with pytest.raises(ValueError, match="loaded from a Caffe net"):
        ours.save(tmp_path / "model.h5")
    ours.save(tmp_path / "model.kan")
    with pytest.raises(ValueError, match="takes no weights="):
        dn.load(tmp_path / "model.kan", weights="model.h5")
    with pytest.raises(ValueError, match="holds only weights"):
        dn.load(tmp_path / "model.h5")
    with pytest.raises(FileNotFoundError):
        dn.load(write((3,), dense("y", "x", 2)), weights=tmp_path / "model.h5")
