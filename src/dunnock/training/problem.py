"""A model and a loss: how examples are read, and the objective as tensor code."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dunnock.formats import scaling
from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, made_for
from dunnock.graph.types import DTYPES, Samples, ShapeError, Steps, Type
from dunnock.nn import network, pairs
from dunnock.nn.model import Model
from dunnock.ops import leaves
from dunnock.ops.tensor import Operand, Tensor
from dunnock.ops.tracing import trace
from dunnock.runtime.feed import Data, Field, feed
from dunnock.runtime.function import Function
from dunnock.runtime.locks import all_of
from dunnock.runtime.mpi import team_for
from dunnock.runtime.ragged import Ragged, as_sequences, no_steps
from dunnock.runtime.shared import SharedFunction
from dunnock.runtime.stored import as_rows
from dunnock.runtime.variant import Signature, Traced
from dunnock.training.losses import Penalty
from dunnock.training.scoring import Score, mean_and_count, same_shape


@dataclass(frozen=True)
class Arrangement:
    """What follows the model's inputs among a function's fields."""

    targets: tuple[str | None, ...]  # Their keys in a dict, or `None` for the only one.
    weighted: bool
    vectors: tuple[str, ...]


@dataclass(frozen=True)
class Examples:
    """A batch in traced code, and any flat vectors that came with it."""

    inputs: Sequence[Tensor]
    target: Any
    sample_weight: Tensor | None
    vectors: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    network: network.Applied
    loss: Tensor
    count: Tensor
    skipped: Operand


class Problem:
    def __init__(
        self, model: Model, loss: Score, penalty: Penalty | Sequence[Penalty] | None, comm: Any
    ) -> None:
        if not isinstance(model, Model) or not callable(loss):
            raise TypeError(f"Expected a dn.Model and a loss function, got {model!r} and {loss!r}.")
        self.model, self.loss = model, loss
        self.penalties: Sequence[Penalty] = [penalty] if callable(penalty) else penalty or []
        self.comm, self.team = comm, team_for(comm)
        self._signatures: dict[Hashable, Signature] = {}
        self._losses = self.function(self._unaveraged, alone=True)
        self._mixing: dict[Signature, bool] = {}
        self._lock: Any = None
        if self.team.size > 1:
            self._start_from_first_rank()

    def function(
        self,
        body: Callable[[Examples], Traced],
        *vectors: str,
        alone: bool = False,
        divides: bool = False,
    ) -> Function:
        """`body` as a function of `(x, y, sample_weight, *vectors)`.

        Unless it is `alone`, the team calls it together: see `SharedFunction`.
        """

        def describe(x: Any, y: Any, weight: Any, *values: Any) -> tuple[Signature, list[Any]]:
            return self.describe(x, y, weight, dict(zip(vectors, values, strict=True)))

        def traced(arrangement: Arrangement, *tensors: Tensor) -> Traced:
            return body(self._examples(arrangement, tensors))

        definition = describe, traced, self.model.dtype, self.model.backend
        if alone or self.team.size == 1:
            return Function(*definition)
        return SharedFunction(*definition, team=self.team, divides=divides)

    def parts(self, function: Function, *arguments: Any) -> Iterator[Any]:
        """The results over a data set: in parts of a bounded size, if samples stand alone."""
        small = function.takes_at_once(arguments[0])
        if small or self.team.any(self.mixes_samples(*arguments[:3])):
            return iter([function(*arguments)])
        return function.in_parts(*arguments)

    def mixes_samples(self, *arguments: Any) -> bool:
        """Whether the network or the loss lets one sample's loss depend on the others."""
        signature, values = self._losses.describe(*arguments)
        if signature not in self._mixing:
            if (graph := self._graph(signature, values)) is None:
                return False
            self._mixing[signature] = network.mixes_samples(graph)
        return self._mixing[signature]

    def lock(self, *arguments: Any) -> Any:
        """What to hold across calls: the locks of the model, and of any that the loss reads."""
        if self._lock is None and (graph := self._graph(*self._losses.describe(*arguments))):
            read = (n.op.cell.lock for n in graph.nodes if isinstance(n.op, leaves.Variable))
            self._lock = all_of([self.model._inference.lock, *read])
        return self._lock or self.model._inference.lock

    def _graph(self, signature: Signature, values: Sequence[Any]) -> Graph | None:
        """The unaveraged losses, unless there are no samples: an empty list hides its type."""
        batch, _ = feed(signature.fields, signature.samples(signature.read(values), 0, 1))
        return self._losses.variant(signature, batch).graph if batch.samples else None

    def _start_from_first_rank(self) -> None:
        model = self.model
        with self.team.together():
            weights, seed = self.team.from_first(lambda: (model.get_weights(), model.seed))
            pairs.require_alike(model._weights.arrays, weights)
            model.set_weights(weights)
            model._reseed(seed)

    def _unaveraged(self, examples: Examples) -> Traced:
        losses = self._losses_of(self.model._inference.apply(examples.inputs), examples)
        return Traced([losses] if isinstance(losses, Tensor) else [])

    def outcome(
        self, examples: Examples, weights: Mapping[str, Tensor], *, training: bool
    ) -> Outcome:
        """The objective, with `weights` in place of the model's own."""
        weights = {**self.model._weights.tensors, **weights}
        blueprint = self.model._fixed_blueprint()
        applied = network.apply(blueprint, examples.inputs, weights, training=training)
        with made_for("loss"):
            losses = self._losses_of(applied, examples)
            loss, count, skipped = mean_and_count(losses, examples.sample_weight, "loss")
            return Outcome(applied, loss + self.penalty(weights), count, skipped)

    def _losses_of(self, applied: network.Applied, examples: Examples) -> Any:
        return self.loss(applied.normalised, self._normalised(applied.normalised, examples.target))

    def _normalised(self, output: Any, target: Any) -> Any:
        """The target in the units of the normalised output. Several go by their outputs' names."""
        blueprint, weights = self.model._blueprint, self.model._weights.tensors
        outputs = zip(scaling.ports(blueprint, "output"), tree.leaves(output), strict=True)
        scaled = [(port, y) for port, y in outputs if port.is_scaled(blueprint)]
        if target is None or not scaled:
            return target
        targets = dict(target) if isinstance(target, dict) else {scaled[0][0].name: target}
        for port, y in scaled:
            if port.name not in targets:
                raise ValueError(
                    f"The model scales {port}, so its target must be scaled too, but it isn't "
                    "clear which that is. Give the output and its target the same key in dicts."
                )
            given, (offset, scale) = targets[port.name], (weights[name] for name in port.weights)
            normalised = (same_shape(y, given) + offset) * scale
            targets[port.name] = normalised.reshape(normalised.shape[0], *given.shape[1:])
        return targets if isinstance(target, dict) else targets[scaled[0][0].name]

    def penalty(self, weights: Mapping[str, Tensor]) -> Operand:
        trainable = {name: weights[name] for name in self.model._trainable}
        return sum(leaves.as_tensor(penalty(trainable)).sum() for penalty in self.penalties)

    def describe(
        self, x: Any, y: Any, sample_weight: Any, vectors: Mapping[str, Any]
    ) -> tuple[Signature, list[Any]]:
        targets = dict(y) if isinstance(y, Mapping) else {} if y is None else {None: y}
        if self.team.size > 1:  # The ranks' dicts may be in different orders.
            targets = {key: targets[key] for key in sorted(targets, key=str)}
        named = {
            "the target" if key is None else f"target {key!r}": each
            for key, each in targets.items()
        }
        if sample_weight is not None:
            named["the sample weights"] = sample_weight
        vectors = {name: vector for name, vector in vectors.items() if vector is not None}
        arrangement = Arrangement(tuple(targets), sample_weight is not None, tuple(vectors))

        data = {name: self._as_data(value, name) for name, value in named.items()}
        kinds = (
            (True, no_steps(each).dtype, no_steps(each).shape[1:])
            if isinstance(each, Ragged)
            else (False, each.dtype, each.shape[1:], each.ndim)
            for each in data.values()
        )
        key = arrangement, *kinds
        signature = self._signatures.get(key)
        if signature is None:
            signature = self._signatures[key] = self._interpret(arrangement, data)
        return signature, [*self.model._inference.in_order(x), *data.values(), *vectors.values()]

    def arguments(self, signature: Signature, data: Sequence[Data]) -> tuple[Any, Any, Any]:
        """The `(x, y, sample_weight)` that `describe` would take apart into `data`."""
        examples, names = self._examples(signature.arrangement, data), self.model._blueprint.inputs
        x = dict(zip(names, examples.inputs, strict=True)) if names else examples.inputs[0]
        return x, examples.target, examples.sample_weight

    def _examples(self, arrangement: Any, values: Sequence[Any]) -> Examples:
        remaining = iter(values)
        inputs = [next(remaining) for _ in self.model._inference.fields]
        targets = {key: next(remaining) for key in arrangement.targets}
        sample_weight = next(remaining) if arrangement.weighted else None
        vectors = {name: next(remaining) for name in arrangement.vectors}
        return Examples(inputs, targets.get(None, targets or None), sample_weight, vectors)

    def _as_data(self, value: Any, name: str) -> Data:
        if isinstance(value, Ragged):
            return value
        if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
            value = list(value)
        listed = isinstance(value, list | tuple) and all(np.ndim(item) for item in value)
        if listed and len(value) and len(set(map(len, value))) > 1:
            return as_sequences(value)
        return as_rows(value, name)

    def _interpret(self, arrangement: Arrangement, data: Mapping[str, Data]) -> Signature:
        """Type the targets. An array with a second axis may be sequences, if the model has any."""
        size = self.model._weights.size(self.model._trainable)
        vectors = [Field(name, Type(self.model.dtype, (size,))) for name in arrangement.vectors]
        doubtful = [name for name, x in data.items() if not isinstance(x, Ragged) and x.ndim > 1]
        doubtful *= network.has_steps(self.model._blueprint)
        readings = []  # Sequences come first if the model gives them.
        gives_steps = any(isinstance(y.rows, Steps) for y in self.model._blueprint.output_nodes)
        for reading in itertools.product([gives_steps, not gives_steps], repeat=len(doubtful)):
            chosen = set(itertools.compress(doubtful, reading))
            targets = [self._field(name, x, name in chosen) for name, x in data.items()]
            fields = (*self.model._inference.fields, *targets, *vectors)
            readings.append(Signature(fields, arrangement))
        return max(readings, key=self._plausibility) if doubtful else readings[0]

    def _field(self, name: str, data: Data, sequence: bool) -> Field:
        array = no_steps(data) if isinstance(data, Ragged) else data
        if array.ndim == 0:
            raise ShapeError(f"Expected a row for each sample in {name}, got one number.")
        dtype = array.dtype.name if array.dtype.name in DTYPES else "int64"
        if array.dtype.kind == "f" or name == "the sample weights":
            dtype = self.model.dtype
        rows = Steps(name) if sequence or isinstance(data, Ragged) else Samples()
        return Field(name, Type(dtype, (rows, *array.shape[1 + sequence :])))

    def _plausibility(self, signature: Signature) -> int:
        """0 if the loss refuses these types, 1 if it then sums across samples, and otherwise 2."""

        def body(*tensors: Tensor) -> Traced:
            examples = self._examples(signature.arrangement, tensors)
            self.outcome(examples, {}, training=False)
            return self._unaveraged(examples)

        layouts = (field.type.rows for field in signature.fields)
        empty = Batch(
            0, {str(rows.source): np.zeros(0, int) for rows in layouts if isinstance(rows, Steps)}
        )
        try:
            traced = trace(body, [f.type for f in signature.fields], self.model.dtype, empty)
        except ShapeError:
            return 0
        losses = Graph((), tuple(each.node for each in traced.returned.results))
        return 1 if network.mixes_samples(losses) else 2
