"""Attention, as arithmetic on the pairs of a query and a key that it sees.

A tensor of pairs is `(pairs, heads)`. One product makes it, a second one consumes it, and each is
the other's transpose, so derivatives of any order follow. Compiled code never stores one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Node, between
from dunnock.graph.pairs import LONGEST_WINDOW, Pairs
from dunnock.graph.types import FLOATS, INTEGERS, Array, Shape, Steps, Type, positive, require
from dunnock.ops import arithmetic, control, elementwise, leaves, random, sequences, shapes
from dunnock.ops.primitive import Linear, Primitive
from dunnock.ops.tensor import Operand, Tensor

LARGEST_HEAD = 4096  # The kernel keeps a few keys on the stack.
_ELEMENTS_AT_ONCE = 2**22  # In the evaluator, which gathers a vector for each pair.
_ROTARY_BASE, _ROTARY_BLOCK = 10_000, 4096
_EXACT = 2**24  # float32 holds every integer up to this.

OfPositions = Callable[[Tensor, Tensor], Operand]


@dataclass(frozen=True)
class PairOp(Primitive):
    """An op that makes or consumes a tensor of pairs."""

    mixes_rows, sums_rows = True, False
    pairs: Pairs

    @property
    def key_operand(self) -> int | None:
        """The position of the operand that has a row for each key, if one does."""
        return None

    def __call__(self, *operands: Tensor) -> Tensor:
        # A scan hands its step all the keys, but one row of anything else. So a tensor that is
        # used in both ways must be two nodes.
        own = [
            elementwise.mark(x) if position == self.key_operand else x
            for position, x in enumerate(operands)
        ]
        return super().__call__(*own)

    def items(self, x: Type, side: Steps | int, rank: int) -> Shape:
        """The shape that `x` has for each query, or each key."""
        leading = self.pairs.leading(side)
        require(
            x.shape[: len(leading)] == leading and len(x.shape) == len(leading) + rank,
            f"{self.name} over {self.pairs} can't take a {x}.",
        )
        return x.shape[len(leading) :]

    def heads(self, x: Type) -> int:
        require(
            x.rows == self.pairs and len(x.shape) == 2 and x.dtype in FLOATS,
            f"{self.name} needs a float for each head of {self.pairs}, not a {x}.",
        )
        return int(x.shape[1])

    def filled(self, batch: Batch, side: Steps | int, items: Shape, value: float) -> Array:
        return np.full(batch.shape(self.pairs.leading(side)) + items, value)


def _as_rows(x: Array, rank: int) -> Array:
    """A view with one leading axis, and the last `rank`."""
    return x.reshape(math.prod(x.shape[:-rank]), *x.shape[-rank:])


def _pieces(pairs: int, x: Array) -> list[slice]:
    size = max(_ELEMENTS_AT_ONCE // math.prod(x.shape[-2:]), 1)
    return [slice(start, start + size) for start in range(0, pairs, size)]


def _require_head(items: Shape) -> None:
    require(
        items[0] > 0 and 0 < items[1] <= LARGEST_HEAD,
        f"Attention needs heads of 1 to {LARGEST_HEAD:,} values, not (heads, size) = {items}.",
    )


@dataclass(frozen=True)
class PairDots(PairOp, Linear):
    """(queries, heads, size), (keys, heads, size) -> (pairs, heads): each pair's dot product."""

    name = "pair_dots"
    key_operand: ClassVar[int] = 1

    def infer(self, q: Type, k: Type) -> Type:
        items = self.items(q, self.pairs.queries, 2)
        require(
            items == self.items(k, self.pairs.keys, 2) and q.dtype == k.dtype in FLOATS,
            f"Queries and keys must have the same (heads, size), unlike {q} and {k}.",
        )
        _require_head(items)
        return q.with_shape((self.pairs, items[0]))

    def evaluate(self, batch: Batch, q: Array, k: Array) -> Array:
        (queries, keys, _), q, k = batch.pairs(self.pairs), _as_rows(q, 2), _as_rows(k, 2)
        dots = np.empty((len(queries), q.shape[1]), q.dtype)
        for piece in _pieces(len(dots), q):
            dots[piece] = np.einsum("phs,phs->ph", q[queries[piece]], k[keys[piece]])
        return dots

    def transpose(self, cotangent: Tensor, position: int, q: Tensor, k: Tensor) -> Tensor:
        return WeightedSums(self.pairs, bool(position))(cotangent, q if position else k)


