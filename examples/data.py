"""Reads the public data sets that the examples train on: from a folder, or from their sources."""

import argparse
import gzip
import io
import sys
import tarfile
import urllib.request
import wave
import zipfile
from pathlib import Path

import numpy as np
import platformdirs

import dunnock as dn

DOWNLOADS = Path(platformdirs.user_cache_dir("dunnock-examples"))
SOURCES = {
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "cifar10": "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "cora": "https://linqs-data.soe.ucsc.edu/public/lbc/cora.tgz",
    "fsdd": "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/refs/heads/master.zip",
    "vowels": "https://archive.ics.uci.edu/static/public/128/japanese+vowels.zip",
    "text": "https://github.com/karpathy/char-rnn/raw/master/data/tinyshakespeare/input.txt",
}


def parser(description, *, epochs):
    """The options that every example has."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--data", type=Path, help="a folder of data sets, in place of downloads")
    options.add_argument("--output", type=Path, default=Path("runs"), help="a folder to write in")
    if epochs is not None:
        options.add_argument("--epochs", type=int, default=epochs)
    options.add_argument("--limit", type=int, help="train on this many samples only")
    options.add_argument("--seed", type=int, default=0)
    return options


def parse(options):
    arguments = options.parse_args()
    if arguments.data and not arguments.data.is_dir():
        options.error(f"there is no folder {arguments.data} (see docs/examples.md)")
    arguments.output.mkdir(parents=True, exist_ok=True)
    return arguments


def downloaded(source, file=""):
    """The path of a file from one of the `SOURCES`, which is fetched only once."""
    address, path = SOURCES[source] + file, DOWNLOADS / (file or source)
    if not path.exists():
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        print(f"Downloading {address} to {path}", file=sys.stderr)
        try:
            partial, _ = urllib.request.urlretrieve(address, f"{path}.partial")
        except OSError as error:
            sys.exit(f"Can't download {address} ({error}). Give --data; see docs/examples.md.")
        Path(partial).replace(path)
    return path


def mnist(folder, split):
    """uint8 images of shape (n, 28, 28) and their labels, for the split "train" or "t10k"."""

    def read(kind, header):
        name = f"{split}-{kind}-ubyte.gz"
        path = folder / "mnist" / name if folder else downloaded("mnist", name)
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def cifar10(folder, *files):
    """uint8 images of shape (n, 32, 32, 3), their labels, and the names of the classes."""
    parts = [np.load(folder / "cifar10" / f"{n}.npz") if folder else _cifar10(n) for n in files]
    images, labels = (np.concatenate([part[key] for part in parts]) for key in ("images", "labels"))
    return images, labels, parts[0]["classes"].tolist()


def _cifar10(part):
    """A tenth of the training set, or a fifth of the test set, from the whole."""
    name, count = ("test_batch", 2000) if part == "test" else (f"data_batch_{part[-1]}", 5000)
    with tarfile.open(downloaded("cifar10")) as archive:
        records, classes = (
            archive.extractfile(f"cifar-10-batches-bin/{file}").read()
            for file in (f"{name}.bin", "batches.meta.txt")
        )
    rows = np.frombuffer(records, np.uint8).reshape(-1, 1 + 3 * 32 * 32)[:count]
    images = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return {"images": images, "labels": rows[:, 0], "classes": np.array(classes.decode().split())}


def spoken_digits(folder, split):
    """(16-bit samples at 8 kHz, digit, speaker) for each recording in "train" or "test"."""
    path = folder / "fsdd" / "recordings.zip" if folder else downloaded("fsdd")
    with zipfile.ZipFile(path) as archive:
        for name in sorted(name for name in archive.namelist() if name.endswith(".wav")):
            digit, speaker, index = Path(name).stem.split("_")
            if (int(index) < 5) == (split == "test"):
                with archive.open(name) as file, wave.open(file) as wav:
                    samples = np.frombuffer(wav.readframes(wav.getnframes()), np.int16)
                yield samples, int(digit), speaker


def vowels(folder, split):
    """Sequences of 12 coefficients and their speakers, from 0, for the split "train" or "test"."""
    if folder:
        arrays = np.load(folder / "sequences" / "japanese_vowels.npz")
        x = dn.Ragged.from_values(arrays[f"{split}_values"], arrays[f"{split}_lengths"])
        return x, arrays[f"{split}_labels"] - 1
    with zipfile.ZipFile(downloaded("vowels")) as archive:
        text, counts = (
            zipfile.Path(archive, f"{n}.{split}").read_text() for n in ("ae", "size_ae")
        )
    blocks = [np.loadtxt(io.StringIO(block), np.float32) for block in text.strip().split("\n\n")]
    return dn.Ragged(blocks), np.arange(9).repeat(np.array(counts.split(), int))


def cora(folder):
    """Papers' `words` and `labels`, `edges` both ways, and the papers in `train` and `test`."""
    if folder:
        return dict(np.load(folder / "graphs" / "cora.npz"))
    with tarfile.open(downloaded("cora")) as archive:
        papers, citations = (
            np.loadtxt(archive.extractfile(f"cora/cora.{part}"), str)
            for part in ("content", "cites")
        )
    numbers = {name: number for number, name in enumerate(papers[:, 0])}
    edges = np.vectorize(numbers.get)(citations)
    labels = np.unique(papers[:, -1], return_inverse=True)[1]
    # The source has no split, so this draws one of the usual sizes.
    order = np.random.default_rng(0).permutation(len(papers))
    train = np.concatenate([order[labels[order] == label][:20] for label in np.unique(labels)])
    return {
        "words": papers[:, 1:-1].astype(np.uint8),
        "labels": labels,
        "edges": np.unique(np.concatenate([edges, edges[:, ::-1]]), axis=0),
        "train": train,
        "test": order[~np.isin(order, train)][:1000],
    }


def shakespeare(folder):
    return (folder / "text" / "tinyshakespeare.txt" if folder else downloaded("text")).read_text()
