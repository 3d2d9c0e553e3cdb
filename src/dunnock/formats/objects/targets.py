"""The processors and systems that a model can be exported for."""

from __future__ import annotations

import dataclasses

from dunnock.compiler.llvm.target import AARCH64_FEATURES, TRIPLES, Target
from dunnock.runtime.native import llvm

_X86 = TRIPLES["x86_64"]["linux"]
_V3 = "+avx,+avx2,+fma"
_V4 = _V3 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
_AARCH64 = ",".join(f"+{name}" for name in AARCH64_FEATURES)


def _microcontroller(triple: str, cpu: str, features: str, *, float_bits: int) -> Target:
    # Tiles fill the float registers. With no FPU each product is a call, so large tiles only take
    # more flash.
    registers = 32 if float_bits else 8
    return Target(triple, cpu, features, 32, registers, 32, float_bits=float_bits)


TARGETS = {
    "x86-64": Target(_X86, "x86-64", "", 128, 16),
    "x86-64-v3": Target(_X86, "x86-64-v3", _V3, 256, 16),
    "x86-64-v4": Target(_X86, "x86-64-v4", _V4, 512, 32),
    "aarch64": Target(TRIPLES["aarch64"]["linux"], "generic", _AARCH64, 128, 32),
    "armv7": Target(TRIPLES["armv7"]["linux"], "cortex-a7", "+neon,+vfp4", 128, 16, 32),
    "cortex-m0plus": _microcontroller(
        "thumbv6m-unknown-none-eabi", "cortex-m0plus", "+strict-align", float_bits=0
    ),
    "cortex-m4f": _microcontroller(
        "thumbv7em-unknown-none-eabihf", "cortex-m4", "+dsp,+vfp4d16sp", float_bits=32
    ),
    "cortex-m7": _microcontroller(
        "thumbv7em-unknown-none-eabihf", "cortex-m7", "+dsp,+fp-armv8d16", float_bits=64
    ),
    "cortex-m33": _microcontroller(
        "thumbv8m.main-unknown-none-eabihf", "cortex-m33", "+dsp,+fp-armv8d16sp", float_bits=32
    ),
    "riscv32": _microcontroller("riscv32-unknown-none-elf", "generic-rv32", "+m,+c", float_bits=0),
    "riscv64": Target(TRIPLES["riscv64"]["linux"], "generic-rv64", "+m,+a,+f,+d,+c", 32, 32),
}
# WebAssembly has unlimited locals, so assume the 16 registers of an engine on x86-64.
WEBASSEMBLY = Target(
    "wasm32-unknown-unknown", "mvp", "+simd128,+nontrapping-fptoint,+sign-ext", 128, 16, 32
)
SYSTEMS = tuple(TRIPLES["x86_64"])

# What C compilers define, by core or else by architecture. An x86-64 level has no test, since the
# program may choose at run time. Nor has NEON: Raspberry Pi OS builds for a processor without it.
_LITTLE_ENDIAN, _LP64 = "!defined(__ARM_BIG_ENDIAN)", "!defined(__ILP32__)"
_HARD_FLOATS = "defined(__ARM_PCS_VFP)"
_CORTEX_M = "__ARM_ARCH_PROFILE == 'M'", _LITTLE_ENDIAN
_CORTEX_M4F = *_CORTEX_M, _HARD_FLOATS, "__ARM_FP & 4", "defined(__ARM_FEATURE_DSP)"
_PROCESSOR_TESTS = {
    "x86_64": ("defined(__x86_64__) || defined(_M_X64)", _LP64),
    "aarch64": ("defined(__aarch64__) || defined(_M_ARM64)", _LP64, _LITTLE_ENDIAN),
    "armv7": ("__ARM_ARCH_PROFILE != 'M'", _HARD_FLOATS, _LITTLE_ENDIAN),
    "cortex-m0plus": (*_CORTEX_M, f"!{_HARD_FLOATS}"),
    "cortex-m4": _CORTEX_M4F,
    "cortex-m7": (*_CORTEX_M4F, "__ARM_FP & 8"),
    "cortex-m33": (*_CORTEX_M4F, "__ARM_ARCH >= 8"),
    "riscv32": (
        "__riscv_xlen == 32",
        "defined(__riscv_div) && defined(__riscv_compressed) && !defined(__riscv_32e)",
        "defined(__riscv_float_abi_soft)",
    ),
    "riscv64": (
        "__riscv_xlen == 64",
        "defined(__riscv_div) && defined(__riscv_compressed)",
        "defined(__riscv_float_abi_double)",
    ),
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
    triples = TRIPLES.get(chosen.architecture, {})
    if system and system not in triples:
        offered = " or ".join(triples) or "no system"
        raise ValueError(f"Code for {target or 'this processor'} is for {offered}, not {system}.")
    return dataclasses.replace(chosen, triple=triples.get(system or chosen.system, chosen.triple))


def guard(target: Target) -> str:
    """Preprocessor lines that stop a build for another processor, ABI or system."""
    tests = _PROCESSOR_TESTS.get(target.cpu) or _PROCESSOR_TESTS.get(target.architecture, ())
    refusals = {
        f"processor or ABI: {target.cpu}, {target.triple}": tests,
        f"system: {target.triple}": [_SYSTEM_TESTS[target.system]],
    }
    return "\n".join(
        "#if "
        + " \\\n    || ".join(f"!({test})" for test in tests)
        + f'\n#error "This model is for another {what}."\n#endif'
        for what, tests in refusals.items()
        if tests
    )
