"""The model: a traced network, and the values of its weights."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.formats import native
from dunnock.formats.objects.report import ExportReport
from dunnock.formats.suffixes import write_model
from dunnock.formats.table_models import require_exportable
from dunnock.graph.types import Array
from dunnock.model.edits import ByLayer
from dunnock.model.inputs import Input, declared_inputs, given_tensors
from dunnock.model.pretrained import Pretrained
from dunnock.model.quantization_report import QuantizationReport, compare_layers
from dunnock.model.state import ModelState
from dunnock.model.stream import Stream
from dunnock.model.summary import Text, summarise
from dunnock.model.tracing import trace_network
from dunnock.model.weights import copy_weights, differences, require_same_layers
from dunnock.network import scaling
from dunnock.network.apply import apply_network
from dunnock.network.blueprint import Record, require_model_dtype
from dunnock.nn.layer import Layer
from dunnock.ops import scope
from dunnock.ops.random import random_seed
from dunnock.runtime.profile import Profile
from dunnock.system.files import PathLike


class Model:
    """A network traced on `inputs`, with its weights.

    `net` is any callable on tensors. `inputs` is an `Input`, or a dict of them that `net` takes as
    keywords; if `net` returns a dict, so does `predict`. `seed` fixes the initial weights and every
    random draw. `backend="numpy"` runs the reference evaluator, not generated code,
    and `"cuda"` runs on an NVIDIA GPU. `precision="bfloat16"` lets products round their
    operands, where this processor is quicker for it; weights, sums and files stay float32.

    `metadata` is a dict of JSON values that is saved with the model.
    A model can be pickled, survives `fork`, and may be called from several threads.
    """

    _is_read_live = True  # See `runtime/fingerprints.py`.

    def __init__(
        self,
        net: Callable[..., Any],
        inputs: Input | Mapping[str, Input],
        *,
        seed: int | None = None,
        dtype: Any = "float32",
        backend: str = "native",
        precision: str | None = None,
    ) -> None:
        require_model_dtype(dtype)
        record = trace_network(net, inputs, np.dtype(dtype).name, random_seed(seed))
        record = record.with_precision(precision)
        self.internals = ModelState(record, backend)  # For dunnock's own code: not public.
        self.internals.seed_was_given = seed is not None
        self.metadata: dict[str, Any] = {}

    @property
    def inputs(self) -> Any:
        """The `Input`, or the dict of them."""
        declared = declared_inputs(self.internals.blueprint)
        return declared.get(None, declared)

    @property
    def seed(self) -> int:
        """The seed that was given, or the fresh one that was drawn."""
        return self.internals.seed

    @property
    def dtype(self) -> str:
        """The float type: "float32" or "float64"."""
        return self.internals.blueprint.dtype

    @property
    def precision(self) -> str:
        """What products may round their operands to: "bfloat16", or else the `dtype`."""
        return self.internals.blueprint.precision or self.dtype

    @property
    def backend(self) -> str:
        """What runs the model: "native", "numpy", "cuda", or a GPU such as "cuda:1"."""
        return self.internals.backend

    def predict(
        self, x: Any, *, replace: ByLayer = None, noise: ByLayer = None, training: bool = False
    ) -> Any:
        """The outputs for a batch, in evaluation mode.

        `replace={layer name: array}` overrides the outputs of layers. `noise={layer name: std}`
        adds Gaussian noise to them. That, and whatever the network draws, is new at each call and
        follows from the model's seed.

        With `training`, they are the outputs that a step would see: dropout and noise are drawn
        anew, and statistics are the batch's own. No weight or running statistic changes.
        """
        inference = self.internals.inference
        if training:
            return inference.in_training.call(x, replace, noise)
        y = inference.batch.attempt(x, replace, noise)
        return inference.predict(x, replace, noise) if y is None else y

    def predict_one(self, x: Any, *, replace: ByLayer = None, noise: ByLayer = None) -> Any:
        """Like `predict`, for one sample, with no batch axis on either side."""
        inference = self.internals.inference
        y = inference.one.attempt(x, replace, noise)
        return inference.predict_one(x, replace, noise) if y is None else y

    def activations(self, x: Any) -> dict[str, Any]:
        """Each layer's output for a batch, by name, in evaluation mode."""
        return self.internals.inference.activations(x)

    def backward(self, x: Any, dy: Any) -> tuple[Any, Array]:
        """`(input gradient, flat weight gradient)` of `sum(dy * output)`, in evaluation mode.

        `dy` is nested as the outputs are, and may leave some out. An id's gradient is `None`. A
        network that draws repeats its latest draws, so this is the gradient of the last `predict`.
        """
        return self.internals.backward(x, dy)

    def stream(self, **fixed: Any) -> Stream:
        """An object that takes one step of a sequence at a time, and keeps its own state.

        Keywords give, for one sample, the inputs that aren't sequences, and any sequence that is
        known whole, such as an encoder's input. The work on that is done now, and at each reset.
        A number for a sequence, as in `attention_mask=1`, is its value at every step.
        """
        self.internals.fixed_blueprint()
        return Stream(self.internals.inference, fixed)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """In traced code: the output in evaluation mode, from the live weights, not trained."""
        if not scope.is_tracing():
            raise TypeError("Call a model only in a network or a loss. For arrays, use predict().")
        blueprint = self.internals.fixed_blueprint()
        tensors = given_tensors(blueprint, inputs, named)
        return apply_network(
            blueprint, tensors, self.internals.weights.tensors, training=False
        ).output

    def apply(self, weights: Mapping[str, Any], x: Any, *, training: bool = False) -> Any:
        """The network as tensor code, on a dict like that of `get_weights`.

        A name that is missing keeps the model's value, and a weight that isn't trainable has no
        gradient. `x` has any number of batch axes, or none for one sample. With `training`, it
        gives `(outputs, the new running statistics by name)`. The model itself never changes.
        """
        return self.internals.applier(bool(training))(weights, x)

    def as_layer(self, output: str | None = None, *, name: str | None = None) -> Layer:
        """A trainable copy for another network, which ends at the layer `output` if given."""
        self.internals.blueprint.require_float("be a trainable layer")
        return Pretrained(self.internals.record(self.metadata), output, name)

    def get_weights(self, *, trainable: bool | None = None) -> dict[str, Array]:
        """A copy of every weight, running statistics included, or of those `trainable` or not."""
        weights, trained = self.internals.weights.get(), set(self.internals.trainable)
        return {name: x for name, x in weights.items() if trainable in (None, name in trained)}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Overwrite the weights named. If one is unknown or misshapen, nothing changes."""
        require_same_layers(self.internals.weights.arrays, weights)
        self.internals.weights.set(weights)

    def get_flat(self) -> Array:
        """The trainable weights as one vector: in the order of `get_weights`, each row-major."""
        weights, names = self.internals.weights, self.internals.trainable
        with weights.lock:
            arrays = [np.asarray(weights.arrays[name]).ravel() for name in names]
            return np.concatenate(arrays or [np.zeros(0, self.dtype)])

    def set_flat(self, vector: Any) -> None:
        """Overwrite the trainable weights, from a vector like that of `get_flat`."""
        self.set_weights(self.internals.split(as_numbers(vector, "the weights")))

    def get_scaling(self) -> dict[str, Any]:
        """A copy of the scalings, as the keywords of `set_scaling`."""
        return scaling.scaling_of(self.internals.record(self.metadata))

    def set_scaling(self, *, input: Any = None, output: Any = None) -> None:
        """Have the network work on `(value + offset) * scale`, and callers in their own units.

        Each side is `(offset, scale)`, a dict of such pairs by name, or `None` to leave it alone.
        A loss sees normalised outputs and targets. The values can be changed at any time, but a
        side's first scaling changes the graph, so it must come before any training step.
        """
        self.internals.set_scaling(input, output)

    def fit_scaling(self, x: Any = None, y: Any = None) -> None:
        """Set the scalings that give inputs `x` and targets `y` zero mean and unit variance.

        Each is data, a `dn.Moments`, or a dict of these by name. Features are on the last axis.
        """
        self.set_scaling(
            input=scaling.fitted_scaling(self.internals.blueprint, "input", x),
            output=scaling.fitted_scaling(self.internals.blueprint, "output", y),
        )

    def copy(self, *, seed: int | None = None) -> Model:
        """An equal model that shares nothing with this one. A `seed` gives it other draws."""
        model = from_record(self.internals.record(self.metadata), self.backend)
        if seed is not None:
            model.internals.reseed(random_seed(seed))
            model.internals.seed_was_given = True
        return model

    def copy_from(self, other: Model) -> None:
        """Take every weight of a matching model, running statistics and scalings included."""
        # Quantised weights mean nothing without their scales, which are constants in the graph.
        for model in (self, _model(other)):
            model.internals.blueprint.require_float("exchange weights with another")
        copy_weights(self.internals.weights, other.internals.weights)

    def blend(self, other: Model, amount: float) -> None:
        """Move every weight to `(1 - amount) * self + amount * other`, in one pass."""
        for model in (self, _model(other)):
            model.internals.blueprint.require_float("be blended")
        self.internals.inference.blend(other.internals.inference, amount)

    def compare(self, other: Model) -> dict[str, float]:
        """The largest absolute difference in each weight that differs from a matching model's."""
        return differences(self.get_weights(), _model(other).get_weights())

    def quantize(self, x: Any, *, keep: Iterable[str] = ()) -> Model:
        """A new model for inference, with int8 weights and activations, calibrated on `x`.

        It has the same inputs and outputs. `x` is a batch like those that it will see: a few
        hundred samples are usually enough. The layers named in `keep`, and any inside them, stay in
        float. So does any whose rounding would ruin the outputs for `x`.
        """
        from dunnock.model.calibration import quantize  # Most programs needn't import it.

        record = self.internals.record(self.metadata)
        return from_record(quantize(self.internals.inference, record, x, keep), self.backend)

    def with_byte_input(self, offset: Any = 0, scale: Any = 1, *, name: str | None = None) -> Model:
        """A copy that takes uint8, and works on `(byte + offset) * scale` in place of its input.

        Both numbers broadcast to one sample. `name` chooses among several inputs. The model may be
        quantised already, or afterwards.
        """
        record = self.internals.record(self.metadata)
        return from_record(scaling.with_byte_input(record, name, offset, scale), self.backend)

    def quantization_report(self, quantized: Model, x: Any) -> QuantizationReport:
        """How far each layer's output in `quantized` is from this model's, on the batch `x`."""
        return compare_layers(self.internals.inference, _model(quantized).internals.inference, x)

    def summary(self) -> str:
        """A table of the layers, their output shapes and their numbers of weights."""
        return Text(summarise(self.internals.blueprint))

    def explain(self, form: str = "schedule") -> str:
        """What `predict` runs, as a "graph", "lowered", "schedule", "llvm" or "assembly"."""
        return Text(self.internals.inference.explain(form))

    def profile(self, x: Any, *, seconds: float = 1.0) -> Profile:
        """Time each kernel in `predict(x)`, for about `seconds`."""
        return self.internals.inference.profile(x, seconds)

    def save(self, path: PathLike) -> None:
        """Write the graph, the weights and `.metadata`. An existing file is replaced atomically."""
        try:
            json.dumps(self.metadata)
        except (TypeError, ValueError) as error:
            raise ValueError(f"model.metadata must hold only what JSON can: {error}.") from None
        write_model(path, self.internals.record(self.metadata))

    def export(
        self, path: PathLike, *, name: str, target: str | None = None, system: str | None = None
    ) -> ExportReport:
        """Write `predict` as an object file and a C header, or as WebAssembly and an ES module.

        `path` ends in .o, .obj or .wasm, and the functions' names begin with `name`. `target` is
        "x86-64", "x86-64-v3", "x86-64-v4", "aarch64", "armv7", "cortex-m0plus", "cortex-m4f",
        "cortex-m7", "cortex-m33", "riscv32" or "riscv64", and `system` is "linux" (any that uses
        ELF), "windows" or "macos". With neither, the code is for this very machine. The report
        says how much memory the code needs.
        """
        from dunnock.formats.objects.export import export  # Most programs needn't import it.

        require_exportable(self.metadata)
        inference = self.internals.inference
        with inference.lock:
            return export(inference.graph, inference.blueprint, path, name, target, system)

    def __reduce__(self) -> tuple[Any, ...]:
        record = self.internals.record(self.metadata)
        return _unpickle, (native.describe(record), record.values, self.backend, self.precision)

    def __repr__(self) -> str:
        return f"<Model of {self.internals.size:,} trainable values, {self.dtype}>"


def from_record(record: Record, backend: str) -> Model:
    model = Model.__new__(Model)
    model.internals = ModelState(record, backend)
    model.metadata = copy.deepcopy(dict(record.metadata))
    return model


def _model(other: Any) -> Model:
    if not isinstance(other, Model):
        raise TypeError(f"Expected another dn.Model, not a {type(other).__name__}.")
    return other


def _unpickle(
    description: Mapping[str, Any],
    values: Mapping[str, Array],
    backend: str,
    precision: str | None = None,
) -> Model:
    record = native.from_description(description, values)
    return from_record(record.with_precision(precision), backend)
