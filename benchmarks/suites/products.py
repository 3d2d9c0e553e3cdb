"""Times the Hessian's and the Gauss-Newton matrix's products, in gradients, on each workload."""

import dunnock as dn
from benchmarks.sides.dunnock_side import data_of, loss_of, model_of
from benchmarks.timing import duration, medians, print_header, print_row
from benchmarks.workloads import BY_NAME, chosen

TRAINING = [name for name, workload in BY_NAME.items() if workload.task == "train"]


def measure(workload, rounds):
    """The seconds for a gradient, a Hessian product and a Gauss-Newton product, taking turns."""
    objective, data = dn.Objective(model_of(workload), loss_of(workload)), data_of(workload)
    v = objective.gradient(*data[0])[1]
    data = data if workload.steps else data[:1]  # Only sequences differ from batch to batch.
    rotations = (
        lambda: [objective.gradient(*batch) for batch in data],
        lambda: [objective.hvp(*batch, v) for batch in data],
        lambda: [objective.gauss_newton(*batch, v) for batch in data],
    )
    return [seconds / len(data) for seconds in medians(*rotations, rounds=rounds)]


def main(*workloads, threads=1, rounds=5):
    dn.set_threads(threads)
    print_header("Workload", "Gradient", "`hvp`", "`gauss_newton`")
    for name in chosen(workloads, TRAINING):
        gradient, *products = measure(BY_NAME[name], rounds)
        print_row(name, duration(gradient), *(f"{each / gradient:.2f}" for each in products))
