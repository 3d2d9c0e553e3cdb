"""The model: a traced network, and the values of its weights."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dunnock.formats import native, scaling
from dunnock.formats.record import Blueprint, Record
from dunnock.formats.suffixes import write_model
from dunnock.graph.devices import to_host
from dunnock.graph.types import FLOATS, Array
from dunnock.nn import moments, network, pairs
from dunnock.nn.backward import backward_function
from dunnock.nn.edits import ByLayer
from dunnock.nn.inference import Inference, given_tensors
from dunnock.nn.layer import Layer
from dunnock.nn.network import Input
from dunnock.nn.pretrained import Pretrained
from dunnock.nn.store import Store
from dunnock.nn.stream import Stream
from dunnock.nn.summary import Text, summarise
from dunnock.ops import scope
from dunnock.ops.random import key_from, random_seed
from dunnock.runtime.arrays import as_numbers
from dunnock.runtime.backends import backend_named
from dunnock.runtime.files import PathLike
from dunnock.runtime.locks import new_lock
from dunnock.runtime.native import explain
from dunnock.runtime.profile import Profile


class Model:
    """A network traced on `inputs`, with its weights.

    `net` is any callable on tensors. `inputs` is an `Input`, or a dict of them that `net` takes as
    keywords; if `net` returns a dict, so does `predict`. `seed` fixes the initial weights and every
    random draw of training. `backend="numpy"` runs the reference evaluator, not generated code,
    and `"cuda"` runs on a GPU through CuPy.

    `metadata` is a dict of JSON values that is saved with the model.
    A model can be pickled, survives `fork`, and may be called from several threads.
    """

    def __init__(
        self,
        net: Callable[..., Any],
        inputs: Input | Mapping[str, Input],
        *,
        seed: int | None = None,
        dtype: Any = "float32",
        backend: str = "native",
    ) -> None:
        if np.dtype(dtype).name not in FLOATS:
            raise ValueError(f"A model's dtype is 'float32' or 'float64', not {dtype!r}.")
        seed = random_seed(seed)
        self._adopt(network.trace_network(net, inputs, np.dtype(dtype).name, seed), backend)

    @classmethod
    def _from_record(cls, record: Record, backend: str) -> Model:
        model = cls.__new__(cls)
        model._adopt(record, backend)
        return model

    def _adopt(self, record: Record, backend: str) -> None:
        self._blueprint, self._backend = record.blueprint, backend
        self._weights = Store(new_lock(), backend_named(backend).namespace())
        for name in record.blueprint.weight_nodes:
            self._weights.add(name, record.values[name], self.dtype)
        self._trainable = [weight.name for weight in record.blueprint.weights if weight.trainable]
        self._random = Store(self._weights.lock)
        self._key = self._random.add("key", 0, "int32")
        self._reseed(random_seed(record.seed))
        self._graph_in_use = False
        self._follow(record.blueprint)
        self.metadata: dict[str, Any] = copy.deepcopy(dict(record.metadata))

    def _follow(self, blueprint: Blueprint) -> None:
        """Take a blueprint, with functions of it that compile when they are first called."""
        network.name_origins(blueprint)
        self._blueprint = blueprint
        self._inference = Inference(blueprint, self._weights, self._random, self._backend)
        self._backward = backward_function(self._inference)

    def _reseed(self, seed: int) -> None:
        self._seed = seed
        self._random.set({"key": key_from(seed)})

    def _record(self) -> Record:
        return Record(self._blueprint, self.get_weights(), self.seed, self.metadata)

    def _fixed_blueprint(self) -> Blueprint:
        """The blueprint, for code that is compiled elsewhere and so can't follow a change to it."""
        self._graph_in_use = True
        return self._blueprint

    @property
    def inputs(self) -> Any:
        """The `Input`, or the dict of them."""
        declared = network.declared_inputs(self._blueprint)
        return declared.get(None, declared)

    @property
    def seed(self) -> int:
        """The seed that was given, or the fresh one that was drawn."""
        return self._seed

    @property
    def dtype(self) -> str:
        """The float type: "float32" or "float64"."""
        return self._blueprint.dtype

    @property
    def backend(self) -> str:
        """What runs the model: "native", "numpy" or "cuda"."""
        return self._backend

    def predict(self, x: Any, *, replace: ByLayer = None, noise: ByLayer = None) -> Any:
        """The outputs for a batch, in evaluation mode.

        `replace={layer name: array}` overrides the outputs of layers. `noise={layer name: std}`
        adds Gaussian noise to them, which is new at each call and follows from the model's seed.
        """
        return self._inference.predict(x, replace, noise)

    def predict_one(self, x: Any, *, replace: ByLayer = None, noise: ByLayer = None) -> Any:
        """Like `predict`, for one sample, with no batch axis on either side."""
        if replace is noise is None and (function := self._inference.one):
            return function.quickly(x)
        return self._inference.predict_one(x, replace, noise)

    def activations(self, x: Any) -> dict[str, Any]:
        """Each layer's output for a batch, by name, in evaluation mode."""
        return self._inference.activations(x)

    def backward(self, x: Any, dy: Any) -> tuple[Any, Array]:
        """`(input gradient, flat weight gradient)` of `sum(dy * output)`, in evaluation mode.

        `dy` is nested as the outputs are, and may leave some out. An id's gradient is `None`.
        """
        return self._backward(x, dy)

    def stream(self, **fixed: Any) -> Stream:
        """An object that takes one step of a sequence at a time, and keeps its own state.

        Keywords give the inputs that aren't sequences, for one sample.
        """
        self._fixed_blueprint()
        return Stream(self._inference, fixed)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """In traced code: the output in evaluation mode, from the live weights, not trained."""
        if not scope.is_tracing():
            raise TypeError("Call a model only in a network or a loss. For arrays, use predict().")
        blueprint = self._fixed_blueprint()
        tensors = given_tensors(blueprint, inputs, named)
        return network.apply(blueprint, tensors, self._weights.tensors, training=False).output

    def as_layer(self, output: str | None = None, *, name: str | None = None) -> Layer:
        """A trainable copy for another network, which ends at the layer `output` if given."""
        return Pretrained(self._record(), output, name)

    def get_weights(self) -> dict[str, Array]:
        """A copy of every weight, running statistics included."""
        return self._weights.get()

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Overwrite the weights named. If one is unknown or misshapen, nothing changes."""
        self._weights.set(weights)

    def get_flat(self) -> Array:
        """The trainable weights as one vector: in the order of `get_weights`, each row-major."""
        with self._weights.lock:
            arrays = [to_host(self._weights.arrays[name]).ravel() for name in self._trainable]
            return np.concatenate(arrays or [np.zeros(0, self.dtype)])

    def set_flat(self, vector: Any) -> None:
        """Overwrite the trainable weights, from a vector like that of `get_flat`."""
        self.set_weights(self._weights.split(as_numbers(vector, "the weights"), self._trainable))

    def get_scaling(self) -> dict[str, Any]:
        """A copy of the scalings, as the keywords of `set_scaling`."""
        return scaling.scaling_of(self._record())

    def set_scaling(self, *, input: Any = None, output: Any = None) -> None:
        """Have the network work on `(value + offset) * scale`, and callers in their own units.

        Each side is `(offset, scale)`, a dict of such pairs by name, or `None` to leave it alone.
        A loss sees normalised outputs and targets. The values can be changed at any time, but a
        side's first scaling changes the graph, so it must come before any training step.
        """
        with self._weights.lock:
            blueprint, values = scaling.scaled(self._blueprint, input, output)
            if blueprint is not self._blueprint:
                if self._graph_in_use:
                    raise ValueError(
                        "A scaling can't be added once a trainer, a loss or a stream has run this "
                        "model. Set one before that, even (0, 1), or add it to model.copy()."
                    )
                for name, value in values.items():
                    self._weights.add(name, value, self.dtype)
                self._follow(blueprint)
            self._weights.set(values)

    def fit_scaling(self, x: Any = None, y: Any = None) -> None:
        """Set the scalings that give inputs `x` and targets `y` zero mean and unit variance.

        Each is data, a `dn.Moments`, or a dict of these by name. Features are on the last axis.
        """
        self.set_scaling(
            input=moments.fitted(self._blueprint, "input", x),
            output=moments.fitted(self._blueprint, "output", y),
        )

    def copy(self, *, seed: int | None = None) -> Model:
        """An equal model that shares nothing with this one. A `seed` gives it other draws."""
        model = Model._from_record(self._record(), self.backend)
        if seed is not None:
            model._reseed(random_seed(seed))
        return model

    def copy_from(self, other: Model) -> None:
        """Take every weight of a matching model, running statistics and scalings included."""
        pairs.copy_weights(self._weights, _model(other)._weights)

    def blend(self, other: Model, amount: float) -> None:
        """Move every weight to `(1 - amount) * self + amount * other`, in one pass."""
        self._inference.blend(_model(other)._inference, amount)

    def compare(self, other: Model) -> dict[str, float]:
        """The largest absolute difference in each weight that differs from a matching model's."""
        return pairs.differences(self.get_weights(), _model(other).get_weights())

    def summary(self) -> str:
        """A table of the layers, their output shapes and their numbers of weights."""
        return Text(summarise(self._blueprint))

    def explain(self, form: str = "schedule") -> str:
        """What `predict` runs, as a "graph", "lowered", "schedule", "llvm" or "assembly"."""
        return Text(explain(self._inference.graph, form))

    def profile(self, x: Any, *, seconds: float = 1.0) -> Profile:
        """Time each of the CPU's kernels in `predict(x)`, for about `seconds`."""
        return self._inference.profile(x, seconds)

    def save(self, path: PathLike) -> None:
        """Write the graph, the weights and `.metadata`. An existing file is replaced atomically."""
        try:
            json.dumps(self.metadata)
        except (TypeError, ValueError) as error:
            raise ValueError(f"model.metadata must hold only what JSON can: {error}.") from None
        write_model(path, self._record())

    def export(self, path: PathLike, *, name: str, target: str | None = None) -> None:
        """Write `predict` as an object file for C programs, and its header beside it.

        The functions' names begin with `name`. `target` is "x86-64", "aarch64" or "cortex-m4f";
        by default, the code is for this very processor.
        """
        from dunnock.nn.exporting import export  # Most programs never need it.

        with self._inference.lock:
            export(self._inference.graph, path, name, target)

    def __reduce__(self) -> tuple[Any, ...]:
        record = self._record()
        return _unpickle, (native.describe(record), record.values, self.backend)

    def __repr__(self) -> str:
        return f"<Model of {self._weights.size(self._trainable):,} trainable values, {self.dtype}>"


def _model(other: Any) -> Model:
    if not isinstance(other, Model):
        raise TypeError(f"Expected another dn.Model, not a {type(other).__name__}.")
    return other


def _unpickle(description: Mapping[str, Any], values: Mapping[str, Array], backend: str) -> Model:
    return Model._from_record(native.from_description(description, values), backend)
