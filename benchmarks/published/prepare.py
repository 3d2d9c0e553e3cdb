"""Writes a workload's model and data to files, so that no timed process pays for importing them."""

import contextlib
import dataclasses
import io
import logging
import warnings
from pathlib import Path

import numpy as np

from benchmarks.workloads import BATCHES, SQUARED_ERROR

# What the files leave open. Any other open extent is 1.
_GIVEN = {"silero_vad": {"input": np.full((1, 576), 0.1, np.float32), "sr": np.array(16_000)}}


def prepared(workload, folder, files=None):
    """The workload, with the paths of its model and its arrays."""
    stem = Path(folder, f"{workload.task} {workload.name}")
    if workload.network == "file":
        model = Path(files, f"{workload.name}.onnx")
        arrays = _feed(model) | _GIVEN.get(workload.name, {})
    elif workload.task == "run_file":
        arrays = _export(workload, model := stem.with_suffix(".onnx"))
    else:
        arrays = _convert(workload, model := stem.with_suffix(".safetensors"))
    np.savez(data := stem.with_suffix(".npz"), **arrays)
    return dataclasses.replace(workload, model_file=str(model), data_file=str(data))


def _feed(path):
    import onnx

    graph, rng, feed = onnx.load(path).graph, np.random.default_rng(0), {}
    for each in graph.input:
        if all(each.name != weight.name for weight in graph.initializer):
            kind = each.type.tensor_type
            shape = [extent.dim_value or 1 for extent in kind.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            feed[each.name] = rng.uniform(0, 1 if dtype.kind == "f" else 256, shape).astype(dtype)
    return feed


def _export(workload, path):
    import torch

    from benchmarks.published.modules import inputs_of, module_of

    [x], module = inputs_of(workload, 1), module_of(workload)
    # With their first statistics, batch norms would let the signal fade, and any result would do.
    torch.optim.swa_utils.update_bn([torch.from_numpy(inputs_of(workload, 8)[:, 0])], module)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        example = (torch.from_numpy(x),)
        torch.onnx.export(module.eval(), example, path, input_names=["x"], external_data=False)
    return {"x": x}


def _convert(workload, path):
    import torch

    import dunnock as dn
    from benchmarks.published.modules import inputs_of, module_of

    x, module, rng = inputs_of(workload, BATCHES), module_of(workload), np.random.default_rng(1)
    dn.from_torch(module, torch.from_numpy(x[0])).save(path)
    with torch.no_grad():
        shape = BATCHES, workload.batch, *module(torch.from_numpy(x[0, :2])).shape[1:]
    if workload.network in SQUARED_ERROR:
        return {"x": x, "y": rng.standard_normal(shape, np.float32)}
    return {"x": x, "y": rng.integers(0, shape[-1], shape[:-1])}
