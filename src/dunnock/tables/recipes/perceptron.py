"""One small perceptron on standardised features."""

from __future__ import annotations

from typing import Any

import numpy as np

from dunnock import nn
from dunnock.data.moments import Moments
from dunnock.graph.types import Array
from dunnock.model.inputs import Input
from dunnock.model.model import Model
from dunnock.ops.activations import relu
from dunnock.ops.shapes import concatenate
from dunnock.ops.tensor import Tensor
from dunnock.tables.inputs import Identity
from dunnock.tables.recipes.fitting import XY, RunOptions, Settings, default_settings, in_units
from dunnock.tables.schema import Schema, places
from dunnock.training import optim
from dunnock.training.fit.history import History
from dunnock.training.optim.schedules import Plateau
from dunnock.training.trainer import Trainer

_EMBEDDING_SIZE = 16
_ROWS_IN_A_RUN = 30_000_000
_WEIGHT_DECAY = 0.01


def settings_for(rows: int) -> Settings:
    epochs = min(max(_ROWS_IN_A_RUN // rows, 10), 300)
    layers = [64, 64] if rows < 1000 else [128, 128] if rows < 10_000 else [128, 128, 128]
    dropout = 0.1 if rows < 100_000 else 0.0
    return default_settings(rows, layers, epochs, smallest_batch=16, dropout=dropout)


def fit(
    schema: Schema, data: XY, held_out: XY, settings: Settings, run: RunOptions
) -> tuple[Model, History]:
    x, y = data
    model, schedule = _model(schema, x, settings, run.seed), Plateaus(settings, len(x))
    optimizer = optim.adamw(schedule, weight_decay=_WEIGHT_DECAY)
    trainer = Trainer(model, schema.loss, optimizer, comm=run.comm)
    data = x, y.astype(np.float32)
    history = run.fit(trainer, schema, settings, data, held_out, schedule.record)
    return model, history


class Plateaus:
    """A cosine schedule that is also halved whenever the validation loss stalls.

    Unlike `optim.on_plateau`, it keeps nothing in a checkpoint: a resumed run replays the losses.
    """

    def __init__(self, settings: Settings, rows: int) -> None:
        self._cosine = optim.cosine_decay(settings.rate, settings.updates(rows))
        self._plateau, self._patience = Plateau(), settings.patience // 3

    def record(self, loss: float) -> None:
        self._plateau.observe(loss, self._patience)

    def __call__(self, updates: int) -> float:
        return 0.5**self._plateau.drops * self._cosine(updates)


class Embedded(nn.Layer):
    """The features, with a learned vector in place of each id."""

    def __init__(self, counts: dict[int, int], *, name: str) -> None:
        super().__init__(name=name)
        self.feature = {
            place: nn.Embedding(count, _EMBEDDING_SIZE, init=nn.init.normal(0.05))
            for place, count in counts.items()
        }

    def forward(self, x: Tensor) -> Tensor:
        parts = [embed(x[:, place].astype("int32")) for place, embed in self.feature.items()]
        starts, stops = [0, *(place + 1 for place in self.feature)], [*self.feature, x.shape[1]]
        parts += [x[:, a:b] for a, b in zip(starts, stops, strict=True) if a < b]
        return concatenate(parts, axis=1)


def _model(schema: Schema, x: Array, settings: Settings, seed: int) -> Model:
    # Indicators stay 0 or 1: standardised, a rare one would be huge.
    measured, counts = np.zeros(x.shape[1], bool), {}
    for each, place in places(schema.inputs):
        measured[place.start] = each.measured
        if isinstance(each, Identity):
            counts[place.start] = each.id_count
    offset, scale = Moments(x).scaling()
    offset, scale = np.where(measured, offset, 0), np.where(measured, scale, 1)

    layers: list[Any] = [nn.Rescale(offset, scale, name="standardize")]
    if counts:
        layers.append(Embedded(counts, name="embed"))
    for number, width in enumerate(settings.layers, 1):
        layers += [nn.Dense(width, name=f"hidden{number}"), relu]
        if settings.dropout:
            layers.append(nn.Dropout(settings.dropout, name=f"dropout{number}"))
    layers += [nn.Dense(len(schema.outputs), name="head"), in_units(schema)]
    return Model(nn.Sequential(*layers), Input(x.shape[1]), seed=seed)
