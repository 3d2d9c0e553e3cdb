"""Which of a graph's nodes a call needs, what each reads, and which are the same at every call."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from dunnock.formats.errors import inside
from dunnock.formats.importing.calls import Initializer
from dunnock.formats.onnx.imports.graphs import require_defined
from dunnock.formats.onnx.imports.parsing import OnnxGraph, OnnxNode
from dunnock.formats.operators.draws import CONVERTERS as DRAWS
from dunnock.formats.operators.ordering import SELECTIONS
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
            borrowed = outer.constants_for(graph.captured(outputs))
            self.nodes = [*(outer.nodes[number] for number in borrowed), *self.nodes]
        self.reads = [node.reads for node in self.nodes]
        read = set(outputs).union(*self.reads) - set(inputs)
        self.graph: OnnxGraph = graph.part(self.nodes, read, outer.graph if outer else None)
        self._constants: dict[str, int] = {}  # The node that gives each.
        self.work = tuple(self._find_work())

    def _find_work(self) -> Iterable[int]:
        known = {*self.inputs, *self.graph.stored}
        for number, node in enumerate(self.nodes):
            results = [name for name in node.operator.output if name]
            with inside(node.description):
                require_defined(node.reads, known)
                for name in results:
                    require(name not in known, f"{name!r} is defined twice.")
                    known.add(name)
            is_result = any(name in self.outputs for name in results)
            if _is_foldable(node) and not is_result and all(map(self.is_constant, node.reads)):
                self._constants |= dict.fromkeys(results, number)
            else:
                yield number
        require_defined(self.outputs, known)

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


def _is_foldable(node: OnnxNode) -> bool:
    plain = node.has_converter and not node.bodies
    return plain and node.label not in DRAWS and node.label not in SELECTIONS
