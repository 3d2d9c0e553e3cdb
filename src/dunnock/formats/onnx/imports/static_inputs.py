"""Which inputs and weights decide a shape, an axis or a branch, and so must be constants."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dunnock.formats.importing.calls import require_few
from dunnock.formats.importing.element_types import name_of
from dunnock.formats.onnx.imports.parsing import OnnxGraph, OnnxNode
from dunnock.graph.types import Shape

# The operands that converters read with `extents` or `numbers`. Every Reduce op's axes are one too.
_STATIC_OPERANDS = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("ConstantOfShape", "NonZero"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "CumProd", "CumSum", "Expand"), (1,)),
    **dict.fromkeys(("Reshape", "SequenceAt", "SequenceErase", "Split", "SplitToSequence"), (1,)),
    **dict.fromkeys(("Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("DFT", "Dropout", "OneHot"), (1, 2)),
    **dict.fromkeys(("Pad", "Resize"), (1, 2, 3)),
    "Range": (0, 1, 2),
    "SequenceInsert": (2,),
    "Slice": (1, 2, 3, 4),
    "STFT": (1, 3),
}
# These read only the type of their last operand.
_READS_TYPE = {"CastLike", "EyeLike", "SequenceLength", "Shape", "Size"}


class Source(NamedTuple):
    name: str
    is_input: bool  # Otherwise it is a weight.
    is_float: bool


Sources = frozenset[Source]
Scope = Mapping[str, Sources]  # What each value's contents are computed from.
IsWeight = Callable[[Shape, bool], bool]  # Of a stored float's shape, and whether a node holds it.
_NONE: Sources = frozenset()


class StaticSources:
    """A dataflow analysis. `groups` has the sources of each operand that must be a constant."""

    def __init__(self, graph: OnnxGraph, outputs: Sequence[str], is_weight: IsWeight) -> None:
        self.groups: set[Sources] = set()
        self.sliced: set[str] = set()  # The sources of each Slice's data, which may be a mask.
        self._is_weight, self._visits = is_weight, 0
        inputs = {
            name: frozenset([Source(name, True, _is_float(graph.element_types[name]))])
            for name in graph.inputs
        }
        for name in inputs.keys() & graph.stored.keys():  # A default, which a feed may override.
            inputs[name] = frozenset([Source(name, True, False)]) | self._stored(
                name, graph.stored[name], False
            )
        self._run(graph, {}, inputs, outputs)

    @property
    def inputs(self) -> set[str]:
        return {x.name for group in self.groups for x in group if x.is_input}

    def fixable(self, can_fix: Callable[[str], bool]) -> set[str]:
        """The sources of each operand for which `can_fix` accepts all the inputs."""
        groups = (g for g in self.groups if all(can_fix(x.name) for x in g if x.is_input))
        return {x.name for group in groups for x in group}

    def _run(
        self, graph: OnnxGraph, outer: Any, inputs: Scope, outputs: Sequence[str]
    ) -> list[Sources]:
        stored = {name: self._stored(name, x, False) for name, x in graph.stored.items()}
        scope = ChainMap({**stored, **inputs}, outer)
        for node in graph.needed(outputs)[0]:
            self._visits += 1
            require_few(self._visits // 2)  # A loop is visited again until nothing changes.
            operands = [scope.get(name, _NONE) for name in node.operator.input]
            results = self._results(node, operands, scope)
            scope.update(zip(node.operator.output, results, strict=False))
            scope.pop("", None)
        return [scope.get(name, _NONE) for name in outputs]

    def _stored(self, name: str, tensor: Any, in_node: bool) -> Sources:
        weight = _is_float(tensor.data_type) and self._is_weight(tuple(tensor.dims), in_node)
        return frozenset([Source(name, False, True)]) if weight else _NONE

    def _call(self, body: OnnxGraph, scope: Scope, operands: Sequence[Sources]) -> list[Sources]:
        return self._run(body, scope, dict(zip(body.inputs, operands, strict=False)), body.outputs)

    def _results(self, node: OnnxNode, operands: list[Sources], scope: Scope) -> list[Sources]:
        op_type, outputs = node.operator.op_type, node.operator.output
        if not node.has_converter and node.own_function:
            return self._call(node.own_function, {}, operands)
        if op_type == "If" and operands:
            if not any(x.is_float for x in operands[0]):  # Otherwise both branches run.
                self.groups.add(operands[0])
            branches = [self._call(body, scope, []) for body in node.bodies.values()]
            return [operands[0].union(*pair) for pair in zip(*branches, strict=False)]
        if op_type == "Loop" and len(operands) > 1 and "body" in node.bodies:
            self.groups.add(operands[0])
            going, *results = self._loop(node.bodies["body"], scope, operands[1:])
            collects = len(results) > len(operands) - 2
            if node.operator.input[1] and (collects or not node.operator.input[0]):
                self.groups.add(going)  # Otherwise it makes every trip, and masks the late ones.
            return results
        for body in node.bodies.values():
            operands = [*operands, *self._call(body, scope, operands)]
        if node.tensor is not None:
            return [self._stored(outputs[0], node.tensor, True)]
        static = (1,) if op_type.startswith("Reduce") else _STATIC_OPERANDS.get(op_type, ())
        self.groups.update(operands[index] for index in static if index < len(operands))
        if op_type == "Slice":
            self.sliced.update(x.name for data in operands[:1] for x in data)
        read = operands[:-1] if op_type in _READS_TYPE else operands
        return [_NONE.union(*read)] * len(outputs)

    def _loop(self, body: OnnxGraph, scope: Scope, carried: list[Sources]) -> list[Sources]:
        """The sources of a body's results, by iterating to a fixed point."""
        while True:
            results = self._call(body, scope, [_NONE, *carried])
            grown = [old | new for old, new in zip(carried, results, strict=False)]
            if grown == carried:
                return (carried + results[len(carried) :]) or [_NONE]
            carried = grown


def _is_float(code: int) -> bool:
    return name_of(code) in ("float", "double", "float16", "bfloat16")
