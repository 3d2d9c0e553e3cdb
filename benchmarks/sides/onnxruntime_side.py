"""ONNX Runtime: one `InferenceSession`, for the inference rows."""

import itertools

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

options = onnxruntime.SessionOptions()
rng = np.random.default_rng(0)


def set_threads(threads):
    options.intra_op_num_threads = threads


def model_of(nodes, inputs, outputs, weights):
    """Each of the last three maps names to shapes."""
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in each.items()
        ]
        for each in (inputs, outputs)
    )
    values = [
        numpy_helper.from_array(rng.normal(0, 0.1, shape).astype(np.float32), name)
        for name, shape in weights.items()
    ]
    graph = helper.make_graph(nodes, "workload", inputs, outputs, values)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def session(model):
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def act(workload):
    nodes, weights = [], {}
    for n, (inputs, outputs) in enumerate(itertools.pairwise(workload.sizes)):
        weights |= {f"w{n}": (inputs, outputs), f"b{n}": (outputs,)}
        nodes.append(helper.make_node("Gemm", [f"x{n}", f"w{n}", f"b{n}"], [f"y{n}"]))
        nodes.append(helper.make_node("Relu", [f"y{n}"], [f"x{n + 1}"]))
    names = [f"y{n}"]
    model = model_of(nodes[:-1], {"x0": (1, workload.sizes[0])}, {names[0]: (1, outputs)}, weights)
    run = session(model).run
    feeds = [{"x0": x} for x, _ in workload.batches()]
    return {"session": lambda n: run(names, feeds[n])}


def gru_step(workload):
    inputs, hidden, outputs = workload.sizes
    settings = {"hidden_size": hidden, "linear_before_reset": 1}
    nodes = [
        helper.make_node("GRU", ["x", "w", "r", "b", "", "h"], ["", "next"], **settings),
        helper.make_node("MatMul", ["next", "head"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["y"]),
    ]
    weights = {"w": (1, 3 * hidden, inputs), "r": (1, 3 * hidden, hidden), "b": (1, 6 * hidden)}
    weights |= {"head": (hidden, outputs), "bias": (outputs,)}
    given = {"x": (1, 1, inputs), "h": (1, 1, hidden)}
    return model_of(nodes, given, {"y": (1, 1, outputs), "next": given["h"]}, weights)


def stream(workload):
    run = session(gru_step(workload)).run
    samples, names = [x[None] for x, _ in workload.batches()], ["y", "next"]
    feed = {"h": np.zeros((1, 1, workload.sizes[1]), np.float32)}

    def step(number):
        feed["x"] = samples[number]
        y, feed["h"] = run(names, feed)
        return y

    return {"session": step}


def run_file(workload):
    options.log_severity_level = 3
    run = onnxruntime.InferenceSession(workload.model_file, options).run
    feed = dict(np.load(workload.data_file))
    return {"session": lambda n: run(None, feed)}
