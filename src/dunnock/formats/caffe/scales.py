"""The scale file of DeepTerrainRL and DeepLoco: `normalised = (value + offset) * scale`."""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path

import numpy as np

from dunnock.graph.types import Array, require
from dunnock.network import scaling
from dunnock.network.blueprint import Record
from dunnock.system.files import PathLike

_KEYS = {"input": ("InputOffset", "InputScale"), "output": ("OutputOffset", "OutputScale")}
_NEUTRAL = (0.0, 1.0)


def beside(weights: PathLike) -> Path:
    return Path(weights).with_name(f"{Path(weights).stem}_scale.txt")


def require_replaceable(path: Path) -> None:
    """Raise if there is a file at `path` that is no scale file."""
    if path.exists() and not re.match(
        rb'\s*\{\s*(\}|"(In|Out)put(Offset|Scale)")', path.read_bytes()
    ):
        raise FileExistsError(
            f"Saving these weights also writes {path}, but a file that holds no scales is there. "
            "Move it, or save under another name."
        )


def with_scale_file(record: Record, path: PathLike) -> Record:
    try:
        found = json.loads(Path(path).read_bytes(), parse_int=float)
    except RecursionError:
        raise ValueError("It is nested too deeply.") from None
    require(isinstance(found, dict), "It isn't a JSON object.")
    unknown = [key for key in found if not any(key in keys for keys in _KEYS.values())]
    require(not unknown, f"It has the unknown keys {unknown[:8]}.")
    for side, keys in _KEYS.items():
        if found.keys().isdisjoint(keys):
            continue
        port, *others = scaling.ports(record.blueprint, side)
        require(not others, f"It scales one {side}, but the net has {1 + len(others)}.")
        pair = [
            _numbers(found[key], key, port.node.type.row_shape) if key in found else np.array(value)
            for key, value in zip(keys, _NEUTRAL, strict=True)
        ]
        if any((array != value).any() for array, value in zip(pair, _NEUTRAL, strict=True)):
            record = scaling.with_scaling(record, **{side: pair})
            # All the digits, in case the model is to compute in float64.
            exact = (np.broadcast_to(array, port.node.type.row_shape) for array in pair)
            values = {**record.values, **dict(zip(port.weights, exact, strict=True))}
            record = dataclasses.replace(record, values=values)
    return record


def _numbers(items: object, key: str, shape: tuple[int, ...]) -> Array:
    size = int(np.prod(shape))
    if not isinstance(items, list) or not all(type(item) is float for item in items):
        raise ValueError(f"{key} isn't a list of numbers.")
    require(len(items) == size, f"{key} has {len(items)} numbers, but the net needs {size}.")
    return np.reshape(items, shape)


def as_scale_file(record: Record) -> bytes:
    contents = {}
    for side, pair in scaling.scaling_of(record).items():
        port, *others = scaling.ports(record.blueprint, side)
        require(not (others and pair), f"A scale file holds the scaling of only one {side}.")
        for key, values in zip(() if others else _KEYS[side], pair or _NEUTRAL, strict=False):
            array = np.broadcast_to(values, port.node.type.row_shape)
            contents[key] = [float(str(number)) for number in array.flat]  # The shortest digits.
    return json.dumps(contents, allow_nan=False).encode() + b"\n"
