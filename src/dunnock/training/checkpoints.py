"""Everything that training has changed, as a description and named arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dunnock.graph.types import Array
from dunnock.nn.store import Store
from dunnock.ops.random import random_seed
from dunnock.training.run import Run, saved_count, under
from dunnock.training.stepper import Stepper


def _stores(stepper: Stepper) -> dict[str, Store]:
    return {
        "weights": stepper.model._weights,
        "optimizer": stepper.updater.state,
        "counters": stepper.counters,
    }


def _outline(stepper: Stepper) -> dict[str, Any]:
    """What tells one network from another, without depending on how a release builds its graph."""
    blueprint = stepper.model._blueprint
    return {
        "dtype": blueprint.dtype,
        "input shapes": [list(node.type.row_shape) for node in blueprint.input_nodes],
        "layers": [[layer.name, layer.kind] for layer in blueprint.layers],
    }


def capture(stepper: Stepper, run: Run | None) -> tuple[dict[str, Any], dict[str, Array]]:
    with stepper.lock:
        groups = {name: store.get() for name, store in _stores(stepper).items()}
        progress, groups["run"] = run.saved() if run else (None, {})
    description = {"model": _outline(stepper), "seed": stepper.model.seed, "run": progress}
    arrays = {f"{group}/{name}": x for group, each in groups.items() for name, x in each.items()}
    return description, arrays


def restore(
    stepper: Stepper, description: Mapping[str, Any], arrays: Mapping[str, Array]
) -> Run | None:
    """Put a checkpoint's state in place or, if any of it doesn't fit, none of it."""
    for what, ours in _outline(stepper).items():
        if description["model"][what] != ours:
            theirs = description["model"][what]
            raise ValueError(f"It is from another model, with the {what} {theirs} and not {ours}.")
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
    with stepper.lock:
        for name, store in _stores(stepper).items():
            store.set(groups[name])
        stepper.model._reseed(seed)
        stepper.forget_gradients()
    return run
