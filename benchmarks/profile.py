"""Prints where a workload's time goes, kernel by kernel."""

import argparse

import dunnock as dn
from benchmarks.sides import dunnock_side
from benchmarks.workloads import BY_NAME


def profile_of(workload, seconds=1.0):
    model, loss = dunnock_side.model_of(workload), dunnock_side.loss_of(workload)
    x, y = dunnock_side.data_of(workload)[0]
    if workload.task == "hvp":
        return dn.Objective(model, loss).profile(x, y, model.get_flat(), seconds=seconds)
    if workload.task in ("act", "stream"):
        return model.profile(x[:, None] if workload.task == "stream" else x, seconds=seconds)
    return dn.Trainer(model, loss, dn.optim.adam(1e-3)).profile(x, y, seconds=seconds)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profile", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=BY_NAME)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    dn.set_threads(arguments.threads)
    for name in arguments.workloads:
        print(name, profile_of(BY_NAME[name]), sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
