"""Where a step's NaN or infinity began.

The evaluator runs the step again, and tracks for each such value the op that first produced it.
Only one that reaches a failed check is named, so a harmless one, such as a masked logit, isn't.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph, Node, ancestors
from dunnock.graph.types import FLOATS, Array, Rows, Samples, Steps
from dunnock.network.blueprint import Blueprint
from dunnock.ops.control import Check, LocatedError
from dunnock.ops.elementwise import Pointwise, Where
from dunnock.ops.leaves import Constant
from dunnock.ops.scan import Result
from dunnock.runtime.function import Fed, Function
from dunnock.runtime.variables import Variables
from dunnock.training.problem import Problem

_ADVICE = "Look for huge values in the data, or try a lower rate or clip_norm"
_WORDS = {"contract": "a product", "result": "a loop over time", "sum": "a sum"}


class NotFiniteError(LocatedError, FloatingPointError):
    """A step's NaN or infinity, and the sample in which it began."""


@dataclasses.dataclass(frozen=True)
class _Blame:
    source: Node
    has_nan: bool
    sample: int | None = None
    step: int | None = None

    @property
    def is_meant(self) -> bool:
        """Whether it is an infinity that the code spells out, as a mask does."""
        return isinstance(self.source.op, Constant) and not self.has_nan


def explained(
    error: FloatingPointError,
    function: Function,
    fed: Fed,
    stores: Mapping[str, Variables],
    problem: Problem,
) -> NotFiniteError:
    """The error of a call, with its cause. `stores` have the variables that it may name."""
    with problem.group.sharing_errors():
        signature, batch, arrays = fed
        batch.first, found = problem.group.offset(batch.samples), None
        if batch.samples or not any(field.type.rows for field in signature.fields):
            graph = function.variant(signature, batch).graph
            names = {x: field.name for x, field in zip(graph.inputs, signature.fields, strict=True)}
            for kind, store in stores.items():
                names |= {x.node: f"{kind} {name!r}" for name, x in store.tensors.items()}
            blame, written = _first_blame(graph, batch, arrays)
            if blame:
                place = _place(blame, names, written, problem.model.internals.blueprint)
                found = f"{error} {place}", blame.sample, blame.step
        # Each rank has looked at its own samples.
        found = next(filter(None, problem.group.all_gather_objects(found)), None)
    return NotFiniteError(*found) if found else NotFiniteError(f"{error} {_ADVICE}")


def _place(blame: _Blame, names: Mapping[Node, str], written: Node | None, net: Blueprint) -> str:
    source, value = blame.source, "NaN" if blame.has_nan else "an infinity"
    if not source.inputs:
        return f"There is {value} in {names.get(source, 'a constant or an earlier result')}"
    origin = source.origin.removesuffix(", gradient")
    work = _WORDS.get(source.op.name) or f"`{getattr(source.op, 'function', source.op.name)}`"
    kinds = {layer.name: layer.kind for layer in net.layers}
    if origin in kinds:  # A function between two layers counts as a part of the second.
        part = f"the {kinds[origin]} layer {origin!r} or the functions just before it"
    elif origin == "output":
        part = "the network" + (f", after the layer {list(kinds)[-1]!r}" if kinds else "")
    elif origin == "update" and written and written in names:
        return f"Try a lower rate or clip_norm: {work} gave {value} for {names[written]}"
    else:
        part = f"the {origin or 'step'}"
    way = "forward" if origin == source.origin else "backward"
    return f"It began in the {way} pass, where {work} gave {value} in {part}"


def _first_blame(
    graph: Graph, batch: Batch, arguments: Sequence[Array]
) -> tuple[_Blame | None, Node | None]:
    """Why the first check or output failed, and the first variable whose update isn't finite."""
    values: dict[Node, Any] = dict(zip(graph.inputs, arguments, strict=True))
    blames: dict[Node, _Blame] = {}
    found = None
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            operands = [values[operand] for operand in node.inputs]
            if isinstance(node.op, Check):
                values[node] = operands[0]
                if node.op.numeric and not found and not operands[1].all():
                    tested = ancestors(node.inputs[1:], stop=blames)
                    found = _worst([blames[x] for x in tested if x in blames])
            elif node not in values:
                value = node.op.evaluate(batch, *operands)
                values[node] = value if node.type.parts else np.asarray(value, node.dtype)
            if node.dtype in FLOATS and not np.isfinite(values[node]).all():
                blames[node] = _blame(node, values[node], operands, blames, batch)
            for operand in node.inputs:
                if graph.users[operand][-1] is node:
                    values[operand] = None
    written = next((leaf for leaf, value in graph.updates if value in blames), None)
    return found or _worst([blames[y] for y in graph.outputs if y in blames]), written


def _blame(
    node: Node, value: Array, operands: list[Array], blames: Mapping[Node, _Blame], batch: Batch
) -> _Blame:
    has_nan = bool(np.isnan(value).any())
    bad = np.isnan(value) if has_nan else np.isinf(value)
    first = np.unravel_index(bad.argmax(), bad.shape)
    sources = list(node.inputs[0].inputs if isinstance(node.op, Result) else node.inputs)
    if isinstance(node.op, Where):
        sources = [sources[1 if operands[0][first] else 2]]
    elif isinstance(node.op, Pointwise):
        sources = [
            x for x, each in zip(sources, operands, strict=True) if not np.isfinite(each[first])
        ]
    blame = _worst([blames[x] for x in sources if x in blames])
    if blame is None or (blame.is_meant and has_nan):
        blame = _Blame(node, has_nan)
    rows: Rows | None = node.rows
    if not isinstance(rows, Samples | Steps) or not (blame.source.rows or blame.is_meant):
        return blame
    # The sample that was blamed may have been masked since.
    samples = batch.first + batch.owners(rows)
    if blame.sample in samples[~np.isfinite(value).reshape(len(value), -1).all(1)]:
        return blame
    step = int(batch.times(rows)[first[0]]) if isinstance(rows, Steps) else None
    return dataclasses.replace(blame, sample=int(samples[first[0]]), step=step)


def _worst(blames: list[_Blame]) -> _Blame | None:
    return min(blames, key=lambda blame: (blame.is_meant, not blame.has_nan), default=None)
