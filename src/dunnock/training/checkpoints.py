"""Everything that training has changed, as a description and named arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dunnock.graph.types import Array
from dunnock.nn.store import Store
from dunnock.ops.random import random_seed
from dunnock.runtime.interrupts import uninterrupted
from dunnock.training.identity import identity, require_same
from dunnock.training.run import Run, saved_count, under
from dunnock.training.stepper import Stepper


def _stores(stepper: Stepper) -> dict[str, Store]:
    return {
        "weights": stepper.model._weights,
        "optimizer": stepper.updater.state,
        "counters": stepper.counters,
    }


def capture(
    stepper: Stepper, run: Run | None, *, probed: bool = True
) -> tuple[dict[str, Any], dict[str, Array]]:
    model = identity(stepper.model._blueprint, probed=probed)
    with stepper._turn, stepper.lock:
        groups = {name: store.get() for name, store in _stores(stepper).items()}
        progress, groups["run"] = run.saved() if run else (None, {})
        groups["pending"], taken = stepper._pending, stepper._taken
    description = {
        "gradients taken": taken,
        "model": model,
        "seed": stepper.model.seed,
        "run": progress,
    }
    arrays = {f"{group}/{name}": x for group, each in groups.items() for name, x in each.items()}
    return description, arrays


def restore(
    stepper: Stepper, description: Mapping[str, Any], arrays: Mapping[str, Array]
) -> Run | None:
    """Put a checkpoint's state in place or, if any of it doesn't fit, none of it."""
    require_same(stepper.model._blueprint, description["model"])
    groups = {name: under(name + "/", arrays) for name in _stores(stepper)}
    for name, store in _stores(stepper).items():
        ours, theirs = (
            {n: f"{x.shape} of {x.dtype}" for n, x in each.items()}
            for each in (store.arrays, groups[name])
        )
        if wrong := [n for n in ours | theirs if ours.get(n) != theirs.get(n)]:
            raise ValueError(
                f"It is from another model or optimizer: in its {name}, {wrong[0]!r} has shape "
                f"{theirs.get(wrong[0])}, where this trainer has {ours.get(wrong[0])}."
            )
    saved_count(groups["optimizer"]["updates"].item())
    saved, weights = description["run"], stepper.model._weights
    run = Run.from_saved(saved, under("run/", arrays), weights) if saved else None
    seed = random_seed(description["seed"])
    # Between `gradient` and `apply_gradient`, these wait to become the running statistics.
    pending = stepper.model._weights.checked(under("pending/", arrays))
    taken = int(description.get("gradients taken", 0))
    with stepper._turn, stepper.lock, uninterrupted():
        for name, store in _stores(stepper).items():
            store.set(groups[name])
        stepper.model._reseed(seed)
        stepper._pending, stepper._taken = pending, taken
    return run
