"""Sessions whose shapes change from call to call, or depend on data, against ONNX Runtime."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, peer

import dunnock as dn
from dunnock import nn

LENGTHS = 5, 8, 7, 1, 12, 3


@pytest.fixture
def draw(rng):
    return lambda *shape: rng.standard_normal(shape).astype("float32")


@pytest.fixture
def imports(monkeypatch):
    """An entry for each time that a session imports some nodes."""
    library, calls = peer("dunnock.formats.onnx.running.library"), []
    original = library.import_segment
    monkeypatch.setattr(
        library, "import_segment", lambda *a, **k: calls.append(a) or original(*a, **k)
    )
    return calls


def file_of(inputs, body, outputs="y", **stored):
    onnx = peer("onnx")
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> g ({inputs}) => () {{ {body} }}'
    )
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    stored |= {"zero": 0, "one": 1, "ones": [1]}
    for name, array in stored.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model.SerializeToString()


def checked(data, backend="numpy"):
    """A function that runs a feed, and holds the outputs to ONNX Runtime's."""
    options = peer("onnxruntime").SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    theirs = peer("onnxruntime").InferenceSession(data, options)
    ours = peer("dunnock.onnx").InferenceSession(data, backend=backend)

    def run(**feed):
        outputs = ours.run(None, feed)
        for y, expected in zip(outputs, theirs.run(None, feed), strict=True):
            assert (y.shape, y.dtype, y.flags.c_contiguous) == (
                expected.shape,
                expected.dtype,
                True,
            )
            assert not any(np.shares_memory(y, x) for x in feed.values())
            np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-4)
        return outputs

    return run


ALONG_TIME = {
    "convolution": "a = Conv<pads = [1, 1]>(x, k) y = Softmax(a)",
    "same padding": 'y = Conv<auto_pad = "SAME_LOWER", strides = [2]>(x, k)',
    "mixed batch": "m = ReduceMean(x) y = Sub(x, m)",
    "attention": """q = Transpose<perm = [0, 2, 1]>(x) s = MatMul(q, x) p = Softmax(s)
        y = MatMul(p, q)""",
    "scores": "q = Transpose<perm = [0, 2, 1]>(x) y = MatMul(q, x)",
    "flattened": "a = Conv<pads = [1, 1]>(x, k) f = Flatten(a) y = Erf(f)",
    "merged batch": "q = Transpose<perm = [0, 2, 1]>(x) y = Flatten<axis = 2>(q)",
    "doubled": "d = Concat<axis = 2>(x, x) y = Conv<pads = [1, 1]>(d, k)",
    "squeezed": "a = Erf(x) y = Squeeze(a)",
    "shape": "y = Shape(x)",
    "itself": "y = Identity(x)",
}


@pytest.mark.parametrize("kind", ALONG_TIME)
def test_new_batches_and_lengths_import_nothing(kind, draw, imports):
    data = file_of("float[N, 4, T] x", ALONG_TIME[kind], k=draw(24, 4, 3))
    run = checked(data, "native" if kind == "convolution" else "numpy")
    for call, (batch, length) in enumerate(zip((2, 3, 2, 1, 4, 1), LENGTHS, strict=True)):
        if call == 2:
            imports.clear()
        run(x=draw(batch, 4, length))
    assert not imports


