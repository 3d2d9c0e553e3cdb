"""Copies of a layer, each with its own weights, run as one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dunnock.autodiff.batching import batched
from dunnock.graph import tree
from dunnock.graph.node import Node, between
from dunnock.graph.types import Array, Samples, positive, require
from dunnock.nn.init import initial_value
from dunnock.nn.layer import Collector, Layer, Wrapper, after_scans, collector_for
from dunnock.ops import arithmetic, control, leaves, random, scope, shapes
from dunnock.ops.loop import pass_axis
from dunnock.ops.sparse import SparseTake
from dunnock.ops.tensor import Operand, Tensor


class Ensemble(Wrapper):
    """`count` copies of a layer, each with its own weights, running statistics and random draws.

    All are given the same inputs. Outputs gain an axis of members after the rows. Weights keep
    their names, and gain that axis first.
    """

    def __init__(self, layer: Callable[..., Any], count: int) -> None:
        super().__init__(layer)
        self.count = positive(count, "The number of members")

    def forward(self, *inputs: Any, **options: Any) -> Any:
        member = _Member(collector_for(self), self.count)
        with member.collecting(), random.for_member(member.number, self.count):
            result = self.layer(*inputs, **options)
        # Work across the batch leaves a fixed first axis, which the members must still follow.
        result = tree.map(lambda y: shapes.with_leading(leaves.as_tensor(y), Samples()), result)
        return member.for_every(result)


class _Member(Collector):
    """Traces one member. Its weights are slices of those that the `outer` collector keeps."""

    def __init__(self, outer: Collector, count: int) -> None:
        vars(self).update(vars(outer))  # Layers are named and listed as they would be outside.
        self.outer, self._count = outer, count
        self._earlier_outputs, self._earlier_loops = set(outer.outputs), len(_closed_loops())
        self._mapped: dict[Node, Tensor] = {}
        self._slices: dict[tuple[int, str], Tensor] = {}
        self._updates: dict[tuple[int, str], tuple[Layer, Tensor]] = {}
        self.number = self.slice_of(leaves.Iota(count)())

    def slice_of(self, every: Tensor) -> Tensor:
        """One member's part of a tensor that has an axis of them."""
        one = leaves.placeholder(
            every.type.with_shape(shapes.replaced(every.shape, pass_axis(every)))
        )
        self._mapped[one.node] = every
        return one

    def weight(self, layer: Layer, name: str, shape: Any, init: Any, trainable: bool) -> Tensor:
        every = self.outer.weight(
            layer, name, (self._count, *shape), partial(_for_each, init), trainable
        )
        if (key := (id(layer), name)) not in self._slices:
            self._slices[key] = self.slice_of(every)
        if key in self._updates:
            return control.ByMode()(self._updates[key][1], self._slices[key])
        return self._slices[key]

    def update(self, layer: Layer, name: str, value: Operand) -> None:
        new = arithmetic.stop_gradient(leaves.asarray(value, float))
        if not scope.current().frozen:
            self._updates[id(layer), name] = layer, new

    def for_every(self, result: Any) -> Any:
        """The result for all the members. The layers' outputs and the updates follow it."""
        loops = _closed_loops()[self._earlier_loops :]
        self.leave_scans(loops)
        updates = [after_scans(new, loops) for _, new in self._updates.values()]
        listed = {n: y for n, (_, y) in self.outputs.items() if n not in self._earlier_outputs}
        roots = tree.leaves([result, updates, listed])
        varying = {*self._mapped, *between(self._mapped, (y.node for y in roots))}
        require(
            not any(isinstance(x.op, SparseTake) and x.inputs[0] in varying for x in varying),
            "An Ensemble updates its members' whole tables, so an Embedding in it can't be sparse.",
        )
        # A layer that is the same in every member keeps its one output, which the next one reads.
        wanted = result, updates, {name: y for name, y in listed.items() if y.node in varying}
        found = batched(tree.leaves(wanted), self._mapped, self._count)
        result, updates, listed = tree.refill(wanted, found)
        for name, y in listed.items():
            self.outputs[name] = self.outputs[name][0], y
        for ((_, name), (layer, _)), new in zip(self._updates.items(), updates, strict=True):
            self.outer.update(layer, name, new)
        return result


@contextlib.contextmanager
def outside_ensemble(layer: Layer) -> Iterator[Callable[[Tensor], Tensor]]:
    """In this block, weights get no axis of members. It yields `_Member.slice_of`."""
    member = collector_for(layer)
    assert isinstance(member, _Member)
    with member.outer.collecting():
        yield member.slice_of


def _for_each(init: Any, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.stack([initial_value(init, rng, shape[1:]) for _ in range(shape[0])])


def _closed_loops() -> list[dict[Node, Node]]:
    return scope.current().closed_loops
