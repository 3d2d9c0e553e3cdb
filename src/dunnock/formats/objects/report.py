"""The flash, scratch and stack sizes of exported code."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from dunnock.compiler.llvm.module import Module
from dunnock.graph.printing import table
from dunnock.runtime.native import llvm

# The sections that end up in a program, in ELF, COFF and Mach-O.
_LOADED = (
    *(b".text", b".rodata", b".srodata", b".ARM.exidx", b".eh_frame"),
    *(b".rdata", b".pdata", b".xdata"),
    *(b"__text", b"__const", b"__literal", b"__eh_frame"),
)
_ALIGNMENT = 64
# Below the deepest frame lies the red zone, or the frame of one of the compiler's own helpers.
_BELOW_THE_FRAMES = 128


@dataclass(frozen=True, repr=False)
class ExportReport:
    """The `files` that `export` wrote, and the memory that their code needs.

    `flash_bytes` is the code and the weights. `scratch_bytes` is for `predict` on one row, and
    `state_bytes` for one stream. `stack_bytes` bounds any call's stack; it is `None` in a frozen or
    embedded Python. `why_no_streaming` is `None` if there are streaming functions.
    """

    files: tuple[str, ...]
    flash_bytes: int
    scratch_bytes: int
    state_bytes: int
    stack_bytes: int | None
    why_no_streaming: str | None

    def __repr__(self) -> str:
        sizes = {
            "Flash (code and weights)": self.flash_bytes,
            "Scratch, for one row": self.scratch_bytes,
            "State, for one stream": self.state_bytes,
            "Stack, at most": self.stack_bytes,
        }
        rows = [(what, f"{size:,}") for what, size in sizes.items() if size is not None]
        lines = [f"Wrote {' and '.join(self.files)}.", table([("Memory", "Bytes"), *rows], left=1)]
        if self.why_no_streaming:
            lines.append(f"There are no streaming functions. {self.why_no_streaming}")
        return "\n".join(lines)


def flash_bytes(code: bytes) -> int:
    return llvm.section_bytes(code, _LOADED)


def stack_bytes(module: Module, frames: Mapping[str, int]) -> int:
    """The deepest chain of calls, given the size that LLVM states for each function's frame."""
    word = module.target.pointer_bits // 8

    @functools.cache
    def depth(name: str) -> int:
        function = module.functions[name]
        # LLVM leaves out the arguments that a caller pushes, the return address and realignment.
        own = frames[name] + word * (len(function.parameters) + 1) + _ALIGNMENT
        return own + max(map(depth, function.callees & module.functions.keys()), default=0)

    return max(map(depth, module.functions)) + _BELOW_THE_FRAMES
