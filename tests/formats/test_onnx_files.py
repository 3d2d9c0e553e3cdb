"""Files as exporters write them and people publish them, against ONNX Runtime."""

import ctypes
import itertools
import subprocess

import numpy as np
import pytest
from support import assert_close, peer, program, shared

import dunnock as dn


@pytest.fixture
def draw(rng):
    return lambda *shape: rng.standard_normal(shape).astype("float32")


@pytest.fixture
def write(tmp_path):
    def write(text, opset=18, **stored):
        onnx = peer("onnx")
        header = f'<ir_version: 8, opset_import: ["" : {opset}, "ai.onnx.ml" : 1]>'
        model = onnx.parser.parse_model(f"{header} g {text}")
        for name, array in stored.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


def ours(path, backend="numpy"):
    return peer("dunnock.onnx").InferenceSession(path, backend=backend)


def theirs(path):
    return peer("onnxruntime").InferenceSession(path)


def example_for(name, session, rng, draw):
    if name == "silero_vad":
        return {"input": draw(1, 576) / 9, "state": draw(2, 1, 128), "sr": np.array(16000)}
    if name == "magika":
        return {"bytes": rng.integers(256, size=(1, 2048), dtype="int32")}
    shapes = {
        x.name: [n if isinstance(n, int) else 1 for n in x.shape] for x in session.get_inputs()
    }
    return {name: draw(*shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("name", ["basic_pitch", "face_slim", "gtcrn_simple", "lander", "magika"])
def test_published_files(name, rng, draw):
    path = shared(f"data/onnx/{name}.onnx")
    session, reference = ours(path), theirs(path)
    feed = example_for(name, reference, rng, draw)
    assert_close(session.run(None, feed), reference.run(None, feed), 2e-4)
    described = ([(x.name, x.type, x.shape) for x in s.get_inputs()] for s in (session, reference))
    assert next(described) == next(described)


@pytest.mark.parametrize("name", ["dtln_1", "silero_vad"])
def test_a_stream_with_its_state_fed_back(name, rng, draw):
    path = shared(f"data/onnx/{name}.onnx")
    sessions = ours(path, "native"), theirs(path)
    feed = example_for(name, sessions[1], rng, draw)
    (signal, state, *_), feeds = feed, [dict(feed), dict(feed)]
    for _ in range(100):
        frame, results = abs(draw(*feed[signal].shape)) / 9, []
        for session, own in zip(sessions, feeds, strict=True):
            y, own[state] = session.run(None, own | {signal: frame})
            results.append([y, own[state]])
        assert_close(*results, 2e-4)
    if name == "silero_vad":  # The other branch, and then each rate again.
        slow = feed | {"input": draw(1, 288), "sr": np.array(8000)}
        for each in (slow, feed, slow, slow):
            assert_close(*(session.run(["stateN"], each) for session in sessions), 2e-4)


def test_silero_as_a_model_trains_and_exports_to_c(rng, draw, tmp_path):
    path = shared("data/onnx/silero_vad.onnx")
    with pytest.raises(ValueError, match="Pass an example="):
        dn.load(path)
    feed = example_for("silero_vad", None, rng, draw)
    assert dn.load(path, example=feed).get_flat().size > 300_000
    dn.load(path, example=feed).export(tmp_path / "vad.o", name="vad")
    subprocess.run([program("cc"), "-shared", "-o", "vad.so", "vad.o"], cwd=tmp_path, check=True)
    library, outputs = ctypes.CDLL(tmp_path / "vad.so"), [draw(1, 1), draw(2, 1, 128)]
    library.vad_scratch_bytes.restype = ctypes.c_size_t
    one = ctypes.c_size_t(1)
    scratch = np.zeros(library.vad_scratch_bytes(one), "uint8")
    pointers = [x.ctypes for x in (feed["input"], feed["state"], *outputs)]
    assert library.vad_predict(*pointers, one, scratch.ctypes) == 0
    assert_close(outputs, theirs(path).run(None, feed), 2e-4)


def test_a_session_compiles_for_each_value_of_a_setting(write, draw):
    path = write("(float[n] x, int64[1] k) => (float[m] y, int64[m] i) { y, i = TopK(x, k) }")
    session, x = ours(path, "native"), draw(6)
    for k in (2, 2, 2, 3, 2, 3):
        assert_close(session.run(["y"], {"x": x, "k": np.array([k])}), [np.sort(x)[::-1][:k]])
    for outputs, feed, message in [
        (["z"], {"x": x, "k": [1]}, "no output 'z'"),
        (None, {"x": x}, r"inputs \['x', 'k'\], got \['x'\]"),
        (None, {"x": x[None], "k": [1]}, r"input 'x', got \(1, 6\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            session.run(outputs, feed)


def test_an_op_that_one_output_needs_keeps_only_that_out(write, draw):
    body = "h = Relu(x) y = Neg(h) d = Det(x)"
    path, x = (
        write(f"(float[n, 2, 2] x) => (float[n, 2, 2] y, float[n] d) {{ {body} }}"),
        draw(3, 2, 2),
    )
    with pytest.raises(ValueError, match=r"Det. The outputs \['y'\] need none"):
        dn.load(path)
    assert_close(dn.load(path, outputs=["h"], backend="numpy").predict(x), x.clip(0))
    assert_close(ours(path).run(["y"], {"x": x}), [-x.clip(0)])


MIXING = {
    "a maximum": "p = ReduceMax<keepdims = 0>(x) y = Sub(x, p)",
    "a softmax": "y = Softmax<axis = 0>(x)",
    "the size": "n = Size(x) f = Cast<to = 1>(n) y = Div(x, f)",
}


@pytest.mark.parametrize(("name", "batch"), [*itertools.product(MIXING, (1, 2))])
def test_a_fixed_batch_keeps_its_meaning(name, batch, write, draw):
    path = write(f"(float[{batch}, 4] x) => (float[{batch}, 4] y) {{ {MIXING[name]} }}")
    model, x = dn.load(path, backend="numpy"), draw(3, batch, 4)
    expected = np.stack([theirs(path).run(None, {"x": each})[0] for each in x])
    assert_close(
        *((model.predict(x[:, 0]), expected[:, 0]) if batch == 1 else (model.predict(x), expected))
    )


def resizings():
    origins = "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
    roundings = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    modes = [f'mode = "nearest", nearest_mode = "{each}"' for each in roundings]
    modes += ['mode = "linear"', 'mode = "cubic"', 'mode = "cubic", exclude_outside = 1']
    for opset, mode, origin in itertools.product((11, 19), modes, origins):
        yield opset, f'Resize<{mode}, coordinate_transformation_mode = "{origin}">(x, r, s)'
    for mode in ("linear", "cubic"):
        yield 19, f'Resize<mode = "{mode}", antialias = 1>(x, r, s)'
    for mode in ("nearest", "linear"):
        yield from ((10, f'Resize<mode = "{mode}">(x, s)'), (9, f'Upsample<mode = "{mode}">(x, s)'))


def test_every_kind_of_resizing(write, draw):
    x = draw(1, 2, 10, 7)
    for (opset, node), scales in itertools.product(resizings(), [(0.7, 0.5), (1.3, 3), (2, 1.5)]):
        if opset == 9 and scales[0] < 1:
            continue
        stored = {"r": np.float32([]), "s": np.float32([1, 1, *scales])}
        path = write(
            f"(float[1, 2, 10, 7] x) => (float[1, 2, h, w] y) {{ y = {node} }}", opset, **stored
        )
        [y], [expected] = (session.run(None, {"x": x}) for session in (ours(path), theirs(path)))
        np.testing.assert_allclose(y, expected, atol=2e-5, err_msg=f"{opset} {node} {scales}")


@pytest.mark.parametrize("time", [5, "time"])
def test_a_loop_over_time(time, write, draw):
    path = write(
        f"""(float[n, {time}, 3] x) => (float[n, 3] y, float[{time}, n, 3] ys) {{
            shape = Shape(x) steps = Gather(shape, one) last = Sub(steps, one)
            start = Gather<axis = 1>(x, zero)
            y, ys = Loop(steps, yes, start) <body = step (int64 t, bool going, float[n, 3] h)
                => (bool again, float[n, 3] next, float[n, 3] shown) {{
                    each = Gather<axis = 1>(x, t) carried = MatMul(h, r) total = Add(each, carried)
                    next = Tanh(total) shown = Neg(next) again = Less(t, last)
            }}>
        }}""",
        zero=0,
        one=1,
        yes=True,
        r=draw(3, 3),
    )
    x = draw(2, 5, 3)
    y, ys = theirs(path).run(None, {"x": x})
    result = dn.load(path, backend="numpy").predict(x)
    assert_close(result, [y, ys.swapaxes(0, 1).reshape(-1, *[5] * (time == 5), 3)])


def test_a_classifier_from_scikit_learn(write, draw):
    path = write(
        """(float[n, 3] x) => (int64[n] label, seq(map(int64, float)) shares) {
            s = ai.onnx.ml.Scaler<offset = [1.0, 2.0, 0.0], scale = [0.5, 4.0, 1.0]>(x)
            p = Softmax(s) place = ArgMax<axis = 1>(p)
            picked = ai.onnx.ml.ArrayFeatureExtractor(classes, place) label = Reshape(picked, flat)
            shares = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5, 9]>(p)
        }""",
        classes=[3, 5, 9],
        flat=[-1],
    )
    feed = {"x": draw(4, 3)}
    (labels, shares), expected = ours(path).run(None, feed), theirs(path).run(None, feed)
    assert labels.tolist() == expected[0].tolist()
    assert shares == [pytest.approx(row, abs=1e-6) for row in expected[1]]
    table = np.float32([[*row.values()] for row in shares])
    assert_close(dn.load(path, backend="numpy").predict(feed["x"]), [labels, table])


def test_random_ops_draw_anew_from_their_distributions(write):
    body = """a = RandomNormalLike<mean = 2.0, scale = 3.0>(x) b = Bernoulli(x)
        c = RandomUniform<shape = [4000], low = 1.0, high = 3.0>()"""
    session = ours(write(f"(float[n] x) => (float[n] a, float[n] b, float[m] c) {{ {body} }}"))
    first, second = (session.run(None, {"x": np.full(4000, 0.25, "float32")}) for _ in range(2))
    moments = [figure for y in first for figure in (y.mean(), y.std())]
    assert moments == pytest.approx([2, 3, 0.25, 0.433, 2, 0.577], rel=0.2)
    assert all((a != b).any() for a, b in zip(first, second, strict=True))


def test_half_precision_weights_behind_hugging_faces_links(write, draw, tmp_path):
    onnx, weight, x = peer("onnx"), draw(3, 2).astype("float16"), draw(4, 3)
    model = onnx.load(
        write(
            "(float[n, 3] x) => (float[n, 2] y) { v = Cast<to = 1>(w) y = MatMul(x, v) }", w=weight
        )
    )
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots"
    for folder in (blobs, snapshot):
        folder.mkdir()
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(model, snapshot / "m.onnx", **options)
    for number, name in enumerate(("m.onnx", "m.data")):
        (snapshot / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../blobs/{number}")
    assert_close(
        dn.load(snapshot / "m.onnx", backend="numpy").predict(x), x @ weight.astype("float32")
    )


def test_harmless_leftovers(write, draw):
    stored = {"starts": [0, 0], "ends": [10**9] * 2, "spare": draw(2, 2)}
    path = write("(float[n, 4] x) => (float[n, 9] y) { y = Slice(x, starts, ends) }", **stored)
    with pytest.warns(UserWarning, match=r"No node uses these weights.*\['spare'\]"):
        model = dn.load(path, backend="numpy")
    assert_close(model.predict(x := draw(3, 4)), x)


INTERFACES = {
    "(float[n, 4] a) => (float[n, 4] b) { b = Relu(a) }": (3, 4),
    "(float[3, 4] a) => (float[4, 3] b) { b = Transpose(a) }": (3, 4),
    "(float[n, 4, t] a) => (float[n, 4, t] b) { b = Softmax<axis = 2>(a) }": (2, 4, 3),
    "(float[n, 3, 4] a) => (float[m, 4] b) { b = Flatten<axis = 2>(a) }": (2, 3, 4),
    "(float[n, t, 3, 4] a) => (float[m, 4] b) { b = Flatten<axis = 3>(a) }": (2, 5, 3, 4),
    "(float[n, t, 4] a) => (float[4, m] b) { c = Transpose(a) b = Flatten(c) }": (2, 5, 4),
    "(float[n, 3, 4] a) => (float[m, 3] b) { c = Transpose<perm = [2, 0, 1]>(a) "
    "b = Flatten<axis = 2>(c) }": (2, 3, 4),
    "(float[t, n, 4] a) => (float[1, n, 2] b) { y, b = RNN<hidden_size = 2>(a, w, r) }": (5, 3, 4),
}


@pytest.mark.parametrize("text", INTERFACES)
def test_an_export_keeps_the_imported_files_interface(text, write, draw, tmp_path):
    path = write(text, **({"w": draw(1, 2, 4), "r": draw(1, 2, 2)} if "RNN" in text else {}))
    feed, again = {"a": draw(*INTERFACES[text])}, tmp_path / "again.onnx"
    dn.load(path, backend="numpy").save(again)
    dn.load(again, backend="numpy").save(again)
    assert_close(theirs(again).run(["b"], feed), theirs(path).run(["b"], feed))


@pytest.mark.slow
def test_minilm_at_three_lengths(rng):
    path = peer("huggingface_hub").try_to_load_from_cache(
        "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
    )
    if not path:
        pytest.skip("needs Xenova/all-MiniLM-L6-v2 in Hugging Face's cache")
    session, reference, model = ours(path), theirs(path), dn.load(path, backend="numpy")
    for length in (3, 8, 21):
        ids = rng.integers(30_000, size=(2, length))
        seen = np.int64(np.arange(length) < [[length], [2]])
        feed = {"input_ids": ids, "attention_mask": seen, "token_type_ids": 0 * ids}
        [expected] = reference.run(None, feed)
        assert_close(session.run(None, feed), [expected])
        assert_close(model.predict(feed), np.concatenate(expected))
