"""Operations that rearrange elements. Most compile to addressing, not to copies."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dunnock.graph.batch import Batch
from dunnock.graph.node import Node
from dunnock.graph.types import (
    Array,
    BatchSize,
    Extent,
    LayoutError,
    Rows,
    Samples,
    Shape,
    ShapeError,
    Steps,
    Type,
    require,
)
from dunnock.ops import arithmetic, indexing, leaves, scope
from dunnock.ops.primitive import Derivative, JointlyLinear, View
from dunnock.ops.tensor import Axes, Operand, Tensor


@dataclass(frozen=True)
class Reshape(View):
    name = "reshape"
    shape: Shape

    def infer(self, x: Type) -> Type:
        result = x.with_shape(self.shape)
        if (result.rows, result.row_size) != (x.rows, x.row_size):
            hint = " Each row must stay one row." if x.rows else ""
            raise ShapeError(
                f"A tensor of shape {x.shape} can't be reshaped to {self.shape}.{hint}"
            )
        return result

    def evaluate(self, batch: Batch, x: Array) -> Array:
        return x.reshape(batch.shape(self.shape))

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return reshape(cotangent, x.shape)


@dataclass(frozen=True)
class Transpose(View):
    name = "transpose"
    axes: tuple[int, ...]

    def infer(self, x: Type) -> Type:
        require(
            sorted(self.axes) == list(range(len(x.shape))),
            f"{self.axes} is not an order of the axes of {x.shape}.",
        )
        return x.with_shape(tuple(x.shape[axis] for axis in self.axes))

    def evaluate(self, batch: Batch, x: Array) -> Array:
        return x.transpose(self.axes)

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return transpose(cotangent, [self.axes.index(axis) for axis in range(x.ndim)])


@dataclass(frozen=True)
class Broadcast(View):
    name = "broadcast"
    shape: Shape

    def infer(self, x: Type) -> Type:
        pairs = zip(reversed(x.shape), reversed(self.shape), strict=False)
        if len(x.shape) > len(self.shape) or any(old not in (1, new) for old, new in pairs):
            raise ShapeError(f"A tensor of shape {x.shape} can't be broadcast to {self.shape}.")
        return x.with_shape(self.shape)

    def evaluate(self, batch: Batch, x: Array) -> Array:
        return np.broadcast_to(x, batch.shape(self.shape))

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        padded = (1,) * (len(self.shape) - x.ndim) + x.shape
        axes = [axis for axis, extent in enumerate(padded) if extent != self.shape[axis]]
        return reshape(cotangent.sum(axes, keepdims=True), x.shape)


@dataclass(frozen=True)
class Slice(View):
    name = "slice"
    axis: int
    start: Extent
    stop: Extent

    def infer(self, x: Type) -> Type:
        extent = fixed_extent(x, self.axis, "be sliced")
        require(0 <= self.start <= self.stop <= extent, "A slice must lie within its axis.")
        return x.with_shape(replaced(x.shape, self.axis, self.stop - self.start))

    def evaluate(self, batch: Batch, x: Array) -> Array:
        return x[(slice(None),) * self.axis + (slice(self.start, self.stop),)]


@dataclass(frozen=True)
class Flip(View):
    name = "flip"
    axis: int

    def infer(self, x: Type) -> Type:
        fixed_extent(x, self.axis, "be reversed")
        return x

    def evaluate(self, batch: Batch, x: Array) -> Array:
        return np.flip(x, self.axis)

    def transpose(self, cotangent: Tensor, position: int, x: Tensor) -> Tensor:
        return self(cotangent)


@dataclass(frozen=True)
class Concatenate(JointlyLinear):
    name = "concatenate"
    axis: int

    def infer(self, first: Type, *others: Type) -> Type:
        pieces = (first, *others)
        extent = sum(fixed_extent(piece, self.axis, "be joined") for piece in pieces)
        results = {piece.with_shape(replaced(piece.shape, self.axis, extent)) for piece in pieces}
        if len(results) > 1:
            shapes = " and ".join(str(piece.shape) for piece in pieces)
            raise ShapeError(f"Shapes {shapes} can't be joined along axis {self.axis}.")
        return results.pop()

    def evaluate(self, batch: Batch, *pieces: Array) -> Array:
        return np.concatenate(pieces, self.axis)

    def cotangents(
        self, result: Tensor, operands: Sequence[Tensor], cotangent: Tensor, positions: list[int]
    ) -> list[Derivative]:
        bounds = self.bounds(operands)
        return [Slice(self.axis, *bounds[position])(cotangent) for position in positions]

    def bounds(self, pieces: Iterable[Any]) -> list[tuple[int, int]]:
        """Where each piece starts and stops."""
        edges = itertools.accumulate((piece.shape[self.axis] for piece in pieces), initial=0)
        return list(itertools.pairwise(edges))


def fixed_extent(x: Type, axis: int, action: str) -> Any:
    require(0 <= axis < len(x.shape), f"A tensor of shape {x.shape} has no axis {axis}.")
    extent = x.shape[axis]
    if isinstance(extent, Rows):
        raise ShapeError(
            f"Axis 0 of a tensor of shape {x.shape} holds the rows of the batch, so it can't "
            f"{action}. Did you mean another axis, such as x[:, 0] or axis=-1?"
        )
    return extent


def with_fixed(x: Tensor, axis: int, action: str) -> Tensor:
    """`x`, ready for work along `axis`. If that holds the samples, they are brought together."""
    x = whole_batch(x) if axis == 0 else x
    fixed_extent(x.type, axis, action)
    return x


def whole_batch(x: Tensor) -> Tensor:
    """`x` with its rows of samples as an axis like any other, which every thread and rank sees."""
    if not isinstance(x.rows, Samples):
        return x
    return indexing.scatter_add(x, leaves.iota(x.rows), scope.current().batch_size(x.rows))


def replaced(shape: Shape, axis: int, *extents: Any) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def as_shape(shape: Any) -> Shape:
    several = shape.ndim if isinstance(shape, Tensor) else isinstance(shape, Iterable)
    extents = shape if several else (shape,)
    sizes = [n if isinstance(n, Rows | BatchSize) else operator.index(n) for n in extents]
    later = (scope.current().batch_size(n) if isinstance(n, Samples) else n for n in sizes[1:])
    return (*sizes[:1], *later)


def as_axis(axis: int, ndim: int) -> int:
    axis = operator.index(axis) if isinstance(axis, Tensor) else axis
    require(isinstance(axis, int | np.integer), f"Expected the number of one axis, got {axis!r}.")
    require(-ndim <= axis < ndim, f"There is no axis {axis} in a tensor with {ndim} axes.")
    return operator.index(axis) % ndim


def as_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(ndim))
    return tuple(as_axis(axis, ndim) for axis in as_shape(axes))


def common_extent(extents: Iterable[Any]) -> Any:
    """The one extent that several operands give an axis, or `None` if they disagree."""
    distinct = list(dict.fromkeys(extents))
    if len(distinct) == 1:
        return distinct[0]
    layouts = [extent for extent in distinct if isinstance(extent, Steps)]
    if len(layouts) > 1:
        raise LayoutError(*layouts[:2])
    if layouts and layouts[0] == scope.current().stepping:  # A step has a row for each sequence.
        samples = layouts[0].samples
        distinct = [extent for extent in distinct if extent not in (samples, _known_count(samples))]
    # Where the batch size is known, an array with that many rows has one for each sample.
    counts = [_known_count(extent) for extent in distinct if isinstance(extent, Samples)]
    distinct = [extent for extent in distinct if extent not in counts]
    return distinct[0] if len(distinct) == 1 else None


def _known_count(rows: Samples) -> Any:
    return scope.current().samples if rows.count is None else rows.count


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        extent = common_extent([n for n in extents if n != 1] or [1])
        if extent is None:
            kinds = {type(n) for n in extents}
            hint = " dn.spread repeats a sample's row for each of its steps."
            raise ShapeError(
                f"Shapes {' and '.join(map(str, shapes))} can't be broadcast together."
                + (hint if {Samples, Steps} <= kinds else "")
            )
        result.append(extent)
    return tuple(reversed(result))


def with_leading(x: Tensor, extent: Any) -> Tensor:
    """`x` with rows of samples, if `extent` is those and `x` has that fixed number of rows.

    In a scan's step, `extent` may be its steps: each then gets its own sequence's row.
    """
    if isinstance(extent, Steps) and extent == scope.current().stepping:
        from dunnock.ops import sequences  # It builds on this module, so it loads later.

        x = with_leading(x, extent.samples)
        return sequences.Spread(extent)(x) if x.rows == extent.samples else x
    if isinstance(extent, Samples) and x.shape[:1] == (_known_count(extent),):
        return indexing.Take(0)(x, leaves.iota(extent))
    return x


def broadcast_to(x: Operand, shape: Shape) -> Tensor:
    """As `np.broadcast_to`."""
    x, shape = leaves.as_tensor(x), as_shape(shape)
    if shape and x.ndim == len(shape):
        x = with_leading(x, common_extent([x.shape[0], shape[0]]))
    return x if x.shape == shape else Broadcast(shape)(x)


def broadcast_arrays(*tensors: Tensor) -> Sequence[Tensor]:
    shapes = dict.fromkeys(tensor.shape for tensor in tensors)
    if len(shapes) == 1:
        return tensors
    shapes.pop((), None)
    shape = broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes))
    return [broadcast_to(tensor, shape) for tensor in tensors]


def reshape(x: Operand, shape: Shape | int) -> Tensor:
    """`x` in another shape. Write the rows of a batch as `x.shape[0]` or -1."""
    x, shape = leaves.as_tensor(x), as_shape(shape)
    if x.rows and shape[:1] == (-1,) and math.prod(shape[1:]) in (x.type.row_size, -1):
        shape = (x.rows, *shape[1:])
    if shape.count(-1) == 1:
        known = math.prod(n for n in shape if n != -1 and not isinstance(n, Rows))
        require(known > 0, f"A tensor of shape {x.shape} can't be reshaped to {shape}.")
        shape = replaced(shape, shape.index(-1), x.type.row_size // known)
    return x if shape == x.shape else Reshape(shape)(x)


def flattened(x: Tensor) -> Tensor:
    require(not x.rows, f"The rows of a batch can't be flattened. Give an axis of {x.shape}.")
    return reshape(x, x.type.row_size)


def expand_dims(x: Operand, axis: int | Sequence[int] = 0) -> Tensor:
    """As `np.expand_dims`."""
    x = leaves.as_tensor(x)
    axes = sorted(as_axes(axis, x.ndim + len(as_shape(axis))))
    x = whole_batch(x) if 0 in axes else x
    shape = list(x.shape)
    for each in axes:
        shape.insert(each, 1)
    return Reshape(tuple(shape))(x)


def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """As `np.squeeze`."""
    x = leaves.as_tensor(x)
    axes = as_axes(axis, x.ndim)
    if axis is not None:
        require(all(x.shape[a] == 1 for a in axes), f"Axis {axis} of {x.shape} isn't of size 1.")
    return reshape(x, tuple(n for a, n in enumerate(x.shape) if n != 1 or a not in axes))


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """As `np.transpose`."""
    x = leaves.as_tensor(x)
    order = as_axes(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    x = whole_batch(x) if order[:1] != (0,) else x
    return x if order == tuple(range(x.ndim)) else Transpose(order)(x)


def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """As `np.moveaxis`."""
    x = leaves.as_tensor(x)
    moved, places = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    require(len(moved) == len(places), f"Axes {source} can't move to {destination}.")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


def swapaxes(x: Operand, first: int, second: int) -> Tensor:
    """As `np.swapaxes`."""
    x = leaves.as_tensor(x)
    order = list(range(x.ndim))
    order[as_axis(first, x.ndim)], order[as_axis(second, x.ndim)] = second, first
    return transpose(x, order)


def flip(x: Operand, axis: Axes = None) -> Tensor:
    """As `np.flip`."""
    result = leaves.as_tensor(x)
    for each in as_axes(axis, result.ndim):
        result = with_leading(Flip(each)(with_fixed(result, each, "be reversed")), result.rows)
    return result


def concatenate(pieces: Sequence[Operand], axis: int = 0) -> Tensor:
    """As `np.concatenate`."""
    require(len(pieces) > 0, "concatenate needs at least one tensor.")
    tensors = arithmetic.promote(*pieces)
    axis = as_axis(axis, tensors[0].ndim)
    if axis:
        leading = common_extent(extent for piece in tensors for extent in piece.shape[:1])
        tensors = [with_leading(piece, leading) for piece in tensors]
    else:
        tensors = [whole_batch(piece) for piece in tensors]
    return Concatenate(axis)(*tensors)


def stack(pieces: Sequence[Operand], axis: int = 0) -> Tensor:
    """As `np.stack`."""
    return concatenate([expand_dims(piece, axis) for piece in arithmetic.promote(*pieces)], axis)


def split(x: Operand, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` cut into equal sections, or at the given positions."""
    x = leaves.as_tensor(x)
    axis = as_axis(axis, x.ndim)
    x = with_fixed(x, axis, "be split")
    extent = x.shape[axis]
    sections = operator.index(sections) if isinstance(sections, Tensor) else sections
    if not isinstance(sections, Iterable):
        require(
            sections > 0 and extent % sections == 0,
            f"Axis {axis} of {x.shape} can't be split into {sections} equal parts.",
        )
        sections = [extent // sections * cut for cut in range(1, sections)]
    before = (slice(None),) * axis
    return [x[*before, a:b] for a, b in itertools.pairwise([0, *sections, extent])]


def same_rows(output: Tensor, target: Tensor) -> Tensor:
    """The target, which must have one row for each of the output's."""
    if not output.shape or common_extent([*output.shape[:1], *target.shape[:1]]) is None:
        hint = {
            (Steps, Samples): " Give a target for each step, or end the network with nn.Last().",
            (Samples, Steps): " Give one target for each sample.",
        }.get((type(output.rows), type(target.rows)), "")
        raise ShapeError(
            f"The output has shape {output.shape} and the target {target.shape}.{hint}"
        )
    return with_leading(target, output.shape[0])


def same_shape(output: Tensor, target: Tensor) -> Tensor:
    """The target in the output's shape and type. Only axes of extent 1 may differ."""
    target = same_rows(output, target)
    if [n for n in output.shape[1:] if n != 1] != [n for n in target.shape[1:] if n != 1]:
        raise ShapeError(f"The output has shape {output.shape}, but the target has {target.shape}.")
    return target.reshape(output.shape).astype(output.dtype)


def pad_axis(x: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
    def border(extent: int) -> list[Tensor]:
        return [leaves.filled(replaced(x.shape, axis, extent), value, x)] if extent else []

    return Concatenate(axis)(*border(before), x, *border(after)) if before or after else x


def pad(x: Operand, widths: Any, *, value: float = 0, mode: str = "constant") -> Tensor:
    """`x` with `(before, after)` more elements around each axis, as `np.pad` adds them.

    They are `value` or, in the modes "reflect", "symmetric", "edge" and "wrap", copies of its own.
    """
    modes = "constant", "reflect", "symmetric", "edge", "wrap"
    require(mode in modes, f"The mode is one of {', '.join(modes)}; not {mode!r}.")
    result = leaves.as_tensor(x)
    pairs = np.broadcast_to(widths, (result.ndim, 2)).tolist()
    for axis in reversed(range(result.ndim)):
        if mode == "constant":
            result = pad_axis(result, axis, pairs[axis][0], pairs[axis][1], value)
        elif any(pairs[axis]):
            places = np.arange(fixed_extent(result.type, axis, "be padded"))
            result = indexing.take_known(result, np.pad(places, pairs[axis], mode), axis)  # type: ignore[call-overload]
    return result


def repeat(x: Operand, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    """Each element along `axis`, `repeats` times over. The counts are known when it is traced."""
    x = leaves.as_tensor(x)
    if axis is None:
        x, axis = flattened(x), 0
    axis = as_axis(axis, x.ndim)
    x = with_fixed(x, axis, "be repeated")
    extent = x.shape[axis]
    if not isinstance(repeats, int | np.integer):
        return indexing.take_known(x, np.arange(extent).repeat(np.asarray(repeats)), axis)
    copies = broadcast_to(expand_dims(x, axis + 1), replaced(x.shape, axis, extent, repeats))
    return reshape(copies, replaced(x.shape, axis, extent * int(repeats)))


def unbroadcast(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, Broadcast) else node
