"""`dn.Stream`, which holds a stream's state and runs a model a step or a block at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.data.fields import Field, OneSequence, feed
from dunnock.graph import tree
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import substitute
from dunnock.graph.types import Array, ShapeError, Steps
from dunnock.model import generation
from dunnock.model.encoder_memory import EncoderMemory
from dunnock.model.inference import Inference, one_row
from dunnock.model.inputs import in_order
from dunnock.model.kv_caches import KVCaches
from dunnock.network.streaming.blocks import streamed
from dunnock.ops import shapes
from dunnock.ops.control import has_draws
from dunnock.ops.tensor import Tensor
from dunnock.runtime.function import Function
from dunnock.runtime.variables import Variables
from dunnock.runtime.variant import Signature, Traced
from dunnock.system.locks import new_lock


class Stream:
    """Call it with one step, without a batch axis, or `process` a block of them. It gives what
    `predict` would, had it seen all the steps since the last reset. It reads the live weights."""

    def __init__(self, inference: Inference, fixed: Mapping[Any, Any]) -> None:
        fields = dict(zip(inference.blueprint.input_names, inference.fields, strict=True))
        if unknown := [name for name in fixed if name not in fields]:
            raise ValueError(f"The model has no input {unknown[0]!r} that isn't a sequence.")
        self._inference, self._encoder = inference, EncoderMemory(inference, fixed)
        self._streamed = streamed(self._encoder.graph, memories=self._encoder.memories)
        self._caches = KVCaches(self._streamed.caches)
        self._rates = self._streamed.rates
        self._state = Variables(new_lock(), inference.weights.allocate)
        shown = {each.leaf: f"array {n}" for n, each in enumerate(self._streamed.carried)}
        self._leaves = {x: shown.get(x, str(n)) for n, x in enumerate(self._streamed.state)}
        for leaf, name in self._leaves.items():
            self._state.add(name, np.zeros(leaf.shape), leaf.dtype)
        self._started = self._leaves[self._streamed.state[0]]

        self._fixed = Variables(self._state.lock)
        for name, value in fixed.items():
            if name in self._encoder.names:
                field = one_row(fields[name])
                self._fixed.add(name, feed([field], [value])[1][0], field.type.dtype)
        self._call = Variables(self._state.lock)  # Which of the model's random keys it uses.
        if has_draws(self._streamed.graph.nodes):
            self._call.add("call", inference.draws.take(), "int32")
        self._names = [name for name in fields if name not in fixed]
        given = [fields[name] for name in self._names]
        block = self._block_fields(given)
        # After the model's inputs come the encoder's results, the block lengths and the KV caches.
        rest = self._streamed.graph.inputs[len(self._encoder.names) : -len(self._streamed.state)]
        self._step = self._function([*map(one_row, given), *map(_field_for, rest)], self._one_step)
        self._block = self._function([*block, *map(_field_for, rest)], self._one_block)
        self._sequence_input = next((n, x) for n, x in enumerate(block) if type(x) is OneSequence)
        self._is_plain = not rest  # The code then needs nothing from Python but the caller's input.

    def __call__(self, x: Any) -> Any:
        """The output for the next step."""
        if self._is_plain:
            return self._step.call(x)
        return self._run(self._step, x, [0] * len(self._rates.layouts))

    def process(self, block: Any) -> Any:
        """Take any number of steps, `(steps, ...)`, and give the output steps that they complete.

        An output that summarises the sequence has no time axis: it is of all the steps so far.
        """
        if self._is_plain:
            return self._block.call(block)
        if not self._rates.layouts:
            return self._run(self._block, block, [])
        number, field = self._sequence_input
        x = in_order(block, self._names)[number]
        steps = len(x) if type(x) is np.ndarray and x.ndim else len(field.steps(x))
        with self._state.lock:
            started, position, *_ = self._state.arrays.values()
            before = int(np.asarray(position)) if np.asarray(started) else 0
            return self._run(self._block, block, self._rates.counts(before, steps))

    def generate(
        self,
        prompt: Sequence[int] | Array,
        steps: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        end: int | None = None,
        seed: int | np.random.Generator | None = None,
        output: str | None = None,
    ) -> Array:
        """Take the ids of `prompt`, and draw up to `steps` more, each the next step's input.

        The model gives logits, or their softmax, in its only `output` or the one of that name. They
        are divided by `temperature`, where 0 takes the likeliest id, and cut to the `top_k`. The id
        `end` is the last. The stream is left as it was when it chose the last id.
        """
        scores = generation.Scores(self, self._inference, self._names, output)
        return generation.sample(scores, prompt, steps, temperature, top_k, end, seed)

    def beam_search(
        self,
        prompt: Sequence[int] | Array,
        steps: int,
        *,
        width: int = 4,
        end: int | None = None,
        length_penalty: float = 0.0,
        output: str | None = None,
    ) -> list[tuple[Array, float]]:
        """Up to `width` continuations of `prompt`, each as `(ids, log-probability)`, best first.

        They are ranked by `log-probability / length ** length_penalty`. The rest is as in
        `generate`, and the stream is left as the best one would leave it.
        """
        scores = generation.Scores(self, self._inference, self._names, output)
        return generation.beam_search(scores, prompt, steps, width, end, length_penalty)

    @property
    def latency(self) -> int:
        """How many steps the first output waits for, after the first step: 0 if it is causal."""
        return self._rates.latency

    def reset(self) -> None:
        """Begin a new sequence."""
        with self._state.lock:
            self._encoder.refresh()
            self._replace_state({self._started: False}, KVCaches(self._streamed.caches))

    def get_state(self) -> tuple[Array, ...] | None:
        """A copy of each array that is carried between steps, or `None` before the first step."""
        with self._state.lock:
            named, caches = self._state.get(), [x.copy() for x in self._caches.arrays]
        if not named[self._started]:
            return None
        arrays = {leaf: named[name] for leaf, name in self._leaves.items()}
        return (*(each.shown(arrays) for each in self._streamed.carried), *caches)

    def set_state(self, state: Sequence[Any] | None) -> None:
        """Continue from a state that `get_state` gave, or from arrays of the same shapes."""
        if state is None:
            self.reset()
            return
        arrays = state if isinstance(state, tuple | list) else [state]
        carried = self._streamed.carried
        if len(arrays) != len(carried) + len(self._streamed.caches):
            expected = [each.leaf.shape for each in carried]
            expected += [("steps", *cache.shape[1:]) for cache in self._streamed.caches]
            raise ShapeError(
                f"The state is arrays of shapes {expected}, but got {len(arrays)} arrays."
            )
        values = {name: np.zeros(leaf.shape) for leaf, name in self._leaves.items()}
        for each, array in zip(carried, arrays, strict=False):
            values |= {self._leaves[leaf]: value for leaf, value in each.stored(array).items()}
        caches = KVCaches(self._streamed.caches, arrays[len(carried) :])
        with self._state.lock:
            self._replace_state(values | {self._started: True}, caches)

    def _replace_state(self, values: Mapping[str, Any], caches: KVCaches) -> None:
        """It takes a new random key, so that going back to a state doesn't repeat its draws."""
        self._call.set({name: self._inference.draws.take() for name in self._call.arrays})
        with self._rollback_on_error():
            self._state.set(values)
            self._caches = caches

    def _run(self, function: Function, x: Any, counts: Sequence[int]) -> Any:
        markers = [np.empty((count, 0), bool) for count in counts]
        with self._state.lock, self._rollback_on_error():
            cached = self._caches.arrays
            output, *rows = function.call(x, *self._encoder.values, *markers, *cached)
            self._caches.append(rows)
        return output

    @contextlib.contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        """The state and the caches change one after the other, so Ctrl-C must undo both."""
        caches, arrays = self._caches, self._caches.arrays
        state = self._state.get() if arrays else {}
        try:
            yield
        except BaseException:
            self._state.write(state)
            self._caches, caches.arrays = caches, arrays
            raise

    def _function(self, fields: Sequence[Field], body: Callable[..., Traced]) -> Function:
        signature = Signature(tuple(fields))
        return self._inference.function(
            lambda x, *rest: (signature, [*in_order(x, self._names), *rest]), body
        )

    def _block_fields(self, given: Sequence[Field]) -> list[Field]:
        """The first sequence input takes the graph's layout. Tracing unifies the others with it."""
        [layout] = {x.rows for x in self._streamed.inputs[: len(self._encoder.names)] if x.rows}
        fields: list[Field] = []
        for field in given:
            if isinstance(field.type.rows, Steps):
                rows = Steps(field.name) if any(each.type.rows for each in fields) else layout
                type = field.type.with_shape((rows, *field.type.row_shape))
                fields.append(OneSequence(field.name, type))
            else:
                fields.append(one_row(field))
        return fields

    def _one_step(self, _: None, *given: Tensor) -> Traced:
        single = streamed(self._encoder.graph, single=True, memories=self._encoder.memories)
        return self._applied(single.graph, given)

    def _one_block(self, _: None, *given: Tensor) -> Traced:
        shapes.common_extent(x.rows for x in given[: len(self._names)])
        return self._applied(self._streamed.graph, given)

    def _applied(self, graph: Graph, given: Sequence[Tensor]) -> Traced:
        """Apply a step's or a block's graph to the live state, as a batch of one sample."""
        blueprint = self._inference.blueprint
        named = dict(zip(self._names, given, strict=False)) | self._fixed.tensors
        inputs = [x if x.rows else x[None] for x in map(named.__getitem__, self._encoder.names)]
        state = list(self._state.tensors.values())
        arguments = [x.node for x in [*inputs, *given[len(self._names) :], *state]]
        roots = [*graph.outputs, *(value for _, value in graph.updates)]
        results = substitute(roots, dict(zip(graph.inputs, arguments, strict=True)))
        outputs = [
            Tensor(y)[0] if node.rows and not y.rows else Tensor(y)
            for node, y in zip(blueprint.output_nodes, results, strict=False)
        ]
        updates = list(zip(state, map(Tensor, results[len(graph.outputs) :]), strict=True))
        output = tree.refill(blueprint.outputs, outputs)
        rows = map(Tensor, results[len(outputs) : len(graph.outputs)])
        key = self._inference.draws.key(self._call.tensors.get("call", 0))
        return Traced(output if self._is_plain else (output, *rows), updates, key)


def _field_for(node: Node) -> Field:
    return (OneSequence if node.rows else Field)("the stream's state", node.type)
