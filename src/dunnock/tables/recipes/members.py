"""The layers of one member of a table's ensemble."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dunnock import nn
from dunnock.graph.types import Array
from dunnock.model.model import Model
from dunnock.model.pretrained import Pretrained
from dunnock.nn.ensemble import outside_ensemble
from dunnock.ops.arithmetic import clip, cos, exp, sqrt, where
from dunnock.ops.control import by_mode
from dunnock.ops.indexing import take
from dunnock.ops.shapes import concatenate, repeat
from dunnock.ops.tensor import Tensor

_RAMPS = 16
_SOFT_LIMIT = 3.0
_EMBEDDING_SIZE = 8
_FEWEST_VALUES, _MOST_VALUES, _ROWS_FOR_A_VALUE = 32, 128, 3
_STEEPEST = 1e30  # Of a ramp or a scale, which float32 must hold.


class Features(nn.Layer):
    """What each of the `parts` makes of the table's features, joined."""

    def __init__(self, parts: Sequence[nn.Layer], *, name: str) -> None:
        super().__init__(name=name)
        self.parts = parts

    def forward(self, x: Tensor) -> Tensor:
        return concatenate([part(x) for part in self.parts], axis=1)


class Scaled(nn.Layer):
    """Each feature, robustly scaled and softly clipped, times a learned gain.

    `measured` features go by their median and quartiles. Indicators stay 0 or 1, and ids become 0.
    """

    def __init__(self, x: Array, measured: Sequence[int], ids: Sequence[int], *, name: str) -> None:
        super().__init__(name=name)
        self.centre, self.scale = np.zeros(x.shape[1]), np.ones(x.shape[1])
        self.scale[list(ids)] = 0
        for place in measured:
            least, low, median, high, most = np.quantile(x[:, place], np.linspace(0, 1, 5))
            spread = high - low or most - least or 1
            self.centre[place], self.scale[place] = median, min(1 / spread, _STEEPEST)

    def forward(self, x: Tensor) -> Tensor:
        centre, scale = _fixed(self, centre=self.centre, scale=self.scale)
        z = clip((x - centre) * scale, -1e4, 1e4)  # Its square must not overflow.
        z = z / sqrt(1 + (z / _SOFT_LIMIT) ** 2)
        return z * self.weight("gain", x.shape[1], 1.0)


class Periodic(nn.Layer):
    """A periodic embedding: `count` cosines of each number's quantile, with learned parameters.

    The frequencies run from 1 to `highest` on a log scale. A cosine's amplitude is the inverse of
    its band's frequency, so fine detail is learned only where the rows give steady evidence of it.
    """

    def __init__(
        self, x: Array, places: list[int], count: int, highest: float, *, name: str
    ) -> None:
        super().__init__(name=name)
        self.places, self.count, self.highest = places, count, highest
        knots = np.array([_knots(x[:, place]) for place in places])
        self.starts, self.slopes = knots[:, :-1], 1 / np.maximum(np.diff(knots), 1 / _STEEPEST)

    def forward(self, x: Tensor) -> Tensor:
        bands = np.tile(np.arange(self.count), len(self.places))
        starts, slopes, heights = _fixed(
            self, starts=self.starts, slopes=self.slopes, heights=self._frequency(-bands)
        )
        # The empirical CDF, as a sum of ramps, which needs no search.
        ramps = clip((take(x, np.array(self.places), axis=1)[:, :, None] - starts) * slopes, 0, 1)
        quantiles = repeat(2 * ramps.mean(2) - 1, self.count, axis=1)

        def within_bands(rng: np.random.Generator, shape: Any) -> Array:
            return self._frequency(bands + rng.random(shape))

        shape = len(bands)
        frequency = self.weight("frequency", shape, within_bands)
        phase = self.weight("phase", shape, nn.init.uniform(math.pi))
        gain = self.weight("gain", shape, 0.1) * heights
        return gain * cos(quantiles * frequency + phase)

    def _frequency(self, band: Array) -> Array:
        return self.highest ** (band / self.count)


