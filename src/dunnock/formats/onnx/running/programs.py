"""A compiled segment, called with the file's own arrays."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dunnock.data.fields import Field
from dunnock.data.ragged import EndToEnd, Ragged
from dunnock.formats.onnx import files
from dunnock.formats.onnx.running.patterns import BATCH, Pattern, Sizes, Values, matched
from dunnock.formats.onnx.running.segments import Arrangement, Segment, input_type
from dunnock.graph.types import Array, Type
from dunnock.ops.tensor import Tensor
from dunnock.runtime.backend import Backend
from dunnock.runtime.function import Function
from dunnock.runtime.variant import Signature, Traced

_KEY = ""  # No value has this name.


class Program:
    """`function` takes a dict of arrays, laid out as `body` takes its tensors."""

    def __init__(
        self, segment: Segment, body: Callable[..., Sequence[Tensor]], backend: Backend
    ) -> None:
        self.segment, self.outputs = segment, tuple(segment.outputs)
        types = {name: input_type(x) for name, x in segment.inputs.items()}
        types |= {_KEY: Type("int32", ())} if segment.draws else {}
        signature = Signature(tuple(Field(f"input {name!r}", x) for name, x in types.items()))
        self.signature = signature
        self.function = Function(
            lambda arrays: (signature, [arrays[name] for name in types]),
            lambda _, *tensors: Traced(list(body(*tensors))),
            "float32",
            backend,
        )
        self._packers = {name: _packer(x) for name, x in segment.inputs.items()}
        self._pinned = {
            name: (np.dtype(x.dtype), np.array(x.contents, x.dtype).tobytes())
            for name, x in segment.inputs.items()
            if x.contents is not None
        }
        moves = segment.draws or any(x.times or x.batch for x in segment.inputs.values())
        self._is_plain = not moves and all(y == Arrangement() for y in segment.outputs.values())

    def sizes(self, values: Values) -> Sizes | None:
        """The sizes of the open axes, if the program is right for these values."""
        sizes = matched(self.segment.inputs, values)
        if sizes and not all(sizes[x] in valid for x, valid in self.segment.lengths.items()):
            return None
        return sizes

    def arguments(self, values: Values, samples: int) -> dict[str, Any]:
        packers = self._packers  # In the caller's order, so that a call plan fits its own dict.
        arrays = {name: packers[name](x, samples) for name, x in values.items() if name in packers}
        if self.segment.draws:
            arrays[_KEY] = np.frombuffer(os.urandom(4), "int32").reshape(())
        return arrays

    def __call__(self, values: Values, sizes: Sizes) -> None:
        samples = sizes.get(BATCH, 1)
        results = iter(self.function.call(self.arguments(values, samples)))
        for name, arrangement in self.segment.outputs.items():
            values[name] = _unpacked(results, arrangement, samples)

    def shortcut(self) -> Callable[[Any], list[Array] | None] | None:
        """A native call on the caller's own dict, if no array needs rearranging.

        It gives `None` for a dict that doesn't fit.
        """
        if not self._is_plain:
            return None
        return self._attempt_if_pinned if self._pinned else self.function.attempt

    def _attempt_if_pinned(self, feed: Any) -> Any:
        if type(feed) is not dict:
            return None
        for name, (dtype, data) in self._pinned.items():
            x = np.asarray(feed.get(name))
            if x.dtype != dtype or x.tobytes() != data:
                return None
        return self.function.attempt(feed)


def _packer(pattern: Pattern) -> Callable[[Array, int], Any]:
    batch, times = [] if pattern.batch is None else [pattern.batch], pattern.times
    order, row = (*batch, *times, *pattern.fixed), input_type(pattern).row_shape
    moves, widens = order != tuple(sorted(order)), pattern.dtype == "bfloat16"

    def pack(x: Array, samples: int) -> Any:
        x = x.astype("float32") if widens else x  # NumPy doesn't count bfloat16 among its floats.
        x = x.transpose(order) if moves else x
        if not times:
            return x
        length = x.shape[len(batch)]
        x = x if batch or samples == 1 else np.broadcast_to(x, (samples, *x.shape))
        return Ragged(EndToEnd(x.reshape(samples * length, *row), np.array([length] * samples)))

    return pack


def _unpacked(results: Iterator[Any], how: Arrangement | list[Arrangement], samples: int) -> Any:
    if isinstance(how, list):
        return [_unpacked(results, each, samples) for each in how]
    y = next(results)
    if isinstance(y, Ragged):
        y = y.values
        y = y.reshape(samples, len(y) // samples, *y.shape[1:])
    y = y[0, ...] if how.hides_samples else y
    y = y.transpose(how.order) if how.order else y
    if merged := how.merged:
        y = y.reshape(*y.shape[: merged.start], math.prod(y.shape[merged]), *y.shape[merged.stop :])
    return y.astype(files.numpy_type(how.narrow)) if how.narrow else y
