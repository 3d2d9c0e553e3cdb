"""`dn.jit`: tensor code as a compiled function of arrays."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dunnock.data.arrays import as_numbers
from dunnock.data.fields import Field
from dunnock.data.ragged import Ragged, values_of
from dunnock.graph import tree
from dunnock.graph.types import INFERRED_DTYPES, Samples, ShapeError, Steps, Type
from dunnock.ops import leaves, scope
from dunnock.ops.tensor import Tensor
from dunnock.runtime.backends import backend_named
from dunnock.runtime.draws import Draws
from dunnock.runtime.fingerprints import fingerprint
from dunnock.runtime.function import Function
from dunnock.runtime.variant import Signature, Traced


def _is_array(value: Any) -> bool:
    """Whether a list is an array written out, as opposed to a list of arrays."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, numbers.Number) or _is_array(item) for item in value)
    )


def _is_data(value: Any) -> bool:
    return isinstance(value, numbers.Number | list | Ragged) or hasattr(value, "__array__")


@dataclass(frozen=True)
class _Arguments:
    """The nesting of a call's arguments, and those that aren't data, which the trace captures."""

    structure: Any
    captured: tuple[bytes | None, ...]  # Their fingerprints.
    example: Any = field(compare=False)


_DATA = object()


def _describe(*arguments: Any) -> tuple[Signature, list[Any]]:
    example = tree.map(lambda x: _DATA if _is_data(x) else x, arguments, is_leaf=_is_array)
    given = [x for x in tree.leaves(arguments, _is_array) if _is_data(x)]
    data = [x if isinstance(x, Ragged) else as_numbers(x, "an argument") for x in given]
    arrays = [*map(values_of, data)]
    # Python's floats follow the arrays, as in NumPy.
    plain = [isinstance(x, float | list) and not isinstance(x, np.generic) for x in given]
    typed = [
        a.itemsize
        for a, free in zip(arrays, plain, strict=True)
        if not free and a.dtype.kind == "f"
    ]
    widest = "float32" if typed and max(typed) <= 4 else "float64"

    fields = []
    for number, (x, array, free) in enumerate(zip(data, arrays, plain, strict=True)):
        dtype, shape = array.dtype.name, array.shape
        if array.dtype.kind == "f" and (free or dtype not in INFERRED_DTYPES):
            dtype = widest
        if isinstance(x, Ragged):
            shape = (Steps(f"argument {number}", Samples(len(x))), *shape[1:])
        fields.append(
            Field(f"argument {number}", Type(dtype if dtype in INFERRED_DTYPES else "int64", shape))
        )
    captured = tuple(None if x is _DATA else fingerprint(x) for x in tree.leaves(example))
    arrangement = _Arguments(tree.structure(example), captured, example)
    return Signature(tuple(fields), arrangement), given


def _float_type(signature: Signature) -> str:
    dtypes = {field.type.dtype for field in signature.fields}
    return "float32" if "float32" in dtypes and "float64" not in dtypes else "float64"


def _lists_as_sequences(arguments: Any) -> Any:
    def convert(value: Any) -> Any:
        with contextlib.suppress(ShapeError):
            return Ragged(value) if isinstance(value, list) else value
        return value

    return tree.map(convert, arguments, is_leaf=lambda value: isinstance(value, list))


def jit(
    function: Callable[..., Any], *, backend: str = "native", seed: int | None = None
) -> Callable[..., Any]:
    """Compile a function of tensors, to be called with arrays.

    Arguments and results may be nested in tuples, lists and dicts. It is traced again for each new
    set of shapes and types, though not for new lengths of a `Ragged`, and whenever an argument that
    isn't data has changed. Each call makes new random draws, from `seed`. Inside other traced
    code it is the function itself.
    """
    draws = Draws.from_seed(seed, backend_named(backend).allocate)

    def body(arrangement: _Arguments, *tensors: Tensor) -> Traced:
        remaining = iter(tensors)
        positional, keywords = tree.map(
            lambda x: next(remaining) if x is _DATA else x, arrangement.example
        )
        results = tree.map(leaves.as_tensor, function(*positional, **keywords))
        return draws.traced(results)

    compiled = Function(_describe, body, _float_type, backend)

    @functools.wraps(function)
    def call(*positional: Any, **keywords: Any) -> Any:
        if scope.is_tracing():
            return function(*positional, **keywords)
        # A list of arrays is several arguments, unless the function can only take it as sequences.
        try:
            return compiled.call(positional, keywords)
        except ShapeError as error:
            try:
                return compiled.call(*_lists_as_sequences((positional, keywords)))
            except ShapeError:
                raise error from None

    return call
