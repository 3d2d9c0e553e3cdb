"""Which stored tensors are weights. ONNX doesn't mark them, so the way each is used decides.

A value that is computed from stored tensors alone, such as a normalised kernel, passes its use on
to them.
"""

from __future__ import annotations

import enum
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dunnock.formats.importing.calls import Initializer
from dunnock.formats.onnx.imports.parsing import OnnxGraph, OnnxNode
from dunnock.formats.operators.recurrent import CONVERTERS as RECURRENT

_FIRST_STATE = 5  # The index of the first of a recurrent op's two initial states.
_LAYERS = {
    *("BiasGelu", "Conv", "ConvTranspose", "Einsum", "FastGelu", "FusedConv", "FusedGemm"),
    *("FusedMatMul", "Gather", "Gemm", "MatMul", "PRelu", *RECURRENT),
}
_ARITHMETIC = {"Add", "Div", "Mean", "Mul", "Sub", "Sum"}
_FILLING = {"Concat", "GatherElements", "GatherND", "GridSample", "Loop", "Scan", "Where"}
_VIEWS = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_DISTANCES = {"Abs", "Pow", "ReduceL1", "ReduceL2", "ReduceSumSquare"}
_FEW = 16  # So few elements may well be round numbers by chance.


class Use(enum.Enum):
    LAYER = enum.auto()  # A kernel, a bias or an embedding.
    TERM = enum.auto()  # A term or a factor, which could also be a mask or a table of positions.
    FILL = enum.auto()  # An initial state or a class token, which could also be padding.
    STATISTIC = enum.auto()  # It shifts or scales data that no weight has yet touched.


@dataclass(eq=False)
class _Stored:
    """A tensor of the file, or a value that only such tensors and shapes lead to."""

    sources: Sequence[_Stored] = ()
    is_view: bool = True
    name: str = ""
    shape: Sequence[int] = ()
    read: Callable[[], Initializer | None] | None = None
    in_node: bool = False


@dataclass(frozen=True)
class _Data:
    is_raw: bool = False  # No weight has touched it, and no mean has been taken of it.
    has_one_unit: bool = False  # It is a layer's result, whose bias would be a single number.
    centre: _Stored | None = None  # What has just been subtracted from it.


