"""Layers, and the collector that gathers their weights while a network is traced."""

from __future__ import annotations

import contextlib
import functools
import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.random  # NumPy would load it at first use, and a fork meanwhile would hang the child.

from dunnock.graph import tree
from dunnock.graph.node import Node
from dunnock.graph.printing import call_text, short
from dunnock.graph.rewrite import substitute
from dunnock.graph.types import Array, ShapeError, Type, require
from dunnock.network.apply import NAMED
from dunnock.network.names import lookalikes, numbered
from dunnock.nn.init import initial_value
from dunnock.ops import arithmetic, control, leaves, scope, shapes
from dunnock.ops.elementwise import mark
from dunnock.ops.tensor import Operand, Tensor

_serials = itertools.count()  # Each layer that is made, or copied, takes the next.


class _RemembersItsCall:
    """A base of its own, so that a layer's signature stays that of its `__init__`."""

    _made_by: str | None = None

    def __new__(cls, *given: Any, **options: Any) -> Self:
        layer = super().__new__(cls)
        vars(layer)["_serial"] = next(_serials)
        if given or options:  # As text, since a layer among its attributes would be a sublayer.
            layer._made_by = call_text(cls.__name__, given, options)
        return layer

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_serial"}


class Layer(_RemembersItsCall):
    """A description of part of a network. The model that traces it owns its weights.

    A subclass defines `forward`. Calling one layer twice shares its weights. They are named after
    `name` or else the path of attributes and indices that leads to the layer.
    """

    name: str | None = None

    def __init__(self, *, name: str | None = None) -> None:
        if name is not None and (not isinstance(name, str) or not name):
            raise ValueError(f"A layer's name is some text, not {name!r}.")
        self.name = name

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """The output, as tensor code. It runs when a model traces the layer, not for each batch."""
        raise NotImplementedError(f"{type(self).__name__} must define forward().")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Apply the layer, in a network or in another layer's `forward`."""
        with self._entered() as collector:
            output = self.forward(*inputs, **options)
        return collector.record(self, output) if collector else output

    def weight(self, name: str, shape: Any, init: Any = 0.0, trainable: bool = True) -> Tensor:
        """This layer's weight `name`, made on first use.

        `init` is a number, an array, or an initialiser from `nn.init` or its name.
        """
        return collector_for(self).weight(self, name, shapes.as_shape(shape), init, trainable)

    def update(self, name: str, value: Operand) -> None:
        """Have each training step set the untrainable weight `name` to `value`."""
        collector_for(self).update(self, name, value)

    def __repr__(self) -> str:
        """The call that made it and, for a class of the user's, the layers that it holds."""
        text = self._made_by or f"{type(self).__name__}()"
        own = {} if type(self).__module__.startswith("dunnock") else sublayers(self)
        lines = [f"\n{name}: {short(each)}" for name, each in own.items() if _holds_layers(each)]
        return text + textwrap.indent("".join(lines), "    ")

    @contextlib.contextmanager
    def _entered(self) -> Iterator[Collector | None]:
        """Inside this, other layers are named as parts of this one."""
        collector = _collector.get()
        with collector.inside(self) if collector else contextlib.nullcontext():
            yield collector


class Wrapper(Layer):
    """A layer that changes how another one runs, and has no place of its own in any name."""

    def __init__(self, layer: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(layer) or isinstance(layer, type):
            raise TypeError(f"{type(self).__name__} takes a layer or a function, not {layer!r}.")
        self.layer = layer

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)


def _holds_layers(value: Any) -> bool:
    return any(isinstance(each, Layer) for each in tree.leaves(value))


def named(x: Operand, name: str) -> Tensor:
    """`x`, which a model then lists under `name`, as it does a layer's output.

    It works inside a cell too, where it has a value for each step.
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"A tensor's name is some text, not {name!r}.")
    x, collector = leaves.as_tensor(x), _collector.get()
    return collector.name_tensor(x, name) if collector else x


@functools.singledispatch
def sublayers(layer: Layer) -> dict[str, Any]:
    """The attributes to search for a layer's sublayers, by the name that each adds to a path."""
    return vars(layer)


@dataclass
class CollectedWeight:
    tensor: Tensor
    value: Array
    trainable: bool
    frozen: bool
    updated: Tensor | None = None


