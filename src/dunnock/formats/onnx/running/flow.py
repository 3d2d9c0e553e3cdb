"""Which of a graph's nodes a call needs, what each reads, and which are the same at every call."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from dunnock.formats.importing.calls import Initializer
from dunnock.formats.onnx.imports.parsing import OnnxGraph, OnnxNode
from dunnock.formats.operators.ordering import SELECTIONS
from dunnock.formats.operators.signals import DRAWS
from dunnock.graph.types import require

Numbers = tuple[int, ...]  # Some of a flow's nodes, in order.


class Flow:
    """The nodes from `inputs` to `outputs`, by number. `work` has those that run at each call.

    The rest are constants, which each program folds for itself. A body of an If or a Loop takes
    over the constants that it reads from its `outer` flow, so that their weights stay weights.
    """

    def __init__(
        self,
        graph: OnnxGraph,
        inputs: Sequence[str],
        outputs: Sequence[str],
        outer: Flow | None = None,
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.nodes = graph.needed(outputs)[0]
        if outer:
            borrowed = outer.constants_for(_captured(graph, self.nodes, outputs))
            self.nodes = [*(outer.nodes[number] for number in borrowed), *self.nodes]
        self.reads = [*map(names_read, self.nodes)]
        read = set(outputs).union(*self.reads) - set(inputs)
        self.graph = graph.part(self.nodes, read, outer and outer.graph)
        self._constants: dict[str, int] = {}  # The node that gives each.
        self.work = tuple(self._find_work())

    def _find_work(self) -> Iterable[int]:
        known = {*self.inputs, *self.graph.stored}
        for number, (node, reads) in enumerate(zip(self.nodes, self.reads, strict=True)):
            _require_known(reads, known, f"{node.description}: ")
            results = [name for name in node.operator.output if name]
            for name in results:
                require(name not in known, f"{node.description}: {name!r} is defined twice.")
                known.add(name)
            is_result = any(name in self.outputs for name in results)
            if _folds(node) and not is_result and all(map(self.is_constant, reads)):
                self._constants |= dict.fromkeys(results, number)
            else:
                yield number
        _require_known(self.outputs, known, "")

    def is_constant(self, name: str) -> bool:
        return name in self._constants or name in self.graph.stored

    def constants_for(self, names: Iterable[str], known: Container[str] = ()) -> list[int]:
        """The nodes that compute the constants among `names`, from those that are `known`."""
        found, waiting = set[int](), list(names)
        while waiting:
            number = self._constants.get(name := waiting.pop())
            if number is not None and number not in found and name not in known:
                found.add(number)
                waiting += self.reads[number]
        return sorted(found)

    def initializer(self, name: str) -> Initializer | None:
        if name in self.graph.stored:
            return self.graph.tensor(name)
        return self.nodes[self._constants[name]].constant if name in self._constants else None

    def live(self, remaining: Numbers) -> list[str]:
        """The values that are computed so far, and that `remaining` nodes or the caller need."""
        needed = set(self.outputs).union(*(self.reads[number] for number in remaining))
        needed.difference_update(*(self.nodes[number].operator.output for number in remaining))
        return sorted(name for name in needed if not self.is_constant(name))


def names_read(node: OnnxNode) -> set[str]:
    """Its inputs, and the values that its bodies take from around it."""
    bodies = (_captured(g, g.needed(g.outputs)[0], g.outputs) for g in node.bodies.values())
    return set(node.operator.input).union(*bodies) - {""}


def _captured(body: OnnxGraph, nodes: Sequence[OnnxNode], outputs: Sequence[str]) -> set[str]:
    read = set(outputs).union(*map(names_read, nodes))
    return read.difference(body.inputs, body.stored, *(node.operator.output for node in nodes))


def _folds(node: OnnxNode) -> bool:
    plain = node.has_converter and not node.bodies
    return plain and node.label not in DRAWS and node.label not in SELECTIONS


def _require_known(names: Iterable[str], known: Container[str], place: str) -> None:
    for name in names:
        missing = f"{place}{name!r} is missing, or is part of a cycle: nothing earlier gives it."
        require(name in known, missing)
