"""ONNX's sequences of tensors, whose lengths and positions must be known at import."""

from __future__ import annotations

from dunnock.formats.importing.calls import Converter, OpCall, TensorList
from dunnock.formats.importing.values import Value, joined
from dunnock.graph.types import require
from dunnock.ops import shapes


def _items(call: OpCall) -> tuple[Value, ...]:
    entry = call.entry(0)
    if not isinstance(entry, TensorList):
        raise ValueError("Its first input must be a sequence of tensors.")
    return entry.items


def _position(call: OpCall, index: int, default: int, *, past_the_end: bool = False) -> int:
    [position], count = call.numbers(index, default=default), len(_items(call))
    inside = -count <= position < count + past_the_end
    require(inside, f"A sequence of {count} tensors has no position {position}.")
    return position + count * (position < 0)


def _empty(call: OpCall) -> TensorList:
    call.get("dtype", None)
    return TensorList(())


def _insert(call: OpCall) -> TensorList:
    items = _items(call)
    place = _position(call, 2, len(items), past_the_end=True)
    return TensorList((*items[:place], call.value(1), *items[place:]))


def _erase(call: OpCall) -> TensorList:
    items, place = _items(call), _position(call, 1, -1)
    return TensorList(items[:place] + items[place + 1 :])


def _concatenate(call: OpCall) -> Value:
    items, axis = _items(call), call.get("axis")
    require(items, "Its sequence is empty.")
    if call.get("new_axis", 0):
        items = tuple(x.unsqueezed(shapes.as_axis(axis, x.ndim + 1)) for x in items)
    return joined(items, axis)


def _split(call: OpCall) -> TensorList:
    x, axis, keep = call.x, call.get("axis", 0), call.get("keepdims", 1) or call.has(1)
    extent, sizes = x.extent(axis), call.numbers(1, default=1)
    call.context.spend(2**10 * extent)  # Each piece is a node.
    if not call.has(1) or not call.setting(1).ndim:
        require(sizes[0] > 0, f"It can't make pieces of {sizes[0]}.")
        sizes = [min(sizes[0], extent - start) for start in range(0, extent, sizes[0])]
    pieces = call.context.apply("Split", x, sizes, axis=axis, outputs=len(sizes))
    return TensorList(tuple(piece if keep else piece.squeezed(axis) for piece in pieces))


CONVERTERS: dict[str, Converter] = {
    "ConcatFromSequence": _concatenate,
    "SequenceAt": lambda call: _items(call)[_position(call, 1, 0)],
    "SequenceConstruct": lambda call: TensorList(tuple(call.values)),
    "SequenceEmpty": _empty,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda call: Value.constant(len(_items(call)), "int64"),
    "SplitToSequence": _split,
}
