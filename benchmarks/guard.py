"""What it costs to check that an update is finite: `python -m benchmarks.guard`.

Each training workload runs with a check of the gradient alone, with the proof by intervals that a
step uses, and with the test of every new value that it falls back on.
"""

import statistics
import sys
import time

import dunnock as dn
from benchmarks.sides.dunnock_side import data_of, loss_of, model_of
from benchmarks.workloads import BY_NAME, WORKLOADS

OPTIMIZERS = {"adam": dn.optim.adam, "adamw": dn.optim.adamw}
ROUNDS, SECONDS = 31, 0.01


def trainers(workload, optimizer):
    alone, proved, tested = (
        dn.Trainer(model_of(workload), loss_of(workload), optimizer(1e-3)) for _ in range(3)
    )
    alone._stepper.updater.bound.proof = lambda size: (size, [])
    tested._stepper.updater.bound.give_up()
    return alone, proved, tested


def seconds(trainer, data, steps):
    """The calling thread works or spins throughout a step, so its time is the step's."""
    start = time.thread_time()
    for number in range(steps):
        trainer.step(*data[number % len(data)])
    return (time.thread_time() - start) / steps


def main(names):
    print(f"{'workload':12} {'optimizer':9} {'gradient alone':>14} {'proof':>6} {'each value':>10}")
    for workload in map(BY_NAME.get, names) if names else WORKLOADS:
        if workload.task != "train":
            continue
        data = data_of(workload)
        for name in OPTIMIZERS if workload.network == "mlp" else ["adam"]:
            forms = trainers(workload, OPTIMIZERS[name])
            for trainer in forms:
                seconds(trainer, data, 3)
            steps = max(1, round(SECONDS / seconds(forms[0], data, 2)))
            rounds = [[seconds(each, data, steps) for each in forms] for _ in range(ROUNDS)]
            base = statistics.median(times[0] for times in rounds)
            proof, test = (statistics.median(t[n] / t[0] for t in rounds) for n in (1, 2))
            print(f"{workload.name:12} {name:9} {base * 1e6:11.1f} us {proof:6.3f} {test:10.3f}")


if __name__ == "__main__":
    main(sys.argv[1:])