class Collector:
    def __init__(self, net: object, seed: int) -> None:
        self.weights: dict[str, CollectedWeight] = {}
        self.outputs: dict[str, tuple[str, Tensor]] = {}
        self._rng = np.random.default_rng(seed)
        self._paths: dict[int, str] = {}
        self._layers: dict[str, object] = {}  # Also keeps them alive, so that ids aren't reused.
        self._owners: dict[str, Layer] = {}  # Each weight's layer, which a dotted name can't show.
        self._stack = [""]
        self._numbered: set[str] = set()  # The paths that come from the order of first use.
        if isinstance(net, Layer):
            self._register(net, "")
        else:
            self._register(getattr(getattr(net, "__self__", net), "__dict__", {}), "")

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)

    @contextlib.contextmanager
    def inside(self, layer: Layer) -> Iterator[None]:
        self._stack.append(path := self.path(layer))
        try:
            yield
        except ShapeError as error:
            if not hasattr(error, "__notes__"):
                error.add_note(f"In the {type(layer).__name__} layer {path!r}.")
            raise
        finally:
            self._stack.pop()

    def record(self, layer: Layer, output: Any) -> Any:
        """Remember a layer's output, as a node of its own so that it can be replaced."""
        path = self.path(layer)
        if not path or not isinstance(output, Tensor):
            return output
        return self._listed(output, path, type(layer).__name__)

    def name_tensor(self, x: Tensor, name: str) -> Tensor:
        if name in self._layers:
            raise ValueError(f"A tensor and a layer are both named {name!r}.")
        return self._listed(x, name, NAMED)

    def _listed(self, x: Tensor, name: str, kind: str) -> Tensor:
        names = itertools.chain([name], (f"{name}#{call}" for call in itertools.count(2)))
        x = mark(x)
        self.outputs[next(n for n in names if n not in self.outputs)] = kind, x
        return x

    def name_part(self, layer: Layer, name: str, kind: str, output: Tensor) -> None:
        """Have a tensor inside `layer` count as the output of a layer of its own."""
        self.outputs.setdefault(_joined(self.path(layer), name), (kind, output))

    def weight(self, layer: Layer, name: str, shape: Any, init: Any, trainable: bool) -> Tensor:
        name = _joined(self.path(layer), name)
        wanted = Type(scope.current().float_type, shape)
        require(not wanted.rows, f"The weight {name!r} can't have a row for each sample.")
        if self._owners.setdefault(name, layer) is not layer:
            raise ValueError(f"Two different layers have a weight named {name!r}.")
        frozen = scope.current().frozen
        if name not in self.weights:
            value, trained = initial_value(init, self._rng, shape), bool(trainable) and not frozen
            self.weights[name] = CollectedWeight(leaves.placeholder(wanted), value, trained, frozen)
        weight = self.weights[name]
        if weight.frozen != frozen:
            raise ValueError(f"The weight {name!r} is used both inside nn.Frozen and outside it.")
        if weight.tensor.shape != shape:
            raise ShapeError(
                f"The weight {name!r} is {weight.tensor.shape}, but this call needs {shape}. "
                "A layer that is called twice shares its weights; make a second layer instead."
            )
        if weight.updated is None:
            return weight.tensor
        return control.ByMode()(weight.updated, weight.tensor)

    def update(self, layer: Layer, name: str, value: Operand) -> None:
        name = _joined(self.path(layer), name)
        weight = self.weights.get(name)
        if weight is None or weight.trainable:
            raise ValueError(f"To update {name!r}, make it with self.weight(..., trainable=False).")
        new = leaves.asarray(value, weight.tensor.dtype)
        require(new.shape == weight.tensor.shape, f"{name!r} is {weight.tensor}, not {new}.")
        if not weight.frozen:
            weight.updated = arithmetic.stop_gradient(new)

    def leave_scans(self, loops: Sequence[Mapping[Node, Node]]) -> None:
        """Replace named tensors and updates from inside these scans by their sequences of steps."""
        for name, (kind, y) in self.outputs.items():
            if kind == NAMED:
                self.outputs[name] = kind, after_scans(y, loops)
        for weight in self.weights.values():
            if weight.updated is not None:
                weight.updated = after_scans(weight.updated, loops)

    def path(self, layer: Layer) -> str:
        if id(layer) not in self._paths:
            paths = (_joined(self._stack[-1], str(number)) for number in itertools.count())
            self._register(layer, path := next(each for each in paths if each not in self._layers))
            self._numbered.add(f"{path}.")
        return self._paths[id(layer)]

    def weight_names(self) -> list[str]:
        """Weights of unnamed layers that could be mistaken for each other get a `NumberedName`."""
        prefixes, weights = tuple(self._numbered), self.weights.items()
        shapes = {name: each.tensor.shape for name, each in weights if name.startswith(prefixes)}
        made = {
            name: place
            for names in lookalikes(shapes)
            for place, name in enumerate(
                sorted(names, key=lambda n: vars(self._owners[n])["_serial"])
            )
        }
        return [numbered(name, made.get(name)) for name in self.weights]

    def _register(self, value: object, path: str) -> None:
        if isinstance(value, Wrapper):
            self._register(value.layer, path)
        elif isinstance(value, Layer) and id(value) not in self._paths:
            path = value.name or path
            if self._layers.setdefault(path, value) is not value:
                raise ValueError(f"Two different layers are named {path!r}.")
            self._paths[id(value)] = path
            self._register(sublayers(value), path)
        elif isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, Layer | dict | list | tuple):
                    self._register(item, _joined(path, str(key)))


_collector: ContextVar[Collector | None] = ContextVar("collector", default=None)


def collector_for(layer: Layer) -> Collector:
    collector = _collector.get()
    if collector is None:
        raise ValueError(
            f"{type(layer).__name__} has weights, which only a model can own. Ask for them in "
            "forward(), build a dn.Model from the network, and call that."
        )
    return collector


def after_scans(x: Tensor, loops: Sequence[Mapping[Node, Node]]) -> Tensor:
    for outside in loops:
        x = Tensor(*substitute([x.node], outside))
    return x


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
