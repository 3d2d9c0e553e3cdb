"""The cache key of a proof: a hash of the module, its code, its example and the imported graph."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dunnock.formats.pytorch.capture import ModuleCall
from dunnock.formats.pytorch.conditions import Condition
from dunnock.formats.pytorch.state import attributes, torch
from dunnock.graph.printing import format_graph, stable_repr
from dunnock.network.blueprint import Blueprint
from dunnock.ops.leaves import Constant
from dunnock.system.version import VERSION

_UNHASHED_PACKAGES = "builtins", "collections", "torch"  # Their code changes only with a version.


def fingerprint(call: ModuleCall, blueprint: Blueprint, conditions: Sequence[Condition]) -> str:
    """The graph alone would be no key, since the proof looks for what the trace left out of it."""
    digest = hashlib.sha256(f"proof {VERSION} {torch.__version__} {conditions}".encode())
    digest.update(Path(__file__).with_name("proof.py").read_bytes())
    digest.update(format_graph(blueprint.graph).encode())
    for node in blueprint.graph.nodes:
        digest.update(node.op.data if isinstance(node.op, Constant) else b"")
    given = [(each.name, each.example) for each in call.arguments]
    class_code: Any = functools.cache(_class_code)
    for path, x in (*given, *call.settings.items(), *attributes(call.module)):
        # Hooks are keyed by a counter, which is not the same in every process.
        text = f"{path.partition('_hooks')[0]} {class_code(type(x))} {[*_described(x)]}"
        digest.update(text.encode())
    return digest.hexdigest()


def _described(x: Any) -> Iterator[Any]:
    if isinstance(x, torch.Tensor):
        data = x.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
        yield x.shape, x.dtype, x.requires_grad, zlib.crc32(data)
        for hook in (x._backward_hooks or {}).values():
            yield from _described(hook)
    elif inspect.isroutine(x):
        yield _code_of(getattr(x, "__code__", None))
        for cell in getattr(x, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield stable_repr(cell.cell_contents)
    elif isinstance(x, bool | int | float | str):
        yield x


def _class_code(kind: type) -> int:
    own = (each for each in kind.__mro__ if each.__module__.split(".")[0] not in _UNHASHED_PACKAGES)
    members = (getattr(x, "__func__", x) for each in own for x in vars(each).values())
    codes = [_code_of(x.__code__) for x in members if inspect.isfunction(x)]
    return zlib.crc32(f"{kind.__qualname__} {codes}".encode())


def _code_of(code: Any) -> Any:
    """Its bytecode, and its file's modification time, in case a function that it calls changed."""
    if not inspect.iscode(code):
        return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)
    changed = os.path.isfile(code.co_filename) and os.path.getmtime(code.co_filename)
    return zlib.crc32(code.co_code), code.co_names, [*map(_code_of, code.co_consts)], changed
