"""`dn.load` trains what a file uses as weights, and never changes what the file means."""

import numpy as np
import pytest
from support import assert_close, peer

import dunnock as dn


@pytest.fixture
def draw(rng):
    return lambda *shape: rng.standard_normal(shape).astype("float32")


@pytest.fixture
def write(tmp_path):
    def write(x, body, in_nodes=False, functions="", **stored):
        onnx = peer("onnx")
        header = '<ir_version: 8, opset_import: ["" : 18, "own" : 1]>'
        model = onnx.parser.parse_model(f"{header} g ({x} x) => (y) {{ {body} }} {functions}")
        for name, array in stored.items():
            tensor = onnx.numpy_helper.from_array(np.asarray(array), name)
            if in_nodes:
                constant = onnx.helper.make_node("Constant", [], [name], value=tensor)
                model.graph.node.insert(0, constant)
            else:
                model.graph.initializer.append(tensor)
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


def theirs(path, x):
    return peer("onnxruntime").InferenceSession(path).run(None, {"x": x})[0]


# A graph, and the tensors that it should train.
USES = {
    "c = Sub(x, a) z = Div(c, b) y = MatMul(z, w)": "w",
    "c = Mul(x, a) z = Add(c, b) y = MatMul(z, w)": "w",
    "c = Mul(x, a) y = Add(c, b)": "a b",
    "h = MatMul(x, w) c = Mul(h, a) y = Sub(c, b)": "w a b",
    "h = MatMul(x, w) c = Sub(h, a) y = Div(c, b)": "w",
    "h = MatMul(x, w) c = Mul(h, scalar) d = Add(c, one) y = Max(d, a)": "w",
    "h = MatMul(x, column) y = Add(h, one)": "column one",
    "t = Transpose(w) n = Mul(t, a) y = MatMul(x, n)": "w a",
    "h = Add(x, learned) y = MatMul(h, w)": "learned w",
    "h = MatMul(x, w) c = Add(h, sines) y = Mul(c, mask)": "w",
    "h = LayerNormalization(x, b, a) y = PRelu(h, one)": "a b one",
    "c = Sub(x, a) d = Mul(c, c) y = MatMul(d, w)": "a w",
}


@pytest.mark.parametrize("in_nodes", [False, True], ids=["initialisers", "constants"])
@pytest.mark.parametrize("body", USES)
def test_use_decides_what_is_trained(body, in_nodes, write, draw):
    stored = {"a": draw(4), "b": 2 + abs(draw(4)), "w": draw(4, 4), "column": draw(4, 1)}
    stored |= {"scalar": draw(), "one": draw(1), "learned": draw(5, 4)}
    stored |= {"sines": np.sin(np.outer(range(5), draw(4)), dtype="float32")}
    stored |= {"mask": np.tri(5, 4, dtype="float32")}
    words = body.replace("(", " ").replace(",", " ").replace(")", " ").split()
    path = write("float[n, 5, 4]", body, in_nodes, **{n: stored[n] for n in stored if n in words})
    model, x = dn.load(path, backend="numpy"), draw(3, 5, 4)
    assert_close(y := model.predict(x), theirs(path, x))
    before = model.copy()
    dn.Trainer(model, dn.losses.mse, dn.optim.sgd(0.1)).step(x, y + 1)
    assert set(model.compare(before)) == set(USES[body].split())


def test_every_tensor_but_a_scalar_can_be_trained(write, draw):
    stored = {"a": draw(4), "b": draw(), "w": draw(4, 2)}
    path = write("float[n, 4]", "c = Sub(x, a) z = Div(c, b) y = MatMul(z, w)", **stored)
    assert dn.load(path, train_constants=True).get_flat().size == 12


def test_a_constant_that_spells_out_the_batch_stays_fixed(write, draw):
    stored = {"w": draw(4, 4), "b": draw(4), "rows": np.tile(draw(4), (2, 1))}
    path = write("float[2, 4]", "h = MatMul(x, w) y = Sum(h, b, rows)", True, **stored)
    model, x = dn.load(path, backend="numpy"), draw(3, 4)
    assert list(model.get_weights()) == ["w", "b"]
    assert_close(model.predict(x), x @ stored["w"] + stored["b"] + stored["rows"][0])


@pytest.mark.parametrize("shape", ["1, 4", "2, 4", "n, 4"])
def test_a_dynamic_quantisation_keeps_the_files_range(shape, write, rng, draw):
    body = """q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z)
        f = Cast<to = 1>(p) y = Mul(f, s)"""
    path = write(f"float[{shape}]", body, w=rng.integers(-63, 64, (4, 3), "int8"))
    model, x = dn.load(path, backend="numpy"), draw(4, 4) * np.float32([[1], [9], [99], [999]])
    runs = np.split(x, {"1": 4, "2": 2, "n": 1}[shape[0]])
    y = model.predict(x.reshape(-1, *model.inputs.shape))
    assert_close(y.reshape(4, 3), np.concatenate([theirs(path, each) for each in runs]))


@pytest.mark.parametrize(
    "node", ["ScatterElements<axis = 1>(x, i, u)", "GatherElements<axis = 1>(x, i)"]
)
def test_one_row_of_indices_is_not_spread_over_the_batch(node, write, draw):
    stored, x = {"i": [[1]], "u": draw(1, 1)}, draw(2, 3)
    stored = {name: stored[name] for name in stored if f" {name}" in node}
    with pytest.raises(ValueError, match="only a part of the batch"):
        dn.load(write("float[n, 3]", f"y = {node}", **stored))
    path = write("float[2, 3]", f"y = {node}", **stored)
    assert_close(dn.load(path, backend="numpy").predict_one(x), theirs(path, x))


