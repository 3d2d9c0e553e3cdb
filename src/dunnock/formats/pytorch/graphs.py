"""The two graphs of a module, for training and for evaluation, as one piece of tensor code."""

from __future__ import annotations

import collections
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from dunnock.formats.importing.calls import Context, Initializer, Pairwise, unused_name
from dunnock.formats.importing.values import Value, aligned
from dunnock.formats.pytorch import arithmetic, layers, reductions, shapes
from dunnock.formats.pytorch.capture import is_in_place, schema_of, torch
from dunnock.formats.pytorch.steps import Converter, Step, dtype_of
from dunnock.formats.rows import common_rows, with_rows
from dunnock.graph import tree
from dunnock.graph.types import LayoutError, require
from dunnock.ops import control
from dunnock.ops.arithmetic import stop_gradient

CONVERTERS: dict[str, Converter] = {
    **arithmetic.CONVERTERS,
    **layers.CONVERTERS,
    **reductions.CONVERTERS,
    **shapes.CONVERTERS,
}
_WITHOUT_GRADIENTS, _WITH_AUTOCAST = "wrap_with_set_grad_enabled", "wrap_with_autocast"
_STRUCTURE = {"python.getitem", f"python.{_WITHOUT_GRADIENTS}", f"python.{_WITH_AUTOCAST}"}
# They say where or how a result is stored. Its element type is read from the node.
_IGNORED = {"copy", "device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}


def op_name(node: Any) -> str:
    """Such as "add", for `add_` and every overload; Python's functions begin with "python."."""
    if (schema := schema_of(node)) is None:
        return f"python.{node.target.__name__}"
    name = str(schema.name).partition("::")[2]
    return name if name in CONVERTERS or not schema.is_mutable else name.removesuffix("_")


def _place(node: Any) -> str:
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    return f"in {path!r} ({kind.rpartition('.')[2]})" if path else "in the module's own forward"


def _needed(roots: Iterable[Any]) -> set[Any]:
    needed, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in needed:
            needed.add(node)
            waiting += node.all_input_nodes
    return needed


def written_buffer(node: Any) -> Any:
    """The placeholder that an in-place op writes to, if it is one of floats."""
    target = node
    while is_in_place(target) and isinstance(target.args[0], torch.fx.Node):
        target = target.args[0]
    stored = target is not node and target.op == "placeholder"
    return target if stored and target.meta["val"].is_floating_point() else None


class Program:
    """The nodes of an exported program that matter, and which of them is each module's output."""

    def __init__(self, exported: Any) -> None:
        self.exported, signature = exported, exported.graph_signature
        nodes = list(exported.graph.nodes)
        results = list(zip(signature.output_specs, nodes[-1].args[0], strict=True))
        self.outputs = [y for spec, y in results if spec.kind.name == "USER_OUTPUT"]
        self.stored = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
        norms = [
            node
            for node in nodes
            if node.op == "call_function" and op_name(node) in layers.BATCH_NORMS
        ]
        self.statistics = {self.stored.get(x.name) for n in norms for x in n.args[3:5] if x}
        # The last value of each buffer, other than those that batch normalisation sees to.
        written = [(written_buffer(node), node) for node in nodes]
        updates = {self.stored.get(x.name): node for x, node in written if x} | {
            spec.target: y
            for spec, y in results
            if spec.kind.name == "BUFFER_MUTATION" and y.meta["val"].is_floating_point()
        }
        self.updates = {k: y for k, y in updates.items() if k and k not in self.statistics}
        roots = [y for y in (*self.outputs, *self.updates.values()) if isinstance(y, torch.fx.Node)]
        needed = _needed(roots)
        self.nodes = [node for node in nodes if node in needed and node.op != "placeholder"]
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        self.module_outputs = self._module_outputs(needed | {nodes[-1]})

    def require_supported(self) -> None:
        unknown: dict[str, str] = {}
        modules = self.exported.graph_module.modules()
        inner = [
            node for each in list(modules)[1:] for node in _needed([list(each.graph.nodes)[-1]])
        ]
        for node in (*self.nodes, *inner):
            if node.op == "call_function" and op_name(node) not in CONVERTERS.keys() | _STRUCTURE:
                unknown.setdefault(op_name(node).removeprefix("python."), _place(node))
        listed = "; ".join(f"{name}, {place}" for name, place in unknown.items())
        require(not unknown, f"These functions are not supported: {listed}.")

    def _module_outputs(self, needed: set[Any]) -> dict[Hashable, tuple[Any, str, str]]:
        """For each call of a submodule: the first tensor that leaves it, its path and its class."""
        found: dict[Hashable, tuple[Any, str, str]] = {}
        for node in self.nodes:
            if not isinstance(node.meta.get("val"), torch.Tensor):
                continue
            users = [user.meta.get("nn_module_stack", {}) for user in node.users if user in needed]
            for call, (path, kind) in reversed(node.meta.get("nn_module_stack", {}).items()):
                if path and any(call not in stack for stack in users):
                    found.setdefault(call, (node, path, kind.rpartition(".")[2]))
        return found


class Run:
    """One graph as it is converted. `shared` has the results of ops that the other has met."""

    def __init__(
        self,
        program: Program,
        context: Context,
        given: Sequence[Any],
        shared: dict[Hashable, tuple[Any, Any]],
    ) -> None:
        self.program, self._context, self._shared = program, context, shared
        self.values: dict[Any, Any] = dict(zip(program.inputs, given, strict=True))
        self._waiting = collections.deque(program.nodes)
        self._seen: collections.Counter[Hashable] = collections.Counter()

    def until(self, last: Any = None) -> None:
        """Convert the nodes up to `last`, or all of them."""
        while self._waiting and last not in self.values:
            self._convert(self._waiting.popleft())

    def _convert(self, node: Any) -> None:
        if node.op == "get_attr":
            self.values[node] = operator.attrgetter(node.target)(node.graph.owning_module)
            return
        name = op_name(node)
        keywords = {key: value for key, value in node.kwargs.items() if key not in _IGNORED}
        given = torch.fx.node.map_arg((node.args, keywords), self.values.__getitem__)
        try:
            self.values[node] = self._result(name, node.meta.get("val"), *_plain(given))
        except LayoutError:
            raise  # The tracer ties the two inputs together, and tries again.
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(f"{name.removeprefix('python.')}, {_place(node)}: {error}") from error

    def _result(self, name: str, expected: Any, arguments: Any, keywords: Any) -> Any:
        if name == "python.getitem":
            require(arguments[1] < len(arguments[0]), "This result of its op is not supported.")
            return arguments[0][arguments[1]]
        if name in _STRUCTURE:
            return self._block(name.endswith(_WITHOUT_GRADIENTS), arguments)
        call = name, str(getattr(expected, "dtype", "")), _identity((arguments, keywords))
        self._seen[call] += 1  # Two dropouts of one tensor are not the same.
        key = call, self._seen[call]
        if key not in self._shared:
            step, given = Step(self._context, expected), (arguments, keywords)
            if name not in layers.WITH_WEIGHTS:
                given = tree.map(
                    lambda x: step.value(x) if isinstance(x, Initializer) else x, given
                )
            result = _checked(step, CONVERTERS[name](step, *given[0], **given[1]), expected)
            self._shared[key] = result, (arguments, keywords)  # They must keep their ids.
        return self._shared[key][0]

    def _block(self, sets_gradients: bool, arguments: Sequence[Any]) -> list[Any]:
        """The results of the code under a `torch.no_grad` or a `torch.autocast`."""
        module, *operands = arguments[1 if sets_gradients else 4 :]
        nodes = list(module.graph.nodes)
        inputs, needed = [n for n in nodes if n.op == "placeholder"], _needed(nodes[-1:])
        self.values.update(zip(inputs, operands, strict=True))
        for node in nodes[len(inputs) : -1]:
            require(not written_buffer(node), "It changes a tensor from outside it, in place.")
            if node in needed:
                self._convert(node)
        results = [self.values[y] for y in nodes[-1].args[0]]
        if not sets_gradients or arguments[0]:
            return results
        values = map(self._context.value, results)
        return [y.holding(stop_gradient(y.tensor)) for y in values]


def _plain(x: Any) -> Any:
    """Arguments in Python's own lists and dicts, in place of those of `torch.fx`."""
    if isinstance(x, dict):
        return {key: _plain(item) for key, item in x.items()}
    return [*map(_plain, x)] if isinstance(x, list | tuple) else x


def _identity(x: Any) -> Hashable:
    if isinstance(x, dict):
        return _identity([*x.items()])
    if isinstance(x, list | tuple):
        return (*map(_identity, x),)
    return id(x) if isinstance(x, Value | Initializer | Pairwise) else repr(x)


def _checked(step: Step, y: Any, expected: Any) -> Any:
    """`y` in the element type that PyTorch gives, after making sure of its shape."""
    if isinstance(y, list):
        return [_checked(step, *pair) for pair in zip(y, expected, strict=False)]
    if not isinstance(expected, torch.Tensor):
        return y
    extents = zip(y.shape, expected.shape, strict=False)
    require(
        y.ndim == expected.ndim and all(a == b for a, b in extents if type(a) is type(b)),
        f"It gives shape {y.shape} where PyTorch gives {tuple(expected.shape)}.",
    )
    step.context.note_layout(y)
    return step.value(y, dtype_of(expected.dtype))


def in_both_modes(training: Run, evaluation: Run, context: Context) -> list[Value | None]:
    """The outputs. The graphs are joined after each submodule, so that it is a layer in both."""
    for call, (node, path, kind) in evaluation.program.module_outputs.items():
        twin = training.program.module_outputs.get(call)
        if twin is None:
            continue
        evaluation.until(node)
        training.until(twin[0])
        a, b = training.values[twin[0]], evaluation.values[node]
        if isinstance(a, Value) and isinstance(b, Value) and b.tensor.rows and a.shape == b.shape:
            training.values[twin[0]] = evaluation.values[node] = y = _by_mode(a, b)
            context.layers[unused_name(path, context.layers)] = kind, y.tensor
    evaluation.until()
    training.until()
    outputs: list[Value | None] = []
    for pair in zip(training.program.outputs, evaluation.program.outputs, strict=True):
        if pair == (None, None):
            outputs.append(None)
            continue
        require(all(isinstance(y, torch.fx.Node) for y in pair), "It must return only tensors.")
        a, b = context.value(training.values[pair[0]]), context.value(evaluation.values[pair[1]])
        require(a.shape == b.shape, f"It returns {a.shape} in training and {b.shape} otherwise.")
        outputs.append(_by_mode(a, b))
    return outputs


def _by_mode(training: Value, evaluation: Value) -> Value:
    if training is evaluation:
        return evaluation
    pair, rows = aligned(training, evaluation), common_rows([training.tensor, evaluation.tensor])
    tensors = [with_rows(x.tensor, rows) if rows else x.tensor for x in pair]
    return pair[0].holding(control.by_mode(*tensors))
