"""Lowers our primitives, for one sample, to KANN's nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dunnock.formats.kann.file import Code
from dunnock.formats.kann.node_writer import Computed, NodeWriter, Stored, numbered, order_of
from dunnock.graph.types import Array, require
from dunnock.ops.products import Contract
from dunnock.ops.windows import Windows

Lowered = Computed | Stored

_DIRECT = {
    "add": Code.ADD,
    "subtract": Code.SUB,
    "multiply": Code.MUL,
    "sigmoid": Code.SIGMOID,
    "tanh": Code.TANH,
    "relu": Code.RELU,
    "log": Code.LOG,
    "exp": Code.EXP,
    "sin": Code.SIN,
}


def compact(writer: NodeWriter, x: Computed) -> Computed:
    """`x` in a buffer that holds each of its elements once, and nothing else."""
    if writer.is_compact(x):
        return x
    order = order_of(x)
    index = writer.gathered(x.index, x.places.transpose(order))
    return Computed(index, numbered(x.places.shape, order))


def elementwise(writer: NodeWriter, function: str, *operands: Lowered) -> Computed:
    def apply(name: str, *arguments: Lowered | float) -> Computed:
        like = operands[0].places.shape
        values = [
            x if isinstance(x, Lowered) else Stored(np.array([x]), np.zeros(like, int))
            for x in arguments
        ]
        return elementwise(writer, name, *values)

    a, b = operands[0], operands[-1]
    if isinstance(a, Stored) and function != "divide":  # KANN wants the batch axis first.
        if function == "subtract":
            return apply("add", apply("negative", b), a)
        a, b = b, a
    match function:
        case "stop_gradient":
            assert isinstance(a, Computed)
            return a
        case "negative":
            return apply("multiply", a, -1)
        case "divide" if isinstance(b, Stored):
            return apply("multiply", a, Stored(1 / b.values, b.places, b.trained))
        case "divide":  # 1 / b = (b / |b|) / |b|, as the logarithm needs a positive number.
            inverse = apply("exp", apply("negative", apply("log", apply("abs", b))))
            return apply("multiply", apply("multiply", apply("multiply", b, inverse), inverse), a)
        case "sqrt":
            return apply("exp", apply("multiply", apply("log", a), 0.5))
        case "abs":
            return apply("add", apply("relu", a), apply("relu", apply("negative", a)))
        case "minimum":
            assert isinstance(a, Computed)
            opposites = (apply("negative", writer.with_batch(x, a.index)) for x in (a, b))
            return apply("negative", apply("maximum", *opposites))
        case "cos":
            return apply("sin", apply("add", a, math.pi / 2))
        case "expm1":
            return apply("subtract", apply("exp", a), 1)
        case "log1p":
            return apply("log", apply("add", a, 1))
        case "softplus":
            tail = apply("log1p", apply("exp", apply("negative", apply("abs", a))))
            return apply("add", apply("relu", a), tail)
    require(function in (*_DIRECT, "maximum"), f"KANN has no operation for {function}.")
    assert isinstance(a, Computed)
    a = compact(writer, a)
    if len(operands) == 1:
        return Computed(writer.apply(_DIRECT[function], a.index), a.places)
    if function == "maximum":
        b = writer.with_batch(b, a.index)
    places = b.places.ravel()[np.argsort(a.places, axis=None)]
    if isinstance(b, Stored):
        second = writer.repeating(b, places)
    else:
        second = writer.gathered(b.index, places, writer.entries[a.index].shape)
    code = _DIRECT.get(function, Code.MAX)
    return Computed(writer.apply(code, a.index, second, pooling=code == Code.MAX), a.places)


def concatenate(writer: NodeWriter, axis: int, pieces: Sequence[Lowered]) -> Computed:
    first = next(piece for piece in pieces if isinstance(piece, Computed))
    order, shape = order_of(first), list(first.places.shape)
    shape[axis] = sum(piece.places.shape[axis] for piece in pieces)
    outer = math.prod(shape[each] for each in order[: order.index(axis)])
    parts = []
    for piece in pieces:
        if isinstance(piece, Stored):
            moved = Stored(piece.values, piece.places.transpose(order), piece.trained)
            moved_piece = writer.with_batch(moved, first.index)
        else:
            moved_piece = Computed(piece.index, piece.places.transpose(order))
        columns = piece.places.size // outer
        folded = (1, columns) if outer == 1 else (1, outer, columns)
        parts.append(writer.gathered(moved_piece.index, moved_piece.places, folded))
    return Computed(writer.joined(parts, 1 if outer == 1 else 2), numbered(shape, order))


def along_axis(writer: NodeWriter, code: Code, x: Computed, axis: int) -> Computed:
    order = sorted(order_of(x), key=lambda each: each == axis)
    length = x.places.shape[axis]
    shape = (1, length) if x.places.size == length else (1, x.places.size // length, length)
    lines = writer.gathered(x.index, x.places.transpose(order), shape)
    return Computed(writer.apply(code, lines), numbered(x.places.shape, order))


def reduce(writer: NodeWriter, x: Computed, axes: Sequence[int], *, largest: bool) -> Computed:
    order = sorted(order_of(x), key=lambda axis: axis in axes)
    length = math.prod(x.places.shape[axis] for axis in axes)
    count = x.places.size // length
    lines = writer.gathered(x.index, x.places.transpose(order), (1, count, length))
    if largest:
        index = writer.apply(Code.MAX1D, lines, aux=(length, length, 0, 0), shape=(1, count, 1))
    else:
        index = writer.apply(Code.SUM, lines, aux=[2], shape=(1, count))
    shape = [1 if axis in axes else n for axis, n in enumerate(x.places.shape)]
    return Computed(index, numbered(shape, order))


def _slide(
    writer: NodeWriter,
    windows: Windows,
    source: Computed,
    kernel: int | None,
    *,
    apart: bool = False,
) -> tuple[int, list[int]]:
    """A convolution or, with no kernel, max pooling, and its number of places on each axis.

    Padding is in `source` already, which avoids KANN's padding defects. With `apart`, each
    channel is a sample of its own, as in a depthwise convolution.
    """
    rank = len(windows.sizes)
    extents = source.places.shape[:rank]
    planes = np.moveaxis(source.places.reshape(*extents, -1), -1, 0)
    leading = (len(planes), 1) if apart else (1, len(planes))
    image = writer.gathered(source.index, planes, (*leading, *extents))
    spans = [(size - 1) * dilation + 1 for size, _, dilation in windows.axes]
    aux = [n for pair in zip(spans, windows.strides, strict=True) for n in (*pair, 0, 0)]
    counts = [(n - k) // s + 1 for n, k, s in zip(extents, spans, windows.strides, strict=True)]
    if kernel is None:
        code, operands, shape = [Code.MAX1D, Code.MAX2D], [image], leading
    else:
        code, operands = [Code.CONV1D, Code.CONV2D], [image, kernel]
        shape = (leading[0], writer.entries[kernel].shape[0])
    return writer.apply(code[rank - 1], *operands, aux=aux, shape=(*shape, *counts)), counts


def pool(writer: NodeWriter, windows: Windows, source: Computed, *, largest: bool) -> Computed:
    """The maximum or the sum of each window, as (*places, *ones, *channels)."""
    ones = None if largest else writer.leaf(np.ones((1, 1, *windows.sizes)))
    index, counts = _slide(writer, windows, source, ones, apart=not largest)
    channels = source.places.shape[len(counts) :]
    places = np.moveaxis(numbered((math.prod(channels), *counts)), 0, -1)
    index = index if largest else writer.flat(index)
    return Computed(index, places.reshape(*counts, *[1] * len(counts), *channels))


def contract(
    writer: NodeWriter,
    op: Contract,
    x: Computed,
    weight: Stored,
    sliding: tuple[Windows, Computed] | None,
) -> Computed:
    """A product with stored weights. If `x` is windows, `sliding` has their op and their source."""
    left, result = op.left[1:], op.result[1:]
    free = [c for c in left if c not in op.right]
    inputs = [c for c in left if c in op.right]
    units = [c for c in result if c in op.right]
    matrix = _matrix(weight.array, op.right, units, inputs)
    extents = dict(zip(left + op.right, x.places.shape + weight.places.shape, strict=True))

    if sliding and free == list(left[: len(sliding[0].sizes)]):
        kernel = writer.leaf(_kernel(matrix, sliding[0]), weight.trained)
        index, held = _slide(writer, *sliding, kernel)[0], units + free
    else:
        places = x.places.transpose([left.index(c) for c in free + inputs])
        count = places.size // matrix.shape[1]
        if count == 1 and writer.is_compact(x):  # Permute the weights instead of `x`.
            matrix, places = matrix[:, np.argsort(places, axis=None)], np.arange(places.size)
        rows = writer.gathered(x.index, places, (count, matrix.shape[1]))
        stored = writer.leaf(matrix, weight.trained)
        product = writer.apply(Code.CMUL, rows, stored, shape=(count, len(matrix)))
        index, held = writer.flat(product), free + units
    return Computed(index, numbered([extents[c] for c in result], [result.index(c) for c in held]))


def _matrix(weight: Array, term: str, units: Sequence[str], inputs: Sequence[str]) -> Array:
    """The weights as (units, inputs). Groups, which index both, make it block-diagonal."""
    columns = [term.index(c) + (len(term) if c in units else 0) for c in inputs]
    arguments: list[object] = [weight, list(range(len(term)))]
    for axis, c in enumerate(term):
        if c in units and c in inputs:
            arguments += [np.eye(weight.shape[axis]), [axis, axis + len(term)]]
    matrix = np.einsum(*arguments, [term.index(c) for c in units] + columns)  # type: ignore[call-overload]
    return matrix.reshape(math.prod(matrix.shape[: len(units)]), -1)


def _kernel(matrix: Array, windows: Windows) -> Array:
    """(filters, taps * channels) -> (filters, channels, *spans), dilated and flipped."""
    taps = np.moveaxis(matrix.reshape(len(matrix), *windows.sizes, -1), -1, 1)
    kernel = np.zeros((*taps.shape[:2], *((n - 1) * gap + 1 for n, _, gap in windows.axes)))
    kernel[:, :, *(slice(None, None, -gap) for gap in windows.dilations)] = taps
    return kernel
