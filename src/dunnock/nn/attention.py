"""Attention, and the block that transformers are made of."""

from __future__ import annotations

from dunnock.graph.types import Steps, positive, require
from dunnock.nn.basic import Dense, Dropout
from dunnock.nn.layer import Layer
from dunnock.nn.normalization import LayerNorm
from dunnock.ops import attention, random
from dunnock.ops.activations import gelu
from dunnock.ops.tensor import Tensor


class _AsWideAsGiven(Dense):
    """A `Dense` whose number of units is known only when it is called."""

    def __init__(self) -> None:
        super().__init__(1)

    def forward(self, x: Tensor, units: int = 0) -> Tensor:
        weight = self.weight("weight", (x.shape[-1], units), self.init)
        return x @ weight + self.weight("bias", units, self.bias_init)


class Attention(Layer):
    """Multi-head attention of `x` to itself, or to a `memory`. The output is as wide as `x`.

    Each is sequences of vectors, or `(samples, time, features)`. `causal`, `window`, `mask`,
    `bias`, `dropout` and the call's `key_mask` are as in `dn.attention`. With `rotary`, queries and
    keys are turned by their positions.
    """

    mask: attention.OfPositions | None = None
    bias: attention.OfPositions | None = None

    def __init__(
        self,
        heads: int,
        *,
        causal: bool = False,
        window: int | None = None,
        mask: attention.OfPositions | None = None,
        bias: attention.OfPositions | None = None,
        rotary: bool = False,
        dropout: float = 0,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        random.require_dropout(dropout)
        self.heads = positive(heads, "The number of heads")
        self.window = None if window is None else positive(window, "A window")
        self.causal, self.rotary, self.dropout = causal, rotary, dropout
        self.mask, self.bias = mask, bias
        self.query, self.key, self.value, self.output = (_AsWideAsGiven() for _ in range(4))

    def forward(
        self, x: Tensor, memory: Tensor | None = None, key_mask: Tensor | None = None
    ) -> Tensor:
        memory = x if memory is None else memory
        for each in (x, memory):
            require(
                isinstance(each, Tensor) and each.ndim == 3 - isinstance(each.rows, Steps),
                f"Attention takes sequences of vectors, or (samples, time, features), not {each}.",
            )
        width = x.shape[-1]
        require(width % self.heads == 0, f"{width} features don't divide into {self.heads} heads.")
        q, k, v = (
            layer(source, width).reshape(*source.shape[:-1], self.heads, width // self.heads)
            for layer, source in ((self.query, x), (self.key, memory), (self.value, memory))
        )
        if self.rotary:
            q, k = attention.rotary(q), attention.rotary(k)
        y = attention.attention(
            q,
            k,
            v,
            causal=self.causal,
            window=self.window,
            mask=self.mask,
            bias=self.bias,
            key_mask=key_mask,
            dropout=self.dropout,
        )
        mixed: Tensor = self.output(y.reshape(*y.shape[:-2], width), width)
        return mixed


class TransformerBlock(Layer):
    """`x + attention(norm(x))`, and then `x + down(gelu(up(norm(x))))` with `hidden` units.

    The options are those of `Attention`. `dropout` also applies to each of the two branches.
    """

    def __init__(
        self,
        heads: int,
        hidden: int,
        *,
        causal: bool = False,
        window: int | None = None,
        mask: attention.OfPositions | None = None,
        bias: attention.OfPositions | None = None,
        rotary: bool = False,
        dropout: float = 0,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.attention_norm, self.feed_forward_norm = LayerNorm(), LayerNorm()
        self.attention = Attention(
            heads,
            causal=causal,
            window=window,
            mask=mask,
            bias=bias,
            rotary=rotary,
            dropout=dropout,
        )
        self.up, self.down = Dense(hidden), _AsWideAsGiven()
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, key_mask: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), key_mask=key_mask))
        hidden = gelu(self.up(self.feed_forward_norm(x)))
        y: Tensor = x + self.dropout(self.down(hidden, x.shape[-1]))
        return y
