"""LLVM, through llvmlite: the host's description, machine code, and loading it."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as binding

from dunnock.compiler.llvm.module import Module
from dunnock.compiler.llvm.target import AARCH64_FEATURES, TRIPLES, Target
from dunnock.runtime.native import cache, codegen, compile_process
from dunnock.system.cores import arm_dot_products, cache_bytes
from dunnock.system.interrupts import finalize, uninterrupted
from dunnock.system.locks import new_lock, registered

# Nothing can interrupt LLVM, so IR that could take it a large part of a second goes to a process
# of its own. Anything shorter is not worth starting one for.
_LONGEST_SOURCE_IN_PROCESS = 600_000
UNOPTIMISED, OPTIMISED = 0, 2  # The levels of LLVM's code generator.
# An engine keeps some kilobytes for every library that it ever held, so engines are replaced.
_LIBRARIES_PER_ENGINE = 64
_FRAME_REMARK = re.compile(r"(\d+) stack bytes in function '(.+)'")

# llvmlite's own lock, which it also takes on whichever thread happens to free some code.
_llvm_lock = registered(binding.ffi.lib._lock._lock)  # noqa: SLF001
# At exit LLVM destroys its globals, so a daemon thread must leave it first, and stay out.
atexit.register(_llvm_lock.acquire)
_lock = new_lock()
_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_library_numbers = itertools.count()
_forced_bits: int | None = None


def host() -> Target:
    return _host(_forced_bits)


@functools.cache
def _host(bits: int | None) -> Target:
    triple, features = binding.get_process_triple(), {}
    is_arm = triple.startswith(("aarch64", "arm64"))
    if "-windows" in triple:
        triple = TRIPLES["aarch64" if is_arm else "x86_64"]["windows"]
    if is_arm:  # LLVM lists few of an Arm processor's features, or none.
        features = dict.fromkeys(AARCH64_FEATURES, True) | arm_dot_products()
    with contextlib.suppress(RuntimeError):  # The processor's name then implies its features.
        features |= binding.get_host_cpu_features()
    # Forcing narrower vectors also turns off the instructions that such processors lack.
    newer = {256: ("avx512", "avx10", "amx"), 128: ("avx", "amx", "fma", "f16c", "vaes", "vpclmul")}
    for name in features:
        features[name] &= not name.startswith(newer.get(bits or 0, ()))
    flags = sorted(("+" if present else "-") + name for name, present in features.items())
    target = Target.describe(triple, binding.get_host_cpu_name(), ",".join(flags), bits)
    return dataclasses.replace(target, cache_bytes=cache_bytes() or target.cache_bytes)


@contextlib.contextmanager
def vector_bits(bits: int | None) -> Iterator[None]:
    """Compile with 128-, 256- or 512-bit vectors. LLVM splits those that the host lacks."""
    global _forced_bits
    before, _forced_bits = _forced_bits, bits
    try:
        yield
    finally:
        _forced_bits = before


def machine_code(
    source: str, target: Target, *, assembly: bool = False, level: int = OPTIMISED
) -> Any:
    """Code for this process to load, from some LLVM IR, or its assembly as text."""
    job = source, processor_of(target, level), assembly
    with _lock:  # A fork meanwhile would also inherit the helper's pipes, and keep them open.
        if len(source) > _LONGEST_SOURCE_IN_PROCESS and (answer := compile_process.generate(job)):
            return answer[0]
        with in_llvm():
            return codegen.generate(*job)


def processor_of(target: Target, level: int = OPTIMISED) -> codegen.Processor:
    """LLVM's settings for code that this process will load."""
    # The linker on Windows may put constants anywhere in memory, so addresses need all 64 bits.
    addressing = ("static", "large") if target.is_windows else ("pic", "small")
    # On Arm only ELF can relocate such addresses. Its calling convention is the same.
    needs_elf = target.is_windows and target.architecture == "aarch64"
    triple = TRIPLES["aarch64"]["linux"] if needs_elf else target.triple
    return triple, target.cpu, target.features, *addressing, level


def object_file(module: Module) -> tuple[bytes, dict[str, int] | None]:
    """Code for another program to link, and each function's frame size if that can be had."""
    target = module.target
    fixed_addresses = target.is_bare_metal or target.architecture == "wasm32"
    addressing = "static" if fixed_addresses else "pic", "small"
    job = str(module), (target.triple, target.cpu, target.features, *addressing, OPTIMISED), False
    with _lock:
        if answer := compile_process.generate(job):
            return answer[0], {name: int(size) for size, name in _FRAME_REMARK.findall(answer[1])}
        with in_llvm():
            return codegen.generate(*job), None


def section_bytes(code: bytes, prefixes: tuple[bytes, ...]) -> int:
    """The size of an object file's sections whose names begin with one of `prefixes`."""
    with in_llvm(), binding.ObjectFileRef.from_data(code) as file:
        return sum(x.size() for x in file.sections() if (x.name() or b"").startswith(prefixes))


@contextlib.contextmanager
def in_llvm() -> Iterator[None]:
    # llvmlite's finalisers would swallow a Ctrl-C, and its lock might never be released.
    with _llvm_lock, uninterrupted():
        yield


@functools.lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # JITLink keeps code beside its constants, but llvmlite doesn't offer it on Windows.
    return binding.create_lljit_compiler(use_jit_link=sys.platform != "win32")


class Library(dict[str, int]):
    """The addresses of functions by name. The code lives as long as this does."""

    def __init__(self, objects: Sequence[bytes], symbols: Sequence[str]) -> None:
        builder, number = binding.JITLibraryBuilder(), next(_library_numbers)
        for code in objects:
            builder.add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        with in_llvm():
            engine = _engine(number // _LIBRARIES_PER_ENGINE)
            linked = builder.link(engine, f"library{number}")
            # At exit the code stays, since a daemon thread may be running it.
            finalize(self, _unload, linked, engine)
        super().__init__({symbol: linked[symbol] for symbol in symbols})


def _unload(linked: Any, engine: Any) -> None:
    """Free a library's code. Its engine is an argument so that it lives until then."""
    linked.close()


def cache_key(target: Target, source: str) -> str:
    described = f"{llvmlite.__version__} {binding.llvm_version_info}\n{target}\n{source}"
    return hashlib.sha256(described.encode()).hexdigest()


def load(module: Module, symbols: Sequence[str]) -> Library:
    """A module's code: already loaded, from the cache, or compiled now."""
    source = str(module)
    key = cache_key(module.target, source)
    with _lock:
        library = _loaded.get(key)
        if library is None:
            code = cache.read(key)
            if code is None:
                code = machine_code(source, module.target)
                cache.write(key, code)
            library = _loaded[key] = Library([code], symbols)
        return library
