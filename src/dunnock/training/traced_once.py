"""A user's function that is traced once and then replayed, so that it means one thing throughout.

A trainer compiles `step`, `evaluate` and the rest when each is first called. If each traced the
loss anew, each would fix the value that a captured coefficient had at that moment.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from dunnock.compiler.canonical import same_work
from dunnock.graph import tree
from dunnock.graph.batch import Batch
from dunnock.graph.node import Graph
from dunnock.graph.rewrite import inline
from dunnock.ops import leaves, scope
from dunnock.ops.tensor import Tensor


@dataclass(frozen=True)
class _Recording:
    arguments: Any  # The placeholders, nested as the function took them.
    results: Any
    graph: Graph
    scope: scope.Scope


class TracedOnce:
    """`function` takes and gives nested tensors. Its draws are numbered from `first_site`."""

    def __init__(self, function: Callable[..., Any], what: str, first_site: int) -> None:
        self._function, self._what, self._first_site = function, what, first_site
        self._recordings: dict[Hashable, list[_Recording]] = {}
        self._first: _Recording | None = None

    def __call__(self, *arguments: Any) -> Any:
        given, outer = tree.leaves(arguments), scope.current()
        key = tree.structure(arguments), tuple(x.type for x in given)
        known = self._recordings.setdefault(key, [])
        recording = next((each for each in known if _fits(each.scope, outer)), None)
        if recording is None:
            self._require_unchanged()
            recording = self._record(arguments, outer)
            known.append(recording)
            self._first = self._first or recording
        outer.capacities |= recording.scope.capacities
        outer.samples = (
            outer.samples if recording.scope.samples is None else recording.scope.samples
        )
        outputs = inline(recording.graph, [x.node for x in given])
        return tree.refill(recording.results, map(Tensor, outputs))

    def _record(self, arguments: Any, like: scope.Scope) -> _Recording:
        own = scope.Scope(like.float_type, like.batch, random_sites=self._first_site - 1)
        holes = tree.map(lambda x: leaves.placeholder(x.type), arguments)
        with scope.entered(own):
            results = self._function(*holes)
        nodes = (tuple(x.node for x in tree.leaves(each)) for each in (holes, results))
        return _Recording(holes, results, Graph(*nodes), own)

    def _require_unchanged(self) -> None:
        """Before tracing for new argument types, check that no captured value has changed."""
        first = self._first
        if first and not same_work(first.graph, self._record(first.arguments, first.scope).graph):
            raise ValueError(
                f"The {self._what} has changed since it was first used: a value that it captures "
                "is fixed then. Pass what changes with the targets, or make a new trainer."
            )


def _fits(recorded: scope.Scope, outer: scope.Scope) -> bool:
    """Whether the batch that is being traced for has the sizes that a recording assumed."""
    batch = outer.batch or Batch(0)
    return recorded.samples in (None, batch.whole.samples) and all(
        scope.capacity_for(batch, layout) == n for layout, n in recorded.capacities.items()
    )
