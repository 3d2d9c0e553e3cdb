"""What the recipes share: their settings, and a run with early stopping and a checkpoint."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dunnock import nn
from dunnock.formats.archive import read_archive
from dunnock.graph.types import Array
from dunnock.runtime.distributed.mpi import group_for
from dunnock.system.files import PathLike
from dunnock.tables.reading.conventions import Edition
from dunnock.tables.schema import Schema
from dunnock.training.fit.history import History
from dunnock.training.trainer import Trainer

XY = tuple[Array, Array]  # Features or outputs, and the targets of the same rows.


@dataclass(frozen=True)
class Settings:
    layers: list[int]
    epochs: int
    rate: float
    batch_size: int
    patience: int
    dropout: float

    def __post_init__(self) -> None:
        if not 0 < self.rate < math.inf:
            raise ValueError(f"The rate must be a positive number, not {self.rate}.")

    def but(self, chosen: dict[str, Any]) -> Settings:
        """These, with the `chosen` settings that aren't `None`."""
        return dataclasses.replace(self, **{k: v for k, v in chosen.items() if v is not None})

    def updates(self, rows: int) -> int:
        return self.epochs * math.ceil(rows / self.batch_size)


@dataclass(frozen=True)
class RunOptions:
    seed: int
    checkpoint: PathLike | None
    progress: bool
    comm: Any

    def tag(self, schema: Schema, settings: Settings, data: XY) -> str:
        """What a checkpoint of this run is marked with."""
        digest = _fingerprint([self.seed, settings.layers, settings.batch_size], data)
        edition = schema.conventions.edition
        return f"{edition}:{digest}" if edition > Edition.SECOND else digest

    def fit(
        self,
        trainer: Trainer,
        schema: Schema,
        settings: Settings,
        data: XY,
        held_out: XY,
        record: Callable[[float], None] = lambda loss: None,
    ) -> History:
        """Train, and keep the best epoch. `record` gets each validation loss, old ones too."""
        from tqdm.auto import tqdm  # It is slow to import, and predicting never needs it.

        tag = None
        if self.checkpoint is not None:
            tag = self.tag(schema, settings, data)
            if group_for(self.comm).broadcast(Path(self.checkpoint).exists):
                trainer.restore(self.checkpoint)
                if trainer.history.tag != tag:
                    raise ValueError(
                        f"The checkpoint {self.checkpoint} is from another table, seed or batch "
                        "size. Delete it, or give another path, to start afresh."
                    )
        for loss in trainer.history.get("validation_loss", ()):
            record(loss)

        done, quiet = trainer.history.epochs, not self.progress
        with tqdm(initial=done, total=settings.epochs, unit="epoch", disable=quiet) as bar:

            def on_epoch(epoch: int, metrics: dict[str, float]) -> None:
                record(metrics["validation_loss"])
                bar.set_postfix(metrics, refresh=False)
                bar.update()

            try:
                history = trainer.fit(
                    *data,
                    epochs=settings.epochs,
                    batch_size=settings.batch_size,
                    validation=held_out,
                    patience=settings.patience,
                    on_epoch=on_epoch,
                    checkpoint=self.checkpoint,
                    tag=tag,
                    progress=False,
                )
            except FloatingPointError as error:
                raise FloatingPointError(f"Training diverged. Try a lower rate. {error}") from None
            bar.total = bar.n  # Stopping early is finishing.
        return history


def earlier_run(checkpoint: PathLike | None) -> tuple[bool, str | None]:
    """Whether the checkpoint, if it exists, is of a plain network; and its tag."""
    if checkpoint is None or not Path(checkpoint).exists():
        return False, None
    with read_archive(checkpoint, "checkpoint") as (description, arrays):
        tag = description["run"] and description["run"]["history"]["tag"]
        return "weights/standardize.offset" in arrays, tag or None


def default_settings(
    rows: int, layers: list[int], epochs: int, *, smallest_batch: int, dropout: float
) -> Settings:
    """The batch size is the power of two nearest to the square root of the rows."""
    size = min(max(2 ** round(math.log2(rows) / 2), smallest_batch), 512)
    patience = max(epochs // 10, 6)
    return Settings(layers, epochs, rate=3e-3, batch_size=size, patience=patience, dropout=dropout)


def in_units(schema: Schema) -> nn.Rescale:
    """The layer from standardised outputs to the targets' own units."""
    outputs = schema.outputs
    offsets, scales = [t.mean / t.spread for t in outputs], [t.spread for t in outputs]
    return nn.Rescale(offsets, scales, name="units")


def _fingerprint(settings: Any, arrays: Sequence[Array]) -> str:
    digest = hashlib.sha256(json.dumps(settings).encode())
    for array in arrays:
        digest.update(array.data)
    return digest.hexdigest()
