"""From a table to what a run needs: the columns' encodings, and the rows for each purpose."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dunnock.graph.types import Array
from dunnock.tables import leakage
from dunnock.tables.inputs import Encoding, is_near_unique, learn_input, warn_of_twins
from dunnock.tables.reading.columns import Column
from dunnock.tables.reading.conventions import Edition
from dunnock.tables.reading.table import Table
from dunnock.tables.recipes.ensemble import MEMBERS
from dunnock.tables.recipes.fitting import XY
from dunnock.tables.schema import Schema
from dunnock.tables.splitting import RowSet, latest_and_new
from dunnock.tables.targets import Classes, Quantity, task_for
from dunnock.tables.wording import warn

SPLITS = ("auto", "random")
_FEWEST_FOR_A_TRIAL = 30  # Rows.


@dataclass(frozen=True)
class Choices:
    """What the caller said about the columns and the split."""

    targets: list[str]
    ignored: list[str]
    categorical: list[str]
    kept: list[str]
    group: list[str]
    time: list[str]
    task: str | None
    split: str
    share: float | None
    plain: bool
    seed: int


@dataclass(frozen=True)
class Job:
    """One run of a recipe."""

    schema: Schema
    data: XY
    folds: Any  # For an ensemble, the member that holds out each row of the data.
    held_out: XY
    tests: list[XY] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    """`final` makes the model.

    Where a random split would leak, the score comes from `trial`: the same run without the latest
    rows or some groups. Its tests are those rows, and then any later rows of the groups it saw.
    """

    final: Job
    trial: Job | None
    split: dict[str, Any]  # What was chosen, for the model's metadata.


def plan_for(table: Table, choices: Choices) -> Plan:
    return _Planner(table, choices).plan()


class _Planner:
    def __init__(self, table: Table, choices: Choices) -> None:
        self._table, self._choices, self._current = table, choices, table.edition == Edition.CURRENT
        self._targets, self._kept = table.require(choices.targets), table.require(choices.kept)
        self._categorical = table.require(choices.categorical)
        self._group, self._time = table.require(choices.group), table.require(choices.time)
        for role, columns in {"group": self._group, "time": self._time}.items():
            if len(columns) > 1 or set(columns) & set(self._targets):
                raise ValueError(f"The {role} is one column, and not a target.")
        for column in self._kept:
            column.verbatim = True
        table.warn_if_header_is_data()
        self._tasks = {
            column: task_for(column, Classes.kind if column in self._categorical else choices.task)
            for column in self._targets
        }
        self._others = [c for c in table.columns.values() if c not in self._targets + self._group]
        self._rng = np.random.default_rng(choices.seed)

    def plan(self) -> Plan:
        choices, sample = self._choices, RowSet.of(self._tasks, *self._group)
        ignored, rows = self._table.require(choices.ignored), sample.rows
        inputs = self._informative([column for column in self._others if column not in ignored])
        group, time = (next(iter(each), None) for each in (self._group, self._time))
        repeats = np.arange(len(rows))
        if choices.split == "auto" and self._current:
            outcomes = [self._target_values(column, rows) for column in self._targets]
            repeats = leakage.repeats_in(inputs, outcomes, rows)
            sample = sample if group else dataclasses.replace(sample, units=repeats)
            if len(rows) >= _FEWEST_FOR_A_TRIAL:
                time = time or leakage.likely_time(self._others, outcomes, rows)
                others = [column for column in self._others if column is not time]
                group = group or leakage.likely_group(others, outcomes, rows, repeats)

        final = self._job(sample, inputs, choices.share)
        trial = None
        if time or (group and not self._group):
            times = leakage.times_of(time)[rows] if time else None
            groups = leakage.keys_of(group)[rows] if group else None
            trial = self._trial(final, sample, inputs, times, groups, repeats)
        split = {
            "repeated_rows": 0 if self._group else len(rows) - len(np.unique(repeats)),
            "group": group.name if group and (trial or self._group) else None,
            "time": time.name if time and trial else None,
        }
        return Plan(final, trial, split)

    def _informative(self, columns: list[Column]) -> list[Column]:
        """Drop row numbers and near-unique text. Row numbers stay if nothing else would be left."""
        reasons = {}
        for column in columns if self._current else ():
            if column in self._kept + self._time:
                continue
            if leakage.numbers_the_rows(column) and len(columns) > 1:
                reasons[column] = "only numbers the rows"
            elif column not in self._categorical and is_near_unique(column):
                reasons[column] = "has other text in nearly every row"
        if len(reasons) == len(columns):
            reasons = {c: reason for c, reason in reasons.items() if c.kind != "number"}
        for column, reason in reasons.items():
            warn(f"Column {column.name!r} {reason}, so it is left out. The `keep` option keeps it.")
        return [column for column in columns if column not in reasons]

    def _target_values(self, column: Column, rows: Array) -> leakage.TargetValues:
        classes = self._tasks[column] == Classes.kind
        return leakage.TargetValues(
            (column.labels.codes if classes else column.numbers())[rows], classes
        )

    def _trial(
        self,
        final: Job,
        sample: RowSet,
        inputs: list[Column],
        times: Array | None,
        groups: Array | None,
        repeats: Array,
    ) -> Job | None:
        trained, tests = latest_and_new(times, groups, self._choices.share, self._rng)
        for test in tests:
            trained &= ~np.isin(repeats, repeats[test])
        try:
            job = self._job(sample.only(trained), inputs, None, final.schema)
        except ValueError as error:
            raise ValueError(
                f"Without the latest rows or some groups, nothing can be trained. {error} For a "
                "score that takes no account of them, use `split='random'` or --split random."
            ) from None
        x, y = job.schema.features(self._table, quiet=True), job.schema.truth(self._table)
        parts = [sample.rows[test] for test in tests]
        return dataclasses.replace(job, tests=[(x[part], y[part]) for part in parts])

    def _job(
        self, sample: RowSet, inputs: list[Column], share: float | None, final: Schema | None = None
    ) -> Job:
        """A trial is given the `final` schema, whose classes it keeps."""
        plain, held_out = self._choices.plain, sample.rows[:0]
        if plain or share:
            sample, held_out = sample.split(share, self._rng)
        folds, rows = None if plain else sample.folds(MEMBERS, self._rng), sample.rows
        encodings = self._encodings(inputs, rows, quiet=bool(final))
        if final:
            pairs = zip(final.targets, self._targets, strict=True)
            targets = [target.fitted_to(column, rows) for target, column in pairs]
            schema = Schema(encodings or final.inputs, targets, final.conventions)
        elif encodings:
            kinds = {c: Classes if t == Classes.kind else Quantity for c, t in self._tasks.items()}
            targets = [kind.learn(column, rows) for column, kind in kinds.items()]
            conventions = self._table.conventions(inputs + self._targets, self._targets)
            schema = Schema(encodings, targets, conventions)
        else:
            raise ValueError("The table has no column to predict from.")
        x, y = schema.features(self._table, quiet=True), schema.truth(self._table)
        return Job(schema, (x[rows], y[rows]), folds, (x[held_out], y[held_out]))

    def _encodings(self, inputs: Sequence[Column], rows: Array, *, quiet: bool) -> list[Encoding]:
        found = []
        for column in inputs:
            encoding = learn_input(column, rows, categorical=column in self._categorical)
            if not isinstance(encoding, str):
                found.append(encoding)
                if not (quiet or encoding.measured):
                    warn_of_twins(column)
            elif not quiet:
                warn(f"Column {column.name!r} {encoding}, so it is left out.")
        # Sorted, so that the order of the columns makes no difference.
        return sorted(found, key=lambda each: each.name.casefold())
