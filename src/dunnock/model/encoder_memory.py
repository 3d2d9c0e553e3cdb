"""The encoder's half of a streamed encoder-decoder, which runs once for each sequence."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from dunnock.data.ragged import Ragged
from dunnock.graph.node import Graph
from dunnock.graph.rewrite import inline, substitute
from dunnock.graph.types import Array, Steps
from dunnock.model.inference import Inference
from dunnock.network.streaming.caches import split_context
from dunnock.ops import leaves
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variant import Signature, Traced


class EncoderMemory:
    """The results of all that depends only on the sequences among a stream's `fixed` inputs.

    `graph` is the decoder. It takes the inputs `names`, and then those results, `values`.
    `memories` are the layouts of those that are sequences.
    """

    def __init__(self, inference: Inference, fixed: Mapping[Any, Any]) -> None:
        whole, names = inference.graph, inference.blueprint.input_names
        inputs = dict(zip(names, whole.inputs, strict=True))
        steady = {
            x: leaves.full(x.shape, fixed[name], x.dtype).node
            for name, x in inputs.items()
            if isinstance(x.rows, Steps) and isinstance(fixed.get(name), numbers.Real)
        }
        if steady:
            rest = tuple(x for x in whole.inputs if x not in steady)
            whole = Graph(rest, tuple(substitute(whole.outputs, steady)))
        given = [name for name in names if name in fixed and inputs[name] not in steady]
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
