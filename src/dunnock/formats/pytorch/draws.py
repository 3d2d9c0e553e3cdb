"""Converters of random draws, and fixed draws under which PyTorch and our graph must agree."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from dunnock.formats.importing.values import Value
from dunnock.formats.pytorch.aten import AtenOp, Converter
from dunnock.formats.pytorch.state import torch
from dunnock.graph.node import Graph, Node
from dunnock.graph.rewrite import rewrite
from dunnock.graph.types import require
from dunnock.ops import arithmetic, leaves, random
from dunnock.ops.elementwise import Elementwise
from dunnock.ops.tensor import Tensor

# Every uniform draw of a comparison. It is high, so that dropout keeps and scales its elements.
_UNIFORM = 15 / 16
_NORMAL = math.sqrt(-2 * math.log(_UNIFORM)) * math.cos(2 * math.pi * _UNIFORM)
_BITS = int((_UNIFORM - 0.5) * 2**32)  # The hash from which `random.uniform` makes that draw.


def _draws(draw: Callable[..., Tensor], t: AtenOp, like: Any, **options: float) -> Value:
    """As in PyTorch, draws with no batch axis are shared by the whole batch."""
    x = t("Expand", t.value(0), like if isinstance(like, list) else like.shape)
    return x.with_tensor(draw(x.tensor.shape, dtype=t.dtype, **options))


def _bernoulli(t: AtenOp, x: Value, p: Any = None) -> Value:
    chance = p if p is not None else 0.5 if t.in_place else x
    misses = t("Sub", *(t.value(each, t.context.dtype) for each in (1, chance)))
    like = t("Expand", t.value(0), x.shape)
    return t("Greater", like.with_tensor(random.uniform(like.tensor.shape)), misses)


def _normal(t: AtenOp, *given: Any) -> Value:
    """`normal(mean, std)`, `normal(mean, std, size)`, or `x.normal_(mean=0, std=1)`."""
    if t.in_place:
        like, mean, std = given + (None, 0.0, 1.0)[len(given) :]
    else:
        mean, std, like = given + (None, 1.0, None)[len(given) :]
    mean, std = t.like_result(mean, std)
    noise = _draws(random.normal, t, t("Add", mean, std) if like is None else like)
    y: Value = t("Add", mean, t("Mul", std, noise))
    return y if t.in_place else y.with_tensor(arithmetic.stop_gradient(y.tensor))


def _multinomial(t: AtenOp, x: Value, num_samples: int, replacement: bool = False) -> Value:
    require(replacement or num_samples == 1, "It can draw only with replacement.")
    logits = t("Expand", t("Log", x).unsqueezed(x.ndim - 1), [num_samples, 1]).axes_last(-1)
    return logits.with_tensor(random.categorical(logits.tensor)).without(x.ndim)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("rand", "rand_like"), functools.partial(_draws, random.uniform)),
    **dict.fromkeys(("randn", "randn_like"), functools.partial(_draws, random.normal)),
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "normal": _normal,
    "uniform": lambda t, x, low=0.0, high=1.0: _draws(random.uniform, t, x, low=low, high=high),
}


def with_fixed_draws(graph: Graph) -> Graph:
    def fixed(node: Node) -> Node | None:
        is_hash = node.op == Elementwise("mix")
        return leaves.full(node.shape, _BITS, "int32").node if is_hash else None

    return rewrite(graph, fixed)


_FIXED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda *_: _UNIFORM),
    **dict.fromkeys(("randn", "randn_like"), lambda *_: _NORMAL),
    "bernoulli": lambda x, p=None: 1 - (x if p is None else p) < _UNIFORM,
    "bernoulli_": lambda x, p=0.5: 1 - p < _UNIFORM,
    "multinomial": lambda x, *_: x.argmax(-1, keepdim=True),
    "normal": lambda mean, std=1.0, *_: mean + std * _NORMAL,
    "normal_": lambda x, mean=0.0, std=1.0: mean + std * _NORMAL,
    "uniform_": lambda x, low=0.0, high=1.0: low + (high - low) * _UNIFORM,
}


class FixedDraws(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
    """Makes PyTorch draw the same constants as a graph from `with_fixed_draws`."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        y, draw = op(*args, **(kwargs or {})), _FIXED.get(op.overloadpacket.__name__)
        return y.copy_(torch.as_tensor(draw(*args), dtype=y.dtype)) if draw else y
