"""Checkpoints of the models that 0.2.0 imported from ONNX.

It trained every initialiser and no Constant node, where a tensor's use now decides. So its
checkpoints may lack weights, and may have an optimizer's state for tensors that are now fixed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping

import numpy as np

from dunnock.graph.node import Graph
from dunnock.graph.rewrite import substitute
from dunnock.graph.types import Array
from dunnock.model.state import ModelState
from dunnock.network import scaling
from dunnock.network.blueprint import Blueprint, Weight
from dunnock.ops import leaves
from dunnock.training.checkpoints.contents import Saved, grouped
from dunnock.training.checkpoints.identity import WEIGHTS_BY_USE, require_same_network


def upgraded(saved: Saved, model: ModelState, own_state: Callable[[], Saved]) -> Saved:
    """`saved` with today's weights, if its probe shows that it is of this network. Else as it is.

    The weights that it lacks keep their values, and start with a fresh optimizer state.
    """
    identity, blueprint = saved.description.get("model", {}), model.blueprint
    if WEIGHTS_BY_USE in identity or not identity.get("response"):
        return saved
    held, fixed = saved.group("weights"), _fixed_weights(blueprint)
    added = {name: np.array(x) for name, x in model.weights.arrays.items() if name not in held}
    if not added and not fixed:
        return saved
    # Layers are named after their weights, so only the outputs can be compared.
    outputs = identity["response"][-len(blueprint.output_nodes) :]
    unprobed = {k: v for k, v in identity.items() if k not in ("layers", "layer names", "response")}
    try:
        require_same_network(_as_before(blueprint, added, fixed), unprobed | {"response": outputs})
    except ValueError:
        return saved

    def is_state_of(names: Collection[str], key: str) -> bool:
        return key.removeprefix("optimizer/").rpartition("/")[0] in names

    arrays = {key: x for key, x in saved.arrays.items() if not is_state_of(fixed, key)}
    arrays |= grouped(weights=added)
    if saved.group("run/best"):
        arrays |= grouped(run=grouped(best=added))
    for key, x in own_state().arrays.items():
        if is_state_of(added, key):
            arrays[key] = np.array(x)
        elif key == "solution":  # Hessian-free's warm start, a flat vector of the trained weights.
            arrays[key] = np.zeros_like(x)
    return Saved({**saved.description, "model": unprobed}, arrays)


def _fixed_weights(blueprint: Blueprint) -> set[str]:
    """Those that aren't trained, and are neither running statistics nor a scaling."""
    running = {leaf for leaf, _ in blueprint.graph.updates}
    ports = (port for side in ("input", "output") for port in scaling.ports(blueprint, side))
    fixed = {w.name for w in blueprint.weights if not w.trainable}
    fixed -= {name for port in ports for name in port.weights}
    return {name for name in fixed if blueprint.weight_nodes[name] not in running}


def _as_before(
    blueprint: Blueprint, constants: Mapping[str, Array], trained: Collection[str]
) -> Blueprint:
    nodes = blueprint.weight_nodes
    values = {nodes[name]: leaves.constant(x, x.dtype).node for name, x in constants.items()}
    graph = Graph(
        tuple(node for node in blueprint.graph.inputs if node not in values),
        tuple(substitute(blueprint.output_nodes, values)),
    )
    kept = (w for w in blueprint.weights if w.name not in constants)
    weights = tuple(Weight(w.name, w.trainable or w.name in trained) for w in kept)
    return dataclasses.replace(blueprint, graph=graph, weights=weights, layers=())
