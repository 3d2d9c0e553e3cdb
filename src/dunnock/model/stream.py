"""`dn.Stream`, which holds a stream's state and runs a model one step at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.data.fields import feed
from dunnock.graph import tree
from dunnock.graph.types import Array, ShapeError, Steps
from dunnock.model.inference import Inference, one_row, without_rows
from dunnock.model.inputs import in_order
from dunnock.network.streaming import stepwise
from dunnock.ops import leaves
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variables import Variables
from dunnock.runtime.variant import Signature, Traced
from dunnock.system.locks import new_lock


class Stream:
    """Call it with one step, without a batch axis. It gives what `predict` would give for that
    step, had it seen all the steps since the last reset. It reads the model's live weights."""

    def __init__(self, inference: Inference, fixed: Mapping[str, Any]) -> None:
        self._inference = inference
        self._step = step = stepwise(inference.graph)
        self._state = Variables(new_lock(), inference.weights.xp)
        self._started = self._state.add("started", False, "bool")
        self._carried = [
            self._state.add(str(number), np.zeros(state.shape[1:]), state.dtype)
            for number, state in enumerate(step.states)
        ]

        names = inference.blueprint.input_names
        fields = dict(zip(names, inference.fields, strict=True))
        self._fixed = Variables(self._state.lock)
        for name, value in fixed.items():
            if name not in fields or isinstance(fields[name].type.rows, Steps):
                raise ValueError(f"The model has no input {name!r} that isn't a sequence.")
            field = one_row(fields[name])
            self._fixed.add(name, feed([field], [value])[1][0], field.type.dtype)
        self._names, self._given = names, [name for name in names if name not in fixed]
        signature = Signature(tuple(one_row(fields[name]) for name in self._given))
        self._function = inference.function(
            lambda x: (signature, in_order(x, self._given)), self._advance
        )

    def __call__(self, x: Any) -> Any:
        """The output for the next step."""
        return self._function.call(x)

    def reset(self) -> None:
        """Begin a new sequence."""
        self._state.set({"started": False})

    def get_state(self) -> tuple[Array, ...] | None:
        """A copy of each array that is carried between steps, or `None` before the first step."""
        started, *carried = self._state.get().values()
        return tuple(carried) if started else None

    def set_state(self, state: Sequence[Any] | None) -> None:
        """Continue from a state that `get_state` gave, or from arrays of the same shapes."""
        if state is None:
            self.reset()
            return
        arrays = state if isinstance(state, tuple | list) else [state]
        if len(arrays) != len(self._carried):
            shapes = [carried.shape for carried in self._carried]
            raise ShapeError(
                f"The state is arrays of shapes {shapes}, but got {len(arrays)} arrays."
            )
        self._state.set({"started": True} | {str(n): array for n, array in enumerate(arrays)})

    def _advance(self, _: None, *given: Tensor) -> Traced:
        inputs = dict(zip(self._given, given, strict=True)) | self._fixed.tensors
        rows = [inputs[name][None] for name in self._names]
        outputs, states = self._step(rows, [x[None] for x in self._carried], self._started)
        blueprint = self._inference.blueprint
        updates = [(old, new[0]) for old, new in zip(self._carried, states, strict=True)]
        updates.append((self._started, leaves.as_tensor(True)))
        return Traced(without_rows(blueprint, tree.refill(blueprint.outputs, outputs)), updates)
