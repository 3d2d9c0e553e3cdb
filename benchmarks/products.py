"""Times the Hessian's and the Gauss-Newton matrix's products, in gradients, on each workload."""

import argparse

import dunnock as dn
from benchmarks.sides.dunnock_side import data_of, loss_of, model_of
from benchmarks.timing import duration
from benchmarks.worker import ROUND_SECONDS, seconds_per_call
from benchmarks.workloads import BATCHES, BY_NAME

MOST_GRADIENTS = 3.5
TRAINING = [name for name, workload in BY_NAME.items() if workload.task == "train"]


def measure(workload, rounds):
    """The seconds for a gradient, a Hessian product and a Gauss-Newton product, taking turns."""
    objective, data = dn.Objective(model_of(workload), loss_of(workload)), data_of(workload)
    v = objective.gradient(*data[0])[1]
    forms = [
        lambda n: objective.gradient(*data[n]),
        lambda n: objective.hvp(*data[n], v),
        lambda n: objective.gauss_newton(*data[n], v),
    ]
    rotation = BATCHES if workload.steps else 1  # Only sequences differ from batch to batch.
    for form in forms:
        seconds_per_call(form, rotation)
    rotations = round(ROUND_SECONDS / rotation / seconds_per_call(forms[1], rotation))
    calls = rotation * max(rotations, 1)
    timed = [[seconds_per_call(form, calls) for form in forms] for _ in range(rounds)]
    return [min(column) for column in zip(*timed, strict=True)]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(TRAINING)} (default: all)")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(TRAINING):
        parser.error(f"there is no training workload {unknown.pop()!r}")
    dn.set_threads(arguments.threads)

    header = ["Workload", "Gradient", "hvp", "In gradients", "gauss_newton", "In gradients"]
    header.append(f"At most {MOST_GRADIENTS}")
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for name in arguments.workloads or TRAINING:
        gradient, *products = measure(BY_NAME[name], arguments.rounds)
        cells = [cell for each in products for cell in (duration(each), f"{each / gradient:.2f}")]
        met = "met" if max(products) <= MOST_GRADIENTS * gradient else "MISSED"
        print(f"| {' | '.join([name, duration(gradient), *cells, met])} |", flush=True)


if __name__ == "__main__":
    main()
