"""ONNX's own tests of each op, from the installed package.

All run on the evaluator and a seeded sample natively; ONNX_ALL_NATIVE=1 runs all natively.
A second sample, or all again, goes through `dn.load`.
"""

import os
import random
import warnings

import numpy as np
import pytest
from support import peer

import dunnock as dn

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow on purpose as they are made.
        found = peer("onnx.backend.test.loader").load_model_tests(kind="node")
    for case in found:  # These expect NumPy's rounding errors in float32, where the answer is 0.
        if case.name in ("test_dft_inverse", "test_dft_inverse_opset19"):
            [x, *_], [expected] = case.data_sets[0]
            exact = np.fft.ifft(x[..., 0].astype(float) + 1j * x[..., 1], axis=1)
            expected[...] = np.stack([exact.real, exact.imag], -1)
    return [case for case in found if "bernoulli" not in case.name]  # These expect NumPy's draws.


def as_array(data):
    onnx = peer("onnx")
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def feed_of(case):
    names = [x.name for x in case.model.graph.input]
    return dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))


def in_a_session(case, _, backend):
    session = peer("dunnock.onnx").InferenceSession(case.model.SerializeToString(), backend=backend)
    return session.run(None, feed_of(case))


def as_a_model(case, path, backend):
    """The outputs in the file's layout, whichever axes the import took for the batch."""
    path.write_bytes(case.model.SerializeToString())
    feed = feed_of(case)
    model = dn.load(path, example=feed, backend=backend)
    inputs, outputs = model.metadata["onnx_interface"].values()
    x = {
        name: np.asarray(feed[name])[None] if batch is None else np.moveaxis(feed[name], batch, 0)
        for name, batch, *_ in inputs
    }
    x = {
        name: each.astype("float32") if each.dtype.name == "bfloat16" else each
        for name, each in x.items()
    }
    if "file_axes" in model.metadata:
        x = {name: list(each) for name, each in x.items()}
    result = model.predict(x if len(x) > 1 else next(iter(x.values())))
    results = result.values() if len(outputs) > 1 else [result]
    literal = all(batch is None for _, batch, *_ in inputs)
    return [
        (y[0] if literal else y if batch is None else np.moveaxis(y, 0, batch)).astype(wanted.dtype)
        for y, (_, batch, *_), wanted in zip(
            results, outputs, map(as_array, case.data_sets[0][1]), strict=True
        )
    ]


def assert_as_expected(ours, theirs, case):
    if isinstance(theirs, list):
        for pair in zip(ours, map(as_array, theirs), strict=True):
            assert_as_expected(*pair, case)
        return
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if theirs.dtype.name == "bfloat16":  # As ONNX's own runner has it: two steps of that type.
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 2**-6, case.atol)
    else:
        np.testing.assert_allclose(ours, theirs, case.rtol, case.atol)


def run_all(run, cases, path, backend):
    passed, wrong = [], []
    for case in cases:
        try:
            outputs = run(case, path, backend)
        except ValueError as error:
            if not names_the_cause(case, str(error)):
                wrong.append(f"{case.name} is refused without a name: {error}")
            continue
        try:
            assert_as_expected(outputs, list(case.data_sets[0][1]), case)
            passed.append(case)
        except AssertionError as error:
            wrong.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not wrong, "\n".join(wrong)
    return passed


def names_the_cause(case, message):
    graph = case.model.graph
    names = [f"{node.op_type} node" for node in graph.node]
    names += [repr(each.name) for each in (*graph.input, *graph.output, *graph.initializer)]
    names += ["ops are not supported: ", "The element type ", "Opset ", "needs an input"]
    return any(name in message for name in names)


def test_each_case_passes_or_is_refused_by_name(cases):
    passed = run_all(in_a_session, cases, None, "numpy")
    print(f"Of {len(cases)} cases, {len(passed)} pass on the evaluator.", flush=True)
    assert len(passed) >= 1850
    everything = os.environ.get("ONNX_ALL_NATIVE")
    chosen = passed if everything else random.Random(0).sample(passed, 40)
    assert len(run_all(in_a_session, chosen, None, "native")) == len(chosen)


def test_numpy_gives_what_each_op_means_between_programs(cases):
    parsing, ops = (
        peer(f"dunnock.formats.onnx.{x}") for x in ("imports.parsing", "running.numpy_ops")
    )

    def in_numpy(case, *_):
        graph = parsing.File(case.model.SerializeToString()).graph
        [node], feed = graph.nodes, feed_of(case)
        function = ops.function_for(node, graph.opset)
        if function is None or not all(
            isinstance(x, np.ndarray | np.generic) for x in feed.values()
        ):
            raise ValueError("These ops are not supported: in NumPy")
        for value in (*case.model.graph.input, *case.model.graph.output):
            parsing.dtype_of(value.type.tensor_type.elem_type or 1)
        with np.errstate(all="ignore"):
            y = function(*(np.asarray(feed[x]) if x else None for x in node.operator.input))
        results = y[: len(graph.outputs)] if type(y) is tuple else [y]
        return [x if isinstance(x, list) else np.asarray(x) for x in results]

    single = [case for case in cases if len(case.model.graph.node) == 1]
    assert len(run_all(in_numpy, single, None, None)) >= 600


@pytest.mark.parametrize("axes", [(0,), (1,), (0, -1)])
def test_an_open_axis_changes_no_result(cases, axes, monkeypatch):
    """Every axis as long as these of the first input is taken to have varied."""
    history, extents = peer("dunnock.formats.onnx.running.patterns").History, set()

    def varying(_, name, pattern):
        settled = pattern.contents is not None
        return [a for a, n in enumerate(pattern.extents) if n and n in extents and not settled]

    def with_open_axes(case, *rest):
        first = next(iter(feed_of(case).values()), None)
        extents.clear()
        extents.update(np.take(first.shape, axes, mode="wrap") if getattr(first, "ndim", 0) else ())
        return in_a_session(case, *rest)

    monkeypatch.setattr(history, "varying", varying)
    single = [case for case in cases if "expanded" not in case.name]
    chosen = single if os.environ.get("ONNX_ALL_NATIVE") else single[sum(axes) + len(axes) - 1 :: 3]
    assert len(run_all(with_open_axes, chosen, None, "numpy")) >= 0.7 * len(chosen)


def test_a_model_with_any_batch_means_what_its_file_does(cases, tmp_path):
    everything = os.environ.get("ONNX_ALL_NATIVE")
    chosen = cases if everything else random.Random(0).sample(cases, 300)
    passed = run_all(as_a_model, chosen, tmp_path / "case.onnx", "numpy")
    print(f"Of {len(chosen)} cases, {len(passed)} pass through dn.load.", flush=True)
    assert len(passed) >= 0.7 * len(chosen)
