"""The default: a few perceptrons, trained as one network, each of which holds out its own rows.

Robust scaling with a soft clip, and a learned gain for each feature, follow RealMLP (Holzmüller
et al., 2024). Training the members together, each on its own loss, follows TabM (Gorishniy et al.,
2025). Unlike TabM's, these share no weights, since none may learn from the rows that it holds out.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from dunnock import nn
from dunnock.graph.types import Array
from dunnock.model.inputs import Input
from dunnock.model.model import Model
from dunnock.ops.activations import relu
from dunnock.ops.arithmetic import stop_gradient, where
from dunnock.ops.control import by_mode
from dunnock.ops.leaves import arange
from dunnock.ops.shapes import concatenate
from dunnock.ops.tensor import Tensor
from dunnock.tables.inputs import Identity
from dunnock.tables.reading.conventions import Edition
from dunnock.tables.recipes import members
from dunnock.tables.recipes.fitting import XY, RunOptions, Settings, default_settings, in_units
from dunnock.tables.schema import Schema, places
from dunnock.tables.targets import Classes
from dunnock.training import optim
from dunnock.training.fit.history import History
from dunnock.training.trainer import Trainer

MEMBERS = 5
_MOST_COSINES = 512  # Periodic embedding features, for all the columns together.
_ROWS_FOR_A_RADIAN = 128  # The highest frequency is the number of rows over this.
_WEIGHT_DECAY = 0.3
_SPARSITY = 0.1
_OUTPUTS_AT_ONCE = 2**20


def settings_for(rows: int) -> Settings:
    epochs = min(max(round(12_000 / math.sqrt(rows)), 10), 250)
    layers = [64 if rows < 100_000 else 128] * 3
    dropout = 0.1 if rows < 30_000 else 0.0
    return default_settings(rows, layers, epochs, smallest_batch=32, dropout=dropout)


def fit(
    schema: Schema, data: XY, folds: Array, settings: Settings, run: RunOptions
) -> tuple[Model, History, Array]:
    """The model, its history, and the held-out rows' outputs from the members that held them out.

    `folds` has that member for each row, or -1.
    """
    x, y = data
    body = _body(schema, data, settings)
    logits = [isinstance(each, Classes) for each in schema.outputs]
    calibration, units = members.Calibration(logits, name="calibration"), in_units(schema)

    def each_member(features: Tensor) -> dict[str, Tensor]:
        output = body(features)
        return {"raw": units(output), "calibrated": units(calibration(stop_gradient(output)))}

    def together(features: Tensor) -> Tensor:
        outputs = units(calibration(body(features)))
        parts = [target.average(outputs[:, :, place]) for target, place in places(schema.targets)]
        return concatenate(parts, axis=1)

    inputs = Input(schema.width)
    learner = members.Averaged(Model(each_member, inputs, seed=run.seed))
    trainer = Trainer(
        Model(learner, inputs, seed=run.seed),
        partial(_loss, schema),
        _optimizers(settings, len(x)),
        penalty=partial(_penalty, _SPARSITY / math.sqrt(len(x)) / MEMBERS),
        comm=run.comm,
    )
    truth, held = np.column_stack([y, folds]).astype(np.float32), folds >= 0
    held_out = (x, truth) if held.all() else (x[held], truth[held])
    history = run.fit(trainer, schema, settings, (x, truth), held_out)
    model = Model(together, inputs, seed=run.seed)
    model.set_weights(members.Averaged.means(trainer.model))
    return model, history, _out_of_fold(trainer.model, held_out[0], folds[held], len(logits))


def _body(schema: Schema, data: XY, settings: Settings) -> nn.Ensemble:
    """From the features to each member's standardised outputs."""
    x, y = data
    encodings = {place.start: each for each, place in places(schema.inputs)}
    measured = [place for place, each in encodings.items() if each.measured]
    ids = {place: each for place, each in encodings.items() if isinstance(each, Identity)}
    parts: list[nn.Layer] = [members.Scaled(x, measured, list(ids), name="scaled")]
    numbers = [place for place in measured if len(np.unique(x[:, place])) > 2]
    if numbers and (count := min(_MOST_COSINES // len(numbers), 8 if len(x) < 10_000 else 16)):
        highest = min(max(len(x) / _ROWS_FOR_A_RADIAN, 8), 256)
        parts.append(members.Periodic(x, numbers, count, highest, name="periodic"))
    if schema.conventions.edition == Edition.CURRENT:
        pairs = zip(schema.targets, y.T, strict=True)
        outcomes = [v == np.argmax(t.prior(v)) if isinstance(t, Classes) else v for t, v in pairs]
        for place in numbers:
            if len(values := members.recurring_values(x[:, place], outcomes)):
                parts.append(members.Recurring(place, values, MEMBERS, name=f"values{place}"))
    for place, each in ids.items():
        parts.append(members.Embedded(place, each.id_count, MEMBERS, name=f"embed{place}"))

    layers: list[Any] = [members.Features(parts, name="features")]
    fan_in = schema.width  # The periodic and id embeddings start too small to count.
    for number, width in enumerate(settings.layers, 1):
        init = nn.init.uniform(fan_in**-0.5)
        layers += [nn.Dense(width, init=init, bias_init=init, name=f"hidden{number}"), relu]
        layers += [nn.Dropout(settings.dropout, name=f"dropout{number}")]
        fan_in = width
    priors = np.concatenate([t.prior(truth) for t, truth in zip(schema.targets, y.T, strict=True)])
    head = nn.Dense(len(priors), init=nn.init.uniform(fan_in**-0.5), bias_init=priors, name="head")
    return nn.Ensemble(nn.Sequential(*layers, head, name="members"), MEMBERS)


def _loss(schema: Schema, outputs: Mapping[str, Tensor], truth: Tensor) -> Tensor:
    """In training, the mean over the members; otherwise, that of the one that holds the row out.

    A member's held-out rows give its weights no gradient, but they train the calibration.
    """
    held = truth[:, -1:] == arange(MEMBERS)
    output = where(held[:, :, None], outputs["calibrated"], outputs["raw"])
    losses = schema.loss(output, truth[:, None])
    return by_mode(losses.mean(1), where(held, losses, 0).sum(1))


def _penalty(strength: float, weights: Mapping[str, Tensor]) -> Any:
    """An L1 penalty on the gains, which turns off features that don't help."""
    return strength * sum(abs(x).sum() for name, x in weights.items() if name.endswith(".gain"))


def _optimizers(settings: Settings, rows: int) -> dict[str, optim.Optimizer]:
    # Decay acts at every update, and a large table has more of those, and less need of it.
    decay = _WEIGHT_DECAY * min(1, 10_000 / rows)

    def adamw(speed: float, decay: float) -> optim.Optimizer:
        rate = optim.cosine_decay(speed * settings.rate, settings.updates(rows))
        return optim.adamw(rate, betas=(0.9, 0.99), weight_decay=decay / speed)

    return {
        "scaled.gain": adamw(5, decay),
        "*.gain": adamw(3, decay),
        "*.weight": adamw(1, decay),
        "*.bias": adamw(1, 0),
        "*": adamw(3, 0),
    }


def _out_of_fold(model: Model, x: Array, folds: Array, width: int) -> Array:
    """Out-of-fold predictions: for each row, the output of the member that held it out."""
    size, parts = _OUTPUTS_AT_ONCE // width + 1, []
    for start in range(0, len(x), size):
        outputs = model.predict(x[start : start + size])["calibrated"]
        parts.append(outputs[np.arange(len(outputs)), folds[start : start + size]])
    return np.concatenate(parts)
