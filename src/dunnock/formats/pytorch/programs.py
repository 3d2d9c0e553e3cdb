"""Analyses an exported graph: its live nodes, its views and writes, and its submodules."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator
from typing import Any

from dunnock.formats.pytorch.state import torch
from dunnock.graph import tree

WITHOUT_GRADIENT = "dunnock_without_gradient"  # In the `meta` of a node.
# The ops that hold a block of code, and how many settings come before it.
_BLOCKS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def op_name(node: Any) -> str:
    """Such as "add", for `add_` and every overload. Python's functions begin with "python."."""
    if (schema := getattr(node.target, "_schema", None)) is None:
        return f"python.{node.target.__name__}"
    name = str(schema.name).partition("::")[2]
    return name if name.endswith("__") else name.removesuffix("_")


def place_of(node: Any) -> str:
    path, kind = [("", ""), *_modules(node).values()][-1]
    return f"in {path!r} ({kind.rpartition('.')[2]})" if path else "in the module's own forward"


def _modules(node: Any) -> dict[Hashable, tuple[str, str]]:
    stack = node.meta.get("nn_module_stack", {})
    return {call: (_own(path), kind) for call, (path, kind) in stack.items()}


def _own(path: str) -> str:
    """A path in the user's module, from one in the wrapper that was traced."""
    return "" if path == "module" else path.removeprefix("module.")


def is_in_place(node: Any) -> bool:
    """Whether it writes to memory. `transpose_` and `detach_` change only their own view of it."""
    schema = getattr(node.target, "_schema", None)
    return bool(schema and schema.is_mutable and torch.Tag.inplace_view not in node.target.tags)


def base_of(node: Any) -> Any:
    """The node whose memory this one shares, as a view or by writing in place; or `None`."""
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], torch.fx.Node):
        return None
    if is_in_place(node):
        return node.kwargs.get("out", node.args[0])
    return node.args[0] if _memory(node) & _memory(node.args[0]) else None


def _memory(node: Any) -> set[Any]:
    value = node.meta.get("val")
    tensors = value if isinstance(value, list | tuple) else [value]
    identity = torch.multiprocessing.reductions.StorageWeakRef
    return {identity(x.untyped_storage()) for x in tensors if isinstance(x, torch.Tensor)}


def _root_of(node: Any) -> Any:
    while base := base_of(node):
        node = base
    return node


def sharers(node: Any) -> Iterator[Any]:
    """The later nodes that share its memory."""
    for user in node.users:
        if base_of(user) is node:
            yield user
            yield from sharers(user)


class Program:
    """One mode's graph, with `no_grad` and `autocast` blocks inlined and dead nodes left out."""

    def __init__(self, exported: Any) -> None:
        self.exported, signature = exported, exported.graph_signature
        _inline_blocks(exported.graph_module)
        _apply_hooks(exported.graph)
        nodes = list(exported.graph.nodes)
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        returned, assigned = exported.call_spec.out_spec.unflatten(nodes[-1].args[0])
        self.outputs = tree.leaves(returned)
        self.nesting = tree.refill(returned, range(len(self.outputs)))
        # The module's name for each input node that is a parameter, a buffer or a constant.
        self.stored = {x.arg.name: _own(x.target) for x in signature.input_specs if x.target}
        self.constants = {_own(name): x for name, x in exported.constants.items()}
        calls = [node for node in nodes if node.op == "call_function"]
        writers: dict[Any, list[Any]] = {}
        for node in filter(is_in_place, calls):
            writers.setdefault(_root_of(node), []).append(node)
        norms = [node for node in calls if op_name(node) == "batch_norm"]
        self.statistics = [x for node in norms for x in node.args[3:5] if x in self.inputs]

        mutated = {self.stored[x.name]: x for x in writers if x.name in self.stored}
        # Batch norm's counter is followed only if something reads it.
        kept = {name: x for name, x in mutated.items() if not name.endswith("num_batches_tracked")}
        needed, waiting = set(), [*self.outputs, *(kept | assigned).values()]
        while waiting:
            if (node := waiting.pop()) not in needed:
                needed.add(node)
                waiting += [*node.all_input_nodes, *writers.get(node, ())]
        self.nodes = [node for node in calls if node in needed]
        # The node with the final value of each changed buffer, other than running statistics.
        self.written = {name: x for name, x in mutated.items() if x in needed} | assigned
        needed.add(nodes[-1])
        dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in nodes}
        self.has_half_precision = not dtypes.isdisjoint((torch.float16, torch.bfloat16))
        self.module_outputs = self._module_outputs(needed)

    def _module_outputs(self, needed: set[Any]) -> dict[Hashable, tuple[Any, str, str]]:
        """For each call of a submodule: the first tensor that leaves it, its path and its class."""
        found: dict[Hashable, tuple[Any, str, str]] = {}
        for node in self.nodes:
            if not isinstance(node.meta.get("val"), torch.Tensor):
                continue
            users = [_modules(user) for user in node.users if user in needed]
            for call, (path, kind) in reversed(_modules(node).items()):
                if path and any(call not in modules for modules in users):
                    found.setdefault(call, (node, path, kind.rpartition(".")[2]))
        return found


def _apply_hooks(graph: Any) -> None:
    """Make the later users of a tensor that has a gradient hook use it through that hook."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and op_name(node) == "hooked":
            for user in [*node.args[0].users]:
                if user > node and not (user.op == "call_function" and user.target is node.target):
                    user.replace_input_with(node.args[0], node)


def _inline_blocks(module: Any) -> None:
    """Put the code under each `torch.no_grad` and `torch.autocast` in line with the rest."""
    graph = module.graph
    for block in list(graph.nodes):
        settings = _BLOCKS.get(getattr(block.target, "__name__", ""))
        if settings is None:
            continue
        code, *operands = block.args[settings:]
        _inline_blocks(inner := getattr(module, code.target))
        nodes = list(inner.graph.nodes)
        copies = dict(zip(nodes, operands, strict=False))
        with graph.inserting_before(block):
            for node in nodes[len(operands) : -1]:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if settings == 1:
                    copies[node].meta.setdefault(WITHOUT_GRADIENT, not block.args[0])
        for user in list(block.users):
            assert user.target is operator.getitem
            user.replace_all_uses_with(copies[nodes[-1].args[0][user.args[1]]])
            graph.erase_node(user)
        graph.erase_node(block)
