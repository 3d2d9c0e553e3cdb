"""Pictures of a run. Each function gives a matplotlib figure, and saves it if given a path."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dunnock.system.extras import optional
from dunnock.system.files import PathLike, write_atomically
from dunnock.system.pickling import publish
from dunnock.training.diagnostics.inspection import QUANTITIES

__all__ = ["confusion", "history", "layers"]

_HELD_OUT = "validation_"
_MOST_ANNOTATED_CLASSES = 20


@contextlib.contextmanager
def _figure(path: PathLike | None, size: tuple[float, float], title: str | None) -> Iterator[Any]:
    # Names are the user's text, so a dollar sign in one is not mathematics.
    with optional("matplotlib", extra="plot").rc_context({"text.parse_math": False}):
        pyplot = None if path else optional("matplotlib.pyplot", extra="plot")
        make = pyplot.figure if pyplot else optional("matplotlib.figure", extra="plot").Figure
        figure = make(figsize=size, layout="constrained")
        if title:
            figure.suptitle(title)
        yield figure
        if path:
            picture = io.BytesIO()
            figure.savefig(picture, format=Path(path).suffix[1:] or "png", dpi=120)
            write_atomically(path, picture.getvalue())
        elif pyplot and "inline" in pyplot.get_backend():
            pyplot.close(figure)  # A notebook shows the result, and would show an open figure too.


def _over_epochs(axes: Any) -> None:
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.grid(alpha=0.3)


def history(history: Any, path: PathLike | None = None) -> Any:
    """The loss and each metric by epoch, on the training and the validation data."""
    if not history.epochs:
        raise ValueError("The history has no epochs to plot.")
    names = list(dict.fromkeys(name.removeprefix(_HELD_OUT) for name in history))
    epochs = np.arange(history.epochs) + 1
    with _figure(path, (4.2 * len(names), 3.4), history.tag) as figure:
        for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
            for color, label, key in (
                ("C0", "training", name),
                ("C1", "validation", _HELD_OUT + name),
            ):
                if key in history:
                    axes.plot(epochs, history[key], ".-", color=color, label=label)
            axes.set(xlabel="epoch", ylabel=name.replace("_", " "))
            axes.legend()
            _over_epochs(axes)
    return figure


def layers(history: Any, path: PathLike | None = None) -> Any:
    """What `Trainer.inspector` recorded, by epoch: a row for each layer."""
    if not history.inspections:
        raise ValueError("Nothing was recorded. Pass on_epoch=trainer.inspector(x, y) to fit.")
    names = list(dict.fromkeys(name for each in history.inspections.values() for name in each))
    with _figure(path, (12, 1.7 * len(names) + 1), history.tag) as figure:
        grid = figure.subplots(len(names), len(QUANTITIES), sharex=True, squeeze=False)
        drawn = []
        for name, row in zip(names, grid, strict=True):
            row[0].set_ylabel(name)
            for quantity, axes in zip(QUANTITIES, row, strict=True):
                recorded = {
                    epoch: each[name][quantity]
                    for epoch, each in history.inspections.items()
                    if quantity in each.get(name, ())
                }
                if recorded:
                    drawn = _draw_spread(axes, list(recorded), np.array(list(recorded.values())))
                else:
                    axes.set_yticks([])
        for quantity, top, bottom in zip(QUANTITIES, grid[0], grid[-1], strict=True):
            top.set_title(quantity)
            bottom.set_xlabel("epoch")
        figure.legend(handles=drawn, loc="outside lower center", ncols=len(drawn), frameon=False)
    return figure


def _draw_spread(axes: Any, epochs: list[int], statistics: Any) -> list[Any]:
    low, mean, high, variance = statistics.T
    band = axes.fill_between(epochs, low, high, alpha=0.25, label="5th to 95th percentile")
    middle = axes.plot(epochs, mean, ".-", label="mean")
    right = axes.twinx()
    spread = right.plot(epochs, variance, "--", color="C3", label="variance (right axis)")
    right.tick_params(axis="y", colors="C3")
    right.set_ylim(bottom=0)
    for each in (axes, right):
        each.ticklabel_format(axis="y", scilimits=(-2, 3))
    _over_epochs(axes)
    return [band, *middle, *spread]


def confusion(
    matrix: Any,
    path: PathLike | None = None,
    *,
    classes: Sequence[Any] | None = None,
    title: str | None = None,
) -> Any:
    """A matrix from `dn.metrics.confusion_matrix`, shaded by each cell's share of its row."""
    matrix = np.asarray(matrix)
    names = [str(name) for name in (range(len(matrix)) if classes is None else classes)]
    if matrix.shape != (len(names),) * 2:
        raise ValueError(f"Expected a square matrix for {len(names)} classes, got {matrix.shape}.")
    shares = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    side = min(2.5 + 0.45 * len(names), 14)
    with _figure(path, (side + 1, side), title) as figure:
        axes = figure.subplots()
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        figure.colorbar(image, label="share of the true class", shrink=0.8)
        axes.set(xlabel="predicted", ylabel="true")
        if len(names) <= _MOST_ANNOTATED_CLASSES:
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
            axes.set_yticks(range(len(names)), names)
            for (row, column), count in np.ndenumerate(matrix):
                color = "white" if shares[row, column] > 0.5 else "black"
                axes.text(column, row, count or "", ha="center", va="center", color=color)
    return figure


publish("dunnock.plots", globals())
