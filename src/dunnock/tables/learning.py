"""From a table to a trained model."""

from __future__ import annotations

import hashlib
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.graph.types import Array, positive
from dunnock.model.model import Model
from dunnock.ops.random import random_seed
from dunnock.runtime.distributed.mpi import group_for
from dunnock.system.extras import optional
from dunnock.system.files import PathLike
from dunnock.tables.cells import Column
from dunnock.tables.inputs import learn_input
from dunnock.tables.network import build
from dunnock.tables.reading import Table, opened
from dunnock.tables.recipe import Plateaus, Recipe
from dunnock.tables.schema import KEY, Schema
from dunnock.tables.targets import TASKS, Classes, Quantity, task_for
from dunnock.tables.wording import counted, listed, warn
from dunnock.training import optim
from dunnock.training.fit.history import History
from dunnock.training.trainer import Trainer

Names = str | Sequence[str]

_FEWEST_ROWS = 5
_MOST_HELD_OUT = 50_000


def train(
    table: Any,
    target: Names,
    *,
    task: str | None = None,
    ignore: Names = (),
    categorical: Names = (),
    layers: Sequence[int] | None = None,
    epochs: int | None = None,
    rate: float | None = None,
    batch_size: int | None = None,
    validation: float | None = None,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    plot: PathLike | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    progress: bool = True,
    comm: Any = None,
) -> Model:
    """A model that predicts the `target` column, or columns, of a file or DataFrame from the rest.

    task: "classification" or "regression", if the target's values shouldn't decide.
    ignore, categorical: columns to leave out, and columns whose numbers are only labels.
    layers, epochs, rate, batch_size: by default they follow the number of rows. `layers` are the
        hidden widths, and `epochs` is a limit.
    validation: the share of rows to hold out. By default a fifth, up to 50,000.
    checkpoint: a file that keeps the progress. If it exists, training resumes from it.
    plot: an image file for the losses.
    decimal, encoding: how a text file writes numbers ("." or ",") and characters.
    comm: an MPI communicator. Every rank reads the table, and gets the same model.

    The metrics on the held-out rows are in `model.metadata["table"]["validation"]`.
    """
    if task not in (None, *TASKS):
        raise ValueError(f"The task is {listed(TASKS, 'or')}, not {task!r}.")
    if validation is not None and not 0 < validation < 1:
        raise ValueError(f"The share to hold out is between 0 and 1, not {validation}.")
    if not _as_list(target):
        raise ValueError("Name at least one target column.")
    if plot is not None:
        _check_plot(Path(plot))
    group = group_for(comm)
    seed, progress = group.broadcast(lambda: random_seed(seed)), progress and group.rank == 0

    with opened(table, _as_list(target), decimal, encoding) as read:
        targets, labelled = read.require(_as_list(target)), read.require(_as_list(categorical))
        unused = targets + read.require(_as_list(ignore))
        tasks = {c: task_for(c, Classes.kind if c in labelled else task) for c in targets}
        rows, held_out = _split(read, tasks, validation, np.random.default_rng(seed))
        learned = [
            learn_input(column, rows, categorical=column in labelled)
            for column in read.columns.values()
            if column not in unused
        ]
        schema = Schema(
            # Sorted, so that the order of the columns makes no difference.
            sorted(filter(None, learned), key=lambda each: each.name.casefold()),
            [(Classes if tasks[c] == Classes.kind else Quantity).learn(c, rows) for c in targets],
        )
        if not schema.inputs:
            raise ValueError("The table has no column to predict from.")
        x, y = schema.features(read, quiet=True), schema.truth(read)
    del read, targets, labelled, unused, tasks  # They hold every column a second time.
    (x, y), held = ((x[part], y[part]) for part in (rows, held_out))

    recipe = Recipe.for_rows(
        len(x),
        layers=None if layers is None else [positive(n, "A layer's width") for n in layers],
        epochs=None if epochs is None else positive(epochs, "The number of epochs"),
        batch_size=None if batch_size is None else positive(batch_size, "The batch size"),
        rate=rate,
    )
    if progress:
        sizes = f"Training on {counted(len(x), 'row')}, with {len(held_out):,} held out."
        print(schema, sizes, sep="\n", file=sys.stderr)
    model = build(schema, x, recipe, seed)
    data = x, y.astype(np.float32)
    history = _fit(model, schema, recipe, data, held, checkpoint, progress, comm)
    model.metadata[KEY] = schema.as_json() | {
        "training_rows": len(x),
        "validation_rows": len(held_out),
        "epochs": history.epochs,
        "best_epoch": history.best_epoch,
        "validation": schema.metrics(model.predict(held[0]), held[1]),
    }
    if plot is not None and group.rank == 0:
        history.plot(plot)
    return model


