"""Converts a module's two graphs, for training and evaluation, to one piece of tensor code."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import Any

from dunnock.formats.importing.calls import (
    ONLY_ATTENTION,
    Context,
    Entry,
    Initializer,
    Pairwise,
    unused_name,
)
from dunnock.formats.importing.values import Value, aligned
from dunnock.formats.operators.pairwise import pointwise
from dunnock.formats.pytorch import (
    arithmetic,
    draws,
    gradients,
    layers,
    linalg,
    reductions,
    shapes,
    signals,
)
from dunnock.formats.pytorch.aten import AtenOp, Converter, PairEmbedding, dtype_of
from dunnock.formats.pytorch.programs import (
    WITHOUT_GRADIENT,
    Program,
    base_of,
    is_in_place,
    op_name,
    place_of,
    sharers,
)
from dunnock.formats.pytorch.state import torch
from dunnock.formats.rows import with_common_rows
from dunnock.graph import tree
from dunnock.graph.types import LayoutError, require
from dunnock.ops import control
from dunnock.ops.arithmetic import stop_gradient

CONVERTERS: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **draws.CONVERTERS,
    **gradients.CONVERTERS,
    **layers.CONVERTERS,
    **linalg.CONVERTERS,
    **reductions.CONVERTERS,
    **shapes.CONVERTERS,
    **signals.CONVERTERS,
    "python.getitem": shapes.one_result,
}
# Keywords about storage. A result's element type is read from its node instead.
_IGNORED = {
    "copy",
    "device",
    "dtype",
    "layout",
    "memory_format",
    "non_blocking",
    "out",
    "pin_memory",
}


def require_supported(program: Program) -> None:
    unknown: dict[str, str] = {}
    for node in program.nodes:
        if op_name(node) not in CONVERTERS and op_name(node) not in signals.OF_COMPLEX:
            unknown.setdefault(op_name(node).removeprefix("python."), place_of(node))
    listed = "; ".join(f"{name}, {place}" for name, place in unknown.items())
    require(not unknown, f"These functions are not supported: {listed}.")


class Conversion:
    """Converts one mode's graph. `shared` caches results, so the modes share common work."""

    def __init__(
        self,
        program: Program,
        context: Context,
        given: Sequence[Any],
        shared: dict[Hashable, tuple[Any, Any]],
    ) -> None:
        self.program, self._context, self._shared = program, context, shared
        self._values: dict[Any, Any] = dict(zip(program.inputs, given, strict=True))
        self._waiting = collections.deque(program.nodes)
        self._done: set[Any] = set()
        self._seen: collections.Counter[Hashable] = collections.Counter()

    def until(self, last: Any = None) -> None:
        """Convert the nodes up to `last`, or all of them."""
        while self._waiting and last not in self._done:
            self._done.add(node := self._waiting.popleft())
            try:
                value = self._converted(node)
                untracked = is_in_place(node) and node.meta.get(WITHOUT_GRADIENT, False)
                if is_in_place(node):
                    self._write(base_of(node), value, untracked)
                if not untracked:
                    self[node] = value
            except LayoutError:
                raise  # The tracer gives the two inputs one length, and traces again.
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                name = op_name(node).removeprefix("python.")
                is_paired = isinstance(getattr(error, "obj", None), Pairwise | PairEmbedding)
                cause = ONLY_ATTENTION if is_paired else error
                raise ValueError(f"{name}, {place_of(node)}: {cause}") from error

    def __getitem__(self, node: Any) -> Any:
        """What a node's tensor now holds. A view is made again if its memory has been written."""
        if node not in self._values:
            self[node] = self[base_of(node)] if is_in_place(node) else self._converted(node)
        return self._values[node]

    def __setitem__(self, node: Any, value: Any) -> None:
        self._values[node] = value

    def _write(self, node: Any, value: Value, untracked: bool) -> None:
        """Give a tensor a new value, and so every tensor that shares its memory.

        If the write is `untracked` by autograd, the gradient passes straight through it.
        """
        while base := base_of(node):
            if not is_in_place(node):
                name = op_name(node)
                untracked = untracked or name == "detach"
                require(name in shapes.WRITE_BACK, f"Writing through {name} is not supported.")
                old, *arguments = self._arguments(node)[0]
                t = AtenOp(self._context, base.meta["val"])
                value = shapes.WRITE_BACK[name](t, t.value(old), value, *arguments)
            node = base
        if untracked and node.name not in self.program.stored and isinstance(value, Value):
            t = AtenOp(self._context, node.meta["val"])
            value = gradients.straight_through(t, self[node], value)
        for sharer in sharers(node):
            self._values.pop(sharer, None)
        self[node] = value

    def _arguments(self, node: Any) -> Any:
        keywords = {key: value for key, value in node.kwargs.items() if key not in _IGNORED}
        return _plain(torch.fx.node.map_arg((node.args, keywords), self.__getitem__))

    def _converted(self, node: Any) -> Any:
        name, given, expected = op_name(node), self._arguments(node), node.meta.get("val")
        no_grad = node.meta.get(WITHOUT_GRADIENT, False)
        call = name, str(getattr(expected, "dtype", "")), no_grad, _identity(given)
        self._seen[call] += 1  # Two dropouts of one tensor are not the same.
        key = call, self._seen[call]
        if key not in self._shared:
            operands = torch.fx.node.map_arg(node.args, lambda x: x.meta.get("val"))
            t = AtenOp(self._context, expected, is_in_place(node), operands)
            arguments, keywords = given
            if name not in layers.WITH_WEIGHTS:
                arguments, keywords = tree.map(
                    lambda x: t.value(x) if isinstance(x, Initializer) else x, given
                )
            result = _checked(t, _converter(name, given)(t, *arguments, **keywords), expected)
            result = tree.map(_without_gradient, result) if no_grad else result
            self._shared[key] = result, given  # Keep the arguments alive: the key has ids.
        return self._shared[key][0]


