"""Reading `(x, y, sample_weight)`: the types of the targets, and how they are nested."""

from __future__ import annotations

import enum
import itertools
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.data.fields import Data, Field, Shared, count_samples
from dunnock.data.lazy_rows import as_rows
from dunnock.data.ragged import Ragged, as_sequences, no_steps
from dunnock.graph.types import INFERRED_DTYPES, Array, Samples, ShapeError, Steps, Type, require
from dunnock.model.state import ModelState
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variant import Signature
from dunnock.system.bounded_cache import BoundedCache


@dataclass(frozen=True)
class Nesting:
    """How to regroup a function's flat arguments after the inputs: targets, weights and vectors."""

    targets: tuple[str | None, ...]  # Their keys in a dict, or `None` for the only one.
    weighted: bool
    vectors: tuple[str, ...]
    in_tuple: bool  # Whether the targets came as a tuple, whose keys are then "0", "1" and so on.


@dataclass(frozen=True)
class Examples:
    """A batch in traced code, and any flat vectors that came with it."""

    inputs: Sequence[Tensor]
    target: Any
    sample_weight: Tensor | None
    vectors: dict[str, Tensor]


class Suitability(enum.IntEnum):
    """How well a loss suits one reading of the targets, from worst to best."""

    REFUSED = 0
    MIXES_SAMPLES = 1  # It traces, but only by broadcasting one sample against another.
    FITS = 2


def by_position(targets: Sequence[Any]) -> dict[str, Any]:
    """A tuple's items under the names that a tuple of outputs has."""
    return {str(number): each for number, each in enumerate(targets)}


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()


def _shared_array(shared: Shared, name: str) -> Array:
    """A Python integer is a float here, so that a coefficient that starts at 0 has one type."""
    return as_numbers(float(shared.array) if type(shared.array) is int else shared.array, name)


def _as_given(field: Field, data: Data) -> Data | Shared:
    """`data` in a form that gets this field again, even if it was read from a Python integer."""
    if field.type.rows:
        return data
    return Shared(data if field.type.shape else np.asarray(data, field.type.dtype))


def _kind(data: Data | Shared) -> Hashable:
    """A cache key with all that the type of a target depends on."""
    if isinstance(data, Shared):
        array = _shared_array(data, "a shared target")
        return Shared, array.dtype, array.shape
    if isinstance(data, Ragged):
        return Ragged, no_steps(data).dtype, no_steps(data).shape[1:]
    return data.dtype, data.shape[1:], data.ndim


