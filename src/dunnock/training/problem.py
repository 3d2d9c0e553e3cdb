"""A model with a loss and a penalty: the training objective, as tensor code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.data.fields import batch_of
from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, made_for
from dunnock.graph.types import ShapeError, Steps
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
from dunnock.training.examples import ExampleReader, Examples, Nesting, Suitability, by_position
from dunnock.training.losses.penalties import Penalty
from dunnock.training.losses.scores import Score
from dunnock.training.losses.terms import Name, Term, as_terms, by_count, count_skipped, means_of
from dunnock.training.traced_once import TracedOnce


@dataclass(frozen=True)
class Outcome:
    network: Applied
    loss: Tensor  # The sum of the terms' means and the penalty.
    count: Tensor  # What the mean is over or, with terms of several counts, their sum.
    skipped: Operand
    terms: Mapping[Name, Term]
    means: Mapping[Name, Tensor]
    penalty: Operand


class Problem:
    def __init__(
        self, model: Model, loss: Score, penalty: Penalty | Sequence[Penalty] | None, comm: Any
    ) -> None:
        if not isinstance(model, Model) or not callable(loss):
            raise TypeError(f"Expected a dn.Model and a loss function, got {model!r} and {loss!r}.")
        model.internals.blueprint.require_float("be trained")
        self.model, self.loss = model, loss
        self.penalties: Sequence[Penalty] = [penalty] if callable(penalty) else penalty or []
        # Random draws are numbered by their place in the code, and the network has number 1.
        self._terms = TracedOnce(self._loss_terms, "loss", first_site=2)
        self._penalty = TracedOnce(self._total_penalty, "penalty", first_site=2**16)
        self.comm, self.group = comm, group_for(comm)
        self.reader = ExampleReader(model.internals, self._suits, sorts=self.group.size > 1)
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
            return self.reader.describe(x, y, weight, dict(zip(vectors, values, strict=True)))

        def traced(arrangement: Nesting, *tensors: Tensor) -> Traced:
            return body(self.reader.examples(arrangement, tensors))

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
            means = means_of(terms, examples.sample_weight)
            count = total(terms[group[0]].size for group in by_count(terms))
            loss = total(means.values())
            assert loss is not None and count is not None
            skipped = count_skipped(terms)
            return Outcome(applied, loss + penalty, count, skipped, terms, means, penalty)

    @made_for("loss")
    def _terms_of(self, applied: Applied, examples: Examples) -> dict[Name, Term]:
        model, output = self.model.internals, applied.normalised
        in_tuple = isinstance(examples.target, tuple)
        target = by_position(examples.target) if in_tuple else examples.target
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

    def _suits(self, signature: Signature) -> Suitability:
        def body(*tensors: Tensor) -> Traced:
            examples = self.reader.examples(signature.arrangement, tensors)
            self.outcome(examples, {}, training=False)
            return self._unaveraged(examples)

        layouts = (field.type.rows for field in signature.fields)
        # Several samples, since a loss that works across the batch may refuse none or one.
        names = [str(rows.source) for rows in layouts if isinstance(rows, Steps)]
        batch = Batch(8, {name: np.zeros(8, int) for name in names})
        try:
            traced = trace(body, [f.type for f in signature.fields], self.model.dtype, batch)
        except ShapeError:
            return Suitability.REFUSED
        losses = Graph((), tuple(each.node for each in traced.returned.results))
        return Suitability.MIXES_SAMPLES if mixes_samples(losses) else Suitability.FITS