def _converter(name: str, arguments: Any) -> Converter:
    if name in signals.CONVERTERS or not any(
        isinstance(x, signals.Complex) for x in tree.leaves(arguments)
    ):
        return CONVERTERS[name]
    require(name in signals.OF_COMPLEX, "It is not supported for complex numbers.")
    return signals.OF_COMPLEX[name]


def _without_gradient(y: Any) -> Any:
    if isinstance(y, signals.Complex):
        return signals.Complex(_without_gradient(y.real), _without_gradient(y.imaginary))
    if isinstance(y, Pairwise) and y.formula.is_float and not y.is_softmax:
        return pointwise(stop_gradient, y)
    has_gradient = isinstance(y, Value) and gradients.has_gradient(y)
    return y.with_tensor(stop_gradient(y.tensor)) if has_gradient else y


def _plain(x: Any) -> Any:
    """Arguments in Python's own lists and dicts, in place of those of `torch.fx`."""
    if isinstance(x, dict):
        return {key: _plain(item) for key, item in x.items()}
    return [*map(_plain, x)] if isinstance(x, list | tuple) else x


def _identity(arguments: Any) -> Hashable:
    """A key that is equal for calls with the same tensors and equal settings."""
    keys = (id(x) if isinstance(x, Entry) else repr(x) for x in tree.leaves(arguments))
    return tree.structure(arguments), tuple(keys)


def _checked(t: AtenOp, y: Any, expected: Any) -> Any:
    """`y` in the element type that PyTorch gives, after making sure of its shape."""
    if isinstance(y, list):
        return [_checked(t, *pair) for pair in zip(y, expected, strict=False)]
    if not isinstance(expected, torch.Tensor) or isinstance(y, signals.Complex | PairEmbedding):
        return y
    extents = zip(y.shape, expected.shape, strict=False)
    require(
        y.ndim == expected.ndim and all(a == b for a, b in extents if type(a) is type(b)),
        f"It gives shape {y.shape} where PyTorch gives {tuple(expected.shape)}.",
    )
    t.context.note_layout(y)
    if expected.dtype.is_floating_point:  # Only a cast rounds: other ops keep the extra digits.
        return t.value(y, dtype_of(expected.dtype))
    return t.narrowed(y, expected.dtype)


def in_both_modes(
    training: Conversion, evaluation: Conversion, context: Context
) -> tuple[list[Value], dict[str, Value]]:
    """The outputs, and the layers. The modes are merged after each submodule, which is a layer."""
    found: dict[str, Value] = {}
    for call, (node, path, kind) in evaluation.program.module_outputs.items():
        twin = training.program.module_outputs.get(call)
        if twin is None:
            continue
        evaluation.until(node)
        training.until(twin[0])
        a, b = training[twin[0]], evaluation[node]
        if isinstance(a, Value) and isinstance(b, Value) and b.tensor.rows and a.shape == b.shape:
            training[twin[0]] = evaluation[node] = y = _by_mode(a, b)
            found[name := unused_name(path, found)] = y
            context.layers[name] = kind, y.tensor
    evaluation.until()
    training.until()
    outputs = []
    for pair in zip(training.program.outputs, evaluation.program.outputs, strict=True):
        require(not pair[1].meta["val"].is_complex(), "It can't return complex numbers.")
        a, b = context.value(training[pair[0]]), context.value(evaluation[pair[1]])
        require(a.shape == b.shape, f"It returns {a.shape} in training and {b.shape} otherwise.")
        outputs.append(_by_mode(a, b))
    return outputs, found


def _by_mode(training: Value, evaluation: Value) -> Value:
    if training is evaluation:
        return evaluation
    a, b = aligned(training, evaluation)
    return a.with_tensor(control.by_mode(*with_common_rows(a.tensor, b.tensor)))
