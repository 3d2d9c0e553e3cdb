"""Collects the nodes of an ONNX graph.

Sequences are (batch, time, ...). The padding may hold anything, so whatever reads across time
masks it first. In the body of a scan they have no time axis.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dunnock.formats.importing.element_types import code_of
from dunnock.formats.onnx.files import onnx
from dunnock.graph.node import Node
from dunnock.graph.types import Array, Rows, Samples, Shape, Steps, Type


class OnnxBuilder:
    def __init__(self, outer: OnnxBuilder | None = None) -> None:
        self.outer, self.in_scan = outer, outer is not None
        self.time = ""  # In the body of a scan that attends: the step's position.
        self.nodes: list[Any] = []
        self.names: dict[Node, Any] = {}  # A scan has a list of them.
        self.stored: dict[str, Array] = outer.stored if outer else {}  # The initialisers.
        self.taken: set[str] = outer.taken if outer else set()
        # The batch size and each layout's padded length, as ONNX tensors of shape (1,).
        self.extents: dict[Rows, str] = {}
        self.known_lengths: dict[Steps, str] = {}
        self._masks: dict[Steps, str] = {}

    def fresh(self, wanted: str) -> str:
        numbered = (f"{wanted}_{n}" for n in itertools.count(len(self.taken)))
        name = next(n for n in itertools.chain([wanted], numbered) if n not in self.taken)
        self.taken.add(name)
        return name

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """A node's output. An input that isn't a name is a constant, int64 unless it has a type."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        output = self.fresh(kind.lower())
        self.nodes.append(onnx.helper.make_node(kind, names, [output], **attributes))
        return output

    def constant(self, value: Any, dtype: Any = None) -> str:
        array = np.asarray(value, dtype or getattr(value, "dtype", "int64"))
        return self.op("Constant", value=onnx.numpy_helper.from_array(array))

    def cast(self, x: str, dtype: str) -> str:
        return self.op("Cast", x, to=code_of(dtype))

    def lead(self, shape: Shape) -> int:
        """How many ONNX axes stand for the rows."""
        rows = shape[0] if shape else None
        return isinstance(rows, Rows) + (isinstance(rows, Steps) and not self.in_scan)

    def axis(self, node: Node, axis: int) -> int:
        return axis + (self.lead(node.shape) == 2)

    def axes(self, node: Node, axes: Iterable[int]) -> list[int]:
        steps = self.lead(node.shape) == 2
        return [a for axis in axes for a in ([0, 1] if steps and not axis else [axis + steps])]

    def reshape(self, x: str, lead: int, shape: Sequence[int]) -> str:
        """`x` with its first `lead` axes, and then `shape`."""
        if 0 not in shape:
            return self.op("Reshape", x, [*[0] * lead, *shape])
        whole = self.op("Concat", self.op("Shape", x, end=lead), list(shape), axis=0)
        return self.op("Reshape", x, whole, allowzero=1)

    def unsqueeze(self, x: str, axes: Iterable[int]) -> str:
        axes = list(axes)
        return self.op("Unsqueeze", x, axes) if axes else x

    def transpose(self, x: str, order: Sequence[int]) -> str:
        order = list(order)
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)

    def pad_time(self, x: str, like: Node, before: Any, after: Any) -> str:
        """It lists every axis: ONNX Runtime's optimiser breaks a Pad's `axes` after a Transpose."""
        rest = [[0] * len(like.shape[1:])] if like.shape[1:] else []
        return self.op("Pad", x, self.op("Concat", [0], before, *rest, [0], after, *rest, axis=0))

    def shape(self, shape: Shape) -> str:
        if not self.lead(shape):
            return self.constant(shape)
        if self.in_scan:  # Every value there has the rows already.
            return self.constant((1, *shape[1:]))
        rows = [shape[0].samples, shape[0]] if isinstance(shape[0], Steps) else shape[:1]
        rest = [list(shape[1:])] if shape[1:] else []
        return self.op("Concat", *map(self.extent, rows), *rest, axis=0)

    def extent(self, rows: Rows) -> str:
        if rows not in self.extents:
            if isinstance(rows, Samples):
                self.extents[rows] = self.constant([rows.count])
            elif isinstance(rows, Steps) and rows.resizes:
                self.extents[rows] = self._resized(self.extent(_before_resizing(rows)), rows)
            elif isinstance(rows, Steps):
                self.extents[rows] = self.constant([rows.source])
        return self.extents[rows]

    def lengths(self, layout: Steps) -> str:
        if layout not in self.known_lengths:
            if layout.resizes:
                old = self.lengths(_before_resizing(layout))
                new = self.op("Mul", self._resized(old, layout), self.op("Min", old, 1))
            else:
                new = self.op("Expand", layout.source, self.extent(layout.samples))
            self.known_lengths[layout] = new
        return self.known_lengths[layout]

    def _resized(self, old: str, layout: Steps) -> str:
        factor, offset, stride = layout.resizes[-1]
        grown = self.op("Add", self.op("Mul", old, factor), offset)
        return self.op("Div", self.op("Max", grown, 0), stride)

    def arange(self, rows: Rows | int) -> str:
        if not isinstance(rows, Rows):
            return self.constant(range(rows))
        return self.op("Range", 0, self.op("Squeeze", self.extent(rows), [0]), 1)

    def mask(self, layout: Steps) -> str:
        """(batch, time): whether each step is real."""
        if layout not in self._masks:
            lengths = self.unsqueeze(self.lengths(layout), [1])
            self._masks[layout] = self.op("Less", self.arange(layout), lengths)
        return self._masks[layout]

    def masked(self, x: str, type: Type, fill: Any = 0) -> str:
        """`x` with `fill` in its padding, if it has any."""
        layout = type.rows
        if not isinstance(layout, Steps) or self.in_scan:
            return x
        if isinstance(layout.source, int) and not layout.resizes:
            return x
        mask = self.unsqueeze(self.mask(layout), range(2, len(type.shape) + 1))
        return self.where(mask, x, self.constant(fill, type.dtype), type.dtype)

    def where(self, condition: str, a: str, b: str, dtype: str) -> str:
        if dtype != "bool":
            return self.op("Where", condition, a, b)
        otherwise = self.op("And", self.op("Not", condition), b)  # ONNX Runtime has no such Where.
        return self.op("Or", self.op("And", condition, a), otherwise)

    def declared(self, name: str, type: Type) -> Any:
        rows = type.rows
        lead: list[Any] = ["batch", time_name(rows)] if isinstance(rows, Steps) else ["batch"]
        shape = [*lead[: self.lead(type.shape)], *type.row_shape]
        return onnx.helper.make_tensor_value_info(name, code_of(type.dtype), shape)

    def named(self, x: str, name: str) -> None:
        self.nodes.append(onnx.helper.make_node("Identity", [x], [name]))

    def needed(self, outputs: Iterable[str]) -> list[Any]:
        """The nodes that lead to `outputs`. A pattern leaves those of its parts unused."""
        wanted, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.output):
                kept.append(node)
                wanted.update(read_by(node))
        return kept[::-1]


def read_by(node: Any) -> list[str]:
    inner = [each for attribute in node.attribute for each in attribute.g.node]
    return [*node.input, *(name for each in inner for name in read_by(each))]


def time_name(layout: Steps) -> str | None:
    """The name of a time axis, if it is as wide as an input's."""
    if layout.resizes or isinstance(layout.source, int):
        return None
    return "time" + layout.source.removeprefix("input").replace(" ", "_", 1)


def _before_resizing(layout: Steps) -> Steps:
    return Steps(layout.source, layout.samples, layout.resizes[:-1])
