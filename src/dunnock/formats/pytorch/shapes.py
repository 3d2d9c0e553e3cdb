"""PyTorch's functions that make tensors, rearrange them, or index them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dunnock.formats.importing.bounds import Bounds, bounds_of
from dunnock.formats.importing.extents import product, varies
from dunnock.formats.importing.values import Value, as_number, expanded, joined, reshaped
from dunnock.formats.operators.indexing import take
from dunnock.formats.operators.resize import repeated_steps
from dunnock.formats.operators.scatter import counts_samples, flat_ids, overwritten
from dunnock.formats.pytorch.aten import AtenOp, Converter, PairEmbedding, each_axis
from dunnock.formats.pytorch.slices import END
from dunnock.graph.types import Steps, require
from dunnock.ops import arithmetic, indexing, leaves, sequences, shapes
from dunnock.ops.windows import Windows


def _copy(t: AtenOp, x: Any, *_: Any, **__: Any) -> Any:
    """A copy, or a change of type or device."""
    return t.value(x, t.dtype)


def _full(t: AtenOp, shape: Sequence[Any], value: Any) -> Value:
    return t("Expand", t.value(value, t.dtype), shape)


def _makers(name: str, *value: float) -> dict[str, Converter]:
    return {
        name: lambda t, shape, *given: _full(t, shape, *value, *given),
        f"new_{name}": lambda t, _, shape, *given: _full(t, shape, *value, *given),
        f"{name}_like": lambda t, x, *given: _full(t, x.shape, *value, *given),
    }


def _arange(t: AtenOp, *bounds: Any) -> Value:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if isinstance(start, int) and isinstance(stop, Value) and step == 1 and start:
        counted = t("Range", 0, t("Sub", stop, start), 1)
        return t("Add", *t.like_result(counted, start))
    if isinstance(start, int) and isinstance(step, float):  # A Range has the type of its start.
        start = float(start)
    return t("Range", *map(t.value, (start, stop, step)))


def _reshape(t: AtenOp, x: Any, shape: Sequence[Any]) -> Value:
    return t("Reshape", x, shape, allowzero=1)


def _flatten(t: AtenOp, x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    x = x.with_rank(1)
    start, stop = x.axis(start_dim), x.axis(end_dim) + 1
    return reshaped(x, (*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]))


def _squeeze(t: AtenOp, x: Value, dim: Any = None) -> Value:
    axes = range(x.ndim) if dim is None else each_axis(dim, 1)
    return x.squeezed(*(axis for axis in axes if x.ndim and x.shape[axis] == 1))


def _expand(t: AtenOp, x: Any, size: Sequence[Any], implicit: bool = False) -> Value:
    return t("Expand", x, [1 if isinstance(n, int) and n == -1 else n for n in size])


def _transpose(t: AtenOp, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return t("Transpose", x, perm=order)


def _permute(t: AtenOp, x: Any, dims: Sequence[int]) -> Value:
    order = [dim % x.ndim for dim in dims]
    if isinstance(x, PairEmbedding):
        x, order = x.heads_first, [(axis + 1) % x.ndim for axis in order]
    return t("Transpose", x, perm=order)


def _move_axes(t: AtenOp, x: Value, source: Any, destination: Any) -> Value:
    moved, places = ([*map(x.axis, each_axis(axes, 1))] for axes in (source, destination))
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return x.transposed(order)


def _slice(
    t: AtenOp, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    bounds = 0 if start is None else start, END if end is None else end
    return t("Slice", x, [bounds[0]], [bounds[1]], [dim], [step])


def _narrow(t: AtenOp, x: Value, dim: int, start: int, length: Any) -> Value:
    end = t("Add", t.value(start), t.value(length))
    return _slice(t, x, dim, start, None if start < 0 and length == -start else end)


def _with_slice(
    t: AtenOp, x: Value, new: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    if new.shape[dim] == x.shape[dim]:
        return new
    places = range(x.extent(dim))[start:end:step]
    if step == 1:
        return overwritten(x, shapes.replaced((0,) * x.ndim, x.axis(dim), places.start), new)
    # Each place reads either its own element, or one of the new ones after them.
    sources = np.arange(x.extent(dim))
    sources[list(places)] = x.extent(dim) + np.arange(len(places))
    return take(joined([x, new], dim), Value.constant(sources), dim)


def _with_element(t: AtenOp, x: Value, new: Value, dim: int, index: int) -> Value:
    index %= x.extent(dim)
    return _with_slice(t, x, new.unsqueezed(x.axis(dim)), dim, index, index + 1)


def _split(t: AtenOp, x: Value, _: Any, dim: int = 0) -> list[Value]:
    sizes = [piece.shape[dim] for piece in t.result]
    require(all(isinstance(size, int) for size in sizes), "It splits the batch or time axis.")
    return t("Split", x, sizes, axis=dim, outputs=len(sizes))


def _concatenate(t: AtenOp, pieces: Sequence[Value], dim: int = 0) -> Value:
    first, *others = t.like_result(*([x for x in pieces if 0 not in x.shape] or pieces[:1]))
    y: Value = joined([first, *others], dim) if others else first
    return y


def _stack(t: AtenOp, pieces: Sequence[Value], dim: int = 0) -> Value:
    return _concatenate(t, [t("Unsqueeze", x, [dim]) for x in pieces], dim)


def _repeat(t: AtenOp, x: Value, repeats: Sequence[Any]) -> Value:
    x, counts = x.with_rank(len(repeats)), [*[1] * (x.ndim - len(repeats)), *repeats]
    if isinstance(counts[0], Value) and x.shape[0] != 1:  # Into (batch * heads, ...).
        x = _flatten(t, t("Expand", x.unsqueezed(0), [counts[0], *[1] * x.ndim]), 0, 1)
        counts[0] = 1
    return t("Tile", x, counts)


def _repeat_each(
    t: AtenOp, x: Value, repeats: Any, dim: Any = None, output_size: Any = None
) -> Value:
    require(isinstance(repeats, int), "It needs one fixed number of repeats.")
    x, dim = (_flatten(t, x), 0) if dim is None else (x, x.axis(dim))
    if dim == x.time:
        return repeated_steps(x, repeats)
    spread = t("Expand", x.unsqueezed(dim + 1), [repeats, *[1] * (x.ndim - 1 - dim)])
    return _flatten(t, spread, dim, dim + 1)


def _flip(t: AtenOp, x: Value, dims: Sequence[int]) -> Value:
    return t("Slice", x, [-1] * len(dims), [-END] * len(dims), dims, [-1] * len(dims))


def _roll(t: AtenOp, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    require(dims, "It needs dims.")
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.extent(dim)
        x = joined([_slice(t, x, dim, cut), _slice(t, x, dim, 0, cut)], dim)
    return x


def _pad(
    t: AtenOp, x: Value, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Value:
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    axes = [x.ndim - 1 - number for number in range(len(pad) // 2)]
    for axis, before, after in zip(axes, pad[::2], pad[1::2], strict=True):
        if axis == x.time and mode in ("edge", "reflect") and (before or after):
            x = _padded_steps(x, before, after, mode)
        elif mode in ("edge", "reflect") and min(before, after) < 0:  # It pads, and then crops.
            x = t("Pad", x, [max(before, 0), max(after, 0)], 0, [axis], mode=mode)
            x = t("Pad", x, [min(before, 0), min(after, 0)], 0, [axis])
        else:
            x = t("Pad", x, [before, after], value or 0, [axis], mode=mode)
    return x


def _padded_steps(x: Value, before: int, after: int, mode: str) -> Value:
    """Pad the time axis with its end steps, or with their reflection."""
    longer = sequences.layout_of(x.tensor).resized(1, before + after, 1)
    times = leaves.Times(longer)() - before
    last = sequences.Spread(longer)(sequences.lengths(x.tensor) - 1)
    if mode == "reflect":
        times = last - abs(last - abs(times))
    return x.with_tensor(sequences.take_steps(x.tensor, arithmetic.clip(times, 0, last)))


def _trailing_ones(x: Value, count: int) -> Value:
    """`x` with `count` more axes of 1 at its end, so that it broadcasts along an earlier axis."""
    return _trailing_ones(x.unsqueezed(x.ndim), count - 1) if count > 0 else x


def _diff(
    t: AtenOp, x: Value, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Value:
    op_type = "Xor" if t.dtype == "bool" else "Sub"
    if x.axis(dim) == x.time and prepend is not None:
        one_step = prepend.shape[dim] == 1 and append is None
        require(one_step, "Along time, it can prepend only one step, and append none.")
        own, first = bounds_of(x.tensor), bounds_of(prepend.tensor).number
        # Positions have a constant difference. `transformers` takes it to look for packed texts.
        if own.is_ramp and first == own.low - own.slope:
            x = _full(t, x.shape, own.slope)
        else:
            times = sequences.times(x.tensor)
            earlier = x.with_tensor(sequences.take_steps(x.tensor, times - 1))
            is_first = _trailing_ones(Value(times == 0, (), time=0), x.ndim - 1 - x.axis(dim))
            earlier = t("Where", is_first, *t.like_result(prepend, earlier))
            x = t(op_type, *t.like_result(x), earlier)
        n -= 1
    else:
        x = _concatenate(t, [each for each in (prepend, x, append) if each is not None], dim)
    for _ in range(n):
        x = t(op_type, _slice(t, x, dim, 1), _slice(t, x, dim, 0, -1))
    return x


def _unfold(t: AtenOp, x: Value, dimension: int, size: int, step: int) -> Value:
    if x.axis(dimension) == x.time:
        slide = sequences.StepWindows(sequences.layout_of(x.tensor), size, step, 1, 0, 0)
        return replace(x, tensor=slide(x.tensor), fixed=(x.ndim, *x.fixed))
    x = x.axes_last(dimension)
    tensor = Windows(x.position(dimension), (size,), (step,), (1,))(x.tensor)
    return replace(x, tensor=tensor, fixed=(*x.fixed, x.ndim))


def _index(t: AtenOp, x: Value, indices: Sequence[Value | None]) -> Value:
    axes = [axis for axis, ids in enumerate(indices) if ids is not None]
    given = [ids for ids in indices if ids is not None]
    require(all(ids.dtype != "bool" for ids in given), "A mask gives a shape that depends on data.")
    require(axes[-1] - axes[0] < len(axes), "Its indices must be for adjacent axes.")
    first, shared = axes[0], 0
    if first == x.batch == 0 and len(axes) > 1 and counts_samples(given[0]):  # x[arange(n), i]
        given = [expanded(ids, given[0].shape) for ids in given[1:]]
        first = shared = 1
    if len(given) == 1:
        layouts = [each.tensor.rows for each in (x, given[0]) if each.time is not None]
        is_input = all(isinstance(each, Steps) and not each.resizes for each in layouts)
        if first == x.time and is_input and bounds_of(given[0].tensor) == Bounds(0, 0, 1):
            shapes.common_extent(layouts)  # `x[:, arange(n)]`: require that x's length is n.
        return take(x, given[0], first, shared)
    extents = [x.extent(first + number) for number in range(len(given))]
    table = _flatten(t, x, first, first + len(given) - 1)
    return take(table, flat_ids(given, extents), first, shared)


def _index_put(
    t: AtenOp, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    mask = indices[-1]
    if mask is None or mask.dtype != "bool" or any(indices[:-1]) or values.ndim or accumulate:
        raise ValueError("Only `x[mask] = number` is supported.")
    mask = _trailing_ones(mask, x.ndim - mask.ndim - len(indices) + 1)
    return t("Where", mask, *t.like_result(values, x))


def _scatter(
    reduction: str, t: AtenOp, x: Value, dim: int, index: Value, source: Any, cut: bool = True
) -> Value:
    [source] = t.like_result(source)
    if source.ndim and cut:
        source = t("Slice", source, [0] * source.ndim, index.shape)
    new = t("Expand", source, index.shape)
    return t("ScatterElements", x, index, new, axis=dim, reduction=reduction)


def _index_add(
    t: AtenOp, x: Value, dim: int, index: Value, source: Value, alpha: float = 1
) -> Value:
    source = source if alpha == 1 else t("Mul", source, *t.like_result(alpha))
    index = _trailing_ones(index.with_rank(1), x.ndim - 1 - x.axis(dim))
    if x.axis(dim) != x.time:
        return _scatter("add", t, x, dim, t("Expand", index, source.shape), source, cut=False)
    require(source.time == x.time, "Along time, it needs a source that has steps too.")
    times = index.tensor.reshape(index.tensor.shape[0])
    sums = sequences.put_steps(source.tensor, times, x.tensor)
    y: Value = t("Add", x, source.with_tensor(sums))
    return y


def _one_hot(t: AtenOp, x: Value, num_classes: int = -1) -> Value:
    require(num_classes > 0, "It needs num_classes.")
    return replace(
        x, tensor=indexing.one_hot(x.tensor, num_classes, t.dtype), fixed=(*x.fixed, x.ndim)
    )


def _channel_shuffle(t: AtenOp, x: Value, groups: int) -> Value:
    grouped = reshaped(x, shapes.replaced(x.shape, 1, groups, x.extent(1) // groups))
    return reshaped(_transpose(t, grouped, 1, 2), x.shape)


def one_result(t: AtenOp, results: Sequence[Value], index: int) -> Value:
    require(index < len(results), "This result of its op is not supported.")
    return results[index]


_COPIES = "alias", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "to", "type_as"
_RESHAPES = (
    "flatten",
    "reshape",
    "reshape_as",
    "squeeze",
    "unflatten",
    "unsqueeze",
    "view",
    "view_as",
)
# For each view op: how to write a view's new value back into its base tensor.
WRITE_BACK: dict[str, Converter] = {
    **dict.fromkeys(
        (*_COPIES, *_RESHAPES, "detach", "dropout"), lambda t, x, new, *_: reshaped(new, x.shape)
    ),
    **dict.fromkeys(
        ("swapaxes", "t", "transpose"), lambda t, x, new, *axes: _transpose(t, new, *axes)
    ),
    "narrow": lambda t, x, new, dim, start, _: _with_slice(t, x, new, dim, start),
    "permute": lambda t, x, new, dims: new.renumbered(lambda axis: dims[axis] % x.ndim),
    "select": _with_element,
    "slice": _with_slice,
}
CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_COPIES, _copy),
    **dict.fromkeys(("to", "type_as"), lambda t, x, *_, **__: t.narrowed(x, t.result.dtype)),
    **dict.fromkeys(("reshape", "view"), _reshape),
    **dict.fromkeys(("chunk", "split", "split_with_sizes", "tensor_split", "unsafe_chunk"), _split),
    **dict.fromkeys(("cat", "concat", "concatenate"), _concatenate),
    **dict.fromkeys(("matrix_H", "swapaxes", "t", "transpose"), _transpose),
    **dict.fromkeys(("moveaxis", "movedim"), _move_axes),
    **dict.fromkeys(("reshape_as", "view_as"), lambda t, x, like: _reshape(t, x, like.shape)),
    **dict.fromkeys(("copy", "fill"), lambda t, x, new, *_: _full(t, x.shape, new)),
    **_makers("empty", 0),
    **_makers("full"),
    **_makers("ones", 1),
    **_makers("zeros", 0),
    "arange": _arange,
    "broadcast_tensors": lambda t, xs: [
        functools.reduce(lambda x, y: _expand(t, x, y.shape), xs, x) for x in xs
    ],
    "broadcast_to": _expand,
    "channel_shuffle": _channel_shuffle,
    "constant_pad_nd": lambda t, x, pad, value=0: _pad(t, x, pad, "constant", value),
    "diff": _diff,
    "expand": _expand,
    "expand_as": lambda t, x, like: _expand(t, x, like.shape),
    "eye": lambda t, *sizes: Value.constant(np.eye(*sizes)),
    "flatten": _flatten,
    "flip": _flip,
    "gather": lambda t, x, dim, index: t("GatherElements", x, index, axis=dim),
    "index": _index,
    "index_add": _index_add,
    "index_put": _index_put,
    "index_select": lambda t, x, dim, index: take(x, index.with_rank(1), dim),
    "linspace": lambda t, *arguments: Value.constant(np.linspace(*arguments)),
    "mT": lambda t, x: _transpose(t, x, -2, -1),
    "narrow": _narrow,
    "numpy_T": lambda t, x: t("Transpose", x),
    "one_hot": _one_hot,
    "pad": _pad,
    "permute": _permute,
    "pixel_shuffle": lambda t, x, factor: t("DepthToSpace", x, blocksize=factor, mode="CRD"),
    "pixel_unshuffle": lambda t, x, factor: t("SpaceToDepth", x, blocksize=factor, mode="CRD"),
    "repeat": _repeat,
    "repeat_interleave": _repeat_each,
    "roll": _roll,
    "scalar_tensor": lambda t, value: t.value(value, t.dtype),
    "scatter": functools.partial(_scatter, "none"),
    "scatter_add": functools.partial(_scatter, "add"),
    "select": lambda t, x, dim, index: take(x, t.value(index), dim),
    "slice": _slice,
    "squeeze": _squeeze,
    "stack": _stack,
    "sym_numel": lambda t, x: as_number(product(x.shape)),
    "sym_size": lambda t, x, dim: as_number(x.shape[dim]) if varies(x.shape[dim]) else x.shape[dim],
    "tile": _repeat,
    "tril": lambda t, x, diagonal=0: t("Trilu", x, diagonal, upper=0),
    "triu": lambda t, x, diagonal=0: t("Trilu", x, diagonal, upper=1),
    "unbind": lambda t, x, dim=0: [take(x, t.value(n), dim) for n in range(x.extent(dim))],
    "unflatten": lambda t, x, dim, sizes: _reshape(
        t, x, shapes.replaced(x.shape, x.axis(dim), *sizes)
    ),
    "unfold": _unfold,
    "unsqueeze": lambda t, x, dim: t("Unsqueeze", x, [dim]),
    "zero": lambda t, x: _full(t, x.shape, 0),
}
