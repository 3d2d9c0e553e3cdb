"""A model's compiled functions in evaluation mode."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.formats.record import Blueprint
from dunnock.graph import tree
from dunnock.graph.lazy import cached_property
from dunnock.graph.node import Graph
from dunnock.graph.types import ShapeError, Type
from dunnock.nn import network, pairs
from dunnock.nn.edits import ByLayer, Edits, taken_apart
from dunnock.nn.store import Store
from dunnock.ops import leaves, random
from dunnock.ops.tensor import Tensor
from dunnock.runtime.feed import Field
from dunnock.runtime.function import Function
from dunnock.runtime.locks import all_of
from dunnock.runtime.profile import Profile
from dunnock.runtime.variant import Signature, Traced


class Inference:
    def __init__(self, blueprint: Blueprint, weights: Store, draws: Store, backend: str) -> None:
        self.blueprint, self.weights, self.backend = blueprint, weights, backend
        self.key, self._noisy_calls = draws.tensors["key"], draws.add("noisy calls", 0, "int64")
        self.fields = tuple(
            Field(
                "the input" if name is None else f"input {name!r}",
                network.input_type(declared, name, blueprint.dtype),
            )
            for name, declared in network.declared_inputs(blueprint).items()
        )
        read = (n.op.cell.lock for n in blueprint.graph.nodes if isinstance(n.op, leaves.Variable))
        self.lock = all_of([weights.lock, *read])  # With those of the models that this one reads.
        self._batch = self.function(self._describe, self._outputs)
        self._layers = self.function(self._describe, self._activations)
        self.pullback: Function | None = None  # For `input_jacobian`, which makes it.
        self.one = None if network.has_steps(blueprint) else self._function_of_one(Edits())
        self._edited_one: dict[Edits, Function] = {}
        self._blenders: weakref.WeakKeyDictionary[Inference, Any] = weakref.WeakKeyDictionary()

    def function(self, describe: Callable[..., Any], body: Callable[..., Traced]) -> Function:
        return Function(describe, body, self.blueprint.dtype, self.backend)

    def in_order(self, x: Any) -> list[Any]:
        return in_order(x, self.blueprint.inputs or [None])

    def apply(self, inputs: Sequence[Tensor], **options: Any) -> network.Applied:
        return network.apply(
            self.blueprint, inputs, self.weights.tensors, training=False, **options
        )

    @property
    def graph(self) -> Graph:
        return self._batch.variant(Signature(self.fields, Edits())).graph

    def predict(self, x: Any, replace: ByLayer, noise: ByLayer) -> Any:
        if replace is noise is None and self._batch.takes_at_once(x):
            return self._batch.quickly(x)
        return self._whole(self._batch, x, replace, noise)

    def profile(self, x: Any, seconds: float) -> Profile:
        return self._batch.profile(x, seconds=seconds)

    def activations(self, x: Any) -> Any:
        return self._whole(self._layers, x)

    def predict_one(self, x: Any, replace: ByLayer, noise: ByLayer) -> Any:
        if self.one is None:
            return self._as_batch_of_one(x, replace, noise)
        edits, values = taken_apart(replace, noise)
        if edits not in self._edited_one:
            self._edited_one[edits] = self._function_of_one(edits)
        # Only arrays take a function's shortcut.
        values = [np.array(v, self.blueprint.dtype) if type(v) is float else v for v in values]
        return self._edited_one[edits].quickly(x, *values)

    def _function_of_one(self, edits: Edits) -> Function:
        def describe(x: Any, *values: Any) -> tuple[Signature, Sequence[Any]]:
            fields = self.fields + edits.fields(self.blueprint, values)
            return Signature(tuple(map(one_row, fields)), edits), [*self.in_order(x), *values]

        return self.function(describe, self._outputs_of_one)

    def blend(self, other: Inference, amount: float) -> None:
        blend = self._blenders.get(other)
        if blend is None:
            blend = pairs.blender(self.weights, other.weights, self.blueprint.dtype, self.backend)
            self._blenders[other] = blend
        blend(amount)

    def _as_batch_of_one(self, x: Any, replace: ByLayer, noise: ByLayer) -> Any:
        names, layers = self.blueprint.inputs, self.blueprint.layer_nodes
        batch = [[value] for value in self.in_order(x)]
        replace = {
            name: [new] if name in layers and np.shape(new) != layers[name].type.row_shape else new
            for name, new in (replace or {}).items()
        }
        x = dict(zip(names, batch, strict=True)) if names else batch[0]
        return without_rows(self.blueprint, self._batch(x, replace, noise))

    def _whole(self, function: Function, *arguments: Any) -> Any:
        """The results for any number of samples, in bounded memory where the network allows."""
        if self.mixes_samples:
            return function(*arguments)
        with self.lock:  # Every part must see the same weights.
            return function.whole(*arguments)

    @cached_property
    def mixes_samples(self) -> bool:
        return network.mixes_samples(self.graph)

    def _describe(
        self, x: Any, replace: ByLayer = None, noise: ByLayer = None
    ) -> tuple[Signature, list[Any]]:
        edits, values = taken_apart(replace, noise)
        fields = self.fields + edits.fields(self.blueprint, values)
        return Signature(fields, edits), [*self.in_order(x), *values]

    def _outputs(self, edits: Edits, *tensors: Tensor) -> Traced:
        inputs, values = tensors[: len(self.fields)], tensors[len(self.fields) :]
        output = self.apply(inputs, edits=edits.functions(values)).output
        if not edits.noisy:
            return Traced(output, key=self.key)
        # Training mixes the key with numbers from 1, so these draws are none of its.
        calls = self._noisy_calls
        key = random.mix(random.mix(self.key, 0), calls.astype("int32"))
        return Traced(output, [(calls, calls + 1)], key)

    def _outputs_of_one(self, edits: Edits, *tensors: Tensor) -> Traced:
        count = len(self.fields)
        traced = self._outputs(edits, *(x[None] for x in tensors[:count]), *tensors[count:])
        return dataclasses.replace(traced, results=without_rows(self.blueprint, traced.results))

    def _activations(self, _: Edits, *inputs: Tensor) -> Traced:
        return Traced(self.apply(inputs).layers, key=self.key)


def given_tensors(
    blueprint: Blueprint, inputs: Sequence[Any], named: Mapping[str, Any]
) -> list[Tensor]:
    """The arguments of a model that is called in traced code: by position, by name, or a dict."""
    names: Sequence[str | None] = blueprint.inputs or [None]
    if len(inputs) == 1 and not named and isinstance(inputs[0], Mapping):
        return given_tensors(blueprint, [], inputs[0])
    if set(names[len(inputs) :]) != set(named) or len(inputs) > len(names):
        wanted = f"the inputs {list(names)}" if blueprint.inputs else "one input, with no name"
        raise ShapeError(
            f"The model takes {wanted}, but got {len(inputs)} by position and {list(named)}."
        )
    given = [*inputs, *(named[str(name)] for name in names[len(inputs) :])]
    return [leaves.as_tensor(x, blueprint.dtype) for x in given]


def in_order(x: Any, names: Sequence[str | None]) -> list[Any]:
    """The value for each input. If there is only one, it needn't be named."""
    if len(names) == 1 and (names[0] is None or not isinstance(x, Mapping)):
        return [x]
    if not isinstance(x, Mapping) or set(x) != set(names):
        found = f"the keys {list(x)}" if isinstance(x, Mapping) else type(x).__name__
        raise ShapeError(f"Expected a dict with the inputs {list(names)}, got {found}.")
    return [x[name] for name in names]


def one_row(field: Field) -> Field:
    return Field(field.name, Type(field.type.dtype, field.type.row_shape))


def without_rows(blueprint: Blueprint, output: Any) -> Any:
    """The outputs for a batch of one, without their batch axes."""
    outputs = zip(blueprint.output_nodes, tree.leaves(output), strict=True)
    return tree.refill(output, (y[0] if node.rows else y for node, y in outputs))