@pytest.mark.parametrize("backend", ["native", "cuda"])
@pytest.mark.parametrize("groups", [1, 8])
def test_an_image_of_open_width(groups, backend, draw):
    body = f"a = Conv<pads = [1, 2, 1, 2], strides = [2, 1], group = {groups}>(x, k) y = Conv(a, p)"
    data = file_of("float[N, 8, 7, W] x", body, k=draw(8, 8 // groups, 3, 5), p=draw(5, 8, 1, 1))
    run = checked(data, backend)
    for batch, width in ((1, 4), (2, 9), (3, 1)):
        run(x=draw(batch, 8, 7, width))


def test_a_growing_cache_of_keys_imports_nothing(draw, imports):
    body = """k = MatMul(x, w) z = Concat<axis = 1>(old, k) t = Transpose<perm = [0, 2, 1]>(z)
        s = MatMul(x, t) p = Softmax(s) v = MatMul(p, z) y = MatMul(v, w)"""
    run = checked(file_of("float[1, 1, 20] x, float[1, P, 20] old", body, "yz", w=draw(20, 20) / 4))
    cache = draw(1, 0, 20)
    for token in range(8):
        if token == 2:
            imports.clear()
        _, cache = run(x=draw(1, 1, 20), old=cache)
    assert not imports


def test_sizes_that_an_open_program_would_get_wrong(draw):
    table = "s = Shape<start = 1>(x) y = Slice(t, origin, s)"
    run = checked(file_of("float[N, T] x", table, t=draw(7, 50), origin=[0]))
    for length in LENGTHS:  # The slice stops at the table's end.
        run(x=draw(1, length))
    run = checked(file_of("float[T] x", "y = Add(x, c)", c=np.ones(5, "float32")))
    for length in (5, 1, 5):
        run(x=draw(length))
    run = checked(file_of("float[T] x", "y = Expand(x, wide)", wide=[2, 5]))
    for length in (5, 1, 5):
        run(x=draw(length))
    run = checked(file_of("float[T] x, float[S] z", "y = Add(x, z)"))
    for first, second in ((3, 3), (4, 4), (1, 6), (6, 1), (0, 0), (0, 1)):
        run(x=draw(first), z=draw(second))
    run = checked(file_of("float[N, T] x, int64[2] i", "y = Gather<axis = 1>(x, i)"))
    for length in (5, 8):
        run(x=draw(2, length), i=np.array([4, -5]))
    with pytest.raises(ValueError, match="index 4"):
        run(x=draw(2, 4), i=np.array([4, 0]))


@pytest.mark.parametrize(
    "body",
    [
        "y, i = TopK<axis = 1>(m, ones)",
        "y = Hardmax<axis = 1>(m)",
        "y = LRN<size = 3, alpha = 1.0>(m)",
        'j = Cast<to = 7>(m) i = Sign(j) y = ScatterElements<axis = 1, reduction = "add">(m, i, m)',
        "t = Transpose<perm = [0, 2, 1, 3]>(m) y = MaxPool<kernel_shape = [2, 1]>(t)",
    ],
)
def test_an_op_works_along_all_of_an_axis_that_holds_the_batch(body, draw):
    run = checked(file_of("float[N, 4] x", f"m = Reshape(x, s) {body}", s=[1, -1, 2, 1]))
    for batch in (2, 3, 5):
        run(x=draw(batch, 4))


@pytest.mark.parametrize(
    "between", ["h = Mul(two, p) e = Softmax(h)", "h = Cast<to = 9>(p) e = Cast<to = 1>(h)"]
)
def test_work_on_attention_weights_is_not_lost(between, draw):
    weights = "k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, k) p = Softmax(s)"
    body = f"{weights} {between} y = MatMul(e, x)"
    run = checked(file_of("float[1, T, 3] x", body, two=np.float32(2)))
    for length in (4, 6):
        run(x=draw(1, length, 3))


SELECTING = {
    "NonZero": "p = Greater(x, half) i = NonZero(p) t = Transpose(i) g = GatherND(x, t) y = Erf(g)",
    "Compress": """m = ReduceMax<keepdims = 0>(x, ones) p = Greater(m, half)
        c = Compress<axis = 0>(x, p) y = MatMul(c, w)""",
    "Unique": "r = Round(x) u, i, j, y = Unique<sorted = 0>(r)",
    "Range": """a = Abs(x) s = ReduceSum<keepdims = 0>(a) n = Cast<to = 7>(s)
        y = Range(zero, n, one)""",
    "TopK": """p = Greater(x, half) c = Cast<to = 7>(p) s = ReduceSum<keepdims = 0>(c)
        k = Unsqueeze(s, origin) f = Flatten<axis = 0>(x) y, i = TopK(f, k)""",
    "Resize": """a = Abs(x) s = ReduceMax<keepdims = 0>(a, origin) t = Slice(s, origin, two)
        u = Add(t, half) y = Resize(x, , u)""",
}


@pytest.mark.parametrize("op", SELECTING)
def test_shapes_that_depend_on_data(op, draw):
    stored = {"half": np.float32(0.5), "w": draw(4, 80), "origin": [0], "two": [2]}
    run = checked(file_of("float[N, 4] x", SELECTING[op], **stored))
    for length in LENGTHS:
        run(x=draw(length, 4))
    run(x=-np.ones((3, 4), "float32"))


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred, rng):
    body = (
        f"y = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, overlap, least)"
    )
    stored = {"most": [9], "overlap": np.float32([0.3]), "least": np.float32([0.2])}
    run = checked(file_of("float[2, N, 4] boxes, float[2, 3, N] scores", body, **stored))
    for count in (60, 1, 25):
        run(boxes=rng.random((2, count, 4), "float32"), scores=rng.random((2, 3, count), "float32"))


BRANCH = """inside = Less(i, three) y = If<
    then_branch = a () => (float[M] p) { g = Gather(x, i) p = MatMul(g, w) },
    else_branch = b () => (float[K] q) { q = ReduceSum<keepdims = 0>(x, ones) }>(inside)"""
SEARCH = """true = Constant<value = bool {1}>() y, z = Loop<
    body = b (int64 n, bool c, int64 at) => (bool again, int64 next, float[20] row) {
        row = Gather(x, at) next = Add(at, one) again = Less(next, three) }>(most, true, i)"""


RUNNING = """y, z = Scan<num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
    body = b (float[2] total, float[2] row) => (float[2] next, float[2] each) {
        top = ReduceMax<keepdims = 0>(row) rises = Greater(top, half) each = Neg(total)
        next = If<then_branch = t () => (float[2] p) { p = Add(total, row) },
            else_branch = e () => (float[2] q) { q = Identity(total) }>(rises) }>(start, x)"""


def test_a_scan_may_branch_on_its_data(draw):
    run = checked(file_of("float[T, 2] x", RUNNING, "yz", half=np.float32(0.5), start=draw(2)))
    for length in LENGTHS:
        run(x=draw(length, 2))


def test_only_what_the_data_chooses_runs(draw):
    stored = {"three": 3, "most": 10, "w": draw(20, 20)}
    branch = checked(file_of("float[3, 20] x, int64 i", BRANCH, **stored), "native")
    for index in (7, 1, 2, 9, 0):
        branch(x=draw(3, 20), i=np.array(index))
    search = checked(file_of("float[3, 20] x, int64 i", SEARCH, "yz", **stored))
    for index in (0, 2, 1):
        search(x=draw(3, 20), i=np.array(index))


@pytest.mark.parametrize("trips", [0, 2049])
def test_a_loop_that_cannot_be_unrolled_runs(trips, draw):
    body = """y, z = Loop<
        body = b (int64 n, bool c, float[2] s) => (bool d, float[2] t, float[2] e) {
        d = Identity(c) t = Neg(s) e = Abs(s) }>(trips, "", x)"""
    checked(file_of("float[2] x", body, "yz", trips=trips))(x=draw(2))


def test_a_size_that_another_session_has_met_is_not_imported(draw, imports):
    body = "a = Conv<pads = [1, 1, 1, 1]>(x, k) f = Flatten(a) y = Gather<axis = 1>(f, i)"
    inputs, kernel, i = "float[1, 4, H, W] x, int64[1] i", draw(8, 4, 3, 3), np.array([3])
    first, second = (checked(file_of(inputs, body, k=kernel), "native") for _ in range(2))
    for size in ((4, 4), (4, 6)):
        first(x=draw(1, 4, *size), i=i)
    imports.clear()
    for size in ((4, 6), (4, 4)) * 3:
        second(x=draw(1, 4, *size), i=i)
    assert not imports
    with pytest.raises(ValueError, match="1000"):
        second(x=draw(1, 4, 4, 4), i=np.array([1000]))
    checked(file_of(inputs, body, k=0 * kernel), "native")(x=draw(1, 4, 4, 4), i=i)


def test_threads_may_meet_new_lengths_at_once(draw):
    run = checked(file_of("float[N, 4, T] x", ALONG_TIME["doubled"], k=draw(24, 4, 3)))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda x: run(x=x), [draw(2, 4, length) for length in LENGTHS * 2]))


