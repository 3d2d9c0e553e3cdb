"""The encoder's half of a streamed encoder-decoder, which runs once for each sequence."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

from dunnock.data.ragged import values_of
from dunnock.graph.node import Graph, Node, Placeholder, depends_on
from dunnock.graph.rewrite import inline, row_types, substitute
from dunnock.graph.types import Array, Steps
from dunnock.model.inference import Inference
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
        constant = {
            x: leaves.full(x.shape, fixed[name], x.dtype).node
            for name, x in inputs.items()
            if isinstance(x.rows, Steps) and isinstance(fixed.get(name), numbers.Real)
        }
        if constant:
            rest = tuple(x for x in whole.inputs if x not in constant)
            whole = Graph(rest, tuple(substitute(whole.outputs, constant)))
        given = [name for name in names if name in fixed and inputs[name] not in constant]
        self._encoder, self.graph = _split_encoder(whole, [inputs[name] for name in given])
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
        outputs = self._encoder.outputs
        self.memories = list(dict.fromkeys(x.rows for x in outputs if isinstance(x.rows, Steps)))

        signature = Signature(tuple(inference.fields[names.index(name)] for name in given))
        self._function = inference.function(lambda *x: (signature, x), self._traced)
        self._arguments = [[deepcopy(fixed[name])] for name in given if outputs]
        self._draws = inference.draws
        self.values: list[Array] = []
        self.refresh()

    def refresh(self) -> None:
        """Compute the values from the weights as they are now."""
        if self._encoder.outputs:
            results = self._function(*self._arguments)
            self.values = [*map(values_of, results)]

    def _traced(self, _: None, *given: Tensor) -> Traced:
        outputs = inline(self._encoder, [x.node for x in given])
        return self._draws.traced(list(map(Tensor, outputs)))


def _split_encoder(graph: Graph, fixed: Collection[Node]) -> tuple[Graph, Graph]:
    """The encoder, which is the work on sequences that needs only `fixed` inputs, and the decoder.

    The decoder takes the graph's inputs, less the fixed sequences, and then the encoder's outputs.
    """
    fed = set(graph.inputs) - set(fixed)
    streamed = {x.rows.source for x in fed if isinstance(x.rows, Steps)}

    def sources(node: Node) -> set[str | int]:
        return {rows.source for rows in row_types(node) if isinstance(rows, Steps)}

    per_step = depends_on(graph, lambda node: node in fed or sources(node) & streamed)
    whole = depends_on(graph, sources) - per_step
    read = [x for node in graph.nodes if node in per_step for x in node.inputs] + [*graph.outputs]
    passed = {x: Node(Placeholder(x.type)) for x in read if x in whole}
    inputs = (x for x in graph.inputs if x not in whole)
    rest = Graph((*inputs, *passed.values()), tuple(substitute(graph.outputs, passed)))
    return Graph(tuple(fixed), tuple(passed)), rest
