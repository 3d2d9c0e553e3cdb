"""A model and a loss: how examples are read, and the objective as tensor code."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dunnock.data.fields import Data, Field, batch_of, count_samples
from dunnock.data.lazy_rows import as_rows
from dunnock.data.ragged import Ragged, as_sequences, no_steps
from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, made_for
from dunnock.graph.types import INFERRED_DTYPES, Samples, ShapeError, Steps, Type
from dunnock.model.model import Model
from dunnock.model.weights import require_alike
from dunnock.network.apply import Applied, apply_network
from dunnock.network.blueprint import mixes_samples
from dunnock.network.logits import logits_by_kind, with_stand_ins, without_stand_ins
from dunnock.network.scaling import normalised_target
from dunnock.ops import leaves
from dunnock.ops.primitive import total
from dunnock.ops.tensor import Operand, Tensor
from dunnock.ops.tracing import trace
from dunnock.runtime.distributed.function import DistributedFunction
from dunnock.runtime.distributed.mpi import group_for
from dunnock.runtime.function import Function
from dunnock.runtime.variables import locks_of
from dunnock.runtime.variant import Signature, Traced
from dunnock.system.bounded_cache import BoundedCache
from dunnock.system.locks import all_of
from dunnock.training.losses.penalties import Penalty
from dunnock.training.losses.scores import Score
from dunnock.training.losses.terms import Name, Term, as_terms, by_count, count_skipped
from dunnock.training.traced_once import TracedOnce


@dataclass(frozen=True)
class Arrangement:
    """What follows the model's inputs among a function's fields."""

    targets: tuple[str | None, ...]  # Their keys in a dict, or `None` for the only one.
    weighted: bool
    vectors: tuple[str, ...]
    in_tuple: bool  # Whether the targets came as a tuple, whose keys are then "0", "1" and so on.


@dataclass(frozen=True)
class Examples:
    """A batch in traced code, and any flat vectors that came with it."""

    inputs: Sequence[Tensor]
    target: Any
    sample_weight: Tensor | None
    vectors: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    network: Applied
    loss: Tensor  # The sum of the terms' means and the penalty.
    count: Tensor  # What the mean is over or, with terms of several counts, their sum.
    skipped: Operand
    terms: Mapping[Name, Term]
    means: Mapping[Name, Tensor]
    penalty: Operand


class _Plausibility(enum.IntEnum):
    """What the loss makes of a guess at the targets' types, from worst to best."""

    REFUSED = 0
    MIXES_SAMPLES = 1
    FITS = 2


def _by_position(targets: Sequence[Any]) -> dict[str, Any]:
    """A tuple's items under the names that a tuple of outputs has."""
    return {str(number): each for number, each in enumerate(targets)}


