"""LLVM, through llvmlite: the host's description, machine code, and loading it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import itertools
import marshal
import os
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as binding

from dunnock.compiler.kernels.builder import Module
from dunnock.compiler.target import Target
from dunnock.runtime.native import cache, codegen
from dunnock.system.interrupts import uninterrupted
from dunnock.system.locks import new_lock, registered

# Nothing can interrupt LLVM, so IR that could take it a large part of a second goes to a process
# of its own. Anything shorter is not worth starting one for.
_LONGEST_SOURCE_IN_PROCESS = 600_000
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
    features = dict(binding.get_host_cpu_features())
    # Narrower vectors come with the instructions of the processors that have only those.
    newer = {256: ("avx512", "avx10", "amx"), 128: ("avx", "amx", "fma", "f16c", "vaes", "vpclmul")}
    for name in features:
        features[name] &= not name.startswith(newer.get(bits or 0, ()))
    flags = sorted(("+" if present else "-") + name for name, present in features.items())
    return Target.describe(
        binding.get_process_triple(), binding.get_host_cpu_name(), ",".join(flags), bits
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


def machine_code(source: str, target: Target, *, assembly: bool = False) -> Any:
    """An object file's bytes for some LLVM IR, or its assembly as text."""
    job = source, _processor(target), assembly
    with _lock:  # A fork meanwhile would also inherit the helper's pipes, and keep them open.
        if len(source) > _LONGEST_SOURCE_IN_PROCESS and (answer := _from_helper(job)):
            return answer[0]
        with _in_llvm():
            return codegen.generate(*job)


def object_file(module: Module) -> tuple[bytes, dict[str, int] | None]:
    """Code for another program to link, and each function's frame size if that can be had."""
    job = str(module), _processor(module.target), False
    with _lock:
        if answer := _from_helper(job):
            return answer[0], {name: int(size) for size, name in _FRAME_REMARK.findall(answer[1])}
        with _in_llvm():
            return codegen.generate(*job), None


def section_bytes(code: bytes, prefixes: tuple[bytes, ...]) -> int:
    """The size of an object file's sections whose names begin with one of `prefixes`."""
    with _in_llvm(), binding.ObjectFileRef.from_data(code) as file:
        return sum(x.size() for x in file.sections() if (x.name() or b"").startswith(prefixes))


def _processor(target: Target) -> tuple[str, ...]:
    fixed_addresses = target.is_microcontroller or target.architecture == "wasm32"
    return target.triple, target.cpu, target.features, "static" if fixed_addresses else "pic"


@contextlib.contextmanager
def _in_llvm() -> Iterator[None]:
    # llvmlite's finalisers would swallow a Ctrl-C, and its lock might never be released.
    with _llvm_lock, uninterrupted():
        yield


def _from_helper(job: tuple[Any, ...]) -> tuple[Any, str] | None:
    """`codegen.generate(*job)` and LLVM's remarks, from a process of its own if one can run."""
    import subprocess  # Most programs never need it.

    # Where Python is embedded or frozen, `sys.executable` is some other program.
    if hasattr(sys, "frozen") or not Path(sys.executable or "").name.lower().startswith("python"):
        return None
    try:
        helper = subprocess.run(
            [sys.executable, "-P", "-S", codegen.__file__],
            input=marshal.dumps(job),
            capture_output=True,
            check=True,
            env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parent.parent)},
            start_new_session=True,  # The terminal's Ctrl-C must reach only this process.
        )
        return marshal.loads(helper.stdout), helper.stderr.decode(errors="replace")
    except (OSError, subprocess.SubprocessError, EOFError, ValueError):
        return None


@functools.lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # JITLink keeps code beside its constants. The other linker may put them out of its reach.
    return binding.create_lljit_compiler(use_jit_link=True)


class Library(dict[str, int]):
    """The addresses of functions by name. The code lives as long as this does."""

    def __init__(self, code: bytes, symbols: Sequence[str]) -> None:
        builder, number = binding.JITLibraryBuilder().add_object_img(code), next(_library_numbers)
        for symbol in symbols:
            builder.export_symbol(symbol)
        with _in_llvm():
            engine = _engine(number // _LIBRARIES_PER_ENGINE)
            linked = builder.link(engine, f"library{number}")
            # At exit the code stays, since a daemon thread may be running it.
            weakref.finalize(self, _unload, linked, engine).atexit = False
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
            library = _loaded[key] = Library(code, symbols)
        return library
