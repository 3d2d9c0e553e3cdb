"""An LLVM module: its function definitions, and its text."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from dunnock.compiler.llvm import abi
from dunnock.compiler.llvm.builder import (
    BYTE,
    INT32,
    INT64,
    POINTER,
    VOID,
    FunctionBuilder,
    Globals,
    Kind,
    Pointer,
)
from dunnock.compiler.llvm.target import Target

_PAGE_BYTES = 4096


class Module(Globals):
    """It is `exported` if another program will link it, and otherwise is for us to load."""

    def __init__(self, target: Target, *, exported: bool = False) -> None:
        super().__init__(target)
        self._exported = exported
        self.functions: dict[str, FunctionBuilder] = {}
        if abi.has_own_stack_probe(target):
            self._define_stack_probe()

    @contextlib.contextmanager
    def function(
        self, name: str, result: Kind, *parameters: Kind, public: bool = False
    ) -> Iterator[FunctionBuilder]:
        """Define a function. One that returns a value must `finish` with it."""
        code = self.functions[name] = FunctionBuilder(self, parameters)
        yield code
        code.emit(VOID, "ret void" if result is VOID else "unreachable")
        signature = f"{result} @{name}({', '.join(map(str, code.parameters))})"
        if public and result == INT32 and self.target.architecture == "riscv64":
            signature = f"signext {signature}"  # Its callers read an `int` from all 64 bits.
        linkage = "" if public else "internal "
        attributes = "#0"
        if public and self.target.architecture == "wasm32":
            attributes += f' "wasm-export-name"="{name}"'
        self._definitions.append(f"define {linkage}{signature} {attributes} {{\n{code.body}\n}}\n")

    def _define_stack_probe(self) -> None:
        """Our own `__chkstk`: Windows grows a stack only if its pages are touched in order.

        The caller passes its frame's size in RAX, and needs that and every other register kept.
        RAX is `regcall`'s first argument, and its result.
        """
        code = FunctionBuilder(self, [INT64])
        [size], top = code.parameters, code.intrinsic("addressofreturnaddress.p0", POINTER)
        for depth in code.range(0, size + _PAGE_BYTES, _PAGE_BYTES):
            page = Pointer(top, BYTE) + -code.index(depth).at_most(size)
            code.emit(BYTE, f"load volatile i8, {page.address}")
        code.emit(VOID, f"ret {size}")
        unwinding = "uwtable " * abi.has_unwind_tables(self.target, exported=self._exported)
        self._definitions.append(
            f"define internal x86_regcallcc i64 @{abi.STACK_PROBE}({size}) nounwind {unwinding}"
            f'"no_caller_saved_registers" {{\n{code.body}\n}}\n'
        )

    @property
    def items(self) -> list[str]:
        """The text of each definition and declaration."""
        return [*self._definitions, *self.declarations]

    def __str__(self) -> str:
        return module_text(self.target, self.items, exported=self._exported)


def module_text(target: Target, items: Iterable[str], *, exported: bool = False) -> str:
    """One module, from the `items` of one or several. What they have in common is written once."""
    # LLVM would otherwise split 512-bit vectors on processors that prefer narrower ones.
    bits = target.vector_bits
    widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    header = f'target triple = "{target.triple}"\n'
    required = abi.function_attributes(target, exported=exported)
    attributes = " ".join(["nounwind", '"no-builtins"', widths, *required])
    footer = f"attributes #0 = {{ {attributes} }}\n{abi.module_flags(target, exported=exported)}"
    return "\n".join([header, *dict.fromkeys(items), footer])
