"""A net's text as a blueprint, and what the text says of each weight."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dunnock.formats.blueprint_builder import BlueprintBuilder, require_size
from dunnock.formats.caffe.layers import LAYER_TYPES, CaffeLayer
from dunnock.formats.caffe.schema import Message, enum_name, parse
from dunnock.formats.errors import inside
from dunnock.graph.node import ancestors
from dunnock.graph.types import Array, Samples, Type, require
from dunnock.ops import control, leaves, scope
from dunnock.ops.tensor import Tensor

MAXIMUM_LAYERS = 2_000

_SOURCES = {"Input": "input_param", "MemoryData": "memory_data_param"}
_LOSSES = ("EuclideanLoss", "WeightedEuclideanLoss")


@dataclass(frozen=True)
class ParamBlob:
    """A weight or a bias. Ours are (inputs, units) and (*kernel, inputs, filters)."""

    layer: str
    index: int
    shape: tuple[int, ...]
    filler: Message
    lr_mult: float
    decay_mult: float
    order: tuple[int, ...]  # Our axes, in the order in which Caffe stores them.

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    def from_stored(self, array: Array) -> Array:
        axes = [self.order.index(axis) for axis in range(len(self.order))]
        return array.reshape(self.stored_shape).transpose(axes)


class Net:
    """The net of the TEST phase. Its losses are left out, and so are the inputs only they read."""

    def __init__(self, text: str) -> None:
        message = parse(text, "Net")
        require(len(message.layer) <= MAXIMUM_LAYERS, f"It has over {MAXIMUM_LAYERS:,} layers.")
        self.parameters: dict[str, ParamBlob] = {}
        self.shadowed: set[str] = set()  # Layers with weights, whose name a later layer reuses.
        self._builder = BlueprintBuilder()
        self._shared: dict[str, str] = {}
        self._inputs: dict[str, Tensor] = {}
        self._blobs: dict[str, Tensor] = {}
        self._unread: dict[str, None] = {}
        with scope.entered(scope.Scope("float32")):
            for name, shape in _declared_inputs(message):
                with inside(f"Input {name!r}"):
                    self._add_input(name, shape)
            for layer in message.layer:
                with inside(f"Layer {layer.name!r} ({layer.type})"):
                    self._add_layer(layer)

        names = ["output"] if "output" in self._blobs else list(self._unread)
        require(names, "It has no layer that gives an output.")
        outputs = {
            name: self._blobs[name].reshape(_public_shape(self._blobs[name].shape))
            for name in names
        }
        needed = set(ancestors(y.node for y in outputs.values()))
        unused = [name for name, w in self._builder.weights.items() if w.node not in needed]
        require(not unused, f"The weights {unused} don't reach its output.")
        needed.update(ancestors(y.node for _, y in self._builder.layers.values()))
        inputs = {name: x for name, x in self._inputs.items() if x.node in needed}
        self.blueprint = self._builder.blueprint(inputs, outputs)

    def _add_input(self, name: str, shape: Sequence[int]) -> None:
        require(len(shape) > 0, "It has no shape.")
        require_size(shape[1:])
        if name not in self._inputs:
            whole = (Samples(), *shape[1:])
            self._inputs[name] = leaves.placeholder(Type("float32", _public_shape(whole)))
            self._blobs[name] = self._inputs[name].reshape(whole)

    def _add_layer(self, layer: Message) -> None:
        phases, kind = _phases(layer), LAYER_TYPES.get(layer.type)
        own = kind.settings if kind else _SOURCES.get(layer.type)
        known = kind or own or layer.type in _LOSSES
        require(known, f"That type isn't one of {', '.join([*_SOURCES, *LAYER_TYPES, *_LOSSES])}.")
        for field, _ in layer.ListFields():
            require(field.name == own or "_param" not in field.name, f"It has no {field.name}.")
        require(
            set(layer.loss_weight) <= {float(layer.type in _LOSSES)},
            "In place of its loss_weight, weight the loss that you give the trainer.",
        )
        if phases and any(each.layer == layer.name for each in self.parameters.values()):
            self.shadowed.add(layer.name)
        if not phases or own in _SOURCES.values():
            return
        for name in layer.bottom:
            require(name in self._blobs, f"It reads {name!r}, which no earlier layer gives.")
        if not kind:
            return

        count = len(layer.bottom)
        require(count == 1 or (count and kind.many_bottoms), f"It can't have {count} bottoms.")
        settings: Message = getattr(layer, own) if own else None
        parameter = functools.partial(self._parameter, layer, settings)
        bottoms = [self._blobs[name] for name in layer.bottom]
        result = kind.function(CaffeLayer(settings, len(layer.top), parameter), *bottoms)
        tops = result if isinstance(result, list) else [result]
        require(len(tops) == len(layer.top) > 0, f"It has {len(layer.top)} tops, not {len(tops)}.")
        wanted = 1 + settings.bias_term if hasattr(settings, "bias_term") else 0
        require(len(layer.param) <= wanted, f"It has {len(layer.param)} param blocks for {wanted}.")
        if "TEST" not in phases:
            require(layer.top == layer.bottom, "A layer for training alone must work in place.")
            tops = [control.ByMode()(new, old) for new, old in zip(tops, bottoms, strict=True)]

        for name in layer.bottom:
            self._unread.pop(name, None)
        for name, top in zip(layer.top, tops, strict=True):
            require_size(top.shape[1:])
            self._builder.count(top.type.row_size)
            require(name in layer.bottom or name not in self._blobs, f"{name!r} is given twice.")
            label = (layer.name or name) if len(tops) == 1 else f"{layer.name}.{name}"
            if label in self._builder.layers:  # Caffe uses names only to find weights.
                require(not wanted, "An earlier layer has its name.")
                label = f"{label}#{len(self._builder.layers)}"
            self._blobs[name] = self._builder.layer(label, layer.type, top)
            self._unread[name] = None

    def _parameter(
        self, layer: Message, settings: Message, index: int, shape: Sequence[int]
    ) -> Tensor:
        require(layer.name, "It needs a name, by which to find its weights.")
        blocks = list(layer.param)[index : index + 1] or [type(layer)().param.add()]
        block, name = blocks[0], f"{layer.name}.{('weight', 'bias')[index]}"
        name = self._shared.setdefault(block.name, name) if block.name else name
        rank = len(shape)
        order = (rank - 1, rank - 2, *range(rank - 2))[:rank]
        order = tuple(range(rank)) if getattr(settings, "transpose", False) else order
        filler = settings.bias_filler if index else settings.weight_filler
        new = ParamBlob(layer.name, index, tuple(shape), filler, 1, 1, order)
        owner = self.parameters.setdefault(name, new)
        require(owner.order == order, f"It shares {name!r} with a layer that stores it otherwise.")
        given = {f.name: value for f, value in block.ListFields() if f.name.endswith("_mult")}
        self.parameters[name] = dataclasses.replace(owner, **given)
        return self._builder.weight(name, shape)


def _public_shape(shape: tuple[object, ...]) -> tuple[object, ...]:
    """Caffe spells a batch of vectors (batch, 1, 1, features). Callers give it as a matrix."""
    return (shape[0], shape[3]) if len(shape) == 4 and shape[1:3] == (1, 1) else shape


def _phases(layer: Message) -> set[str]:
    def named(rules: Sequence[Message]) -> set[str]:
        phases = {enum_name(rule, "phase") for rule in rules}
        return phases if all(rule.HasField("phase") for rule in rules) else both

    both = {"TRAIN", "TEST"}
    require(not (layer.include and layer.exclude), "It has both include and exclude.")
    return named(layer.include) if layer.include else both - named(layer.exclude)


def _declared_inputs(net: Message) -> Iterator[tuple[str, Sequence[int]]]:
    """Every input and its shape, those of the TEST phase first."""
    dims = list(net.input_dim)
    shapes = [dims[start : start + 4] for start in range(0, len(dims), 4)]
    shapes += [list(shape.dim) for shape in net.input_shape]
    require(
        len(shapes) == len(net.input) and len(dims) % 4 == 0,
        "Each input needs four input_dim, or an input_shape.",
    )
    yield from zip(net.input, shapes, strict=True)
    sources = (layer for layer in net.layer if layer.type in _SOURCES and _phases(layer))
    for layer in sorted(sources, key=lambda layer: "TEST" not in _phases(layer)):
        if layer.type == "Input":
            shapes = [list(shape.dim) for shape in layer.input_param.shape]
            shapes *= len(layer.top) if len(shapes) == 1 else 1
        else:
            given = layer.memory_data_param
            shapes = [[1, given.channels, given.height, given.width], [1, given.label_size or 1]]
        require(len(shapes) == len(layer.top), f"Layer {layer.name!r} needs a top for each shape.")
        yield from zip(layer.top, shapes, strict=True)
