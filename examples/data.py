"""Reads the public data sets that the examples train on."""

import argparse
import gzip
import wave
import zipfile
from pathlib import Path

import numpy as np


def parser(description, *, epochs):
    """The options that every example has."""
    options = argparse.ArgumentParser(description=description)
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    options.add_argument("--data", type=Path, default=default, help="the folder of data sets")
    options.add_argument("--output", type=Path, default=Path("runs"), help="a folder to write in")
    if epochs is not None:
        options.add_argument("--epochs", type=int, default=epochs)
    options.add_argument("--limit", type=int, help="train on this many samples only")
    options.add_argument("--seed", type=int, default=0)
    return options


def parse(options):
    arguments = options.parse_args()
    if not arguments.data.is_dir():
        options.error(f"there is no folder {arguments.data}; give --data (see docs/examples.md)")
    arguments.output.mkdir(parents=True, exist_ok=True)
    return arguments


def mnist(folder, split):
    """uint8 images of shape (n, 28, 28) and their labels, for the split "train" or "t10k"."""

    def read(name, header):
        contents = gzip.decompress((folder / "mnist" / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(contents, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def cifar10(folder, *files):
    """uint8 images of shape (n, 32, 32, 3), their labels, and the names of the classes."""
    parts = [np.load(folder / "cifar10" / f"{name}.npz") for name in files]
    images, labels = (np.concatenate([part[key] for part in parts]) for key in ("images", "labels"))
    return images, labels, parts[0]["classes"].tolist()


def spoken_digits(folder, split):
    """(16-bit samples at 8 kHz, digit, speaker) for each recording in "train" or "test"."""
    with zipfile.ZipFile(folder / "fsdd" / "recordings.zip") as archive:
        for name in sorted(name for name in archive.namelist() if name.endswith(".wav")):
            digit, speaker, index = Path(name).stem.split("_")
            if (int(index) < 5) == (split == "test"):
                with archive.open(name) as file, wave.open(file) as wav:
                    samples = np.frombuffer(wav.readframes(wav.getnframes()), np.int16)
                yield samples, int(digit), speaker
