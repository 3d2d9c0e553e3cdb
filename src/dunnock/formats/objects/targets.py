"""The processors and systems that a model can be exported for."""

from __future__ import annotations

import dataclasses

from dunnock.compiler.llvm.target import WINDOWS_TRIPLE, Target
from dunnock.runtime.native import llvm

_X86 = "x86_64-unknown-linux-gnu"
_V3 = "+avx,+avx2,+fma"
_V4 = _V3 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
TARGETS = {
    "x86-64": Target(_X86, "x86-64", "", 128, 16),
    "x86-64-v3": Target(_X86, "x86-64-v3", _V3, 256, 16),
    "x86-64-v4": Target(_X86, "x86-64-v4", _V4, 512, 32),
    "aarch64": Target("aarch64-unknown-linux-gnu", "generic", "+neon", 128, 32),
    "armv7": Target("armv7-unknown-linux-gnueabihf", "cortex-a7", "+neon,+vfp4", 128, 16, 32),
    "cortex-m4f": Target("thumbv7em-unknown-none-eabihf", "cortex-m4", "+vfp4d16sp", 32, 32, 32),
}
# WebAssembly has unlimited locals, so assume the 16 registers of an engine on x86-64.
WEBASSEMBLY = Target(
    "wasm32-unknown-unknown", "mvp", "+simd128,+nontrapping-fptoint,+sign-ext", 128, 16, 32
)
_TRIPLES = {
    "x86_64": {
        "linux": _X86,
        "windows": WINDOWS_TRIPLE,
        "macos": "x86_64-apple-macosx10.13",
    },
    "aarch64": {"linux": TARGETS["aarch64"].triple, "macos": "arm64-apple-macosx11.0"},
    "armv7": {"linux": TARGETS["armv7"].triple},
}
SYSTEMS = tuple(_TRIPLES["x86_64"])

# What C compilers define. An x86-64 level has no test, since the program may choose at run time.
_PROCESSOR_TESTS = {
    "x86_64": "defined(__x86_64__) || defined(_M_X64)",
    "aarch64": "defined(__aarch64__)",
    "armv7": "defined(__ARM_PCS_VFP) && __ARM_ARCH_PROFILE != 'M'",
    "thumbv7em": "defined(__ARM_PCS_VFP) && __ARM_ARCH_PROFILE == 'M'",
}
_SYSTEM_TESTS = {
    "linux": "defined(__ELF__)",
    "windows": "defined(_WIN32) || defined(__CYGWIN__)",
    "macos": "defined(__APPLE__)",
}


def choose(target: str | None, system: str | None) -> Target:
    if target not in (None, "host", *TARGETS):
        raise ValueError(f"The target is one of host, {', '.join(TARGETS)}; not {target!r}.")
    if system not in (None, *SYSTEMS):
        raise ValueError(f"The system is one of {', '.join(SYSTEMS)}; not {system!r}.")
    chosen = TARGETS.get(target or "") or llvm.host()
    triples = _TRIPLES.get(chosen.architecture, {})
    if system and system not in triples:
        offered = " or ".join(triples) or "no system"
        raise ValueError(f"Code for {target or 'this processor'} is for {offered}, not {system}.")
    return dataclasses.replace(
        chosen, triple=triples.get(system or system_of(chosen), chosen.triple)
    )


def system_of(target: Target) -> str:
    """Here "linux" stands for any system, or none, whose objects are ELF."""
    return "windows" if target.is_windows else "macos" if "-apple-" in target.triple else "linux"


def guard(target: Target) -> str:
    """Preprocessor lines that stop a build for another processor or system."""
    system = system_of(target)
    tests = {
        "processor": _PROCESSOR_TESTS.get(target.architecture, "1"),
        "system": _SYSTEM_TESTS[system],
    }
    return "\n".join(
        f'#if !({test})\n#error "This model is for another {what}: {target.triple}."\n#endif'
        for what, test in tests.items()
    )
