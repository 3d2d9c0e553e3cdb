"""A model's compiled functions in evaluation mode."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dunnock.data.fields import Data, Field, Reordered, Shared, count_samples
from dunnock.data.ragged import values_of
from dunnock.formats.serialize import decode
from dunnock.graph import tree
from dunnock.graph.lazy import cached_property
from dunnock.graph.node import Graph
from dunnock.graph.types import Array, Samples, Type, require
from dunnock.model.edits import ByLayer, Edits, parse_edits
from dunnock.model.inputs import declared_inputs, in_order, input_type
from dunnock.model.weights import blender
from dunnock.network.apply import Applied, apply_network
from dunnock.network.blueprint import Blueprint, mixes_samples
from dunnock.ops import control
from dunnock.ops.tensor import Tensor
from dunnock.runtime.backends import backend_named
from dunnock.runtime.draws import Draws
from dunnock.runtime.function import Function
from dunnock.runtime.profile import Profile
from dunnock.runtime.variables import Variables, locks_of
from dunnock.runtime.variant import Signature, Traced
from dunnock.system.locks import all_of


class Inference:
    def __init__(
        self,
        blueprint: Blueprint,
        weights: Variables,
        draws: Draws,
        backend: str,
        file_axes: Mapping[str, Any] | None = None,
    ) -> None:
        self.blueprint, self.weights, self.draws, self.backend = blueprint, weights, draws, backend
        self.fields = tuple(
            _field(name, input_type(declared, name, blueprint.dtype), file_axes or {})
            for name, declared in declared_inputs(blueprint).items()
        )
        # The graph may read other models' weights too.
        self.lock = all_of([weights.lock, *locks_of(blueprint.graph.nodes)])
        self.batch = self.function(self._describe, self._outputs)
        self.in_training = self.function(self._describe, partial(self._outputs, training=True))
        self._layers = self.function(self._describe, self._activations)
        self.one = self.function(self._describe_one, self._outputs_of_one)
        self._blenders: weakref.WeakKeyDictionary[Inference, Any] = weakref.WeakKeyDictionary()

    def function(self, describe: Callable[..., Any], body: Callable[..., Traced]) -> Function:
        return Function(describe, body, self.blueprint.dtype, self.backend)

    def in_order(self, x: Any) -> list[Any]:
        return in_order(x, self.blueprint.input_names)

    def described(self, x: Any) -> tuple[tuple[Field, ...], list[Any]]:
        """The field and the value of each input. One that is `Shared` has a fixed shape."""
        fields, values = list(self.fields), self.in_order(x)
        for number, (field, value) in enumerate(zip(self.fields, values, strict=True)):
            if isinstance(value, Shared):
                require(field.type.rows == Samples(), "Sequences can't be dn.Shared.")
                shape = len(field.read(value.array)), *field.type.row_shape
                fields[number] = Field(field.name, field.type.with_shape(shape))
                values[number] = value.array
        require(any(each.type.rows for each in fields), "Some input must not be dn.Shared.")
        return tuple(fields), values

    def apply(self, inputs: Sequence[Tensor], *, training: bool = False, **options: Any) -> Applied:
        return apply_network(
            self.blueprint, inputs, self.weights.tensors, training=training, **options
        )

    @cached_property
    def graph(self) -> Graph:
        """From the inputs to the outputs, on the live weights. Its random key is not yet bound."""

        def body(_: None, *inputs: Tensor) -> Traced:
            return Traced(self.apply(inputs).output, key=control.Key()())

        return self.function(self._describe, body).variant(Signature(self.fields)).graph

    def calibration_data(self, x: Any) -> list[Data]:
        data = Signature(self.fields).read(self.in_order(x))
        if not count_samples(self.fields, data):
            raise ValueError(
                "The calibration data is empty. Give some samples like those it will see."
            )
        return data

    def in_parts(
        self, code: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    ) -> Callable[[Sequence[Data]], Iterator[list[Array]]]:
        """A function from data to the results of `code` on each part of it, with fixed draws."""
        signature = Signature(self.fields)
        function = self.function(
            lambda data: (signature, data),
            lambda _, *inputs: Traced(list(code(inputs)), key=self.draws.key(0)),
        )
        return lambda data: ([*map(values_of, part)] for part in function.in_parts(data))

    def explain(self, form: str) -> str:
        graph = self.batch.variant(Signature(self.fields, Edits())).graph
        return backend_named(self.backend).explain(graph, form)

    def predict(self, x: Any, replace: ByLayer, noise: ByLayer) -> Any:
        return self._whole(self.batch, x, replace, noise)

    def profile(self, x: Any, seconds: float) -> Profile:
        return self.batch.profile(x, seconds=seconds)

    def activations(self, x: Any) -> Any:
        return self._layers.attempt(x) or self._whole(self._layers, x)

    def predict_one(self, x: Any, replace: ByLayer, noise: ByLayer) -> Any:
        if self.blueprint.has_steps:
            return self._as_batch_of_one(x, replace, noise)
        return self.one.call(x, replace, noise)

    def _describe_one(self, *arguments: Any) -> tuple[Signature, list[Any]]:
        signature, values = self._describe(*arguments)
        return Signature(tuple(map(one_row, signature.fields)), signature.arrangement), values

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
        return without_rows(self.blueprint, self.batch(x, replace, noise))

    def _whole(self, function: Function, *arguments: Any) -> Any:
        """The results for any number of samples, in bounded memory where the network allows."""
        return function(*arguments) if self.mixes_samples else function.whole(*arguments)

    @cached_property
    def mixes_samples(self) -> bool:
        return mixes_samples(self.graph)

    def _describe(
        self, x: Any, replace: ByLayer = None, noise: ByLayer = None
    ) -> tuple[Signature, list[Any]]:
        edits, values = parse_edits(replace, noise)
        fields, inputs = self.described(x)
        return Signature(fields + edits.fields(self.blueprint, values), edits), [*inputs, *values]

    def _outputs(self, edits: Edits, *tensors: Tensor, training: bool = False) -> Traced:
        inputs, values = tensors[: len(self.fields)], tensors[len(self.fields) :]
        applied = self.apply(inputs, training=training, edits=edits.functions(values))
        return self.draws.traced(applied.output)

    def _outputs_of_one(self, edits: Edits, *tensors: Tensor) -> Traced:
        count = len(self.fields)
        traced = self._outputs(edits, *(x[None] for x in tensors[:count]), *tensors[count:])
        return dataclasses.replace(traced, results=without_rows(self.blueprint, traced.results))

    def _activations(self, _: Edits, *inputs: Tensor) -> Traced:
        return self.draws.traced(self.apply(inputs).layers)


def _field(name: str | None, type: Type, file_axes: Mapping[str, Any]) -> Field:
    field = Field("the input" if name is None else f"input {name!r}", type)
    if moved := file_axes.get(name or ""):
        return Reordered.of(field, *decode(moved, tuple[tuple[int, ...], tuple[int, ...]]))
    return field


def one_row(field: Field) -> Field:
    return Field(field.name, Type(field.type.dtype, field.type.row_shape))


def without_rows(blueprint: Blueprint, output: Any) -> Any:
    """The outputs for a batch of one, without their batch axes."""
    outputs = zip(blueprint.output_nodes, tree.leaves(output), strict=True)
    return tree.refill(output, (y[0] if node.rows else y for node, y in outputs))