@dataclass(frozen=True)
class WeightedSums(PairOp, Linear):
    """(pairs, heads), (keys, heads, size) -> (queries, heads, size): weights times vectors, summed
    over each query's pairs. With `for_keys`, queries and keys change places."""

    name = "weighted_sums"
    for_keys: bool

    @property
    def key_operand(self) -> int | None:
        return None if self.for_keys else 1

    @property
    def sides(self) -> tuple[Steps | int, Steps | int]:
        """The side (queries or keys) whose rows the vectors have, and that of the result."""
        queries, keys = self.pairs.queries, self.pairs.keys
        return (queries, keys) if self.for_keys else (keys, queries)

    def infer(self, weights: Type, x: Type) -> Type:
        items = self.items(x, self.sides[0], 2)
        require(
            (self.heads(weights), weights.dtype) == (items[0], x.dtype),
            f"A {weights} can't weigh the heads of a {x}.",
        )
        _require_head(items)
        return x.with_shape(self.pairs.leading(self.sides[1]) + items)

    def evaluate(self, batch: Batch, weights: Array, x: Array) -> Array:
        queries, keys, _ = batch.pairs(self.pairs)
        sources, targets = (queries, keys) if self.for_keys else (keys, queries)
        sums, x = self.filled(batch, self.sides[1], x.shape[-2:], 0.0), _as_rows(x, 2)
        for piece in _pieces(len(weights), x):
            terms = weights[piece, :, None] * x[sources[piece]]
            np.add.at(_as_rows(sums, 2), targets[piece], terms)
        return sums

    def transpose(self, cotangent: Tensor, position: int, weights: Tensor, x: Tensor) -> Tensor:
        if position:
            return WeightedSums(self.pairs, not self.for_keys)(weights, cotangent)
        return PairDots(self.pairs)(*((x, cotangent) if self.for_keys else (cotangent, x)))


@dataclass(frozen=True)
class SpreadPairs(PairOp, Linear):
    """(queries, heads) -> (pairs, heads): each query's values, repeated for all its pairs."""

    name = "spread_pairs"

    def infer(self, x: Type) -> Type:
        return x.with_shape((self.pairs, *self.items(x, self.pairs.queries, 1)))

    def evaluate(self, batch: Batch, x: Array) -> Array:
        return _as_rows(x, 1)[batch.pairs(self.pairs)[0]]

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return SumPairs(self.pairs)(cotangent)


@dataclass(frozen=True)
class ReducePairs(PairOp):
    """(pairs, heads) -> (queries, heads)."""

    combine: ClassVar[str]
    start: ClassVar[float]

    def infer(self, x: Type) -> Type:
        return x.with_shape((*self.pairs.leading(self.pairs.queries), self.heads(x)))

    def evaluate(self, batch: Batch, x: Array) -> Array:
        result = self.filled(batch, self.pairs.queries, x.shape[1:], self.start)
        getattr(np, self.combine).at(_as_rows(result, 1), batch.pairs(self.pairs)[0], x)
        return result


@dataclass(frozen=True)
class SumPairs(ReducePairs, Linear):
    name = "sum_pairs"
    combine, start = "add", 0.0

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return SpreadPairs(self.pairs)(cotangent)


@dataclass(frozen=True)
class PeakScores(ReducePairs):
    """Each query's largest score. It has no derivative, as a softmax is the same for any shift."""

    name = "peak_scores"
    combine, start = "maximum", -np.inf


