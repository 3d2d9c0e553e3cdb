"""Prints where a workload's time goes, kernel by kernel."""

import tempfile

import numpy as np

import dunnock as dn
from benchmarks.published.prepare import prepared
from benchmarks.sides.dunnock_side import data_of, loss_of, model_of, trainer_of
from benchmarks.workloads import BY_NAME, SMALL, chosen
from dunnock.onnx import InferenceSession


def profile_of(workload):
    if workload.task == "run_file":
        session, feed = InferenceSession(workload.model_file), dict(np.load(workload.data_file))
        session.run(None, feed)
        return session._engine.profile(feed, seconds=1)
    model, (x, y) = model_of(workload), data_of(workload)[0]
    if workload.task == "hvp":
        return dn.Objective(model, loss_of(workload)).profile(x, y, model.get_flat())
    if workload.task in ("act", "stream"):
        return model.profile(x[:, None] if workload.task == "stream" else x)
    return trainer_of(workload, model).profile(x, y)


def main(*workloads, files=None, threads=1):
    """--files is the folder of other people's ONNX files."""
    dn.set_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        for workload in map(BY_NAME.get, chosen(workloads or ["mlp-small"], BY_NAME)):
            ready = workload if workload in SMALL else prepared(workload, folder, files)
            print(workload.name, profile_of(ready), sep="\n", end="\n\n")
