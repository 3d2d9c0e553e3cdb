"""LLVM, through llvmlite: the host's description, machine code, and loading it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from dunnock.compiler.kernels.builder import Module
from dunnock.compiler.target import Target
from dunnock.runtime import cache
from dunnock.runtime.locks import new_lock

_lock = new_lock()
_loaded: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_library_numbers = itertools.count()
_forced_bits: int | None = None


def host() -> Target:
    return _host(_forced_bits)


@functools.cache
def _host(bits: int | None) -> Target:
    features = dict(llvm.get_host_cpu_features())
    # Narrower vectors come with the instructions of the processors that have only those.
    newer = {256: ("avx512", "avx10", "amx"), 128: ("avx", "amx", "fma", "f16c", "vaes", "vpclmul")}
    for name in features:
        features[name] &= not name.startswith(newer.get(bits or 0, ()))
    flags = sorted(("+" if present else "-") + name for name, present in features.items())
    return Target.describe(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), ",".join(flags), bits
    )


@contextlib.contextmanager
def vector_bits(bits: int | None) -> Iterator[None]:
    """Compile with 128-, 256- or 512-bit vectors. LLVM splits those that the host lacks."""
    global _forced_bits
    before, _forced_bits = _forced_bits, bits
    try:
        yield
    finally:
        _forced_bits = before


@functools.cache
def _target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    relocation = "static" if target.is_microcontroller else "pic"
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc=relocation, codemodel="small"
    )


def machine_code(source: str, target: Target, *, assembly: bool = False) -> Any:
    """An object file's bytes for some LLVM IR, or its assembly as text."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        machine = _target_machine(target)
        module.data_layout = str(machine.target_data)
        module.verify()
        # The kernels are written as they should run; only their variables need registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps code beside its constants. The other linker may put them out of its reach.
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    engine._owned = True  # Never destroyed: at exit, libraries may be collected after it.
    return engine


def load(module: Module, symbols: Sequence[str]) -> Any:
    """The addresses of a module's functions by name. The code lives as long as the result does."""
    source = str(module)
    described = f"{llvmlite.__version__}\n{module.target}\n{source}"
    key = hashlib.sha256(described.encode()).hexdigest()
    with _lock:
        library = _loaded.get(key)
        if library is None:
            code = cache.read(key)
            if code is None:
                code = machine_code(source, module.target)
                cache.write(key, code)
            builder = llvm.JITLibraryBuilder().add_object_img(code)
            for symbol in symbols:
                builder.export_symbol(symbol)
            library = _loaded[key] = builder.link(_engine(), f"library{next(_library_numbers)}")
        return library
