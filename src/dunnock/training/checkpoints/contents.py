"""What a checkpoint holds: a JSON description, and arrays in groups such as "weights/".

The model, its seed and the progress of `fit` are common to all trainers. Each adds its own state.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dunnock.graph.types import Array, require
from dunnock.model.state import ModelState
from dunnock.ops.random import random_seed
from dunnock.runtime.variables import Variables
from dunnock.system.interrupts import uninterrupted
from dunnock.training.checkpoints.identity import identity, require_same_network
from dunnock.training.fit.history import history_as_json, history_from_json
from dunnock.training.fit.run import Run
from dunnock.training.metrics.tallies import SKIPPED, Tally, Totals


class Saved(NamedTuple):
    description: Mapping[str, Any]
    arrays: Mapping[str, Array]

    def group(self, name: str) -> dict[str, Array]:
        prefix, arrays = f"{name}/", self.arrays.items()
        return {key.removeprefix(prefix): x for key, x in arrays if key.startswith(prefix)}


def grouped(**groups: Mapping[str, Array]) -> dict[str, Array]:
    return {f"{group}/{name}": x for group, each in groups.items() for name, x in each.items()}


def capture(model: ModelState, run: Run | None, own: Saved, *, probed: bool) -> Saved:
    """A trainer's `own` state, with the common parts. Arrays are not copied, so hold the locks."""
    description: dict[str, Any] = {
        "model": identity(model.blueprint, probed=probed),
        "seed": model.seed,
        "draws": model.draws.calls,
        "run": None,
    }
    arrays = grouped(weights=model.weights.arrays) | dict(own.arrays)
    if run:
        description["run"] = {
            "settings": run.settings,
            "history": history_as_json(run.history),
            "epoch_start": run.epoch_start,
            "best_loss": run.best_loss,
            "data": run.data,
            "calls": run.calls,
        }
        rows, terms = run.totals.get()
        arrays |= grouped(run={"totals": rows} | grouped(best=run.best_weights))
        if terms:
            description["run"]["terms"] = {name: x.tolist() for name, x in terms.items()}
    return Saved({**own.description, **description}, {n: np.asarray(x) for n, x in arrays.items()})


class Restorer(NamedTuple):
    """A saved state that is known to fit, with its run and its seed."""

    run: Run | None
    seed: int
    restore: Callable[[], None]


def restorer(model: ModelState, saved: Saved, restore_own: Callable[[], None]) -> Restorer:
    """Check the common parts, and give the means to put them in place with the trainer's own."""
    require_same_arrays("weights", model.weights.arrays, saved.group("weights"))
    require_same_network(model.blueprint, saved.description.get("model", {}))
    run = _run_from(saved, model.weights) if saved.description["run"] else None
    seed, draws = random_seed(saved.description["seed"]), saved.description.get("draws", 0)
    require(type(draws) is int and abs(draws) <= 2**31, f"It has {draws!r} where a count belongs.")

    def restore() -> None:
        with uninterrupted():
            model.weights.set(saved.group("weights"))
            model.reseed(seed)
            model.draws.calls = draws
            restore_own()

    return Restorer(run, seed, restore)


def require_same_arrays(what: str, ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> None:
    own, found = (
        {n: f"{x.shape} of {x.dtype}" for n, x in each.items()} for each in (ours, theirs)
    )
    if wrong := [name for name in own | found if own.get(name) != found.get(name)]:
        listed = "; ".join(
            f"{name!r} has shape {found.get(name)}, where this trainer has {own.get(name)}"
            for name in wrong
        )
        raise ValueError(f"It is from another model or optimizer: in its {what}, {listed}.")


def saved_count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"It has {value!r} where a count belongs.")
    return value


def _run_from(saved: Saved, weights: Variables) -> Run:
    description = saved.description["run"]
    settings, rows = dict(description["settings"]), saved.arrays["run/totals"]
    terms = {name: np.array(x, float) for name, x in dict(description.get("terms", {})).items()}
    run = Run(
        settings,
        history_from_json(description["history"]),
        saved_count(description["epoch_start"]),
        Totals(settings["metrics"], weights.lock),
        float(description["best_loss"]),
        weights.checked(saved.group("run/best")),
        dict(description.get("data", {})),
        [dict(call) for call in description.get("calls", ())],
    )
    names = settings["metrics"]
    if (
        rows.shape != (len(names), 2)
        or rows.dtype != "float64"
        or any(x.shape != (2,) for x in terms.values())
        or not all(0 <= count < 2**63 for count in rows[:, 1])
        or ("skipped" in names and not 0 <= rows[SKIPPED] < 2**63)
        or (run.best_weights and run.best_weights.keys() != weights.arrays.keys())
    ):
        raise ValueError("Its record of the run is damaged.")
    run.totals.add(Tally(rows, terms))
    return run
