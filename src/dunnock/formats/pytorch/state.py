"""Running a module without changing it: its tensors, its attributes and the random generators."""

from __future__ import annotations

import collections
import contextlib
import copy
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from dunnock.system.extras import optional

torch = optional("torch", extra="torch")

_DEEPEST = 2  # How far to follow objects that aren't modules, such as a configuration.


def attributes(module: Any) -> Iterator[tuple[str, Any]]:
    """Everything that a module holds, by its path. Each container is visited once."""
    seen: set[int] = set()

    def visit(path: str, x: Any, depth: int) -> Iterator[tuple[str, Any]]:
        yield path, x
        if id(x) in seen:
            return
        items: Any = ()
        if isinstance(x, dict):
            items = x.items()
        elif isinstance(x, list | tuple | collections.deque):
            items = enumerate(x)
        elif isinstance(x, torch.nn.Module):
            items = [("", vars(x))]
        elif depth < _DEEPEST and _is_plain_object(x):
            items, depth = [("", vars(x))], depth + 1
        if items:
            seen.add(id(x))
        for key, item in list(items):
            is_hidden = key in ("", "_modules", "_parameters", "_buffers")
            yield from visit(path if is_hidden else f"{path}.{key}".lstrip("."), item, depth)

    return visit("", module, 0)


def _is_plain_object(x: Any) -> bool:
    return hasattr(x, "__dict__") and not isinstance(x, type | types.ModuleType | torch.Tensor)


def named_tensors(module: Any) -> dict[str, Any]:
    """Its buffers and parameters. A tied one appears under each of its names."""
    buffers = dict(module.named_buffers(remove_duplicate=False))
    return buffers | dict(module.named_parameters(remove_duplicate=False))


@contextlib.contextmanager
def preserved(module: Any, dtype: Any = None) -> Iterator[None]:
    """Give the module copies of its tensors, on the CPU and in any float `dtype`, and afterwards
    put everything back. A `deepcopy` would lose its hooks, and its closures would see the original.
    """
    held = {id(x): x for _, x in attributes(module)}.values()
    containers = [(x, copy.copy(x)) for x in held if _is_mutable(x)]
    tensors = [(x, x.data) for x in held if isinstance(x, torch.Tensor) and x.is_leaf]
    generators = [(x, x.get_state()) for x in held if isinstance(x, torch.Generator)]
    generators.append((torch.default_generator, torch.get_rng_state()))
    states = random.getstate(), np.random.get_state()
    try:
        for x, data in tensors:
            wanted = dtype if dtype and x.is_floating_point() else x.dtype
            x.data = data.to("cpu" if dtype else x.device, wanted, copy=True)
        yield
    finally:
        for x, data in tensors:
            x.data = data
        for x, before in containers:
            _refill(x, before)
        for generator, state in generators:
            generator.set_state(state)
        random.setstate(states[0])
        np.random.set_state(states[1])


def _is_mutable(x: Any) -> bool:
    return type(x) in (dict, collections.OrderedDict, list, set, collections.deque)


def _refill(container: Any, before: Any) -> None:
    def contents(x: Any) -> list[int]:
        return [*map(id, [*x, *x.values()] if isinstance(x, dict) else x)]

    if contents(container) != contents(before):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(before)


@contextlib.contextmanager
def in_mode(module: Any, training: bool) -> Iterator[None]:
    """Put the module in one mode. If it is already training, its parts in `eval()` stay so."""
    modes = [(part, part.training) for part in module.modules()]
    # A distribution checks its arguments by branching on their values, which can't be traced.
    kind = torch.distributions.Distribution
    checked = vars(kind)["_validate_args"]  # PyTorch has a setter for it, and no getter.
    try:
        kind.set_default_validate_args(False)
        if not (training and module.training):
            module.train(training)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        kind.set_default_validate_args(checked)
        for part, mode in modes:
            part.training = mode
