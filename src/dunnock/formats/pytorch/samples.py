"""The batches on which an import is proved, and the key under which its proof is remembered."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dunnock.formats.pytorch.capture import Call
from dunnock.formats.pytorch.conditions import BATCH, Condition
from dunnock.formats.pytorch.state import attributes, in_mode, preserved, torch
from dunnock.graph.printing import format_graph, stable_repr
from dunnock.network.blueprint import Blueprint
from dunnock.ops.leaves import Constant
from dunnock.system.version import VERSION

_KNOWN = "builtins", "collections", "torch"  # Their versions stand for their code.
_LONGEST = 20  # A longer example is cut to this, if the module takes that.


def trial_sizes(call: Call, conditions: Sequence[Condition]) -> list[dict[str, int]]:
    """Two small batches that the module takes: of different sizes and lengths, if it allows."""
    example = call.sizes
    lengths = {name: n for name, n in example.items() if name != BATCH}

    def fits(sizes: Mapping[str, int]) -> bool:
        if not all(each.holds(sizes) for each in conditions):
            return False
        # Only a run shows whether the module takes a length.
        with contextlib.suppress(Exception):
            if not lengths.items() <= sizes.items():
                with preserved(call.module, torch.float32), in_mode(call.module, True):
                    call(resized(call, sizes, torch.float32, torch.Generator()))
            return True
        return False

    def first_fitting(samples: int, options: Sequence[Mapping[str, int]]) -> dict[str, int]:
        batches = ({BATCH: n, **each} for n in (samples, example[BATCH]) for each in options)
        return next(filter(fits, batches), example)

    first = first_fitting(2, [{name: min(n, _LONGEST) for name, n in lengths.items()}, lengths])
    changed = [{name: first[name] + more for name in lengths} for more in (1, 2, -1, 4, 8, 0)]
    return [first, first_fitting(3, changed)]


def resized(call: Call, sizes: Mapping[str, int], dtype: Any, generator: Any) -> list[Any]:
    """The example, repeated or cut to these sizes, with its floats varied a little."""
    inputs = []
    for argument, length in zip(call.arguments, call.lengths, strict=True):
        x = argument.example.cpu()
        for axis, name in zip(argument.open_axes, (BATCH, length), strict=False):
            x = x.index_select(axis, torch.arange(sizes[str(name)]) % x.shape[axis])
        if x.is_floating_point():
            x, noise = x.to(dtype), torch.rand(x.shape, generator=generator).to(dtype)
            if x.min() == x.max():  # Equal values would tie in every maximum.
                x = x * (1 - noise / 2) if x.any() else noise
            elif (x != x.round()).any():  # Whole numbers may be ids or a mask.
                x = x * (1 - noise / 8)
        inputs.append(x)
    return inputs


def fingerprint(call: Call, blueprint: Blueprint, conditions: Sequence[Condition]) -> str:
    """A hash of both sides. The graph alone won't do: what the trace lost is not in it."""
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
            with contextlib.suppress(ValueError):  # It is empty.
                yield stable_repr(cell.cell_contents)
    elif isinstance(x, bool | int | float | str):
        yield x


def _class_code(kind: type) -> int:
    own = (each for each in kind.__mro__ if each.__module__.split(".")[0] not in _KNOWN)
    members = (getattr(x, "__func__", x) for each in own for x in vars(each).values())
    codes = [_code_of(x.__code__) for x in members if inspect.isfunction(x)]
    return zlib.crc32(f"{kind.__qualname__} {codes}".encode())


def _code_of(code: Any) -> Any:
    """Its bytecode, and its file's last change, which covers the functions beside it."""
    if not inspect.iscode(code):
        return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)
    changed = os.path.isfile(code.co_filename) and os.path.getmtime(code.co_filename)
    return zlib.crc32(code.co_code), code.co_names, [*map(_code_of, code.co_consts)], changed