def growth_of(*calls):
    tracemalloc.start()
    try:
        for call in calls:
            call()
        return sum(
            trace.size
            for trace in tracemalloc.take_snapshot().traces
            if trace.domain == np.lib.tracemalloc_domain
        )
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_sizes_share_scratch_and_packed_weights(draw):
    body = """a = Conv(x, up) r = Relu(a) b = Conv<pads = [1, 1, 1, 1]>(r, down)
        m = GlobalAveragePool(b) f = Flatten(m) y = MatMul(f, w)"""
    stored = {"up": draw(32, 1, 1, 1), "down": draw(256, 32, 3, 3) / 99, "w": draw(256, 1024)}
    run = checked(file_of("float[3, 1, H, W] x", body, **stored), "native")
    run(x=draw(3, 1, 48, 48))
    sizes = [draw(3, 1, n, n) for n in (44, 40)]
    assert growth_of(*(lambda x=x: run(x=x) for x in sizes)) < stored["w"].nbytes / 2


@pytest.mark.slow
def test_streams_share_packed_weights_and_see_new_ones(draw):
    model, x = dn.Model(nn.Dense(512), dn.Input(512, sequence=True), seed=0), draw(16, 512)
    streams = [model.stream() for _ in range(3)]
    streams[0].process(x)
    assert growth_of(*(lambda each=each: each.process(x) for each in streams[1:])) < 2**19
    model.set_flat(2 * model.get_flat())
    for stream in streams:
        assert_close(stream.process(x), model.predict([x]).values)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    "op",
    [
        "Conv<{}>(x, k)",
        "ConvTranspose<{}>(x, k)",
        "MaxPool<kernel_shape = [4], {}>(x)",
        "AveragePool<kernel_shape = [4], {}>(x)",
    ],
)
def test_a_model_pads_each_sequence_for_its_own_length(op, mode, draw, tmp_path):
    body = "y = " + op.format(f'auto_pad = "{mode}", strides = [3]')
    (path := tmp_path / "net.onnx").write_bytes(
        data := file_of("float[N, 2, T] x", body, k=draw(2, 2, 4))
    )
    run, x = checked(data), [draw(length, 2) for length in LENGTHS]
    for y, each in zip(dn.load(path, backend="numpy").predict(x), x, strict=True):
        assert_close(y, run(x=each.T[None].copy())[0][0].T)