class Problem:
    def __init__(
        self, model: Model, loss: Score, penalty: Penalty | Sequence[Penalty] | None, comm: Any
    ) -> None:
        if not isinstance(model, Model) or not callable(loss):
            raise TypeError(f"Expected a dn.Model and a loss function, got {model!r} and {loss!r}.")
        model.internals.blueprint.require_float("be trained")
        self.model, self.loss = model, loss
        self.penalties: Sequence[Penalty] = [penalty] if callable(penalty) else penalty or []
        # The network's draws all come from the first site.
        self._terms = TracedOnce(self._loss_terms, "loss", first_site=2)
        self._penalty = TracedOnce(self._total_penalty, "penalty", first_site=2**16)
        self.comm, self.group = comm, group_for(comm)
        self._signatures: BoundedCache[Hashable, Signature] = BoundedCache()
        self._losses = self.function(self._unaveraged, alone=True)
        self._mixes_samples: BoundedCache[Signature, bool] = BoundedCache()
        self._has_several_counts = self.has_named_terms = False  # As traced so far.
        self._lock: Any = None
        if self.group.size > 1:
            self._start_from_first_rank()

    def function(
        self,
        body: Callable[[Examples], Traced],
        *vectors: str,
        alone: bool = False,
        divides: bool = False,
    ) -> Function:
        """`body` as a function of `(x, y, sample_weight, *vectors)`.

        Unless it is `alone`, the group calls it together: see `DistributedFunction`.
        """

        def describe(x: Any, y: Any, weight: Any, *values: Any) -> tuple[Signature, list[Any]]:
            return self.describe(x, y, weight, dict(zip(vectors, values, strict=True)))

        def traced(arrangement: Arrangement, *tensors: Tensor) -> Traced:
            return body(self._examples(arrangement, tensors))

        definition = describe, traced, self.model.dtype, self.model.backend
        if alone or self.group.size == 1:
            return Function(*definition)
        return DistributedFunction(*definition, group=self.group, divides=divides)

    def parts(
        self, function: Function, *arguments: Any, needs_whole: Callable[[], bool]
    ) -> Iterator[Any]:
        """The results over a data set: in parts of a bounded size, if samples are independent."""
        if (whole := function.attempt(*arguments)) is not None:
            return iter([whole])
        if self.group.any(self.mixes_samples(*arguments[:3]) or needs_whole()):
            return iter([function(*arguments)])
        return function.in_parts(*arguments)

    def has_several_counts(self) -> bool:
        """Whether the loss, as traced so far, has terms whose means are over different counts."""
        return self._has_several_counts

    def mixes_samples(self, *arguments: Any) -> bool:
        """Whether the network or the loss lets one sample's loss depend on the others."""
        signature, _ = self._losses.describe(*arguments)
        mixes = self._mixes_samples.get(signature)
        if mixes is None and (graph := self.graph(self._losses, *arguments)):
            mixes = self._mixes_samples[signature] = mixes_samples(graph)
        return bool(mixes)

    def lock(self, *arguments: Any) -> Any:
        """What to hold across calls: the locks of the model, and of any that the loss reads."""
        if self._lock is None and (graph := self.graph(self._losses, *arguments)):
            self._lock = all_of([self.model.internals.inference.lock, *locks_of(graph.nodes)])
        return self._lock or self.model.internals.inference.lock

    def graph(self, function: Function, *arguments: Any) -> Graph | None:
        """A function's trace, unless there are no samples: an empty list has no dtype."""
        signature, values = function.describe(*arguments)
        batch = batch_of(signature.fields, signature.read(values))
        return function.variant(signature, batch).graph if batch.samples else None

    def _start_from_first_rank(self) -> None:
        model = self.model
        with self.group.sharing_errors():
            weights, seed = self.group.broadcast(lambda: (model.get_weights(), model.seed))
            require_alike(model.internals.weights.arrays, weights)
            model.set_weights(weights)
            model.internals.reseed(seed)

    def _unaveraged(self, examples: Examples) -> Traced:
        terms = self._terms_of(self.model.internals.inference.apply(examples.inputs), examples)
        return Traced(tree.leaves(terms))

    def outcome(
        self, examples: Examples, weights: Mapping[str, Tensor], *, training: bool
    ) -> Outcome:
        """The objective, with `weights` in place of the model's own."""
        weights = {**self.model.internals.weights.tensors, **weights}
        blueprint = self.model.internals.fixed_blueprint()
        applied = apply_network(blueprint, examples.inputs, weights, training=training)
        with made_for("loss"):
            terms, penalty = self._terms_of(applied, examples), self.penalty(weights)
            means = {name: term.mean(examples.sample_weight) for name, term in terms.items()}
            count = total(terms[group[0]].size for group in by_count(terms))
            loss = total(means.values())
            assert loss is not None and count is not None
            skipped = count_skipped(terms)
            return Outcome(applied, loss + penalty, count, skipped, terms, means, penalty)

    @made_for("loss")
    def _terms_of(self, applied: Applied, examples: Examples) -> dict[Name, Term]:
        model, output = self.model.internals, applied.normalised
        in_tuple = isinstance(examples.target, tuple)
        target = _by_position(examples.target) if in_tuple else examples.target
        target = normalised_target(model.blueprint, model.weights.tensors, output, target)
        terms: dict[Name, Term] = self._terms(
            output, logits_by_kind(output), tuple(target.values()) if in_tuple else target
        )
        self._has_several_counts |= len(by_count(terms)) > 1
        self.has_named_terms |= None not in terms
        return terms

    def _loss_terms(self, output: Any, logits: Any, target: Any) -> dict[Name, Term]:
        return without_stand_ins(as_terms(self.loss(with_stand_ins(output, logits), target)))

    def penalty(self, weights: Mapping[str, Tensor]) -> Operand:
        trainable = {name: weights[name] for name in self.model.internals.trainable}
        return self._penalty(trainable) if self.penalties else 0

    def _total_penalty(self, weights: Mapping[str, Tensor]) -> Tensor:
        return leaves.as_tensor(sum(leaves.as_tensor(f(weights)).sum() for f in self.penalties))

    def describe(
        self, x: Any, y: Any, sample_weight: Any, vectors: Mapping[str, Any]
    ) -> tuple[Signature, list[Any]]:
        if in_tuple := self._has_a_target_for_each_output(x, y):
            y = _by_position(y)
        targets = dict(y) if isinstance(y, Mapping) else {} if y is None else {None: y}
        if self.group.size > 1 and not in_tuple:  # The ranks' dicts may be in different orders.
            targets = {key: targets[key] for key in sorted(targets, key=str)}
        named = {
            "the target" if key is None else f"target {key!r}": each
            for key, each in targets.items()
        }
        if sample_weight is not None:
            named["the sample weights"] = sample_weight
        vectors = {name: vector for name, vector in vectors.items() if vector is not None}
        arrangement = Arrangement(
            tuple(targets), sample_weight is not None, tuple(vectors), in_tuple
        )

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
        return signature, [
            *self.model.internals.inference.in_order(x),
            *data.values(),
            *vectors.values(),
        ]

    def _has_a_target_for_each_output(self, x: Any, y: Any) -> bool:
        """Whether `y` is like the model's tuple of outputs, as opposed to a list of samples."""
        model = self.model.internals
        outputs = model.blueprint.outputs
        if (
            not isinstance(outputs, tuple)
            or not isinstance(y, tuple | list)
            or len(y) != len(outputs)
        ):
            return False
        samples = len(model.inference.in_order(x)[0])
        if not all(
            isinstance(each, Sized) and getattr(each, "ndim", 1) and len(each) == samples
            for each in y
        ):
            return False
        return (
            isinstance(y, tuple)
            or samples != len(y)
            or len({getattr(each, "shape", ()) for each in y}) > 1
        )

    def checked(self, data: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        """`(x, y, sample_weight)`, checked now, in a form that later calls needn't convert."""
        signature, values = self.describe(*data, {})
        read = signature.read(values)
        count_samples(signature.fields, read)
        return self.arguments(signature, read)

    def arguments(self, signature: Signature, data: Sequence[Data]) -> tuple[Any, Any, Any]:
        """The `(x, y, sample_weight)` that `describe` would take apart into `data`."""
        examples, names = (
            self._examples(signature.arrangement, data),
            self.model.internals.blueprint.inputs,
        )
        x = dict(zip(names, examples.inputs, strict=True)) if names else examples.inputs[0]
        return x, examples.target, examples.sample_weight

    def _examples(self, arrangement: Any, values: Sequence[Any]) -> Examples:
        remaining = iter(values)
        inputs = [next(remaining) for _ in self.model.internals.inference.fields]
        targets = {key: next(remaining) for key in arrangement.targets}
        sample_weight = next(remaining) if arrangement.weighted else None
        vectors = {name: next(remaining) for name in arrangement.vectors}
        target = (
            tuple(targets.values()) if arrangement.in_tuple else targets.get(None, targets or None)
        )
        return Examples(inputs, target, sample_weight, vectors)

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
        """Type the targets. An array with a second axis may be sequences, if the model has any.

        The first guess follows the output of the same name, or else any that is sequences. Others
        are tried only if the loss refuses it.
        """
        model, blueprint = self.model.internals, self.model.internals.blueprint
        vectors = [Field(name, Type(model.dtype, (model.size,))) for name in arrangement.vectors]
        outputs = zip(blueprint.output_names, blueprint.output_nodes, strict=True)
        steps = {name: isinstance(y.rows, Steps) for name, y in outputs}
        guesses = []
        for x, key in itertools.zip_longest(data.values(), arrangement.targets):
            guess = steps.get(key, any(steps.values()))
            doubtful = blueprint.has_steps and not isinstance(x, Ragged) and x.ndim > 1
            guesses.append([guess, not guess] if doubtful else [False])
        is_certain = all(len(each) == 1 for each in guesses)
        by_plausibility: dict[_Plausibility, Signature] = {}
        for reading in itertools.product(*guesses):
            targets = map(self._field, data, data.values(), reading)
            signature = Signature((*model.inference.fields, *targets, *vectors), arrangement)
            if is_certain or (found := self._plausibility(signature)) is _Plausibility.FITS:
                return signature
            by_plausibility.setdefault(found, signature)
        return by_plausibility[max(by_plausibility)]

    def _field(self, name: str, data: Data, sequence: bool) -> Field:
        array = no_steps(data) if isinstance(data, Ragged) else data
        if array.ndim == 0:
            raise ShapeError(f"Expected a row for each sample in {name}, got one number.")
        dtype = array.dtype.name if array.dtype.name in INFERRED_DTYPES else "int64"
        if array.dtype.kind == "f" or name == "the sample weights":
            dtype = self.model.dtype
        rows = Steps(name) if sequence or isinstance(data, Ragged) else Samples()
        return Field(name, Type(dtype, (rows, *array.shape[1 + sequence :])))

    def _plausibility(self, signature: Signature) -> _Plausibility:
        def body(*tensors: Tensor) -> Traced:
            examples = self._examples(signature.arrangement, tensors)
            self.outcome(examples, {}, training=False)
            return self._unaveraged(examples)

        layouts = (field.type.rows for field in signature.fields)
        # Several samples, since a loss that works across the batch may refuse none or one.
        names = [str(rows.source) for rows in layouts if isinstance(rows, Steps)]
        batch = Batch(8, {name: np.zeros(8, int) for name in names})
        try:
            traced = trace(body, [f.type for f in signature.fields], self.model.dtype, batch)
        except ShapeError:
            return _Plausibility.REFUSED
        losses = Graph((), tuple(each.node for each in traced.returned.results))
        return _Plausibility.MIXES_SAMPLES if mixes_samples(losses) else _Plausibility.FITS
