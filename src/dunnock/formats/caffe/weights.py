"""A net's weights: from its fillers, from HDF5, and back to HDF5."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from dunnock.formats.caffe.net import Net, ParamBlob
from dunnock.formats.caffe.schema import enum_name
from dunnock.formats.errors import inside
from dunnock.graph.types import Array, require
from dunnock.system.extras import optional
from dunnock.system.files import PathLike

MAXIMUM_FILLED = 2**26  # Values in a net that comes without weights.
MAXIMUM_COMPRESSION = 16


def from_fillers(parameters: Mapping[str, ParamBlob], seed: int) -> dict[str, Array]:
    total = sum(math.prod(parameter.shape) for parameter in parameters.values())
    require(
        total <= MAXIMUM_FILLED,
        f"It has {total:,} weights, and without a file of them the most is {MAXIMUM_FILLED:,}.",
    )
    rng, values = np.random.default_rng(seed), {}
    for name, parameter in parameters.items():
        with inside(f"The filler of {name!r}"):
            values[name] = parameter.from_stored(_draw(parameter, rng))
    return values


def _draw(parameter: ParamBlob, rng: np.random.Generator) -> Array:
    filler, shape = parameter.filler, parameter.stored_shape
    numbers = [filler.value, filler.min, filler.max, filler.mean, filler.std]
    require(max(map(abs, numbers)) < 1e37 and not np.isnan(numbers).any(), "It isn't finite.")
    fan_in, fan_out = (math.prod(shape) / extent for extent in (*shape, 1)[:2])
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    fan = fans[enum_name(filler, "variance_norm")]
    match filler.type:
        case "constant":
            return np.full(shape, filler.value)
        case "uniform":
            return rng.uniform(filler.min, filler.max, shape)
        case "gaussian":
            return rng.normal(filler.mean, filler.std, shape)
        case "xavier":
            return rng.uniform(-math.sqrt(3 / fan), math.sqrt(3 / fan), shape)
        case "msra":
            return rng.normal(0, math.sqrt(2 / fan), shape)
    raise ValueError(f"{filler.type!r} isn't constant, uniform, gaussian, xavier or msra.")


def read_weights(path: PathLike, parameters: Mapping[str, ParamBlob]) -> dict[str, Array]:
    h5py = optional("h5py", extra="caffe")
    with open(path, "rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                found = _datasets(h5py, file)
                return _matched(found, parameters, os.fstat(stream.fileno()).st_size)
        except (OSError, RuntimeError, LookupError, TypeError, OverflowError) as error:
            raise ValueError(f"It is damaged, or isn't HDF5: {error}.") from None


def _datasets(h5py: Any, file: Any) -> dict[str, Any]:
    """Every dataset under /data. The walk follows no link, and visits nothing twice."""
    plain = isinstance(file.get("data", getlink=True), h5py.HardLink)
    require(plain and isinstance(file["data"], h5py.Group), "It has no group /data.")
    found: dict[str, Any] = {}
    file["data"].visititems(found.__setitem__)
    return {name: item for name, item in found.items() if isinstance(item, h5py.Dataset)}


def _matched(
    datasets: Mapping[str, Any], parameters: Mapping[str, ParamBlob], file_bytes: int
) -> dict[str, Array]:
    places = {f"{each.layer}/{each.index}": name for name, each in parameters.items()}
    missing = [f"{name} (/data/{place})" for place, name in places.items() if place not in datasets]
    require(not missing, f"It lacks the weights {', '.join(missing)}.")
    unused = [f"/data/{place}" for place in datasets if place not in places]
    require(not unused, f"The net has no use for {', '.join(unused[:20])}.")
    for place, name in places.items():
        dataset, wanted = datasets[place], parameters[name].stored_shape
        shape = dataset.shape or ()  # Old files give every blob four axes.
        fits = shape == (1,) * (len(shape) - len(wanted)) + wanted
        require(fits, f"/data/{place} has shape {shape}, but the net needs {wanted}.")
        require(dataset.dtype.kind == "f", f"/data/{place} holds {dataset.dtype}, not floats.")
        here = not dataset.external and not dataset.is_virtual and dataset.id.get_storage_size()
        require(here, f"The values of /data/{place} aren't in the file.")
    claimed = sum(
        max(each.size, math.prod(each.chunks or ())) * each.dtype.itemsize
        for each in datasets.values()
    )
    require(
        claimed <= MAXIMUM_COMPRESSION * file_bytes,
        f"It claims {claimed:,} bytes of weights, but has {file_bytes:,}.",
    )
    return {name: parameters[name].from_stored(datasets[at][()]) for at, name in places.items()}


def as_hdf5(net: Net, values: Mapping[str, Array]) -> bytes:
    """Caffe lists the groups just under /data, and gives each to the last layer of that name."""
    contents = io.BytesIO()
    with optional("h5py", extra="caffe").File(contents, "w") as file:
        group = file.create_group("data")
        for name, each in net.parameters.items():
            require(
                each.layer != "." and {"/", "\0"}.isdisjoint(each.layer),
                f"HDF5 would read the layer name {each.layer!r} as another path, and Caffe would "
                "ignore its weights. Rename it in the net.",
            )
            require(
                each.layer not in net.shadowed,
                f"Caffe would give the weights of {each.layer!r} to a later layer of that name. "
                "Rename that one in the net.",
            )
            group[f"{each.layer}/{each.index}"] = values[name].transpose(each.order)
    return contents.getvalue()
