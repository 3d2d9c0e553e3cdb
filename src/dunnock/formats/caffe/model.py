"""Reading and writing a Caffe model's three files. The net's text stays in the model's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dunnock.formats.caffe import scales
from dunnock.formats.caffe.net import Net
from dunnock.formats.caffe.schema import read_text
from dunnock.formats.caffe.weights import as_hdf5, from_fillers, read_weights
from dunnock.formats.errors import reading
from dunnock.network import scaling
from dunnock.network.blueprint import Record
from dunnock.ops.random import random_seed
from dunnock.system.files import PathLike, write_atomically

_TEXT = "caffe_net"


def read(
    path: PathLike,
    *,
    weights: PathLike | None = None,
    scale: PathLike | None = None,
    seed: int | None = None,
) -> Record:
    if Path(path).suffix.lower() == ".h5":
        raise ValueError(f"{path} holds only weights. Use dn.load('net.prototxt', weights=...).")
    seed = random_seed(seed)
    with reading(path, "a Caffe net"):
        text = read_text(path)
        net = Net(text)
        if weights is None:
            values = from_fillers(net.parameters, seed)
        else:
            with reading(weights, f"the weights of {path}"):
                values = read_weights(weights, net.parameters)
    record = Record(net.blueprint, values, seed, {_TEXT: text})
    if scale is None and weights is not None and scales.beside(weights).exists():
        scale = scales.beside(weights)
    if scale is None:
        return record
    with reading(scale, f"the scale file of {path}"):
        return scales.with_scale_file(record, scale)


def net_text(metadata: Mapping[str, Any]) -> str:
    text = metadata.get(_TEXT)
    if not isinstance(text, str):
        raise ValueError(
            f"This needs a model that was loaded from a Caffe net, and still has "
            f"metadata[{_TEXT!r}]."
        )
    return text


def write(path: PathLike, record: Record) -> None:
    """For ".h5", the weights and the scale file beside them; for ".prototxt", the net."""
    if record.blueprint.is_quantized:
        raise ValueError("Caffe can't express a quantised model. Save the float model instead.")
    text = net_text(record.metadata)
    net = Net(text)
    ports = (p for side in ("input", "output") for p in scaling.ports(record.blueprint, side))
    scalings = {name for port in ports for name in port.weights}
    ours = {name: value.shape for name, value in record.values.items() if name not in scalings}
    theirs = {name: parameter.shape for name, parameter in net.parameters.items()}
    if wrong := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        raise ValueError(f"The model and its Caffe net disagree on the weights {wrong}.")
    if Path(path).suffix.lower() != ".h5":
        write_atomically(path, text.encode())
        return
    # The scale file is always written, so that an older one can't be taken for this model's.
    weights, scale = as_hdf5(net, record.values), scales.as_scale_file(record)
    scales.require_replaceable(scales.beside(path))
    write_atomically(path, weights)
    write_atomically(scales.beside(path), scale)
