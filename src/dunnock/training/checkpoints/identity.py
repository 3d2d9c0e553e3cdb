"""Telling one network from another, however a release names its classes or builds its graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dunnock.graph.types import Steps, require
from dunnock.network.blueprint import Blueprint
from dunnock.network.names import places, require_same_order
from dunnock.ops.leaves import Constant
from dunnock.system.version import VERSION
from dunnock.training.checkpoints.probe import LONGEST_PROBE, SHORTEST_PROBE, probe_length, response

_TOLERANCE = 1e-6
WEIGHTS_BY_USE = "weights by use"  # The checkpoints that lack this key may need `upgraded`.


def identity(blueprint: Blueprint, *, probed: bool) -> dict[str, Any]:
    """The network's outline and, if `probed`, its response to fixed inputs and weights."""
    steps = probe_length(blueprint)
    return {
        "dtype": blueprint.dtype,
        "input shapes": [list(node.type.row_shape) for node in blueprint.input_nodes],
        "sequence inputs": [isinstance(node.rows, Steps) for node in blueprint.input_nodes],
        "layer names": list(blueprint.layer_nodes),
        "made": places(blueprint.weight_nodes),
        "release": VERSION,
        WEIGHTS_BY_USE: True,
        "steps": steps,
        "response": response(blueprint, steps) if probed else [],
    }


def require_same_network(blueprint: Blueprint, saved: Mapping[str, Any]) -> None:
    """Raise if `saved` is the identity of another network. What it leaves out is not compared."""
    ours = identity(blueprint, probed=False)
    for what in ("dtype", "input shapes", "sequence inputs"):
        if (theirs := saved.get(what, ours[what])) != ours[what]:
            raise ValueError(
                f"It is from another model, with the {what} {theirs} and not {ours[what]}."
            )
    shapes = {name: node.shape for name, node in blueprint.weight_nodes.items()}
    require_same_order(shapes, saved.get("made", {}))
    if difference := _difference(blueprint, saved):
        raise ValueError(f"It is from another model: {difference}")


def _difference(blueprint: Blueprint, saved: Mapping[str, Any]) -> str | None:
    ours = list(blueprint.layer_nodes)
    # 0.1.0 listed each layer with its class, and probed with the shortest sequences.
    theirs = (
        [name for name, _ in saved["layers"]]
        if "layers" in saved
        else saved.get("layer names", ours)
    )
    if theirs != ours:
        return f"it has the layers {theirs} and not {ours}."
    steps = saved.get("steps", SHORTEST_PROBE)
    require(type(steps) is int and 0 < steps <= LONGEST_PROBE, f"Its probe has {steps!r} steps.")
    if not saved.get("response") or not (own := response(blueprint, steps)):
        return None
    names = [f"its layer {name!r}" for name in ours] + ["its output"] * len(blueprint.output_nodes)
    if len(saved["response"]) != len(names):
        return "it has another number of outputs."
    for name, here, there in zip(names, own, saved["response"], strict=True):
        if not np.allclose(here, there, rtol=0, atol=_TOLERANCE * max(here[0], 1e-3)):
            return (
                f"from the same inputs and weights, {name} gives other values. Look there or "
                "before it for another activation or setting."
            )
    return None


def constants_of(blueprint: Blueprint) -> dict[str, str]:
    """The network's own numbers, such as dropout rates. Another release may write others."""
    ops = (node.op for node in blueprint.graph.nodes)
    scalars = (op.array for op in ops if isinstance(op, Constant) and op.type.row_size == 1)
    numbers = sorted({f"{x.item():.6g}" for x in scalars if x.dtype.kind == "f"})
    return {f"network's constants (in {VERSION})": ", ".join(numbers)}