class ExampleReader:
    """`suits(signature)` traces the loss, for the targets whose type their shape leaves open."""

    def __init__(
        self, model: ModelState, suits: Callable[[Signature], Suitability], sorts: bool
    ) -> None:
        self._model, self._suits, self._sorts_targets = model, suits, sorts
        self._signatures: BoundedCache[Hashable, Signature] = BoundedCache()

    def describe(
        self, x: Any, y: Any, sample_weight: Any, vectors: Mapping[str, Any]
    ) -> tuple[Signature, list[Any]]:
        fields, inputs = self._model.inference.described(x)
        if in_tuple := self._has_a_target_for_each_output(fields, inputs, y):
            y = by_position(y)
        elif isinstance(y, Mapping):
            y = {key: Shared(each) if _is_number(each) else each for key, each in y.items()}
        targets = dict(y) if isinstance(y, Mapping) else {} if y is None else {None: y}
        if self._sorts_targets and not in_tuple:  # The ranks' dicts may be in different orders.
            targets = {key: targets[key] for key in sorted(targets, key=str)}
        named = {
            "the target" if key is None else f"target {key!r}": each
            for key, each in targets.items()
        }
        require(not isinstance(sample_weight, Shared), "The sample weights can't be shared.")
        if sample_weight is not None:
            named["the sample weights"] = sample_weight
        vectors = {name: vector for name, vector in vectors.items() if vector is not None}
        arrangement = Nesting(tuple(targets), sample_weight is not None, tuple(vectors), in_tuple)

        data = {name: self._as_data(value, name) for name, value in named.items()}
        key = arrangement, fields, *map(_kind, data.values())
        signature = self._signatures.get(key)
        if signature is None:
            signature = self._signatures[key] = self._interpret(fields, arrangement, data)
        given = (each.array if isinstance(each, Shared) else each for each in data.values())
        return signature, [*inputs, *given, *vectors.values()]

    def _has_a_target_for_each_output(
        self, fields: Sequence[Field], inputs: Sequence[Any], y: Any
    ) -> bool:
        """Whether `y` is like the model's tuple of outputs, as opposed to a list of samples."""
        outputs = self._model.blueprint.outputs
        if (
            not isinstance(outputs, tuple)
            or not isinstance(y, tuple | list)
            or isinstance(y, Shared)
            or len(y) != len(outputs)
        ):
            return False
        samples = next(len(x) for f, x in zip(fields, inputs, strict=True) if f.type.rows)
        if not all(
            isinstance(each, Sized) and getattr(each, "ndim", 1) and len(each) == samples
            for each in y
            if not isinstance(each, Shared)
        ):
            return False
        return (
            isinstance(y, tuple)
            or samples != len(y)
            or len({getattr(each, "shape", ()) for each in y}) > 1
        )

    def checked(self, data: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        """`(x, y, sample_weight)`, checked now, in a form that later calls needn't convert."""
        signature, values = self.describe(*data, {})
        read = signature.read(values)
        count_samples(signature.fields, read)
        return self.arguments(signature, read)

    def arguments(self, signature: Signature, data: Sequence[Data]) -> tuple[Any, Any, Any]:
        """The `(x, y, sample_weight)` that `describe` would take apart into `data`."""
        given = [_as_given(*each) for each in zip(signature.fields, data, strict=True)]
        examples, names = self.examples(signature.arrangement, given), self._model.blueprint.inputs
        x = dict(zip(names, examples.inputs, strict=True)) if names else examples.inputs[0]
        return x, examples.target, examples.sample_weight

    def examples(self, arrangement: Any, values: Sequence[Any]) -> Examples:
        remaining = iter(values)
        inputs = [next(remaining) for _ in self._model.inference.fields]
        targets = {key: next(remaining) for key in arrangement.targets}
        sample_weight = next(remaining) if arrangement.weighted else None
        vectors = {name: next(remaining) for name in arrangement.vectors}
        target = (
            tuple(targets.values()) if arrangement.in_tuple else targets.get(None, targets or None)
        )
        return Examples(inputs, target, sample_weight, vectors)

    def _as_data(self, value: Any, name: str) -> Data | Shared:
        if isinstance(value, Ragged | Shared):
            return value
        if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
            value = list(value)
        listed = isinstance(value, list | tuple) and all(np.ndim(item) for item in value)
        if listed and len(value) and len(set(map(len, value))) > 1:
            return as_sequences(value)
        return as_rows(value, name)

    def _interpret(
        self, inputs: Sequence[Field], arrangement: Nesting, data: Mapping[str, Data | Shared]
    ) -> Signature:
        """Type the targets. An array with a second axis may be sequences, if the model has any.

        A target is sequences if the output of its name is or, with no such output, if any is. Only
        the loss knows whether it pools an output first, so if it refuses that, the other is tried.
        """
        model, blueprint = self._model, self._model.blueprint
        vectors = [Field(name, Type(model.dtype, (model.size,))) for name in arrangement.vectors]
        outputs = zip(blueprint.output_names, blueprint.output_nodes, strict=True)
        steps = {name: isinstance(y.rows, Steps) for name, y in outputs}
        guesses = []
        for x, key in itertools.zip_longest(data.values(), arrangement.targets):
            guess = steps.get(key, any(steps.values()))
            doubtful = blueprint.has_steps and not isinstance(x, Ragged | Shared) and x.ndim > 1
            guesses.append([guess, not guess] if doubtful else [False])
        is_certain = all(len(each) == 1 for each in guesses)
        ranked: dict[Suitability, Signature] = {}
        for reading in itertools.product(*guesses):
            targets = map(self._field, data, data.values(), reading)
            signature = Signature((*inputs, *targets, *vectors), arrangement)
            if is_certain or (found := self._suits(signature)) is Suitability.FITS:
                return signature
            ranked.setdefault(found, signature)
        return ranked[max(ranked)]

    def _field(self, name: str, data: Data | Shared, sequence: bool) -> Field:
        array: Data
        if isinstance(data, Shared):
            array = _shared_array(data, name)
        elif (array := no_steps(data) if isinstance(data, Ragged) else data).ndim == 0:
            raise ShapeError(f"Expected a row for each sample in {name}, got one number.")
        dtype = array.dtype.name if array.dtype.name in INFERRED_DTYPES else "int64"
        if array.dtype.kind == "f" or name == "the sample weights":
            dtype = self._model.dtype
        if isinstance(data, Shared):
            return Field(name, Type(dtype, array.shape))
        rows = Steps(name) if sequence or isinstance(data, Ragged) else Samples()
        return Field(name, Type(dtype, (rows, *array.shape[1 + sequence :])))
