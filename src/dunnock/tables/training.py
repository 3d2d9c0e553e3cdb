"""From a table to a trained model."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.formats.table_models import KEY
from dunnock.graph.types import positive
from dunnock.model.model import Model
from dunnock.ops.random import random_seed
from dunnock.runtime.distributed.mpi import group_for
from dunnock.system.extras import optional
from dunnock.system.files import PathLike
from dunnock.tables.matching import Names, as_names
from dunnock.tables.planning import SPLITS, Choices, Job, Plan, plan_for
from dunnock.tables.reading.conventions import Conventions, Edition, Options
from dunnock.tables.reading.table import opened
from dunnock.tables.recipes import ensemble, perceptron
from dunnock.tables.recipes.fitting import XY, RunOptions, Settings, earlier_run
from dunnock.tables.targets import TASKS
from dunnock.tables.wording import counted, listed
from dunnock.training.fit.history import History


def train(
    table: Any,
    target: Names,
    *,
    task: str | None = None,
    ignore: Names = (),
    categorical: Names = (),
    keep: Names = (),
    group: str | None = None,
    time: str | None = None,
    split: str = "auto",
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
    keep: columns to use as they are written, even if they seem only to tell the rows apart, or
        have labels that differ only in case.
    group: a column that names each row's recording, patient or customer. The rows of one are held
        out together, and the column is not an input.
    time: a column of dates or numbers. The score is from the latest rows by it.
    split: "auto" keeps repeated rows together, and looks for a group and a time to score by.
        "random" does neither.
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

    `model.metadata["table"]` has the held-out rows' metrics as "validation", and how those rows
    were chosen as "split". If they are of new groups, "seen_groups" has the metrics for known ones.
    """
    if task not in (None, *TASKS):
        raise ValueError(f"The task is {listed(TASKS, 'or')}, not {task!r}.")
    if split not in SPLITS:
        raise ValueError(f"The split is {listed(SPLITS, 'or')}, not {split!r}.")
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
    was_plain, tag = ranks.broadcast(lambda: earlier_run(checkpoint))
    plain = plain or layers is not None or was_plain
    choices = Choices(
        targets=as_names(target),
        ignored=as_names(ignore),
        categorical=as_names(categorical),
        kept=as_names(keep),
        group=[] if group is None else as_names(group),
        time=[] if time is None else as_names(time),
        task=task,
        split=split,
        share=validation,
        plain=plain,
        seed=run.seed,
    )
    options = Options.of(missing, decimal=decimal, encoding=encoding, header=header, sheet=sheet)

    def settings_for(job: Job) -> Settings:
        return (perceptron if plain else ensemble).settings_for(len(job.data[0])).but(chosen)

    def plan_by(edition: Edition) -> Plan:
        with opened(table, choices.targets, options, Conventions(edition=edition)) as read:
            return plan_for(read, choices)

    def is_resumed(job: Job) -> bool:
        x, y = job.data
        return tag == run.tag(job.schema, settings_for(job), (x, y.astype(np.float32)))

    if tag is None or ":" in tag:  # Earlier releases put no edition in the tag.
        plan = plan_by(Edition.CURRENT)
    else:
        plan = _earlier_plan(plan_by, is_resumed) if plain else plan_by(Edition.SECOND)

    final, trial = plan.final, plan.trial
    settings = settings_for(final)
    if run.progress:
        print(final.schema, _sizes(final), sep="\n", file=sys.stderr)
    model, history, scored = _fit(final, settings, run)
    tests = [(final.schema, scored)]
    if trial:
        if run.progress:
            print(_purpose(trial, plan.split), file=sys.stderr)
        tried = _fit(trial, settings_for(trial), dataclasses.replace(run, checkpoint=None))[0]
        unseen = [(trial.schema, (tried.predict(x), y)) for x, y in trial.tests]
        # The final run's own rows stand for seen groups, unless time would flatter them.
        tests = unseen if plan.split["time"] else unseen + tests
    metrics = [schema.metrics(*results) for schema, results in tests]
    model.metadata[KEY] = final.schema.as_json() | {
        "members": 1 if plain else ensemble.MEMBERS,
        "cross_validated": not (trial or len(final.held_out[0])),
        "training_rows": len(final.data[0]),
        "validation_rows": len(trial.tests[0][1] if trial else scored[1]),
        "epochs": history.epochs,
        "best_epoch": history.best_epoch,
        "split": plan.split,
        **dict(zip(("validation", "seen_groups"), metrics, strict=False)),
    }
    if plot is not None and ranks.rank == 0:
        history.plot(plot)
    return model


def _earlier_plan(plan_by: Callable[[Edition], Plan], is_resumed: Callable[[Job], bool]) -> Plan:
    """The plan for a checkpoint of 0.2.0 or of 0.1.0, which doesn't say which wrote it."""
    with contextlib.suppress(ValueError):
        if is_resumed((plan := plan_by(Edition.SECOND)).final):
            return plan
    return plan_by(Edition.FIRST)


def _fit(job: Job, settings: Settings, run: RunOptions) -> tuple[Model, History, XY]:
    """The model, its history, and its outputs for the held-out rows beside their truth."""
    x, y = job.held_out
    if job.folds is None:
        model, history = perceptron.fit(job.schema, job.data, job.held_out, settings, run)
    else:
        model, history, outputs = ensemble.fit(job.schema, job.data, job.folds, settings, run)
    scored = (model.predict(x), y) if len(y) else (outputs, job.data[1][job.folds >= 0])
    return model, history, scored


def _sizes(job: Job) -> str:
    what = "one network" if job.folds is None else f"an ensemble of {ensemble.MEMBERS}"
    held_out = len(job.held_out[0])
    rest = f", with {held_out:,} held out" if held_out else ". Each member holds out its own"
    return f"Training {what} on {counted(len(job.data[0]), 'row')}{rest}."


def _purpose(trial: Job, split: dict[str, Any]) -> str:
    parts = {"time": "the latest rows by {!r}", "group": "some groups in {!r}"}
    without = " and ".join(text.format(split[role]) for role, text in parts.items() if split[role])
    return (
        f"For the score, training again on {counted(len(trial.data[0]), 'row')}, without "
        f"{without}. The `group`, `time` and `split` options choose otherwise."
    )


def _check_plot(path: Path) -> None:
    """A plot that can't be saved shouldn't cost a whole run."""
    canvas = optional("matplotlib.backend_bases", extra="plot").FigureCanvasBase
    if path.suffix.lower()[1:] not in canvas.get_supported_filetypes():
        raise ValueError(f"A plot is an image file such as .png, .svg or .pdf, unlike {path}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder for the plot {path}.")
