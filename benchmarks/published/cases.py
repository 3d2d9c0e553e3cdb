"""The rows of the tables. A network's two sizes are its width, and its input's length or side."""

import numpy as np

from benchmarks.workloads import Workload

SQUARED_ERROR = {"autoencoder", "unet", "recommender"}  # The others learn by cross-entropy.
SIZES = {
    "gpt-char": (128, 64),
    "ds-cnn": (64, 49),
    "mobilenet": (8, 96),
    "autoencoder": (128, 640),
    "tcn": (32, 256),
    "unet": (16, 28),
    "recommender": (32, 200_000),
    "resnet-18": (64, 224),
    "encoder": (384, 32),
    "amp": (32, 128),
}
BATCH_AND_FLOOR = {
    "gpt-char": (12, 1.45),
    "ds-cnn": (64, 2.2),
    "mobilenet": (32, 2.2),
    "autoencoder": (512, 1.5),
    "tcn": (32, 2.1),
    "unet": (32, 1.5),
    "recommender": (256, 6),
}
INFERENCE_FLOORS = {
    "ds-cnn": 1.25,
    "mobilenet": 1.15,
    "autoencoder": 1.9,
    "tcn": 1.6,
    "unet": 1.4,
    "resnet-18": 1.4,
    "encoder": 1.05,
    "amp": 2.2,
}
FILES = "silero_vad", "gtcrn_simple", "dtln_1", "basic_pitch", "magika", "face_slim", "lander"
# For the sweep: the widths and the input sizes to draw from.
ODD = {
    "gpt-char": ((20, 36, 72), (25, 50, 100)),
    "ds-cnn": ((20, 36, 72), (23, 31, 45)),
    "tcn": ((20, 36), (75, 100, 150)),
    "unet": ((12, 20), (12, 20)),
}


def groups(seed):
    """Each table's title, the geometric mean to reach, and its rows."""
    rng = np.random.default_rng(seed)
    odd = {name: tuple(int(rng.choice(each)) for each in sizes) for name, sizes in ODD.items()}

    def training(name, network, sizes, batch, floor):
        return Workload(name, "train_module", network, sizes, batch, floor)

    def inference(name, network, sizes, floor):
        return Workload(name, "run_file", network, sizes, 1, floor)

    def odd_name(network):
        return "{} {}x{}".format(network, *odd[network])

    return {
        "training": (2.1, [training(n, n, SIZES[n], *rest) for n, rest in BATCH_AND_FLOOR.items()]),
        "inference": (
            1.5,
            [inference(f"{n}-1", n, SIZES[n], f) for n, f in INFERENCE_FLOORS.items()],
        ),
        "files": (2, [inference(name, "file", (), 1) for name in FILES]),
        "odd-training": (2.3, [training(odd_name(n), n, odd[n], 13, 1) for n in odd]),
        "odd-inference": (2, [inference(odd_name(n), n, odd[n], 1) for n in odd]),
    }
