"""Object code for C programs, and WebAssembly. It needs no C library and allocates nothing."""

from __future__ import annotations

import re
from pathlib import Path

from dunnock.formats.objects import javascript, report, targets
from dunnock.formats.objects.library import SIGNATURE, Library
from dunnock.network.blueprint import Blueprint
from dunnock.runtime.native import llvm
from dunnock.system.files import PathLike, write_atomically

SUFFIXES = ".o", ".obj", ".wasm"


def begin(
    path: PathLike, name: str, target: str | None, system: str | None, blueprint: Blueprint
) -> Library:
    """Check the arguments of an export, and make its empty library."""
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
    chosen = targets.WEBASSEMBLY if suffix == ".wasm" else targets.choose(target, system)
    return Library(name, chosen, blueprint.input_names, blueprint.output_names)


def write(path: PathLike, library: Library) -> report.ExportReport:
    """Write the code and, beside it, its C header or its JavaScript module."""
    beside = _beside(path)
    code, frames = llvm.object_file(library.module)
    stack = report.stack_bytes(library.module, frames) if frames else None
    if library.module.target == targets.WEBASSEMBLY:
        text, flash = javascript.module(library, Path(path).name, len(code), stack), len(code)
    else:
        text, flash = library.header, report.flash_bytes(code)
    write_atomically(path, code)
    write_atomically(beside, text.encode())
    files, scratch = (str(Path(path)), str(beside)), library.scratch.at(1)
    return report.ExportReport(
        files, flash, scratch, library.state_bytes, stack, library.why_no_streaming
    )


def _beside(path: PathLike) -> Path:
    return Path(path).with_suffix(".mjs" if Path(path).suffix.lower() == ".wasm" else ".h")