def _check_plot(path: Path) -> None:
    """A plot that can't be saved shouldn't cost a whole run."""
    canvas = optional("matplotlib.backend_bases", extra="plot").FigureCanvasBase
    if path.suffix.lower()[1:] not in canvas.get_supported_filetypes():
        raise ValueError(f"A plot is an image file such as .png, .svg or .pdf, unlike {path}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder for the plot {path}.")


def _as_list(names: Any) -> list[str]:
    return [str(names)] if isinstance(names, str | int) else list(map(str, names))


def _split(
    table: Table, tasks: dict[Column, str], share: float | None, rng: np.random.Generator
) -> tuple[Array, Array]:
    """The rows to train on and those to hold out. Rows that lack a target are in neither."""
    classes = [column.labels.codes for column, task in tasks.items() if task == Classes.kind]
    numbers = [column.numbers() for column, task in tasks.items() if task == Quantity.kind]
    lacking = np.any([codes < 0 for codes in classes] + list(map(np.isnan, numbers)), axis=0)
    rows, names = np.flatnonzero(~lacking), listed([column.name for column in tasks])
    if len(rows) < _FEWEST_ROWS:
        raise ValueError(
            f"The table has {counted(len(rows), 'row')} with a value for {names}. "
            f"Training needs at least {_FEWEST_ROWS}."
        )
    if lacking.any():
        warn(f"Leaving out {counted(lacking.sum(), 'row')} with no value for {names}.")

    order = rng.permutation(rows)
    if classes:  # Evenly spaced picks from rows sorted by class take each class's share.
        order = order[np.argsort(classes[0][order], kind="stable")]
    count = max(1, round(share * len(rows)) if share else min(len(rows) // 5, _MOST_HELD_OUT))
    held = np.zeros(len(order), bool)
    held[((np.arange(count) + 0.5) * len(order) / count).astype(int)] = True
    for codes in classes:  # Every class is trained on, however rare.
        held &= np.isin(codes[order], codes[order[~held]])
    if held.all() or not held.any():
        raise ValueError(f"There are too few rows for each value of {names} to hold some out.")
    return np.sort(order[~held]), np.sort(order[held])


def _fit(
    model: Model,
    schema: Schema,
    recipe: Recipe,
    data: tuple[Array, Array],
    held_out: tuple[Array, Array],
    checkpoint: PathLike | None,
    progress: bool,
    comm: Any,
) -> History:
    from tqdm.auto import tqdm  # It is slow to import, and predicting never needs it.

    schedule = Plateaus(recipe, math.ceil(len(data[0]) / recipe.batch_size))
    optimizer = optim.adamw(schedule, weight_decay=recipe.weight_decay)
    trainer = Trainer(model, schema.loss, optimizer, comm=comm)
    tag = None
    if checkpoint is not None:
        tag = _fingerprint([model.seed, recipe.layers, recipe.batch_size], data)
        if group_for(comm).broadcast(Path(checkpoint).exists):
            trainer.restore(checkpoint)
            if trainer.history.tag != tag:
                raise ValueError(
                    f"The checkpoint {checkpoint} is from another table, seed or batch size. "
                    "Delete it, or give another path, to start afresh."
                )
    for loss in trainer.history.get("validation_loss", ()):
        schedule.record(loss)

    done = trainer.history.epochs
    with tqdm(initial=done, total=recipe.epochs, unit="epoch", disable=not progress) as bar:

        def on_epoch(epoch: int, metrics: dict[str, float]) -> None:
            schedule.record(metrics["validation_loss"])
            bar.set_postfix(metrics, refresh=False)
            bar.update()

        history = trainer.fit(
            *data,
            epochs=recipe.epochs,
            batch_size=recipe.batch_size,
            validation=held_out,
            patience=recipe.patience,
            on_epoch=on_epoch,
            checkpoint=checkpoint,
            tag=tag,
            progress=False,
        )
        bar.total = bar.n  # Stopping early is finishing.
    return history


def _fingerprint(settings: Any, arrays: Sequence[Array]) -> str:
    digest = hashlib.sha256(json.dumps(settings).encode())
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()
