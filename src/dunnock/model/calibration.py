"""Quantising a model: ranges and factors from data, and then a test of the result on that data."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dunnock.data.fields import Data, count_samples
from dunnock.graph.node import Graph, Node
from dunnock.graph.types import FLOATS, Array
from dunnock.model.inference import Inference
from dunnock.model.state import ModelState
from dunnock.network.apply import apply_network
from dunnock.network.blueprint import Blueprint, Record
from dunnock.network.quantizing import qdq
from dunnock.network.quantizing.balancing import choose_factors, find_regions
from dunnock.network.quantizing.plan import Plan
from dunnock.network.quantizing.ranges import Channels, ChannelSizes, Histogram, ordinary_rows
from dunnock.ops.match import softmax_of, without_marks
from dunnock.ops.quantization import grid_for

# Limits on the RMS error of the outputs, relative to their standard deviation.
_RUINOUS_ALONE = 0.08  # A unit that causes this much by itself stays in float.
_RUINOUS_IN_ALL = 0.2  # So do the worst of the others, until all together cause less than this.
_HARMLESS = 0.01  # What a fixed transform may cause. It is seldom where the size or time goes.
_MOST_SAMPLES, _SAMPLES_FOR_EACH_UNIT = 128, 16


def quantize(inference: Inference, record: Record, x: Any, keep: Iterable[str]) -> Record:
    if record.blueprint.is_quantized:
        raise ValueError("This model is already quantised. Quantise the float one instead.")
    plan, data = Plan(record, keep), inference.calibration_data(x)
    calibration = _calibrate(inference, plan, data)
    floats = _ruinous_units(plan, calibration, data, inference.backend)
    if floats.issuperset([*map(plan.point_of, plan.products.values()), *plan.tables]):
        message = "int8 would ruin every layer on this calibration data, so all stay in float."
        warnings.warn(message, stacklevel=3)
        return record
    return qdq.quantized(plan, calibration, floats)


def _calibrate(inference: Inference, plan: Plan, data: Sequence[Data]) -> qdq.Calibration:
    """One pass over the data balances the channels, and a second chooses the ranges."""
    blueprint, regions = plan.record.blueprint, find_regions(plan)
    inputs = [node for node in plan.graph.inputs[: len(data)] if node.dtype in FLOATS]
    watched = tuple(dict.fromkeys([*inputs, *plan.points])) or plan.graph.outputs[:1]
    graph, numbers = Graph(plan.graph.inputs, watched), tuple(range(len(watched)))
    probe = Blueprint(graph, blueprint.dtype, blueprint.inputs, numbers, blueprint.weights)
    weights = inference.weights.tensors
    run = inference.in_parts(lambda xs: apply_network(probe, xs, weights, training=False).output)

    def activations() -> Iterator[tuple[Node, Array]]:
        for part in run(data):
            yield from ((node, x) for node, x in zip(watched, part, strict=True) if x.size)

    channels = {node: each for region in regions for node, each in region.members.items()}
    sizes = {point: ChannelSizes(channels.get(point, Channels())) for point in plan.points}
    unseen = set(watched)
    for node, x in activations():
        unseen.discard(node)
        if not np.isfinite([x.min(), x.max()]).all():
            where = "holds" if node in inputs else f"makes {node.origin!r} give"
            raise ValueError(f"The calibration data {where} NaN or infinity.")
        if node in sizes:
            sizes[node].add(x)
    if unseen:
        raise ValueError("The calibration data is empty, or its sequences are too short.")

    factors = {r: each for r in regions if (each := choose_factors(plan, r, sizes)) is not None}
    by_node = {node: each for region, each in factors.items() for node in region.members}
    histograms = {
        point: Histogram(each, by_node.get(point, np.ones(1)), point.dtype)
        for point, each in sizes.items()
    }
    for node, x in activations():
        if node in histograms:
            histograms[node].add(x)
    grids = {point: grid_for(*each.best_range()) for point, each in histograms.items()}
    return qdq.Calibration(grids, factors)


def _ruinous_units(
    plan: Plan, calibration: qdq.Calibration, data: Sequence[Data], backend: str
) -> set[Node]:
    """The units to leave in float. Each is tried alone only if all together do harm."""
    outputs = plan.graph.outputs[: len(plan.record.blueprint.output_nodes)]
    state = ModelState(qdq.simulation(plan, calibration, _scores(outputs) or outputs), backend)
    if qdq.SWITCHES not in state.weights.arrays:  # No output depends on a unit.
        return set()
    run = state.inference.in_parts(lambda inputs: state.inference.apply(inputs).output)

    def error_on(most: int) -> Callable[[Collection[Node]], float]:
        """The error on at most so many samples, as a function of the units that are rounded."""
        step = -(-count_samples(state.inference.fields, data) // most)
        some = [x[::step] for x in data]

        def results(rounded: Collection[Node]) -> list[Array]:
            state.weights.set({qdq.SWITCHES: [unit in rounded for unit in plan.units]})
            return [
                np.concatenate([*map(np.atleast_1d, ys)]) for ys in zip(*run(some), strict=True)
            ]

        exact = results(())
        return lambda rounded: max(map(_error, results(rounded), exact))

    error_of, rounded = error_on(_MOST_SAMPLES), set(plan.units)
    rounded -= {unit for unit in plan.fixed_transforms() if error_of([unit]) > _HARMLESS}
    if (error := error_of(rounded)) > _RUINOUS_ALONE:
        quick = error_on(_SAMPLES_FOR_EACH_UNIT)
        alone = {unit: quick([unit]) for unit in plan.units if unit in rounded}
        if ruinous := {unit for unit in alone if alone[unit] > _RUINOUS_ALONE}:
            error = error_of(rounded := rounded - ruinous)
        worst_last = sorted((unit for unit in alone if unit in rounded), key=alone.__getitem__)
        while error > _RUINOUS_IN_ALL and worst_last:
            rounded.remove(worst_last.pop())
            error = error_of(rounded)
    return set(plan.units) - rounded


def _scores(outputs: Iterable[Node]) -> list[Node]:
    """The outputs, but for a class or a softmax the scores behind it, which change smoothly."""
    pending, seen, scores = list(outputs), set(), []
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node.dtype not in FLOATS:
            pending += node.inputs
        elif node.inputs:
            found = softmax_of(without_marks(node))
            scores.append(found[0] if found else node)
    return scores


def _error(actual: Array, exact: Array) -> float:
    """The RMS error over the spread of the exact values, without the rows that err the most."""
    if not exact.size:
        return 0.0
    finite = np.isfinite(exact)
    actual, exact = (np.where(finite, y, 0.0).reshape(len(y), -1) for y in (actual, exact))
    with np.errstate(over="ignore"):
        errors = np.square(actual - exact, dtype="float64").mean(1)
    ordinary = errors.argsort()[: ordinary_rows(len(errors))]
    values = exact[ordinary].astype("float64")
    # Outputs that barely vary are held to their size instead.
    spread = max(values.var(), np.square(values).mean() * (0.01 if values.size > 1 else 1), 1e-300)
    error = math.sqrt(errors[ordinary].mean() / spread)
    return math.inf if math.isnan(error) else error
