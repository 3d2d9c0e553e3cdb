"""The table of workloads: what is timed, described once for every library."""

from dataclasses import dataclass

import numpy as np

BATCHES = 8
RESNET_STAGES = (16, 32, 64)
SQUARED_ERROR = {"autoencoder", "unet", "recommender"}  # The others learn by cross-entropy.


@dataclass(frozen=True)
class Workload:
    """`task` names the function that each side builds it with, such as "train" or "act"."""

    name: str
    task: str
    network: str  # "mlp", "cnn", "resnet" or a cell: "lstm", "gru", "normlstm", "minimal", "bigru".
    sizes: tuple[int, ...]  # The inputs, each hidden width, and the outputs.
    batch: int
    steps: tuple[int, int] | None = None  # The shortest and longest sequence.
    model_file: str | None = None  # This and the data are written by `published.prepare`.
    data_file: str | None = None

    @property
    def uses_ctc(self) -> bool:
        return self.network == "bigru"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return {"cnn": (28, 28, 1), "resnet": (32, 32, 3)}.get(self.network, self.sizes[:1])

    def batches(self):
        """Eight batches of (x, y): arrays, or lists of sequences."""
        rng = np.random.default_rng(0)
        classes = self.sizes[-1]
        for _ in range(BATCHES):
            if self.steps is None:
                x = rng.standard_normal((self.batch, *self.input_shape), np.float32)
                yield x, rng.integers(0, classes, self.batch)
                continue
            lengths = rng.integers(self.steps[0], self.steps[1] + 1, self.batch)
            x = [rng.standard_normal((n, self.sizes[0]), np.float32) for n in lengths]
            if self.uses_ctc:
                yield x, [rng.integers(1, classes, n // 20) for n in lengths]
            else:
                yield x, [rng.integers(0, classes, n) for n in lengths]

    def flops(self) -> float:
        """The products' arithmetic for one call, with two operations to a multiply-add."""
        first, rest = self._multiply_adds()
        rows = self.batch
        if self.steps:
            rows = np.mean([sum(map(len, x)) for x, _ in self.batches()])
        # The data needs no gradient, so the first product is done twice and the others three times.
        passes = {"train": (2, 3), "hvp": (4, 9)}.get(self.task, (1, 1))
        passes = (2 + 1 / rows, 3 + 1 / rows) if self.task == "act_and_update" else passes
        return 2 * rows * (first * passes[0] + rest * passes[1])

    def _multiply_adds(self) -> tuple[int, int]:
        """For one row: in the products that read the data, and in all the others."""
        if self.network == "mlp":
            products = [a * b for a, b in zip(self.sizes, self.sizes[1:], strict=False)]
            return products[0], sum(products[1:])
        if self.network == "cnn":
            return 26 * 26 * 9 * 32, 24 * 24 * 9 * 32 * 32 + 12 * 12 * 32 * 128 + 128 * 10
        if self.network == "resnet":
            full = 32 * 32 * 9 * 16 * 16  # Each stage halves the side and doubles the width.
            return 32 * 32 * 27 * 16, 17 * full + 64 * 10
        inputs, hidden, outputs = self.sizes
        gates = {"lstm": 4, "normlstm": 4, "minimal": 2}.get(self.network, 3) * hidden
        directions = 2 if self.network == "bigru" else 1
        return directions * inputs * gates, directions * hidden * (gates + outputs)


SMALL = (
    Workload("mlp-small", "train", "mlp", (64, 64, 64, 10), 32),
    Workload("mlp-odd", "train", "mlp", (37, 100, 50, 7), 25),
    Workload("mlp-mnist", "train", "mlp", (784, 128, 10), 64),
    Workload("cnn-mnist", "train", "cnn", (10,), 64),
    Workload("resnet-20", "train", "resnet", (10,), 64),
    Workload("lstm-text", "train", "lstm", (65, 128, 65), 32, (64, 64)),
    Workload("gru-ragged", "train", "gru", (12, 64, 9), 32, (10, 100)),
    Workload("own-cell", "train", "minimal", (12, 50, 9), 25, (10, 100)),
    Workload("normlstm", "train", "normlstm", (32, 64, 10), 16, (50, 50)),
    Workload("bigru-ctc", "train", "bigru", (26, 128, 11), 16, (40, 160)),
    Workload("hvp-gru", "hvp", "gru", (12, 64, 9), 16, (50, 50)),
    Workload("act-policy", "act", "mlp", (48, 128, 128, 12), 1),
    Workload("act-and-update", "act_and_update", "mlp", (48, 128, 128, 12), 32),
    Workload("stream-gru", "stream", "gru", (26, 64, 11), 1),
)
# The rows of each geometric mean. The other workloads check that the speed is general.
MEANS = {
    "training": (
        *("mlp-small", "mlp-mnist", "cnn-mnist", "lstm-text"),
        *("gru-ragged", "normlstm", "bigru-ctc", "hvp-gru"),
    ),
    "call latency": ("act-policy", "stream-gru"),
}
# A published network's two sizes are its width, and its input's length or side.
TRAINING = (
    Workload("gpt-char", "train_module", "gpt-char", (128, 64), 12),
    Workload("ds-cnn", "train_module", "ds-cnn", (64, 49), 64),
    Workload("mobilenet", "train_module", "mobilenet", (8, 96), 32),
    Workload("autoencoder", "train_module", "autoencoder", (128, 640), 512),
    Workload("tcn", "train_module", "tcn", (32, 256), 32),
    Workload("unet", "train_module", "unet", (16, 28), 32),
    Workload("recommender", "train_module", "recommender", (32, 200_000), 256),
)
INFERENCE = (
    Workload("ds-cnn-1", "run_file", "ds-cnn", (64, 49), 1),
    Workload("mobilenet-1", "run_file", "mobilenet", (8, 96), 1),
    Workload("autoencoder-1", "run_file", "autoencoder", (128, 640), 1),
    Workload("tcn-1", "run_file", "tcn", (32, 256), 1),
    Workload("unet-1", "run_file", "unet", (16, 28), 1),
    Workload("resnet-18-1", "run_file", "resnet-18", (64, 224), 1),
    Workload("encoder-1", "run_file", "encoder", (384, 32), 1),
    Workload("amp-1", "run_file", "amp", (32, 128), 1),
)
# Each is a program in `functions.py`.
FUNCTIONS = (
    Workload("pinn", "call", "pinn", (2, 20, 20, 20, 20, 1), 1000),
    Workload("ode", "call", "ode", (2, 64, 2), 32),
    Workload("population", "call", "population", (16, 32, 32, 4), 64),
    Workload("maml", "call", "maml", (1, 40, 40, 1), 25),
    Workload("process", "call", "process", (3,), 128),
    Workload("kalman", "call", "kalman", (4, 2, 200), 16),
    Workload("adaptive", "call", "adaptive", (3, 32, 3), 64),
    Workload("private", "call", "private", (64, 64, 64, 10), 128),
)
OTHER_FUNCTIONS = (
    Workload("pinn-odd", "call", "pinn", (2, 50, 50, 1), 333),
    Workload("ode-odd", "call", "ode", (5, 37, 37, 5), 11),
    Workload("population-odd", "call", "population", (7, 50, 3), 100),
    Workload("maml-odd", "call", "maml", (3, 24, 24, 24, 2), 7),
    Workload("process-odd", "call", "process", (5,), 75),
    Workload("kalman-odd", "call", "kalman", (6, 3, 90), 5),
    Workload("adaptive-odd", "call", "adaptive", (6, 50, 6), 150),
    Workload("private-odd", "call", "private", (37, 100, 7), 50),
)
_FILES = "silero_vad", "gtcrn_simple", "dtln_1", "basic_pitch", "magika", "face_slim", "lander"
FILES = tuple(Workload(name, "run_file", "file", (), 1) for name in _FILES)
BY_NAME = {workload.name: workload for workload in (*SMALL, *TRAINING, *INFERENCE, *FILES)}
# The widths and the input sizes that the odd tables draw from.
ODD = {
    "gpt-char": ((20, 36, 72), (25, 50, 100)),
    "ds-cnn": ((20, 36, 72), (23, 31, 45)),
    "tcn": ((20, 36), (75, 100, 150)),
    "unet": ((12, 20), (12, 20)),
}


def tables(seed):
    """The rows of each table, by its title."""
    rng, odd = np.random.default_rng(seed), {"odd-training": [], "odd-inference": []}
    for network, choices in ODD.items():
        sizes = tuple(int(rng.choice(each)) for each in choices)
        name = f"{network} {sizes[0]}x{sizes[1]}"
        odd["odd-training"].append(Workload(name, "train_module", network, sizes, 13))
        odd["odd-inference"].append(Workload(name, "run_file", network, sizes, 1))
    return {"small": SMALL, "training": TRAINING, "inference": INFERENCE, "files": FILES} | odd


def rotation(count):
    """The arguments of `count` calls of a form, which go round the batches."""
    return ([(number,) for number in range(BATCHES)] * (count // BATCHES + 1))[:count]


def chosen(names, known):
    """The names that a command was given, which must be known, or else all of them."""
    if unknown := set(names) - set(known):
        raise SystemExit(f"There is no {min(unknown)!r}. Choose from {', '.join(known)}.")
    return names or list(known)
