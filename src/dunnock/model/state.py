"""Everything that a `dn.Model` holds, for the trainers and the other code that works on one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from dunnock.graph.types import require
from dunnock.model.applying import applied
from dunnock.model.gradients import jacobian_rows, pullback
from dunnock.model.inference import Inference
from dunnock.network import scaling
from dunnock.network.blueprint import FILE_AXES, Blueprint, Record
from dunnock.ops.random import key_from, mix, random_seed
from dunnock.runtime.backends import backend_named
from dunnock.runtime.draws import Draws
from dunnock.runtime.jitting import jit
from dunnock.runtime.variables import Variables
from dunnock.system.locks import new_lock


class ModelState:
    """A blueprint, its live weights, its random key, and the compiled functions of the three."""

    def __init__(self, record: Record, backend: str) -> None:
        self.backend, self.dtype = backend, record.blueprint.dtype
        self.runner = backend_named(backend)
        self.weights = Variables(new_lock(), self.runner.allocate, versioned=True)
        for name, node in record.blueprint.weight_nodes.items():
            self.weights.add(name, record.values[name], node.dtype)
        self.trainable = [weight.name for weight in record.blueprint.weights if weight.trainable]
        self.size = self.weights.size(self.trainable)
        self._random = Variables(self.weights.lock)
        self.key = self._random.add("key", 0, "int32")
        # Inference uses random stream 0. Training uses one for each update, from 1.
        self.draws = Draws(mix(self.key, 0), self.runner.allocate)
        self.reseed(random_seed(record.seed))
        self.seed_was_given = self._blueprint_is_fixed = False
        self._file_axes = record.metadata.get(FILE_AXES, {})
        require(isinstance(self._file_axes, dict), f"Its metadata {FILE_AXES!r} isn't a dict.")
        self._use(record.blueprint)

    def _use(self, blueprint: Blueprint) -> None:
        blueprint.name_origins()
        self.blueprint = blueprint
        self.inference = Inference(
            blueprint, self.weights, self.draws, self.backend, self._file_axes
        )
        self.backward, self.jacobian_rows = pullback(self.inference), jacobian_rows(self.inference)
        self._appliers: dict[bool, Callable[..., Any]] = {}

    def reseed(self, seed: int) -> None:
        self.seed = seed
        self._random.set({"key": key_from(seed)})

    def record(self, metadata: Mapping[str, Any]) -> Record:
        return Record(self.blueprint, self.weights.get(), self.seed, metadata)

    def fixed_blueprint(self) -> Blueprint:
        """The blueprint, for a trainer or other code that keeps it. So no scaling can be added."""
        self._blueprint_is_fixed = True
        return self.blueprint

    def applier(self, training: bool) -> Callable[..., Any]:
        """`Model.apply` in one mode, as a function of the weights and the inputs."""
        if training not in self._appliers:
            function = partial(applied, self.fixed_blueprint(), self.weights, training=training)
            self._appliers[training] = jit(function, backend=self.backend, seed=self.seed)
        return self._appliers[training]

    def split(self, flat: Any) -> dict[str, Any]:
        """A flat array or tensor, cut into the trainable weights by name."""
        return self.weights.split(flat, self.trainable)

    def set_scaling(self, input: Any, output: Any) -> None:
        with self.weights.lock:
            blueprint, values = scaling.scaled(self.blueprint, input, output)
            if blueprint is not self.blueprint:
                if self._blueprint_is_fixed:
                    raise ValueError(
                        "A scaling can't be added once a trainer, a loss or a stream has run this "
                        "model. Set one before that, even (0, 1), or add it to model.copy()."
                    )
                for name, value in values.items():
                    self.weights.add(name, value, self.dtype)
                self._use(blueprint)
            self.weights.set(values)