@dataclass(frozen=True)
class KeyTimes(PairOp):
    """(pairs, heads): the position of each pair's key in its sequence."""

    name = "key_times"
    count: int  # Of the heads.

    def infer(self) -> Type:
        return Type("int32", (self.pairs, self.count))

    def evaluate(self, batch: Batch) -> Array:
        return batch.pairs(self.pairs)[2][:, None].repeat(self.count, axis=1)


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    causal: bool = False,
    window: int | None = None,
    mask: OfPositions | None = None,
    bias: OfPositions | None = None,
    key_mask: Operand | None = None,
    scale: Operand | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`softmax(scale * q . k + bias) @ v` for each head, over the keys of each query's own sample.

    Operands are sequences with steps `(heads, size)`, or `(samples, time, heads, size)`. If
    `causal`, the query at step t sees the keys up to step t; with a `window`, the last `window` of
    those. `mask(i, j)` says whether the query at step i sees the key at step j, and `bias(i, j)` is
    added to their score: each is elementwise code that gives one value, or one for each head.
    `key_mask` has a boolean for each key, which is false for padding. A query with no keys gives
    zeros. `scale` is `size ** -0.5` by default. In training, `dropout` is the share of the
    softmax's weights that are zeroed.
    """
    random.require_dropout(dropout)
    q, k, v = arithmetic.promote(q, k, v, accepts=FLOATS)
    window = None if window is None else min(positive(window, "A window"), LONGEST_WINDOW)
    keys = k.shape[:-2]
    pairs, (q, k, v) = paired(q, k, v, bool(causal) or window is not None, window)
    factor = leaves.as_tensor(max(q.shape[-1], 1) ** -0.5 if scale is None else scale, q.dtype)
    require(not factor.ndim, f"The scale of attention is one number, not {factor.shape}.")
    if isinstance(scale, Tensor):  # Fold it into q: the kernel can't sum its gradient.
        q, factor = q * factor.astype(q.dtype), leaves.as_tensor(1, q.dtype)
    if mask is None and bias is None and key_mask is None:
        return softmax_sums(pairs, q, k, v, factor, dropout)

    grid, (k, v) = PairGrid(pairs, q.shape[-2], q.dtype), without_future_nans(pairs, k, v)
    scores = PairDots(pairs)(q, k) * factor
    if bias is not None:
        scores = scores + grid.of_positions(bias, "bias").astype(q.dtype)
    if mask is not None:
        allowed = grid.of_positions(mask, "mask")
        require(allowed.dtype == "bool", "Attention's mask gives booleans. For numbers, use bias.")
        scores = arithmetic.where(allowed, scores, -math.inf)
    if key_mask is not None:
        real = leaves.as_tensor(key_mask)
        require(
            not real.is_float and real.ndim == len(keys),
            f"key_mask needs a boolean for each key, in shape {keys}, and not a {real.type}.",
        )
        real = shapes.broadcast_to(real.astype("bool"), keys)
        real = sequences.as_sequences(real) if real.ndim > k.ndim - 2 else real
        scores = arithmetic.where(grid.of_keys(real[..., None]), scores, -math.inf)
    return masked_sums(pairs, scores, v, dropout)


def softmax_sums(
    pairs: Pairs, q: Tensor, k: Tensor, v: Tensor, scale: Tensor, dropout: float = 0.0
) -> Tensor:
    k, v = without_future_nans(pairs, k, v)
    scores = PairDots(pairs)(q, k) * scale
    return _weighted_means(pairs, _below_peak(pairs, scores), v, dropout)


def masked_sums(pairs: Pairs, scores: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
    """`softmax(scores) @ v`, where all of a query's scores may be -inf."""
    shifted = arithmetic.where(scores == -math.inf, -math.inf, _below_peak(pairs, scores))
    return _weighted_means(pairs, shifted, v, dropout)


