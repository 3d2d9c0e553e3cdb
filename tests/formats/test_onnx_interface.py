"""Programs written for ONNX Runtime do the same with `dunnock.onnx` in its place."""

import importlib
import queue

import numpy as np
import pytest
from gpus import require_driver
from support import assert_close, peer, run_python

import dunnock as dn
from dunnock.compiler.cpu.frame import Word

X = np.float32([[1, -2], [3, 4]])


@pytest.fixture(params=["onnxruntime", "dunnock.onnx"])
def ort(request):
    return peer(request.param)


def model(body="y = Relu(x) z = Gather(x, ids)"):
    return (
        peer("onnx")
        .parser.parse_model(
            f"""<ir_version: 8, opset_import: ["" : 18]>
            g (float[n, 2] x, int64[1] ids) => (float[n, 2] y, float[1, 2] z)
            <int64[1] ids = {{1}}> {{ {body} }}"""
        )
        .SerializeToString()
    )


def test_options_and_descriptions(ort, tmp_path):
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    assert (options.intra_op_num_threads, int(options.graph_optimization_level)) == (0, 99)
    options.execution_mode, options.intra_op_num_threads = ort.ExecutionMode.ORT_SEQUENTIAL, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "again.onnx")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    session = ort.InferenceSession(model(), options, [("CPUExecutionProvider", {})])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.get_session_options().intra_op_num_threads == 1
    assert [x.name for x in session.get_overridable_initializers()] == ["ids"]
    for each in (session, ort.InferenceSession(tmp_path / "again.onnx")):
        assert_close(each.run(None, {"x": X}, run_options), [X.clip(0), X[1:]])
    run_options.terminate = True
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
        session.run(None, {"x": X}, run_options)


def test_values_and_bindings(ort):
    session, x, y = ort.InferenceSession(model()), X.copy(), np.zeros_like(X)
    value = ort.OrtValue.ortvalue_from_numpy(x)
    described = value.shape(), value.data_type(), value.device_name(), value.data_ptr()
    assert described == ([2, 2], "tensor(float)", "cpu", x.ctypes.data)
    assert_close(session.run(["y"], {"x": value}), [X.clip(0)])
    assert_close(session.run_with_ort_values(["z"], {"x": value})[0].numpy(), X[1:])

    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for sign in (1, -1):
        value.update_inplace(sign * X)
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), [sign * X[1:], (sign * X).clip(0)])
        assert_close(y, (sign * X).clip(0))
    binding.clear_binding_outputs()
    binding.bind_cpu_input("x", 2 * X)
    binding.bind_ortvalue_output("z", z := ort.OrtValue.ortvalue_from_shape_and_type([1, 2], 1))
    session.run_with_iobinding(binding)
    assert_close([z.numpy(), binding.get_outputs()[0].numpy()], [2 * X[1:]] * 2)


def test_exceptions(ort, tmp_path):
    errors = importlib.import_module(f"{ort.__name__}.capi.onnxruntime_pybind11_state")
    for source, kind in [
        (tmp_path / "absent.onnx", errors.NoSuchFile),
        (b"not a model", errors.InvalidProtobuf),
        (model("y = Nothing(x) z = Relu(y)"), errors.InvalidGraph),
    ]:
        with pytest.raises(kind):
            ort.InferenceSession(source)
    session = ort.InferenceSession(model())
    for outputs, feed in [
        (["w"], {"x": X}),
        (None, {"x": X[0]}),
        (None, {"x": X, "other": X}),
        (None, {"x": X, "ids": np.array([5])}),
    ]:
        with pytest.raises(errors.InvalidArgument):
            session.run(outputs, feed)
    with pytest.raises(errors.Fail):
        ort.InferenceSession(model("y = MatMul(x, x) z = Relu(y)")).run(None, {"x": X[:1]})


def test_a_run_on_another_thread():
    session, results = peer("dunnock.onnx").InferenceSession(model()), queue.Queue()
    for feed in ({"x": X}, {}):
        session.run_async(["y"], feed, lambda *given: results.put(given), "mine")
        outputs, data, problem = results.get(timeout=60)
        assert (len(outputs), data, bool(problem)) == (len(feed), "mine", not feed)


def test_a_session_keeps_to_its_threads(executables):
    ort, x = peer("dunnock.onnx"), np.tile(X, (64, 1))
    dn.set_threads(3)
    for threads, used in ((1, 1), (2, 2), (0, 3)):
        session = ort.InferenceSession(model(), ort.SessionOptions(intra_op_num_threads=threads))
        assert_close(session.run(["y"], {"x": x}), [x.clip(0)])
        assert executables[-1].idle[-1].workspace.frame[Word.THREADS] == used


def test_options_that_would_change_the_results_are_refused():
    options = peer("dunnock.onnx").SessionOptions()
    with pytest.raises(NotImplementedError, match="weights from its file"):
        options.add_initializer("w", X)


@pytest.mark.parametrize("backend", ["cuda"])
def test_the_cuda_provider_is_the_gpu(backend, executables):
    require_driver()
    ort, providers = peer("dunnock.onnx"), ["CUDAExecutionProvider", "CPUExecutionProvider"]
    assert (ort.get_available_providers(), ort.get_device()) == (providers, "GPU")
    session = ort.InferenceSession(model(), providers=providers)
    for chosen, kind in ((providers, "CudaExecutable"), (providers[1:], "NativeExecutable")):
        session.set_providers(chosen)
        assert_close(session.run(["y"], {"x": X}), [X.clip(0)])
        assert (session.get_providers(), type(executables[-1]).__name__) == (chosen, kind)


def test_a_provider_that_cannot_run_is_passed_over():
    providers = ["TensorrtExecutionProvider", ("CUDAExecutionProvider", {"device_id": 99})]
    with pytest.warns(UserWarning, match="passed over") as warned:
        session = peer("dunnock.onnx").InferenceSession(model(), providers=providers)
    assert (len(warned), session.get_providers()) == (2, ["CPUExecutionProvider"])


def test_install_takes_the_place_of_onnxruntime():
    peer("onnx")
    script = """
import importlib.util, dunnock.onnx
dunnock.onnx.install()
import onnxruntime.capi._pybind_state as state
from onnxruntime import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
assert importlib.util.find_spec("onnxruntime") and state.Fail is Fail is dunnock.onnx.errors.Fail
print(InferenceSession is dunnock.onnx.InferenceSession)
"""
    assert run_python("-c", script).stdout.strip() == "True"
