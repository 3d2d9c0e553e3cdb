"""ONNX's own tests of each op, from the installed package, through `dn.load`.

All run on the evaluator and a seeded sample natively; ONNX_ALL_NATIVE=1 runs all natively.
"""

import os
import random
import warnings

import numpy as np
import pytest
from support import peer

import dunnock as dn

# The inputs that are settings, such as shapes and axes, and so must be known at import.
SETTINGS = {
    "ConstantOfShape": [0],
    "Dropout": [1, 2],
    "If": [0],
    "OneHot": [1, 2],
    "Pad": [1, 2, 3],
    "Range": [0, 1, 2],
    "Resize": [1, 2, 3],
    "Slice": [1, 2, 3, 4],
    **{op: [1] for op in ("CumSum", "Expand", "Reshape", "Split", "Squeeze", "Tile")},
    **{op: [1] for op in ("Unsqueeze", "Upsample")},
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow on purpose as they are made.
        return peer("onnx.backend.test.loader").load_model_tests(kind="node")


def as_array(data):
    onnx = peer("onnx")
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def load(case, path, backend):
    """The case's model with its settings stored in it, and the inputs that are left."""
    onnx = peer("onnx")
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    names = [x.name for x in model.graph.input]
    inputs = dict(zip(names, map(as_array, case.data_sets[0][0]), strict=True))
    for node in model.graph.node:
        places = [1] if node.op_type.startswith("Reduce") else SETTINGS.get(node.op_type, [])
        for name in (name for place, name in enumerate(node.input) if place in places):
            if isinstance(inputs.get(name), np.ndarray | np.generic):
                array = np.asarray(inputs.pop(name))
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return dn.load(path, backend=backend), inputs


def outputs_of(case, model, inputs):
    """The outputs in the file's layout, whichever axis the import took for the batch."""
    names, expected = [y.name for y in case.model.graph.output], case.data_sets[0][1]
    declared = model.inputs if len(inputs) > 1 else dict.fromkeys(inputs, model.inputs)
    whole = all(declared[name].shape == np.shape(x) for name, x in inputs.items())
    node = case.model.graph.node[-1]
    time_major = node.op_type in ("RNN", "GRU", "LSTM", "Scan") and not whole
    time_major &= not any(a.name == "layout" and a.i for a in node.attribute)
    if time_major:
        inputs = {name: np.swapaxes(x, 0, 1) if x.ndim > 1 else x for name, x in inputs.items()}
    x = inputs if len(inputs) > 1 else next(iter(inputs.values()))
    result = model.predict_one(x) if whole else model.predict(x)
    outputs = [result[name] for name in names] if len(expected) > 1 else [result]
    return [np.moveaxis(y, 0, 1) if time_major and y.ndim > 1 else y for y in outputs]


def run_all(cases, path, backend):
    passed, wrong = [], []
    for case in cases:
        try:
            model, inputs = load(case, path, backend)
        except ValueError as error:
            if not names_the_cause(case, str(error)):
                wrong.append(f"{case.name} is refused without a name: {error}")
            continue
        try:
            outputs = outputs_of(case, model, inputs)
            for ours, theirs in zip(outputs, map(as_array, case.data_sets[0][1]), strict=True):
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                np.testing.assert_allclose(ours, theirs, rtol=case.rtol, atol=case.atol)
            passed.append(case)
        except (AssertionError, ValueError) as error:
            wrong.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not wrong, "\n".join(wrong)
    return passed


def names_the_cause(case, message):
    graph = case.model.graph
    names = [f"{node.op_type} node" for node in graph.node]
    names += [repr(each.name) for each in (*graph.input, *graph.output, *graph.initializer)]
    names += ["ops are not supported: ", "The element type ", "Opset ", "needs an input"]
    return any(name in message for name in names)


def test_each_case_passes_or_is_refused_by_name(cases, tmp_path):
    passed = run_all(cases, tmp_path / "case.onnx", "numpy")
    print(f"Of {len(cases)} cases, {len(passed)} pass on the evaluator.", flush=True)
    assert len(passed) >= 1000
    everything = os.environ.get("ONNX_ALL_NATIVE")
    chosen = passed if everything else random.Random(0).sample(passed, 40)
    assert len(run_all(chosen, tmp_path / "case.onnx", "native")) == len(chosen)