def test_an_import_that_differs_from_its_file_is_refused(write, monkeypatch):
    def wrong_for_rows(call):
        x = call.x.tensor
        return call.x.with_tensor(-x * 1.01 if x.rows else -x)

    monkeypatch.setitem(peer("dunnock.formats.operators.table").CONVERTERS, "Neg", wrong_for_rows)
    for shape in ("1, 3", "n, 3", "n, t, 3"):
        with pytest.raises(dn.FileFormatError, match=r"other values for \['y'\]"):
            dn.load(write(f"float[{shape}]", "y = Neg(x)"))


@pytest.mark.parametrize(
    ("declared", "clear", "doubtful"),
    [
        ("t, n, 2", None, (3, 5, 2)),
        ("t, 1, 2", (3, 5, 2), (3, 1, 2)),
        ("5, n, 2", (3, 5, 2), (5, 5, 2)),
    ],
)
def test_an_array_that_fits_both_orders_of_axes_is_refused(declared, clear, doubtful, write, draw):
    body = "all, last = RNN<hidden_size = 2>(x, w, w) y = Squeeze(last, first)"
    model = dn.load(write(f"float[{declared}]", body, w=draw(1, 2, 2), first=[0]))
    for _ in range(3 * bool(clear)):  # Later calls take the native path, which must refuse too.
        assert_close(model.predict(x := draw(*clear)), model.predict(list(x)))
    x, trainer = draw(*doubtful), dn.Trainer(model.copy(), dn.losses.mse, dn.optim.sgd(0.1))
    for call in (model.predict, lambda x: trainer.step(x, x[:, 0])):
        with pytest.raises(dn.ShapeError, match="fits both"):
            call(x)
    history = trainer.fit(
        [*x, *x], draw(2 * len(x), 2), epochs=1, batch_size=len(x), progress=False
    )
    assert np.isfinite(history["loss"]).all()


def loop(depth, count, condition):
    """Nested loops, from `s{depth}` to `o{depth}`."""
    if not depth:
        return "o0 = Neg(s0)"
    n = depth - 1
    return f"""o{depth} = Loop({count}, yes, s{depth})
        <body = b (i{n}, c{n}, s{n}) => (g{n}, o{n}) {{
        g{n} = {condition.format(n)} {loop(n, count, condition)} }}>"""


@pytest.mark.parametrize(
    ("count", "condition"), [("many", "Identity(c{})"), ('""', "Less(i{}, many)")]
)
def test_loops_are_refused_before_they_are_unrolled(count, condition, write, draw, monkeypatch):
    def nested(many):
        body = f"s3 = Identity(x) {loop(3, count, condition)} y = Identity(o3)"
        return write("float[n, 2]", body, many=many, yes=True)

    x = draw(3, 2)
    assert_close(dn.load(nested(2), backend="numpy").predict(x), x * (1 if count == "many" else -1))
    counted, context = [], peer("dunnock.formats.importing.calls").Context
    count_one = context.count
    monkeypatch.setattr(context, "count", lambda self: counted.append(count_one(self)))
    with pytest.raises(dn.FileFormatError, match="too many to unroll"):
        dn.load(nested(200))
    assert len(counted) < 2000


@pytest.mark.parametrize(("last", "message"), [("Neg", "too many nodes"), ("own.f0", "themselves")])
def test_functions_are_refused_before_they_are_inlined(last, message, write):
    header = '<domain: "own", opset_import: ["" : 18, "own" : 1]>'
    callees = [*(f"own.f{n}" for n in range(1, 30)), last]
    functions = "".join(
        f"{header} f{n} (a) => (c) {{ b = {f}(a) c = {f}(b) }}" for n, f in enumerate(callees)
    )
    path = write("float[n, 2]", "y = own.f0(x)", functions=functions)
    for opening in (dn.load, lambda p: peer("dunnock.onnx").InferenceSession(p.read_bytes())):
        with pytest.raises(dn.FileFormatError, match=message):
            opening(path)


def test_a_chain_of_shapes_is_evaluated_once(write, draw, monkeypatch):
    symbolic, counted = peer("dunnock.formats.importing.symbolic"), []
    evaluate = symbolic._evaluate
    monkeypatch.setattr(symbolic, "_evaluate", lambda *a: counted.append(0) or evaluate(*a))
    links = (f"s{n + 1} = Add(s{n}, zero) x{n + 1} = Reshape(x{n}, s{n + 1})" for n in range(50))
    body = f"s0 = Shape(x) x0 = Neg(x) {' '.join(links)} y = Neg(x50)"
    model = dn.load(write("float[n, t, 2]", body, zero=[0, 0, 0]), backend="numpy")
    assert_close(model.predict([x := draw(3, 2)]), x)
    assert len(counted) < 500


def test_many_lengths_to_match_are_refused(write):
    inputs = "".join(f"float[n, t{n}, 2] x{n}, " for n in range(40))
    path = write(f"{inputs} float[n, t, 2]", f"y = Sum({', '.join(f'x{n}' for n in range(40))}, x)")
    with pytest.raises(dn.FileFormatError, match="Give them one name"):
        dn.load(path)
