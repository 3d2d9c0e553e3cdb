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
TRAINING_BATCHES = {
    "gpt-char": 12,
    "ds-cnn": 64,
    "mobilenet": 32,
    "autoencoder": 512,
    "tcn": 32,
    "unet": 32,
    "recommender": 256,
}
INFERENCE = "ds-cnn", "mobilenet", "autoencoder", "tcn", "unet", "resnet-18", "encoder", "amp"
FILES = "silero_vad", "gtcrn_simple", "dtln_1", "basic_pitch", "magika", "face_slim", "lander"
# For the sweep: the widths and the input sizes to draw from.
ODD = {
    "gpt-char": ((20, 36, 72), (25, 50, 100)),
    "ds-cnn": ((20, 36, 72), (23, 31, 45)),
    "tcn": ((20, 36), (75, 100, 150)),
    "unet": ((12, 20), (12, 20)),
}


def groups(seed):
    """Each table's title and rows."""
    rng = np.random.default_rng(seed)
    odd = {name: tuple(int(rng.choice(each)) for each in sizes) for name, sizes in ODD.items()}

    def odd_name(network):
        return "{} {}x{}".format(network, *odd[network])

    return {
        "training": [
            Workload(n, "train_module", n, SIZES[n], batch) for n, batch in TRAINING_BATCHES.items()
        ],
        "inference": [Workload(f"{n}-1", "run_file", n, SIZES[n], 1) for n in INFERENCE],
        "files": [Workload(name, "run_file", "file", (), 1) for name in FILES],
        "odd-training": [Workload(odd_name(n), "train_module", n, odd[n], 13) for n in odd],
        "odd-inference": [Workload(odd_name(n), "run_file", n, odd[n], 1) for n in odd],
    }
