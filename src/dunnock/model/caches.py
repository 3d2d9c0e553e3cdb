"""The arrays of any length that a stream passes to its code, so that no length compiles more."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from dunnock.data.fields import OneSequence
from dunnock.data.ragged import Ragged
from dunnock.graph.node import Node
from dunnock.graph.rewrite import inline
from dunnock.graph.types import Array, Steps, require
from dunnock.model.inference import Inference
from dunnock.network.streaming.caches import split_context
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variant import Signature, Traced

_FIRST_ROWS = 64


class GrowingCaches:
    """The keys and values of all the steps so far. A buffer doubles when it is full."""

    def __init__(self, leaves: Sequence[Node], arrays: Sequence[Any] | None = None) -> None:
        self._buffers = [np.empty((0, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        self.arrays = list(self._buffers)  # The part of each that is filled.
        if arrays is not None:
            fields = (OneSequence("a cache of the state", leaf.type) for leaf in leaves)
            self.append([field.steps(x) for field, x in zip(fields, arrays, strict=True)])
            lengths = {(leaf.rows, len(x)) for leaf, x in zip(leaves, self.arrays, strict=True)}
            require(len(lengths) == len(dict(lengths)), "The state's caches differ in length.")

    def append(self, rows: Sequence[Array]) -> None:
        filled = []
        for number, (old, new) in enumerate(zip(self.arrays, rows, strict=True)):
            buffer, stop = self._buffers[number], len(old) + len(new)
            if stop > len(buffer):
                buffer = np.empty((max(2 * stop, _FIRST_ROWS), *old.shape[1:]), old.dtype)
                buffer[: len(old)] = old
                self._buffers[number] = buffer
            buffer[len(old) : stop] = new
            filled.append(buffer[:stop])
        self.arrays = filled


class Context:
    """What a stream needs of the sequences that are among its `fixed` inputs.

    `graph` takes the inputs `names` and then the `values`, whose layouts are the `memories`.
    """

    def __init__(self, inference: Inference, fixed: Mapping[Any, Any]) -> None:
        whole, names = inference.graph, inference.blueprint.input_names
        inputs = dict(zip(names, whole.inputs, strict=True))
        given = [name for name in names if name in fixed]
        self._first, self.graph = split_context(whole, [inputs[name] for name in given])
        self.names = [name for name in names if inputs[name] in self.graph.inputs]
        for name in given:
            is_whole = name not in self.names and any(
                isinstance(inputs[other].rows, Steps) for other in self.names
            )
            if isinstance(inputs[name].rows, Steps) and not is_whole:
                raise ValueError(
                    f"The model has no input {name!r} that isn't a sequence, or is a memory for "
                    "another. Give its steps to the stream."
                )
        outputs = self._first.outputs
        self.memories = list(dict.fromkeys(x.rows for x in outputs if isinstance(x.rows, Steps)))

        signature = Signature(tuple(inference.fields[names.index(name)] for name in given))
        self._function = inference.function(lambda *x: (signature, x), self._traced)
        self._arguments = [[deepcopy(fixed[name])] for name in given if outputs]
        self._draws = inference.draws
        self.values: list[Array] = []
        self.refresh()

    def refresh(self) -> None:
        """Compute the values from the weights as they are now."""
        if self._first.outputs:
            results = self._function(*self._arguments)
            self.values = [x.values if isinstance(x, Ragged) else x for x in results]

    def _traced(self, _: None, *given: Tensor) -> Traced:
        outputs = inline(self._first, [x.node for x in given])
        return self._draws.traced(list(map(Tensor, outputs)))
