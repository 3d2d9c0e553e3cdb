"""A stand-in for CuPy on NumPy, which refuses what CuPy refuses and counts transfers.

It has only the functions listed here, with only the arguments that CuPy's take. An array mixes
with no NumPy array or list, never turns into one unasked, and a reduction gives an array and not a
scalar. Where CuPy would silently wrap an index, or wait on a mask, this raises.
"""

import collections
import importlib.machinery
import math
import operator
import sys
import types

import numpy as np

moved = collections.Counter()  # Bytes "up" to the device and "down" from it.


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, data):
        self._data = np.asarray(data)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_function__(self, *_):
        return NotImplemented

    def __len__(self):
        return len(self._data)

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def __getitem__(self, index):
        if not self.size and any(isinstance(each, ndarray) for each in _as_tuple(index)):
            raise IndexError("cannot do a non-empty take from an empty axes.")
        return ndarray(self._data[_index(index)])

    def __setitem__(self, index, value):
        self._data[_index(index)] = _operand(value)

    def get(self):
        moved["down"] += self._data.nbytes
        return self._data.copy()

    def set(self, array):
        if not isinstance(array, np.ndarray) or array.dtype != self.dtype:
            raise TypeError("Only a NumPy array of the same type can be set.")
        if array.shape != self.shape:
            raise ValueError("Shape mismatch.")
        moved["up"] += array.nbytes
        self._data[...] = array

    def sum(self, axis=None, dtype=None, keepdims=False):
        return ndarray(self._data.sum(axis, dtype, keepdims=keepdims))

    def max(self, axis=None, keepdims=False):
        return ndarray(self._data.max(axis, keepdims=keepdims))


def _operand(value):
    if isinstance(value, ndarray):
        return value._data
    if isinstance(value, int | float | np.generic):
        return value
    raise TypeError(f"Unsupported type {type(value)}")


def _array(value):
    if not isinstance(value, ndarray):
        raise TypeError(f"Expected a CuPy array, got {type(value)}")
    return value._data


def _as_tuple(index):
    return index if isinstance(index, tuple) else (index,)


def _index(index):
    def checked(item):
        if isinstance(item, int | slice | types.EllipsisType | None):
            return item
        if _array(item).dtype.kind not in "iu" or (item._data < 0).any():
            raise IndexError("An index array holds places in range.")
        return item._data

    return tuple(map(checked, _as_tuple(index)))


def _on_operands(function):
    return lambda *operands: ndarray(function(*map(_operand, operands)))


def _on_first(function):
    return lambda array, *options: ndarray(function(_array(array), *options))


def _at(ufunc):
    def at(table, index, values):
        if table.dtype not in (np.int32, np.float32, np.float64):
            raise TypeError(f"cupy.{ufunc.__name__}.at doesn't support {table.dtype}.")
        ufunc.at(_array(table), _index(index), _operand(values))

    return at


def _asarray(value, dtype=None):
    if isinstance(value, ndarray):
        return value if dtype is None or value.dtype == dtype else value.astype(dtype)
    array = np.array(value, dtype)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"Unsupported dtype {array.dtype}")
    moved["up"] += array.nbytes
    return ndarray(array)


def _empty(shape, dtype):
    return ndarray(np.full(shape, 77).astype(dtype))  # So that reading it unwritten shows.


for _name in ("shape", "dtype", "size", "ndim"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_data.{_name}")))
for _name in ("astype", "copy", "reshape", "transpose", "view"):
    setattr(ndarray, _name, _on_first(getattr(np.ndarray, _name)))
for _name in [
    "add",
    "radd",
    "sub",
    "mul",
    "rtruediv",
    "and",
    "xor",
    "rshift",
    "neg",
    "lt",
    "le",
    "gt",
    "ge",
]:
    setattr(ndarray, f"__{_name}__", _on_operands(getattr(np.ndarray, f"__{_name}__")))

_UFUNCS = """abs add cos divide equal exp expm1 floor floor_divide isnan less less_equal log log1p
logaddexp logical_and logical_not logical_or maximum minimum multiply negative rint sin sqrt
subtract tanh where"""


def _module(name, **contents):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(contents, __spec__=importlib.machinery.ModuleSpec(name, None))
    return module


def install():
    """Make `import cupy` give the stand-in."""
    cupy = _module(
        "cupy",
        ndarray=ndarray,
        asarray=_asarray,
        empty=_empty,
        zeros=lambda shape, dtype: ndarray(np.zeros(shape, dtype)),
        full=lambda shape, value, dtype: ndarray(np.full(shape, value, dtype)),
        arange=lambda stop: ndarray(np.arange(stop)),
        concatenate=lambda pieces, axis: ndarray(np.concatenate([*map(_array, pieces)], axis)),
        einsum=lambda how, a, b, optimize: ndarray(
            np.einsum(how, _array(a), _array(b), optimize=optimize)
        ),
        cuda=types.SimpleNamespace(runtime=types.SimpleNamespace(getDeviceCount=lambda: 1)),
        **{name: _on_first(getattr(np, name)) for name in ("atleast_1d", "broadcast_to", "flip")},
        **{name: _on_operands(getattr(np, name)) for name in _UFUNCS.split()},
    )
    cupy.add.at, cupy.maximum.at = _at(np.add), _at(np.fmax)
    _module("cupyx.scipy.special", erf=_on_operands(np.vectorize(math.erf, otypes=[float])))
