"""What `train` says of its split, and scores as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dunnock.tables.targets import BASELINE
from dunnock.tables.wording import counted

_METRICS = {
    "accuracy": "accuracy {:.2%}",
    "balanced_accuracy": "balanced accuracy {:.2%}",
    "roc_auc": "ROC AUC {:.4f}",
    "log_loss": "log loss {:.4f}",
    "rmse": "RMSE {:.6g}",
    "mae": "mean absolute error {:.6g}",
    "r2": "R^2 {:.4f}",
}


def report(run: Mapping[str, Any]) -> Iterator[str]:
    """The lines about a model's held-out rows, from its metadata."""
    split, count = run.get("split", {}), run["validation_rows"]
    group, time = split.get("group"), split.get("time")
    if repeated := split.get("repeated_rows"):
        yield f"The split keeps {counted(repeated, 'repeated row')} with the rows that they repeat."
    rows = f"held-out rows, the latest by {time!r}" if time else "held-out rows"
    rows += f", of new groups in {group!r}" if group else ""
    if time or "seen_groups" in run:
        yield f"On {count:,} {rows}, by a second run that left them out:"
    else:
        scorer = " each by the member that held it out," if run.get("cross_validated") else ""
        yield f"On {count:,} {rows},{scorer} after epoch {run['best_epoch']} of {run['epochs']}:"
    yield from scores(run["validation"])
    if "seen_groups" in run:
        yield "On held-out rows of groups that it has seen:"
        yield from scores(run["seen_groups"])


def scores(metrics: Mapping[str, Mapping[str, float]]) -> Iterator[str]:
    for target, found in metrics.items():
        yield f"{target}: {_listed(found, '')}"
        if baseline := _listed(found, BASELINE):
            guess = "the commonest class" if "accuracy" in found else "the mean"
            yield f"  always guessing {guess}: {baseline}"


def _listed(found: Mapping[str, float], prefix: str) -> str:
    forms = {prefix + name: form for name, form in _METRICS.items()}
    return ", ".join(form.format(found[name]) for name, form in forms.items() if name in found)
