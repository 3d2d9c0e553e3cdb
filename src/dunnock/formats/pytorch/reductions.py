"""PyTorch's reductions, softmax, sorting and matrix products."""

from __future__ import annotations

import functools
import math
from typing import Any

from dunnock.formats.importing.calls import Pairwise
from dunnock.formats.importing.extents import product, varies
from dunnock.formats.importing.values import Value, as_number, elementwise, reshaped
from dunnock.formats.pytorch.aten import AtenOp, Converter, each_axis
from dunnock.graph.types import NUMBERS
from dunnock.ops import arithmetic, elementary, reductions


def _axes(x: Value, dim: Any) -> list[int]:
    return list(range(x.ndim)) if dim is None or dim == [] else each_axis(dim, 1)


def _reduce(op_type: str, t: AtenOp, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    x = t.value(x, "int32" if t.dtype == "bool" else t.dtype)
    axes = _axes(x, dim)
    if op_type in ("ReduceMax", "ReduceMin") and _is_reduced_in_stages(x, axes):
        y = _with_even_ties(t, x, t(op_type, x, axes), axes)
        return y if keepdim else y.squeezed(*axes)
    return t(op_type, x, axes, keepdims=int(keepdim))


def _is_reduced_in_stages(x: Any, axes: list[int]) -> bool:
    """Whether floats are reduced over the batch or time, and over another axis too."""
    if not isinstance(x, Value) or not x.tensor.is_float:
        return False
    return (len(axes) > 1 or x.is_merged) and any(varies(x.shape[axis]) for axis in axes)


def _with_even_ties(t: AtenOp, x: Value, peak: Value, axes: list[int]) -> Value:
    """`peak`, with its gradient shared by all ties alike. Each stage would share it separately."""
    held = elementwise(arithmetic.stop_gradient, peak)
    tied = t("Equal", x, held)
    zeros = t("ReduceSum", t("Where", tied, t("Sub", x, held), t.value(0, x.dtype)), axes)
    count = t("Max", t("ReduceSum", t.value(tied, x.dtype), axes), t.value(1, x.dtype))
    even = t("Add", held, t("Div", zeros, count))
    y: Value = t("Where", t("IsInf", peak), peak, even)
    return y


def _truth(op_type: str, t: AtenOp, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _reduce(op_type, t, t.value(x, "bool"), dim, keepdim)


def _arg_extreme(
    op_type: str, t: AtenOp, x: Value, dim: Any = None, keepdim: bool = False
) -> Value:
    x = reshaped(x, (-1,)) if dim is None else x
    return t(op_type, x, axis=dim or 0, keepdims=int(keepdim))


def _extreme(kind: str, t: AtenOp, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    """`max` and `min`: of everything, of two tensors, or along an axis and with positions."""
    if isinstance(dim, Value | Pairwise):
        return t(kind, *t.like_result(x, dim))
    if dim is None:
        return _reduce(f"Reduce{kind}", t, x)
    if x.axis(dim) == x.time:
        return [_reduce(f"Reduce{kind}", t, x, dim, keepdim)]
    ordered = reductions.in_reverse_order if kind == "Min" else elementary.positive
    [numbers] = arithmetic.promote(x.tensor, accepts=NUMBERS)
    peak = x.with_tensor(ordered(reductions.Max((x.position(dim),), first=True)(ordered(numbers))))
    return [peak if keepdim else peak.squeezed(dim), _arg_extreme(f"Arg{kind}", t, x, dim, keepdim)]


def _variance(
    t: AtenOp,
    x: Value,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Value:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    deviations = t("Sub", x, _reduce("ReduceMean", t, x, dim, True))
    squares = _reduce("ReduceSumSquare", t, deviations, dim, keepdim)
    count = as_number(product(tuple(x.shape[axis] for axis in _axes(x, dim))))
    lost = int(unbiased) if correction is None else correction
    return elementwise(lambda s, n: s / (n.astype(s.dtype) - lost), squares, count)


def root(x: Value, exponent: float = 0.5) -> Value:
    """`x ** exponent`. As in PyTorch's norms, its gradient at zero is zero, and not infinite."""
    is_zero = x.tensor == 0
    nonzero = arithmetic.where(is_zero, 1, x.tensor)
    return x.with_tensor(arithmetic.where(is_zero, 0, nonzero**exponent))


def _norm(t: AtenOp, x: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Value:
    order = 2 if ord is None else ord
    if abs(order) == math.inf:
        return _reduce("ReduceMax" if order > 0 else "ReduceMin", t, t("Abs", x), dim, keepdim)
    if 0 < order < 1:
        powers = root(t("Abs", x), order)
    else:
        powers = x.with_tensor(abs(x.tensor) ** order if order else x.tensor != 0)
    total = _reduce("ReduceSum", t, powers, dim, keepdim)
    return root(total, 1 / order) if order not in (0, 1) else total


def _cosine(t: AtenOp, a: Value, b: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    a, b = t("Expand", a, b.shape), t("Expand", b, a.shape)
    units = (t("Div", x, t("Max", _norm(t, x, 2, dim, True), *t.like_result(eps))) for x in (a, b))
    return _reduce("ReduceSum", t, t("Mul", *units), dim)


def _weight_norm(t: AtenOp, v: Value, g: Value, dim: int = 0) -> Value:
    """A norm for each index along `dim`. PyTorch takes -1 for one norm of the whole."""
    others = [axis for axis in range(v.ndim) if dim == -1 or axis != v.axis(dim)]
    return t("Mul", v, t("Div", g, _norm(t, v, 2, others, True) if others else t("Abs", v)))


def _softmax(op_type: str, t: AtenOp, x: Any, dim: int, *_: Any) -> Value:
    return t(op_type, t.value(x, t.dtype), axis=dim)


def _top_k(
    t: AtenOp, x: Value, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> list[Value]:
    return t("TopK", x, [k], axis=dim, largest=int(largest), outputs=2)


def _sort(t: AtenOp, x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _top_k(t, x, x.extent(dim), dim, descending)


def _addmm(t: AtenOp, x: Any, a: Any, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    y = t("MatMul", a, b)
    y = y if alpha == 1 else t("Mul", y, *t.like_result(alpha))
    if not beta:
        return y
    return t("Add", y, x if beta == 1 else t("Mul", x, *t.like_result(beta)))


def _bilinear(t: AtenOp, a: Value, b: Value, weight: Value, bias: Value | None = None) -> Value:
    y = t("Einsum", a, weight, b, equation="...i,oij,...j->...o")
    return y if bias is None else t("Add", y, bias)


_REDUCTIONS = {
    "amax": "ReduceMax",
    "amin": "ReduceMin",
    "logsumexp": "ReduceLogSumExp",
    "mean": "ReduceMean",
    "prod": "ReduceProd",
    "sum": "ReduceSum",
}
CONVERTERS: dict[str, Converter] = {
    **{name: functools.partial(_reduce, op_type) for name, op_type in _REDUCTIONS.items()},
    **dict.fromkeys(("_softmax", "softmax"), functools.partial(_softmax, "Softmax")),
    **dict.fromkeys(("_log_softmax", "log_softmax"), functools.partial(_softmax, "LogSoftmax")),
    **dict.fromkeys(
        ("bmm", "dot", "matmul", "mm", "mv", "vdot"), lambda t, a, b: t("MatMul", a, b)
    ),
    **dict.fromkeys(("addmm", "baddbmm"), _addmm),
    **dict.fromkeys(("linalg_vector_norm", "norm"), _norm),
    "_weight_norm": _weight_norm,
    "all": functools.partial(_truth, "ReduceMin"),
    "any": functools.partial(_truth, "ReduceMax"),
    "argmax": functools.partial(_arg_extreme, "ArgMax"),
    "argmin": functools.partial(_arg_extreme, "ArgMin"),
    "argsort": lambda *given, **named: _sort(*given, **named)[1],
    "bilinear": _bilinear,
    "cosine_similarity": _cosine,
    "cumprod": lambda t, x, dim: t("CumProd", t.value(x, t.dtype), dim),
    "cumsum": lambda t, x, dim: t("CumSum", t.value(x, t.dtype), dim),
    "einsum": lambda t, equation, xs, path=None: t("Einsum", *xs, equation=equation),
    "max": functools.partial(_extreme, "Max"),
    "min": functools.partial(_extreme, "Min"),
    "outer": lambda t, a, b: t("Mul", a.unsqueezed(1), b),
    "sort": _sort,
    "std": lambda *given, **named: root(_variance(*given, **named)),
    "topk": _top_k,
    "var": _variance,
}
