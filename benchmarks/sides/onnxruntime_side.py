"""ONNX Runtime: one `InferenceSession`, for the inference rows."""

import itertools

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

options = onnxruntime.SessionOptions()
rng = np.random.default_rng(0)


def set_threads(threads):
    options.intra_op_num_threads = threads


def weight(*shape):
    return rng.normal(0, 0.1, shape).astype(np.float32)


class GraphBuilder:
    """Calling it adds a node and returns its results' names. An operand is a name or an array."""

    def __init__(self):
        self.nodes, self.constants = [], []

    def __call__(self, kind, *operands, results=1, names=None, **attributes):
        names = names or [f"{kind}{len(self.nodes)}.{n}" for n in range(results)]
        self.nodes.append(helper.make_node(kind, map(self._name, operands), names, **attributes))
        return names if len(names) > 1 else names[0]

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        self.constants.append(numpy_helper.from_array(np.array(operand), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, inputs, outputs):
        """Both map names to shapes."""

        def declared(shapes):
            return [helper.make_tensor_value_info(n, TensorProto.FLOAT, shapes[n]) for n in shapes]

        ends = declared(inputs), declared(outputs)
        graph = helper.make_graph(self.nodes, "workload", *ends, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def session(model):
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def act(workload):
    op, y = GraphBuilder(), None
    for inputs, outputs in itertools.pairwise(workload.sizes):
        y = op("Gemm", op("Relu", y) if y else "x", weight(inputs, outputs), weight(outputs))
    run = session(op.model({"x": (1, workload.sizes[0])}, {y: (1, outputs)})).run
    names, feeds = [y], [{"x": x} for x, _ in workload.batches()]
    return {"session": lambda n: run(names, feeds[n])}


def gru_step(workload):
    op, (inputs, hidden, outputs) = GraphBuilder(), workload.sizes
    weights = weight(1, 3 * hidden, inputs), weight(1, 3 * hidden, hidden), weight(1, 6 * hidden)
    op("GRU", "x", *weights, "", "h", names=["", "next"], hidden_size=hidden, linear_before_reset=1)
    op("Add", op("MatMul", "next", weight(hidden, outputs)), weight(outputs), names=["y"])
    given = {"x": (1, 1, inputs), "h": (1, 1, hidden)}
    return op.model(given, {"y": (1, 1, outputs), "next": given["h"]})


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