class Embedded(nn.Layer):
    """A learned vector for the id at `place`. One lookup in one table gives all the members'."""

    def __init__(self, place: int, count: int, members: int, *, name: str) -> None:
        super().__init__(name=name)
        self.place, self.members = place, members
        self.table = nn.Embedding(count, members * _EMBEDDING_SIZE, init=nn.init.normal(0.02))

    def forward(self, x: Tensor) -> Tensor:
        with outside_ensemble(self) as own_part:
            vectors = self.table(self._ids(x[:, self.place]).astype("int32"))
        return own_part(vectors.reshape(x.shape[0], self.members, -1)) * self.weight("gain", 1, 1.0)

    def _ids(self, feature: Tensor) -> Tensor:
        return feature


class Recurring(Embedded):
    """A learned vector for each of a number's common `values`, and one for all the others.

    Such a value often has a meaning of its own, as a tax code's amounts do, which a smooth function
    of the number can't give it. Trees can, by splitting on both sides of it.
    """

    def __init__(self, place: int, values: Array, members: int, *, name: str) -> None:
        super().__init__(place, len(values) + 1, members, name=name)
        self.values = values

    def _ids(self, feature: Tensor) -> Tensor:
        values = self.weight("values", self.values.shape, self.values, trainable=False)
        return where(feature[:, None] == values, np.arange(len(self.values)) + 1.0, 0).sum(1)


def recurring_values(feature: Array, outcomes: Sequence[Array]) -> Array:
    """The commonest values, if an outcome jumps from each to the next. Otherwise none.

    Where it follows the number smoothly, a vector for each value would only learn noise.
    """
    values, places, counts = np.unique(feature, return_inverse=True, return_counts=True)
    common = np.argsort(-counts, kind="stable")[:_MOST_VALUES]
    common = np.sort(common[counts[common] >= _ROWS_FOR_A_VALUE])
    for y in outcomes if len(common) >= _FEWEST_VALUES else ():
        means, noise = (np.bincount(places, y) / counts)[common], y.var() / counts[common]
        # If it is smooth, hardly any second difference is over three standard errors.
        jumps, by_chance = np.diff(means, 2) ** 2, np.convolve(noise, [1, 4, 1], "valid")
        if np.mean(jumps > 3**2 * by_chance) > 1 / 6:
            return values[common]
    return values[:0]


class Calibration(nn.Layer):
    """Temperature scaling: one learned factor for the outputs that are `logits`."""

    def __init__(self, logits: Sequence[bool], *, name: str) -> None:
        super().__init__(name=name)
        self.logits = np.array(logits, np.float32)

    def forward(self, x: Tensor) -> Tensor:
        return x * exp(self.weight("log_factor", 1) * self.logits)


class Averaged(Pretrained):
    """Polyak averaging: a running mean of each weight, which evaluation mode uses.

    The mean is over about the last tenth of the updates. It has little of their noise, so a run
    that stops early does as well as if its rate had been lowered in time.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model.internals.record({}), None, None)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        updates = super().weight("updates", (), trainable=False)
        self.update("updates", updates + 1)
        self.share = 9 / (updates + 9)
        return super().forward(*inputs, **named)

    def weight(self, name: str, shape: Any, init: Any = 0.0, trainable: bool = True) -> Tensor:
        latest = super().weight(name, shape, init, trainable)
        if not trainable:
            return latest
        mean = super().weight(f"{name}.mean", shape, init, trainable=False)
        self.update(f"{name}.mean", mean + self.share * (latest - mean))
        return by_mode(latest, mean)

    @staticmethod
    def means(model: Model) -> dict[str, Array]:
        """From a model of this layer, the weights for the model that it was made from."""
        weights = model.get_weights().items()
        return {name.removesuffix(".mean"): x for name, x in weights if name.endswith(".mean")}


def _knots(values: Array) -> Array:
    """Evenly spaced quantiles. Tied values share their middle rank, so that no ramp is a step."""
    distinct, counts = np.unique(values, return_counts=True)
    ranks = np.cumsum(counts) - counts / 2
    return np.interp(np.linspace(ranks[0], ranks[-1], _RAMPS + 1), ranks, distinct)


def _fixed(layer: nn.Layer, **arrays: Array) -> list[Tensor]:
    """Statistics of the table, stored once for all members, so work on them is done only once."""
    with outside_ensemble(layer):
        return [layer.weight(name, x.shape, x, trainable=False) for name, x in arrays.items()]