class Uses:
    """`names` has every stored tensor, and `choices` has sets of them to train, the largest first.

    A converter may need the values in a Constant node, such as a mask's, and so refuse a weight
    there. The later choices leave out more and more of those that no layer takes.
    """

    def __init__(self, graph: OnnxGraph, outputs: Sequence[str]) -> None:
        self.names: set[str] = set()
        self._uses: dict[Use, set[_Stored]] = {use: set() for use in Use}
        inputs = {name: _Data(is_raw=True) for name in graph.inputs if name not in graph.stored}
        self._note(Use.TERM, self._run(graph, inputs, outputs))
        found = {use: _tensors_behind(values) for use, values in self._uses.items()}
        biases = _tensors_behind(self._uses[Use.LAYER], views_only=True)
        layers = {x for x in found[Use.LAYER] if math.prod(x.shape) > 1}
        others = {x for x in biases if x.shape}
        others |= {x for x in found[Use.TERM] - layers if _may_be_learned(x, uniform=True)}
        others |= {x for x in found[Use.FILL] - layers if _may_be_learned(x, uniform=False)}
        for x in found[Use.STATISTIC] - layers:
            # A statistic has a value for each channel, and prepares the data for some weight.
            if _may_be_learned(x, uniform=True) and (_long_axes(x) > 1 or not layers):
                others.add(x)
        doubtful = {x for x in others - layers if x.in_node}
        omissions = set[_Stored](), {x for x in doubtful if _long_axes(x) > 1}, doubtful
        choices = (frozenset(x.name for x in (layers | others) - each) for each in omissions)
        self.choices = list(dict.fromkeys(choices))

    def _note(self, use: Use, values: Iterable[Any]) -> None:
        self._uses[use].update(x for x in values if isinstance(x, _Stored))

    def _run(self, graph: OnnxGraph, given: Any, outputs: Sequence[str]) -> list[Any]:
        scope = ChainMap[str, Any]({}, given)
        for name, tensor in graph.stored.items():
            scope[name] = _Stored(name=name, shape=tensor.dims, read=partial(graph.tensor, name))
        self.names.update(graph.stored)
        for node in graph.needed(outputs)[0]:
            operands = [scope.get(name) if name else None for name in node.operator.input]
            results = self._results(node, operands, scope)
            scope.update(zip(node.operator.output, results, strict=False))
        return [scope.get(name) for name in outputs]

    def _results(self, node: OnnxNode, operands: list[Any], scope: Any) -> list[Any]:
        op_type, outputs = node.operator.op_type, node.operator.output
        if not node.has_converter and (function := node.own_function):
            given = dict(zip(function.inputs, operands, strict=False))
            return self._run(function, given, function.outputs)
        if node.tensor is not None:
            self.names.add(outputs[0])
            return [_Stored((), True, outputs[0], node.tensor.dims, lambda: node.constant, True)]
        if op_type in ("Shape", "Size"):
            return [_Stored()]
        inner = [
            self._run(body, ChainMap(dict.fromkeys(body.inputs, _Data()), scope), body.outputs)
            for body in node.bodies.values()
        ]
        if op_type == "If":
            return [self._either_branch(pair) for pair in zip(*inner, strict=False)]
        operands = operands[:1] if op_type == "CastLike" else operands
        if inner or any(isinstance(x, _Data) for x in operands):
            return [self._applied_to_data(node, operands)] * len(outputs)
        if op_type == "Identity" and operands and (source := operands[0]) and source.name:
            self.names.add(outputs[0])  # An alias is a weight of its own.
            return [_Stored([source], True, outputs[0], source.shape, source.read, source.in_node)]
        # A divisor is a norm or a deviation, which is no weight unless it is used elsewhere too.
        sources = operands[:1] if op_type in ("Div", *_VIEWS) else operands
        return [_Stored([x for x in sources if x], op_type in _VIEWS)] * len(outputs)

    def _either_branch(self, branches: Sequence[Any]) -> Any:
        stored = [x for x in branches if isinstance(x, _Stored)]
        if len(stored) == len(branches):
            return _Stored(stored)
        self._note(Use.FILL, stored)
        return _Data(all(x.is_raw for x in branches if isinstance(x, _Data)))

    def _applied_to_data(self, node: OnnxNode, operands: list[Any]) -> _Data:
        op_type = node.operator.op_type
        data = [x for x in operands if isinstance(x, _Data)]
        stored = [x for x in operands if isinstance(x, _Stored)]
        raw = all(x.is_raw for x in data) and not node.bodies
        if op_type in RECURRENT:
            self._note(Use.FILL, operands[_FIRST_STATE : _FIRST_STATE + 2])
            del operands[_FIRST_STATE : _FIRST_STATE + 2]
        if op_type == "Gather" and isinstance(operands[0], _Data):
            return _Data(raw)
        if op_type in _LAYERS or op_type.endswith("Normalization"):
            self._note(Use.LAYER, operands)
            units = (x.shape[:1] if "Conv" in op_type else x.shape[-1:] for x in stored)
            return _Data(has_one_unit=any([*each] == [1] for each in units))
        if op_type in _ARITHMETIC and stored:
            return self._arithmetic(op_type, operands, data[0], stored)
        is_square = op_type == "Mul" and len({*node.operator.input}) == 1
        if op_type in _DISTANCES or is_square:  # As from the centres of radial basis functions.
            self._note(Use.TERM, (x.centre for x in data))
        elif op_type in _FILLING or not node.has_converter:
            self._note(Use.FILL, stored)
        return _Data(raw and op_type != "ReduceMean")

    def _arithmetic(
        self, op_type: str, operands: list[Any], x: _Data, stored: list[_Stored]
    ) -> _Data:
        by_stored = op_type in ("Sub", "Div") and operands[0] is x
        if op_type == "Add" and x.has_one_unit:
            self._note(Use.LAYER, stored)
        elif op_type == "Div" and by_stored and x.centre:
            self._uses[Use.TERM].discard(x.centre)  # The two are a mean and a deviation.
        elif not (x.is_raw and by_stored):
            self._note(Use.STATISTIC if x.is_raw else Use.TERM, stored)
        return _Data(x.is_raw, centre=stored[0] if op_type == "Sub" and by_stored else None)


def _tensors_behind(values: Iterable[_Stored], *, views_only: bool = False) -> set[_Stored]:
    seen, waiting = set[_Stored](), list(values)
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            waiting += value.sources if value.is_view or not views_only else ()
    return {value for value in seen if value.name}


def _long_axes(x: _Stored) -> int:
    return sum(extent > 1 for extent in x.shape)


def _may_be_learned(x: _Stored, *, uniform: bool) -> bool:
    """Whether its values look learned. `uniform` is the answer if they are all the same."""
    tensor = x.read() if x.read and math.prod(x.shape) > 1 else None
    if tensor is None or tensor.array.dtype.kind != "f" or not np.isfinite(tensor.array).all():
        return False
    array = tensor.array.squeeze()
    if (array == array.flat[0]).all():
        return uniform
    if array.size <= _FEW:
        return True
    # Masks, anchors and grids have round numbers, and sinusoids start from sin 0 and cos 0.
    return bool((array % 0.5).any() and not (array.ndim > 1 and np.isin(array[0], (0, 1)).all()))