def without_future_nans(pairs: Pairs, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """A future value has weight 0, but 0 * NaN is NaN. So move its NaN into its key, whose score is
    masked by a select. In training, such a value fails the step either way."""
    if pairs.causal:
        spoiled = k + (v - v).sum(-1, keepdims=True)
        k, v = control.by_mode((k, v), (spoiled, arithmetic.where(arithmetic.isfinite(v), v, 0)))
    return k, v


def _below_peak(pairs: Pairs, scores: Tensor) -> Tensor:
    return scores - SpreadPairs(pairs)(PeakScores(pairs)(scores))


def _weighted_means(pairs: Pairs, logits: Tensor, v: Tensor, dropout: float) -> Tensor:
    weights = arithmetic.exp(logits)
    total = SumPairs(pairs)(weights)
    # Normalise the output, as flash attention does, so the gradient needs one pass over the pairs.
    factor = 1 / arithmetic.where(total == 0, 1, total)
    if dropout:
        own = SpreadPairs(pairs)(random.bits(total.shape))
        bits = random.mix(own, KeyTimes(pairs, total.shape[-1])())
        dropped = bits.astype(v.dtype) < (dropout - 0.5) * 2**32
        weights = control.by_mode(arithmetic.where(dropped, 0, weights), weights)
        factor = control.by_mode(factor * (1 / (1 - dropout)), factor)
    return WeightedSums(pairs, False)(weights, v) * factor[..., None]


@dataclass(frozen=True)
class PairGrid:
    """Makes masks and biases, as tensors of pairs, so that they are computed inside the kernel."""

    pairs: Pairs
    heads: int
    dtype: str  # Of the scores.

    def of_queries(self, x: Tensor) -> Tensor:
        """`x`, which broadcasts to (queries, heads), for each pair."""
        shape = (*self.pairs.leading(self.pairs.queries), self.heads)
        return SpreadPairs(self.pairs)(shapes.broadcast_to(x, shape))

    def of_keys(self, x: Tensor) -> Tensor:
        """`x`, which broadcasts to (keys, heads), for each pair. As a dot product with 1, it needs
        no op of its own, and a stream caches it with the keys."""

        def dots(part: Tensor) -> Tensor:
            ones = leaves.ones((*self.pairs.leading(self.pairs.queries), self.heads, 1), self.dtype)
            shape = (*self.pairs.leading(self.pairs.keys), self.heads, 1)
            keys = shapes.broadcast_to(part.astype(self.dtype)[..., None], shape)
            return PairDots(self.pairs)(ones, keys).astype(x.dtype)

        if x.dtype not in INTEGERS:
            return dots(x)
        return dots(x // _EXACT) * _EXACT + dots(x % _EXACT)

    def replay(self, formula: Tensor, given: Mapping[Node, Tensor]) -> Tensor:
        """Elementwise code, on tensors of pairs in place of the `given` nodes."""
        known = dict(given)

        def operand(node: Node) -> Tensor:
            if node not in known:
                plain = shapes.unbroadcast(node)
                is_number = isinstance(plain.op, leaves.Constant) and not plain.shape
                spread = shapes.Broadcast((self.pairs, self.heads))
                known[node] = spread(Tensor(plain)) if is_number else self.of_queries(Tensor(node))
            return known[node]

        for node in between(given, [formula.node]):
            if isinstance(node.op, shapes.Broadcast):
                known[node] = known[node.inputs[0]]
                continue
            require(
                isinstance(node.op, elementwise.Pointwise),
                f"A mask or bias of attention must be elementwise, but it uses {node.op.name!r}.",
            )
            known[node] = Tensor(Node(node.op, *(operand(x).node for x in node.inputs)))
        return operand(formula.node)

    def of_positions(self, function: OfPositions, name: str) -> Tensor:
        require(callable(function), f"Attention's {name} is a function of two positions.")
        i, j = (leaves.placeholder(Type("int32", ())) for _ in range(2))
        formula = leaves.as_tensor(function(i, j))
        require(
            formula.shape in ((), (1,), (self.heads,)),
            f"Attention's {name} gives one value, or one for each head, not {formula.shape}.",
        )
        queries, keys = (
            (leaves.Times(side)() if isinstance(side, Steps) else leaves.iota(side))[:, None]
            for side in (self.pairs.queries, self.pairs.keys)
        )
        return self.replay(formula, {i.node: self.of_queries(queries), j.node: self.of_keys(keys)})


def paired(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None
) -> tuple[Pairs, list[Tensor]]:
    """The operands' pairs, and the operands with the rows that those expect."""
    shown = f"{q.shape}, {k.shape} and {v.shape}"
    ragged = [x.ndim == 3 and isinstance(x.rows, Steps) for x in (q, k, v)]
    require(
        all(is_ragged or x.ndim == 4 for is_ragged, x in zip(ragged, (q, k, v), strict=True)),
        "Attention takes sequences with steps (heads, size), or (samples, time, heads, size), "
        f"not {shown}.",
    )
    queries, keys, values = (x.shape[0] if x.ndim == 3 else x.shape[1] for x in (q, k, v))
    samples = shapes.common_extent(
        x.shape[0].samples if x.ndim == 3 else x.shape[0] for x in (q, k, v)
    )
    require(samples is not None, f"Attention's operands must have the same samples: {shown}.")
    require(
        shapes.common_extent([keys, values]) is not None and k.shape[-2] == v.shape[-2],
        f"Each key needs a value, with as many heads, but they are {k.shape} and {v.shape}.",
    )
    q, k, v = (shapes.with_leading(x, samples) for x in (q, k, v))
    if isinstance(queries, Steps) and not isinstance(keys, Steps):  # A scan finds keys by row.
        k, v = sequences.as_sequences(k), sequences.as_sequences(v)
        keys = k.shape[0]
    return Pairs(samples, queries, keys, causal, window), [q, k, v]


def rotary(x: Tensor) -> Tensor:
    """Rotary positions: at step t, features i and i + size / 2 of each head turn by the angle
    `t * 10000 ** (-2 i / size)`. `x` is as an operand of `attention`."""
    size = x.shape[-1]
    require(size % 2 == 0, f"Rotary positions need heads of an even size, not {size}.")
    rates = _ROTARY_BASE ** (-np.arange(0, size, 2) / size)
    times = (sequences.times(x) if x.ndim == 3 else leaves.iota(x.shape[1]))[:, None, None]
    # Reduce each block's angle modulo 2 pi in float64, so a long stream stays accurate.
    blocks, within = (t.astype(x.dtype) for t in (times // _ROTARY_BLOCK, times % _ROTARY_BLOCK))
    angles = blocks * (rates * _ROTARY_BLOCK % (2 * np.pi)) + within * rates
    cos, sin = arithmetic.cos(angles), arithmetic.sin(angles)
    first, second = x[..., : size // 2], x[..., size // 2 :]
    return shapes.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
