"""From a table to a trained model."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.graph.types import Array, positive
from dunnock.model.model import Model
from dunnock.ops.random import random_seed
from dunnock.runtime.distributed.mpi import group_for
from dunnock.system.extras import optional
from dunnock.system.files import PathLike
from dunnock.tables.inputs import learn_input
from dunnock.tables.leakage import warn_of_groups
from dunnock.tables.matching import Names, as_names
from dunnock.tables.reading.conventions import Options
from dunnock.tables.reading.table import Table, opened
from dunnock.tables.recipes import ensemble, perceptron
from dunnock.tables.recipes.fitting import Dataset, RunOptions
from dunnock.tables.schema import KEY, Schema
from dunnock.tables.splitting import RowSet
from dunnock.tables.targets import TASKS, Classes, Quantity, task_for
from dunnock.tables.wording import counted, listed


def train(
    table: Any,
    target: Names,
    *,
    task: str | None = None,
    ignore: Names = (),
    categorical: Names = (),
    group: str | None = None,
    plain: bool = False,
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
    missing: Names | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    progress: bool = True,
    comm: Any = None,
) -> Model:
    """A model that predicts the `target` column, or columns, of a file or DataFrame from the rest.

    task: "classification" or "regression", if the target's values shouldn't decide.
    ignore, categorical: columns to leave out, and columns whose numbers are only labels.
    group: a column that names each row's recording, patient or customer. The rows of one are held
        out together, and the column is not an input.
    plain: train one small perceptron, not an ensemble. `layers`, its hidden widths, imply this, and
        so does a checkpoint of one.
    epochs, rate, batch_size: by default they follow the number of rows. `epochs` is a limit.
    validation: the share of rows to hold out. By default, each member of the ensemble holds out
        another fifth, and a plain network one fifth, up to 50,000 rows in all.
    checkpoint: a file that keeps the progress. If it exists, training resumes from it.
    plot: an image file for the losses.
    decimal, encoding: how a text file writes numbers ("." or ",") and characters.
    missing: what a cell with no value says, if it isn't empty. In a file's labels, this replaces
        the usual spellings, such as NA.
    header: `False` for a file with none, whose columns are then "column1", "column2" and so on.
    sheet: a workbook's sheet, if several have the target.
    comm: an MPI communicator. Every rank reads the table, and gets the same model.

    The metrics on the held-out rows are in `model.metadata["table"]["validation"]`.
    """
    if task not in (None, *TASKS):
        raise ValueError(f"The task is {listed(TASKS, 'or')}, not {task!r}.")
    if validation is not None and not 0 < validation < 1:
        raise ValueError(f"The share to hold out is between 0 and 1, not {validation}.")
    if not as_names(target):
        raise ValueError("Name at least one target column.")
    if plot is not None:
        _check_plot(Path(plot))
    chosen = {
        "layers": None if layers is None else [positive(n, "A layer's width") for n in layers],
        "epochs": None if epochs is None else positive(epochs, "The number of epochs"),
        "batch_size": None if batch_size is None else positive(batch_size, "The batch size"),
        "rate": rate,
    }
    ranks = group_for(comm)
    run = RunOptions(
        ranks.broadcast(lambda: random_seed(seed)), checkpoint, progress and not ranks.rank, comm
    )
    plain = (
        plain
        or layers is not None
        or ranks.broadcast(lambda: perceptron.is_own_checkpoint(checkpoint))
    )

    roles = _Roles(*map(as_names, (target, ignore, categorical, () if group is None else group)))
    options = Options.of(missing, decimal=decimal, encoding=encoding, header=header, sheet=sheet)
    with opened(table, roles.targets, options) as read:
        schema, rows, folds, held_out = _plan(read, roles, task, validation, plain, run.seed)
        x, y = schema.features(read, quiet=True), schema.truth(read)
    del read  # It holds every column a second time.
    (x, y), held = ((x[part], y[part]) for part in (rows, held_out))

    settings = (perceptron if plain else ensemble).settings_for(len(x)).but(chosen)
    if run.progress:
        print(schema, _sizes(len(x), len(held_out), plain), sep="\n", file=sys.stderr)
    if folds is None:
        model, history = perceptron.fit(schema, (x, y), held, settings, run)
    else:
        model, history, outputs = ensemble.fit(schema, (x, y), folds, settings, run)
    scored: Dataset = (
        (model.predict(held[0]), held[1]) if len(held_out) else (outputs, y[folds >= 0])
    )
    model.metadata[KEY] = schema.as_json() | {
        "members": 1 if plain else ensemble.MEMBERS,
        "cross_validated": not len(held_out),
        "training_rows": len(x),
        "validation_rows": len(scored[1]),
        "epochs": history.epochs,
        "best_epoch": history.best_epoch,
        "validation": schema.metrics(*scored),
    }
    if plot is not None and ranks.rank == 0:
        history.plot(plot)
    return model


@dataclass(frozen=True)
class _Roles:
    """The columns that the caller named."""

    targets: list[str]
    ignored: list[str]
    categorical: list[str]
    group: list[str]


def _plan(
    table: Table, roles: _Roles, task: str | None, share: float | None, plain: bool, seed: int
) -> tuple[Schema, Array, Any, Array]:
    """The schema, the rows to train on, their folds if there is an ensemble, and the other rows."""
    targets, ignored = table.require(roles.targets), table.require(roles.ignored)
    categorical, group = table.require(roles.categorical), table.require(roles.group)
    if len(group) > 1 or set(group) & set(targets):
        raise ValueError("The group is one column, and not a target.")
    table.warn_if_header_is_data()
    tasks = {c: task_for(c, Classes.kind if c in categorical else task) for c in targets}
    sample, rng = RowSet.of(tasks, *group), np.random.default_rng(seed)
    others = [column for column in table.columns.values() if column not in targets + group]
    if not group:
        warn_of_groups(others, tasks, sample.rows)
    sample, held_out = sample.split(share, rng) if plain or share else (sample, sample.rows[:0])
    folds = None if plain else sample.folds(ensemble.MEMBERS, rng)

    rows, used = sample.rows, [column for column in others if column not in ignored]
    inputs = [learn_input(column, rows, categorical=column in categorical) for column in used]
    if not any(inputs):
        raise ValueError("The table has no column to predict from.")
    schema = Schema(
        # Sorted, so that the order of the columns makes no difference.
        sorted(filter(None, inputs), key=lambda each: each.name.casefold()),
        [(Classes if tasks[c] == Classes.kind else Quantity).learn(c, rows) for c in targets],
        table.conventions(used + targets, targets),
    )
    return schema, rows, folds, held_out


def _sizes(rows: int, held_out: int, plain: bool) -> str:
    what = "one network" if plain else f"an ensemble of {ensemble.MEMBERS}"
    rest = f", with {held_out:,} held out" if held_out else ". Each member holds out its own"
    return f"Training {what} on {counted(rows, 'row')}{rest}."


def _check_plot(path: Path) -> None:
    """A plot that can't be saved shouldn't cost a whole run."""
    canvas = optional("matplotlib.backend_bases", extra="plot").FigureCanvasBase
    if path.suffix.lower()[1:] not in canvas.get_supported_filetypes():
        raise ValueError(f"A plot is an image file such as .png, .svg or .pdf, unlike {path}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder for the plot {path}.")
