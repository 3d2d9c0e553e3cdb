"""A cheap proof, before anything is written, that an update leaves every value finite.

Testing the new weights and state would take a second pass over them all. Instead the rules run
once more on intervals, from the size of the gradient, which a step measures anyway. The state's
intervals are carried from step to step. Where the proof fails, the step tests each value after all.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from dunnock.graph.node import Node, ancestors
from dunnock.graph.rewrite import substitute
from dunnock.ops import leaves, shapes
from dunnock.ops.leaves import Variable
from dunnock.ops.tensor import Tensor
from dunnock.runtime.variables import Variables
from dunnock.training.optim.intervals import Interval, UnboundedError, intervals

Updates = list[tuple[Tensor, Tensor]]

# After a false alarm, this many steps test each value before the proof is tried again.
_STEPS_WITHOUT_PROOF = 256


@dataclass(frozen=True)
class TracedRules:
    """What an optimizer's rules make of a placeholder for one weight's gradient."""

    gradient: Tensor
    weight: Tensor
    change: Tensor  # What the weight falls by.
    states: Updates  # (old, new) for each state that the rules use, even if they don't change it.

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ancestors(x.node for x in (self.change, *(x for pair in self.states for x in pair)))

    def structure(self) -> Hashable:
        """Equal for two weights whose rules compute the same function of their elements."""
        own = [self.gradient, self.weight, *(old for old, _ in self.states)]
        roles = {x.node: role for role, x in enumerate(own)}
        numbers = {node: number for number, node in enumerate(self.nodes)}

        def described(node: Node) -> Hashable:
            if node in roles or isinstance(node.op, shapes.Broadcast):
                return roles.get(node)
            return node.op if not node.inputs else (node.op, _reduced_size(node))

        wiring = [(described(node), *map(numbers.get, node.inputs)) for node in self.nodes]
        return *wiring, numbers[self.change.node], *(numbers[new.node] for _, new in self.states)


def _reduced_size(node: Node) -> int:
    return node.inputs[0].type.row_size // max(node.type.row_size, 1)


class UpdateBound:
    """`is_ready` says whether the intervals hold the state, so that `proof` can be relied on."""

    def __init__(self, rules: Mapping[str, TracedRules], variables: Variables, dtype: str) -> None:
        self.is_ready, self._wait = False, 0
        self._variables, self._dtype = variables, dtype
        self._size = leaves.placeholder(leaves.zeros((), dtype).type)
        self._weights = [each.weight for each in rules.values() if each.weight.node in each.nodes]
        alike: dict[Hashable, list[TracedRules]] = {}
        for each in rules.values():
            alike.setdefault(each.structure(), []).append(each)
        self._states: dict[str, list[Tensor]] = {}  # The states that each interval bounds.
        self._tested: list[Tensor] = []
        self._updates: Updates = []
        try:
            for number, group in enumerate(alike.values()):
                self._add(str(number), group)
        except UnboundedError:
            self.give_up()

    def _add(self, name: str, group: list[TracedRules]) -> None:
        rules, sized = group[0], Interval(-self._size, self._size)
        given = {rules.gradient.node: sized, rules.weight.node: sized}
        for number, (old, _) in enumerate(rules.states):
            key = f"{name}/{number}"
            self._states[key] = [each.states[number][0] for each in group]
            ends = (self._variables.add(f"{key}/{end}", 0, self._dtype) for end in Interval._fields)
            given[old.node] = Interval(*ends)
        found = intervals([rules.change.node, *(new.node for _, new in rules.states)], given)
        for old, new in rules.states:
            self._updates += zip(given[old.node], found[new.node], strict=True)
        # A change below half an ulp of the largest float can't make a finite weight overflow.
        margin = 4 / float(np.finfo(self._dtype).eps)
        self._tested += [end.astype(self._dtype) * margin for end in found[rules.change.node]]
        self._tested += {end.node: end for each in found.values() for end in each}.values()

    def proof(self, gradient_size: Tensor) -> tuple[Tensor, Updates]:
        """A number that is finite only if the update is, and the state's next intervals."""
        size = sum((abs(weight).sum() for weight in self._weights), gradient_size)
        tested = functools.reduce(operator.add, (x.astype(self._dtype) for x in self._tested), size)
        roots = [tested.node, *(new.node for _, new in self._updates)]
        first, *others = map(Tensor, substitute(roots, {self._size.node: size.node}))
        return first, [(old, new) for (old, _), new in zip(self._updates, others, strict=True)]

    def prepare(self) -> bool:
        """Measure the state if that is due, and say whether the next step should try the proof."""
        if not self.is_ready:
            self._wait -= 1
            if self._wait < 0:
                self._measure()
        return self.is_ready

    def forget(self) -> None:
        """Invalidate the intervals, since the state was written by other code than the proof's."""
        self.is_ready = False

    def postpone(self) -> None:
        self.is_ready, self._wait = False, _STEPS_WITHOUT_PROOF

    def give_up(self) -> None:
        self.is_ready, self._wait = False, 2**63

    def _measure(self) -> None:
        for key, states in self._states.items():
            ops = [state.node.op for state in states]
            arrays = [
                op.storage.array for op in ops if isinstance(op, Variable) and op.storage.array.size
            ]
            self._variables.arrays[f"{key}/low"][...] = np.min([x.min() for x in arrays] or 0)
            self._variables.arrays[f"{key}/high"][...] = np.max([x.max() for x in arrays] or 0)
        self.is_ready = True
