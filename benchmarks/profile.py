"""Prints where a workload's time goes, kernel by kernel."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import dunnock as dn
from benchmarks.published import cases
from benchmarks.published.prepare import prepared
from benchmarks.sides import dunnock_side
from benchmarks.workloads import BY_NAME

PUBLISHED = {each.name: each for rows in cases.groups(0).values() for each in rows}


def profile_of(workload):
    model, loss = dunnock_side.model_of(workload), dunnock_side.loss_of(workload)
    x, y = dunnock_side.data_of(workload)[0]
    if workload.task == "hvp":
        return dn.Objective(model, loss).profile(x, y, model.get_flat())
    if workload.task in ("act", "stream"):
        return model.profile(x[:, None] if workload.task == "stream" else x)
    return dn.Trainer(model, loss, dn.optim.adam(1e-3)).profile(x, y)


def profile_of_published(workload):
    from dunnock.onnx import InferenceSession

    arrays = dict(np.load(workload.data_file))
    if workload.task == "train_module":
        trainer = dunnock_side.trainer_of(workload, dn.load(workload.model_file))
        return trainer.profile(arrays["x"][0], arrays["y"][0])
    session = InferenceSession(workload.model_file)
    session.run(None, arrays)
    return session._function.profile(None, arrays, session._values_of(arrays) or None, seconds=1)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profile", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=BY_NAME | PUBLISHED)
    parser.add_argument("--files", type=Path, help="the folder of other people's ONNX files")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    dn.set_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.workloads:
            if name in BY_NAME:
                profile = profile_of(BY_NAME[name])
            else:
                profile = profile_of_published(prepared(PUBLISHED[name], folder, arguments.files))
            print(name, profile, sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
