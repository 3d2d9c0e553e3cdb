"""A model's compiled functions in evaluation mode."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dunnock.data.fields import Field
from dunnock.graph import tree
from dunnock.graph.lazy import cached_property
from dunnock.graph.node import Graph
from dunnock.graph.types import Type
from dunnock.model.edits import ByLayer, Edits, taken_apart
from dunnock.model.inputs import declared_inputs, in_order, input_type
from dunnock.model.weights import blender
from dunnock.network.applying import Applied, apply_network
from dunnock.network.blueprint import Blueprint, mixes_samples
from dunnock.ops import random
from dunnock.ops.tensor import Tensor
from dunnock.runtime.function import Function
from dunnock.runtime.native.profile import Profile
from dunnock.runtime.variables import Variables, locks_of
from dunnock.runtime.variant import Signature, Traced
from dunnock.system.locks import all_of


class Inference:
    def __init__(
        self, blueprint: Blueprint, weights: Variables, draws: Variables, backend: str
    ) -> None:
        self.blueprint, self.weights, self.backend = blueprint, weights, backend
        self.key, self._noisy_calls = draws.tensors["key"], draws.add("noisy calls", 0, "int64")
        self.fields = tuple(
            Field(
                "the input" if name is None else f"input {name!r}",
                input_type(declared, name, blueprint.dtype),
            )
            for name, declared in declared_inputs(blueprint).items()
        )
        self.lock = all_of([weights.lock, *locks_of(blueprint.graph)])  # It may read other models.
        self._batch = self.function(self._describe, self._outputs)
        self._layers = self.function(self._describe, self._activations)
        self.one = None if blueprint.has_steps else self._function_of_one(Edits())
        self._edited_one: dict[Edits, Function] = {}
        self._blenders: weakref.WeakKeyDictionary[Inference, Any] = weakref.WeakKeyDictionary()

    def function(self, describe: Callable[..., Any], body: Callable[..., Traced]) -> Function:
        return Function(describe, body, self.blueprint.dtype, self.backend)

    def in_order(self, x: Any) -> list[Any]:
        return in_order(x, self.blueprint.input_names)

    def apply(self, inputs: Sequence[Tensor], **options: Any) -> Applied:
        return apply_network(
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
            blend = blender(self.weights, other.weights, self.blueprint.dtype, self.backend)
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
        return mixes_samples(self.graph)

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


def one_row(field: Field) -> Field:
    return Field(field.name, Type(field.type.dtype, field.type.row_shape))


def without_rows(blueprint: Blueprint, output: Any) -> Any:
    """The outputs for a batch of one, without their batch axes."""
    outputs = zip(blueprint.output_nodes, tree.leaves(output), strict=True)
    return tree.refill(output, (y[0] if node.rows else y for node, y in outputs))
