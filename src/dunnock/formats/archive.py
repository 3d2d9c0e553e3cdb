"""Our files: safetensors arrays, and a JSON description with a kind, a version and a checksum."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from dunnock.formats.errors import reading
from dunnock.formats.versions import LATEST
from dunnock.graph.types import DTYPES, Array, require
from dunnock.system.files import PathLike, replacing

MAXIMUM_DEPTH = 100  # A description's nesting is limited, since copying or printing it recurses.
# Safetensors allows a header of 100 MB. A description that is nearly that, such as a graph with a
# large constant, is an array instead, which takes version 2.
_LARGEST_IN_HEADER = 90_000_000
# The errors that JSON of an unexpected shape causes in its reader.
MALFORMED = (TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def write_archive(
    path: PathLike,
    kind: str,
    description: Mapping[str, Any],
    arrays: Mapping[str, Array],
    *,
    version: int = 1,
) -> None:
    """The arrays go from their own memory to the file, since they may be too large to copy."""
    if "__metadata__" in arrays:
        raise ValueError("A weight can't be saved as '__metadata__', which safetensors keeps.")
    _require_shallow(description)
    text = json.dumps(description, separators=(",", ":"))
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {
        "format": f"dunnock {kind}",
        "version": str(version),
        "description": text,
        "sha256": _checksum(text, arrays),
    }
    if len(json.dumps(text)) > _LARGEST_IN_HEADER:
        name = "description" + "_" * max(map(len, arrays), default=0)  # Longer than any other.
        arrays[name] = np.frombuffer(metadata.pop("description").encode(), np.uint8)
        metadata |= {"description array": name, "version": str(max(version, 2))}
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Can't write {path}: {error}") from None


@contextlib.contextmanager
def read_archive(path: PathLike, kind: str) -> Iterator[tuple[Any, dict[str, Array]]]:
    """A file's description and arrays. An error in the `with` block also names the file."""
    with reading(path, f"a {kind}", damage=(safetensors.SafetensorError, *MALFORMED)):
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _require_format(metadata, kind)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if name := metadata.get("description array"):
            metadata["description"] = arrays.pop(name).tobytes().decode()
        if _checksum(metadata["description"], arrays) != metadata["sha256"]:
            raise ValueError("It is damaged: its contents don't match their checksum.")
        for name, array in arrays.items():
            require(array.dtype.name in DTYPES, f"The array {name!r} holds {array.dtype}.")
        description = json.loads(metadata["description"])
        _require_shallow(description)
        yield description, arrays


def _require_format(metadata: Mapping[str, str], kind: str) -> None:
    found = metadata.get("format", "")
    if not found.startswith("dunnock "):
        raise ValueError("It holds arrays, but dunnock didn't write it.")
    if found != f"dunnock {kind}":
        raise ValueError(f"It is a {found}. dn.load opens models and Trainer.restore checkpoints.")
    if metadata["version"] not in map(str, range(1, LATEST + 1)):
        raise ValueError(
            f"It has format version {metadata['version']}, and this dunnock reads up to "
            f"{LATEST}. Upgrade dunnock."
        )


def _require_shallow(description: Any) -> None:
    level = [description]
    for _ in range(MAXIMUM_DEPTH):
        containers = [each for each in level if isinstance(each, dict | list | tuple)]
        level = [
            x for each in containers for x in (each.values() if isinstance(each, dict) else each)
        ]
    require(not level, f"A file's metadata and outputs nest less than {MAXIMUM_DEPTH} deep.")


def _checksum(text: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()
