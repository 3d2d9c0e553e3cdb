"""Gradients that aren't derivatives: `autograd.Function`, hooks, and writes autograd can't see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dunnock.autodiff.custom import with_custom_gradient
from dunnock.formats.importing import folding
from dunnock.formats.importing.values import Value, expanded
from dunnock.formats.pytorch.aten import AtenOp, Converter
from dunnock.formats.rows import broadcast_rows
from dunnock.graph.rewrite import substitute
from dunnock.graph.types import require
from dunnock.ops import leaves
from dunnock.ops.arithmetic import stop_gradient
from dunnock.ops.tensor import Tensor


def _cotangent(t: AtenOp, y: Value) -> Value:
    return y.with_tensor(leaves.placeholder(y.tensor.type))


def _like(t: AtenOp, share: Value, x: Value) -> Tensor:
    """A gradient, summed over the axes along which `x` was broadcast, and laid out as `x` is."""
    x_shape, extra = x.with_rank(share.ndim).shape, share.ndim - x.ndim
    axes = [axis for axis, n in enumerate(share.shape) if x_shape[axis] == 1 != n]
    share = t("ReduceSum", share, axes, noop_with_empty_axes=1).squeezed(*range(extra))
    tensor = expanded(share, x.shape).reordered(*x.fixed).tensor.astype(x.dtype)
    tensor = broadcast_rows(tensor, x.tensor.rows) if x.tensor.rows else tensor
    require(tensor.shape == x.tensor.shape, "Its backward pass depends on each sequence's length.")
    return tensor


def _with_gradient(
    t: AtenOp,
    ys: Sequence[Value],
    cotangents: Sequence[Value],
    xs: Sequence[Value],
    shares: Sequence[Value],
) -> list[Value]:
    """`ys`, where `shares` are the gradients of `xs` that follow from the `cotangents`."""
    pulled = [_like(t, share, x).node for share, x in zip(shares, xs, strict=True)]

    def backward(_: Any, given: Sequence[Tensor]) -> list[Tensor]:
        known = {old.tensor.node: new.node for old, new in zip(cotangents, given, strict=True)}
        return [*map(Tensor, substitute(pulled, known))]

    results = [stop_gradient(y.tensor) for y in ys]
    if xs:
        results = with_custom_gradient(
            lambda *_: (results, None), backward, *(x.tensor for x in xs)
        )
    return [y.with_tensor(result) for y, result in zip(ys, results, strict=True)]


def has_gradient(x: Value) -> bool:
    return x.tensor.is_float and folding.depends_on_floats(x.tensor)


def straight_through(t: AtenOp, old: Value, new: Value) -> Value:
    """`new`, with its gradient passed to `old` unchanged."""
    if not has_gradient(old):
        return new.with_tensor(stop_gradient(new.tensor)) if new.tensor.is_float else new
    cotangent = _cotangent(t, new)
    return _with_gradient(t, [new], [cotangent], [old], [cotangent])[0]


CONVERTERS: dict[str, Converter] = {
    "cotangent": _cotangent,
    "hooked": lambda t, x, cotangent, share: _with_gradient(t, [x], [cotangent], [x], [share])[0],
    "with_gradient": _with_gradient,
}
