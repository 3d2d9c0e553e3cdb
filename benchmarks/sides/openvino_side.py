"""OpenVINO: float32, in its latency mode, with one request that shares the arrays' memory."""

import numpy as np
import openvino

settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}


def set_threads(threads):
    settings["INFERENCE_NUM_THREADS"] = threads


def run_file(workload):
    core, feed = openvino.Core(), dict(np.load(workload.data_file))
    try:
        model = core.read_model(workload.model_file)
        model.reshape({name: list(array.shape) for name, array in feed.items()})
        infer = core.compile_model(model, "CPU", settings).create_infer_request().infer
    except RuntimeError:  # It can't run every published file.
        return {}
    return {"request": lambda n: infer(feed, share_inputs=True, share_outputs=True).to_tuple()}
