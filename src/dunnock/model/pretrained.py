"""A trained model as a layer of another network."""

from __future__ import annotations

from typing import Any

from dunnock.formats import native
from dunnock.model.inputs import given_tensors
from dunnock.network.apply import apply_network
from dunnock.network.blueprint import Blueprint, Record
from dunnock.nn.layer import Layer, collector_for
from dunnock.ops import scope


class Pretrained(Layer):
    """A copy of a model, in both modes, whose weights start from the model's values."""

    def __init__(self, record: Record, output: str | None, name: str | None) -> None:
        super().__init__(name=name)
        self._blueprint = record.blueprint if output is None else record.blueprint.up_to(output)
        self._values = {w.name: record.values[w.name] for w in self._blueprint.weights}

    def __repr__(self) -> str:
        size = sum(value.size for value in self._values.values())
        return f"<a model of {len(self._blueprint.layers)} layers and {size:,} values, as a layer>"

    def __getstate__(self) -> dict[str, Any]:
        """The graph as a file has it, since the classes of its ops are free to move."""
        return vars(self) | {
            "_blueprint": native.describe(Record(self._blueprint, self._values, 0))
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # 0.1.0 pickled the object itself. As a file's, its ops are then read as today's.
        stored = self.__getstate__() if isinstance(self._blueprint, Blueprint) else state
        self._blueprint = native.from_description(stored["_blueprint"], self._values).blueprint

    def forward(self, *inputs: Any, **named: Any) -> Any:
        blueprint, dtype = self._blueprint, scope.current().float_type
        blueprint = blueprint if blueprint.dtype == dtype else blueprint.with_dtype(dtype)
        weights = {
            w.name: self.weight(w.name, value.shape, value, w.trainable)
            for w, value in zip(blueprint.weights, self._values.values(), strict=True)
        }
        tensors = given_tensors(blueprint, inputs, named)
        applied = apply_network(blueprint, tensors, weights, training=None)
        for name, value in applied.updates.items():
            self.update(name, value)
        for layer in blueprint.layers:
            collector_for(self).name_part(self, layer.name, layer.kind, applied.layers[layer.name])
        return applied.output
