"""`dn.Stream`, which holds a stream's state and runs a model a step or a block at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.data.fields import Field, OneSequence, feed
from dunnock.graph import tree
from dunnock.graph.devices import to_host
from dunnock.graph.node import Graph
from dunnock.graph.rewrite import substitute
from dunnock.graph.types import Array, ShapeError, Steps
from dunnock.model.inference import Inference, one_row
from dunnock.model.inputs import in_order
from dunnock.network.streaming.blocks import streamed
from dunnock.ops import shapes
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variables import Variables
from dunnock.runtime.variant import Signature, Traced
from dunnock.system.locks import new_lock


class Stream:
    """Call it with one step, without a batch axis, or `process` a block of them. It gives what
    `predict` would, had it seen all the steps since the last reset. It reads the live weights."""

    def __init__(self, inference: Inference, fixed: Mapping[str, Any]) -> None:
        self._inference, self._streamed = inference, streamed(inference.graph)
        self._rates = self._streamed.rates
        self._state = Variables(new_lock(), inference.weights.xp)
        shown = {each.leaf: f"array {n}" for n, each in enumerate(self._streamed.carried)}
        self._leaves = {x: shown.get(x, str(n)) for n, x in enumerate(self._streamed.state)}
        for leaf, name in self._leaves.items():
            self._state.add(name, np.zeros(leaf.shape), leaf.dtype)
        self._started, *self._others = self._leaves.values()

        fields = dict(zip(inference.blueprint.input_names, inference.fields, strict=True))
        self._fixed = Variables(self._state.lock)
        for name, value in fixed.items():
            if name not in fields or isinstance(fields[name].type.rows, Steps):
                raise ValueError(f"The model has no input {name!r} that isn't a sequence.")
            field = one_row(fields[name])
            self._fixed.add(name, feed([field], [value])[1][0], field.type.dtype)
        self._names = [name for name in fields if name not in fixed]
        given = [fields[name] for name in self._names]
        step, block = Signature(tuple(map(one_row, given))), self._block_signature(given)
        self._step = inference.function(lambda x: (step, in_order(x, self._names)), self._one_step)
        self._block = inference.function(
            lambda x, *markers: (block, [*in_order(x, self._names), *markers]), self._one_block
        )
        self._timed = next((n, x) for n, x in enumerate(block.fields) if type(x) is OneSequence)

    def __call__(self, x: Any) -> Any:
        """The output for the next step."""
        return self._step.call(x)

    def process(self, block: Any) -> Any:
        """Take any number of steps, `(steps, ...)`, and give the output steps that they complete.

        An output that summarises the sequence has no time axis: it is of all the steps so far.
        """
        if not self._rates.layouts:
            return self._block.call(block)
        number, field = self._timed
        x = in_order(block, self._names)[number]
        steps = len(x) if type(x) is np.ndarray and x.ndim else len(field.steps(x))
        with self._state.lock:
            arrays = self._state.arrays
            position = int(to_host(arrays[self._others[0]])) if arrays[self._started] else 0
            counts = self._rates.counts(position, steps)
            return self._block.call(block, *[np.empty((count, 0), bool) for count in counts])

    @property
    def latency(self) -> int:
        """How many steps the first output waits for, after the first step: 0 if it is causal."""
        return self._rates.latency

    def reset(self) -> None:
        """Begin a new sequence."""
        self._state.set({self._started: False})

    def get_state(self) -> tuple[Array, ...] | None:
        """A copy of each array that is carried between steps, or `None` before the first step."""
        named = self._state.get()
        if not named[self._started]:
            return None
        arrays = {leaf: named[name] for leaf, name in self._leaves.items()}
        return tuple(each.shown(arrays) for each in self._streamed.carried)

    def set_state(self, state: Sequence[Any] | None) -> None:
        """Continue from a state that `get_state` gave, or from arrays of the same shapes."""
        if state is None:
            self.reset()
            return
        arrays = state if isinstance(state, tuple | list) else [state]
        carried = self._streamed.carried
        if len(arrays) != len(carried):
            expected = [each.leaf.shape for each in carried]
            raise ShapeError(
                f"The state is arrays of shapes {expected}, but got {len(arrays)} arrays."
            )
        values = {name: np.zeros(leaf.shape) for leaf, name in self._leaves.items()}
        for each, array in zip(carried, arrays, strict=True):
            values |= {self._leaves[leaf]: value for leaf, value in each.stored(array).items()}
        self._state.set(values | {self._started: True})

    def _block_signature(self, given: Sequence[Field]) -> Signature:
        """The first sequence has the graph's layout. Tracing pairs the others with it."""
        [layout] = {x.rows for x in self._streamed.inputs if x.rows}
        fields: list[Field] = []
        for field in given:
            if isinstance(field.type.rows, Steps):
                rows = Steps(field.name) if any(each.type.rows for each in fields) else layout
                type = field.type.with_shape((rows, *field.type.row_shape))
                fields.append(OneSequence(field.name, type))
            else:
                fields.append(one_row(field))
        return Signature(
            (*fields, *(OneSequence("a rate", x.type) for x in self._streamed.markers))
        )

    def _one_step(self, _: None, *given: Tensor) -> Traced:
        return self._applied(streamed(self._inference.graph, single=True).graph, given)

    def _one_block(self, _: None, *given: Tensor) -> Traced:
        shapes.common_extent(x.rows for x in given[: len(self._names)])
        return self._applied(self._streamed.graph, given)

    def _applied(self, graph: Graph, given: Sequence[Tensor]) -> Traced:
        """A graph on the live state. What has no rows gains an axis of 1, and loses it after."""
        blueprint = self._inference.blueprint
        named = dict(zip(self._names, given, strict=False)) | self._fixed.tensors
        inputs = [x if x.rows else x[None] for x in map(named.__getitem__, blueprint.input_names)]
        state = list(self._state.tensors.values())
        arguments = [x.node for x in [*inputs, *given[len(self._names) :], *state]]
        roots = [*graph.outputs, *(value for _, value in graph.updates)]
        results = substitute(roots, dict(zip(graph.inputs, arguments, strict=True)))
        outputs = [
            Tensor(y)[0] if node.rows and not y.rows else Tensor(y)
            for node, y in zip(blueprint.output_nodes, results, strict=False)
        ]
        updates = list(zip(state, map(Tensor, results[len(outputs) :]), strict=True))
        return Traced(tree.refill(blueprint.outputs, outputs), updates)
