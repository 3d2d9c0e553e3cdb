"""The processor that code is generated for."""

from __future__ import annotations

from dataclasses import dataclass, field

from dunnock.graph.types import ITEM_BYTES

CACHE_LINE = 64
# By architecture and system. Windows's are MinGW's: MSVC links those objects too, and unlike
# MSVC's own they need no `_fltused`.
TRIPLES = {
    "x86_64": {
        "linux": "x86_64-unknown-linux-gnu",
        "windows": "x86_64-w64-windows-gnu",
        "macos": "x86_64-apple-macosx10.13",
    },
    "aarch64": {
        "linux": "aarch64-unknown-linux-gnu",
        "windows": "aarch64-w64-windows-gnu",
        "macos": "arm64-apple-macosx11.0",
    },
    "armv7": {"linux": "armv7-unknown-linux-gnueabihf"},
    "riscv64": {"linux": "riscv64-unknown-linux-gnu"},
}
# Android keeps its shadow call stack in x18, and Windows and macOS have their own uses for it.
AARCH64_FEATURES = "neon", "reserve-x18"


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # In LLVM's form: "+avx2,+fma,-avx512f".
    vector_bits: int
    registers: int
    pointer_bits: int = 64
    float_bits: int = field(default=64, kw_only=True)  # The widest in hardware, or 0 with no FPU.
    cache_bytes: int = field(default=2**19, kw_only=True)  # One core's L2.

    @classmethod
    def describe(cls, triple: str, cpu: str, features: str, vector_bits: int | None) -> Target:
        """A 64-bit processor, with its widest vectors unless `vector_bits` asks for others."""
        present = features.split(",")
        widest = 512 if "+avx512f" in present else 256 if "+avx" in present else 128
        bits = vector_bits or widest
        narrow_x86 = triple.startswith("x86_64") and bits < 512
        return cls(triple, cpu, features, bits, 16 if narrow_x86 else 32)

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def system(self) -> str:
        """Here "linux" stands for any system, or none, whose objects are ELF."""
        return "windows" if self.is_windows else "macos" if "-apple-" in self.triple else "linux"

    @property
    def is_bare_metal(self) -> bool:
        return "-none-" in self.triple

    @property
    def has_small_stack(self) -> bool:
        """Whether the stack is only a few kilobytes, so that kernels can't keep buffers on it."""
        return self.is_bare_metal

    @property
    def has_simd(self) -> bool:
        return self.vector_bits > 32

    @property
    def has_float64(self) -> bool:
        return self.float_bits == 64

    @property
    def has_fpu(self) -> bool:
        return self.float_bits > 0

    @property
    def has_cortex_m_dsp(self) -> bool:
        return self.has("dsp")

    @property
    def is_windows(self) -> bool:
        return "-windows" in self.triple

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    def lanes(self, dtype: str) -> int:
        return max(1, self.vector_bits // (8 * max(ITEM_BYTES[dtype], 4)))


def odd_multiple(size: int, unit: int) -> int:
    """`size` rounded up to an odd number of units: a pitch that avoids cache conflict misses."""
    return (-(-size // unit) | 1) * unit
