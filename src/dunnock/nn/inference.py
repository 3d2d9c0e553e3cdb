"""A model's compiled functions in evaluation mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dunnock.formats.record import Blueprint
from dunnock.graph import tree
from dunnock.graph.node import Graph
from dunnock.graph.types import ShapeError, Steps, Type
from dunnock.nn import network
from dunnock.nn.store import Store
from dunnock.ops import shapes
from dunnock.ops.tensor import Tensor
from dunnock.runtime.feed import Field, joined
from dunnock.runtime.function import Function, Signature, Traced
from dunnock.runtime.ragged import Ragged

# A batch of at most this many samples is never worth cutting into parts.
_SMALL_BATCH = 64


class Inference:
    def __init__(self, blueprint: Blueprint, weights: Store, key: Tensor, backend: str) -> None:
        self.blueprint, self.weights, self.key, self.backend = blueprint, weights, key, backend
        self.fields = tuple(
            Field(
                "the input" if name is None else f"input {name!r}",
                network.input_type(declared, name, blueprint.dtype),
            )
            for name, declared in network.declared_inputs(blueprint).items()
        )
        self._batch = self.function(self._describe, self._outputs)
        self._layers = self.function(self._describe, self._activations)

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
        return self._batch.variant(Signature(self.fields, ())).graph

    def predict(self, x: Any, replace: Mapping[str, Any] | None) -> Any:
        if type(x) is np.ndarray and x.ndim and len(x) <= _SMALL_BATCH and replace is None:
            return self._batch(x)
        return self._whole(self._batch, x, replace)

    def activations(self, x: Any) -> Any:
        return self._whole(self._layers, x, None)

    @cached_property
    def predict_one(self) -> Callable[[Any], Any]:
        if network.has_steps(self.blueprint):
            return self._as_batch_of_one

        def body(_: None, *inputs: Tensor) -> Traced:
            output = self.apply([x[None] for x in inputs]).output
            return Traced(without_rows(self.blueprint, output), key=self.key)

        signature = Signature(tuple(map(one_row, self.fields)))
        return self.function(lambda x: (signature, self.in_order(x)), body).of_one(signature)

    def _as_batch_of_one(self, x: Any) -> Any:
        names = self.blueprint.inputs
        batch = [[value] for value in self.in_order(x)]
        output = self._batch(dict(zip(names, batch, strict=True)) if names else batch[0])
        return without_rows(self.blueprint, output)

    def _whole(self, function: Function, x: Any, replace: Mapping[str, Any] | None) -> Any:
        """The results for any number of samples, in bounded memory where the network allows."""
        if self.mixes_samples:
            return function(x, replace)
        parts = list(function.in_parts(x, replace))
        if len(parts) == 1:
            return parts[0]
        nodes = self.blueprint.output_nodes
        nodes = tuple(self.blueprint.layer_nodes.values()) if function is self._layers else nodes
        columns = zip(nodes, *map(tree.leaves, parts), strict=True)
        return tree.refill(parts[0], (joined(ys) if y.rows else ys[0] for y, *ys in columns))

    @cached_property
    def mixes_samples(self) -> bool:
        return network.mixes_samples(self.graph)

    def _describe(
        self, x: Any, replace: Mapping[str, Any] | None = None
    ) -> tuple[Signature, list[Any]]:
        replace = replace or {}
        fields = tuple(self._replacement(name, value) for name, value in replace.items())
        return Signature(self.fields + fields, tuple(replace)), [
            *self.in_order(x),
            *replace.values(),
        ]

    def _replacement(self, name: str, value: Any) -> Field:
        network.require_layer(self.blueprint, name)
        type = self.blueprint.layer_nodes[name].type
        what = f"the replacement for {name!r}"
        one_for_all = not isinstance(value, Ragged | list) and np.shape(value) == type.row_shape
        if one_for_all:
            return Field(what, type.with_shape(type.row_shape))
        if isinstance(type.rows, Steps):
            return Field(what, type.with_shape((Steps(what), *type.row_shape)))
        return Field(what, type)

    def _outputs(self, replaced: tuple[str, ...], *tensors: Tensor) -> Traced:
        inputs, values = tensors[: len(self.fields)], tensors[len(self.fields) :]
        edits = {
            name: lambda old, new=new: shapes.broadcast_arrays(old, new)[1]
            for name, new in zip(replaced, values, strict=True)
        }
        return Traced(self.apply(inputs, edits=edits).output, key=self.key)

    def _activations(self, _: tuple[()], *inputs: Tensor) -> Traced:
        return Traced(self.apply(inputs).layers, key=self.key)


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
    pairs = zip(blueprint.output_nodes, tree.leaves(output), strict=True)
    return tree.refill(output, (y[0] if node.rows else y for node, y in pairs))
