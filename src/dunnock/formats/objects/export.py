"""Compiles a model's graph, writes the files, and measures the memory that the code needs."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from pathlib import Path

from dunnock.compiler.llvm.module import Module
from dunnock.compiler.llvm.target import Target
from dunnock.compiler.passes.matrices import lower_matrices
from dunnock.formats.objects import SUFFIXES, javascript, targets
from dunnock.formats.objects.library import SIGNATURE, Library
from dunnock.formats.objects.report import ExportReport
from dunnock.graph.node import Graph
from dunnock.graph.types import require
from dunnock.network.blueprint import Blueprint
from dunnock.network.streaming.blocks import streamed
from dunnock.runtime.native import llvm
from dunnock.system.files import PathLike, write_atomically

# The sections that end up in a program, in ELF, COFF and Mach-O.
_LOADED = (
    *(b".text", b".rodata", b".srodata", b".ARM.exidx", b".eh_frame"),
    *(b".rdata", b".pdata", b".xdata"),
    *(b"__text", b"__const", b"__literal", b"__eh_frame"),
)
_ALIGNMENT = 64
# Below the deepest frame lies the red zone, or the frame of one of the compiler's own helpers.
_BELOW_THE_FRAMES = 128


def export(
    graph: Graph,
    blueprint: Blueprint,
    path: PathLike,
    name: str,
    target: str | None,
    system: str | None,
) -> ExportReport:
    """`graph` is the blueprint in evaluation mode, on its live weights."""
    chosen = _checked_target(path, name, target, system)
    library = Library(name, chosen, blueprint.input_names, blueprint.output_names)
    graph = lower_matrices(graph, has_kernel=True)
    library.add_predict(graph)
    try:
        stream = streamed(graph)
        require(not stream.caches, "Attention with no window needs a cache that grows without end.")
    except ValueError as reason:
        library.omit_streaming(str(reason))
    else:
        library.add_stream(stream, None if stream.rates.layouts else streamed(graph, single=True))
    return _write(path, library)


def _checked_target(path: PathLike, name: str, target: str | None, system: str | None) -> Target:
    """Check the arguments of an export, and give what it compiles for."""
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"An exported file's name ends in {' or '.join(SUFFIXES)}, unlike {path}.")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ValueError(f"The name must be a C identifier of up to 64 characters, not {name!r}.")
    if suffix == ".wasm" and (target or system):
        raise ValueError("WebAssembly is the same everywhere, so it takes no target or system.")
    if (beside := _beside(path)).exists() and SIGNATURE.encode() not in beside.read_bytes()[:64]:
        raise FileExistsError(
            f"Exporting {path} also writes {beside}, but a file that dunnock didn't write is "
            "there. Move it, or export under another name."
        )
    return targets.WEBASSEMBLY if suffix == ".wasm" else targets.choose(target, system)


def _write(path: PathLike, library: Library) -> ExportReport:
    """Write the code and, beside it, its C header or its JavaScript module."""
    beside = _beside(path)
    code, frames = llvm.object_file(library.module)
    stack = _stack_bytes(library.module, frames) if frames else None
    if library.module.target == targets.WEBASSEMBLY:
        text, flash = javascript.module(library, Path(path).name, len(code), stack), len(code)
    else:
        text, flash = library.header, llvm.section_bytes(code, _LOADED)
    write_atomically(path, code)
    write_atomically(beside, text.encode())
    files, scratch = (str(Path(path)), str(beside)), library.scratch.at(1)
    return ExportReport(files, flash, scratch, library.state_bytes, stack, library.why_no_streaming)


def _beside(path: PathLike) -> Path:
    return Path(path).with_suffix(".mjs" if Path(path).suffix.lower() == ".wasm" else ".h")


def _stack_bytes(module: Module, frames: Mapping[str, int]) -> int:
    """The deepest chain of calls, given the size that LLVM states for each function's frame."""
    word = module.target.pointer_bits // 8

    @functools.cache
    def depth(name: str) -> int:
        function = module.functions[name]
        # LLVM leaves out the arguments that a caller pushes, the return address and realignment.
        own = frames[name] + word * (len(function.parameters) + 1) + _ALIGNMENT
        return own + max(map(depth, function.callees & module.functions.keys()), default=0)

    return max(map(depth, module.functions)) + _BELOW_THE_FRAMES
