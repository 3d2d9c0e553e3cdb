"""How a table's columns map to a network's inputs and outputs. It is saved in the metadata."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.formats.table_models import KEY
from dunnock.graph.printing import table as aligned
from dunnock.graph.types import Array
from dunnock.model.model import Model
from dunnock.ops.tensor import Tensor
from dunnock.tables.inputs import Category, Date, Encoding, Identity, Number
from dunnock.tables.reading.conventions import Conventions, Edition
from dunnock.tables.reading.table import Table
from dunnock.tables.targets import Classes, Quantity, Target
from dunnock.tables.wording import counted, warn

_VERSION = 2
_PARTS = ("inputs", "targets")
_KINDS: Sequence[Any] = (Number, Date, Category, Identity, Quantity, Classes)


@dataclass(frozen=True)
class Schema:
    """The inputs' features lie side by side in one vector, as do the targets' outputs."""

    inputs: list[Encoding]
    targets: list[Target]
    conventions: Conventions

    @classmethod
    def of(cls, model: Model) -> Schema:
        if KEY not in model.metadata:
            raise ValueError("This model was not trained from a table, so it has no column names.")
        saved, kinds = model.metadata[KEY], {each.kind: each for each in _KINDS}

        def rebuilt(kind: str, **fields: Any) -> Any:
            return kinds[kind](**fields)

        try:
            if saved["version"] not in range(1, _VERSION + 1):
                raise ValueError("This model's columns were saved by a newer release of dunnock.")
            inputs, targets = ([rebuilt(**each) for each in saved[part]] for part in _PARTS)
            # 0.1.0 saved nothing of how its table was written.
            reading = Conventions.from_json(saved["reading"]) if "reading" in saved else None
            return cls(inputs, targets, reading or Conventions(edition=Edition.SECOND))
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"The model's record of its columns is damaged: {error!r}.") from None

    def as_json(self) -> dict[str, Any]:
        return {"version": _VERSION, "reading": dataclasses.asdict(self.conventions)} | {
            part: [{"kind": each.kind} | dataclasses.asdict(each) for each in getattr(self, part)]
            for part in _PARTS
        }

    @property
    def width(self) -> int:
        return sum(each.width for each in self.inputs)

    @property
    def outputs(self) -> list[Target]:
        """For each of the network's outputs, the target that it belongs to."""
        return [target for target in self.targets for _ in range(target.width)]

    def features(self, table: Table, *, quiet: bool = False) -> Array:
        columns = table.require(names(self.inputs))
        x = np.empty((table.rows, self.width), np.float32)
        for (each, place), column in zip(places(self.inputs), columns, strict=True):
            for number, feature in enumerate(each.features(column, quiet=quiet), place.start):
                x[:, number] = feature
        return x

    def truth(self, table: Table) -> Array:
        """A column for each target, with NaN where the table has no value."""
        pairs = zip(self.targets, table.require(names(self.targets)), strict=True)
        return np.stack([target.truth(column) for target, column in pairs], axis=1)

    def loss(self, output: Tensor, truth: Tensor) -> Any:
        """For each row, or each row and member of an ensemble, the mean over the targets."""
        parts = enumerate(places(self.targets))
        total = sum(target.loss(output[..., place], truth[..., n]) for n, (target, place) in parts)
        return total / len(self.targets)

    def predictions(self, output: Array) -> dict[str, Array]:
        parts = (target.predictions(output[:, place]) for target, place in places(self.targets))
        return {name: values for part in parts for name, values in part.items()}

    def metrics(self, output: Array, truth: Array) -> dict[str, dict[str, float]]:
        found = {}
        for (target, place), values in zip(places(self.targets), truth.T, strict=True):
            if not (known := ~np.isnan(values)).any():
                raise ValueError(f"No row has a value for the target {target.name!r}.")
            if not known.all():
                warn(f"Leaving out {counted((~known).sum(), 'row')} with no {target.name!r}.")
            found[target.name] = target.metrics(output[known, place], values[known])
        return found

    def __str__(self) -> str:
        rows = [("Input", each.name, str(each)) for each in self.inputs]
        return aligned(rows + [("Target", each.name, str(each)) for each in self.targets], left=3)


def names(columns: Sequence[Encoding | Target]) -> list[str]:
    return [each.name for each in columns]


def places(columns: Sequence[Encoding | Target]) -> Iterator[tuple[Any, slice]]:
    start = 0
    for each in columns:
        yield each, slice(start, start := start + each.width)
