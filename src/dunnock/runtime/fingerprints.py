"""Detects that an object which a trace captured has since been mutated."""

from __future__ import annotations

import hashlib
import pickle
import types
from typing import Any


def fingerprint(value: Any) -> bytes:
    """A digest of all that can be reached from `value`, but for a function's globals."""
    digest = hashlib.sha256()
    try:
        _Pickler(types.SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"A compiled function can't tell when its argument {value!r} has changed: {error}. "
            "Pass its arrays instead, or fix it with functools.partial."
        ) from None
    return digest.digest()


class _Pickler(pickle.Pickler):
    """Nothing reads this pickle back, so classes, modules and code go by address.

    So does an object whose class sets `_is_read_live`: compiled code reads its current values, so a
    change needs no new trace.
    """

    def persistent_id(self, value: Any) -> int | None:
        fixed = isinstance(value, type | types.ModuleType | types.CodeType)
        return id(value) if fixed or hasattr(type(value), "_is_read_live") else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            # The third item is pickled after the function is memoised, so it may refer back to it.
            held = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
            return tuple, ((value.__code__,),), held
        if isinstance(value, types.CellType):
            return list, (), None if value == types.CellType() else [value.cell_contents]
        return NotImplemented
