"""What it costs to check that an update is finite: `python -m benchmarks.guard`.

Each training workload runs with a check of the gradient alone, with the proof by intervals that a
step uses, and with the test of every new value that it falls back on.
"""

import sys

import dunnock as dn
from benchmarks.sides.dunnock_side import data_of, loss_of, model_of
from benchmarks.timing import duration, medians, print_header, print_row
from benchmarks.workloads import BY_NAME, WORKLOADS

OPTIMIZERS = {"adam": dn.optim.adam, "adamw": dn.optim.adamw}


def trainers(workload, optimizer):
    alone, proved, tested = (
        dn.Trainer(model_of(workload), loss_of(workload), optimizer(1e-3)) for _ in range(3)
    )
    alone._stepper.updater.bound.proof = lambda size: (size, [])
    tested._stepper.updater.bound.give_up()
    return alone, proved, tested


def rotation(trainer, data):
    return lambda: [trainer.step(*batch) for batch in data]


def main(names):
    print_header("Workload", "Optimizer", "Gradient alone", "Proof", "Each value")
    for workload in map(BY_NAME.get, names) if names else WORKLOADS:
        if workload.task != "train":
            continue
        data = data_of(workload)[: 1 if workload.network in ("cnn", "resnet") else None]
        for name in OPTIMIZERS if workload.network == "mlp" else ["adam"]:
            forms = (rotation(each, data) for each in trainers(workload, OPTIMIZERS[name]))
            alone, *checked = medians(*forms)
            ratios = (f"{each / alone:.3f}" for each in checked)
            print_row(workload.name, name, duration(alone / len(data)), *ratios)


if __name__ == "__main__":
    main(sys.argv[1:])
